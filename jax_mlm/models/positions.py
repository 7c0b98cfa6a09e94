"""The ways to tell attention about positions.

Rotary positions are from Su et al., 2021 (arXiv:2104.09864), bucketed relative ones from Raffel et al., 2020, and
disentangled ones from He et al., 2021 (arXiv:2006.03654).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.models.matmuls import matmul


def rotary_frequencies(size: int, base: float) -> np.ndarray:
    """The frequencies `[size / 2]`. They are rounded as in PyTorch, because any difference grows with the position."""
    return 1 / (base ** (np.arange(0, size, 2) / size)).astype(np.float32)


def rotary_angles(positions: Array, frequencies: np.ndarray) -> Array:
    """Cosines and sines, `[rows, length, 2, size / 2]`, for `positions [rows, length]`."""
    angles = positions[..., None].astype(jnp.float32) * frequencies
    # Without the barrier, XLA evaluates the cosines again for every head of every layer.
    return jax.lax.optimization_barrier(jnp.stack([jnp.cos(angles), jnp.sin(angles)], -2))


def rotate(x: Array, angles: Array) -> Array:
    """Rotates `x [rows, length, heads, size]`, pairing each entry of the first half with one of the second."""
    cos, sin = angles[:, :, None, :1], angles[:, :, None, 1:]
    # XLA fuses a reversal with its neighbours. Splitting and joining the halves would cost a pass over the array.
    halves = x.reshape(*x.shape[:-1], 2, -1).astype(jnp.float32)
    signs = np.array([[-1], [1]], np.float32)
    rotated = halves * cos + halves[..., ::-1, :] * signs * sin
    return rotated.reshape(x.shape).astype(x.dtype)


def rotate_by_product(x: Array, angles: Array) -> Array:
    """`rotate` for a TPU, where splitting a head copies the whole array. A matrix product swaps the halves instead."""
    size = x.shape[-1]
    angles = jnp.tile(angles, 2)[:, :, None]
    cos, sin = angles[..., 0, :], angles[..., 1, :]
    swap = np.eye(size, k=size // 2) - np.eye(size, k=-(size // 2))
    swapped = matmul("blhd,de->blhe", x, jnp.asarray(swap, x.dtype))
    return (x * cos + swapped * sin).astype(x.dtype)


def disentangled_rows(offsets: np.ndarray, buckets: int, max_distance: int) -> np.ndarray:
    """The row of a table of `2 * buckets` position states for each of `offsets`, which are key minus query indices.

    Distances up to half of `buckets` get a row each, and farther ones share rows on a logarithmic scale.
    """
    near = buckets // 2
    distance = np.abs(offsets).astype(np.float32)
    # The released weights were trained with float32 here. In float64, a distance on a boundary could change its row.
    growth = np.log(np.maximum(distance, near) / near) / np.log(np.float32((max_distance - 1) / near))
    bucket = np.where(distance <= near, distance, np.ceil(growth * (near - 1)) + near).astype(np.int32)
    return np.clip(buckets - np.sign(offsets) * bucket, 0, 2 * buckets - 1)


def disentangled_scores(q: Array, k: Array, position_queries: Array, position_keys: Array) -> Array:
    """What each query scores with the distance to each key, plus each key with that distance, as float32.

    Args:
        q, k: `[rows, length, heads, size]`.
        position_queries, position_keys: `[2 * length + 1, heads, size]`, for the offsets from -length to length.

    Returns:
        `[rows, heads, length, length]`.
    """

    def by_offset(x: Array, table: Array) -> Array:
        """Entry (i, j) is x[i] times the table's entry for j - i. Reshaping shifts each row, so nothing is gathered."""
        length = x.shape[1]
        scores = matmul("bihd,nhd->bhin", x, table[:-1], jnp.float32)
        flat = scores.reshape(*scores.shape[:2], -1)[..., length:]
        return flat.reshape(*scores.shape[:2], length, 2 * length - 1)[..., :length]

    return by_offset(q, position_keys) + by_offset(k, position_queries[::-1]).swapaxes(2, 3)


def relative_bias(table: Array, offsets: Array, max_distance: int, causal: bool) -> Array:
    """Looks up `table [buckets, heads]` at `offsets [..., queries, keys]`: `[..., heads, queries, keys]`.

    Near distances get a bucket each and far ones share logarithmically wider buckets. Without `causal`,
    half of the buckets serve each direction.
    """
    count = table.shape[0] if causal else table.shape[0] // 2
    near = count // 2
    distances = np.arange(max_distance + 1, dtype=np.float32)
    # The released weights were trained with float32 here. In float64, a distance on a boundary could change its bucket.
    growth = np.log(np.maximum(distances, near) / near) / np.float32(np.log(max_distance / near))
    by_distance = np.where(distances < near, distances, near + growth * (count - near)).astype(np.int32)
    edges = np.searchsorted(by_distance, np.arange(1, count))
    distance = jnp.maximum(-offsets, 0) if causal else abs(offsets)
    buckets = (distance[..., None] >= edges).sum(-1)
    if not causal:
        buckets += count * (offsets > 0)
    # This is a one-hot product, because the gradient of a gather would be a slow scatter.
    return jnp.einsum("...qkn,nh->...hqk", jax.nn.one_hot(buckets, table.shape[0]), table, precision="highest")
