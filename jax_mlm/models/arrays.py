"""Padding arrays to the sizes that blocks, chunks and devices need."""

import jax.numpy as jnp
from jax import Array


def pad_axis(x: Array, axis: int, before: int, after: int, fill: int = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (before, after)
    return jnp.pad(x, widths, constant_values=fill)


def pad_to_multiple(x: Array, multiple: int, axis: int = 0, fill: int = 0) -> Array:
    """`x`, padded at the end of `axis` until the size of that axis is a multiple of `multiple`."""
    missing = -x.shape[axis] % multiple
    return pad_axis(x, axis, 0, missing, fill)
