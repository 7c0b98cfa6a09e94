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

    Config = RerankConfig
    takes_teacher = True
    fewest_epochs = 2
    link = "sigmoid"

    @classmethod
    def example_format(cls, config: RerankConfig) -> ExampleFormat:
        if config.teacher:
            return ExampleFormat("teacher", MANY_TEXTS, None, ranked=True, graded=True, for_teacher=True)
        return ExampleFormat("rerank", MANY_TEXTS, None, ranked=True, graded=True)

    @classmethod
    def can_learn_from(cls, teacher: Pretrained) -> bool:
        head = teacher.heads.classifier
        return bool(head and head.pooling and len(head.labels) == 1)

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
        self.batch_size = self.spec.batch_size
        self.documents = self.spec.stats.most - 1  # The most documents for one query.
        self.head = self.spec.head.with_labels(SCORE)
        self.heads = replace(self.heads, classifier=self.head)

    def check_source(self, path: str, stats: DatasetStats, validation: bool) -> None:
        require(stats.most > 2 or not validation, f"{path} has no negatives to rank its documents against")

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        sequences = []
        places = []
        for number, example in enumerate(examples):
            query, *documents = example.texts
            for rank, document in enumerate(documents[: self.documents]):
                sequences.append(make_sequence(self.vocabulary, self.length, query, document))
                places.append(number * self.documents + rank)
        place = np.array(places, np.int32)
        # Marking each query's second document counts the query once, and only if it has a negative.
        return sequences, {"place": place, "scored": place % self.documents == 1}

    def head_targets(self, example: Example) -> np.ndarray:
        documents = min(len(example.texts) - 1, self.documents)
        return np.eye(documents, 1, dtype=np.float32)  # The first document is the positive one.

    def represent(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        return _logits(model, inputs, self.head, keys)

    def contrast(self, vectors: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        def by_query(values: Array) -> Array:
            """`[this device's queries, documents]`."""
            table = global_table(values, inputs, self.batch_size * self.documents)
            return local_shard(table.reshape(self.batch_size, -1))

        scores = by_query(vectors)
        present = by_query(jnp.ones_like(vectors))
        logits = jnp.where(present > 0, scores, MASK_VALUE)
        positive = jnp.zeros(len(scores), int)  # It is each query's first document.
        has_negative = present[:, 1] > 0
        return self._choose(logits, positive, has_negative)


class MatchScores(Task):
    """Distillation: the squared error between the student's logit and the teacher's, for each query and document."""

    kind = Listwise.kind

    def setup(self) -> None:
        assert self.teacher and self.teacher.heads.classifier
        self.teacher_head = self.teacher.heads.classifier
        self.head = replace(self.spec.head.with_labels(SCORE), served_activation=self.teacher_head.served_activation)
        self.heads = replace(self.heads, classifier=self.head)

    def describe_labels(self, counts: Counter[str]) -> list[str]:
        if self.spec.stats.most != 2:
            return []
        return ["The student must see wrong documents too. If all of these pairs match, set data.negatives_from."]

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        sequences = []
        for example in examples:
            query, *documents = example.texts
            sequences += [make_sequence(self.vocabulary, self.length, query, document) for document in documents]
        return sequences, {"scored": np.ones(len(sequences), bool)}

    def losses(self, model: Any, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        student = _logits(model, inputs, self.head, keys if training else None)
        teacher = _logits(model.teacher, inputs, self.teacher_head, None)
        errors = jnp.square(student - teacher)[..., 0]
        return {"examples": jnp.where(inputs["scored"], errors, 0).sum()}, {}


def _logits(model: Encoder, inputs: Arrays, head: ClassifierConfig, keys: Array | None) -> Array:
    """The score of each pair, `[rows, slots, 1]`."""
    vectors = pooled(model, inputs, str(head.pooling), fold(keys, 0))
    return model.classifier(vectors, fold(keys, 1))


class Pointwise(Regress):
    """Binary cross-entropy on labelled pairs. The highest training label counts as 1, and a negative label as 0."""

    kind = Listwise.kind
    fewest_epochs = Listwise.fewest_epochs
    link = "sigmoid"

    def setup(self) -> None:
        super().setup()
        self.top = max(as_number(label) for label in self.spec.stats.labels)
        require(self.top > 0, "no training label is above 0, so no document is relevant")

    def head_targets(self, example: Example) -> np.ndarray:
        return np.clip(super().head_targets(example) / self.top, 0, 1)

    def _head(self) -> ClassifierConfig:
        return self.spec.head.with_labels(SCORE)

    def _loss(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        relevance = jnp.clip(targets / self.top, 0, 1)
        return optax.sigmoid_binary_cross_entropy(logits[..., 0], relevance), logits[..., 0]
