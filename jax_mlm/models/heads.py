"""What turns hidden states into predictions."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jax_mlm.losses import masked_cross_entropy
from jax_mlm.models.attention import HIDDEN, matmul
from jax_mlm.models.layers import ACTIVATIONS, Builder, Linear, Norm


class Projection:
    """Scores features against a `[padded vocabulary, width]` table. It owns no parameter."""

    def __init__(self, table: jax.Array, bias: jax.Array | None, vocab_size: int) -> None:
        self.table, self.vocab_size = table, vocab_size
        self.bias = jnp.where(jnp.arange(len(table)) < vocab_size, 0.0 if bias is None else bias, HIDDEN)

    def padded_logits(self, features: jax.Array) -> jax.Array:
        """Float32 `[..., padded vocabulary]`, in which the padding has no probability."""
        flat = features.reshape(-1, features.shape[-1]).astype(self.table.dtype)
        logits = matmul("nd,vd->nv", flat, self.table, jnp.float32) + self.bias
        return logits.reshape(*features.shape[:-1], -1)

    def logits(self, features: jax.Array) -> jax.Array:
        """Float32 `[..., vocabulary]`."""
        return self.padded_logits(features)[..., : self.vocab_size]

    def score(self, features: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The loss at each of `labels [...]`, and whether the label was the first choice."""
        logits = self.padded_logits(features.reshape(-1, features.shape[-1]))
        losses, right = score_logits(logits, labels.ravel())
        return losses.reshape(labels.shape), right.reshape(labels.shape)


def score_logits(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`Projection.score` for logits `[..., vocabulary]` that are already made."""
    chosen = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[..., None], -1)[..., 0]
    return masked_cross_entropy(logits, labels, reduction="none"), (labels >= 0) & (chosen >= logits.max(-1))


class TokenHead(nnx.Module):
    """The transform before the vocabulary projection, whose weights are the embedding table."""

    def __init__(self, build: Builder) -> None:
        config = self.config = build.config
        self.dtype = build.execution.dtype
        self.dense = Linear(build, config.width, config.table_width, writes_residual=True)
        self.norm = Norm(build, config.table_width)
        self.bias = nnx.Param(jnp.zeros(config.padded_vocab, jnp.float32))

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return self.norm(ACTIVATIONS[self.config.activation](self.dense(hidden)))

    def projection(self, table: jax.Array) -> Projection:
        return Projection(table.astype(self.dtype), self.bias[...], self.config.vocab_size)


class DetectorHead(nnx.Module):
    """One logit per position: has this token been replaced?"""

    def __init__(self, build: Builder) -> None:
        self.activation, width = build.config.activation, build.config.width
        self.dense = Linear(build, width, width)
        self.output = Linear(build, width, 1, bias=True)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return self.output(ACTIVATIONS[self.activation](self.dense(hidden)))[..., 0].astype(jnp.float32)


@dataclass(frozen=True)
class ClassifierConfig:
    """One logit per label, for each text or (with no `pooling`) each token.

    With an `activation` a dense layer comes first, and with `norm` a norm after that.
    """

    labels: tuple[str, ...]
    pooling: Literal["first", "mean"] | None
    activation: str | None
    norm: bool


class ClassifierHead(nnx.Module):
    def __init__(self, build: Builder, config: ClassifierConfig) -> None:
        self.config, width = config, build.config.width
        self.dense = Linear(build, width, width) if config.activation else None
        self.norm = Norm(build, width) if config.norm else None
        self.output = Linear(build, width, len(config.labels), bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Pooled or per-token states `[..., width]` to float32 `[..., labels]`."""
        if self.dense is not None:
            x = ACTIVATIONS[str(self.config.activation)](self.dense(x))
        return self.output(x if self.norm is None else self.norm(x)).astype(jnp.float32)


def pool(hidden: jax.Array, owners: jax.Array, count: int, mode: str) -> jax.Array:
    """One vector per text, `[count, width]`, by "first", "mean" or "max".

    `owners [rows, length]` numbers the text of each position of `hidden [rows, length, width]`; -1 is padding.
    """
    hidden, owners = hidden.reshape(-1, hidden.shape[-1]), owners.ravel()
    if mode == "max":
        return jax.ops.segment_max(hidden, owners, count)
    if mode == "first":
        return hidden[
            jnp.minimum(jax.ops.segment_min(jnp.arange(len(owners)), owners, count), len(owners) - 1)
        ]
    sizes = jax.ops.segment_sum(jnp.ones(len(owners)), owners, count)
    return jax.ops.segment_sum(hidden, owners, count) / jnp.maximum(sizes, 1)[:, None]
