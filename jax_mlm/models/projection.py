"""The vocabulary projection, and a cross-entropy through it that never holds all the logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.losses import label_scores
from jax_mlm.models.attention import MASK_VALUE
from jax_mlm.models.matmul import matmul

CHUNK = 2048  # Positions per chunk. With this many, summing the table's gradient costs little next to the matmuls.
ALIGNMENT = 8  # A GPU's matrix units need sizes that are multiples of this.


class Scores(NamedTuple):
    """Only `total` has a gradient. `losses` and `correct` are as from `label_scores`, in the labels' shape."""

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

    def log_probabilities(self, features: Array, rows: Array, labels: Array) -> Array:
        """For several labels of each of `features [n, width]`: that of `labels [...]` under `features[rows [...]]`."""
        logits = _products_by_token(features.astype(self.dtype), self.table) + self.bias[:, None]
        return logits[labels, rows] - jax.nn.logsumexp(logits, 0)[rows]

    def score(self, features: Array, labels: Array) -> Scores:
        """The cross-entropy of `features [..., width]` at `labels [...]`; a negative label is not scored."""
        count = labels.size
        chunks = -(-count // CHUNK)
        size = -(-count // (ALIGNMENT * chunks)) * ALIGNMENT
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


def _products_by_token(features: Array, table: Array) -> Array:
    """Float32 `[vocabulary, n]`. In this order, the table's gradient needs no transpose, which is slow on a CPU."""
    return matmul("vd,nd->vn", table.astype(features.dtype), features, jnp.float32)


@jax.custom_vjp
def _score(features: Array, table: Array, bias: Array, labels: Array) -> tuple[Array, ...]:
    losses, right = jax.lax.map(lambda x: label_scores(_logits(x[0], table, bias), x[1])[:2], (features, labels))
    return losses.sum(), losses, right


def _forward(features: Array, table: Array, bias: Array, labels: Array) -> tuple[tuple, tuple]:
    """Computes the gradient in the forward pass, chunk by chunk, so that no chunk's logits have to be stored.

    The gradient for the logits is exp(logits) / total - onehot(label). Only the exponentials are as large as the
    logits, so the division and the labels' part are applied to the small arrays on either side of them.
    """
    weights = table.astype(features.dtype)

    def add_chunk(sums: Array, chunk: tuple) -> tuple[Array, tuple]:
        x, labels = chunk
        scored, ids = labels >= 0, jnp.maximum(labels, 0)
        products = _products_by_token(x, weights)
        logits, chosen = products + bias[:, None], products[ids, jnp.arange(len(ids))] + bias[ids]
        top = logits.max(0)
        exponentials = jnp.exp(logits - top)
        total = exponentials.sum(0)
        exponentials, share = exponentials.astype(x.dtype), (scored / total)[:, None]

        # The bias is the weight of a constant feature, so one product gives its gradient and the table's.
        extended = jnp.pad(x, ((0, 0), (0, ALIGNMENT)), constant_values=1)
        rounded = jax.lax.reduce_precision(share * extended, 8, jnp.finfo(x.dtype).nmant)
        sums += matmul("vn,nd->vd", exponentials, rounded.astype(x.dtype), jnp.float32)
        # For a confident model the two parts nearly cancel at the label, so the rounding is made up for there.
        lost = jnp.exp(chosen - top)[:, None] * (share * extended - rounded)
        sums = sums.at[ids].add(lost - scored[:, None] * extended)

        expected = share * matmul("vd,vn->nd", weights, exponentials, jnp.float32)
        to_features = (expected - scored[:, None] * weights[ids]).astype(x.dtype)
        correct = (scored & (chosen >= top)) / jnp.maximum((logits >= top).sum(0), 1)
        return sums, (to_features, jnp.where(scored, top + jnp.log(total) - chosen, 0), correct)

    size, width = table.shape
    zeros = jnp.zeros((size, width + ALIGNMENT), jnp.float32)
    sums, (to_features, losses, right) = jax.lax.scan(add_chunk, zeros, (features, labels), unroll=len(labels) == 1)
    return (losses.sum(), losses, right), (to_features, sums[:, :width], sums[:, width])


def _backward(gradients: tuple, cotangents: tuple) -> tuple:
    return *((cotangents[0] * gradient).astype(gradient.dtype) for gradient in gradients), None


_score.defvjp(_forward, _backward)
