"""Choosing positions within rows, with static shapes and no sort."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def target_count(rate: ArrayLike, candidates: ArrayLike) -> jax.Array:
    """How many positions to select: round(rate x candidates), and at least 1 unless the rate is 0."""
    product = jnp.asarray(rate, jnp.float32) * jnp.asarray(candidates, jnp.float32)
    # Rounding to 1/256 first removes the float32 error, so that 0.15 x 190 is exactly 28.5.
    count = jnp.round(jnp.round(product * 256) / 256).astype(jnp.int32)
    return jnp.maximum(count, product > 0)


def span_ids(key: jax.Array, mean_span: float, may_begin: jax.Array, must_begin: jax.Array) -> jax.Array:
    """Numbers the spans of each row, `[..., length]`. Their lengths are geometric (Joshi et al., 2020).

    A span begins at each position of `must_begin`, and with the chance 1 / `mean_span` at each of `may_begin`.
    """
    begins = jax.random.bernoulli(key, 1 / mean_span, may_begin.shape)
    return jnp.cumsum((begins & may_begin) | must_begin, -1)


def changes(ids: jax.Array) -> jax.Array:
    """Marks the positions of `ids [..., length]` that differ from the one before them."""
    return ids != jnp.roll(ids, 1, -1)


def lowest(scores: jax.Array, candidates: jax.Array, budget: ArrayLike, *, split_ties: bool) -> jax.Array:
    """Marks up to `budget` candidates per row, those with the lowest scores.

    A binary search, bit by bit, finds the highest cut that has at most `budget` candidates below it.

    Args:
        scores: `[..., length]` uint32.
        candidates: `[..., length]` booleans.
        budget: `[..., 1]` or a scalar.
        split_ties: if false, equal scores (a word's pieces) are taken together or not at all.
    """

    def count_below(cut: jax.Array) -> jax.Array:
        return (candidates & (scores < cut)).sum(-1, keepdims=True)

    def try_bit(index: jax.Array, cut: jax.Array) -> jax.Array:
        raised = cut | (jnp.uint32(1 << 31) >> jnp.asarray(index, jnp.uint32))
        return jnp.where(count_below(raised) <= budget, raised, cut)

    # The first round is outside the loop, so the carry has the inputs' shape and shard_map type.
    cut = jax.lax.fori_loop(1, 32, try_bit, try_bit(jnp.int32(0), jnp.uint32(0)))
    chosen = candidates & (scores < cut)
    if not split_ties:
        return chosen
    tied = candidates & (scores == cut)
    return chosen | (tied & (jnp.cumsum(tied, -1) <= budget - count_below(cut)))


def first_positions(marked: jax.Array, count: int) -> jax.Array:
    """The first `count` marked indices of each row, then -1: `[..., length]` to `[..., count]`."""
    length = marked.shape[-1]
    # Earlier positions get higher priorities, and unmarked ones get 0.
    priorities = jnp.where(marked, length - jnp.arange(length, dtype=jnp.int32), 0)
    missing = max(0, count - length)
    priorities = jnp.pad(priorities, [(0, 0)] * (marked.ndim - 1) + [(0, missing)])
    top, _ = jax.lax.top_k(priorities, count)
    return jnp.where(top > 0, length - top, -1)
