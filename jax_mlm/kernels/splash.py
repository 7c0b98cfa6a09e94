"""JAX's Splash attention for TPUs, told which blocks packed documents hide. It has not run on a TPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jax_mlm.kernels.blocks import block_mask, spans, touching_blocks
from jax_mlm.models import AttentionMask

# The first block size that divides the length is used.
GLOBAL_BLOCKS = (512, 256, 128)
WINDOW_BLOCKS = (256, 128)


def splash_attention(q: Array, k: Array, v: Array, mask: AttentionMask, interpret: bool = False) -> Array:
    """Attention without a bias or dropout.

    Args:
        q, k, v: `[rows, length, heads, size]`, with a length that is a multiple of 128. `q` is already scaled.
        interpret: runs the kernels as ordinary JAX code, on any device.
    """
    _, length, heads, _ = q.shape
    size = _block_size(length, mask)
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    blocks = splash.BlockSizes(**dict.fromkeys(names, size))  # type: ignore[arg-type]
    masks = splash.MultiHeadMask([_static_mask(length, mask)] * heads)
    kernel = splash.make_splash_mha_single_device(masks, block_sizes=blocks, interpret=interpret)
    segments = splash.SegmentIds(mask.query_segments, mask.key_segments)
    inputs = (q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), segments)
    if mask.radius is not None or length == size:  # There is little or nothing more to skip.
        return jax.vmap(kernel)(*inputs).swapaxes(1, 2)

    def attend_in_row(touching: Array, *row: Any) -> Array:
        tables = (
            _skipping(kernel.fwd_mask_info, touching, axis=1),
            _skipping(kernel.dq_mask_info, touching, axis=1),
            _skipping(kernel.dkv_mask_info, touching, axis=0),
        )
        return type(kernel)(*tables, **kernel.kwargs)(*row)  # type: ignore[return-value]

    touching = touching_blocks(block_mask(mask, size), size)
    return jax.vmap(attend_in_row)(touching, *inputs).swapaxes(1, 2)


def _block_size(length: int, mask: AttentionMask) -> int:
    sizes = GLOBAL_BLOCKS if mask.radius is None else WINDOW_BLOCKS
    return next(size for size in sizes if length % size == 0)


def _static_mask(length: int, mask: AttentionMask) -> Any:
    """The part of `mask` that is the same in all rows, in Splash's form."""
    shape = (length, length)
    if mask.radius is not None:
        ahead = 0 if mask.causal else mask.radius
        return splash.LocalMask(shape, (mask.radius, ahead), 0)
    return splash.CausalMask(shape) if mask.causal else splash.FullMask(shape)


def _skipping(tables: Any, touching: Array, axis: int) -> Any:
    """Splash's tables for one row, without the blocks that `touching [query blocks, key blocks]` rules out.

    The kernel steps along `axis`. At a skipped block it names a block that it needs anyway, so nothing is fetched.
    """
    start, stop = spans(touching if axis == 1 else touching.T)
    start = jnp.expand_dims(start, axis)
    stop = jnp.expand_dims(stop, axis)
    steps = jnp.indices(touching.shape)[axis]
    return tables._replace(
        block_mask=jnp.where((start <= steps) & (steps < stop), tables.block_mask, 0),
        data_next=jnp.clip(steps, start, stop - 1)[None].astype(tables.data_next.dtype),
    )
