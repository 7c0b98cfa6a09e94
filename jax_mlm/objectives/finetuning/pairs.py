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

    @property
    def prefixes(self) -> dict[str, Any]:
        return {"query_prefix": self.query_prefix, "document_prefix": self.document_prefix}


class Retriever(Task):
    """Reads pairs of a query and its document, and records how the trained model embeds a text."""

    @classmethod
    def example_format(cls, config: Any) -> ExampleFormat:
        prefixes = (config.query_prefix, config.document_prefix)
        pairs = ExampleFormat("embed", MANY_TEXTS, None, ranked=True, graded=True, matching=True)
        return replace(pairs, prefixes=prefixes * any(prefixes))

    @classmethod
    def inherited_settings(cls, model: Pretrained, given: Mapping[str, Any]) -> dict[str, Any]:
        pooling = model.pooling or Pooling()
        return {"query_prefix": pooling.query_prefix, "document_prefix": pooling.document_prefix}

    @abstractmethod
    def _pooling(self) -> Pooling:
        """How the trained model embeds."""

    def _earlier(self, default: Pooling) -> Pooling:
        """The starting model's way of embedding, if it gives vectors of the same form as `default`."""
        earlier = self.spec.pooling
        kept = earlier if earlier and not earlier.refusal and earlier.form == default.form else default
        return replace(kept, lowercase=bool(earlier and earlier.lowercase), **self.config.prefixes)

    def setup(self) -> None:
        pooling = self.pooling = self._pooling()
        self.heads, prefixes = replace(self.heads, dense=pooling.dense), (pooling.query_prefix, pooling.document_prefix)
        self.skips = [0 if pooling.include_prompt else self.spec.prompt_length(prefix) for prefix in prefixes]
        self.lengths = [min(own or self.length, self.length) for own in (pooling.query_length, pooling.document_length)]

    def record(self) -> dict[str, Any]:
        return super().record() | {"pooling": asdict(self.pooling)}

    def _sequence(self, ids: np.ndarray, role: int) -> EncodedSequence:
        """`role` is 0 for a query, and 1 for a document."""
        sequence = make_sequence(self.vocabulary, self.lengths[role], ids)._replace(skip=self.skips[role])
        return sequence if role else padded_query(self.vocabulary, sequence, self.pooling.query_padding)

    def already_does(self, model: Pretrained) -> bool:
        return model.pooling is not None


class InBatchNegatives(Retriever, Contrastive):
    """Each query must pick its own document from all in the global batch (Henderson et al., 2017, arXiv:1705.00652).

    A repeated document is encoded once. No positive of a query is a negative for an example with the same query.
    """

    def setup(self) -> None:
        super().setup()
        self.batch_size, self.texts = self.spec.batch_size, self.spec.stats.most
        require(self.batch_size > 1 or self.texts > 2, "with train.batch_size=1 a query has no negatives")

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        """The global table holds `batch_size` queries, then the documents. Equal queries share a "query_id"."""
        queries, query_ids, targets = [], dict[bytes, int](), []
        documents: dict[bytes, tuple[int, EncodedSequence]] = {}
        for example in examples:
            query, *others = (self._sequence(ids, min(n, 1)) for n, ids in enumerate(example.texts[: self.texts]))
            numbers = [documents.setdefault(other.ids.tobytes(), (len(documents), other))[0] for other in others]
            queries.append(query)
            targets.append((numbers[0], query_ids.setdefault(query.ids.tobytes(), len(query_ids) + 1)))
        target, query_id = np.array(targets + [(0, 1)] * len(documents), np.int32).T
        place = np.append(np.arange(len(queries)), self.batch_size + np.arange(len(documents))).astype(np.int32)
        values = {"place": place, "target": target, "query_id": query_id, "scored": place < self.batch_size}
        return queries + [sequence for _, sequence in documents.values()], values

    def _tables(self, values: Array, inputs: Arrays) -> tuple[Array, Array]:
        """From `values [..., slots, ...]` on each device, those of all queries and of all documents."""
        table = global_table(values, inputs, self.batch_size * self.texts)
        return table[: self.batch_size], table[self.batch_size :]

    def _choose_documents(self, logits: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """The loss and statistics of `logits [queries, documents]`, whose queries are this device's `local_shard`."""
        target = self._tables(inputs["target"], inputs)[0]
        query_id, is_document = self._tables(inputs["query_id"], inputs)
        own_target, own_id = local_shard(target), local_shard(query_id)
        right = jnp.zeros(logits.shape, bool).at[:, target].max(own_id[:, None] == query_id)
        allowed = ((is_document > 0) & ~right) | (own_target[:, None] == jnp.arange(logits.shape[1]))
        return self._choose(jnp.where(allowed, logits, MASK_VALUE), own_target, own_id > 0)
