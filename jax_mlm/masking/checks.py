"""Argument checks. A traced value cannot be inspected, so only its type and shape are checked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_static(*values: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def as_ids(name: str, values: Any, min_rank: int = 1) -> jax.Array:
    """Converts integers of any type to int32. In an unsigned type, the markers -100 and -1 would wrap around."""
    array = jnp.asarray(values)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {array.dtype}")
    if array.ndim < min_rank:
        raise ValueError(f"{name} must have shape [..., length], got a scalar")
    return array.astype(jnp.int32)


def check_share(name: str, value: Any) -> None:
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}")
    if is_static(value) and not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1 (15% is 0.15), got {value}")


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or value < 0:
        raise ValueError(f"{name} must be a static, non-negative integer, got {value!r}")
