"""Fills masks with the best candidates, and generates text with an encoder-decoder."""

import itertools
import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jax_mlm.inference.runner import InferenceRunner, bucket
from jax_mlm.models import Pretrained
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import EncodedSequence
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import InputError, require

# Each number of rows is compiled anew, so a batch for `generate` has one of these two numbers of rows, or 1.
MANY_ROWS = 32
FEW_ROWS = 8
SHORTEST_SOURCE = 32  # A row of the encoder has at least this many tokens.
FILL_MASKS = 256  # Each mask has a probability for every token, so only about this many are filled at once.
MAX_SPAN = 12  # The most tokens that an encoder-decoder writes for one mask.
FREE = -1  # Where this stands among the forced tokens, the decoder chooses.


@dataclass(frozen=True)
class Candidate:
    """A token for a mask, with its probability.

    `text` is all that fills the mask: the token, and for an encoder-decoder the rest of its greedy span.
    """

    token_id: int
    token: str
    score: float
    text: str


class MaskedText(NamedTuple):
    ids: np.ndarray
    positions: np.ndarray  # Those of its masks.
    choices: list[list[int] | None]  # For each mask, the ids of the targets, if there are any.


def visible(text: str) -> str:
    """Quotes text that is only white space, so that it can be seen."""
    return text if text.strip() else repr(text)


def fill(
    runner: InferenceRunner, texts: Sequence[str], top_k: int, targets: Sequence[str] | None
) -> list[list[list[Candidate]]]:
    """For each text, the `top_k` best candidates for each of its masks, or else all `targets`."""
    require(targets is None or targets, "targets is empty")
    model = runner.model
    require(top_k >= 1, f"top_k must be at least 1, got {top_k}")
    require(not model.config.causal, f"{model.name} predicts next tokens, so it cannot fill masks")
    require(model.predicts_tokens, f"{model.name} has no masked-token head, so it cannot fill masks")

    @cache
    def choices(after_space: bool) -> list[int] | None:
        if targets is None:
            return None
        return list(dict.fromkeys(_target_id(model.tokenizer, target, after_space) for target in targets))

    masked = []
    for number, text in enumerate(texts):
        name = "the text" if len(texts) == 1 else f"text {number}"
        masked.append(_encode_masked(model, text, name, choices))
    if model.config.decoder_layers:
        return [_fill_spans(runner, text, top_k) for text in masked]

    chunk_numbers = np.cumsum([len(text.positions) for text in masked]) // FILL_MASKS
    results = []
    for chunk_number in np.unique(chunk_numbers):
        chunk = [masked[index] for index in np.flatnonzero(chunk_numbers == chunk_number)]
        results += _fill_tokens(runner, chunk, top_k)
    return results


def generate(runner: InferenceRunner, sources: Sequence[Any], max_tokens: int, batch_size: int | None) -> list[str]:
    """The greedy output for each list of ids. Sources of similar lengths run together."""
    require(batch_size is None or batch_size >= 1, f"batch_size must be at least 1, got {batch_size}")
    tokenizer = runner.model.tokenizer
    dropped = (tokenizer.vocabulary.pad, tokenizer.vocabulary.eos)
    rows = _generation_rows(len(sources), batch_size)
    by_length = sorted(range(len(sources)), key=lambda index: len(sources[index]))
    outputs = [""] * len(sources)
    for start in range(0, len(sources), rows):
        indices = by_length[start : start + rows]
        empty_rows: list[list[int]] = [[]] * (rows - len(indices))
        batch = [sources[index] for index in indices] + empty_rows
        written = _decode(runner, _greedy, batch, forced=[], steps=max_tokens)
        for index, ids in zip(indices, written.tolist(), strict=False):
            outputs[index] = tokenizer.decode(token for token in ids if token not in dropped).strip()
    return outputs


def _generation_rows(texts: int, batch_size: int | None) -> int:
    if texts == 1:
        return 1
    if batch_size:
        return batch_size
    return MANY_ROWS if texts > FEW_ROWS else FEW_ROWS


def _encode_masked(model: Pretrained, text: str, name: str, choices: Callable[[bool], list[int] | None]) -> MaskedText:
    """`name` is what an error calls the text. `choices` gives the targets' ids after a space, or after none."""
    vocabulary = model.tokenizer.vocabulary
    mask_ids = vocabulary.sentinels if model.config.decoder_layers else [vocabulary.mask]
    text = _with_the_models_masks(model, text)
    encoding = model.tokenizer.backend.encode(text)
    ids = np.array(encoding.ids)
    positions = np.flatnonzero(np.isin(ids, np.array(mask_ids)))
    require(len(positions), f"{name} has nothing to fill: write [MASK] where a word is missing")
    limit = model.config.max_positions
    require(len(ids) <= limit, f"{name} has {len(ids):,} tokens, but the model takes only {limit:,}")
    # Some tokenizers count the space before a mask as a part of it.
    starts = [encoding.offsets[position][0] for position in positions]
    return MaskedText(ids, positions, [choices(" " in text[max(start - 1, 0) : start + 1]) for start in starts])


def _target_id(tokenizer: Tokenizer, target: str, after_space: bool) -> int:
    """The token that the target would be in the mask's place, or else the token of that name, such as "##s"."""
    [ids] = tokenizer.encode([f" {target.lstrip()}" if after_space else target])
    if len(ids) == 1 and ids[0] != tokenizer.unknown_id:
        return int(ids[0])
    named = tokenizer.id(target)
    # A byte-level tokenizer may have the word only as it is written within another word.
    lacks_the_space = after_space and tokenizer.encode([target])[0].tolist() == [named]
    if named is None or lacks_the_space:
        pieces = [tokenizer.decode([number]) for number in ids]
        raise InputError(
            f"the target {target!r} is not one token of the model, but {pieces}. Use `score` on whole texts"
        )
    return named


def _with_the_models_masks(model: Pretrained, text: str) -> str:
    """Replaces [MASK] and <mask> by the model's own mask token, or by sentinels that the text has not used."""
    if model.config.decoder_layers:
        masks = _unused_sentinels(text)
    else:
        masks = itertools.repeat(model.tokenizer.roles.get("mask", ""))
    replaced = re.sub(r"\[MASK\]|<mask>", lambda match: next(masks), text)
    return re.sub(r"\s+(?=<extra_id_\d+>)", "", replaced)  # Some tokenizers would make a token of that space.


def _unused_sentinels(text: str) -> Iterator[str]:
    for number in itertools.count():
        sentinel = f"<extra_id_{number}>"
        if sentinel not in text:
            yield sentinel


def _fill_tokens(runner: InferenceRunner, texts: list[MaskedText], top_k: int) -> list[list[list[Candidate]]]:
    """An encoder fills each mask with one token."""
    tokenizer = runner.model.tokenizer
    sequences = [EncodedSequence(text.ids, len(text.ids)) for text in texts]
    positions = [text.positions for text in texts]
    logits = runner.logits_at(sequences, positions, runner.model.config.max_positions, classify=False)
    by_mask = []
    choices = [ids for text in texts for ids in text.choices]
    for probs, targets in zip(scipy.special.softmax(logits, -1), choices, strict=True):
        tokens = _likeliest_tokens(tokenizer, probs, top_k, targets)
        by_mask.append([_candidate(tokenizer, [token], probs) for token in tokens])
    remaining = iter(by_mask)
    return [list(itertools.islice(remaining, len(text.positions))) for text in texts]


def _fill_spans(runner: InferenceRunner, text: MaskedText, top_k: int) -> list[list[Candidate]]:
    """An encoder-decoder fills the masks in order. Each is filled after the best spans for the masks before it."""
    tokenizer = runner.model.tokenizer
    vocabulary = tokenizer.vocabulary
    source = text.ids.tolist()
    sentinels = text.ids[text.positions].tolist()
    # The decoder writes a sentinel and a span for each mask, and then the end token.
    steps = bucket(len(sentinels) * (MAX_SPAN + 1) + 1)
    rest_of_span = [FREE] * (MAX_SPAN - 1) + [vocabulary.eos]

    written = []
    results = []
    for sentinel, targets in zip(sentinels, text.choices, strict=True):
        written.append(sentinel)
        [logits] = _decode(runner, _next_logits, [source], [written], steps)
        probs = scipy.special.softmax(logits)
        # Each likely first token gets a row, in which the decoder goes on greedily.
        rest = rest_of_span if targets is None else [vocabulary.eos]
        forced = [[*written, first, *rest] for first in _likeliest_tokens(tokenizer, probs, top_k, targets)]
        outputs = _decode(runner, _greedy, [source] * len(forced), forced, steps)
        spans = [_first_span(ids, vocabulary.special) for ids in outputs[:, len(written) :].tolist()]
        results.append([_candidate(tokenizer, span, probs) for span in spans])
        written += [token for token in spans[0] if token not in vocabulary.special]
    return results


def _first_span(ids: list[int], special: Container[int]) -> list[int]:
    """The first token, and all that follow it up to a special token."""
    first, *rest = ids
    return [first, *itertools.takewhile(lambda token: token not in special, rest)]


def _likeliest_tokens(tokenizer: Tokenizer, probs: np.ndarray, count: int, targets: list[int] | None) -> list[int]:
    """The `targets`, or else the `count` likeliest ids by `probs [vocabulary]` but for sentinels. The best is first."""
    if targets is not None:
        return sorted(targets, key=lambda token: -probs[token])
    sentinels = tokenizer.vocabulary.sentinels
    probs = probs[: tokenizer.vocabulary.size]
    # Sorting the whole vocabulary takes milliseconds, so only the tokens that reach a threshold are sorted.
    enough = min(count + len(sentinels), len(probs))
    threshold = np.partition(probs, -enough)[-enough]
    too_unlikely = probs < threshold  # It is false for NaN, so a broken model still gives candidates.
    likely = np.flatnonzero(~too_unlikely)
    ordered = likely[np.argsort(-probs[likely], kind="stable")]
    return ordered[~np.isin(ordered, sentinels)][:count].tolist()


def _candidate(tokenizer: Tokenizer, span: list[int], probs: np.ndarray) -> Candidate:
    """Its texts lose the white space around them, unless they are nothing else."""
    token = tokenizer.decode(span[:1])
    text = tokenizer.decode(span)
    return Candidate(span[0], token.strip() or token, float(probs[span[0]]), text.strip() or text)


def _decode(runner: InferenceRunner, function: Callable, sources: list, forced: list, steps: int) -> np.ndarray:
    """Runs `function` on a row for each source. The decoder must write each row's `forced` ids, and is then free."""
    vocabulary = runner.model.tokenizer.vocabulary
    rows = runner.rows_for(len(sources))
    length = bucket(max(map(len, sources)), runner.model.config.max_positions, SHORTEST_SOURCE)
    batch = {
        "tokens": _padded(sources, (rows, length), vocabulary.pad),
        "segments": _padded([[1] * len(ids) for ids in sources], (rows, length), 0),
        "forced": _padded(forced, (rows, steps), FREE),
    }
    return np.asarray(runner.run(function, batch, vocabulary.pad, vocabulary.eos))[: len(sources)]


def _padded(lists: list, shape: tuple[int, int], padding: int) -> np.ndarray:
    """An array of this `shape` whose first rows begin with the `lists`."""
    array = np.full(shape, padding, np.int32)
    for row, values in enumerate(lists):
        array[row, : len(values)] = values
    return array


def _greedy(module: Any, batch: Batch, pad: int, eos: int) -> Array:
    """The decoder's output `[rows, steps]`."""
    return module.generate(batch["tokens"], batch["segments"], batch["forced"], pad, eos)


def _next_logits(module: Any, batch: Batch, pad: int, eos: int) -> Array:
    """The logits `[rows, vocabulary]` of the token that follows the forced tokens."""
    is_forced = batch["forced"] >= 0
    targets = jnp.where(is_forced, batch["forced"], pad)
    previous = jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=pad)  # The targets, shifted right by one.
    encoded = module(batch["tokens"], batch["segments"])
    hidden = module.decode(encoded, batch["segments"], previous)
    return module.logits(hidden[jnp.arange(len(hidden)), is_forced.sum(1)])
