"""ELECTRA: a generator fills the selected positions, and a discriminator finds what it changed."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_mlm.batch import Batch, Vocabulary, fold
from jax_mlm.errors import require, require_at_least
from jax_mlm.losses import replaced_token_loss
from jax_mlm.masking.replace import replace_tokens
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.electra import ElectraPair
from jax_mlm.models.flops import stack_flops, token_head_flops
from jax_mlm.models.layers import Builder
from jax_mlm.models.projection import label_scores
from jax_mlm.objectives.base import Arrays
from jax_mlm.objectives.masked import EVALUATION_RATE, MaskedObjective, Masking
from jax_mlm.scoring import ratio

# The AUC comes from histograms of the logits, which add up over batches and devices.
AUC_BINS = 1024
AUC_RANGE = 16.0


@dataclass(frozen=True)
class ElectraConfig(Masking):
    kind: Literal["electra"] = "electra"
    mask_prob: float = 0.85
    random_prob: float = 0.0
    generator_layers: int | None = None
    generator_width: int | None = None
    generator_heads: int | None = None
    generator_mlp_width: int | None = None
    discriminator_weight: float = 50.0
    temperature: float = 1.0
    disentangled: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "generator_layers", "generator_width", "generator_heads", "generator_mlp_width")
        require_at_least(self, 0, "discriminator_weight", "temperature")

    def generator(self, model: ModelConfig) -> ModelConfig:
        """The discriminator's architecture, by default at the same depth and a quarter of the width."""
        width = self.generator_width or max(model.width // 4, 1)
        heads = self.generator_heads or max(model.heads * width // model.width, 1)
        require(width % heads == 0, f"generator_width ({width}) must be a multiple of generator_heads ({heads})")
        return replace(
            model,
            layers=self.generator_layers or model.layers,
            width=width,
            embedding_width=model.table_width,
            heads=heads,
            head_size=None,
            mlp_width=self.generator_mlp_width or max(model.mlp_width * width // model.width, 1),
        )


class ElectraObjective(MaskedObjective):
    scored_term = "replaced"
    text_loss = "generator_loss"
    config: ElectraConfig

    def __init__(self, config: ElectraConfig, model: ModelConfig, vocabulary: Vocabulary, length: int) -> None:
        super().__init__(config, model, vocabulary, length)
        self.generator = config.generator(model)
        self.coefficients["replaced"] = config.discriminator_weight
        self.evaluation = Masking(EVALUATION_RATE, None, config.mask_prob, config.random_prob)

    def build(self, build: Builder) -> Any:
        return ElectraPair(build, self.generator, self.config.disentangled)

    def prepare(self, keys: jax.Array, batch: Batch, progress: jax.Array | None) -> tuple[Arrays, Arrays]:
        inputs, weights = super().prepare(keys, batch, progress)
        return inputs, weights | {"replaced": batch["segments"] > 0}

    def losses(self, model: Any, inputs: Arrays, keys: jax.Array, training: bool) -> tuple[Arrays, Arrays]:
        tokens, segments, labels, keep = (inputs[name] for name in ("tokens", "segments", "text_labels", "keep"))
        dropout_keys, real = keys if training else None, segments > 0

        def sample(key: jax.Array, *row: jax.Array) -> tuple[jax.Array, jax.Array]:
            return replace_tokens(key, *row[:3], positions=row[3], temperature=self.config.temperature)

        proposals = model.propose(tokens, segments, keep, fold(dropout_keys, 0))
        token_losses, right, _ = label_scores(proposals, labels)
        corrupted, replaced = jax.vmap(sample)(fold(keys, 1), tokens, labels, proposals, keep)
        logits = model.detect(corrupted, segments, fold(dropout_keys, 2))
        bins = jnp.clip(jnp.floor((logits / AUC_RANGE + 1) * (AUC_BINS / 2)), 0, AUC_BINS - 1).astype(jnp.int32)
        histogram = jnp.zeros((2, AUC_BINS)).at[replaced.astype(jnp.int32), bins].add(real)
        losses = {
            "tokens": token_losses.sum(),
            "replaced": replaced_token_loss(logits, replaced, real, reduction="sum"),
        }
        return losses, {"right": right.sum(), "histogram": histogram}

    def flops_per_row(self) -> float:
        slots, width = self.slots(self.config), self.model.width
        generator = stack_flops(self.generator, self.length, slots) + token_head_flops(self.generator, slots)
        return 3 * (generator + stack_flops(self.model, self.length) + 2 * self.length * width * (width + 1))

    def summarise(self, totals: dict[str, Any]) -> dict[str, float]:
        original, replaced = totals["histogram"]
        false_alarms, found = totals["histogram"][:, AUC_BINS // 2 :].sum(-1)
        outranked = np.cumsum(original) - original / 2  # A tie counts half.
        return super().summarise(totals) | {
            "generator_loss": ratio(totals["loss/tokens"], totals["weight/tokens"]),
            "discriminator_loss": ratio(totals["loss/replaced"], totals["weight/replaced"]),
            "replaced_share": ratio(replaced.sum(), totals["weight/replaced"]),
            "precision": ratio(found, found + false_alarms),
            "recall": ratio(found, replaced.sum()),
            "auc": ratio((replaced * outranked).sum(), replaced.sum() * original.sum()),
        }
