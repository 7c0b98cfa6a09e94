"""The device mesh. Rows are split over its axes `data` and `fsdp`, and parameters and optimizer state over `fsdp`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jax_mlm.text.batch import AXES, Batch
from jax_mlm.utils import require, require_at_least

BATCH_SPEC = PartitionSpec(None, AXES)  # [microbatches, rows, ...]


@dataclass(frozen=True)
class MeshConfig:
    fsdp: int = 1

    def __post_init__(self) -> None:
        require_at_least(self, 1, "fsdp")


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    count = len(devices)
    require(count % config.fsdp == 0, f"mesh.fsdp={config.fsdp} must divide the number of devices, {count}")
    slices = 1
    # The GPUs of each host also count as a slice, but their order already keeps a host's GPUs together.
    if devices[0].platform == "tpu":
        slices = len({getattr(device, "slice_index", 0) for device in devices})
    per_slice = count // slices
    require(per_slice % config.fsdp == 0, f"mesh.fsdp={config.fsdp} must divide the devices of one slice, {per_slice}")
    shape = (per_slice // config.fsdp, config.fsdp)
    if slices > 1:  # The network between slices is slow, so only the gradients' sum crosses it.
        grid = mesh_utils.create_hybrid_device_mesh(shape, (slices, 1), devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto, AxisType.Auto))


def sharded_axis(shape: tuple[int, ...], mesh: Mesh) -> int | None:
    """The axis to shard: the longest whose size is a multiple of `fsdp`. Vectors are small, so they are replicated."""
    parts = mesh.shape["fsdp"]
    if parts == 1 or len(shape) < 2:
        return None
    axes = [axis for axis, size in enumerate(shape) if size % parts == 0]
    return max(axes, key=lambda axis: shape[axis], default=None)


def state_specs(state: Any, mesh: Mesh) -> Any:
    def spec(leaf: Any) -> PartitionSpec:
        axis = sharded_axis(leaf.shape, mesh)
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "fsdp")

    return jax.tree.map(spec, state)


def microbatch_count(rows: int, devices: int, most: int) -> int:
    """Into how many microbatches to split `rows`, so that a device has at most `most` rows at once, and at least one.

    Of the sizes above half of that limit, it takes the one that needs the fewest rows of padding.
    """
    device_rows = math.ceil(rows / devices)
    most = max(most, 1)
    if device_rows <= most:
        return 1

    def padding(size: int) -> int:
        return -device_rows % size

    size = min(range(most, most // 2, -1), key=padding)
    return math.ceil(device_rows / size)


class BatchPlacement:
    """Which of a step's rows this process holds, and how they reach its devices.

    `shape` is `(microbatches, rows)`. If the batch does not split evenly, that has room for more rows than the batch
    has, and the caller fills them with padding.
    """

    def __init__(self, mesh: Mesh, batch_size: int, microbatches: int) -> None:
        self.mesh = mesh
        self.sharding = NamedSharding(mesh, BATCH_SPEC)
        device_rows = math.ceil(batch_size / (microbatches * mesh.size))
        self.shape = (microbatches, device_rows * mesh.size)

    @cached_property
    def local_rows(self) -> np.ndarray:
        """`[microbatches, local rows]`: offsets from the step's first row."""
        grid = np.arange(np.prod(self.shape)).reshape(self.shape)
        held = self.sharding.addressable_devices_indices_map(self.shape).values()
        return np.sort(np.concatenate([grid[index] for index in held], axis=1), axis=1)

    def place(self, batch: Batch) -> Batch:
        """From this process's `[microbatches, local rows, ...]` arrays to global ones."""
        spread = partial(jax.make_array_from_process_local_data, self.sharding)
        return {name: spread(rows, (*self.shape, *rows.shape[2:])) for name, rows in batch.items()}


def on_devices(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Every host has the whole `array`, and puts its own devices' parts of it there."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
