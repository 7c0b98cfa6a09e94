"""The base classes of the objectives that train a retriever, which encodes queries and documents apart."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.models import MASK_VALUE, Pooling, Pretrained
from jax_mlm.objectives.base import Arrays, ObjectiveConfig
from jax_mlm.objectives.finetuning.task import Contrastive, Task, global_table, local_shard
from jax_mlm.text.examples import MANY_TEXTS, EncodedSequence, Example, ExampleFormat, make_sequence, padded_query
from jax_mlm.utils import require


@dataclass(frozen=True)
class RetrieverConfig(ObjectiveConfig):
    query_prefix: str = ""
    document_prefix: str = ""


class Retriever(Task):
    """Reads pairs of a query and its document, and records how the trained model embeds a text."""

    @classmethod
    def example_format(cls, config: Any) -> ExampleFormat:
        prefixes = (config.query_prefix, config.document_prefix)
        pairs = ExampleFormat("embed", MANY_TEXTS, None, ranked=True, graded=True, matching=True)
        return replace(pairs, prefixes=prefixes if any(prefixes) else ())

    @classmethod
    def inherited_settings(cls, model: Pretrained, given: Mapping[str, Any]) -> dict[str, Any]:
        pooling = model.pooling or Pooling()
        return {"query_prefix": pooling.query_prefix, "document_prefix": pooling.document_prefix}

    @abstractmethod
    def _pooling(self) -> Pooling:
        """How the trained model embeds."""

    def _inherited_pooling(self, default: Pooling) -> Pooling:
        """The starting model's way of embedding, if it gives vectors of the same form as `default`."""
        earlier = self.spec.pooling
        pooling = default
        if earlier is not None and not earlier.refusal and earlier.form == default.form:
            pooling = earlier
        return replace(
            pooling,
            lowercase=earlier is not None and earlier.lowercase,
            query_prefix=self.config.query_prefix,
            document_prefix=self.config.document_prefix,
        )

    def setup(self) -> None:
        self.pooling = self._pooling()
        self.heads = replace(self.heads, dense=self.pooling.dense)
        self.query_length = min(self.pooling.query_length or self.length, self.length)
        self.document_length = min(self.pooling.document_length or self.length, self.length)
        # How many tokens at the start of a text are left out of its vector.
        self._query_skip = 0
        self._document_skip = 0
        if not self.pooling.include_prompt:
            self._query_skip = self.spec.prompt_length(self.pooling.query_prefix)
            self._document_skip = self.spec.prompt_length(self.pooling.document_prefix)

    def record(self) -> dict[str, Any]:
        return super().record() | {"pooling": asdict(self.pooling)}

    def _sequence(self, ids: np.ndarray, is_document: bool) -> EncodedSequence:
        """The model's input for a query or a document."""
        if is_document:
            return make_sequence(self.vocabulary, self.document_length, ids)._replace(skip=self._document_skip)
        query = make_sequence(self.vocabulary, self.query_length, ids)._replace(skip=self._query_skip)
        return padded_query(self.vocabulary, query, self.pooling.query_padding)

    def already_does(self, model: Pretrained) -> bool:
        return model.pooling is not None


class InBatchNegatives(Retriever, Contrastive):
    """Each query must pick its own document from all in the global batch (Henderson et al., 2017, arXiv:1705.00652).

    A repeated document is encoded once. No positive of a query is a negative for an example with the same query.
    """

    def setup(self) -> None:
        super().setup()
        self.batch_size = self.spec.batch_size
        self.texts = self.spec.stats.most  # The most texts in an example: the query, its positive and its negatives.
        require(self.batch_size > 1 or self.texts > 2, "with train.batch_size=1 a query has no negatives")

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        """The sequences are the queries, and then the distinct documents. The arrays have an entry for each:

        - "place": its index in the global table, which holds `batch_size` queries and then the documents.
        - "target": for a query, the number of its positive document.
        - "query_id": a number from 1, which equal queries share. Documents have 1, so 0 marks an empty place.
        """
        queries: list[EncodedSequence] = []
        documents: list[EncodedSequence] = []
        query_numbers: dict[bytes, int] = {}
        document_numbers: dict[bytes, int] = {}

        def add_document(ids: np.ndarray) -> int:
            document = self._sequence(ids, is_document=True)
            key = document.ids.tobytes()
            if key not in document_numbers:
                document_numbers[key] = len(documents)
                documents.append(document)
            return document_numbers[key]

        targets = []
        query_ids = []
        for example in examples:
            query_text, positive, *negatives = example.texts[: self.texts]
            query = self._sequence(query_text, is_document=False)
            queries.append(query)
            query_ids.append(query_numbers.setdefault(query.ids.tobytes(), len(query_numbers) + 1))
            targets.append(add_document(positive))
            for negative in negatives:
                add_document(negative)

        place = np.append(np.arange(len(queries)), self.batch_size + np.arange(len(documents))).astype(np.int32)
        arrays = {
            "place": place,
            "target": np.array(targets + [0] * len(documents), np.int32),
            "query_id": np.array(query_ids + [1] * len(documents), np.int32),
            "scored": place < self.batch_size,
        }
        return queries + documents, arrays

    def _tables(self, values: Array, inputs: Arrays) -> tuple[Array, Array]:
        """From `values [..., slots, ...]` on each device, those of all queries and of all documents."""
        table = global_table(values, inputs, self.batch_size * self.texts)
        return table[: self.batch_size], table[self.batch_size :]

    def _choose_documents(self, logits: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """The loss and statistics of `logits [queries, documents]`, whose queries are this device's `local_shard`."""
        targets, _ = self._tables(inputs["target"], inputs)
        query_ids, document_marks = self._tables(inputs["query_id"], inputs)
        local_targets = local_shard(targets)
        local_ids = local_shard(query_ids)

        same_query = local_ids[:, None] == query_ids
        # Each query's positive is marked for all equal queries. `max` is an "or" where several share a positive.
        is_positive = jnp.zeros(logits.shape, bool).at[:, targets].max(same_query)
        is_negative = (document_marks > 0) & ~is_positive
        is_target = local_targets[:, None] == jnp.arange(logits.shape[1])
        logits = jnp.where(is_negative | is_target, logits, MASK_VALUE)
        return self._choose(logits, local_targets, local_ids > 0)
