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


def broadcastable(name: str, values: Any, shape: tuple[int, ...]) -> jax.Array:
    """One value for all, for each row or for each position, as float32 that broadcasts to `shape`."""
    array = jnp.asarray(values, jnp.float32)
    if array.ndim == 0:
        return array
    is_by_row = array.shape == shape[:-1]
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    broadcasts = array.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)
    if is_by_row and broadcasts and array.size > 1:
        advice = f"Write {name}[..., None] for one value a row, or {name}[None] for one a position"
        raise ValueError(f"{name} of shape {array.shape} is ambiguous beside {shape}. {advice}")
    if not (is_by_row or broadcasts):
        raise ValueError(f"{name} must have one value, one a row or one a position of {shape}, got shape {array.shape}")
    return array[..., None] if is_by_row else array


def check_share(name: str, value: Any) -> None:
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}")
    check_shares(name, value)


def check_shares(name: str, values: Any) -> None:
    if is_static(values):
        array = np.asarray(values, float)
        outside = array[~((array >= 0) & (array <= 1))]
        if outside.size:
            raise ValueError(f"{name} must be between 0 and 1 (15% is 0.15), got {outside[0]:g}")


def check_mean_span(mean_span: Any) -> None:
    if not is_static(mean_span):
        raise TypeError("mean_span cannot be traced")
    if mean_span is None or np.ndim(mean_span) != 0:
        raise TypeError(f"mean_span must be one number, got {mean_span!r}")
    if not mean_span >= 1:
        raise ValueError(f"mean_span must be at least 1, got {mean_span}")


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or value < 0:
        raise ValueError(f"{name} must be a static, non-negative integer, got {value!r}")
