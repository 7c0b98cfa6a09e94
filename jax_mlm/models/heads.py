"""The heads, which turn hidden states into predictions."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_mlm.models.attention import MASK_VALUE, dropout
from jax_mlm.models.layers import ACTIVATIONS, Builder, Linear, Norm, take
from jax_mlm.models.matmul import matmul
from jax_mlm.models.projection import Projection
from jax_mlm.text.batch import Batch, segment_positions

POOLINGS = ("mean", "first", "max", "last", "sqrt", "weighted")
RAW_SCORES, MULTI_LABEL = "torch.nn.modules.linear.Identity", "multi_label_classification"


class TokenHead(nnx.Module):
    """The transform before the vocabulary projection, whose weights are the embedding table."""

    def __init__(self, build: Builder) -> None:
        config = self.config = build.config
        self.dtype = build.execution.dtype
        self.dense = Linear(build, config.width, config.table_width, residual=True)
        self.norm = Norm(build, config.table_width)
        self.bias = nnx.Param(jnp.zeros(config.padded_vocab, jnp.float32))

    def __call__(self, hidden: Array) -> Array:
        return self.norm(ACTIVATIONS[self.config.activation](self.dense(hidden)))

    def projection(self, table: Array) -> Projection:
        return Projection(table, self.bias[...], self.config.vocab_size, self.dtype)


class DetectorHead(nnx.Module):
    """One logit per position: has this token been replaced?"""

    def __init__(self, build: Builder) -> None:
        self.activation, width = build.config.activation, build.config.width
        self.dense = Linear(build, width, width)
        self.output = Linear(build, width, 1, bias=True)

    def __call__(self, hidden: Array) -> Array:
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
    problem_type: str | None = None  # As in transformers. It says whether logits get a softmax, sigmoids or nothing.
    served_activation: str = RAW_SCORES  # What sentence-transformers' CrossEncoder applies to an export's logits.

    @classmethod
    def from_record(cls, record: dict[str, Any] | None) -> "ClassifierConfig | None":
        """The inverse of `asdict`."""
        return replace(cls(**record), labels=tuple(record["labels"])) if record else None

    def with_labels(self, labels: tuple[str, ...]) -> "ClassifierConfig":
        """The head for `labels`. How its outputs are read carries over only if the outputs stay the same."""
        if labels == self.labels or len(labels) == len(self.labels) == 1:
            return replace(self, labels=labels)
        return ClassifierConfig(labels, self.pooling, self.activation, self.norm)


class ClassifierHead(nnx.Module):
    def __init__(self, build: Builder, config: ClassifierConfig) -> None:
        self.config, self.dropout, width = config, build.config.dropout, build.config.width
        self.dense = Linear(build, width, width) if config.activation else None
        self.norm = Norm(build, width) if config.norm else None
        self.output = Linear(build, width, len(config.labels), bias=True)

    def __call__(self, x: Array, keys: Array | None = None) -> Array:
        """Pooled or per-token states `[rows, ..., width]` to float32 `[rows, ..., labels]`; `keys` turn dropout on."""
        if self.dense is not None:
            x = ACTIVATIONS[str(self.config.activation)](self.dense(x))
        x = dropout(x if self.norm is None else self.norm(x), self.dropout, keys)
        return self.output(x).astype(jnp.float32)


@dataclass(frozen=True)
class DenseConfig:
    """A layer that follows the pooling of an embedding model. With `residual`, its input is added to its output."""

    inputs: int
    outputs: int
    bias: bool = True
    activation: str | None = "tanh"
    residual: bool = False


class DenseHead(nnx.Module):
    def __init__(self, build: Builder, config: DenseConfig) -> None:
        plain = replace(build, config=replace(build.config, bias=False))
        self.config, self.linear = config, Linear(plain, config.inputs, config.outputs, bias=config.bias)
        resized = config.residual and config.inputs != config.outputs
        self.residual = Linear(plain, config.inputs, config.outputs) if resized else None

    def __call__(self, x: Array) -> Array:
        y = self.linear(x).astype(jnp.float32)
        y = ACTIVATIONS[self.config.activation](y) if self.config.activation else y
        return y + (x if self.residual is None else self.residual(x)) if self.config.residual else y


def pooled(model: Any, batch: Batch, mode: str, keys: Array | None = None) -> Array:
    """A vector for each packed text, `[rows, slots, size]`. `keys` are for dropout.

    `mode` is one of `POOLINGS`, or several joined by "+", whose vectors are concatenated. With `batch["skip"]`, that
    many tokens at the start of each text are left out.
    """
    if mode in ("first", "last"):
        return states(model, batch, keys, _ends(batch)[mode])
    return pooled_states(states(model, batch, keys), batch, mode)


def states(model: Any, batch: Batch, keys: Array | None = None, keep: Array | None = None) -> Array:
    """The hidden states `[rows, length, width]` of a packed batch, or those at `keep [rows, K]`."""
    # Token types are passed only if the model has a second type for the second text of a pair.
    types = {"types": batch["types"]} if model.config.token_types > 1 else {}
    return model(batch["tokens"], batch["segments"], keys=keys, keep=keep, **types)


def pooled_states(hidden: Array, batch: Batch, mode: str) -> Array:
    """`pooled`, from the states `[rows, length, width]`."""
    members, positions = _members(batch)
    ends, sizes = _ends(batch), members.sum(-1, keepdims=True)

    def pool(name: str) -> Array:
        if name in ends:
            return take(hidden, ends[name])
        if name == "max":
            return jnp.where(sizes > 0, jnp.where(members[..., None], hidden[:, None], MASK_VALUE).max(2), 0)
        weights = members * (positions + 1) if name == "weighted" else members
        total = jnp.maximum(weights.sum(-1, keepdims=True), 1)
        return matmul("bsl,blw->bsw", weights.astype(hidden.dtype), hidden) / (total**0.5 if name == "sqrt" else total)

    return jnp.concatenate(list(map(pool, mode.split("+"))), -1)


def _members(batch: Batch) -> tuple[Array, Array]:
    """Which tokens each text pools, `[rows, slots, length]`, and their positions in it, `[rows, 1, length]`."""
    segments, positions = batch["segments"], segment_positions(batch["segments"])[:, None]
    members = segments[:, None, :] == jnp.arange(1, batch["sequence"].shape[1] + 1)[:, None]
    return members & (positions >= batch["skip"][..., None] if "skip" in batch else True), positions


def _ends(batch: Batch) -> dict[str, Array]:
    members, positions = _members(batch)
    return {"first": members.argmax(-1), "last": jnp.where(members, positions, -1).argmax(-1)}


def embedded(model: Any, batch: Batch, mode: str, keys: Array | None = None) -> Array:
    """`pooled`, followed by an embedding model's dense layers."""
    return through_dense(model, pooled(model, batch, mode, keys))


def token_vectors(model: Any, batch: Batch, keys: Array | None = None) -> Array:
    """`[rows, length, size]`: each token's state, through the dense layers and at length 1."""
    return unit(through_dense(model, states(model, batch, keys)))


def unit(vectors: Array) -> Array:
    """`[..., size]` at length 1. A vector of zeros stays so, with a finite gradient."""
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + 1e-24)


def through_dense(model: Any, vectors: Array) -> Array:
    for layer in getattr(model, "dense", ()):
        vectors = layer(vectors)
    return vectors
