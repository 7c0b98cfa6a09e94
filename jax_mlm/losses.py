"""Losses over the scored positions, in float32 whatever the logits' type."""

from collections.abc import Hashable
from typing import Literal

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mlm.masking.checks import as_ids, broadcastable

IGNORE_INDEX = -100

Reduction = Literal["mean", "sum", "none"]
Axis = Hashable | None


def masked_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduction: Reduction = "mean",
    axis_name: Axis = None,
) -> jax.Array:
    """Cross-entropy at the positions whose label is not `IGNORE_INDEX`.

    Args:
        logits: `[..., vocabulary]`.
        labels: `[...]` integers. Any other label outside the vocabulary gives NaN, not a wrong number.
        weights: factors of 0 or more, one for each row or each position. "mean" divides by the scored ones' sum.
        reduction: "mean" over the scored positions (0 if there are none), "sum" or "none".
        axis_name: a `pmap`, `vmap` or `shard_map` axis over which the sum and the count are totalled.

    Returns:
        A float32 scalar, or `[...]` with 0 at ignored positions for "none".

    >>> float(masked_cross_entropy(jnp.zeros((2, 1)), jnp.array([0, IGNORE_INDEX])))
    0.0
    """
    logits = jnp.asarray(logits)
    labels = as_ids("labels", labels, min_rank=0)
    chex.assert_shape(logits, (*labels.shape, None), custom_message="logits must be [*labels.shape, vocab]")
    scored = labels != IGNORE_INDEX
    # Zero the ignored positions before the softmax, so that an infinite logit there cannot make the gradient NaN.
    logits = jnp.where(scored[..., None], logits, 0).astype(jnp.float32)
    losses, _, _ = label_scores(logits, labels)
    in_vocabulary = (labels >= 0) & (labels < logits.shape[-1])
    losses = jnp.where(in_vocabulary, losses, jnp.nan)
    return _reduce(losses, scored, weights, reduction, axis_name)


def label_scores(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For `logits [..., vocabulary]`: the cross-entropy, whether the label has the top logit, and the log-sum-exp.

    A label that ties with others for the top logit counts as 1 / their number.
    Each result is `[...]`, and a negative label is not scored.
    """
    scored = labels >= 0
    label_logit = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[..., None], -1)[..., 0]
    top = jax.lax.stop_gradient(logits.max(-1))
    logsumexp = top + jnp.log(jnp.exp(logits - top[..., None]).sum(-1))
    losses = jnp.where(scored, logsumexp - label_logit, 0)
    ties = (logits >= top[..., None]).sum(-1)
    correct = (scored & (label_logit >= top)) / jnp.maximum(ties, 1)
    return losses, correct, logsumexp


def replaced_token_loss(
    logits: ArrayLike, replaced: ArrayLike, real: ArrayLike, *, reduction: Reduction = "mean", axis_name: Axis = None
) -> jax.Array:
    """The loss of replaced-token detection (Clark et al., 2020): binary cross-entropy at every real position.

    Args:
        logits: `[..., length]`; positive means "replaced".
        replaced: `[..., length]` booleans, from `replace_tokens`.
        real: `[..., length]` booleans, false at padding.
        reduction, axis_name: as in `masked_cross_entropy`.

    >>> round(float(replaced_token_loss(jnp.zeros(2), jnp.array([True, False]), jnp.ones(2, bool))), 3)
    0.693
    """
    logits = jnp.asarray(logits)
    replaced = jnp.asarray(replaced, bool)
    real = jnp.asarray(real, bool)
    chex.assert_equal_shape([logits, replaced, real], custom_message="logits, replaced and real must match")
    logits = jnp.where(real, logits, 0).astype(jnp.float32)
    losses = jax.nn.softplus(jnp.where(replaced, -logits, logits))
    return _reduce(losses, real, None, reduction, axis_name)


def _reduce(
    losses: jax.Array, scored: jax.Array, weights: ArrayLike | None, reduction: str, axis_name: Axis
) -> jax.Array:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    weights = jnp.where(scored, 1.0 if weights is None else broadcastable("weights", weights, scored.shape), 0)
    losses = weights * jnp.where(scored, losses, 0)
    if reduction == "none":
        return losses
    total = losses.sum()
    count = weights.sum(dtype=jnp.float32)
    if axis_name is not None:
        total, count = jax.lax.psum((total, count), axis_name)
    return total if reduction == "sum" else total / jnp.where(count == 0, 1, count)
