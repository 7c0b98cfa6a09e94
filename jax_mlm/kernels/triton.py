"""FlashAttention-2 (Dao, 2023, arXiv:2307.08691) for NVIDIA GPUs, written in Pallas and compiled by Triton.

A block of queries visits only the blocks of keys that its documents and its window touch, forwards and backwards, and
no scores are stored. It serves the GPUs and the type that `mosaic.py` does not, for as long as JAX has this back end.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jax_mlm.kernels.blocks import FIRST_MAXIMUM, BlockMask, block_mask, pad_to_blocks, spans, touching_blocks
from jax_mlm.models import MASK_VALUE, AttentionMask

BLOCK = 64  # Queries or keys at a time. Small blocks waste little work on a window of 128 or on short documents.
SMALLEST_HEAD = 16  # The smallest matrix dimension that Triton can multiply.
Ref = Any  # A kernel's view of an array in device memory.


def flash_attention(q: Array, k: Array, v: Array, mask: AttentionMask, interpret: bool = False) -> Array:
    """Attention without a bias or dropout, at any length. A query that sees no key gives zeros.

    Args:
        q: `[rows, queries, heads, size]`, already scaled.
        k, v: `[rows, keys, heads, size]`.
        interpret: runs the kernels as ordinary JAX code, on any device.
    """
    size = q.shape[-1]
    padded_size = max(pl.next_power_of_2(size), SMALLEST_HEAD)
    padded = [pad_to_blocks(x, BLOCK, padded_size) for x in (q, k, v)]
    out = _attend(interpret, *padded, block_mask(mask, BLOCK))
    return out[:, : q.shape[1], :, :size]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(interpret: bool, q: Array, k: Array, v: Array, mask: BlockMask) -> Array:
    return _forward(interpret, q, k, v, mask)[0]


def _forward(interpret: bool, q: Array, k: Array, v: Array, mask: BlockMask) -> tuple[Array, tuple]:
    rows, queries, heads, _ = q.shape
    per_query = jax.ShapeDtypeStruct((rows, heads, queries), jnp.float32)
    touching = touching_blocks(mask, BLOCK)
    out, logsumexps = _launch(_forward_kernel, touching, (mask, q, k, v), (q, per_query), interpret)
    return out, (q, k, v, mask, out, logsumexps)


def _backward(interpret: bool, saved: tuple, d_out: Array) -> tuple:
    """Two kernels, so that each gradient has one writer: no atomic additions, and the same bits in every run."""
    q, k, v, mask, out, logsumexps = saved
    # A query's baseline is the product of its output and that output's gradient.
    baselines = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1).swapaxes(1, 2)
    inputs = (mask, q, k, v, d_out, logsumexps, baselines)
    touching = touching_blocks(mask, BLOCK)
    [d_q] = _launch(_query_gradient_kernel, touching, inputs, (q,), interpret)
    d_k, d_v = _launch(_key_gradient_kernel, touching.swapaxes(1, 2), inputs, (k, v), interpret)
    return d_q, d_k, d_v, None


_attend.defvjp(_forward, _backward)


def _launch(kernel: Callable[..., None], touching: Array, inputs: tuple, outputs: tuple, interpret: bool) -> tuple:
    """Runs `kernel` once for each block, head and row. It may read its whole row and head, and writes one block.

    Args:
        touching: `[rows, blocks, others]`, which says what each of the kernel's blocks must visit.
        inputs: arrays that are `[rows, length, heads, size]`, `[rows, heads, length]` or `[rows, length]`.
        outputs: arrays with the shapes and types of the results.
    """
    from jax.experimental.pallas import triton

    def view(x: Any, one_block: bool) -> pl.BlockSpec:
        """What a kernel sees of `x`: one row and head. Of that, it sees block `i`, or else all from the offset 0."""
        length = BLOCK if one_block else x.shape[1 if x.ndim == 4 else -1]
        if x.ndim == 4:
            return pl.BlockSpec((None, length, None, x.shape[3]), lambda i, head, row: (row, i * one_block, head, 0))
        if x.ndim == 3:
            return pl.BlockSpec((None, None, length), lambda i, head, row: (row, head, i * one_block))
        return pl.BlockSpec((None, length), lambda i, head, row: (row, i * one_block))

    rows, _, heads, _ = outputs[0].shape
    inputs = (spans(touching), *inputs)
    return pl.pallas_call(
        kernel,
        out_shape=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs),
        grid=(touching.shape[1], heads, rows),
        in_specs=jax.tree.map(partial(view, one_block=False), inputs),
        out_specs=tuple(view(x, one_block=True) for x in outputs),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name=f"flash{kernel.__name__.removesuffix('_kernel')}",
    )(*inputs)


def _block(ref: Ref, number: Array) -> Array:
    """Loads one block of a `[length]` or `[length, size]` array."""
    return ref[pl.ds(pl.multiple_of(number * BLOCK, BLOCK), BLOCK)]


def _dot(a: Array, b: Array) -> Array:
    precision = "highest" if b.dtype == jnp.float32 else None
    return jnp.dot(a.astype(b.dtype), b, precision=precision, preferred_element_type=jnp.float32)


def _masked(scores: Array, mask: BlockMask, queries: Array, keys: Array, query_axis: int = 0) -> Array:
    """Hides some of the `[BLOCK, BLOCK]` scores between the blocks numbered `queries` and `keys`."""
    key_axis = 1 - query_axis
    segments = jnp.expand_dims(_block(mask.query_segments, queries), key_axis)
    first = jnp.expand_dims(_block(mask.first, queries), key_axis)
    last = jnp.expand_dims(_block(mask.last, queries), key_axis)
    key_segments = jnp.expand_dims(_block(mask.key_segments, keys), query_axis)
    index = jnp.expand_dims(keys * BLOCK + jnp.arange(BLOCK), query_axis)
    visible = (segments == key_segments) & (first <= index) & (index <= last)
    return jnp.where(visible, scores, MASK_VALUE)


def _forward_kernel(span: Ref, mask: BlockMask, q: Ref, k: Ref, v: Ref, out: Ref, logsumexps: Ref) -> None:
    """The online softmax: whenever a query's highest score rises, what it has summed so far is scaled down."""
    starts, stops = span
    query_block = pl.program_id(0)
    queries = _block(q, query_block)

    def visit(key_block: Array, sums: tuple) -> tuple:
        values, total, highest = sums
        scores = _masked(_dot(queries, _block(k, key_block).T), mask, query_block, key_block)
        new_highest = jnp.maximum(highest, scores.max(1))
        weights = jnp.exp(scores - new_highest[:, None])
        shrink = jnp.exp(highest - new_highest)
        values = values * shrink[:, None] + _dot(weights, _block(v, key_block))
        total = total * shrink + weights.sum(1)
        return values, total, new_highest

    zeros = jnp.zeros(BLOCK, jnp.float32)
    initial = (jnp.zeros(queries.shape, jnp.float32), zeros, zeros + FIRST_MAXIMUM)
    values, total, highest = jax.lax.fori_loop(starts[query_block], stops[query_block], visit, initial)
    total = jnp.where(total == 0, 1.0, total)
    out[...] = (values / total[:, None]).astype(out.dtype)
    logsumexps[...] = highest + jnp.log(total)


def _query_gradient_kernel(
    span: Ref, mask: BlockMask, q: Ref, k: Ref, v: Ref, d_out: Ref, logsumexps: Ref, baselines: Ref, d_q: Ref
) -> None:
    starts, stops = span
    query_block = pl.program_id(0)
    queries = _block(q, query_block)
    d_outputs = _block(d_out, query_block)
    logsumexp = _block(logsumexps, query_block)
    baseline = _block(baselines, query_block)

    def visit(key_block: Array, d_queries: Array) -> Array:
        keys = _block(k, key_block)
        scores = _masked(_dot(queries, keys.T), mask, query_block, key_block)
        weights = jnp.exp(scores - logsumexp[:, None])
        d_scores = weights * (_dot(d_outputs, _block(v, key_block).T) - baseline[:, None])
        return d_queries + _dot(d_scores, keys)

    zeros = jnp.zeros(queries.shape, jnp.float32)
    d_queries = jax.lax.fori_loop(starts[query_block], stops[query_block], visit, zeros)
    d_q[...] = d_queries.astype(d_q.dtype)


def _key_gradient_kernel(
    span: Ref, mask: BlockMask, q: Ref, k: Ref, v: Ref, d_out: Ref, logsumexps: Ref, baselines: Ref, d_k: Ref, d_v: Ref
) -> None:
    """The gradients for keys and values. The scores are `[keys, queries]`, so no result has to be transposed."""
    starts, stops = span
    key_block = pl.program_id(0)
    keys = _block(k, key_block)
    values = _block(v, key_block)

    def visit(query_block: Array, sums: tuple) -> tuple:
        d_keys, d_values = sums
        queries = _block(q, query_block)
        d_outputs = _block(d_out, query_block)
        logsumexp = _block(logsumexps, query_block)
        baseline = _block(baselines, query_block)
        scores = _masked(_dot(keys, queries.T), mask, query_block, key_block, query_axis=1)
        weights = jnp.exp(scores - logsumexp[None])
        d_scores = weights * (_dot(values, d_outputs.T) - baseline[None])
        return d_keys + _dot(d_scores, queries), d_values + _dot(weights, d_outputs)

    zeros = jnp.zeros(keys.shape, jnp.float32)
    d_keys, d_values = jax.lax.fori_loop(starts[key_block], stops[key_block], visit, (zeros, zeros))
    d_keys = d_keys.astype(d_k.dtype)
    d_values = d_values.astype(d_v.dtype)
    d_k[...] = d_keys
    d_v[...] = d_values
