"""`model.init=local`: initial weights with which the heads of the lower layers already attend to a neighbour.

Rotary attention can prefer a distance only if queries and keys have a constant part. A model without biases spends
its first steps learning one. Here all embeddings get a shared direction, and the queries and keys read it. Each layer
dilutes that direction, so the preference fades with depth. The architecture does not change, so the model exports.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.models.layers import Attention, Linear
from jax_mlm.models.matmuls import matmul
from jax_mlm.models.stack import Stack

PEAK = 14.0  # The score at the preferred distance.
SLOWEST = 0.09  # In radians per position. Lower rotary frequencies cannot tell neighbours apart, so they are unused.
NOISE = 0.3  # The share of their random values that queries and keys keep.


def start_locally(model: Any) -> None:
    """Changes the embeddings and every stack of a newly initialised model, in place."""
    embeddings = model.embeddings
    signs = np.resize(np.array([1, -1], np.float32), embeddings.config.table_width)  # Zero mean, so norms keep it.
    embeddings.tokens[...] += embeddings.std * signs
    stacks = [part for part in vars(model).values() if isinstance(part, Stack)]
    for stack in stacks:
        config = stack.config
        shared = jnp.asarray(signs * 0.5**0.5)  # The shared direction holds half of a normed embedding's variance.
        if stack.projection is not None:
            shared = matmul("i,io->o", shared, stack.projection.kernel[...])
        # The heads take turns to look at the token before and the token after.
        offsets = np.resize([-1] if config.causal else [-1, 1], config.heads)
        for number, layer in enumerate(stack.layers):
            frequencies = config.frequencies(config.base_of(number))
            _prefer_offsets(layer.attention, shared / (shared**2).sum(), offsets, frequencies)


def _prefer_offsets(attention: Attention, reader: Array, offsets: np.ndarray, frequencies: np.ndarray) -> None:
    """Adds PEAK x the mean of cos(frequency x (distance - offset)) to each head's scores.

    Args:
        reader: `[width]`. Its dot product with any embedding is about 1.
        offsets: `[heads]`.
        frequencies: `[head size / 2]`.
    """
    used = frequencies > SLOWEST
    amplitudes = used * np.sqrt(PEAK / used.sum() / attention.scale)

    def add_constant(linear: Linear, offsets: np.ndarray) -> None:
        angles = offsets[:, None] * frequencies
        constant = np.concatenate([amplitudes * np.cos(angles), amplitudes * np.sin(angles)], 1).astype(np.float32)
        linear.kernel[...] = NOISE * linear.kernel[...] + reader[:, None] * constant.ravel()

    add_constant(attention.query, offsets)
    add_constant(attention.key, np.zeros_like(offsets))
