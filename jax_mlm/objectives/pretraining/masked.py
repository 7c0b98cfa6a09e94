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
from jax_mlm.masking.selection import changes, span_ids
from jax_mlm.masking.tokens import mask_tokens
from jax_mlm.metrics import ratio
from jax_mlm.models import Encoder, Pretrained, Projection, in_chunks, pooled_states, take, unit
from jax_mlm.models.flops import TRAINING_PASSES, global_attention_flops, stack_flops, token_head_flops
from jax_mlm.objectives.base import Arrays, Objective, ObjectiveConfig, Totals, terms_of
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch
from jax_mlm.utils import require, require_at_least, require_share

# Validation always masks 15% of the tokens, with no spans or words, so that all recipes' losses can be compared.
EVALUATION_RATE = 0.15
BAG_SCALE = 20.0  # It multiplies the cosines, as is usual for embedding models.
TOKENS_PER_BAG = 32  # The first `length / TOKENS_PER_BAG` texts of a row predict their bags of words.
_LOSS_NAMES = {"tokens": "token_loss", "bag": "bag_of_words_loss", "teacher": "teacher_loss"}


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

    causal = False
    needs_token = "mask"
    evaluation = MaskingConfig(EVALUATION_RATE)

    def max_selected(self, config: MaskingConfig) -> int:
        """The most positions that can be selected in one row."""
        selectable = self.length - len(self.layout.prefix) - len(self.layout.suffix)
        highest_rate = max(config.rate, config.final_rate or 0)
        return max(1, int(highest_rate * selectable + 0.51))  # A half is rounded up, whatever the float error.

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        config = self.evaluation if progress is None else self.config
        rate: float | Array = config.rate
        if progress is not None and config.final_rate is not None:
            rate += progress * (config.final_rate - config.rate)
        max_selected = self.max_selected(config)

        def mask_row(key: Array, row: Batch) -> tuple[Array, Array]:
            assert self.vocabulary.mask is not None
            mask_key, span_key = jax.random.split(key)
            return mask_tokens(
                mask_key,
                row["tokens"],
                mask_id=self.vocabulary.mask,
                vocab=self.vocabulary.size,
                rate=rate,
                special=row["segments"] == 0,
                special_ids=self.vocabulary.special,
                mask_prob=config.mask_prob,
                random_prob=config.random_prob,
                word_ids=_groups(config, span_key, row),
                exact=True,
                max_selected=max_selected,
                trim=not config.whole_words,
            )

        tokens, labels = jax.vmap(mask_row)(keys, batch)
        labels, positions = gather_labels(labels, max_selected)
        inputs = {"tokens": tokens, "segments": batch["segments"], "text_labels": labels, "keep": positions}
        return inputs, {"tokens": labels != IGNORE_INDEX}


@register_objective("masked")
class MaskedObjective(Masking):
    Config = MaskedConfig
    takes_teacher = True
    scored_term = "tokens"

    @classmethod
    def can_learn_from(cls, teacher: Pretrained) -> bool:
        return teacher.heads.tokens and not (teacher.config.causal or teacher.config.decoder_layers)

    @classmethod
    def text_loss_name(cls, config: MaskedConfig) -> str:
        return "token_loss" if config.bag_of_words or config.teacher else "loss"

    def setup(self) -> None:
        self.text_loss = self.text_loss_name(self.config)
        self.bags = 0  # How many texts in a row predict their bags of words.
        if self.config.bag_of_words:
            same_width = self.model.table_width == self.model.width
            require(same_width, "objective.bag_of_words needs embeddings as wide as the model")
            self.bags = max(self.length // TOKENS_PER_BAG, 1)
            self.coefficients = {"bag": self.config.bag_of_words}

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
        tokens, segments = inputs["tokens"], inputs["segments"]
        keep = inputs["keep"]  # The selected positions, `[rows, K]`.
        labels = inputs["text_labels"]
        dropout_keys = keys if training else None

        losses = {}
        if self.bags:  # The bags need the states of all positions.
            all_hidden = model(tokens, segments, keys=dropout_keys)
            losses["bag"] = self._bag_loss(model, all_hidden, inputs)
            hidden = take(all_hidden, keep)
        else:
            hidden = model(tokens, segments, keys=dropout_keys, keep=keep)

        if self.config.teacher:
            teacher_hidden = model.teacher(tokens, segments, keep=keep)
            score = partial(self._score_with_teacher, model)
            token_losses, correct, divergences = in_chunks(score, hidden, teacher_hidden, labels)
            losses["tokens"] = token_losses.sum()
            losses["teacher"] = divergences.sum()
        else:
            scores = model.score(hidden, labels)
            losses["tokens"] = scores.total
            correct = scores.correct
        return losses, {"accuracy": correct.sum()}

    def _score_with_teacher(
        self, model: Any, hidden: Array, teacher_hidden: Array, labels: Array
    ) -> tuple[Array, Array, Array]:
        """At each of `labels [rows, K]`: the loss, whether the label has the top logit, and the KL divergence."""
        size = self.vocabulary.size
        logits = model.logits(hidden)
        log_student = jax.nn.log_softmax(logits[..., :size])
        log_teacher = jax.nn.log_softmax(model.teacher.logits(teacher_hidden)[..., :size])
        divergences = (jnp.exp(log_teacher) * (log_teacher - log_student)).sum(-1)
        divergences = jnp.where(labels >= 0, divergences, 0)
        losses, correct, _ = label_scores(logits, labels)
        return losses, correct, divergences

    def _bag_loss(self, model: Encoder, hidden: Array, inputs: Arrays) -> Array:
        """The cross-entropy of each text's tokens under one distribution, which comes from its mean state.

        The logits are cosines with the embedding table. They are bounded, so the states and the table must use all of
        their directions to tell the tokens apart. With plain dot products, both stay in a few directions.
        """
        segments, labels = inputs["segments"], inputs["bag_labels"]
        rows = len(segments)
        projection = model.projection()
        slots = np.zeros((rows, self.bags))  # Pooling reads only its shape.
        means = pooled_states(hidden, {"segments": segments, "sequence": slots}, "mean")

        bias = jax.lax.stop_gradient(projection.bias)  # It holds the tokens' frequencies, so rare tokens count most.
        cosines = Projection(unit(projection.table), bias, projection.vocab_size, projection.dtype)
        features = BAG_SCALE * unit(means).reshape(rows * self.bags, self.model.width)
        text_of_token = self.bags * jnp.arange(rows)[:, None] + jnp.clip(segments - 1, 0, self.bags - 1)
        log_probabilities = cosines.log_probabilities(features, text_of_token, labels.clip(0))
        return -jnp.where(labels >= 0, log_probabilities, 0).sum()

    def metrics(self, totals: Totals) -> dict[str, float]:
        metrics = super().metrics(totals)
        terms = terms_of(totals)
        if len(terms) > 1:
            for term in terms:
                metrics[_LOSS_NAMES[term]] = ratio(totals[f"loss/{term}"], totals[f"weight/{term}"])
        return metrics

    def _kept_positions(self) -> int | None:
        """How many positions the last layer computes. None means all."""
        return None if self.bags else self.max_selected(self.config)

    def flops_per_row(self) -> float:
        selected = self.max_selected(self.config)
        stack = stack_flops(self.model, self.length, self._kept_positions())
        bags = 2 * self.bags * self.model.width * self.model.vocab_size
        flops = TRAINING_PASSES * (stack + token_head_flops(self.model, selected) + bags)
        if self.teacher:
            flops += self.teacher_flops() + token_head_flops(self.teacher.config, selected)
        return flops

    def attention_flops_per_row(self) -> float:
        return TRAINING_PASSES * global_attention_flops(self.model, self.length, self._kept_positions())


def _groups(config: MaskingConfig, key: Array, row: Batch) -> Array | None:
    """Ids `[length]` of the tokens that are selected together: whole words, or spans of geometric length."""
    if not config.whole_words and config.mean_span == 1:
        return None
    may_begin = row["word_starts"] if config.whole_words else jnp.ones_like(row["tokens"], bool)
    return span_ids(key, config.mean_span, may_begin, must_begin=changes(row["segments"]))
