"""Fused attention kernels behind the models' one attention function, and the choice among them.

Each kernel is checked and timed on the device before it is used. Pallas takes half a second to import, so the kernels
are imported when they are called.

The two Pallas kernels for GPUs are our own, because JAX's cuDNN call and tokamax take packed rows only as a dense mask,
and Transformer Engine is not in JAX's extras.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from jax_mlm.kernels.trials import kernel_error, kernel_seconds
from jax_mlm.models import Execution, ModelConfig, rotate, rotate_by_product
from jax_mlm.models.attention import Attend, AttentionMask, xla_attention
from jax_mlm.parallel.devices import (
    HOPPER,
    SCAN_FROM_LAYERS,
    ComputeConfig,
    before_ampere,
    compute_dtype,
    gpu_generation,
)
from jax_mlm.utils import Silent, require

# A kernel replaces an earlier one in the list only if it needs less than this share of its time. Without a margin,
# timing noise would pick between equally fast kernels, and two runs of one config would round differently.
MARGIN = 0.9
CUDNN_LIMIT = 4096  # The most queries in one call. cuDNN stores no scores, but its mask is queries x keys.
INFERENCE_LENGTH = 512  # Inference runs at many lengths. Its kernels are tried at this one.


def splash_attention(q: Array, k: Array, v: Array, mask: AttentionMask, interpret: bool = False) -> Array:
    """JAX's TPU kernel. It skips the blocks that windows and packed documents hide."""
    from jax_mlm.kernels import splash

    return splash.splash_attention(q, k, v, mask, interpret)


def cudnn_attention(q: Array, k: Array, v: Array, mask: AttentionMask, implementation: Any = "cudnn") -> Array:
    """NVIDIA's GPU kernel. It takes packing and windows only as a dense mask, so it is called block by block."""

    def dense(q: Array, k: Array, v: Array, block: AttentionMask) -> Array:
        visible = block.visible()[:, None]
        return jax.nn.dot_product_attention(q, k, v, mask=visible, scale=1.0, implementation=implementation)

    return xla_attention(q, k, v, mask, dense, CUDNN_LIMIT)


def pallas_attention(q: Array, k: Array, v: Array, mask: AttentionMask, interpret: bool = False) -> Array:
    """Our kernel for any GPU from Ampere on. It skips the blocks that windows and packed documents hide."""
    from jax_mlm.kernels.triton import flash_attention

    return flash_attention(q, k, v, mask, interpret)


def mosaic_attention(q: Array, k: Array, v: Array, mask: AttentionMask, interpret: bool = False) -> Array:
    """Our kernel for Hopper GPUs. It skips the same blocks, and uses that chip's own instructions."""
    from jax_mlm.kernels import mosaic

    return mosaic.mosaic_attention(q, k, v, mask, interpret)


@dataclass(frozen=True)
class Kernel:
    """An attention back end and its limits."""

    name: str
    attend: Attend
    multiple: int | None = None  # The length of its rows must be a multiple of this. With None, it takes any shape.
    float32: bool = True  # Whether it also runs in float32.
    hopper_only: bool = False

    def fits(self, queries: int, keys: int, mask: AttentionMask) -> bool:
        if self.multiple is None:
            return True
        return mask.query_index is None and queries == keys and keys % self.multiple == 0


XLA = Kernel("XLA", xla_attention)
# Each platform's fused kernels, in the order of preference.
KERNELS = {
    "tpu": [Kernel("Splash", splash_attention, multiple=128, float32=False)],
    "gpu": [
        Kernel("Mosaic", mosaic_attention, float32=False, hopper_only=True),
        Kernel("Pallas", pallas_attention),
        Kernel("cuDNN", cudnn_attention, multiple=2, float32=False),
    ],
}


@dataclass(frozen=True, eq=False)
class ChosenKernels:
    """The attention function that calls each layer's chosen kernel. If the shape does not fit, it calls XLA."""

    by_radius: dict[int | None, Kernel]

    def __call__(self, q: Array, k: Array, v: Array, mask: AttentionMask) -> Array:
        kernel = self.by_radius.get(mask.radius, XLA)
        if not kernel.fits(q.shape[1], k.shape[1], mask):
            kernel = XLA
        return kernel.attend(q, k, v, mask)

    def names(self) -> dict[str, str]:
        return {layer_kind(radius): kernel.name for radius, kernel in self.by_radius.items()}


def layer_kind(radius: int | None) -> str:
    return "Global attention" if radius is None else f"Attention in a window of {2 * radius}"


def choose_execution(
    config: ComputeConfig,
    model: ModelConfig,
    length: int,
    device: Any,
    note: Callable[[str], None],
    check: bool = True,
    *,
    training: bool = True,
    earlier: Mapping[str, str] | None = None,
) -> Execution:
    """Picks the fastest correct kernel for each kind of layer, and reports why.

    Args:
        check: False is for planning without the device. It takes the first kernel that applies, without a trial.
        training: whether gradients and dropout matter. In training, all hosts make one choice together.
        earlier: the `ChosenKernels.names` of a run that resumes on the same devices. They are kept if still correct.
    """
    dtype = compute_dtype(config.dtype, device)
    usable, obstacles = _usable_kernels(config, model, length, device, dtype, training)
    earlier = earlier or {}
    chosen = {}
    for radius in _radii(model):
        kind = layer_kind(radius)
        candidates = [kernel for kernel in usable if kernel.name == earlier.get(kind)] or usable
        if check and candidates != [XLA]:
            kernel, findings = _fastest(candidates, model, length, radius, dtype, training)
        else:
            kernel = candidates[0]
            findings = [] if candidates == usable else ["as when this run began"]
        as_asked = config.attention in ("auto", kernel.name.lower())
        require(as_asked, f"compute.attention={config.attention} cannot run here: {'; '.join(findings)}")
        reasons = "; ".join(findings + obstacles)
        note(f"{kind}: {kernel.name} ({reasons})." if reasons else f"{kind}: {kernel.name}.")
        chosen[radius] = kernel

    scan = config.scan
    if scan is None:
        # Scanning over layers copies their activations. On a CPU or a GPU, that costs more than it saves in compiling.
        scan = device.platform == "tpu" and model.layers >= SCAN_FROM_LAYERS
    return Execution(
        dtype=dtype,
        attention=ChosenKernels(chosen),
        remat=config.remat,
        scan=scan,
        rotate=rotate_by_product if device.platform == "tpu" else rotate,
        # An accelerator's training step is limited by memory traffic, so its residual stream has the compute dtype.
        stream=dtype if training and device.platform != "cpu" else jnp.float32,
        join_products=training and device.platform == "gpu",
    )


def _radii(model: ModelConfig) -> list[int | None]:
    """The window's radius for each kind of layer. A custom encoder has none of our layers."""
    if model.encoder:
        return []
    return list(dict.fromkeys(model.radius(layer) for layer in range(model.layers)))


def inference_execution(model: ModelConfig, dtype: str, note: Callable[[str], None], fused: bool = True) -> Execution:
    """`choose_execution` for a model that only runs forwards, on this host's devices.

    Without `fused`, or with JAX_MLM_ATTENTION=xla in the environment, no kernel is tried.
    """
    device = jax.local_devices()[0]
    if device.platform not in KERNELS:
        return Execution(compute_dtype(dtype, device))
    fused = fused and os.environ.get("JAX_MLM_ATTENTION") != "xla"
    config = ComputeConfig(dtype, "auto" if fused else "xla")  # type: ignore[arg-type]
    return choose_execution(config, model, INFERENCE_LENGTH, device, note if fused else Silent().note, training=False)


def unsupported_reason(
    kernel: Kernel, model: ModelConfig, length: int, device: Any, dtype: Any, training: bool
) -> str | None:
    """Why a fused kernel cannot serve this model on this device, if it cannot."""
    if before_ampere(device):
        return f"{kernel.name} needs a GPU from Ampere on"
    if kernel.hopper_only and gpu_generation(device) != HOPPER:
        return f"{kernel.name} needs a Hopper GPU, such as the H100"
    if training and model.attention_dropout > 0:
        return f"{kernel.name} has no attention dropout"
    if model.positions in ("relative", "disentangled"):
        return f"{kernel.name} has no learned bias"
    if dtype != jnp.bfloat16 and not kernel.float32:
        return f"{kernel.name} needs bfloat16"
    if kernel.multiple and length % kernel.multiple:
        return f"{kernel.name} needs a length that is a multiple of {kernel.multiple}"
    return None


def _usable_kernels(
    config: ComputeConfig, model: ModelConfig, length: int, device: Any, dtype: Any, training: bool
) -> tuple[list[Kernel], list[str]]:
    """The kernels to choose among, in the order of preference, and why the platform's others are not among them."""
    platform = device.platform.upper()
    fused = KERNELS.get(device.platform, [])
    usable = []
    reasons = [] if fused else [f"there is no fused kernel for a {platform}"]
    for kernel in fused:
        if reason := unsupported_reason(kernel, model, length, device, dtype, training):
            reasons.append(reason)
        else:
            usable.append(kernel)
    usable.append(XLA)
    if config.attention == "auto":
        return usable, reasons

    setting = f"compute.attention={config.attention}"
    named = [kernel for kernel in usable if kernel.name.lower() == config.attention]
    why_not = "; ".join(reasons) or f"it is not a kernel for a {platform}"
    require(named, f"{setting} cannot run here: {why_not}")
    return named, [setting]


def _fastest(
    candidates: list[Kernel], model: ModelConfig, length: int, radius: int | None, dtype: Any, training: bool
) -> tuple[Kernel, list[str]]:
    """The kernel to use, and what each trial found. XLA is the reference, and the fallback if the others fail."""

    def worst_of_hosts(value: float) -> float:
        return float(multihost_utils.process_allgather(np.float32(value)).max()) if training else value

    best = XLA
    best_seconds = np.inf
    findings = []
    for kernel in candidates:
        trial = (kernel.attend, model, length, radius, dtype)
        fault = None if kernel is XLA else kernel_error(*trial, gradients=training)
        if worst_of_hosts(fault is not None):
            findings.append(f"{kernel.name} failed its check: {fault or 'on another host'}")
            continue
        seconds = worst_of_hosts(kernel_seconds(*trial, gradients=training))
        if seconds < np.inf:
            findings.append(f"{kernel.name} took {1e3 * seconds:.2f} ms")
        else:
            findings.append(f"{kernel.name} could not run")
        if seconds < MARGIN * best_seconds:
            best = kernel
            best_seconds = seconds
    return best, findings
