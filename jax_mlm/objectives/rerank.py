"""A cross-encoder: one score for a query and a document that are read together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_mlm.batch import Vocabulary, fold
from jax_mlm.errors import require
from jax_mlm.examples import Example, Piece, framed
from jax_mlm.models.attention import HIDDEN
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.encoder import Encoder, Heads
from jax_mlm.models.pooling import pooled
from jax_mlm.objectives.base import Arrays
from jax_mlm.objectives.classify import SCORE, Regress
from jax_mlm.objectives.task import Brief, Contrastive, Task, own_share, tabled


@dataclass(frozen=True)
class RerankConfig:
    kind: Literal["rerank"] = "rerank"


def reranking(config: RerankConfig, model: ModelConfig, vocabulary: Vocabulary, length: int, brief: Brief) -> Task:
    if brief.survey.labels:
        require(brief.survey.most == 2, "a labelled example for rerank is one query and one document")
        return Pointwise(model, vocabulary, length, brief)
    require(
        brief.survey.most > 2,
        "a reranker needs wrong documents too: give labels (data.label), a field of negatives, or "
        "data.negatives_from=EMBEDDING_MODEL",
    )
    return Listwise(model, vocabulary, length, brief)


class Pointwise(Regress):
    """Binary cross-entropy, with the highest training label as 1 and anything below 0 as 0."""

    def _loss(self, logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        require(self.top > 0, "no training label is above 0, so no document is relevant")
        return optax.sigmoid_binary_cross_entropy(logits[..., 0], jnp.clip(targets / self.top, 0, 1)), logits[..., 0]


class Listwise(Contrastive):
    """Each query must pick its positive from among its own negatives."""

    def __init__(self, model: ModelConfig, vocabulary: Vocabulary, length: int, brief: Brief) -> None:
        super().__init__(model, vocabulary, length, brief.batch_size)
        self.head, self.documents = replace(brief.head, labels=SCORE), brief.survey.most - 1
        self.heads = Heads(classifier=self.head)

    def pieces(self, examples: Sequence[Example]) -> tuple[list[Piece], dict[str, np.ndarray]]:
        pieces, places = [], []
        for number, ((query, *documents), _) in enumerate(examples):
            for rank, document in enumerate(documents[: self.documents]):
                pieces.append(framed(self.vocabulary, self.length, query, document))
                places.append(number * self.documents + rank)
        place = np.array(places, np.int32)
        return pieces, {"place": place, "scored": place % self.documents == 1}  # Once for each list with a choice.

    def represent(self, model: Encoder, inputs: Arrays, keys: jax.Array | None) -> jax.Array:
        return model.classifier(pooled(model, inputs, str(self.head.pooling), fold(keys, 0)), fold(keys, 1))

    def contrast(self, vectors: jax.Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        scores, present = (
            own_share(tabled(x, inputs, self.batch_size * self.documents).reshape(self.batch_size, -1))
            for x in (vectors, jnp.ones_like(vectors))
        )
        return self._choose(jnp.where(present > 0, scores, HIDDEN), jnp.zeros(len(scores), int), present[:, 1] > 0)
