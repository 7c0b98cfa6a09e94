"""Embedding models: each query must pick its own document from all documents in the global batch.

This is the loss with in-batch negatives of Henderson et al., 2017 (arXiv:1705.00652).
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.models import MASK_VALUE, Encoder, Pooling, Pretrained, matmul
from jax_mlm.models.heads import POOLINGS, DenseConfig, embedded, pooled_states, states, through_dense, unit
from jax_mlm.objectives.base import Arrays, ObjectiveConfig
from jax_mlm.objectives.finetuning.task import Contrastive, Task, global_table, local_shard
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import MANY_TEXTS, DatasetStats, EncodedSequence, Example, ExampleFormat, make_sequence
from jax_mlm.utils import InputError, require

STATES_WEIGHT = 0.1  # In distillation, the coefficient of the loss on the tokens' states.


@dataclass(frozen=True)
class EmbedConfig(ObjectiveConfig):
    pooling: str = "mean"
    similarity: Literal["cosine", "dot"] = "cosine"
    scale: float = 20.0
    query_prefix: str = ""
    document_prefix: str = ""
    teacher: str | None = None

    def __post_init__(self) -> None:
        known = set(self.pooling.split("+")) <= set(POOLINGS)
        require(known, f"pooling must be among {', '.join(POOLINGS)}, or several joined by +, got {self.pooling!r}")
        require(self.scale > 0, f"scale must be above 0, got {self.scale}")


class Embedding(Task):
    """What both ways of training an embedding model share: how a text becomes a vector."""

    Config, takes_teacher = EmbedConfig, True

    @classmethod
    def example_format(cls, config: EmbedConfig) -> ExampleFormat:
        prefixes = (config.query_prefix, config.document_prefix)
        pairs = ExampleFormat("embed", MANY_TEXTS, None, ranked=True, graded=True, prefixes=prefixes * any(prefixes))
        return replace(pairs, name="teacher", for_teacher=True) if config.teacher else replace(pairs, matching=True)

    @classmethod
    def can_learn_from(cls, teacher: Pretrained) -> bool:
        return teacher.pooling is not None and not teacher.config.decoder_layers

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
        pooling = self.pooling = self._pooling()
        self.heads, prefixes = replace(self.heads, dense=pooling.dense), (pooling.query_prefix, pooling.document_prefix)
        self.skips = [0 if pooling.include_prompt else self.spec.prompt_length(prefix) for prefix in prefixes]
        fits = not pooling.dense or pooling.dense[0].inputs == Pooling(pooling.mode).size(self.model.width)
        require(fits, f"objective.pooling={pooling.mode} does not fit the dense layer of init_from")
        self.lengths = [min(own or self.length, self.length) for own in (pooling.query_length, pooling.document_length)]
        sees_text = not (self.model.causal and self.config.pooling == "first")
        require(sees_text, "objective.pooling=first cannot work, because a causal model's first token sees no text")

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


@register_objective("embed")
class Embed(Embedding, Contrastive):
    """A repeated document is encoded once. No positive of a query is a negative for an example with the same query."""

    @classmethod
    def variant(cls, config: EmbedConfig, stats: DatasetStats) -> type[Task]:
        return MatchVectors if config.teacher else cls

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

    def represent(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        vectors = embedded(model, inputs, self.config.pooling, keys)[..., : self.pooling.truncate_dim]
        return vectors.astype(jnp.float32) if self.config.similarity == "dot" else unit(vectors)

    def contrast(self, vectors: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        count, columns = self.batch_size, (vectors, inputs["target"], inputs["query_id"])
        table, target, query_id = (global_table(x, inputs, count * self.texts) for x in columns)
        queries, own_target, own_id = (local_shard(x[:count]) for x in (table, target, query_id))
        logits = self.config.scale * matmul("qd,nd->qn", queries, table[count:])
        right = jnp.zeros(logits.shape, bool).at[:, target[:count]].max(own_id[:, None] == query_id[:count])
        negatives = (query_id[count:] > 0) & ~right
        allowed = negatives | (own_target[:, None] == jnp.arange(logits.shape[1]))
        return self._choose(jnp.where(allowed, logits, MASK_VALUE), own_target, own_id > 0)


class MatchVectors(Embedding):
    """Distillation: the student's vector for each text must be the teacher's (Reimers and Gurevych, 2020,
    arXiv:2004.09813). If the two are equally wide, so must each token's state, which says far more about a text.

    Both losses are squared distances, relative to the teacher's squared length.
    """

    kind = Embed.kind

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
