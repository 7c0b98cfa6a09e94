"""Rerankers: a model reads a query and a document together, and scores them (Nogueira and Cho, 2019)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jax_mlm.metrics import as_number
from jax_mlm.models import MASK_VALUE, ClassifierConfig, Encoder, Pretrained, pooled
from jax_mlm.objectives.base import Arrays, ObjectiveConfig
from jax_mlm.objectives.finetuning.classify import SCORE, Regress
from jax_mlm.objectives.finetuning.task import Contrastive, Task, global_table, local_shard
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import fold
from jax_mlm.text.examples import MANY_TEXTS, DatasetStats, EncodedSequence, Example, ExampleFormat, make_sequence
from jax_mlm.utils import require


@dataclass(frozen=True)
class RerankConfig(ObjectiveConfig):
    teacher: str | None = None


@register_objective("rerank")
class Listwise(Contrastive):
    """Each query must pick its positive document from among its own negatives."""

    Config, takes_teacher = RerankConfig, True

    @classmethod
    def example_format(cls, config: RerankConfig) -> ExampleFormat:
        if config.teacher:
            return ExampleFormat("teacher", MANY_TEXTS, None, ranked=True, graded=True, for_teacher=True)
        return ExampleFormat("rerank", MANY_TEXTS, None, ranked=True, graded=True)

    @classmethod
    def can_learn_from(cls, teacher: Pretrained) -> bool:
        return bool((head := teacher.heads.classifier) and head.pooling and len(head.labels) == 1)

    @classmethod
    def variant(cls, config: RerankConfig, stats: DatasetStats) -> type[Task]:
        if config.teacher:
            return MatchScores
        if stats.labels:
            require(stats.most == 2, "a labelled example for a reranker must be one query and one document")
            return Pointwise
        advice = "give labels (data.label), a field of negatives, or data.negatives_from=EMBEDDING_MODEL"
        require(stats.most > 2, f"a reranker needs wrong documents too: {advice}")
        return cls

    def setup(self) -> None:
        self.batch_size, self.documents = self.spec.batch_size, self.spec.stats.most - 1
        self.head = self.spec.head.with_labels(SCORE)
        self.heads = replace(self.heads, classifier=self.head)

    def check_source(self, path: str, stats: DatasetStats, validation: bool) -> None:
        require(stats.most > 2 or not validation, f"{path} has no negatives to rank its documents against")

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        sequences, places = [], []
        for number, ((query, *documents), _) in enumerate(examples):
            for rank, document in enumerate(documents[: self.documents]):
                sequences.append(make_sequence(self.vocabulary, self.length, query, document))
                places.append(number * self.documents + rank)
        place = np.array(places, np.int32)
        # Marking each query's second document counts the query once, and only if it has a negative.
        return sequences, {"place": place, "scored": place % self.documents == 1}

    def represent(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        return _logits(model, inputs, self.head, keys)

    def contrast(self, vectors: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        tables = (global_table(x, inputs, self.batch_size * self.documents) for x in (vectors, jnp.ones_like(vectors)))
        scores, present = (local_shard(table.reshape(self.batch_size, -1)) for table in tables)
        return self._choose(jnp.where(present > 0, scores, MASK_VALUE), jnp.zeros(len(scores), int), present[:, 1] > 0)


class MatchScores(Task):
    """Distillation: the squared error between the student's logit and the teacher's, for each query and document."""

    kind = Listwise.kind

    def setup(self) -> None:
        assert self.teacher and self.teacher.heads.classifier
        self.theirs = self.teacher.heads.classifier
        self.head = replace(self.spec.head.with_labels(SCORE), served_activation=self.theirs.served_activation)
        self.heads = replace(self.heads, classifier=self.head)

    def describe_labels(self, counts: Counter[str]) -> list[str]:
        advice = "The student must see wrong documents too. If all of these pairs match, set data.negatives_from."
        return [advice] * (self.spec.stats.most == 2)

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        pairs = [(query, document) for (query, *documents), _ in examples for document in documents]
        sequences = [make_sequence(self.vocabulary, self.length, *pair) for pair in pairs]
        return sequences, {"scored": np.ones(len(sequences), bool)}

    def losses(self, model: Any, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        ours = _logits(model, inputs, self.head, keys if training else None)
        errors = jnp.square(ours - _logits(model.teacher, inputs, self.theirs, None))[..., 0]
        return {"examples": jnp.where(inputs["scored"], errors, 0).sum()}, {}


def _logits(model: Encoder, inputs: Arrays, head: ClassifierConfig, keys: Array | None) -> Array:
    """`[rows, slots, 1]`."""
    return model.classifier(pooled(model, inputs, str(head.pooling), fold(keys, 0)), fold(keys, 1))


class Pointwise(Regress):
    """Binary cross-entropy on labelled pairs. The highest training label counts as 1, and a negative label as 0."""

    kind = Listwise.kind

    def _head(self) -> ClassifierConfig:
        return self.spec.head.with_labels(SCORE)

    def _loss(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        top = max(map(as_number, self.spec.stats.labels))
        require(top > 0, "no training label is above 0, so no document is relevant")
        return optax.sigmoid_binary_cross_entropy(logits[..., 0], jnp.clip(targets / top, 0, 1)), logits[..., 0]
