"""Fused attention kernels behind the models' one attention function, and the choice among them.

Neither kernel has run on its hardware here. Splash is tested in interpret mode and compiled for TPUs; the
cuDNN call is tested with XLA standing in. That is why each is checked on the device before it is used.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jax_mlm.models.attention import Attend, Pattern, xla_attention
from jax_mlm.models.config import Execution, ModelConfig
from jax_mlm.models.positions import rotate, rotate_by_product
from jax_mlm.training.devices import SCAN_FROM_LAYERS, ComputeConfig, compute_dtype

TOLERANCE = 0.03  # Relative, in bfloat16, which itself costs about 0.005.


def splash_attention(q: jax.Array, k: jax.Array, v: jax.Array, pattern: Pattern, interpret: bool = False) -> jax.Array:
    """TPU. It skips the blocks outside a window, and needs a length that is a multiple of 128."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    reach = pattern.reach
    mask: Any = splash.CausalMask((length, length)) if pattern.causal else splash.FullMask((length, length))
    if reach is not None:
        mask = splash.LocalMask((length, length), (reach, 0 if pattern.causal else reach), 0)
    size = next(size for size in ((512, 256, 128) if reach is None else (256, 128)) if length % size == 0)
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**dict.fromkeys(names, size)),  # type: ignore[arg-type]
        interpret=interpret,
    )
    segments = splash.SegmentIds(pattern.query_segments, pattern.key_segments)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v)), segments).swapaxes(1, 2)


def cudnn_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, pattern: Pattern, implementation: Any = "cudnn"
) -> jax.Array:
    """GPU. cuDNN takes packing and windows only as a dense mask, so it runs on XLA's blocks and bands."""

    def dense(q: jax.Array, k: jax.Array, v: jax.Array, block: Pattern) -> jax.Array:
        mask = block.visible()[:, None]
        return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=1.0, implementation=implementation)

    return xla_attention(q, k, v, pattern, dense)


KERNELS: dict[str, tuple[str, Attend]] = {"tpu": ("Splash", splash_attention), "gpu": ("cuDNN", cudnn_attention)}


def choose_execution(
    config: ComputeConfig, model: ModelConfig, length: int, device: Any, note: Callable[[str], None], check: bool = True
) -> Execution:
    """Picks a kernel for each kind of layer, the same on all hosts. `check=False` is for absent devices."""
    dtype, chosen = compute_dtype(config.dtype, device), {}
    for reach in dict.fromkeys(map(model.reach, range(model.layers))):
        obstacle = _obstacle(config, model, length, device.platform, dtype)
        if obstacle is None and check:
            obstacle = kernel_fault(KERNELS[device.platform][1], model, length, reach, dtype)
            if multihost_utils.process_allgather(np.array(obstacle is not None)).any():
                obstacle = f"{KERNELS[device.platform][0]} failed its check: {obstacle or 'on another host'}"
        if obstacle is None:
            chosen[reach] = KERNELS[device.platform][1]
        kind = "Global attention" if reach is None else f"Attention in a window of {2 * reach}"
        note(f"{kind}: {f'XLA ({obstacle})' if obstacle else KERNELS[device.platform][0]}.")

    def attention(q: jax.Array, k: jax.Array, v: jax.Array, pattern: Pattern) -> jax.Array:
        whole_rows = pattern.query_index is None and q.shape[1] == k.shape[1] == length
        return (chosen.get(pattern.reach, xla_attention) if whole_rows else xla_attention)(q, k, v, pattern)

    # On a CPU a loop's copies cost more than the compilation that it saves.
    deep = model.layers >= SCAN_FROM_LAYERS and device.platform != "cpu"
    rotation = rotate_by_product if device.platform == "tpu" else rotate
    return Execution(dtype, attention, config.remat, deep if config.scan is None else config.scan, rotation)


def _obstacle(config: ComputeConfig, model: ModelConfig, length: int, platform: str, dtype: Any) -> str | None:
    obstacles = {
        "compute.attention=xla": config.attention == "xla",
        f"there is no fused kernel for a {platform.upper()}": platform not in KERNELS,
        "the fused kernel has no attention dropout": model.attention_dropout > 0,
        "the fused kernel has no learned bias": model.positions == "relative",
        "the fused kernel needs bfloat16": dtype != jnp.bfloat16,
        "Splash needs a length that is a multiple of 128": platform == "tpu" and length % 128,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def kernel_fault(
    kernel: Attend, model: ModelConfig, length: int, reach: int | None, dtype: Any, reference: Attend = xla_attention
) -> str | None:
    """Runs `kernel` beside a float32 `reference` on packed, padded rows; says what is wrong, if anything."""
    q, k, v, cotangent = np.random.default_rng(0).normal(size=(4, 2, length, model.heads, model.head_width))
    inputs = [jnp.asarray(x, dtype) for x in (q * model.head_width**-0.5, k, v, cotangent)]
    segments = np.ones((2, length), np.int32)
    segments[1, length // 3 :], segments[1, -5:] = 2, 0

    def run(attend: Attend, dtype: Any, segments: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
        *qkv, cotangent = (x.astype(dtype) for x in inputs)
        pattern = Pattern(segments, segments, reach=reach, causal=model.causal)
        out, backward = jax.vjp(lambda q, k, v: attend(q, k, v, pattern), *qkv)
        return [x.astype(jnp.float32) for x in (out, *backward(cotangent))]

    try:
        found = jax.device_get(jax.jit(partial(run, kernel, dtype))(segments, *inputs))
    except Exception as error:  # Whatever a kernel's compiler raises, XLA can still do the work.
        return f"{type(error).__name__}: {str(error).strip()[:200]}"
    expected = jax.device_get(jax.jit(partial(run, reference, jnp.float32))(segments, *inputs))
    worst = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)])
    return None if worst <= TOLERANCE else f"it is {worst:.1%} off the reference"
