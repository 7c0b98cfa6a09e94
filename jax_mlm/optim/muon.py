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

MOMENTUM = 0.95
UPDATE_RMS = 0.4  # Twice what Adam's updates usually have, so that one learning rate suits both.
ITERATIONS, COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


def orthogonalised(matrices: Array, dtype: Any) -> Array:
    """Newton-Schulz steps that bring the singular values of each of `[n, rows, columns]` near 1.

    The result need not be exact, so the matrix products can run in a low-precision `dtype`.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, dtype).mT
    a, b, c = COEFFICIENTS

    def improve(_: Any, x: Array) -> Array:
        gram = matmul("nik,njk->nij", x, x)
        return a * x + matmul("nik,nkj->nij", b * gram + matmul("nik,nkj->nij", c * gram, gram), x)

    scaled = matrices / (jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True) + 1e-8)
    return jax.lax.fori_loop(0, ITERATIONS, improve, scaled.astype(dtype)).astype(matrices.dtype)


def _shared_out(matrices: Array, dtype: Any, mesh: Mesh | None) -> Array:
    """`orthogonalised`, with each device taking its share of `[n, rows, columns]`."""
    if mesh is None or mesh.size == 1:
        return orthogonalised(matrices, dtype)
    padded = jnp.pad(matrices, ((0, -len(matrices) % mesh.size), (0, 0), (0, 0)))
    by_matrix = PartitionSpec(mesh.axis_names)
    each = jax.shard_map(
        partial(orthogonalised, dtype=dtype), mesh=mesh, in_specs=by_matrix, out_specs=by_matrix, check_vma=False
    )
    return each(padded)[: len(matrices)]


def muon(
    matrices: Collection[str], other: optax.GradientTransformation, dtype: Any, mesh: Mesh | None = None
) -> optax.GradientTransformation:
    """Updates the parameters named in `matrices`. Embeddings, heads, norms and biases are left to `other`.

    The devices of `mesh` share the matrices among them.
    """
    momentum = optax.trace(MOMENTUM, nesterov=True)

    def split(tree: Params) -> tuple[Params, Params]:
        hidden = {name: x for name, x in tree.items() if name in matrices}
        return hidden, {name: x for name, x in tree.items() if name not in hidden}

    def init(params: Any) -> Any:
        hidden, rest = split(params)
        return momentum.init(hidden), other.init(rest)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        hidden, rest = split(grads)
        (smooth, first), (steps, second) = momentum.update(hidden, state[0]), other.update(rest, state[1])
        by_shape, updates = defaultdict(list), dict(steps)  # type: ignore[arg-type]
        for name, grad in hidden.items():
            by_shape[grad.shape].append(name)
        for shape, names in by_shape.items():
            directions = _shared_out(jnp.stack([smooth[name] for name in names]), dtype, mesh)  # type: ignore[index,call-overload]
            updates.update(zip(names, UPDATE_RMS * max(shape) ** 0.5 * directions, strict=True))
        return updates, (first, second)

    return optax.GradientTransformation(init, update)
