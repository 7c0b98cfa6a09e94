"""The heads, which turn hidden states into predictions."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_mlm.models.attention import MASK_VALUE, dropout
from jax_mlm.models.layers import ACTIVATIONS, Builder, Linear, Norm, normed, take
from jax_mlm.models.matmuls import matmul
from jax_mlm.models.projection import Projection
from jax_mlm.text.batch import Batch, segment_positions

POOLINGS = ("mean", "first", "max", "last", "sqrt", "weighted")
# A classifier's pooling: the mean at a fixed scale, with a trace of the first token. That is exactly what one more
# layer can put into the first token, which is all that most exported classifiers read. See `hub/pooling_layer.py`.
NORMED_MEAN = "normed_mean"
MEAN_GAIN = 256  # How much more the mean counts than the first token. A higher one could overflow in float16.
RAW_SCORES = "torch.nn.modules.linear.Identity"  # The `served_activation` that leaves the logits as they are.
ANSWER_ENDS = ("start", "end")  # The labels of a head that finds answers.
USUAL_LONGEST_ANSWER = 30  # In tokens, as in Devlin et al. (2019).
MULTI_LABEL = "multi_label_classification"  # The `problem_type` of a head with a sigmoid for each label.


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
        width = build.config.width
        self.activation = build.config.activation
        self.dense = Linear(build, width, width)
        self.output = Linear(build, width, 1, bias=True)

    def __call__(self, hidden: Array) -> Array:
        x = ACTIVATIONS[self.activation](self.dense(hidden))
        return self.output(x)[..., 0].astype(jnp.float32)


@dataclass(frozen=True)
class ClassifierConfig:
    """One logit per label, for each text or (with no `pooling`) each token.

    With an `activation` a dense layer comes first, and with `norm` a norm after that.
    """

    labels: tuple[str, ...]
    pooling: str | None  # "first", "mean" or `NORMED_MEAN`.
    activation: str | None
    norm: bool
    problem_type: str | None = None  # As in transformers. It says whether logits get a softmax, sigmoids or nothing.
    served_activation: str = RAW_SCORES  # What sentence-transformers' CrossEncoder applies to an export's logits.
    longest_answer: int = 0  # In tokens. It is 0 unless the head finds the answers to questions.
    may_abstain: bool = False  # Whether it has learned that some questions have no answer.

    @property
    def finds_answers(self) -> bool:
        return self.longest_answer > 0

    @property
    def tags_words(self) -> bool:
        return not self.pooling and not self.finds_answers

    @classmethod
    def from_record(cls, record: dict[str, Any] | None) -> "ClassifierConfig | None":
        """The inverse of `asdict`."""
        return replace(cls(**record), labels=tuple(record["labels"])) if record else None

    def has_outputs_for(self, labels: tuple[str, ...]) -> bool:
        """Whether this head's outputs stand for `labels`. A single output is a score, so its name does not matter."""
        return labels == self.labels or len(labels) == len(self.labels) == 1

    def with_labels(self, labels: tuple[str, ...]) -> "ClassifierConfig":
        """The head for `labels`. How its outputs are read carries over only if the outputs stay the same."""
        if self.has_outputs_for(labels):
            return replace(self, labels=labels)
        return ClassifierConfig(labels, self.pooling, self.activation, self.norm)


class ClassifierHead(nnx.Module):
    def __init__(self, build: Builder, config: ClassifierConfig) -> None:
        width = build.config.width
        self.config = config
        self.dropout = build.config.dropout
        self.dense = Linear(build, width, width) if config.activation else None
        self.norm = Norm(build, width) if config.norm else None
        self.output = Linear(build, width, len(config.labels), bias=True)

    def __call__(self, x: Array, keys: Array | None = None) -> Array:
        """Pooled or per-token states `[rows, ..., width]` to float32 `[rows, ..., labels]`; `keys` turn dropout on."""
        return self.output(dropout(self.features(x), self.dropout, keys)).astype(jnp.float32)

    def features(self, x: Array) -> Array:
        """What the output layer reads, `[..., width]`."""
        if self.dense is not None:
            x = ACTIVATIONS[str(self.config.activation)](self.dense(x))
        return normed(self.norm, x)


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
        self.config = config
        build = replace(build, config=replace(build.config, bias=False))  # The encoder's setting does not apply here.
        self.linear = Linear(build, config.inputs, config.outputs, bias=config.bias)
        resized = config.residual and config.inputs != config.outputs
        self.residual = Linear(build, config.inputs, config.outputs) if resized else None

    def __call__(self, x: Array) -> Array:
        y = self.linear(x).astype(jnp.float32)
        if self.config.activation:
            y = ACTIVATIONS[self.config.activation](y)
        if self.config.residual:
            y += x if self.residual is None else self.residual(x)
        return y


def pooled(model: Any, batch: Batch, mode: str, keys: Array | None = None) -> Array:
    """A vector for each packed text, `[rows, slots, size]`. `keys` are for dropout.

    `mode` is `NORMED_MEAN`, one of `POOLINGS`, or several joined by "+", whose vectors are concatenated. With
    `batch["skip"]`, that many tokens at the start of each text are left out.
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
    members, positions = text_members(batch)
    ends = _ends(batch)
    sizes = members.sum(-1, keepdims=True)

    def pool(name: str) -> Array:
        if name in ends:
            return take(hidden, ends[name])
        if name == NORMED_MEAN:
            return jax.nn.standardize(pool("first") + MEAN_GAIN * pool("mean"))
        if name == "max":
            highest = jnp.where(members[..., None], hidden[:, None], MASK_VALUE).max(2)
            return jnp.where(sizes > 0, highest, 0)
        weights = members * (positions + 1) if name == "weighted" else members
        divisor = jnp.maximum(weights.sum(-1, keepdims=True), 1)
        if name == "sqrt":
            divisor = divisor**0.5
        return matmul("bsl,blw->bsw", weights.astype(hidden.dtype), hidden) / divisor

    return jnp.concatenate([pool(name) for name in mode.split("+")], -1)


def text_members(batch: Batch) -> tuple[Array, Array]:
    """Which tokens each text pools, `[rows, slots, length]`, and their positions in it, `[rows, 1, length]`."""
    segments = batch["segments"]
    slots = batch["sequence"].shape[1]
    positions = segment_positions(segments)[:, None]
    members = segments[:, None, :] == jnp.arange(1, slots + 1)[:, None]
    if "skip" in batch:
        members &= positions >= batch["skip"][..., None]
    return members, positions


def _ends(batch: Batch) -> dict[str, Array]:
    """The index in its row of each text's first and last pooled token, `[rows, slots]`."""
    members, positions = text_members(batch)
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
    """Applies an embedding model's dense layers, if it has any."""
    for layer in getattr(model, "dense", ()):
        vectors = layer(vectors)
    return vectors
