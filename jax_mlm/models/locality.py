"""`model.init=local`: first weights with which the lower layers' heads already look at a neighbour.

Rotary positions prefer a distance only where queries and keys have a part that no token changes, and a model without
biases spends its first steps on finding one. Here all embeddings share a direction, which the queries and keys read.
Each layer dilutes that direction, so the preference fades with depth. Only the first values differ, and the
architecture stays one that Hugging Face has.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mlm.models.layers import Attention
from jax_mlm.models.positions import rotary_frequencies
from jax_mlm.models.products import matmul
from jax_mlm.models.stack import Stack

PEAK = 14.0  # The score at the preferred distance.
SLOWEST = 0.09  # Radians a position. Slower pairs cannot tell neighbours apart.
NOISE = 0.3  # The share of their random values that queries and keys keep.


def start_locally(model: Any) -> None:
    """Changes a newly drawn encoder, or both towers of an ELECTRA pair, in place."""
    embeddings = model.embeddings
    signs = np.resize(np.array([1, -1], np.float32), embeddings.config.table_width)  # A norm's centring leaves them.
    embeddings.tokens[...] += embeddings.std * signs
    for stack in (part for part in vars(model).values() if isinstance(part, Stack)):
        config, shared = stack.config, jnp.asarray(signs * 0.5**0.5)  # Half of a normed embedding's variance.
        if stack.projection is not None:
            shared = matmul("i,io->o", shared, stack.projection.kernel[...])
        offsets = np.resize([-1] if config.causal else [-1, 1], config.heads)
        for number, layer in enumerate(stack.layers):
            frequencies = rotary_frequencies(config.head_width, config.base_of(number))
            _aim(layer.attention, shared / (shared**2).sum(), offsets, frequencies)


def _aim(attention: Attention, reader: jax.Array, offsets: np.ndarray, frequencies: np.ndarray) -> None:
    """Adds PEAK x the mean of cos(frequency x (distance - offset)) to each head's scores.

    `reader [width]` gives about 1 for any embedding; `offsets` is `[heads]` and `frequencies` `[head size / 2]`.
    """
    used = frequencies > SLOWEST
    lengths = used * np.sqrt(PEAK / used.sum() / attention.scale)
    for linear, turns in ((attention.query, offsets), (attention.key, 0 * offsets)):
        angles = turns[:, None] * frequencies
        constant = np.concatenate([lengths * np.cos(angles), lengths * np.sin(angles)], 1).astype(np.float32)
        linear.kernel[...] = NOISE * linear.kernel[...] + reader[:, None] * constant.ravel()
