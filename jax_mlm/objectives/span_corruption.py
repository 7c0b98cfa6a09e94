"""T5's objective: the decoder writes out the spans that were cut from the encoder's input."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_mlm.batch import Batch, RowLayout, Vocabulary
from jax_mlm.errors import require, require_at_least
from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.masking.spans import corrupt_spans, span_counts, span_lengths
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.flops import seq2seq_flops
from jax_mlm.models.layers import Builder
from jax_mlm.models.seq2seq import EncoderDecoder
from jax_mlm.objectives.base import Arrays, Objective
from jax_mlm.scoring import ratio


@dataclass(frozen=True)
class SpanCorruptionConfig:
    kind: Literal["span_corruption"] = "span_corruption"
    rate: float = 0.15
    mean_span: float = 3.0

    def __post_init__(self) -> None:
        require(0 < self.rate < 1, f"rate must be above 0 and below 1, got {self.rate}")
        require_at_least(self, 1, "mean_span")


class SpanCorruptionObjective(Objective):
    text_loss = "span_loss"

    def __init__(self, config: SpanCorruptionConfig, model: ModelConfig, vocabulary: Vocabulary, length: int) -> None:
        super().__init__(model, vocabulary, length)
        require(model.decoder_layers, "span corruption needs model.decoder_layers; start from t5_tiny or t5_base")
        raw_length, self.target_length = span_lengths(length, rate=config.rate, mean_span=config.mean_span)
        spans = span_counts(raw_length, config.rate, config.mean_span)[1]
        require(
            spans <= len(vocabulary.sentinels),
            f"a row has {spans} spans, but the tokenizer has {len(vocabulary.sentinels)} sentinels "
            "(<extra_id_0>, ...): lower data.length or objective.rate, or raise objective.mean_span",
        )
        self.config = config
        self.layout = RowLayout(raw_length, vocabulary.pad, separator=vocabulary.eos)

    def build(self, build: Builder) -> EncoderDecoder:
        return EncoderDecoder(build)

    def prepare(self, keys: jax.Array, batch: Batch, progress: jax.Array | None) -> tuple[Arrays, Arrays]:
        pad, eos, sentinels = self.vocabulary.pad, self.vocabulary.eos, self.vocabulary.sentinels
        assert eos is not None
        rate, mean_span = self.config.rate, self.config.mean_span
        corrupt = partial(corrupt_spans, sentinel_ids=sentinels, eos_id=eos, pad_id=pad, rate=rate, mean_span=mean_span)
        tokens, targets = jax.vmap(corrupt)(keys, batch["tokens"])
        inputs = {
            "tokens": tokens,
            "segments": (tokens != pad).astype(jnp.int32),
            "previous": jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=pad),
            "labels": jnp.where(targets == pad, IGNORE_INDEX, targets),
            "text_labels": jnp.where(jnp.isin(targets, jnp.array([pad, eos, *sentinels])), IGNORE_INDEX, targets),
        }
        return inputs, {"tokens": targets != pad}

    def losses(self, model: EncoderDecoder, inputs: Arrays, keys: jax.Array, training: bool) -> tuple[Arrays, Arrays]:
        dropout_keys, in_span = keys if training else None, inputs["text_labels"] != IGNORE_INDEX
        encoded = model(inputs["tokens"], inputs["segments"], keys=dropout_keys)
        hidden = model.decode(encoded, inputs["segments"], inputs["previous"], keys=dropout_keys)
        total, losses, right = model.projection().score(hidden, inputs["labels"])
        spans = {"right": (right & in_span).sum(), "span_loss": (losses * in_span).sum(), "span_tokens": in_span.sum()}
        return {"tokens": total}, spans

    def flops_per_row(self) -> float:
        return 3 * seq2seq_flops(self.model, self.length, self.target_length)

    def summarise(self, totals: dict[str, Any]) -> dict[str, float]:
        count = totals["span_tokens"]
        return {"accuracy": ratio(totals["right"], count), "span_loss": ratio(totals["span_loss"], count)}
