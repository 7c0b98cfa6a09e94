"""The vocabulary projection, and a cross-entropy through it that never holds all the logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.losses import label_scores
from jax_mlm.models.attention import MASK_VALUE
from jax_mlm.models.products import matmul

CHUNK = 2048  # Positions per chunk. With this many, summing the table's gradient costs little next to the matmuls.


class Scores(NamedTuple):
    """Only `total` has a gradient. `losses` and `correct` (the label has the top logit) have the labels' shape."""

    total: Array
    losses: Array
    correct: Array


class Projection:
    """Scores features against a float32 `[padded vocabulary, width]` table. It owns no parameter."""

    def __init__(self, table: Array, bias: Array | None, vocab_size: int, dtype: jnp.dtype) -> None:
        self.table, self.vocab_size, self.dtype = table, vocab_size, dtype
        self.bias = jnp.where(jnp.arange(len(table)) < vocab_size, jnp.float32(0) if bias is None else bias, MASK_VALUE)

    def padded_logits(self, features: Array) -> Array:
        """Float32 `[..., padded vocabulary]`, in which the padding has no probability."""
        flat = features.reshape(-1, features.shape[-1]).astype(self.dtype)
        return _logits(flat, self.table, self.bias).reshape(*features.shape[:-1], -1)

    def logits(self, features: Array) -> Array:
        """Float32 `[..., vocabulary]`."""
        return self.padded_logits(features)[..., : self.vocab_size]

    def score(self, features: Array, labels: Array) -> Scores:
        """The cross-entropy of `features [..., width]` at `labels [...]`; a negative label is not scored."""
        count = labels.size
        chunks = -(-count // CHUNK)
        size = count if chunks == 1 else -(-count // (8 * chunks)) * 8
        spare = chunks * size - count
        flat = jnp.pad(features.reshape(count, -1).astype(self.dtype), ((0, spare), (0, 0)))
        padded = jnp.pad(labels.ravel(), (0, spare), constant_values=-1)
        total, *each = _score(flat.reshape(chunks, size, -1), self.table, self.bias, padded.reshape(chunks, size))
        return Scores(total, *(jax.lax.stop_gradient(x).ravel()[:count].reshape(labels.shape) for x in each))


def in_chunks(function: Callable[..., Any], *arrays: Array) -> Any:
    """`function(*arrays)` for a function that makes logits, run on a few rows at a time so that they stay small.

    The first of `arrays` is `[rows, positions, ...]`. The others, and all results, are `[rows, ...]`.
    """
    rows, positions = arrays[0].shape[:2]
    chunks = -(-rows // max(CHUNK // positions, 1))
    if chunks == 1:
        return function(*arrays)
    numbers = np.arange(chunks * -(-rows // chunks)).reshape(chunks, -1) % rows  # The last chunk may repeat rows.
    results = jax.lax.map(jax.checkpoint(lambda parts: function(*parts)), [x[numbers] for x in arrays])
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:rows], results)


def _logits(features: Array, table: Array, bias: Array) -> Array:
    return matmul("nd,vd->nv", features, table.astype(features.dtype), jnp.float32) + bias


@jax.custom_vjp
def _score(features: Array, table: Array, bias: Array, labels: Array) -> tuple[Array, ...]:
    losses, right = jax.lax.map(lambda x: label_scores(_logits(x[0], table, bias), x[1])[:2], (features, labels))
    return losses.sum(), losses, right


def _forward(features: Array, table: Array, bias: Array, labels: Array) -> tuple[tuple, tuple]:
    """Computes the gradient in the forward pass, chunk by chunk, so that no chunk's logits have to be stored.

    The gradient for the logits is exp(logits) / total - onehot(label). Only the exponentials are as large as the
    logits, so the division and the labels' part are applied to the small arrays on either side of them.
    """
    weights, scored, rows = table.astype(features.dtype), labels >= 0, jnp.maximum(labels, 0)

    def add_chunk(sums: tuple, chunk: tuple) -> tuple[tuple, tuple]:
        x, rows, scored = chunk
        logits = _logits(x, weights, bias)
        top, chosen = logits.max(-1), jnp.take_along_axis(logits, rows[:, None], -1)[:, 0]
        exponentials = jnp.exp(logits - top[:, None])
        total = exponentials.sum(-1)
        exponentials, share = exponentials.astype(x.dtype), scored / total
        to_table = matmul("nv,nd->vd", exponentials, (share[:, None] * x).astype(x.dtype), jnp.float32)
        # This sum is written as a matmul, because XLA's column sum on a CPU is slower than the table's gradient.
        # With one row on the left, XLA would first copy the exponentials to float32 on a GPU.
        to_bias = matmul("mn,nv->mv", jnp.tile(share.astype(x.dtype), (8, 1)), exponentials, jnp.float32).mean(0)
        to_features = share[:, None] * matmul("nv,vd->nd", exponentials, weights, jnp.float32)
        to_features -= scored[:, None] * weights[rows]
        losses = jnp.where(scored, top + jnp.log(total) - chosen, 0)
        return (sums[0] + to_table, sums[1] + to_bias), (to_features.astype(x.dtype), losses, scored & (chosen >= top))

    start = (
        jnp.zeros_like(table).at[rows].add(-(scored[..., None] * features).astype(table.dtype)),
        jnp.zeros_like(bias).at[rows].add(-scored.astype(bias.dtype)),
    )
    sums, (to_features, losses, right) = jax.lax.scan(add_chunk, start, (features, rows, scored), unroll=len(rows) == 1)
    return (losses.sum(), losses, right), (to_features, *sums)


def _backward(gradients: tuple, cotangents: tuple) -> tuple:
    return *((cotangents[0] * gradient).astype(gradient.dtype) for gradient in gradients), None


_score.defvjp(_forward, _backward)
