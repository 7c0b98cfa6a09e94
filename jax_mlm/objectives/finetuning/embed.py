"""Embedding models: each query must pick its own document from all documents in the global batch.

This is the loss with in-batch negatives of Henderson et al., 2017 (arXiv:1705.00652).
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.models import MASK_VALUE, POOLINGS, Encoder, Pooling, Pretrained, embedded, matmul
from jax_mlm.objectives.base import Arrays, ObjectiveConfig
from jax_mlm.objectives.finetuning.task import Contrastive, global_table, local_shard
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.examples import MANY_TEXTS, EncodedSequence, Example, ExampleFormat, make_sequence
from jax_mlm.utils import InputError, require


@dataclass(frozen=True)
class EmbedConfig(ObjectiveConfig):
    pooling: str = "mean"
    similarity: Literal["cosine", "dot"] = "cosine"
    scale: float = 20.0
    query_prefix: str = ""
    document_prefix: str = ""

    def __post_init__(self) -> None:
        known = set(self.pooling.split("+")) <= set(POOLINGS)
        require(known, f"pooling must be among {', '.join(POOLINGS)}, or several joined by +, got {self.pooling!r}")
        require(self.scale > 0, f"scale must be above 0, got {self.scale}")


@register_objective("embed")
class Embed(Contrastive):
    """A repeated document is encoded once. No positive of a query is a negative for an example with the same query."""

    Config = EmbedConfig

    @classmethod
    def example_format(cls, config: EmbedConfig) -> ExampleFormat:
        prefixes = (config.query_prefix, config.document_prefix)
        return ExampleFormat(
            "embed", MANY_TEXTS, None, ranked=True, graded=True, matching=True, prefixes=prefixes * any(prefixes)
        )

    @classmethod
    def inherited_settings(cls, model: Pretrained, given: Mapping[str, Any]) -> dict[str, Any]:
        """An embedding model that is trained further keeps its pooling, its prefixes and its similarity."""
        if (pooling := model.pooling) is None:
            return {}
        if pooling.refusal and "pooling" not in given:
            raise InputError(f"init_from cannot embed: {pooling.refusal}. Set objective.pooling to train it anyway")
        kept = {
            "pooling": pooling.mode,
            "query_prefix": pooling.query_prefix,
            "document_prefix": pooling.document_prefix,
        }
        if pooling.normalize or pooling.similarity == "cosine" or given.get("similarity") == "cosine":
            return kept
        if pooling.similarity != "dot" and "similarity" not in given:
            problem = f"init_from has similarity_fn_name={pooling.similarity}, which embed cannot train"
            raise InputError(f"{problem}. Set objective.similarity to cosine or dot")
        return kept | {"similarity": "dot", "scale": 1.0}  # Dot products are not confined to [-1, 1].

    def setup(self) -> None:
        self.batch_size, self.texts = self.spec.batch_size, self.spec.stats.most
        pooling = self.pooling = self._pooling()
        self.heads, prefixes = replace(self.heads, dense=pooling.dense), (pooling.query_prefix, pooling.document_prefix)
        self.skips = [0 if pooling.include_prompt else self.spec.prompt_length(prefix) for prefix in prefixes]
        fits = not pooling.dense or pooling.dense[0].inputs == Pooling(pooling.mode).size(self.model.width)
        require(fits, f"objective.pooling={pooling.mode} does not fit the dense layer of init_from")
        self.lengths = [min(own or self.length, self.length) for own in (pooling.query_length, pooling.document_length)]
        sees_text = not (self.model.causal and self.config.pooling == "first")
        require(sees_text, "objective.pooling=first cannot work, because a causal model's first token sees no text")
        require(self.batch_size > 1 or self.texts > 2, "with train.batch_size=1 a query has no negatives")

    def _pooling(self) -> Pooling:
        """The starting model's way of embedding, with what the config sets."""
        config, earlier = self.config, self.spec.pooling
        pooling = earlier if earlier and not earlier.refusal else Pooling(normalize=True)
        if config.similarity == "dot" or not pooling.normalize:
            pooling = replace(pooling, similarity=config.similarity, normalize=False)
        prefixes = {name: getattr(config, name) for name in ("query_prefix", "document_prefix")}
        return replace(pooling, mode=config.pooling, **prefixes)

    def record(self) -> dict[str, Any]:
        return super().record() | {"pooling": asdict(self.pooling)}

    def _sequence(self, ids: np.ndarray, role: int) -> EncodedSequence:
        """`role` is 0 for a query, and 1 for a document."""
        return make_sequence(self.vocabulary, self.lengths[role], ids)._replace(skip=self.skips[role])

    def already_does(self, model: Pretrained) -> bool:
        return model.pooling is not None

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

    def represent(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        vectors = embedded(model, inputs, self.config.pooling, keys)[..., : self.pooling.truncate_dim]
        if self.config.similarity == "dot":
            return vectors.astype(jnp.float32)
        return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + 1e-24)

    def contrast(self, vectors: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        count, columns = self.batch_size, (vectors, inputs["target"], inputs["query_id"])
        table, target, query_id = (global_table(x, inputs, count * self.texts) for x in columns)
        queries, own_target, own_id = (local_shard(x[:count]) for x in (table, target, query_id))
        logits = self.config.scale * matmul("qd,nd->qn", queries, table[count:])
        right = jnp.zeros(logits.shape, bool).at[:, target[:count]].max(own_id[:, None] == query_id[:count])
        negatives = (query_id[count:] > 0) & ~right
        allowed = negatives | (own_target[:, None] == jnp.arange(logits.shape[1]))
        return self._choose(jnp.where(allowed, logits, MASK_VALUE), own_target, own_id > 0)
