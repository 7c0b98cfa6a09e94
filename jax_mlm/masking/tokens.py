"""Token masking (Devlin et al., 2019, arXiv:1810.04805)."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.masking.checks import (
    as_ids,
    broadcastable,
    check_count,
    check_mean_span,
    check_share,
    check_shares,
    is_static,
)
from jax_mlm.masking.selection import changes, lowest, span_ids, target_count


def mask_tokens(
    key: jax.Array,
    tokens: ArrayLike,
    mask_id: int,
    vocab: int,
    rate: ArrayLike = 0.15,
    special: ArrayLike | None = None,
    *,
    special_ids: Iterable[int] = (),
    mask_prob: float = 0.8,
    random_prob: float = 0.1,
    word_ids: ArrayLike | None = None,
    exact: bool = False,
    max_selected: int | None = None,
    trim: bool = False,
    mean_span: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Selects positions to predict, and hides most of them.

    Name the padding in `special` or `special_ids`, or it is selected like any other token.

    Args:
        key: a PRNG key. Under `vmap` or `pmap`, pass a distinct one to each instance.
        tokens: `[..., length]` integers.
        mask_id: the mask token's id. It is never drawn as a random token.
        vocab: the vocabulary's size, without any padding of the embedding table.
        rate: the chance that a position (or word) is selected: a scalar, `[..., 1]` or `[...]` for each row, or
            `[..., length]` for each position. A whole word has the rate of its first piece. It may be traced.
        special: `[..., length]` booleans; true positions are never selected.
        special_ids: ids that are never selected and never drawn.
        mask_prob: the share of selected positions that become `mask_id`.
        random_prob: the share that become a random ordinary token. The rest stay as they are.
        word_ids: `[..., length]` integers. A run of equal ids is selected as a whole. -1 is never selected.
        exact: select max(1, round(the selectable positions' summed rates)) per row. Whole words may fall short
            of that, and exceed it only to select one word. A rate of 0 selects none, and ties round to even.
            With spans or a rate for each position, the positions' frequencies are then only near their rates.
        max_selected: a cap per row. Positions over it are neither corrupted nor labelled.
        trim: cut the run of `word_ids` that would pass the count or the cap, instead of leaving it out.
            This suits spans, which need not stay whole.
        mean_span: select spans of this many tokens on average, or with `word_ids` of this many words. A span ends
            at a special position. Selected spans may touch.

    Returns:
        `inputs` and `labels`, both int32 `[..., length]`. Labels hold the original id at selected
        positions and `IGNORE_INDEX` elsewhere.

    >>> tokens = jnp.array([1, 7, 8, 2, 0])
    >>> inputs, labels = mask_tokens(jax.random.key(0), tokens, 3, 20, 1.0, special_ids=(0, 1, 2))
    >>> labels.tolist()
    [-100, 7, 8, -100, -100]
    """
    tokens = as_ids("tokens", tokens)
    if not isinstance(special_ids, Iterable):
        raise TypeError(f"special_ids must be a sequence of ids, such as (0, 1, 2), got {special_ids!r}")
    reserved = special_ids if isinstance(special_ids, jax.Array) else list(special_ids)
    _check_ids(mask_id, vocab, reserved)
    check_shares("rate", rate)
    rate = broadcastable("rate", rate, tokens.shape)
    check_mean_span(mean_span)
    check_share("mask_prob", mask_prob)
    check_share("random_prob", random_prob)
    if is_static(mask_prob, random_prob) and float(mask_prob) + float(random_prob) > 1 + 1e-6:
        raise ValueError(f"mask_prob + random_prob must be at most 1, got {mask_prob} + {random_prob}")
    if max_selected is not None:
        check_count("max_selected", max_selected)
    if special is not None:
        special = jnp.asarray(special)
        message = "special marks positions, so it needs the shape of tokens; ids go in special_ids"
        chex.assert_equal_shape([tokens, special], custom_message=message)
    if word_ids is not None:
        word_ids = as_ids("word_ids", word_ids)
        chex.assert_equal_shape([tokens, word_ids], custom_message="word_ids needs the shape of tokens")
    reserved = as_ids("special_ids", reserved)
    return _mask(
        key,
        tokens,
        mask_id,
        vocab,
        reserved,
        rate,
        mask_prob,
        random_prob,
        special,
        word_ids,
        exact,
        max_selected,
        trim,
        float(mean_span),
    )


def _check_ids(mask_id: Any, vocab: Any, special_ids: Any) -> None:
    for name, value in (("mask_id", mask_id), ("vocab", vocab)):
        if np.ndim(value) != 0 or not jnp.issubdtype(jnp.result_type(value), jnp.integer):
            raise TypeError(f"{name} must be one integer, got {value!r}")
    if not is_static(mask_id, vocab, special_ids):
        return
    mask_id = int(mask_id)
    vocab = int(vocab)
    special_ids = np.asarray(special_ids).tolist()
    if not 0 <= mask_id < vocab:
        raise ValueError(f"mask_id {mask_id} is outside the vocabulary of {vocab}")
    outside = [token for token in special_ids if not 0 <= token < vocab]
    if outside:
        raise ValueError(f"special_ids {outside} are outside the vocabulary of {vocab}")
    if len({mask_id, *special_ids}) == vocab:
        raise ValueError(f"mask_id and special_ids leave no ordinary token in the vocabulary of {vocab}")


@partial(jax.jit, static_argnames=("exact", "max_selected", "trim", "mean_span"))
def _mask(
    key: jax.Array,
    tokens: jax.Array,
    mask_id: ArrayLike,
    vocab: ArrayLike,
    special_ids: jax.Array,
    rate: jax.Array,
    mask_prob: ArrayLike,
    random_prob: ArrayLike,
    special: jax.Array | None,
    word_ids: jax.Array | None,
    exact: bool,
    max_selected: int | None,
    trim: bool,
    mean_span: float,
) -> tuple[jax.Array, jax.Array]:
    """`mask_tokens`, after its arguments have been checked."""
    mask_id = jnp.asarray(mask_id, jnp.int32)
    vocab = jnp.asarray(vocab, jnp.int32)
    mask_prob = jnp.asarray(mask_prob, jnp.float32)
    random_prob = jnp.asarray(random_prob, jnp.float32)

    candidates = (tokens != special_ids.reshape(-1, *[1] * tokens.ndim)).all(0)
    if special is not None:
        candidates &= ~special.astype(bool)
    if word_ids is not None:
        candidates &= word_ids >= 0

    groups = word_ids  # The positions of a group are selected together.
    if mean_span > 1:
        key, span_key = jax.random.split(key)
        may_begin = jnp.ones_like(candidates) if word_ids is None else changes(word_ids)
        groups = span_ids(span_key, mean_span, may_begin, must_begin=changes(candidates))

    # A position's score decides whether it is selected, and its action decides what it becomes.
    scores, actions = jax.random.bits(key, (2, *tokens.shape), jnp.uint32)
    # This saves a third random draw. At replaced positions `scores` and `actions` are biased, but their XOR is uniform.
    random_ids = _ordinary_ids(scores ^ actions, jnp.append(special_ids, mask_id), vocab)

    if groups is not None:
        scores = _of_first_piece(scores, groups)
    whole_words = None if trim else word_ids
    selected = _select(scores, candidates, rate, whole_words, exact, max_selected, has_spans=mean_span > 1)

    action = _unit(actions)
    corrupted = jnp.where(action < mask_prob + random_prob, random_ids, tokens)
    corrupted = jnp.where(action < mask_prob, mask_id, corrupted)
    inputs = jnp.where(selected, corrupted, tokens)
    labels = jnp.where(selected, tokens, IGNORE_INDEX)
    return inputs, labels


def _select(
    scores: jax.Array,
    candidates: jax.Array,
    rate: jax.Array,
    word_ids: jax.Array | None,
    exact: bool,
    max_selected: int | None,
    has_spans: bool,
) -> jax.Array:
    """Marks the `candidates [..., length]` whose scores are low enough. No word of `word_ids` is cut."""
    by_position = rate.ndim > 0 and rate.shape[-1] > 1
    if by_position and word_ids is not None:
        rate = _of_first_piece(jnp.broadcast_to(rate, scores.shape), word_ids)
    is_drawn = _unit(scores) < rate

    row_rate = rate
    if by_position:  # A count or a cap takes the lowest scores, so those must follow the rates.
        candidates &= rate > 0
        scores = _tilted(scores, rate)
        summed_rate = jnp.where(candidates, rate, 0).sum(-1, keepdims=True)
        row_rate = summed_rate / jnp.maximum(candidates.sum(-1, keepdims=True), 1)
    if has_spans and word_ids is not None:  # Each word gets a score of its own, so a span can be cut between two.
        scores = scores // 2 + jnp.cumsum(changes(word_ids), -1, jnp.uint32)

    whole_words = word_ids is not None
    if exact:
        count = _exact_count(scores, candidates, row_rate, whole_words)
        if max_selected is not None:
            count = jnp.minimum(count, max_selected)
        return lowest(scores, candidates, count, split_ties=not whole_words)
    if max_selected is not None:
        return lowest(scores, candidates & is_drawn, max_selected, split_ties=not whole_words)
    return candidates & is_drawn


def _exact_count(scores: jax.Array, candidates: jax.Array, rate: jax.Array, whole_words: bool) -> jax.Array:
    """How many positions to select in each row, `[..., 1]`."""
    count = target_count(rate, candidates.sum(-1, keepdims=True))
    if not whole_words:
        return count
    # The word with the lowest score is selected even if it is longer than the count.
    lowest_score = jnp.min(scores, -1, keepdims=True, where=candidates, initial=jnp.uint32(0xFFFFFFFF))
    word_length = (candidates & (scores == lowest_score)).sum(-1, keepdims=True)
    return jnp.maximum(count, (count > 0) * word_length)


def _unit(bits: jax.Array) -> jax.Array:
    """Maps random 32-bit integers to floats in [0, 1), and keeps their order."""
    return (bits >> 8).astype(jnp.float32) / (1 << 24)


def _tilted(scores: jax.Array, rate: jax.Array) -> jax.Array:
    """Scores whose lowest hold each position about as often as its rate says. This is Pareto sampling (Rosén, 1997)."""
    draws = _unit(scores).clip(2**-25)
    tilted = jax.nn.sigmoid(jax.scipy.special.logit(draws) - jax.scipy.special.logit(rate))
    return (tilted * 2.0**31).astype(jnp.uint32)


def _of_first_piece(values: jax.Array, groups: jax.Array) -> jax.Array:
    """Gives each position of `values [..., length]` the value at which its run of equal `groups` begins."""
    index = jnp.arange(groups.shape[-1])
    starts = jax.lax.cummax(jnp.where(changes(groups), index, 0), groups.ndim - 1)
    return jnp.take_along_axis(values, starts, -1)


def _ordinary_ids(bits: jax.Array, excluded: jax.Array, vocab: jax.Array) -> jax.Array:
    """Maps random 32-bit integers to ids below `vocab` that are not in `excluded`, uniformly."""
    distinct = ~jnp.tril(excluded[:, None] == excluded, -1).any(-1)  # A repeated id counts once.
    excluded_before = (distinct & (excluded < excluded[:, None])).sum(-1, dtype=jnp.int32)
    ordinary_before = excluded - excluded_before
    ordinary_count = vocab - distinct.sum()
    # Draw a rank among the ordinary ids, and then step over each excluded id that comes before it.
    rank = (bits % ordinary_count.astype(jnp.uint32)).astype(jnp.int32)
    thresholds = jnp.sort(jnp.where(distinct, ordinary_before, vocab))
    # Comparing with every threshold at once takes XLA minutes to compile for a GPU.
    return rank + jnp.searchsorted(thresholds, rank, side="right", method="scan_unrolled")
