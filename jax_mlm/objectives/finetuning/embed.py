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
        if (pooling := model.pooling) is None or pooling.form != "dense":
            return {}
        if pooling.refusal and "pooling" not in given:
            raise InputError(f"init_from cannot embed: {pooling.refusal}. Set objective.pooling to train it anyway")
        kept = super().inherited_settings(model, given) | {"pooling": pooling.mode}
        if pooling.normalize or pooling.similarity == "cosine" or given.get("similarity") == "cosine":
            return kept
        if pooling.similarity != "dot" and "similarity" not in given:
            problem = f"init_from has similarity_fn_name={pooling.similarity}, which embed cannot train"
            raise InputError(f"{problem}. Set objective.similarity to cosine or dot")
        return kept | {"similarity": "dot", "scale": 1.0}  # Dot products are not confined to [-1, 1].

    def setup(self) -> None:
        super().setup()
        pooling = self.pooling
        fits = not pooling.dense or pooling.dense[0].inputs == Pooling(pooling.mode).size(self.model.width)
        require(fits, f"objective.pooling={pooling.mode} does not fit the dense layer of init_from")
        sees_text = not (self.model.causal and self.config.pooling == "first")
        require(sees_text, "objective.pooling=first cannot work, because a causal model's first token sees no text")

    def _pooling(self) -> Pooling:
        """The starting model's way of embedding, with what the config sets."""
        config, pooling = self.config, self._earlier(Pooling(normalize=True))
        if config.similarity == "dot" or not pooling.normalize:
            pooling = replace(pooling, similarity=config.similarity, normalize=False)
        return replace(pooling, mode=config.pooling)

    def _vectors(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        """`[rows, slots, size]`, whose dot products are the model's similarities."""
        vectors = embedded(model, inputs, self.config.pooling, keys)[..., : self.pooling.truncate_dim]
        return vectors.astype(jnp.float32) if self.config.similarity == "dot" else unit(vectors)


@register_objective("embed")
class Embed(Embedding, InBatchNegatives):
    """With `matryoshka`, the vectors' first entries must do the task alone too (Kusupati et al., 2022,
    arXiv:2205.13147). The loss is the mean over the sizes, and the other metrics are those of the whole vectors."""

    Config, takes_teacher = EmbedConfig, True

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
        size = self.pooling.size(self.model.width)
        smaller = all(own <= size for own in self.config.matryoshka)
        require(smaller, f"objective.matryoshka must not be above the vectors' size, which is {size}")

    def represent(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        return self._vectors(model, inputs, keys)

    def contrast(self, vectors: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        queries, documents = self._tables(vectors, inputs)
        queries, whole = local_shard(queries), vectors.shape[-1]

        def at_size(size: int) -> tuple[Arrays, Arrays]:
            scaled = size < whole and self.config.similarity == "cosine"
            cut = [unit(x[:, :size]) if scaled else x[:, :size] for x in (queries, documents)]
            return self._choose_documents(self.config.scale * matmul("qd,nd->qn", *cut), inputs)

        results = [at_size(size) for size in sorted({*self.config.matryoshka, whole})]
        return {"examples": jnp.mean(jnp.stack([losses["examples"] for losses, _ in results]))}, results[-1][1]


class MatchVectors(Embedding):
    """Distillation: the student's vector for each text must be the teacher's (Reimers and Gurevych, 2020,
    arXiv:2004.09813). If the two are equally wide, so must each token's state, which says far more about a text.

    Both losses are squared distances, relative to the teacher's squared length.
    """

    kind, Config, takes_teacher = Embed.kind, EmbedConfig, True

    def _pooling(self) -> Pooling:
        """A student whose vectors have another size gets a linear layer."""
        assert self.teacher and self.teacher.pooling
        ours, theirs, width = super()._pooling(), self.teacher.pooling, self.teacher.config.width
        require(not theirs.refusal, f"the teacher cannot embed here: {theirs.refusal}")
        self.theirs, self.same_width = theirs, width == self.model.width
        self.coefficients = {"states": STATES_WEIGHT} if self.same_width else {}
        ours = replace(ours, include_prompt=theirs.include_prompt)
        if ours.size(self.model.width) == theirs.size(width):
            return ours
        ours = replace(ours, truncate_dim=None)
        return replace(
            ours, dense=(*ours.dense, DenseConfig(ours.size(self.model.width), theirs.size(width), False, None))
        )

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        sequences = (self._sequence(ids, min(n, 1)) for example in examples for n, ids in enumerate(example.texts))
        distinct = list({sequence.ids.tobytes(): sequence for sequence in sequences}.values())
        return distinct, {"scored": np.ones(len(distinct), bool)}

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        return batch, {"examples": batch["scored"]} | ({"states": batch["segments"] > 0} if self.same_width else {})

    def losses(self, model: Any, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        def vectors(encoder: Encoder, hidden: Array, pooling: Pooling) -> Array:
            found = through_dense(encoder, pooled_states(hidden, inputs, pooling.mode))[..., : pooling.truncate_dim]
            return unit(found) if pooling.normalize or pooling.similarity == "cosine" else found

        our_states, their_states = states(model, inputs, keys if training else None), states(model.teacher, inputs)
        ours, theirs = vectors(model, our_states, self.pooling), vectors(model.teacher, their_states, self.theirs)
        losses = {"examples": _relative_error(ours, theirs, inputs["scored"])}
        if self.same_width:
            losses["states"] = _relative_error(our_states, their_states, inputs["segments"] > 0)
        return losses, {"cosine": jnp.where(inputs["scored"], (unit(ours) * unit(theirs)).sum(-1), 0).sum()}


def _relative_error(ours: Array, theirs: Array, real: Array) -> Array:
    """The sum over `real [...]` for vectors `[..., size]`."""
    scale = jnp.where(real, jnp.square(theirs).sum(-1) + 1e-12, jnp.inf)
    return (jnp.square(ours - theirs).sum(-1) / scale).sum()
