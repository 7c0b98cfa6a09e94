"""Muon (Jordan et al., 2024): momentum that is made orthogonal, for the hidden matrices.

Its updates are scaled so that it can share Adam's learning rate, as in Liu et al., 2025 (arXiv:2502.16982).

Optax's Muon is not used, because it would put Optax's own structure into checkpoints. It also compiles the iteration
once for each matrix, while this version compiles it once for each shape.
"""

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jax_mlm.models import Params, matmul
from jax_mlm.models.arrays import pad_to_multiple

MOMENTUM = 0.95
UPDATE_RMS = 0.4  # Twice what Adam's updates usually have, so that one learning rate suits both.
ITERATIONS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Each iteration maps a singular value s to a s + b s^3 + c s^5.


def orthogonalised(matrices: Array, dtype: Any) -> Array:
    """Newton-Schulz steps that bring the singular values of each of `[n, rows, columns]` near 1.

    The result need not be exact, so the matrix products can run in a low-precision `dtype`.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, dtype).mT
    a, b, c = COEFFICIENTS

    def improve(_: Any, x: Array) -> Array:
        gram = matmul("nik,njk->nij", x, x)
        polynomial = b * gram + matmul("nik,nkj->nij", c * gram, gram)
        return a * x + matmul("nik,nkj->nij", polynomial, x)

    scaled = matrices / (jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True) + 1e-8)
    return jax.lax.fori_loop(0, ITERATIONS, improve, scaled.astype(dtype)).astype(matrices.dtype)


def _orthogonalised_on_mesh(matrices: Array, dtype: Any, mesh: Mesh | None) -> Array:
    """`orthogonalised`, with each device taking its share of `[n, rows, columns]`."""
    if mesh is None or mesh.size == 1:
        return orthogonalised(matrices, dtype)
    # Each device needs the same number of matrices, so matrices of zeros are added, and dropped from the result.
    padded = pad_to_multiple(matrices, mesh.size)
    by_matrix = PartitionSpec(mesh.axis_names)
    on_each_device = jax.shard_map(
        partial(orthogonalised, dtype=dtype), mesh=mesh, in_specs=by_matrix, out_specs=by_matrix, check_vma=False
    )
    return on_each_device(padded)[: len(matrices)]


def _orthogonal_updates(momenta: Any, dtype: Any, mesh: Mesh | None) -> Params:
    """The update for each matrix in `momenta`. Matrices of the same shape are stacked, and iterated together."""
    names_by_shape = defaultdict(list)
    for name, matrix in momenta.items():
        names_by_shape[matrix.shape].append(name)
    updates: Params = {}
    for shape, names in names_by_shape.items():
        directions = _orthogonalised_on_mesh(jnp.stack([momenta[name] for name in names]), dtype, mesh)
        scale = UPDATE_RMS * max(shape) ** 0.5  # An orthogonal matrix has the RMS 1 / sqrt(max(shape)).
        updates.update(zip(names, scale * directions, strict=True))
    return updates


def muon(
    matrices: Collection[str], other: optax.GradientTransformation, dtype: Any, mesh: Mesh | None = None
) -> optax.GradientTransformation:
    """Updates the parameters named in `matrices`. Embeddings, heads, norms and biases are left to `other`.

    The devices of `mesh` share the matrices among them.
    """
    momentum = optax.trace(MOMENTUM, nesterov=True)

    def split(tree: Params) -> tuple[Params, Params]:
        hidden = {name: value for name, value in tree.items() if name in matrices}
        rest = {name: value for name, value in tree.items() if name not in matrices}
        return hidden, rest

    def init(params: Any) -> Any:
        hidden, rest = split(params)
        return momentum.init(hidden), other.init(rest)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        hidden, rest = split(grads)
        momentum_state, other_state = state
        momenta, momentum_state = momentum.update(hidden, momentum_state)
        other_updates: Any
        other_updates, other_state = other.update(rest, other_state)
        updates = other_updates | _orthogonal_updates(momenta, dtype, mesh)
        return updates, (momentum_state, other_state)

    return optax.GradientTransformation(init, update)
