"""What is known about accelerators, and the `compute` section of a config."""

import os
import re
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jax_mlm.models import matmul
from jax_mlm.utils import require

SCAN_FROM_LAYERS = 8  # On a TPU, `compute.scan` is on by default from this many layers.
# Generations of GPUs, by the first part of their compute capability.
AMPERE = 8
HOPPER = 9
POOL_SHARE = 0.75  # The share of a GPU's memory that JAX takes by default.
CPU_INFO = Path("/proc/cpuinfo")
MEMORY_ADVICE = (
    "These settings save memory and change only the rounding: a lower train.device_tokens or a higher "
    "train.microbatches, compute.remat=true, and a higher mesh.fsdp. If they are not enough, lower data.length."
)
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # The default schedule keeps more buffers alive, which costs page faults.
    "cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
    # With Triton's products, XLA fuses what lies between them less well: an H100's step is a tenth slower.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}


class Chip(NamedTuple):
    flops: float  # Dense bfloat16, per second.
    memory: float  # Bytes.


GIB = 1 << 30
# Each key is whole words of a `device_kind`. The first key that matches is used.
CHIPS = {
    "TPU v4 lite": Chip(137e12, 8 * GIB),
    "TPU v4": Chip(275e12, 32 * GIB),
    "TPU v5 lite": Chip(197e12, 16 * GIB),
    "TPU v5e": Chip(197e12, 16 * GIB),
    "TPU v5p": Chip(459e12, 95 * GIB),
    "TPU v5": Chip(459e12, 95 * GIB),
    "TPU v6 lite": Chip(918e12, 32 * GIB),
    "TPU v6e": Chip(918e12, 32 * GIB),
    "TPU7x": Chip(1153e12, 96 * GIB),  # JAX shows each of the chip's two halves as a device.
    "GB200": Chip(2500e12, 186 * GIB),
    "B200": Chip(2250e12, 180 * GIB),
    "GH200": Chip(989e12, 96 * GIB),
    "H200 NVL": Chip(835e12, 141 * GIB),
    "H200": Chip(989e12, 141 * GIB),
    "H100 PCIe": Chip(756e12, 80 * GIB),
    "H100 NVL": Chip(835e12, 94 * GIB),
    "H100": Chip(989e12, 80 * GIB),
    "A100": Chip(312e12, 40 * GIB),
    "T4": Chip(8.1e12, 14.7 * GIB),  # It has no bfloat16, so this is its rate in float32.
}


@dataclass(frozen=True)
class ComputeConfig:
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    attention: Literal["auto", "xla", "splash", "mosaic", "pallas", "cudnn"] = "auto"
    remat: bool = False
    scan: bool | None = None

    def __post_init__(self) -> None:
        require(self.dtype in ("auto", "float32", "bfloat16"), f"dtype must be auto, float32 or bfloat16: {self.dtype}")


def chip_of(device: Any) -> Chip | None:
    for name, chip in CHIPS.items():
        if re.search(rf"\b{name}\b", device.device_kind):
            return chip
    return None


def usable_memory(mesh: Mesh) -> float | None:
    """The bytes that JAX may take on each of the mesh's accelerators. All hosts get the same answer."""
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        return None
    if device not in jax.devices():  # The step is only being compiled for it.
        chip = chip_of(device)
        if chip is None:
            return None
        return chip.memory * POOL_SHARE if device.platform == "gpu" else chip.memory
    limits = [(local.memory_stats() or {}).get("bytes_limit", 0) for local in mesh.local_devices]
    gib_by_host = multihost_utils.process_allgather(np.float32(min(limits) / GIB))
    return GIB * float(gib_by_host.min())


def gpu_generation(device: Any) -> int | None:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if device.platform == "gpu" and major.isdigit() else None


def before_ampere(device: Any) -> bool:
    """Whether this is a GPU such as the T4 or V100, which has neither bfloat16 nor Triton."""
    generation = gpu_generation(device)
    return generation is not None and generation < AMPERE


@cache
def cpu_has_bfloat16() -> bool:
    """Whether Linux reports x86's bfloat16 instructions, which CPUs have from Zen 4 and Sapphire Rapids on."""
    return CPU_INFO.exists() and "avx512_bf16" in CPU_INFO.read_text().split()


def compute_dtype(name: str, device: Any) -> Any:
    """The type for "auto" is bfloat16 if the hardware has it, and else float32, because emulated bfloat16 is slow."""
    if name != "auto":
        return jnp.dtype(name)
    native = cpu_has_bfloat16() if device.platform == "cpu" else not before_ampere(device)
    return jnp.dtype("bfloat16" if native else "float32")


def compiler_options(device: Any) -> dict[str, Any]:
    """Our options for XLA on this kind of device, without those that the user has set in XLA_FLAGS."""
    options = COMPILER_OPTIONS.get(device.platform, {})
    user_flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if f"--{name}" not in user_flags}


def peak_flops_of_all(dtype: Any) -> float:
    """The peak FLOP/s of all hosts' devices together. The simulated devices of a CPU share one processor."""
    chips = jax.process_count() if jax.default_backend() == "cpu" else jax.device_count()
    return chips * peak_flops(jax.local_devices()[0], dtype)


@cache
def peak_flops(device: Any, dtype: Any) -> float:
    """The device's peak FLOP/s: from its data sheet if we know it, and otherwise measured with a matrix product."""
    if chip := chip_of(device):
        return chip.flops
    size = 1024 if device.platform == "cpu" else 8192
    matrix = jax.device_put(jnp.ones((size, size), dtype), device)
    square = jax.jit(lambda x: matmul("ij,jk->ik", x, x))
    times = []
    for _ in range(6):
        start = time.perf_counter()
        square(matrix).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
