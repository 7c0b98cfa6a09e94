"""Embedding models, which give a text one vector. They learn from in-batch negatives, or from a teacher's vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.models import Encoder, Pooling, Pretrained, matmul
from jax_mlm.models.heads import POOLINGS, DenseConfig, embedded, pooled_states, states, through_dense, unit
from jax_mlm.objectives.base import Arrays
from jax_mlm.objectives.finetuning.pairs import InBatchNegatives, Retriever, RetrieverConfig
from jax_mlm.objectives.finetuning.task import Task, local_shard
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import DatasetStats, EncodedSequence, Example, ExampleFormat
from jax_mlm.utils import InputError, require

STATES_WEIGHT = 0.1  # In distillation, the coefficient of the loss on the tokens' states.


@dataclass(frozen=True)
class VectorConfig(RetrieverConfig):
    pooling: str = "mean"
    similarity: Literal["cosine", "dot"] = "cosine"
    scale: float = 20.0

    def __post_init__(self) -> None:
        known = set(self.pooling.split("+")) <= set(POOLINGS)
        require(known, f"pooling must be among {', '.join(POOLINGS)}, or several joined by +, got {self.pooling!r}")
        require(self.scale > 0, f"scale must be above 0, got {self.scale}")


@dataclass(frozen=True)
class EmbedConfig(VectorConfig):
    matryoshka: tuple[int, ...] = ()
    teacher: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(all(size > 0 for size in self.matryoshka), f"matryoshka needs sizes above 0, got {self.matryoshka}")
        require(not (self.matryoshka and self.teacher), "matryoshka cannot be trained with a teacher")


class Embedding(Retriever):
    """What all ways of training an embedding model share: how a text becomes a vector."""

    @classmethod
    def inherited_settings(cls, model: Pretrained, given: Mapping[str, Any]) -> dict[str, Any]:
        """An embedding model that is trained further keeps its pooling, its prefixes and its similarity."""
        pooling = model.pooling
        if pooling is None or pooling.form != "dense":
            return {}
        if pooling.refusal and "pooling" not in given:
            raise InputError(f"init_from cannot embed: {pooling.refusal}. Set objective.pooling to train it anyway")
        settings = super().inherited_settings(model, given) | {"pooling": pooling.mode}
        if pooling.normalize or pooling.similarity == "cosine" or given.get("similarity") == "cosine":
            return settings
        if pooling.similarity != "dot" and "similarity" not in given:
            problem = f"init_from has similarity_fn_name={pooling.similarity}, which embed cannot train"
            raise InputError(f"{problem}. Set objective.similarity to cosine or dot")
        return settings | {"similarity": "dot", "scale": 1.0}  # Dot products are not confined to [-1, 1].

    def setup(self) -> None:
        super().setup()
        pooling = self.pooling
        if pooling.dense:
            pooled_size = Pooling(pooling.mode).size(self.model.width)
            fits = pooling.dense[0].inputs == pooled_size
            require(fits, f"objective.pooling={pooling.mode} does not fit the dense layer of init_from")
        if self.model.causal and self.config.pooling == "first":
            raise InputError("objective.pooling=first cannot work, because a causal model's first token sees no text")

    def _pooling(self) -> Pooling:
        """The starting model's way of embedding, with what the config sets."""
        config = self.config
        pooling = self._inherited_pooling(Pooling(normalize=True))
        if config.similarity == "dot" or not pooling.normalize:
            pooling = replace(pooling, similarity=config.similarity, normalize=False)
        return replace(pooling, mode=config.pooling)

    def _vectors(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        """`[rows, slots, size]`, whose dot products are the model's similarities."""
        vectors = embedded(model, inputs, self.config.pooling, keys)[..., : self.pooling.truncate_dim]
        return vectors.astype(jnp.float32) if self.config.similarity == "dot" else unit(vectors)


@register_objective("embed")
class Embed(Embedding, InBatchNegatives):
    """Trains an embedding model with in-batch negatives.

    With `matryoshka`, the vectors' first entries must also do the task alone (Kusupati et al., 2022,
    arXiv:2205.13147). The loss is the mean over the sizes, and the other metrics are those of the whole vectors.
    """

    Config = EmbedConfig
    takes_teacher = True

    @classmethod
    def example_format(cls, config: EmbedConfig) -> ExampleFormat:
        pairs = super().example_format(config)
        return replace(pairs, name="teacher", matching=False, for_teacher=True) if config.teacher else pairs

    @classmethod
    def can_learn_from(cls, teacher: Pretrained) -> bool:
        return teacher.pooling is not None and teacher.pooling.form == "dense" and not teacher.config.decoder_layers

    @classmethod
    def variant(cls, config: EmbedConfig, stats: DatasetStats) -> type[Task]:
        return MatchVectors if config.teacher else cls

    def setup(self) -> None:
        super().setup()
        full_size = self.pooling.size(self.model.width)
        fits = all(size <= full_size for size in self.config.matryoshka)
        require(fits, f"objective.matryoshka must not be above the vectors' size, which is {full_size}")

    def represent(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        return self._vectors(model, inputs, keys)

    def contrast(self, vectors: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        queries, documents = self._tables(vectors, inputs)
        queries = local_shard(queries)
        full_size = vectors.shape[-1]

        def shortened(vectors: Array, size: int) -> Array:
            if size < full_size and self.config.similarity == "cosine":
                return unit(vectors[:, :size])
            return vectors[:, :size]

        loss_by_size = []
        for size in sorted({*self.config.matryoshka, full_size}):
            similarities = matmul("qd,nd->qn", shortened(queries, size), shortened(documents, size))
            losses, statistics = self._choose_documents(self.config.scale * similarities, inputs)
            loss_by_size.append(losses["examples"])
        # The full size comes last, so these are its statistics.
        return {"examples": jnp.mean(jnp.stack(loss_by_size))}, statistics


class MatchVectors(Embedding):
    """Distillation: the student's vector for each text must be the teacher's (Reimers and Gurevych, 2020,
    arXiv:2004.09813). If the two are equally wide, so must each token's state, which says far more about a text.

    Both losses are squared distances, relative to the teacher's squared length.
    """

    kind = Embed.kind
    Config = EmbedConfig
    takes_teacher = True

    def setup(self) -> None:
        assert self.teacher and self.teacher.pooling
        self.teacher_pooling = self.teacher.pooling
        self.teacher_width = self.teacher.config.width
        require(not self.teacher_pooling.refusal, f"the teacher cannot embed here: {self.teacher_pooling.refusal}")
        self.same_width = self.teacher_width == self.model.width
        if self.same_width:
            self.coefficients = {"states": STATES_WEIGHT}
        super().setup()

    def _pooling(self) -> Pooling:
        """A student whose vectors have another size gets a linear layer."""
        pooling = replace(super()._pooling(), include_prompt=self.teacher_pooling.include_prompt)
        teacher_size = self.teacher_pooling.size(self.teacher_width)
        if pooling.size(self.model.width) == teacher_size:
            return pooling
        pooling = replace(pooling, truncate_dim=None)
        linear = DenseConfig(pooling.size(self.model.width), teacher_size, bias=False, activation=None)
        return replace(pooling, dense=(*pooling.dense, linear))

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        distinct = {}
        for example in examples:
            for number, ids in enumerate(example.texts):
                sequence = self._sequence(ids, is_document=number > 0)
                distinct[sequence.ids.tobytes()] = sequence
        return list(distinct.values()), {"scored": np.ones(len(distinct), bool)}

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        weights = {"examples": batch["scored"]}
        if self.same_width:
            weights["states"] = batch["segments"] > 0
        return batch, weights

    def losses(self, model: Any, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        def embed(encoder: Encoder, hidden: Array, pooling: Pooling) -> Array:
            vectors = through_dense(encoder, pooled_states(hidden, inputs, pooling.mode))[..., : pooling.truncate_dim]
            return unit(vectors) if pooling.normalize or pooling.similarity == "cosine" else vectors

        student_states = states(model, inputs, keys if training else None)
        teacher_states = states(model.teacher, inputs)
        student_vectors = embed(model, student_states, self.pooling)
        teacher_vectors = embed(model.teacher, teacher_states, self.teacher_pooling)

        losses = {"examples": _relative_error(student_vectors, teacher_vectors, inputs["scored"])}
        if self.same_width:
            losses["states"] = _relative_error(student_states, teacher_states, inputs["segments"] > 0)
        cosines = (unit(student_vectors) * unit(teacher_vectors)).sum(-1)
        return losses, {"cosine": jnp.where(inputs["scored"], cosines, 0).sum()}


def _relative_error(student: Array, teacher: Array, real: Array) -> Array:
    """|student - teacher|^2 / |teacher|^2 for vectors `[..., size]`, summed where `real [...]` is true."""
    scale = jnp.where(real, jnp.square(teacher).sum(-1) + 1e-12, jnp.inf)
    return (jnp.square(student - teacher).sum(-1) / scale).sum()
