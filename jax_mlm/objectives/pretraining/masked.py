"""Masked language modelling (Devlin et al., 2019), with a new mask each time that a row is seen (Liu et al., 2019).

The option `mean_span` masks spans of geometric length (Joshi et al., 2020, arXiv:1907.10529).
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.masking.gather import gather_labels
from jax_mlm.masking.tokens import mask_tokens
from jax_mlm.models import stack_flops, token_head_flops
from jax_mlm.objectives.base import Arrays, Objective, ObjectiveConfig
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch
from jax_mlm.utils import require, require_at_least, require_share

# Validation always masks 15% of the tokens, with no spans or words, so that all recipes' losses can be compared.
EVALUATION_RATE = 0.15


@dataclass(frozen=True)
class MaskedConfig(ObjectiveConfig):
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


@register_objective("masked")
class MaskedObjective(Objective):
    Config = MaskedConfig
    causal, needs_token = False, "mask"
    evaluation = MaskedConfig(EVALUATION_RATE)

    def max_selected(self, config: MaskedConfig) -> int:
        """The most positions that can be selected in one row."""
        selectable = self.length - len(self.layout.prefix) - len(self.layout.suffix)
        return max(1, int(max(config.rate, config.final_rate or 0) * selectable + 0.51))

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        config, vocabulary = self.evaluation if progress is None else self.config, self.vocabulary
        rate: float | Array = config.rate
        if progress is not None and config.final_rate is not None:
            rate += progress * (config.final_rate - config.rate)
        assert vocabulary.mask is not None
        cap, shares = self.max_selected(config), {"mask_prob": config.mask_prob, "random_prob": config.random_prob}
        mask = partial(mask_tokens, mask_id=vocabulary.mask, vocab=vocabulary.size, special_ids=vocabulary.special)
        mask = partial(mask, exact=True, max_selected=cap, **shares)

        def mask_row(key: Array, row: Batch) -> tuple[Array, Array]:
            key, span_key = jax.random.split(key)
            padding, groups = row["segments"] == 0, _groups(config, span_key, row)
            return mask(key, row["tokens"], rate=rate, special=padding, word_ids=groups, trim=not config.whole_words)

        tokens, labels = jax.vmap(mask_row)(keys, batch)
        labels, positions = gather_labels(labels, cap)
        inputs = {"tokens": tokens, "segments": batch["segments"], "text_labels": labels, "keep": positions}
        return inputs, {"tokens": labels != IGNORE_INDEX}

    def losses(self, model: Any, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        hidden = model(inputs["tokens"], inputs["segments"], keys=keys if training else None, keep=inputs["keep"])
        scores = model.score(hidden, inputs["text_labels"])
        return {"tokens": scores.total}, {"accuracy": scores.correct.sum()}

    def flops_per_row(self) -> float:
        selected = self.max_selected(self.config)
        return 3 * (stack_flops(self.model, self.length, selected) + token_head_flops(self.model, selected))


def _groups(config: MaskedConfig, key: Array, row: Batch) -> Array | None:
    """Ids `[length]` of the tokens that are selected together: whole words, or spans of geometric length."""
    if not config.whole_words and config.mean_span == 1:
        return None
    begins = jax.random.bernoulli(key, 1 / config.mean_span, row["tokens"].shape)
    if config.whole_words:
        begins &= row["word_starts"]
    return jnp.cumsum(begins | (row["segments"] != jnp.roll(row["segments"], 1)))
