"""Span corruption (Raffel et al., 2020): the decoder writes the spans that were cut from the encoder's input."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.masking.spans import corrupt_spans, span_counts, span_lengths
from jax_mlm.metrics import ratio
from jax_mlm.models import EncoderDecoder
from jax_mlm.models.flops import TRAINING_PASSES, encoder_decoder_flops
from jax_mlm.objectives.base import Arrays, Objective, ObjectiveConfig, Totals
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch, RowLayout
from jax_mlm.utils import InputError, require, require_at_least


@dataclass(frozen=True)
class SpanCorruptionConfig(ObjectiveConfig):
    rate: float = 0.15
    mean_span: float = 3.0

    def __post_init__(self) -> None:
        require(0 < self.rate < 1, f"rate must be above 0 and below 1, got {self.rate}")
        require_at_least(self, 1, "mean_span")


@register_objective("span_corruption")
class SpanCorruptionObjective(Objective):
    Config = SpanCorruptionConfig
    token_head = False
    needs_decoder = True
    needs_token = "eos"
    text_loss = "span_loss"  # The loss without the sentinels and the end token, which are easy to predict.

    def setup(self) -> None:
        config = self.config
        vocabulary = self.vocabulary
        raw_length, self.target_length = span_lengths(self.length, rate=config.rate, mean_span=config.mean_span)
        _, spans = span_counts(raw_length, config.rate, config.mean_span)
        sentinels = len(vocabulary.sentinels)
        if spans > sentinels:
            advice = "lower data.length or objective.rate, or raise objective.mean_span"
            raise InputError(f"a row has {spans} spans, but the tokenizer has {sentinels} sentinels: {advice}")
        self.layout = RowLayout(raw_length, vocabulary.pad, separator=vocabulary.eos)

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        pad = self.vocabulary.pad
        eos = self.vocabulary.eos
        sentinels = self.vocabulary.sentinels
        assert eos is not None
        corrupt = partial(
            corrupt_spans,
            sentinel_ids=sentinels,
            eos_id=eos,
            pad_id=pad,
            rate=self.config.rate,
            mean_span=self.config.mean_span,
        )
        tokens, targets = jax.vmap(corrupt)(keys, batch["tokens"])
        inputs = {
            "tokens": tokens,
            "segments": (tokens != pad).astype(jnp.int32),
            "previous": jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=pad),
            "labels": jnp.where(targets == pad, IGNORE_INDEX, targets),
            "text_labels": jnp.where(jnp.isin(targets, jnp.array([pad, eos, *sentinels])), IGNORE_INDEX, targets),
        }
        return inputs, {"tokens": targets != pad}

    def losses(self, model: EncoderDecoder, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        scores = model.score(inputs, inputs["labels"], keys if training else None)
        in_span = inputs["text_labels"] != IGNORE_INDEX
        statistics = {
            "accuracy": (scores.correct * in_span).sum(),
            "span_loss": (scores.losses * in_span).sum(),
            "count": in_span.sum(),
        }
        return {"tokens": scores.total}, statistics

    def flops_per_row(self) -> float:
        return TRAINING_PASSES * encoder_decoder_flops(self.model, self.length, self.target_length)

    def metrics(self, totals: Totals) -> dict[str, float]:
        return {name: ratio(totals[f"sum/{name}"], totals["sum/count"]) for name in ("accuracy", "span_loss")}
