"""Span corruption (Raffel et al., 2020, arXiv:1910.10683)."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_mlm.masking.checks import as_ids, check_count, check_mean_span, is_static
from jax_mlm.masking.selection import first_positions, lowest


def span_counts(length: int, rate: float, mean_span: float) -> tuple[int, int]:
    """How many tokens are removed from a sequence, and in how many spans. The shapes and the masks both use this."""
    if rate == 0 or length < 2:
        return 0, 0
    noise = min(max(round(length * rate), 1), length - 1)
    spans = max(round(noise / mean_span), 1)
    # Spans never touch, so there must be enough kept tokens to separate them.
    return noise, min(spans, length - noise + 1)


def _corrupted_lengths(length: int, rate: float, mean_span: float) -> tuple[int, int]:
    """The lengths of the inputs and of the targets. Each has a sentinel for every span, and the end token."""
    noise, spans = span_counts(length, rate, mean_span)
    return length - noise + spans + 1, noise + spans + 1


def _check_settings(rate: float, mean_span: float) -> None:
    if not is_static(rate, mean_span):
        raise TypeError("rate and mean_span set the results' shapes, so they cannot be traced")
    if not 0 <= rate < 1:
        raise ValueError(f"rate must be at least 0 and below 1 (15% is 0.15), got {rate}")
    check_mean_span(mean_span)


def span_lengths(input_length: int, *, rate: float = 0.15, mean_span: float = 3.0) -> tuple[int, int]:
    """The longest raw length whose corrupted inputs fit `input_length`, and the length of its targets.

    >>> span_lengths(512)
    (568, 114)
    """
    _check_settings(rate, mean_span)
    check_count("input_length", input_length)
    if input_length < 1:
        raise ValueError("input_length must be at least 1, for the end-of-sequence token")
    raw = int(input_length) - 1
    while _corrupted_lengths(raw + 1, rate, mean_span)[0] <= input_length:
        raw += 1
    return raw, _corrupted_lengths(raw, rate, mean_span)[1]


def corrupt_spans(
    key: jax.Array,
    tokens: ArrayLike,
    *,
    sentinel_ids: Sequence[int] | ArrayLike,
    eos_id: int,
    pad_id: int,
    rate: float = 0.15,
    mean_span: float = 3.0,
) -> tuple[jax.Array, jax.Array]:
    """Replaces spans by sentinels, and lists the spans as targets.

    It draws uniformly among all arrangements, so it can mask every position, though those near a row's ends less often.
    A row of two or more tokens loses at least one and keeps at least one. The paper's own sampler always keeps the
    first token and masks the last.

    Args:
        key: a PRNG key.
        tokens: `[..., length]` integers; each row is one sequence, padded on the right with `pad_id`.
        sentinel_ids: the ids for the first span, the second, and so on.
        eos_id: ends the inputs and the targets. A row that is all padding stays so.
        pad_id: pads `tokens` and the results.
        rate: the share of a row's real tokens that is removed.
        mean_span: the spans' mean length.

    Returns:
        int32 `inputs [..., length - noise + spans + 1]` and `targets [..., noise + spans + 1]`, where
        noise = round(rate x length) and spans = round(noise / mean_span).

    >>> ids = dict(sentinel_ids=[99, 98], eos_id=1, pad_id=0)
    >>> inputs, targets = corrupt_spans(jax.random.key(0), jnp.arange(10, 30), **ids)
    >>> inputs.shape, targets.shape
    ((19,), (5,))
    """
    tokens = as_ids("tokens", tokens)
    sentinels = as_ids("sentinel_ids", sentinel_ids)
    _check_settings(rate, mean_span)
    if is_static(eos_id, pad_id) and eos_id == pad_id:
        raise ValueError(f"eos_id and pad_id must differ, but both are {eos_id}")
    length = tokens.shape[-1]
    _, spans = span_counts(length, rate, mean_span)
    if sentinels.ndim != 1 or spans > sentinels.size:
        raise ValueError(f"{length} tokens need a list of {spans} sentinel_ids, got shape {sentinels.shape}")
    return _corrupt(key, tokens, sentinels, eos_id, pad_id, float(rate), float(mean_span))


@partial(jax.jit, static_argnames=("rate", "mean_span"))
def _corrupt(
    key: jax.Array, tokens: jax.Array, sentinels: jax.Array, eos: int, pad: int, rate: float, mean_span: float
) -> tuple[jax.Array, jax.Array]:
    *leading, length = tokens.shape
    counts_by_length = np.array([span_counts(n, rate, mean_span) for n in range(length + 1)], np.int32)
    _, max_spans = span_counts(length, rate, mean_span)
    input_length, target_length = _corrupted_lengths(length, rate, mean_span)
    index = jnp.arange(length + 1, dtype=jnp.int32)

    def compact(values: jax.Array, kept: jax.Array, size: int) -> jax.Array:
        """The `kept` values, moved to the front and padded to `size`."""
        slots = jnp.where(kept, jnp.cumsum(kept) - 1, size)
        return jnp.full(size, pad, jnp.int32).at[slots].set(values, mode="drop")

    def corrupt_row(key: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        row = jnp.append(row, jnp.asarray(pad, jnp.int32))  # This makes room for the end token.
        text_length = jnp.where(row != pad, index + 1, 0).max()
        is_end = (index == text_length) & (text_length > 0)
        row = jnp.where(is_end, jnp.asarray(eos, jnp.int32), row)

        noise, spans = jnp.asarray(counts_by_length)[text_length]
        removed = _span_mask(key, index, text_length, noise, spans, max_spans)
        begins_span = removed & ~jnp.roll(removed, 1)
        # Each position gets the sentinel of the last span that has begun. The 0 before the first span is never used.
        sentinel = jnp.append(0, sentinels).astype(jnp.int32)[jnp.cumsum(begins_span)]

        # In the inputs, a span's first position holds its sentinel, and its other positions are dropped.
        kept = (index < text_length) & ~removed
        inputs = compact(jnp.where(begins_span, sentinel, row), kept | begins_span | is_end, input_length)

        # In the targets, each position offers two entries: a sentinel, and then its token.
        entries = jnp.stack([sentinel, row], -1)
        used = jnp.stack([begins_span, removed | is_end], -1)
        return inputs, compact(entries.ravel(), used.ravel(), target_length)

    rows = math.prod(leading)
    inputs, targets = jax.vmap(corrupt_row)(jax.random.split(key, rows), tokens.reshape(rows, length))
    return inputs.reshape(*leading, input_length), targets.reshape(*leading, target_length)


def _span_mask(
    key: jax.Array, index: jax.Array, text_length: jax.Array, noise: jax.Array, spans: jax.Array, max_spans: int
) -> jax.Array:
    """Draws uniformly among all ways to lay `spans` spans, `noise` tokens in all, over `text_length` positions."""
    cut_scores, gap_scores = jax.random.bits(key, (2, index.size), jnp.uint32)

    # Cut the removed tokens into spans. This gives the number of removed tokens before each span.
    cuts = lowest(cut_scores, (index > 0) & (index < noise), jnp.maximum(spans - 1, 0), split_ties=True)
    removed_before = first_positions(cuts | (index == 0) | (index == noise), max_spans + 1)

    # Put each span into its own gap between the kept tokens. This gives the number of kept tokens before each span.
    # A span may also come before the first kept token or after the last. The paper's sampler is less random.
    gaps = lowest(gap_scores, index <= text_length - noise, spans, split_ties=True)
    kept_before = first_positions(gaps, max_spans)

    starts = kept_before + removed_before[:-1]
    ends = kept_before + removed_before[1:]
    in_span = (kept_before >= 0) & (starts <= index[:, None]) & (index[:, None] < ends)
    return in_span.any(-1)
