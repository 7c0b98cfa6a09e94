"""Masked language modelling (Devlin et al., 2019), with a new mask each time that a row is seen (Liu et al., 2019).

The option `mean_span` masks spans of geometric length (Joshi et al., 2020, arXiv:1907.10529).

Masking alone gives all texts nearly the same mean state. With `bag_of_words`, that state must also predict the text's
tokens (Ma et al., 2024, arXiv:2401.11248). With a `teacher`, the model also learns the teacher's probabilities at the
masked positions (Sanh et al., 2019, arXiv:1910.01108).
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.losses import IGNORE_INDEX, label_scores
from jax_mlm.masking.gather import gather_labels
from jax_mlm.masking.tokens import mask_tokens
from jax_mlm.metrics import ratio
from jax_mlm.models import Encoder, Pretrained, Projection, in_chunks, pooled_states, take, unit
from jax_mlm.models.flops import global_attention_flops, stack_flops, token_head_flops
from jax_mlm.objectives.base import Arrays, Objective, ObjectiveConfig, Totals, terms_of
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch
from jax_mlm.utils import require, require_at_least, require_share

# Validation always masks 15% of the tokens, with no spans or words, so that all recipes' losses can be compared.
EVALUATION_RATE = 0.15
BAG_SCALE = 20.0  # It multiplies the cosines, as is usual for embedding models.
TOKENS_PER_BAG = 32  # The first `length / TOKENS_PER_BAG` texts of a row predict their bags of words.


@dataclass(frozen=True)
class MaskingConfig(ObjectiveConfig):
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
class MaskedConfig(MaskingConfig):
    bag_of_words: float = 0.0
    teacher: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 0, "bag_of_words")


class Masking(Objective):
    """The corruption that masked language modelling and ELECTRA share."""

    causal, needs_token = False, "mask"
    evaluation = MaskingConfig(EVALUATION_RATE)

    def max_selected(self, config: MaskingConfig) -> int:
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


@register_objective("masked")
class MaskedObjective(Masking):
    Config, takes_teacher, scored_term = MaskedConfig, True, "tokens"

    @classmethod
    def can_learn_from(cls, teacher: Pretrained) -> bool:
        return teacher.heads.tokens and not (teacher.config.causal or teacher.config.decoder_layers)

    @classmethod
    def text_loss_name(cls, config: MaskedConfig) -> str:
        return "token_loss" if config.bag_of_words or config.teacher else "loss"

    def setup(self) -> None:
        self.bags = max(self.length // TOKENS_PER_BAG, 1) if self.config.bag_of_words else 0
        self.coefficients = {"bag": self.config.bag_of_words} if self.bags else {}
        self.text_loss = self.text_loss_name(self.config)
        direct = not self.bags or self.model.table_width == self.model.width
        require(direct, "objective.bag_of_words needs embeddings as wide as the model")

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        inputs, weights = super().prepare(keys, batch, progress)
        if self.config.teacher:
            weights["teacher"] = weights["tokens"]
        if self.bags:
            tokens, segments = batch["tokens"], batch["segments"]
            ordinary = ~jnp.isin(tokens, jnp.array(self.vocabulary.special, jnp.int32))
            weights["bag"] = ordinary & (segments > 0) & (segments <= self.bags)
            inputs["bag_labels"] = jnp.where(weights["bag"], tokens, IGNORE_INDEX)
        return inputs, weights

    def losses(self, model: Any, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        text, keep, labels = (inputs["tokens"], inputs["segments"]), inputs["keep"], inputs["text_labels"]
        hidden, losses = model(*text, keys=keys if training else None, keep=None if self.bags else keep), {}
        if self.bags:
            losses["bag"], hidden = self._bag_loss(model, hidden, inputs), take(hidden, keep)
        if not self.config.teacher:
            scores = model.score(hidden, labels)
            return losses | {"tokens": scores.total}, {"accuracy": scores.correct.sum()}
        taught = model.teacher(*text, keep=keep)
        each, correct, divergences = in_chunks(partial(self._beside_teacher, model), hidden, taught, labels)
        return losses | {"tokens": each.sum(), "teacher": divergences.sum()}, {"accuracy": correct.sum()}

    def _beside_teacher(self, model: Any, hidden: Array, taught: Array, labels: Array) -> tuple[Array, Array, Array]:
        """At each of `labels [rows, K]`: the loss, whether the label has the top logit, and the KL divergence."""
        logits, size = model.logits(hidden), self.vocabulary.size
        ours = jax.nn.log_softmax(logits[..., :size])
        theirs = jax.nn.log_softmax(model.teacher.logits(taught)[..., :size])
        divergences = jnp.where(labels >= 0, (jnp.exp(theirs) * (theirs - ours)).sum(-1), 0)
        return *label_scores(logits, labels)[:2], divergences

    def _bag_loss(self, model: Encoder, hidden: Array, inputs: Arrays) -> Array:
        """The cross-entropy of each text's tokens under one distribution, which comes from its mean state.

        The logits are cosines with the embedding table. They are bounded, so the states and the table must use all of
        their directions to tell the tokens apart. With plain dot products, both stay in a few directions.
        """
        segments, labels, projection = inputs["segments"], inputs["bag_labels"], model.projection()
        means = pooled_states(hidden, {"segments": segments, "sequence": np.zeros((len(segments), self.bags))}, "mean")
        bias = jax.lax.stop_gradient(projection.bias)  # It holds the tokens' frequencies, so rare tokens count most.
        cosines = Projection(unit(projection.table), bias, projection.vocab_size, projection.dtype)
        texts = self.bags * jnp.arange(len(labels))[:, None] + jnp.clip(segments - 1, 0, self.bags - 1)
        own = cosines.log_probabilities(BAG_SCALE * unit(means).reshape(-1, means.shape[-1]), texts, labels.clip(0))
        return -jnp.where(labels >= 0, own, 0).sum()

    def metrics(self, totals: Totals) -> dict[str, float]:
        names = {"tokens": "token_loss", "bag": "bag_of_words_loss", "teacher": "teacher_loss"}
        terms = {names[term]: ratio(totals[f"loss/{term}"], totals[f"weight/{term}"]) for term in terms_of(totals)}
        return super().metrics(totals) | (terms if len(terms) > 1 else {})

    def flops_per_row(self) -> float:
        selected = self.max_selected(self.config)
        stack = stack_flops(self.model, self.length, None if self.bags else selected)
        bags = 2 * self.bags * self.model.width * self.model.vocab_size
        teacher = self.teacher_flops() + token_head_flops(self.teacher.config, selected) if self.teacher else 0
        return 3 * (stack + token_head_flops(self.model, selected) + bags) + teacher

    def attention_flops_per_row(self) -> float:
        kept = None if self.bags else self.max_selected(self.config)
        return 3 * global_attention_flops(self.model, self.length, kept)


def _groups(config: MaskingConfig, key: Array, row: Batch) -> Array | None:
    """Ids `[length]` of the tokens that are selected together: whole words, or spans of geometric length."""
    if not config.whole_words and config.mean_span == 1:
        return None
    begins = jax.random.bernoulli(key, 1 / config.mean_span, row["tokens"].shape)
    if config.whole_words:
        begins &= row["word_starts"]
    return jnp.cumsum(begins | (row["segments"] != jnp.roll(row["segments"], 1)))
