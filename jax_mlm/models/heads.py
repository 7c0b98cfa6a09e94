"""What turns hidden states into predictions."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jax_mlm.models.layers import ACTIVATIONS, Builder, Linear, Norm
from jax_mlm.models.projection import Projection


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
        return Projection(table, self.bias[...], self.config.vocab_size, self.dtype)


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
        return hidden[jnp.minimum(jax.ops.segment_min(jnp.arange(len(owners)), owners, count), len(owners) - 1)]
    sizes = jax.ops.segment_sum(jnp.ones(len(owners)), owners, count)
    return jax.ops.segment_sum(hidden, owners, count) / jnp.maximum(sizes, 1)[:, None]
