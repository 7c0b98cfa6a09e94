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
    Config, token_head = SpladeConfig, True

    def _pooling(self) -> Pooling:
        return self._earlier(Pooling(form="sparse", similarity="dot"))

    def setup(self) -> None:
        super().setup()
        self.slots, self.coefficients = max(self.length // TOKENS_PER_SLOT, 1), {"flops": self.config.sparsity}

    def starting_params(self, model: Pretrained) -> Params:
        """A softmax ignores the level of the logits, so a masked model may give thousands of terms a weight.

        Training would take long to undo that, so the head's bias is lowered at the start.
        """
        params = super().starting_params(model)
        if not model.heads.tokens or (model.pooling and model.pooling.form == "sparse"):
            return params
        vocabulary, bind = model.tokenizer.vocabulary, model.model_def(Execution()).bind
        ordinary = np.setdiff1d(np.arange(vocabulary.size), vocabulary.special)
        tokens = np.random.default_rng(0).choice(ordinary, (4, min(self.length, 128)))
        highest = jax.jit(lambda params: (encoder := bind(params)).logits(encoder(tokens)).max(1))(model.params)
        level = np.sort(highest)[:, -STARTING_TERMS].mean()
        return params | {"token_head.bias": params["token_head.bias"] - level}

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        ramp = 1.0 if progress is None else jnp.minimum(progress / RAMP_SHARE, 1) ** 2
        return batch | {"ramp": jnp.full(len(keys), ramp)}, {"examples": batch["scored"], "flops": batch["scored"]}

    def represent(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        return term_weights(model, inputs, keys)

    def contrast(self, vectors: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        queries, documents = sides = self._tables(vectors, inputs)
        losses, statistics = self._choose_documents(matmul("qv,nv->qn", local_shard(queries), documents), inputs)
        counts = [jnp.maximum((ids > 0).sum(), 1) for ids in self._tables(inputs["query_id"], inputs)]
        penalty = sum(jnp.square(side.sum(0) / count).sum() for side, count in zip(sides, counts, strict=True))
        # These figures are the global batch's, so each device counts them once for each of its own queries.
        own = inputs["scored"].sum()
        terms = {"query_terms": (queries > 0).sum() / counts[0], "document_terms": (documents > 0).sum() / counts[1]}
        statistics |= {name: own * mean for name, mean in terms.items()}
        return losses | {"flops": own * inputs["ramp"].max() * penalty}, statistics
