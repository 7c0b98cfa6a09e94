"""Masked language modelling."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from jax_mlm.batch import Batch, Vocabulary
from jax_mlm.errors import require, require_at_least, require_share
from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.masking.gather import gather_labels
from jax_mlm.masking.tokens import mask_runs
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.encoder import Encoder, Heads
from jax_mlm.models.flops import stack_flops, token_head_flops
from jax_mlm.models.layers import Builder
from jax_mlm.objectives.base import Arrays, Objective

# Fixed, with single tokens and 80/10/10, so that held-out losses compare between recipes.
EVALUATION_RATE = 0.15


@dataclass(frozen=True)
class Masking:
    rate: float = 0.15
    final_rate: float | None = None
    mask_prob: float = 0.8
    random_prob: float = 0.1
    whole_words: bool = False
    mean_span: float = 1.0

    def __post_init__(self) -> None:
        require_share(self, "rate", "final_rate", "mask_prob", "random_prob")
        require(self.rate > 0, "rate must be above 0, or nothing is learned")
        require(self.mask_prob + self.random_prob <= 1 + 1e-9, "mask_prob + random_prob must be at most 1")
        require_at_least(self, 1, "mean_span")


@dataclass(frozen=True)
class MaskedConfig(Masking):
    kind: Literal["masked"] = "masked"


class MaskedObjective(Objective):
    def __init__(self, config: Masking, model: ModelConfig, vocabulary: Vocabulary, length: int) -> None:
        super().__init__(model, vocabulary, length)
        require(not model.causal, "a masked objective needs model.causal=false")
        require(not model.decoder_layers, "a model with decoder_layers needs objective.kind=span_corruption")
        self.config, self.evaluation = config, Masking(EVALUATION_RATE)

    def build(self, build: Builder) -> Encoder:
        return Encoder(build, Heads(tokens=True))

    def slots(self, config: Masking) -> int:
        """K: the most positions that a row can have selected."""
        selectable = self.length - len(self.layout.prefix) - len(self.layout.suffix)
        return max(1, int(max(config.rate, config.final_rate or 0) * selectable + 0.51))

    def prepare(self, keys: jax.Array, batch: Batch, progress: jax.Array | None) -> tuple[Arrays, Arrays]:
        config, vocabulary = self.evaluation if progress is None else self.config, self.vocabulary
        rate: float | jax.Array = config.rate
        if progress is not None and config.final_rate is not None:
            rate += progress * (config.final_rate - config.rate)
        slots, mask_id = self.slots(config), vocabulary.mask

        def mask_row(key: jax.Array, row: Batch) -> tuple[jax.Array, jax.Array]:
            key, span_key = jax.random.split(key)
            ids = mask_id, vocabulary.size, jnp.array(vocabulary.special, jnp.int32)
            shares, runs = (rate, config.mask_prob, config.random_prob), _groups(config, span_key, row)
            padding, trim = row["segments"] == 0, not config.whole_words
            return mask_runs(key, row["tokens"], ids, shares, padding, runs, True, slots, trim)

        tokens, labels = jax.vmap(mask_row)(keys, batch)
        labels, positions = gather_labels(labels, slots)
        inputs = {"tokens": tokens, "segments": batch["segments"], "text_labels": labels, "keep": positions}
        return inputs, {"tokens": labels != IGNORE_INDEX}

    def losses(self, model: Encoder, inputs: Arrays, keys: jax.Array, training: bool) -> tuple[Arrays, Arrays]:
        hidden = model(inputs["tokens"], inputs["segments"], keys=keys if training else None, keep=inputs["keep"])
        scores = model.projection().score(model.token_head(hidden), inputs["text_labels"])
        return {"tokens": scores.total}, {"right": scores.right.sum()}

    def flops_per_row(self) -> float:
        slots = self.slots(self.config)
        return 3 * (stack_flops(self.model, self.length, slots) + token_head_flops(self.model, slots))


def _groups(config: Masking, key: jax.Array, row: Batch) -> jax.Array | None:
    """Ids `[length]` of the runs that are selected together: words, or spans of geometric length."""
    if not config.whole_words and config.mean_span == 1:
        return None
    begins = jax.random.bernoulli(key, 1 / config.mean_span, row["tokens"].shape)
    if config.whole_words:
        begins &= row["word_starts"]
    return jnp.cumsum(begins | (row["segments"] != jnp.roll(row["segments"], 1)))
