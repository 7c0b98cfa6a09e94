"""Attention in plain XLA: dense for short rows, in blocks for long ones. Fused kernels share its signature."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jax_mlm.models.matmul import matmul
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
        radius: the radius of a sliding window. None means global attention.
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
        return jnp.arange(self.query_segments.shape[1])[None] if self.query_index is None else self.query_index

    def offsets(self) -> Array:
        """Key index minus query index, `[rows or 1, queries, keys]`."""
        return jnp.arange(self.key_segments.shape[1]) - self.positions()[..., None]

    def biased(self, scores: Array, q: Array, k: Array) -> Array:
        """`scores [rows, heads, queries, keys]` with the terms for positions. `q` and `k` are as in `xla_attention`."""
        if self.disentangled is not None:
            return scores + disentangled_scores(q, k, *self.disentangled)
        return scores if self.bias is None else scores + self.bias(self.offsets())

    def visible(self) -> Array:
        """`[rows, queries, keys]` booleans."""
        visible = self.query_segments[:, :, None] == self.key_segments[:, None, :]
        if self.radius is not None:
            visible &= abs(self.offsets()) <= self.radius
        return visible & (self.offsets() <= 0) if self.causal else visible


Attend = Callable[[Array, Array, Array, AttentionMask], Array]


def dropout(x: Array, rate: float, keys: Array | None) -> Array:
    """Drops entries of `x [rows, ...]`, each row by its own key."""
    if keys is None or rate == 0:
        return x
    words = jax.random.key_data(keys).reshape(len(x), -1, *[1] * (x.ndim - 1))
    place = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
    # A hash replaces jax.random, which takes longer than the rest of a small model. XLA can fuse the hash.
    bits = _mixed(_mixed(place + words[:, 0]) ^ words[:, 1])
    return jnp.where(bits >= jnp.uint32(rate * (1 << 32)), x / (1 - rate), 0)


def _mixed(x: Array) -> Array:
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
        if 2 * (block + 2 * mask.radius) <= k.shape[1]:
            return _banded(dense, q, k, v, mask, block, mask.radius)
    return dense(q, k, v, mask) if q.shape[1] <= limit or mask.disentangled else _blocked(dense, q, k, v, mask)


def dense_attention(q: Array, k: Array, v: Array, mask: AttentionMask) -> Array:
    """The reference: one `[rows, heads, queries, keys]` matrix of float32 scores.

    It puts the heads first, adds the mask, and divides last. That form needs the fewest passes over the scores,
    forwards and backwards.
    """
    scores = matmul("bhqd,bhkd->bhqk", q.swapaxes(1, 2), k.swapaxes(1, 2), jnp.float32)
    scores = mask.biased(scores + jnp.where(mask.visible()[:, None], 0, MASK_VALUE), q, k)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    kept = dropout(weights, mask.dropout, mask.dropout_keys).astype(v.dtype)
    mixed = matmul("bhqk,bhkd->bhqd", kept, v.swapaxes(1, 2), jnp.float32) / weights.sum(-1, keepdims=True)
    return mixed.astype(v.dtype).swapaxes(1, 2)


def _blocks(x: Array, size: int, fill: int = 0) -> Array:
    """`[rows, length, ...]` to `[rows, blocks, size, ...]`, padded at the end."""
    padding = [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, padding, constant_values=fill).reshape(x.shape[0], -1, size, *x.shape[2:])


def _blocked(dense: Attend, q: Array, k: Array, v: Array, mask: AttentionMask) -> Array:
    """One block of queries at a time; the backward pass computes each block's scores again."""
    parts = [_blocks(x, QUERY_BLOCK).swapaxes(0, 1) for x in (q, mask.query_segments, mask.positions())]

    @jax.checkpoint
    def attend(block: tuple[Array, ...]) -> Array:
        queries, segments, index, number = block
        keys = fold(mask.dropout_keys, number)
        part = replace(mask, query_segments=segments, query_index=index, dropout_keys=keys)
        return dense(queries, k, v, part)

    out = jax.lax.map(attend, (*parts, jnp.arange(len(parts[0]))))
    return out.swapaxes(0, 1).reshape(q.shape[0], -1, *q.shape[2:])[:, : q.shape[1]]


def _banded(dense: Attend, q: Array, k: Array, v: Array, mask: AttentionMask, block: int, radius: int) -> Array:
    """Each block of queries becomes a row of its own, with just the keys that it can reach."""

    def as_rows(x: Array) -> Array:
        return x.reshape(-1, *x.shape[2:])

    def with_margins(x: Array, fill: int = 0) -> Array:
        x = _blocks(x, block, fill)
        around = jnp.pad(x, [(0, 0), (1, 1)] + [(0, 0)] * (x.ndim - 2), constant_values=fill)
        return as_rows(jnp.concatenate([around[:, :-2, -radius:], x, around[:, 2:, :radius]], 2))

    queries, keys = _blocks(q, block), mask.dropout_keys
    band = replace(
        mask,
        query_segments=as_rows(_blocks(mask.query_segments, block)),
        key_segments=with_margins(mask.key_segments, -1),
        query_index=radius + jnp.arange(block)[None],
        dropout_keys=None if keys is None else jax.vmap(lambda x: jax.random.split(x, queries.shape[1]))(keys).ravel(),
    )
    out = dense(as_rows(queries), with_margins(k), with_margins(v), band)
    return out.reshape(q.shape[0], -1, *q.shape[2:])[:, : q.shape[1]]
