"""The vocabulary projection, and a cross-entropy through it that never holds all the logits."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.losses import label_scores
from jax_mlm.models.attention import MASK_VALUE
from jax_mlm.models.matmuls import matmul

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
        self.table = table
        self.vocab_size = vocab_size
        self.dtype = dtype
        # The bias also gives the table's padding rows a probability of 0.
        is_token = jnp.arange(len(table)) < vocab_size
        self.bias = jnp.where(is_token, jnp.float32(0) if bias is None else bias, MASK_VALUE)

    def padded_logits(self, features: Array) -> Array:
        """Float32 `[..., padded vocabulary]`, in which the padding has no probability."""
        flat = features.reshape(-1, features.shape[-1]).astype(self.dtype)
        return _logits(flat, self.table, self.bias).reshape(*features.shape[:-1], -1)

    def logits(self, features: Array) -> Array:
        """Float32 `[..., vocabulary]`."""
        return self.padded_logits(features)[..., : self.vocab_size]

    def log_probabilities(self, features: Array, rows: Array, labels: Array) -> Array:
        """The log-probability of each of `labels [...]`, under the row of `features [n, width]` in `rows [...]`."""
        logits = _products_by_token(features.astype(self.dtype), self.table) + self.bias[:, None]
        return logits[labels, rows] - jax.nn.logsumexp(logits, 0)[rows]

    def score(self, features: Array, labels: Array) -> Scores:
        """The cross-entropy of `features [..., width]` at `labels [...]`; a negative label is not scored."""
        count = labels.size
        chunks = math.ceil(count / CHUNK)
        chunk_size = math.ceil(count / (ALIGNMENT * chunks)) * ALIGNMENT
        padding = chunks * chunk_size - count

        flat_features = features.reshape(count, -1).astype(self.dtype)
        feature_chunks = jnp.pad(flat_features, ((0, padding), (0, 0))).reshape(chunks, chunk_size, -1)
        label_chunks = jnp.pad(labels.ravel(), (0, padding), constant_values=-1).reshape(chunks, chunk_size)
        total, losses, correct = _score(feature_chunks, self.table, self.bias, label_chunks)

        def like_labels(x: Array) -> Array:
            return jax.lax.stop_gradient(x).ravel()[:count].reshape(labels.shape)

        return Scores(total, like_labels(losses), like_labels(correct))


def in_chunks(function: Callable[..., Any], *arrays: Array) -> Any:
    """`function(*arrays)` for a function that makes logits, run on a few rows at a time so that they stay small.

    The first of `arrays` is `[rows, positions, ...]`. The others, and all results, are `[rows, ...]`.
    """
    rows, positions = arrays[0].shape[:2]
    most_rows = max(CHUNK // positions, 1)
    chunks = math.ceil(rows / most_rows)
    if chunks == 1:
        return function(*arrays)
    # The last chunk is filled up with the first rows again, whose second results are dropped.
    row_numbers = np.arange(chunks * math.ceil(rows / chunks)).reshape(chunks, -1) % rows
    run_chunk = jax.checkpoint(lambda parts: function(*parts))
    results = jax.lax.map(run_chunk, [array[row_numbers] for array in arrays])
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:rows], results)


def _logits(features: Array, table: Array, bias: Array) -> Array:
    return matmul("nd,vd->nv", features, table.astype(features.dtype), jnp.float32) + bias


def _products_by_token(features: Array, table: Array) -> Array:
    """Float32 `[vocabulary, n]`. In this order, the table's gradient needs no transpose, which is slow on a CPU."""
    return matmul("vd,nd->vn", table.astype(features.dtype), features, jnp.float32)


@jax.custom_vjp
def _score(features: Array, table: Array, bias: Array, labels: Array) -> tuple[Array, ...]:
    """The fields of `Scores`, for `features [chunks, n, width]` and `labels [chunks, n]`."""

    def score_chunk(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        x, labels = chunk
        losses, correct, _ = label_scores(_logits(x, table, bias), labels)
        return losses, correct

    losses, correct = jax.lax.map(score_chunk, (features, labels))
    return losses.sum(), losses, correct


def _forward(features: Array, table: Array, bias: Array, labels: Array) -> tuple[tuple, tuple]:
    """Computes the gradient in the forward pass, chunk by chunk, so that no chunk's logits have to be stored.

    The gradient for the logits is exp(logits) / total - onehot(label). Only the exponentials are as large as the
    logits, so the division and the labels' part are applied to the small arrays on either side of them.
    """
    weights = table.astype(features.dtype)

    def add_chunk(d_table: Array, chunk: tuple[Array, Array]) -> tuple[Array, tuple]:
        x, labels = chunk
        scored = labels >= 0
        ids = jnp.maximum(labels, 0)

        products = _products_by_token(x, weights)
        logits = products + bias[:, None]
        label_logits = products[ids, jnp.arange(len(ids))] + bias[ids]
        top = logits.max(0)
        exponentials = jnp.exp(logits - top)
        total = exponentials.sum(0)
        losses = jnp.where(scored, top + jnp.log(total) - label_logits, 0)
        correct = (scored & (label_logits >= top)) / jnp.maximum((logits >= top).sum(0), 1)

        exponentials = exponentials.astype(x.dtype)
        inverse_total = (scored / total)[:, None]  # It is 0 where nothing is scored.

        # The bias is the weight of a constant feature, so one product gives its gradient and the table's.
        extended = jnp.pad(x, ((0, 0), (0, ALIGNMENT)), constant_values=1)
        divided = inverse_total * extended
        # This rounds to the type of `x`, but stays float32. Both float32 and bfloat16 have 8 exponent bits.
        rounded = jax.lax.reduce_precision(divided, 8, jnp.finfo(x.dtype).nmant)
        d_table += matmul("vn,nd->vd", exponentials, rounded.astype(x.dtype), jnp.float32)
        # For a confident model the two parts nearly cancel at the label, so the rounding is made up for there.
        rounding_error = jnp.exp(label_logits - top)[:, None] * (divided - rounded)
        d_table = d_table.at[ids].add(rounding_error - scored[:, None] * extended)

        expected_row = inverse_total * matmul("vd,vn->nd", weights, exponentials, jnp.float32)
        d_x = (expected_row - scored[:, None] * weights[ids]).astype(x.dtype)
        return d_table, (d_x, losses, correct)

    size, width = table.shape
    zeros = jnp.zeros((size, width + ALIGNMENT), jnp.float32)
    one_chunk = len(labels) == 1
    d_extended, (d_features, losses, correct) = jax.lax.scan(add_chunk, zeros, (features, labels), unroll=one_chunk)
    d_table = d_extended[:, :width]
    d_bias = d_extended[:, width]
    return (losses.sum(), losses, correct), (d_features, d_table, d_bias)


def _backward(gradients: tuple, cotangents: tuple) -> tuple:
    d_total = cotangents[0]
    d_features, d_table, d_bias = [(d_total * gradient).astype(gradient.dtype) for gradient in gradients]
    return d_features, d_table, d_bias, None  # The labels have no gradient.


_score.defvjp(_forward, _backward)
