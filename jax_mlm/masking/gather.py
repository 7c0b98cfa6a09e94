"""Gathering the masked positions, so that the others never reach the vocabulary projection."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.masking.checks import as_ids, check_count
from jax_mlm.masking.selection import first_positions


def gather_masked(hidden: ArrayLike, labels: ArrayLike, max_selected: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Moves each row's labelled positions to the front, so that logits are computed only for them.

    Give `mask_tokens` the same `max_selected`: a row with more labels keeps only its first ones.

    Args:
        hidden: `[..., length, width]`.
        labels: `[..., length]`, from `mask_tokens`.
        max_selected: K, the static number of slots per row.

    Returns:
        `hidden [..., K, width]`, `labels [..., K]` and `positions [..., K]`, in the row's order. An unused
        slot holds zeros, `IGNORE_INDEX` and -1.

    >>> _, labels, positions = gather_masked(jnp.ones((3, 4)), jnp.array([-100, 7, -100]), 2)
    >>> labels.tolist(), positions.tolist()
    ([7, -100], [1, -1])
    """
    hidden = jnp.asarray(hidden)
    labels = as_ids("labels", labels)
    chex.assert_shape(hidden, (*labels.shape, None), custom_message="hidden must be [*labels.shape, width]")
    check_count("max_selected", max_selected)
    labels, positions = gather_labels(labels, max_selected)
    hidden = jnp.take_along_axis(hidden, jnp.maximum(positions, 0)[..., None], -2)
    return jnp.where(positions[..., None] >= 0, hidden, 0), labels, positions


def gather_labels(labels: jax.Array, max_selected: int) -> tuple[jax.Array, jax.Array]:
    """The `labels [..., K]` and `positions [..., K]` of `gather_masked`."""
    positions = first_positions(labels != IGNORE_INDEX, max_selected)
    gathered = jnp.take_along_axis(labels, jnp.maximum(positions, 0), -1)
    return jnp.where(positions >= 0, gathered, IGNORE_INDEX), positions
