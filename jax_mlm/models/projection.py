"""The vocabulary projection, and a cross-entropy through it that never holds all the logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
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


def _logits(features: Array, table: Array, bias: Array) -> Array:
    return matmul("nd,vd->nv", features, table.astype(features.dtype), jnp.float32) + bias


@jax.custom_vjp
def _score(features: Array, table: Array, bias: Array, labels: Array) -> tuple[Array, ...]:
    losses, right = jax.lax.map(lambda x: label_scores(_logits(x[0], table, bias), x[1])[:2], (features, labels))
    return losses.sum(), losses, right


def _forward(features: Array, table: Array, bias: Array, labels: Array) -> tuple[tuple, tuple]:
    """Computes the gradient in the forward pass, chunk by chunk, so that no chunk's logits have to be stored."""
    weights = table.astype(features.dtype)

    def add_chunk(sums: tuple, chunk: tuple) -> tuple[tuple, tuple]:
        x, labels = chunk
        logits = _logits(x, weights, bias)
        losses, right, logsumexp = label_scores(logits, labels)
        logsumexp = jnp.where(labels >= 0, logsumexp, jnp.inf)
        error = jnp.exp(logits - logsumexp[:, None]) - (jnp.arange(len(table)) == labels[:, None])
        error = error.astype(x.dtype)
        to_table = matmul("nv,nd->vd", error, x, jnp.float32)
        # This sum is written as a matmul, because XLA's column sum on a CPU is slower than the table's gradient.
        to_bias = matmul("n,nv->v", (labels >= 0).astype(x.dtype), error, jnp.float32)
        sums = sums[0] + to_table, sums[1] + to_bias
        return sums, (matmul("nv,vd->nd", error, weights), losses, right)

    zeros = jnp.zeros_like(table), jnp.zeros_like(bias)
    sums, (to_features, losses, right) = jax.lax.scan(add_chunk, zeros, (features, labels), unroll=len(labels) == 1)
    return (losses.sum(), losses, right), (to_features, *sums)


def _backward(gradients: tuple, cotangents: tuple) -> tuple:
    return *((cotangents[0] * gradient).astype(gradient.dtype) for gradient in gradients), None


_score.defvjp(_forward, _backward)
