"""Embeddings: each query must pick its own document from all those in the global batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_mlm.batch import Vocabulary
from jax_mlm.errors import require
from jax_mlm.examples import Example, Piece, framed
from jax_mlm.models.attention import HIDDEN
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.encoder import Encoder
from jax_mlm.models.pooling import pooled
from jax_mlm.models.products import matmul
from jax_mlm.objectives.base import Arrays
from jax_mlm.objectives.task import Brief, Contrastive, own_share, tabled


@dataclass(frozen=True)
class EmbedConfig:
    kind: Literal["embed"] = "embed"
    pooling: Literal["mean", "first", "max"] = "mean"
    scale: float = 20.0
    query_prefix: str = ""
    document_prefix: str = ""

    def __post_init__(self) -> None:
        require(self.scale > 0, f"scale must be above 0, got {self.scale}")


class Embed(Contrastive):
    """A document that occurs twice is encoded once, and no positive of an equal query counts against a query."""

    def __init__(
        self, config: EmbedConfig, model: ModelConfig, vocabulary: Vocabulary, length: int, brief: Brief
    ) -> None:
        super().__init__(model, vocabulary, length, brief.batch_size)
        self.config, self.texts = config, brief.survey.most
        require(not (model.causal and config.pooling == "first"), "a causal model's first token sees no text")
        require(self.batch_size > 1 or self.texts > 2, "with train.batch_size=1 a query has no negatives")

    def pieces(self, examples: Sequence[Example]) -> tuple[list[Piece], dict[str, np.ndarray]]:
        """The table has `batch_size` queries, then the documents. A query's "twin" numbers its text from 1."""
        queries, twins, targets = [], dict[bytes, int](), []
        documents: dict[bytes, tuple[int, Piece]] = {}
        for example in examples:
            query, *others = (framed(self.vocabulary, self.length, text) for text in example.texts[: self.texts])
            numbers = [documents.setdefault(piece.ids.tobytes(), (len(documents), piece))[0] for piece in others]
            queries.append(query)
            targets.append((numbers[0], twins.setdefault(query.ids.tobytes(), len(twins) + 1)))
        target, twin = np.array(targets + [(0, 1)] * len(documents), np.int32).T
        place = np.append(np.arange(len(queries)), self.batch_size + np.arange(len(documents))).astype(np.int32)
        values = {"place": place, "target": target, "twin": twin, "scored": place < self.batch_size}
        return queries + [piece for _, piece in documents.values()], values

    def represent(self, model: Encoder, inputs: Arrays, keys: jax.Array | None) -> jax.Array:
        vectors = pooled(model, inputs, self.config.pooling, keys)
        return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + 1e-24)

    def contrast(self, vectors: jax.Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        count = self.batch_size
        table, target, twin = (
            tabled(x, inputs, count * self.texts) for x in (vectors, inputs["target"], inputs["twin"])
        )
        queries, own_target, own_twin = (own_share(x[:count]) for x in (table, target, twin))
        logits = self.config.scale * matmul("qd,nd->qn", queries, table[count:])
        right = jnp.zeros(logits.shape, bool).at[:, target[:count]].max(own_twin[:, None] == twin[:count])
        rivals = (twin[count:] > 0) & ~right
        allowed = rivals | (own_target[:, None] == jnp.arange(logits.shape[1]))
        return self._choose(jnp.where(allowed, logits, HIDDEN), own_target, own_twin > 0)
