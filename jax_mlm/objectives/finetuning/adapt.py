"""Adapting an embedding model to a collection without labels, by listwise distillation (Tamber et al., 2025).

An example is a list of passages with queries that were cut from them. For each query, the model learns how its teachers
rank the other passages. The query's own passage holds its very words and would drown the others, so it has a separate,
weaker loss.

The teachers are BM25, a topic model of the collection and the starting model. `search/adapt/lists.py` makes the lists.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.metrics import NDCG
from jax_mlm.models import MASK_VALUE, Encoder, Pretrained, matmul
from jax_mlm.objectives.base import Arrays
from jax_mlm.objectives.finetuning.embed import Embedding, VectorConfig
from jax_mlm.objectives.finetuning.task import Contrastive, Task, global_table, local_shard
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import LOGIT_STEP, QUERIES_PER_PASSAGE, EncodedSequence, Example, ExampleFormat, Rankers
from jax_mlm.utils import require, require_at_least

OWN_WEIGHT = 0.1  # The coefficient of the loss for finding a query's own passage.


@dataclass(frozen=True)
class AdaptConfig(VectorConfig):
    lists: int = 256  # How many examples are made.
    start_weight: float = 0.6  # The starting model's share among the teachers.
    reranker: str | None = None  # A cross-encoder that reorders each query's best passages.
    language: str | None = None  # For BM25's stemmer. With None, it is detected.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "lists")
        require(0 <= self.start_weight < 1, f"start_weight must be at least 0 and below 1, got {self.start_weight}")


@register_objective("adapt")
class Adapt(Embedding, Contrastive):
    Config = AdaptConfig
    metric = NDCG

    @classmethod
    def run_keys(cls) -> set[str]:
        return Task.run_keys() - {"data.label", "evaluation.folds"}

    @classmethod
    def example_format(cls, config: AdaptConfig) -> ExampleFormat:
        rankers = Rankers(config.lists, config.start_weight, config.reranker, config.language)
        return ExampleFormat("lists", prefixes=(config.query_prefix, config.document_prefix), rankers=rankers)

    @classmethod
    def inherited_settings(cls, model: Pretrained, given: Mapping[str, Any]) -> dict[str, Any]:
        """A model that is not a dense embedding model passes on no settings, and it has nothing to teach."""
        return super().inherited_settings(model, given) or {"start_weight": 0.0}

    def setup(self) -> None:
        super().setup()
        self.coefficients = {"own_passage": OWN_WEIGHT}
        self.texts = self.spec.stats.most  # Every list has this many texts: its queries and its passages.
        self.passages = self.texts // (1 + QUERIES_PER_PASSAGE)
        self.queries = self.texts - self.passages

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        """An example's texts are its queries and then its passages, and its labels are the teachers' logits."""
        sequences = []
        for example in examples:
            for number, ids in enumerate(example.texts):
                is_passage = number >= self.queries
                sequences.append(self._sequence(ids, is_passage))
        quantised = np.array([example.labels for example in examples], int)  # In units of `LOGIT_STEP`.
        # Every sequence needs a value, so the passages get rows of zeros.
        logits = np.zeros((len(examples), self.texts, self.passages), np.float32)
        logits[:, : self.queries] = quantised.reshape(-1, self.queries, self.passages)
        place = np.arange(len(sequences), dtype=np.int32)  # Each sequence's index in `global_table`.
        values = {"place": place, "scored": place % self.texts < self.queries}
        return sequences, values | {"logits": LOGIT_STEP * logits.reshape(len(sequences), -1)}

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        return batch, {"examples": batch["scored"], "own_passage": batch["scored"]}

    def represent(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        """There is no dropout, because it would move the model away from itself as a teacher."""
        return self._vectors(model, inputs, None)

    def contrast(self, vectors: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """The term "examples" is the KL divergence from the teachers' distribution over a query's other passages.

        The term "own_passage" is the cross-entropy of finding the query's own passage in the list.
        """

        def by_list(x: Array) -> Array:
            """`[this device's lists, texts, ...]`."""
            table = global_table(x, inputs, self.spec.batch_size * self.texts)
            return local_shard(table.reshape(self.spec.batch_size, self.texts, *table.shape[1:]))

        queries, passages = jnp.split(by_list(vectors), [self.queries], 1)
        real = by_list(inputs["scored"].astype(jnp.float32))[:, : self.queries]
        logits = self.config.scale * matmul("lqd,lpd->lqp", queries, passages)
        teacher_logits = by_list(inputs["logits"])[:, : self.queries]
        is_own = jnp.arange(self.queries)[:, None] // QUERIES_PER_PASSAGE == jnp.arange(self.passages)
        ours = jax.nn.log_softmax(jnp.where(is_own, MASK_VALUE, logits))
        theirs = jax.nn.log_softmax(jnp.where(is_own, MASK_VALUE, teacher_logits))
        divergence = jnp.where(is_own, 0, jnp.exp(theirs) * (theirs - ours)).sum(-1)
        own = -jnp.where(is_own, jax.nn.log_softmax(logits), 0).sum(-1)
        return {"examples": (real * divergence).sum(), "own_passage": (real * own).sum()}, {}
