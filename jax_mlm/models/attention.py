"""Attention in plain XLA: dense for short rows, in blocks for long ones. Fused kernels share its signature."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jax_mlm.models.arrays import pad_axis, pad_to_multiple
from jax_mlm.models.matmuls import matmul
from jax_mlm.models.positions import disentangled_scores
from jax_mlm.text.batch import fold

DENSE_LIMIT = 512  # Up to this many queries, the whole score matrix is cheaper than a loop.
QUERY_BLOCK = 256
MIN_BAND_BLOCK = 32
MASK_VALUE = -1e30  # Finite, so that a query whose keys are all masked gives no NaN.


@dataclass(frozen=True)
class AttentionMask:
    """Which keys each query may attend to, and the bias and dropout of the scores.

    Attributes:
        query_segments: `[rows, queries]`. A query sees only keys of its own segment, which keeps packed
            documents apart (Krell et al., 2021, arXiv:2107.02027).
        key_segments: `[rows, keys]`.
        query_index: `[rows, queries]`, each query's position among the keys; None for 0, 1, 2, ...
        radius: a query sees only keys at most this many positions away. None means global attention.
        causal: hides later keys.
        bias: maps key index minus query index, `[..., queries, keys]`, to `[..., heads, queries, keys]`.
        dropout: the rate on the probabilities; it acts only with `dropout_keys [rows]`.
        offset_states: for disentangled attention, the state `[2 * keys + 1, width]` of each offset. A layer projects
            them to the queries and keys in `disentangled`.
    """

    query_segments: Array
    key_segments: Array
    query_index: Array | None = None
    radius: int | None = None
    causal: bool = False
    bias: Callable[[Array], Array] | None = None
    dropout: float = 0.0
    dropout_keys: Array | None = None
    offset_states: Array | None = None
    disentangled: tuple[Array, Array] | None = None

    def positions(self) -> Array:
        """Each query's position among the keys, `[rows or 1, queries]`."""
        if self.query_index is not None:
            return self.query_index
        return jnp.arange(self.query_segments.shape[1])[None]

    def offsets(self) -> Array:
        """Key index minus query index, `[rows or 1, queries, keys]`."""
        return jnp.arange(self.key_segments.shape[1]) - self.positions()[..., None]

    def biased(self, scores: Array, q: Array, k: Array) -> Array:
        """`scores [rows, heads, queries, keys]` with the terms for positions. `q` and `k` are as in `xla_attention`."""
        if self.disentangled is not None:
            return scores + disentangled_scores(q, k, *self.disentangled)
        if self.bias is not None:
            return scores + self.bias(self.offsets())
        return scores

    def visible(self) -> Array:
        """`[rows, queries, keys]` booleans."""
        visible = self.query_segments[:, :, None] == self.key_segments[:, None, :]
        if self.radius is not None:
            visible &= abs(self.offsets()) <= self.radius
        if self.causal:
            visible &= self.offsets() <= 0
        return visible


Attend = Callable[[Array, Array, Array, AttentionMask], Array]


def dropout(x: Array, rate: float, keys: Array | None) -> Array:
    """Drops entries of `x [rows, ...]`, each row by its own key."""
    if keys is None or rate == 0:
        return x
    key_words = jax.random.key_data(keys).reshape(len(x), -1, *[1] * (x.ndim - 1))
    index = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
    # A hash replaces jax.random, which takes longer than the rest of a small model. XLA can fuse the hash.
    bits = _hash(_hash(index + key_words[:, 0]) ^ key_words[:, 1])
    kept = bits >= jnp.uint32(rate * (1 << 32))
    return jnp.where(kept, x / (1 - rate), 0)


def _hash(x: Array) -> Array:
    """MurmurHash3's finaliser: flipping one input bit flips about half of the 32 output bits."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def needs_all_queries(length: int, radius: int | None) -> bool:
    """Whether it is cheaper to compute every query in its window than a few gathered queries over all keys."""
    return radius is not None and length > DENSE_LIMIT


def xla_attention(
    q: Array, k: Array, v: Array, mask: AttentionMask, dense: Attend | None = None, limit: int = DENSE_LIMIT
) -> Array:
    """Attention whose memory is linear in the length, unless it is disentangled. With a window, its time is linear too.

    Args:
        q: `[rows, queries, heads, size]`, already scaled.
        k, v: `[rows, keys, heads, size]`.
        dense: a kernel to run on each block, in place of `dense_attention`.
        limit: with more queries than this, `dense` is called block by block.

    Returns:
        The shape and type of `q`.
    """
    dense = dense_attention if dense is None else dense
    if mask.radius is not None and mask.query_index is None:
        block = max(mask.radius, MIN_BAND_BLOCK)
        band = block + 2 * mask.radius  # The keys that one block of queries sees.
        if 2 * band <= k.shape[1]:
            return _banded(dense, q, k, v, mask, block, mask.radius)
    if q.shape[1] <= limit or mask.disentangled:
        return dense(q, k, v, mask)
    return _blocked(dense, q, k, v, mask)


def dense_attention(q: Array, k: Array, v: Array, mask: AttentionMask) -> Array:
    """The reference: one `[rows, heads, queries, keys]` matrix of float32 scores.

    It puts the heads first, adds the mask, and divides last. That form needs the fewest passes over the scores,
    forwards and backwards.
    """
    scores = matmul("bhqd,bhkd->bhqk", q.swapaxes(1, 2), k.swapaxes(1, 2), jnp.float32)
    scores += jnp.where(mask.visible()[:, None], 0, MASK_VALUE)
    scores = mask.biased(scores, q, k)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    kept = dropout(weights, mask.dropout, mask.dropout_keys).astype(v.dtype)
    mixed = matmul("bhqk,bhkd->bhqd", kept, v.swapaxes(1, 2), jnp.float32) / weights.sum(-1, keepdims=True)
    return mixed.astype(v.dtype).swapaxes(1, 2)


def _blocks(x: Array, size: int, fill: int = 0) -> Array:
    """`[rows, length, ...]` to `[rows, blocks, size, ...]`, padded at the end."""
    return pad_to_multiple(x, size, axis=1, fill=fill).reshape(x.shape[0], -1, size, *x.shape[2:])


def _unblocked(blocks: Array, q: Array) -> Array:
    """Joins the results of all blocks into the shape of `q`, without the padding."""
    rows, length, heads, size = q.shape
    return blocks.reshape(rows, -1, heads, size)[:, :length]


def _blocked(dense: Attend, q: Array, k: Array, v: Array, mask: AttentionMask) -> Array:
    """One block of queries at a time; the backward pass computes each block's scores again."""

    def blocks_first(x: Array) -> Array:
        return _blocks(x, QUERY_BLOCK).swapaxes(0, 1)

    @jax.checkpoint
    def attend(block: tuple[Array, ...]) -> Array:
        queries, segments, positions, number = block
        dropout_keys = fold(mask.dropout_keys, number)
        block_mask = replace(mask, query_segments=segments, query_index=positions, dropout_keys=dropout_keys)
        return dense(queries, k, v, block_mask)

    queries = blocks_first(q)
    blocks = (queries, blocks_first(mask.query_segments), blocks_first(mask.positions()), jnp.arange(len(queries)))
    return _unblocked(jax.lax.map(attend, blocks).swapaxes(0, 1), q)


def _banded(dense: Attend, q: Array, k: Array, v: Array, mask: AttentionMask, block: int, radius: int) -> Array:
    """Each block of queries becomes a row of its own, with just the keys inside its windows."""

    def as_rows(blocks: Array) -> Array:
        return blocks.reshape(-1, *blocks.shape[2:])

    def with_margins(x: Array, fill: int = 0) -> Array:
        """Each block, between the end of the block before it and the start of the block after it."""
        blocks = _blocks(x, block, fill)
        padded = pad_axis(blocks, 1, before=1, after=1, fill=fill)
        left = padded[:, :-2, -radius:]
        right = padded[:, 2:, :radius]
        return as_rows(jnp.concatenate([left, blocks, right], 2))

    queries = _blocks(q, block)
    dropout_keys = mask.dropout_keys
    if dropout_keys is not None:
        dropout_keys = jax.vmap(lambda key: jax.random.split(key, queries.shape[1]))(dropout_keys).ravel()
    band = replace(
        mask,
        query_segments=as_rows(_blocks(mask.query_segments, block)),
        key_segments=with_margins(mask.key_segments, fill=-1),
        query_index=radius + jnp.arange(block)[None],
        dropout_keys=dropout_keys,
    )
    return _unblocked(dense(as_rows(queries), with_margins(k), with_margins(v), band), q)
