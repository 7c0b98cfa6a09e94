"""How likely a model finds a text, token by token.

A masked model gives the pseudo-log-likelihood: each token is masked in turn (Salazar et al., 2020, arXiv:1910.14659).
The rest of its word is masked with it, because that would give it away (Kauf and Ivanova, 2023, arXiv:2305.10588).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.models import Pretrained
from jax_mlm.text.batch import Vocabulary
from jax_mlm.text.examples import EncodedSequence
from jax_mlm.utils import InputError, require

CHUNK_TOKENS = 1 << 21  # A text of n tokens has n copies, so only about this many of their tokens are made at once.
LONGEST_WORD = 32  # Tokens. A longer run without spaces, such as DNA, is no word, and its tokens are masked singly.


@dataclass(frozen=True)
class ScoredToken:
    token_id: int
    token: str
    log_likelihood: float


@dataclass(frozen=True)
class ScoredText:
    """`log_likelihood` is the sum of those of the `tokens`, in nats."""

    log_likelihood: float
    tokens: list[ScoredToken]


class Pass(NamedTuple):
    """One sequence for the model. Its outputs at `positions` predict the tokens at `places` of the text `owner`."""

    sequence: EncodedSequence
    positions: np.ndarray
    owner: int
    places: np.ndarray


def check_predicts_tokens(model: Pretrained) -> None:
    require(not model.config.decoder_layers, f"{model.name} is an encoder-decoder, which gives a text no likelihood")
    require(model.heads.tokens, f"{model.name} has no head that predicts tokens, so it gives no likelihood")
    has_mask = model.tokenizer.vocabulary.mask is not None
    require(model.config.causal or has_mask, f"the tokenizer of {model.name} has no mask token")


def score(runner: InferenceRunner, texts: Sequence[str], limit: int, rows: int | None) -> list[ScoredText]:
    """The model reads at most `limit` tokens at once."""
    model = runner.model
    check_predicts_tokens(model)
    tokenizer = model.tokenizer
    distinct = list(dict.fromkeys(texts))
    encoded = tokenizer.encode_documents(distinct)
    if tokenizer.is_character_level:
        for text, (ids, _) in zip(distinct, encoded, strict=True):
            _check_symbols(model, text, ids)
    passes_of = _next_token_passes if model.config.causal else _masked_passes
    # Texts of similar lengths go together, so that each shape of batch is needed only once.
    longest_first = sorted(range(len(encoded)), key=lambda number: -len(encoded[number][0]))
    passes = (
        one for number in longest_first for one in passes_of(tokenizer.vocabulary, limit, number, *encoded[number])
    )

    values = [np.zeros(len(ids)) for ids, _ in encoded]
    for chunk in _chunks(passes):
        labels = [encoded[one.owner][0][one.places] for one in chunk]
        sequences = [one.sequence for one in chunk]
        found = runner.log_likelihoods(sequences, [one.positions for one in chunk], labels, limit, rows)
        for one, log_likelihoods in zip(chunk, found, strict=True):
            values[one.owner][one.places] = log_likelihoods

    text_of = cache(lambda token: tokenizer.decode([token]))
    by_text = {}
    for text, (ids, _), own in zip(distinct, encoded, values, strict=True):
        tokens = [
            ScoredToken(token, text_of(token), value) for token, value in zip(ids.tolist(), own.tolist(), strict=True)
        ]
        by_text[text] = ScoredText(float(own.sum()), tokens)
    return [by_text[text] for text in texts]


def _check_symbols(model: Pretrained, text: str, ids: np.ndarray) -> None:
    """A run of unknown symbols is one token, so a sequence in small letters would seem likelier than in capitals."""
    tokenizer = model.tokenizer
    symbols = "".join(text.split())
    if len(ids) < len(symbols) and tokenizer.unknown_id in ids:
        unknown = "".join(sorted(symbol for symbol in set(symbols) if tokenizer.id(symbol) is None))
        raise InputError(f"{model.name} does not know the symbols {unknown[:30]!r} in {text[:50]!r}")


def masked_window(
    vocabulary: Vocabulary, limit: int, ids: np.ndarray, start: int, stop: int
) -> tuple[EncodedSequence, np.ndarray]:
    """The `limit` tokens around `start`, with `ids[start:stop]` masked, and the position `[1]` of the first mask."""
    room = limit - len(vocabulary.prefix) - len(vocabulary.suffix)
    first = max(min(start - room // 2, len(ids) - room), 0)
    window = ids[first : first + room].copy()
    window[start - first : stop - first] = vocabulary.mask
    framed = np.concatenate([vocabulary.prefix, window, vocabulary.suffix], dtype=np.int32, casting="unsafe")
    return EncodedSequence(framed, len(framed)), np.array([len(vocabulary.prefix) + start - first])


def _masked_passes(
    vocabulary: Vocabulary, limit: int, owner: int, ids: np.ndarray, word_starts: np.ndarray
) -> Iterator[Pass]:
    """A copy of the text for each token."""
    bounds = np.unique([0, *np.flatnonzero(word_starts), len(ids)]).tolist()
    for word_start, word_end in pairwise(bounds):
        for place in range(word_start, word_end):
            stop = word_end if word_end - word_start <= LONGEST_WORD else place + 1
            yield Pass(*masked_window(vocabulary, limit, ids, place, stop), owner, np.array([place]))


def _next_token_passes(
    vocabulary: Vocabulary, limit: int, owner: int, ids: np.ndarray, word_starts: np.ndarray
) -> Iterator[Pass]:
    """One pass scores all the tokens that fit. Each further pass begins half a window before the next token."""
    prefix = vocabulary.prefix
    room = limit - len(prefix) - len(vocabulary.suffix)
    start = 0 if prefix else 1  # With no token before it, the first is not predicted, and counts as 0.
    first = 0
    while start < len(ids):
        stop = min(first + room, len(ids))
        framed = np.concatenate([prefix, ids[first:stop]], dtype=np.int32, casting="unsafe")
        places = np.arange(start, stop)
        yield Pass(EncodedSequence(framed, len(framed)), len(prefix) + places - first - 1, owner, places)
        start = stop
        first = stop - room // 2


def _chunks(passes: Iterable[Pass]) -> Iterator[list[Pass]]:
    chunk = []
    tokens = 0
    for one in passes:
        chunk.append(one)
        tokens += len(one.sequence.ids)
        if tokens >= CHUNK_TOKENS:
            yield chunk
            chunk = []
            tokens = 0
    if chunk:
        yield chunk
