"""JAX's Splash attention for TPUs, told which blocks packed documents hide. It has not run on a TPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jax_mlm.kernels.blocks import block_mask, spans, touching_blocks
from jax_mlm.models import AttentionMask

GLOBAL_BLOCKS, WINDOW_BLOCKS = (512, 256, 128), (256, 128)  # The first size that divides the length is used.


def splash_attention(q: Array, k: Array, v: Array, mask: AttentionMask, interpret: bool = False) -> Array:
    """Attention without a bias or dropout.

    Args:
        q, k, v: `[rows, length, heads, size]`, with a length that is a multiple of 128. `q` is already scaled.
        interpret: runs the kernels as ordinary JAX code, on any device.
    """
    _, length, heads, _ = q.shape
    radius = mask.radius
    visible: Any = splash.CausalMask((length, length)) if mask.causal else splash.FullMask((length, length))
    if radius is not None:
        visible = splash.LocalMask((length, length), (radius, 0 if mask.causal else radius), 0)
    size = next(size for size in (GLOBAL_BLOCKS if radius is None else WINDOW_BLOCKS) if length % size == 0)
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    blocks = splash.BlockSizes(**dict.fromkeys(names, size))  # type: ignore[arg-type]
    masks = splash.MultiHeadMask([visible] * heads)
    kernel = splash.make_splash_mha_single_device(masks, block_sizes=blocks, interpret=interpret)
    inputs = *(x.swapaxes(1, 2) for x in (q, k, v)), splash.SegmentIds(mask.query_segments, mask.key_segments)
    if radius is not None or length == size:  # There is little or nothing more to skip.
        return jax.vmap(kernel)(*inputs).swapaxes(1, 2)

    def attend_in_row(touching: Array, *row: Any) -> Array:
        tables = (
            _skipping(kernel.fwd_mask_info, touching, axis=1),
            _skipping(kernel.dq_mask_info, touching, axis=1),
            _skipping(kernel.dkv_mask_info, touching, axis=0),
        )
        return type(kernel)(*tables, **kernel.kwargs)(*row)  # type: ignore[return-value]

    return jax.vmap(attend_in_row)(touching_blocks(block_mask(mask, size), size), *inputs).swapaxes(1, 2)


def _skipping(tables: Any, touching: Array, axis: int) -> Any:
    """Splash's tables for one row, without the blocks that `touching [query blocks, key blocks]` rules out.

    The kernel steps along `axis`. At a skipped block it names a block that it needs anyway, so nothing is fetched.
    """
    start, stop = (jnp.expand_dims(x, axis) for x in spans(touching if axis == 1 else touching.T))
    steps = jnp.indices(touching.shape)[axis]
    return tables._replace(
        block_mask=jnp.where((start <= steps) & (steps < stop), tables.block_mask, 0),
        data_next=jnp.clip(steps, start, stop - 1)[None].astype(tables.data_next.dtype),
    )
