"""SPLADE (Formal et al., 2021, arXiv:2109.10086): the token head gives a text a few weighted terms of the vocabulary.

The FLOPS penalty (Paria et al., 2020, arXiv:2004.05665) keeps them few. It is the sum of each term's squared mean
weight, so it falls hardest on the terms that many texts share, which cost a search most.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.models import Encoder, Execution, Params, Pooling, Pretrained, matmul, term_weights
from jax_mlm.objectives.base import Arrays
from jax_mlm.objectives.finetuning.pairs import InBatchNegatives, RetrieverConfig
from jax_mlm.objectives.finetuning.task import local_shard
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch
from jax_mlm.utils import require_at_least

RAMP_SHARE = 1 / 3  # The penalty grows quadratically over this share of the run.
TOKENS_PER_SLOT = 16  # Each slot is as wide as the vocabulary, so a row gets fewer than in other tasks.
STARTING_TERMS = 32  # That many terms stay above 0 for a row of random tokens. Real text keeps some hundreds.


@dataclass(frozen=True)
class SpladeConfig(RetrieverConfig):
    sparsity: float = 1e-3

    def __post_init__(self) -> None:
        require_at_least(self, 0, "sparsity")


@register_objective("splade")
class Splade(InBatchNegatives):
    Config = SpladeConfig
    token_head = True

    def _pooling(self) -> Pooling:
        return self._inherited_pooling(Pooling(form="sparse", similarity="dot"))

    def setup(self) -> None:
        super().setup()
        self.slots = max(self.length // TOKENS_PER_SLOT, 1)
        self.coefficients = {"flops": self.config.sparsity}

    def starting_params(self, model: Pretrained) -> Params:
        """A softmax ignores the level of the logits, so a masked model may give thousands of terms a weight.

        Training would take long to undo that, so the head's bias is lowered at the start.
        """
        params = super().starting_params(model)
        if not model.heads.tokens or (model.pooling and model.pooling.form == "sparse"):
            return params
        vocabulary = model.tokenizer.vocabulary
        ordinary = np.setdiff1d(np.arange(vocabulary.size), vocabulary.special)
        tokens = np.random.default_rng(0).choice(ordinary, (4, min(self.length, 128)))
        model_def = model.model_def(Execution())

        @jax.jit
        def highest_logits(params: Params) -> Array:
            encoder = model_def.bind(params)
            return encoder.logits(encoder(tokens)).max(1)

        level = np.sort(highest_logits(model.params))[:, -STARTING_TERMS].mean()
        return params | {"token_head.bias": params["token_head.bias"] - level}

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        ramp = 1.0 if progress is None else jnp.minimum(progress / RAMP_SHARE, 1) ** 2
        inputs = batch | {"ramp": jnp.full(len(keys), ramp)}  # Like every input, it has an entry for each row.
        return inputs, {"examples": batch["scored"], "flops": batch["scored"]}

    def represent(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        return term_weights(model, inputs, keys)

    def contrast(self, vectors: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        queries, documents = self._tables(vectors, inputs)
        losses, statistics = self._choose_documents(matmul("qv,nv->qn", local_shard(queries), documents), inputs)

        query_ids, document_marks = self._tables(inputs["query_id"], inputs)
        query_count = jnp.maximum((query_ids > 0).sum(), 1)
        document_count = jnp.maximum((document_marks > 0).sum(), 1)
        penalty = _flops_penalty(queries, query_count) + _flops_penalty(documents, document_count)

        # These figures are the global batch's, so each device counts them once for each of its own queries.
        local_queries = inputs["scored"].sum()
        losses["flops"] = local_queries * inputs["ramp"].max() * penalty
        statistics["query_terms"] = local_queries * ((queries > 0).sum() / query_count)
        statistics["document_terms"] = local_queries * ((documents > 0).sum() / document_count)
        return losses, statistics


def _flops_penalty(weights: Array, count: Array) -> Array:
    """The sum of each term's squared mean weight. Of `weights [texts, vocabulary]`, only `count` rows hold a text."""
    return jnp.square(weights.sum(0) / count).sum()
