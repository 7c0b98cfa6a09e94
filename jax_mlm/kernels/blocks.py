"""Which blocks of the attention matrix a fused kernel must visit, given packed documents and a window."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_mlm.models import AttentionMask

# The running maximum of an online softmax starts above MASK_VALUE, so that a block in which a query sees nothing adds
# nothing to it.
FIRST_MAXIMUM = -1e20


class BlockMask(NamedTuple):
    """A query sees the keys of its own segment whose index lies from `first` to `last`.

    `key_segments` is `[rows, keys]`, and the others are `[rows, queries]`.
    """

    query_segments: Any
    first: Any
    last: Any
    key_segments: Any


def block_mask(mask: AttentionMask, block: int) -> BlockMask:
    """The mask as ranges, padded to whole blocks. The added queries see nothing, and nothing sees the added keys."""
    keys = mask.key_segments.shape[1]
    positions = jnp.broadcast_to(mask.positions(), mask.query_segments.shape)
    # Global attention is a window that is wide enough for every key.
    radius = keys + positions.shape[1] if mask.radius is None else mask.radius
    last = jnp.minimum(positions if mask.causal else positions + radius, keys - 1)

    def padded(x: Array, **options: Any) -> Array:
        return jnp.pad(x.astype(jnp.int32), ((0, 0), (0, -x.shape[1] % block)), **options)

    return BlockMask(
        padded(mask.query_segments, mode="edge"),
        padded(positions - radius, constant_values=keys),
        padded(last, constant_values=-1),
        padded(mask.key_segments, mode="edge"),
    )


def pad_to_blocks(x: Array, block: int, size: int) -> Array:
    """Pads `x [rows, length, heads, size]` with zeros to whole blocks, and to heads of `size`."""
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % block), (0, 0), (0, size - x.shape[3])))


def touching_blocks(mask: BlockMask, block: int) -> Array:
    """`[rows, query blocks, key blocks]`: false where no query of the one block can see a key of the other."""
    query_low, query_high, key_low, key_high = _segment_bounds(mask, block)
    key_starts = jnp.arange(0, mask.key_segments.shape[1], block)
    return (
        (query_low <= key_high)
        & (query_high >= key_low)
        & (_by_block(mask.first, block).min(-1, keepdims=True) < key_starts + block)
        & (_by_block(mask.last, block).max(-1, keepdims=True) >= key_starts)
    )


def open_blocks(mask: BlockMask, block: int) -> Array:
    """`[rows, query blocks, key blocks]`: true where every query sees every key, so that no score must be hidden."""
    query_low, query_high, key_low, key_high = _segment_bounds(mask, block)
    key_starts = jnp.arange(0, mask.key_segments.shape[1], block)
    return (
        (query_low == key_high)
        & (query_high == key_low)
        & (_by_block(mask.first, block).max(-1, keepdims=True) <= key_starts)
        & (_by_block(mask.last, block).min(-1, keepdims=True) >= key_starts + block - 1)
    )


def spans(touching: Array) -> tuple[Array, Array]:
    """From `touching [rows, blocks, others]`, the range that each block visits: start and stop, `[rows, blocks]`."""
    others = jnp.arange(touching.shape[-1], dtype=jnp.int32)
    start = jnp.where(touching, others, len(others)).min(-1)
    stop = jnp.where(touching, others + 1, 0).max(-1)
    return start, stop


def _by_block(x: Array, block: int) -> Array:
    return x.reshape(len(x), -1, block)


def _segment_bounds(mask: BlockMask, block: int) -> tuple[Array, Array, Array, Array]:
    """The lowest and highest segment in each block of queries `[rows, blocks, 1]`, and of keys `[rows, 1, blocks]`."""

    def padding_last(segments: Array) -> Array:
        # Documents are numbered upwards and padding (segment 0) follows them. Sorting it last keeps the ranges narrow.
        return jnp.where(segments == 0, jnp.iinfo(jnp.int32).max, segments)

    queries = _by_block(padding_last(mask.query_segments), block)
    keys = _by_block(padding_last(mask.key_segments), block)
    return queries.min(-1)[:, :, None], queries.max(-1)[:, :, None], keys.min(-1)[:, None], keys.max(-1)[:, None]
