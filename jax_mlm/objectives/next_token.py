"""The baseline: the same encoder under a causal mask, predicting each next token."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from jax_mlm.batch import Batch, Vocabulary
from jax_mlm.errors import require
from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.encoder import Encoder, Heads
from jax_mlm.models.flops import stack_flops, token_head_flops
from jax_mlm.models.layers import Builder
from jax_mlm.objectives.base import Arrays, Objective


@dataclass(frozen=True)
class NextTokenConfig:
    kind: Literal["next_token"] = "next_token"


class NextTokenObjective(Objective):
    def __init__(self, config: NextTokenConfig, model: ModelConfig, vocabulary: Vocabulary, length: int) -> None:
        super().__init__(model, vocabulary, length)
        require(model.causal, "next-token prediction needs model.causal=true, or the model sees its answers")

    def build(self, build: Builder) -> Encoder:
        return Encoder(build, Heads(tokens=True))

    def prepare(self, keys: jax.Array, batch: Batch, progress: jax.Array | None) -> tuple[Arrays, Arrays]:
        tokens, segments = batch["tokens"], batch["segments"]
        following, its_segment = (jnp.pad(x[:, 1:], ((0, 0), (0, 1))) for x in (tokens, segments))
        # A closing token is no target: most of them mark where a row was cut, not where a text ends.
        special = jnp.isin(following, jnp.array(self.vocabulary.special, jnp.int32))
        scored = (segments > 0) & (its_segment == segments) & ~special
        labels = jnp.where(scored, following, IGNORE_INDEX)
        return {"tokens": tokens, "segments": segments, "text_labels": labels}, {"tokens": scored}

    def losses(self, model: Encoder, inputs: Arrays, keys: jax.Array, training: bool) -> tuple[Arrays, Arrays]:
        hidden = model(inputs["tokens"], inputs["segments"], keys=keys if training else None)
        scores = model.projection().score(model.token_head(hidden), inputs["text_labels"])
        return {"tokens": scores.total}, {"right": scores.right.sum()}

    def flops_per_row(self) -> float:
        return 3 * (stack_flops(self.model, self.length) + token_head_flops(self.model, self.length))
