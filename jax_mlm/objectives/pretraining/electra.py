"""ELECTRA (Clark et al., 2020): a generator fills the masked positions, and a discriminator finds what it changed."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jax_mlm.losses import label_scores, replaced_token_loss
from jax_mlm.masking.replace import replace_tokens
from jax_mlm.metrics import ratio
from jax_mlm.models import Builder, DetectorHead, Embeddings, Heads, ModelConfig, Pretrained, TokenHead, make_stack
from jax_mlm.models.flops import TRAINING_PASSES, global_attention_flops, stack_flops, token_head_flops
from jax_mlm.models.model_def import Params, renamed, without
from jax_mlm.models.projection import Projection, in_chunks
from jax_mlm.objectives.base import Arrays, Totals
from jax_mlm.objectives.pretraining.masked import EVALUATION_RATE, Masking, MaskingConfig
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch, fold
from jax_mlm.utils import require, require_at_least

# The AUC comes from histograms of the logits, which add up over batches and devices.
AUC_BINS = 1024
AUC_RANGE = 16.0  # The bins cover the logits from minus this to this.
GENERATOR_SIZES = ("layers", "width", "heads", "mlp_width")


@dataclass(frozen=True)
class ElectraConfig(MaskingConfig):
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
        require_at_least(self, 1, *ElectraObjective.size_keys)
        require_at_least(self, 0, "discriminator_weight", "temperature")

    def generator(self, model: ModelConfig) -> ModelConfig:
        """The generator has the discriminator's architecture. By default it is as deep, and a quarter as wide."""
        width = self.generator_width or max(model.width // 4, 1)
        heads = self.generator_heads or max(model.heads * width // model.width, 1)
        require(width % heads == 0, f"generator_width ({width}) must be a multiple of generator_heads ({heads})")
        mlp_width = self.generator_mlp_width or max(model.mlp_width * width // model.width, 1)
        return replace(
            model,
            layers=self.generator_layers or model.layers,
            width=width,
            heads=heads,
            head_size=None,
            mlp_width=mlp_width,
            embedding_width=model.table_width,
        )


class ElectraPair(nnx.Module):
    """The generator and the discriminator. The pair owns the shared embeddings, so no parameter has two names.

    With `disentangled`, the discriminator reads the shared embeddings without training them, and adds its own
    correction, which starts at 0 (He et al., 2021, arXiv:2111.09543).
    """

    def __init__(self, build: Builder, generator: ModelConfig, disentangled: bool) -> None:
        self.embeddings = Embeddings(build)
        self.encoder = make_stack(build)
        self.detector = DetectorHead(build)
        generator_build = replace(build, config=generator)
        self.generator = make_stack(generator_build)
        self.token_head = TokenHead(generator_build)
        self.embedding_delta = jax.tree.map(jnp.zeros_like, Embeddings(build)) if disentangled else None

    def propose(self, tokens: Array, segments: Array, keep: Array, keys: Array | None) -> Array:
        """The generator's features `[rows, K, embedding width]` at `keep [rows, K]`, which `projection` scores."""
        hidden = self.generator(self.embeddings(tokens, segments), segments, keys, keep=keep)
        return self.token_head(hidden)

    def projection(self) -> Projection:
        return self.token_head.projection(self.embeddings.tokens[...])

    def detect(self, tokens: Array, segments: Array, keys: Array | None) -> Array:
        """The discriminator's logits `[rows, length]`."""
        embeddings = self.embeddings
        if self.embedding_delta is not None:
            graph, shared = nnx.split(embeddings)
            corrected = jax.tree.map(jnp.add, jax.lax.stop_gradient(shared), nnx.state(self.embedding_delta))
            embeddings = nnx.merge(graph, corrected)
        hidden = self.encoder(embeddings(tokens, segments), segments, keys)
        return self.detector(hidden)


@register_objective("electra")
class ElectraObjective(Masking):
    Config = ElectraConfig
    scored_term = "replaced"
    text_loss = "generator_loss"
    size_keys = tuple(f"generator_{name}" for name in GENERATOR_SIZES)

    def setup(self) -> None:
        self.generator = self.config.generator(self.model)
        self.coefficients = {"replaced": self.config.discriminator_weight}
        self.evaluation = MaskingConfig(
            EVALUATION_RATE, mask_prob=self.config.mask_prob, random_prob=self.config.random_prob
        )

    def build(self, build: Builder) -> Any:
        return ElectraPair(build, self.generator, self.config.disentangled)

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        inputs, weights = super().prepare(keys, batch, progress)
        return inputs, weights | {"replaced": batch["segments"] > 0}

    def losses(self, model: Any, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        tokens, segments = inputs["tokens"], inputs["segments"]
        keep = inputs["keep"]  # The masked positions, `[rows, K]`.
        labels = inputs["text_labels"]
        dropout_keys = keys if training else None
        real = segments > 0
        projection = model.projection()

        def fill_row(key: Array, tokens: Array, labels: Array, logits: Array, keep: Array) -> tuple[Array, Array]:
            return replace_tokens(key, tokens, labels, logits, positions=keep, temperature=self.config.temperature)

        def score_and_fill(
            features: Array, keys: Array, tokens: Array, labels: Array, keep: Array
        ) -> tuple[Array, ...]:
            logits = projection.padded_logits(features)
            losses, correct, _ = label_scores(logits, labels)
            filled, replaced = jax.vmap(fill_row)(keys, tokens, labels, logits, keep)
            return losses, correct, filled, replaced

        features = model.propose(tokens, segments, keep, fold(dropout_keys, 0))
        sample_keys = fold(keys, 1)
        token_losses, correct, filled, replaced = in_chunks(score_and_fill, features, sample_keys, tokens, labels, keep)
        logits = model.detect(filled, segments, fold(dropout_keys, 2))

        losses = {
            "tokens": token_losses.sum(),
            "replaced": replaced_token_loss(logits, replaced, real, reduction="sum"),
        }
        return losses, {"accuracy": correct.sum(), "histogram": _histogram(logits, replaced, real)}

    def flops_per_row(self) -> float:
        selected = self.max_selected(self.config)
        generator = stack_flops(self.generator, self.length, selected) + token_head_flops(self.generator, selected)
        detector = 2 * self.length * self.model.width * (self.model.width + 1)
        return TRAINING_PASSES * (generator + stack_flops(self.model, self.length) + detector)

    def attention_flops_per_row(self) -> float:
        generator = global_attention_flops(self.generator, self.length, self.max_selected(self.config))
        return super().attention_flops_per_row() + TRAINING_PASSES * generator

    def metrics(self, totals: Totals) -> dict[str, float]:
        original, replaced = totals["sum/histogram"]
        # The upper half of the bins holds the logits that say "replaced".
        false_alarms = original[AUC_BINS // 2 :].sum()
        hits = replaced[AUC_BINS // 2 :].sum()
        outranked = np.cumsum(original) - original / 2  # A tie counts half.
        return {
            "accuracy": ratio(totals["sum/accuracy"], totals["weight/tokens"]),
            "generator_loss": ratio(totals["loss/tokens"], totals["weight/tokens"]),
            "discriminator_loss": ratio(totals["loss/replaced"], totals["weight/replaced"]),
            "replaced_share": ratio(replaced.sum(), totals["weight/replaced"]),
            "precision": ratio(hits, hits + false_alarms),
            "recall": ratio(hits, replaced.sum()),
            "auc": ratio((replaced * outranked).sum(), replaced.sum() * original.sum()),
        }

    @classmethod
    def run_keys(cls) -> set[str]:
        return super().run_keys() | {"init_generator"}

    @classmethod
    def continues(cls, model: Pretrained) -> bool:
        return model.generator is not None

    @classmethod
    def inherited_settings(cls, model: Pretrained, given: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().inherited_settings(model, given)
        generator = model.generator
        if generator is None:
            return settings
        require(generator.heads.tokens, f"{generator.name} cannot be a generator, because it has no token head")
        same_tokens = generator.tokenizer.backend.get_vocab() == model.tokenizer.backend.get_vocab()
        require(same_tokens, f"{generator.name} and {model.name} have different vocabularies")
        embeddings = _embeddings(model.params)
        if not all(np.array_equal(value, generator.params.get(name, ())) for name, value in embeddings.items()):
            settings["disentangled"] = True  # That is the only way to keep both sets of embeddings.
        return settings | {f"generator_{name}": getattr(generator.config, name) for name in GENERATOR_SIZES}

    def starting_params(self, model: Pretrained) -> Params:
        params = without(super().starting_params(model), "token_head")  # Only the generator has a token head.
        if model.generator is None:
            return params
        params |= renamed(model.generator.params, encoder="generator", token_head="token_head")
        if self.config.disentangled:
            embeddings = _embeddings(model.params)
            shared = _embeddings(model.generator.params)
            same_shapes = jax.tree.map(np.shape, embeddings) == jax.tree.map(np.shape, shared)
            require(same_shapes, "the generator's embeddings must have the same shapes as the discriminator's")
            delta = jax.tree.map(np.subtract, embeddings, shared)
            params |= shared | renamed(delta, embeddings="embedding_delta")
        return params

    @classmethod
    def to_pretrained(cls, config: ElectraConfig, model: Pretrained) -> Pretrained:
        """The discriminator is the model, and the generator goes with it as a second, plain encoder."""
        shared = _embeddings(model.params)
        generator_params = shared | renamed(model.params, generator="encoder", token_head="token_head")
        generator = replace(model, config=config.generator(model.config), params=generator_params)

        delta = renamed(model.params, embedding_delta="embeddings")
        embeddings = jax.tree.map(operator.add, shared, delta) if delta else shared
        params = embeddings | renamed(model.params, encoder="encoder", detector="detector")
        return replace(model, heads=Heads(detector=True), params=params, generator=generator)


def _histogram(logits: Array, replaced: Array, real: Array) -> Array:
    """`[2, AUC_BINS]`: counts of the logits at the original tokens, and at the replaced ones."""
    bins = jnp.floor((logits / AUC_RANGE + 1) * (AUC_BINS / 2))
    bins = jnp.clip(bins, 0, AUC_BINS - 1).astype(jnp.int32)
    return jnp.zeros((2, AUC_BINS)).at[replaced.astype(jnp.int32), bins].add(real)


def _embeddings(params: Params) -> Params:
    return renamed(params, embeddings="embeddings")
