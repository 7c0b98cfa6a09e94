"""A text as weighted terms of the vocabulary, for sparse retrieval."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_mlm.models.heads import states
from jax_mlm.models.matmuls import matmul
from jax_mlm.text.batch import Batch


def term_weights(model: Any, batch: Batch, keys: Array | None = None) -> Array:
    """`[rows, slots, vocabulary]`: for each packed text, log(1 + relu(x)) of each term's highest logit in it."""
    projection = model.projection()
    features = model.token_head(states(model, batch, keys)).astype(projection.dtype)
    slots = batch["sequence"].shape[1]
    highest = _highest_scores(slots, features, projection.table, batch["segments"])
    return jnp.log1p(jax.nn.relu(highest + projection.bias))[..., : projection.vocab_size]


def _row_scores(slots: int, table: Array, features: Array, segments: Array) -> tuple[Array, Array]:
    """One row's scores `[length, vocabulary]`, and the highest in each slot. An empty slot gets minus infinity."""
    scores = matmul("ld,vd->lv", features, table, jnp.float32)
    return scores, jax.ops.segment_max(scores, segments - 1, slots)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _highest_scores(slots: int, features: Array, table: Array, segments: Array) -> Array:
    """`[rows, slots, vocabulary]`. It works row by row, so the scores of the whole batch are never stored."""
    weights = table.astype(features.dtype)
    return jax.lax.map(lambda row: _row_scores(slots, weights, *row)[1], (features, segments))


def _forward(slots: int, features: Array, table: Array, segments: Array) -> tuple[Array, tuple]:
    """The gradient needs only the position of each highest score."""
    weights = table.astype(features.dtype)
    length = segments.shape[1]

    def best(row: tuple[Array, Array]) -> tuple[Array, Array]:
        row_features, row_segments = row
        scores, highest = _row_scores(slots, weights, row_features, row_segments)
        slot = row_segments - 1
        positions = jnp.where(scores == highest[slot], jnp.arange(length)[:, None], length)
        return highest, jax.ops.segment_min(positions, slot, slots)  # Of equal scores, the first one counts.

    highest, positions = jax.lax.map(best, (features, segments))
    return highest, (features, weights, segments, positions)


def _backward(slots: int, saved: tuple, d_highest: Array) -> tuple:
    features, weights, segments, positions = saved

    def add_row(d_table: Array, row: tuple) -> tuple[Array, Array]:
        x, slot, best_positions, d_best = row
        is_best = best_positions[slot] == jnp.arange(len(x))[:, None]
        d_scores = jnp.where(is_best, d_best[slot], 0).astype(x.dtype)
        d_table += matmul("lv,ld->vd", d_scores, x, jnp.float32)
        d_x = matmul("lv,vd->ld", d_scores, weights)
        return d_table, d_x

    rows = features, segments - 1, positions, d_highest
    d_table, d_features = jax.lax.scan(add_row, jnp.zeros(weights.shape, jnp.float32), rows)
    return d_features, d_table, None


_highest_scores.defvjp(_forward, _backward)
