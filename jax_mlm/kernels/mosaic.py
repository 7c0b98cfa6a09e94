"""FlashAttention-2 (Dao, 2023, arXiv:2307.08691) for Hopper GPUs, written in Pallas and compiled by Mosaic GPU.

One warpgroup owns one block of queries (or, for their gradients, of keys) of one head. It visits only the blocks on the
other side that its documents and its window touch, and masks only those that they cut. The copy engine fetches the
next blocks while the tensor cores work. No scores are stored.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_mlm.kernels.blocks import (
    FIRST_MAXIMUM,
    BlockMask,
    block_mask,
    open_blocks,
    pad_to_blocks,
    spans,
    touching_blocks,
)
from jax_mlm.models import MASK_VALUE, AttentionMask

BLOCK = 64  # Queries or keys at a time. On an H100, blocks of 128 gain little in global layers and lose in windows.
STAGES = 2  # The visited blocks that are in shared memory at once.
HEAD_MULTIPLE = 64  # The tensor cores read rows of 128 bytes from shared memory.
LOG2_E = math.log2(math.e)  # The GPU's exponential has the base 2, so log-sum-exps are kept in that base.
Ref = Any  # A kernel's view of an array in device memory or in shared memory.
Visit = Callable[[Callable[..., Any], Any], Any]  # Folds `step(carry, masked, *blocks)` over the visited blocks.


def mosaic_attention(q: Array, k: Array, v: Array, mask: AttentionMask, interpret: bool = False) -> Array:
    """Attention in bfloat16 without a bias or dropout, at any length. A query that sees no key gives zeros.

    Args:
        q: `[rows, queries, heads, size]`, already scaled.
        k, v: `[rows, keys, heads, size]`.
        interpret: simulates the kernels, on any device.
    """
    size = q.shape[-1]
    padded_size = math.ceil(size / HEAD_MULTIPLE) * HEAD_MULTIPLE
    padded = [pad_to_blocks(x, BLOCK, padded_size) for x in (q, k, v)]
    out = _attend(interpret, *padded, block_mask(mask, BLOCK))
    return out[:, : q.shape[1], :, :size]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(interpret: bool, q: Array, k: Array, v: Array, mask: BlockMask) -> Array:
    return _forward(interpret, q, k, v, mask)[0]


@partial(jax.jit, static_argnums=(0,))  # Layers of one kind then share one trace of the kernel.
def _forward(interpret: bool, q: Array, k: Array, v: Array, mask: BlockMask) -> tuple[Array, tuple]:
    rows, queries, heads, _ = q.shape
    per_query = jax.ShapeDtypeStruct((rows, heads, queries), jnp.float32)
    out, logsumexps = _launch(_forward_kernel, interpret, mask, owned=(q,), visited=(k, v), outputs=(q, per_query))
    return out, (q, k, v, mask, out, logsumexps)


@partial(jax.jit, static_argnums=(0,))
def _backward(interpret: bool, saved: tuple, d_out: Array) -> tuple:
    """Two kernels, so that each gradient has one writer: no atomic additions, and the same bits in every run."""
    q, k, v, mask, out, logsumexps = saved
    d_q, baselines = _launch(
        _query_gradient_kernel,
        interpret,
        mask,
        owned=(q, d_out, out, logsumexps),
        visited=(k, v),
        outputs=(q, logsumexps),
    )
    d_k, d_v = _launch(
        _key_gradient_kernel,
        interpret,
        mask,
        owned=(k, v),
        visited=(q, d_out, logsumexps, baselines),
        outputs=(k, v),
        owns_keys=True,
    )
    return d_q, d_k, d_v, None


_attend.defvjp(_forward, _backward)


def _forward_kernel(visit: Visit, q: Ref) -> tuple[Array, Array]:
    """The online softmax: whenever a query's highest score rises, what it has summed so far is scaled down."""

    def step(sums: tuple, masked: Callable, k: Ref, v: Ref) -> tuple:
        values, total, highest = sums
        scores = masked(_scores(q, k))
        new_highest = jnp.maximum(highest, LOG2_E * scores.max(1))
        weights = jnp.exp2(LOG2_E * scores - _along(0, new_highest, scores))
        shrink = jnp.exp2(highest - new_highest)
        values = _add_product(values * _along(0, shrink, values), weights, v)
        total = total * shrink + weights.sum(1)
        return values, total, new_highest

    zeros = plgpu.layout_cast(jnp.zeros(q.shape[0], jnp.float32), plgpu.Layout.WGMMA.reduce(1))
    values, total, highest = visit(step, (_zeros(q.shape), zeros, zeros + FIRST_MAXIMUM))
    total = jnp.where(total == 0, 1.0, total)
    out = values * _along(0, 1 / total, values)
    logsumexps = highest + LOG2_E * jnp.log(total)
    return out, logsumexps


def _query_gradient_kernel(visit: Visit, q: Ref, d_out: Ref, out: Ref, logsumexps: Ref) -> tuple[Array, Array]:
    """Also gives each query's baseline, the product of its output and that output's gradient."""
    products = out[...].astype(jnp.float32) * d_out[...].astype(jnp.float32)
    baseline = plgpu.layout_cast(products, plgpu.Layout.WGMMA).sum(1)

    def step(d_q: Array, masked: Callable, k: Ref, v: Ref) -> Array:
        scores = masked(_scores(q, k))
        weights = jnp.exp2(LOG2_E * scores - _along(0, logsumexps[...], scores))
        d_scores = weights * (_scores(d_out, v) - _along(0, baseline, scores))
        return _add_product(d_q, d_scores, k)

    return visit(step, _zeros(q.shape)), baseline


def _key_gradient_kernel(visit: Visit, k: Ref, v: Ref) -> tuple[Array, Array]:
    """The gradients for keys and values. The scores are `[keys, queries]`, so no result has to be transposed."""

    def step(sums: tuple, masked: Callable, q: Ref, d_out: Ref, logsumexps: Ref, baselines: Ref) -> tuple:
        d_k, d_v = sums
        scores = masked(_scores(k, q))
        weights = jnp.exp2(LOG2_E * scores - _along(1, logsumexps[...], scores))
        d_v = _add_product(d_v, weights, d_out)
        d_scores = weights * (_scores(v, d_out) - _along(1, baselines[...], scores))
        return _add_product(d_k, d_scores, q), d_v

    return visit(step, (_zeros(k.shape), _zeros(v.shape)))


def _zeros(shape: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)


def _along(axis: int, vector: Array, matrix: Array) -> Array:
    """Lays `vector` along one axis of `matrix`, and repeats it over the other."""
    vector = plgpu.layout_cast(vector, plgpu.Layout.WGMMA.reduce(1 - axis))
    return jax.lax.broadcast_in_dim(vector, matrix.shape, [axis])


def _scores(a: Ref, b: Ref) -> Array:
    """Float32 `a @ b.T`."""

    def product(result: Ref) -> Array:
        plgpu.wgmma(result, a, b.transpose((1, 0)))
        return result[...]

    return pl.run_scoped(product, plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32))


def _add_product(total: Array, a: Array, b: Ref) -> Array:
    """Float32 `total + a @ b`."""
    return pl.run_state(lambda result: plgpu.wgmma(result, a.astype(b.dtype), b))(plgpu.ACC.init(total))


def _hide(mask: BlockMask, key_block: Array, query_axis: int, scores: Array) -> Array:
    """Masks one block of scores. `mask` holds that block's part of each array, in shared memory."""
    key_axis = 1 - query_axis
    segments = _along(query_axis, mask.query_segments[...], scores)
    first = _along(query_axis, mask.first[...], scores)
    last = _along(query_axis, mask.last[...], scores)
    keys = key_block * BLOCK + plgpu.broadcasted_iota(jnp.int32, scores.shape, key_axis, layout=plgpu.Layout.WGMMA)
    visible = (segments == _along(key_axis, mask.key_segments[...], scores)) & (first <= keys) & (keys <= last)
    return jnp.where(visible, scores, MASK_VALUE)


def _launch(
    kernel: Callable[..., tuple],
    interpret: bool,
    mask: BlockMask,
    owned: tuple,
    visited: tuple,
    outputs: tuple,
    owns_keys: bool = False,
) -> tuple:
    """Runs `kernel(visit, *blocks)` on each block of the `owned` arrays, and stores the blocks that it returns.

    Args:
        visited: the arrays whose blocks `visit` goes through.
        outputs: arrays with the shapes and types of the results.
        owns_keys: whether `owned` are on the keys' side of the mask, and not on the queries'.
    """
    # Each side's part of the mask is fetched with that side's arrays, and follows them in every list of blocks.
    query_mask = (mask.query_segments, mask.first, mask.last)
    key_mask = (mask.key_segments,)
    owned_arrays = (*owned, *(key_mask if owns_keys else query_mask))
    visited_arrays = (*visited, *(query_mask if owns_keys else key_mask))

    def body(ranges: Ref, *refs: Ref, owned_blocks: list, owned_ready: Ref, buffers: list, ready: Ref) -> None:
        owned_refs = refs[: len(owned_arrays)]
        visited_refs = refs[len(owned_arrays) : -len(outputs)]
        output_refs = refs[-len(outputs) :]
        row = jax.lax.axis_index("row")
        owned_number = jax.lax.axis_index("block")
        for ref, block in zip(owned_refs, owned_blocks, strict=True):
            plgpu.copy_gmem_to_smem(_block_of(ref, owned_number), block, owned_ready)
        start, stop, open_start, open_stop = (ranges[row, owned_number, n] for n in range(4))
        pipeline = _Pipeline(visited_refs, buffers, ready, start, stop)
        plgpu.barrier_wait(owned_ready)

        def run_step(step: Callable[..., Any], carry: Any, number: Array, blocks: list) -> Any:
            owned_mask = owned_blocks[len(owned) :]
            visited_mask = blocks[len(visited) :]
            if owns_keys:
                hide = partial(_hide, BlockMask(*visited_mask, *owned_mask), owned_number, 1)
            else:
                hide = partial(_hide, BlockMask(*owned_mask, *visited_mask), number, 0)
            is_open = (open_start <= number) & (number < open_stop)
            masked = partial(jax.lax.cond, is_open, lambda scores: scores, hide)
            return step(carry, masked, *blocks[: len(visited)])

        def visit(step: Callable[..., Any], carry: Any) -> Any:
            return pipeline.fold(partial(run_step, step), carry)

        results = kernel(visit, *owned_blocks[: len(owned)])
        for result, ref, spare_block in zip(results, output_refs, owned_blocks, strict=False):
            _store(result, _block_of(ref, owned_number), spare_block)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    rows, length, heads, _ = owned[0].shape
    return plgpu.kernel(
        body,
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs),
        scratch_types={
            "owned_blocks": [_shared_block(x) for x in owned_arrays],
            "owned_ready": plgpu.Barrier(num_arrivals=len(owned_arrays)),
            "buffers": [_shared_block(x, STAGES) for x in visited_arrays],
            "ready": plgpu.Barrier(num_arrivals=len(visited_arrays), num_barriers=STAGES),
        },
        grid=(rows, heads, length // BLOCK),
        grid_names=("row", "head", "block"),
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,  # type: ignore[attr-defined]
        kernel_name=f"mosaic{kernel.__name__.removesuffix('_kernel')}",
    )(_ranges(mask, owns_keys), *owned_arrays, *visited_arrays)


def _ranges(mask: BlockMask, owns_keys: bool) -> Array:
    """`[rows, owned blocks, 4]`: the start and stop of the blocks to visit, and of those that need no mask."""
    touching = touching_blocks(mask, BLOCK)
    is_open = open_blocks(mask, BLOCK)
    if owns_keys:
        touching = touching.mT
        is_open = is_open.mT
    open_start, open_stop = spans(is_open)
    # One range can describe the open blocks only if they are adjacent. If not, it is empty and all blocks are masked.
    are_adjacent = is_open.sum(-1) == open_stop - open_start
    return jnp.stack([*spans(touching), open_start, jnp.where(are_adjacent, open_stop, 0)], -1)


class _Pipeline:
    """Brings the blocks from `start` to `stop` of some arrays into shared memory, `STAGES` blocks ahead.

    Unlike `plgpu.emit_pipeline`, it starts its first copies at once, so they overlap those of the owned blocks.
    """

    def __init__(self, refs: tuple, buffers: list, ready: Ref, start: Array, stop: Array) -> None:
        self.refs = refs
        self.buffers = buffers
        self.ready = ready
        self.start = start
        self.stop = stop
        for ahead in range(STAGES):
            self._fetch(start + ahead)

    def fold(self, step: Callable[[Any, Array, list], Any], carry: Any) -> Any:
        """Runs `carry = step(carry, number, blocks)` for each block."""

        def advance(number: Array, carry: Any) -> Any:
            stage = jax.lax.rem(number, STAGES)
            plgpu.barrier_wait(self.ready.at[stage])
            carry = step(carry, number, [buffer.at[stage] for buffer in self.buffers])
            plgpu.commit_smem()  # The reads of this stage must end before the copy engine overwrites it.
            self._fetch(number + STAGES)
            return carry

        return jax.lax.fori_loop(self.start, self.stop, advance, carry)

    def _fetch(self, number: Array) -> None:
        @pl.when(number < self.stop)
        def _() -> None:
            stage = jax.lax.rem(number, STAGES)
            for ref, buffer in zip(self.refs, self.buffers, strict=True):
                plgpu.copy_gmem_to_smem(_block_of(ref, number), buffer.at[stage], self.ready.at[stage])


def _shared_block(x: Any, *stages: int) -> Any:
    """Shared memory for a block of one row and head of `x`."""
    if x.ndim < 4:
        return plgpu.SMEM((*stages, BLOCK), x.dtype)
    for_tensor_cores = plgpu.TilingTransform((8, HEAD_MULTIPLE)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM((*stages, BLOCK, x.shape[3]), x.dtype, transforms=for_tensor_cores)


def _block_of(ref: Ref, number: Array) -> Ref:
    """A block of this warpgroup's row and head, in `[rows, length, heads, size]` or `[rows, (heads,) length]`."""
    row = jax.lax.axis_index("row")
    head = jax.lax.axis_index("head")
    positions = pl.ds(number * BLOCK, BLOCK)
    index_by_rank = {4: (row, positions, head), 3: (row, head, positions), 2: (row, positions)}
    return ref.at[index_by_rank[len(ref.shape)]]


def _store(result: Array, target: Ref, spare_block: Ref) -> None:
    """A vector is written directly. A matrix goes through a block of shared memory that is no longer needed."""
    if result.ndim == 1:
        target[...] = result
        return
    spare_block[...] = result.astype(spare_block.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(spare_block, target)
