"""How many rows a device takes at once in pre-training. That changes speed and memory, but not the result."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mlm.config.schema import TrainConfig
from jax_mlm.data import empty_rows
from jax_mlm.models import Params
from jax_mlm.parallel.devices import GIB, usable_memory
from jax_mlm.parallel.sharding import BatchPlacement, microbatch_count
from jax_mlm.training.step import TrainStep

# More tokens at once would gain little.
MOST_TOKENS = 32_768
MOST_CPU_TOKENS = 8192
# The compiled step's memory for each byte that the backward pass keeps. A TPU pads arrays to its tiles.
GPU_OVERHEAD = 1.25
TPU_OVERHEAD = 1.5
SCRATCH_BYTES = 1.5 * GIB  # For a chunk of logits, and the libraries' workspaces.


def place_rows(train: TrainConfig, step: TrainStep) -> BatchPlacement:
    """How a pre-training batch is split into microbatches, and over the devices."""
    mesh = step.mesh
    if train.microbatches > 1:
        return BatchPlacement(mesh, train.batch_size, train.microbatches)
    if train.device_tokens:
        most_rows = train.device_tokens // step.objective.length
    else:
        most_rows = device_rows(step, train.batch_size)
    return BatchPlacement(mesh, train.batch_size, microbatch_count(train.batch_size, mesh.size, most_rows))


def device_rows(step: TrainStep, batch_size: int) -> int:
    """The most rows at once that pay off, and that fit into a device's memory."""
    platform = step.mesh.devices.flat[0].platform
    tokens = MOST_CPU_TOKENS if platform == "cpu" else MOST_TOKENS
    rows = min(math.ceil(batch_size / step.mesh.size), max(tokens // step.objective.length, 1))
    overhead = GPU_OVERHEAD if platform == "gpu" else TPU_OVERHEAD
    if memory := usable_memory(step.mesh):
        free = memory - _state_bytes(step) - SCRATCH_BYTES
        while rows > 1 and overhead * _activation_bytes(step, rows) > free:
            rows //= 2
    return rows


def _bytes(arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def _state_bytes(step: TrainStep) -> int:
    """A device's shards of the state, the gathered weights, and two gradients: a microbatch's and their sum."""
    shapes = step.model_def.shapes
    parts = step.mesh.shape["fsdp"]
    gathered = _bytes(shapes) if parts > 1 else 0
    return _bytes(step.abstract_state) // parts + gathered + 2 * _bytes(step.trainable(shapes))


def _activation_bytes(step: TrainStep, rows: int) -> int:
    """What the forward pass over `rows` rows keeps for the backward pass. It is traced, so it suits any model."""
    objective = step.objective

    def kept(params: Params) -> Any:
        keys = jax.random.split(jax.random.key(0), rows)
        batch = empty_rows(objective.layout, rows) | {"index": np.zeros((rows, 2), np.uint32)}
        batch = jax.tree.map(jnp.asarray, batch)
        inputs, _ = objective.prepare(keys, batch, jnp.zeros(()))

        def losses(trained: Params) -> Any:
            return objective.losses(step.model_def.bind(params | trained), inputs, keys, True)[0]

        return jax.vjp(losses, step.trainable(params))[1]  # The backward function is a pytree of the residuals.

    return _bytes(jax.eval_shape(kept, step.model_def.shapes))
