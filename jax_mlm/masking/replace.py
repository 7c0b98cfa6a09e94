"""The corruption of replaced-token detection (Clark et al., 2020, arXiv:2003.10555)."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.masking.checks import as_ids, is_static


def replace_tokens(
    key: jax.Array,
    tokens: ArrayLike,
    labels: ArrayLike,
    generator_logits: ArrayLike,
    *,
    positions: ArrayLike | None = None,
    temperature: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Fills the selected positions with the generator's samples. No gradient flows through them.

    Args:
        key: a PRNG key.
        tokens: `[..., length]`, masked or not: the labels supply the originals.
        labels: `[..., length]` from `mask_tokens`, or with `positions` also `[..., K]` from `gather_masked`.
            If K equals the length, a row counts as gathered when its labels fill exactly the used slots.
        generator_logits: `[..., length, vocabulary]`, or with `positions` `[..., K, vocabulary]`.
        positions: `[..., K]`, with -1 for an unused slot.
        temperature: divides the logits; 0 takes the most likely token.

    Returns:
        `inputs [..., length]` (int32) and `replaced [..., length]`, which is false where a sample equals
        the original.

    >>> logits = 100 * jax.nn.one_hot(jnp.array([0, 7, 9]), 20)
    >>> inputs, replaced = replace_tokens(jax.random.key(0), [1, 3, 3], [-100, 7, 8], logits)
    >>> inputs.tolist(), replaced.tolist()
    ([1, 7, 9], [False, False, True])
    """
    tokens = as_ids("tokens", tokens)
    labels = as_ids("labels", labels)
    logits = jnp.asarray(generator_logits)
    if is_static(temperature) and not temperature >= 0:
        raise ValueError(f"temperature must not be negative, got {temperature}")
    if positions is not None:
        positions = as_ids("positions", positions)
        chex.assert_shape(positions, (*tokens.shape[:-1], None), custom_message="positions must be [..., K]")
        labels = _row_labels(labels, positions, tokens)
    chex.assert_equal_shape([tokens, labels], custom_message="labels needs the shape of tokens or positions")
    slots = tokens.shape if positions is None else positions.shape
    chex.assert_shape(logits, (*slots, None), custom_message="generator_logits needs one row per position")

    selected = labels != IGNORE_INDEX
    originals = jnp.where(selected, labels, tokens)
    samples = _sample(key, jax.lax.stop_gradient(logits).astype(jnp.float32), temperature)
    if positions is not None:
        samples = _scatter(originals, positions, samples)
    inputs = jnp.where(selected, samples, originals)
    return inputs, inputs != originals


def _row_labels(labels: jax.Array, positions: jax.Array, tokens: jax.Array) -> jax.Array:
    """Labels by position `[..., length]`, from either of the two accepted layouts."""
    if labels.shape != positions.shape:
        return labels
    spread = _scatter(jnp.full_like(tokens, IGNORE_INDEX), positions, labels)
    if labels.shape != tokens.shape:
        return spread
    # If K = length, both layouts have one shape. The labels count as gathered if they fill exactly the used slots.
    gathered = ((labels != IGNORE_INDEX) == (positions >= 0)).all(-1, keepdims=True)
    return jnp.where(gathered, spread, labels)


def _scatter(rows: jax.Array, positions: jax.Array, values: jax.Array) -> jax.Array:
    """`rows [..., length]` with `values [..., K]` written at `positions [..., K]`. Unused slots are dropped."""
    index = jnp.where(positions >= 0, positions, rows.shape[-1])
    return jnp.put_along_axis(rows, index, values, -1, inplace=False, mode="drop")


def _sample(key: jax.Array, logits: jax.Array, temperature: float) -> jax.Array:
    """Samples by the inverse CDF, which needs one random number per position. Gumbel noise needs one per logit."""
    weights = jnp.exp((logits - logits.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-20))
    # Exclude the tokens of weight 0. Rounding in a parallel cumsum could otherwise give them a small probability.
    cumulative = jnp.where(weights > 0, jnp.cumsum(weights, -1), -1)
    point = jax.random.uniform(key, (*logits.shape[:-1], 1), jnp.float32) * cumulative.max(-1, keepdims=True)
    return jnp.argmax(cumulative >= point, -1).astype(jnp.int32)
