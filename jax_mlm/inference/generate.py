"""Fills masks with the best candidates, and generates text with an encoder-decoder."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jax_mlm.inference.runner import InferenceRunner, bucket
from jax_mlm.models import Pretrained
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import EncodedSequence
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import require

GENERATION_ROWS, FEW_ROWS = 32, 8  # Each number of rows is compiled anew, so there are only these, and 1.
SHORTEST_SOURCE = 32
FILL_MASKS = 256  # Each mask has a probability for every token, so only about this many are filled at once.
MAX_SPAN = 12


@dataclass(frozen=True)
class Candidate:
    """A token for a mask, with its probability.

    `text` is all that fills the mask: the token, and for an encoder-decoder the rest of its greedy span.
    """

    token_id: int
    token: str
    score: float
    text: str


def visible(text: str) -> str:
    """Quotes text that is only white space, so that it can be seen."""
    return text if text.strip() else repr(text)


def fill(runner: InferenceRunner, texts: Sequence[str], top_k: int) -> list[list[list[Candidate]]]:
    """For each text, the `top_k` best candidates for each of its masks."""
    model, config = runner.model, runner.model.config
    require(top_k >= 1, f"top_k must be at least 1, got {top_k}")
    require(not config.causal, f"{model.name} predicts next tokens, so it cannot fill masks")
    require(model.predicts_tokens, f"{model.name} has no masked-token head, so it cannot fill masks")
    names = ["the text"] if len(texts) == 1 else [f"text {number}" for number in range(len(texts))]
    masked = [_masked(model, text, name) for text, name in zip(texts, names, strict=True)]
    if config.decoder_layers:
        return [_fill_spans(runner, ids.tolist(), ids[positions].tolist(), top_k) for ids, positions in masked]
    chunks = np.cumsum([len(positions) for _, positions in masked]) // FILL_MASKS
    by_chunk = ([masked[number] for number in np.flatnonzero(chunks == chunk)] for chunk in np.unique(chunks))
    return [result for chunk in by_chunk for result in _fill_tokens(runner, chunk, top_k)]


def _masked(model: Pretrained, text: str, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The text's ids, and the positions of its masks."""
    ids, limit = np.array(model.tokenizer.backend.encode(_with_own_masks(model, text)).ids), model.config.max_positions
    vocabulary = model.tokenizer.vocabulary
    masks = vocabulary.sentinels if model.config.decoder_layers else [vocabulary.mask]
    positions = np.flatnonzero(np.isin(ids, np.array(masks)))
    require(len(positions), f"{name} has nothing to fill: write [MASK] where a word is missing")
    require(len(ids) <= limit, f"{name} has {len(ids):,} tokens, but the model takes only {limit:,}")
    return ids, positions


def _fill_tokens(runner: InferenceRunner, masked: list[tuple], top_k: int) -> list[list[list[Candidate]]]:
    tokenizer, limit = runner.model.tokenizer, runner.model.config.max_positions
    sequences, positions = [EncodedSequence(ids, len(ids)) for ids, _ in masked], [own for _, own in masked]
    probs = scipy.special.softmax(runner.logits_at(sequences, positions, limit, classify=False), -1)
    masks = ([_candidate(tokenizer, [token], row) for token in _best(tokenizer, row, top_k)] for row in probs)
    return [list(itertools.islice(masks, len(own))) for own in positions]


def generate(runner: InferenceRunner, texts: Sequence[Any], max_tokens: int, batch_size: int | None) -> list[str]:
    """The greedy output for each list of ids. Texts of similar lengths run together."""
    require(batch_size is None or batch_size >= 1, f"batch_size must be at least 1, got {batch_size}")
    order, outputs = sorted(range(len(texts)), key=lambda i: len(texts[i])), [""] * len(texts)
    usual = GENERATION_ROWS if len(texts) > FEW_ROWS else FEW_ROWS
    rows, tokenizer = 1 if len(texts) == 1 else batch_size or usual, runner.model.tokenizer
    ends = tokenizer.vocabulary.pad, tokenizer.vocabulary.eos
    for start in range(0, len(order), rows):
        chosen = order[start : start + rows]
        sources = [texts[i] for i in chosen] + [[]] * (rows - len(chosen))
        for i, ids in zip(chosen, _decode(runner, _greedy, sources, [], max_tokens).tolist(), strict=False):
            outputs[i] = tokenizer.decode(token for token in ids if token not in ends).strip()
    return outputs


def _with_own_masks(model: Pretrained, text: str) -> str:
    """Replaces [MASK] and <mask> by the model's own mask token, or by sentinels that the text has not used."""
    sentinels = (name for n in itertools.count() if (name := f"<extra_id_{n}>") not in text)
    own = sentinels if model.config.decoder_layers else itertools.repeat(model.tokenizer.roles.get("mask", ""))
    text = re.sub(r"\[MASK\]|<mask>", lambda _: next(own), text)
    return re.sub(r"\s+(?=<extra_id_\d+>)", "", text)  # Some tokenizers would make a token of that space.


def _best(tokenizer: Tokenizer, probs: np.ndarray, count: int) -> list[int]:
    probs, sentinels = probs[: tokenizer.vocabulary.size], tokenizer.vocabulary.sentinels
    enough = min(count + len(sentinels), len(probs))
    likely = np.flatnonzero(~(probs < np.partition(probs, -enough)[-enough]))  # Sorting them all takes milliseconds.
    order = likely[np.argsort(-probs[likely], kind="stable")]
    return order[~np.isin(order, sentinels)][:count].tolist()


def _candidate(tokenizer: Tokenizer, span: list[int], probs: np.ndarray) -> Candidate:
    token, text = tokenizer.decode(span[:1]), tokenizer.decode(span)
    return Candidate(span[0], token.strip() or token, float(probs[span[0]]), text.strip() or text)


def _fill_spans(runner: InferenceRunner, ids: list[int], sentinels: list[int], top_k: int) -> list[list[Candidate]]:
    """Fills the masks in order. Each is filled after the best spans for the masks before it."""
    tokenizer, written, results = runner.model.tokenizer, [], []
    special, steps = tokenizer.vocabulary.special, bucket(len(sentinels) * (MAX_SPAN + 1) + 1)
    for sentinel in sentinels:
        written.append(sentinel)
        probs = scipy.special.softmax(_decode(runner, _next_logits, [ids], [written], steps)[0])
        free = [-1] * (MAX_SPAN - 1)
        forced = [[*written, first, *free, tokenizer.vocabulary.eos] for first in _best(tokenizer, probs, top_k)]
        outputs = _decode(runner, _greedy, [ids] * len(forced), forced, steps)[:, len(written) :].tolist()
        spans = [[first, *itertools.takewhile(lambda token: token not in special, rest)] for first, *rest in outputs]
        results.append([_candidate(tokenizer, span, probs) for span in spans])
        written += [token for token in spans[0] if token not in special]
    return results


def _decode(runner: InferenceRunner, function: Callable, sources: list, forced: list, steps: int) -> np.ndarray:
    """Runs `function` on a row for each source. The decoder must output the `forced` ids, and chooses at -1."""
    vocabulary, rows = runner.model.tokenizer.vocabulary, -(-len(sources) // runner.devices) * runner.devices
    length = bucket(max(map(len, sources)), runner.model.config.max_positions, SHORTEST_SOURCE)

    def padded(lists: list, width: int, fill: int) -> np.ndarray:
        return np.array([[*ids, *[fill] * (width - len(ids))] for ids in lists + [[]] * (rows - len(lists))], np.int32)

    batch = {"tokens": padded(sources, length, vocabulary.pad), "forced": padded(forced, steps, -1)}
    batch["segments"] = padded([[1] * len(ids) for ids in sources], length, 0)
    return np.asarray(runner.run(function, batch, vocabulary.pad, vocabulary.eos))[: len(sources)]


def _greedy(module: Any, batch: Batch, pad: int, eos: int) -> Array:
    return module.generate(batch["tokens"], batch["segments"], batch["forced"], pad, eos)


def _next_logits(module: Any, batch: Batch, pad: int, eos: int) -> Array:
    """The logits `[rows, vocabulary]` of the token that follows the forced tokens."""
    given = batch["forced"] >= 0
    previous = jnp.pad(jnp.where(given, batch["forced"], pad)[:, :-1], ((0, 0), (1, 0)), constant_values=pad)
    hidden = module.decode(module(batch["tokens"], batch["segments"]), batch["segments"], previous)
    return module.logits(hidden[jnp.arange(len(hidden)), given.sum(1)])
