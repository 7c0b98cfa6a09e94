"""What is known about accelerators, and the `compute` section of a config."""

import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jax_mlm.models import matmul
from jax_mlm.utils import require

SCAN_FROM_LAYERS = 8
CPU_INFO = Path("/proc/cpuinfo")
MEMORY_ADVICE = (
    "These settings save memory and do not change the result: a lower train.device_tokens or a higher "
    "train.microbatches, compute.remat=true, and a higher mesh.fsdp. If they are not enough, lower data.length."
)


class Chip(NamedTuple):
    flops: float  # Dense bfloat16, per second.
    memory: float  # Bytes.


GIB = 1 << 30
# Each key is a part of a `device_kind`. The first key that matches is used.
CHIPS = {
    "TPU v4 lite": Chip(137e12, 8 * GIB),
    "TPU v4": Chip(275e12, 32 * GIB),
    "TPU v5 lite": Chip(197e12, 16 * GIB),
    "TPU v5e": Chip(197e12, 16 * GIB),
    "TPU v5": Chip(459e12, 95 * GIB),
    "TPU v6 lite": Chip(918e12, 32 * GIB),
    "TPU v6e": Chip(918e12, 32 * GIB),
    "TPU7x": Chip(1153e12, 96 * GIB),  # JAX shows each of the chip's two halves as a device.
    "H200 NVL": Chip(835e12, 141 * GIB),
    "H200": Chip(989e12, 141 * GIB),
    "H100 PCIe": Chip(756e12, 80 * GIB),
    "H100 NVL": Chip(835e12, 94 * GIB),
    "H100": Chip(989e12, 80 * GIB),
    "A100": Chip(312e12, 40 * GIB),
}


@dataclass(frozen=True)
class ComputeConfig:
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    attention: Literal["auto", "xla", "splash", "pallas", "cudnn"] = "auto"
    remat: bool = False
    scan: bool | None = None

    def __post_init__(self) -> None:
        require(self.dtype in ("auto", "float32", "bfloat16"), f"dtype must be auto, float32 or bfloat16: {self.dtype}")


def chip_of(device: Any) -> Chip | None:
    return next((chip for name, chip in CHIPS.items() if name in device.device_kind), None)


def before_ampere(device: Any) -> bool:
    """Whether this is a GPU such as the T4 or V100, which has neither bfloat16 nor Triton."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "gpu" and major.isdigit() and int(major) < 8


@cache
def cpu_has_bfloat16() -> bool:
    """Whether Linux reports x86's bfloat16 instructions, which CPUs have from Zen 4 and Sapphire Rapids on."""
    return CPU_INFO.exists() and "avx512_bf16" in CPU_INFO.read_text().split()


def compute_dtype(name: str, device: Any) -> Any:
    """ "auto" gives bfloat16 if the hardware has it, and otherwise float32, because emulated bfloat16 is slow."""
    if name != "auto":
        return jnp.dtype(name)
    native = cpu_has_bfloat16() if device.platform == "cpu" else not before_ampere(device)
    return jnp.dtype("bfloat16" if native else "float32")


def compiler_options(device: Any) -> dict[str, Any] | None:
    """On a CPU, picks XLA's low-memory schedule. The default keeps more buffers alive, which costs page faults."""
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if device.platform == "cpu" else None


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
