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
from jax_mlm.models.flops import global_attention_flops, stack_flops, token_head_flops
from jax_mlm.models.model_def import Params, renamed, without
from jax_mlm.models.projection import Projection, in_chunks
from jax_mlm.objectives.base import Arrays, Totals
from jax_mlm.objectives.pretraining.masked import EVALUATION_RATE, Masking, MaskingConfig
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch, fold
from jax_mlm.utils import require, require_at_least

# The AUC comes from histograms of the logits, which add up over batches and devices.
AUC_BINS = 1024
AUC_RANGE = 16.0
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
        sizes = replace(model, width=width, heads=heads, head_size=None, embedding_width=model.table_width)
        return replace(sizes, layers=self.generator_layers or model.layers, mlp_width=mlp_width)


class ElectraPair(nnx.Module):
    """The generator and the discriminator. The pair owns the shared embeddings, so no parameter has two names.

    With `disentangled`, the discriminator reads the shared embeddings without training them, and adds its own
    correction, which starts at 0 (He et al., 2021, arXiv:2111.09543).
    """

    def __init__(self, build: Builder, generator: ModelConfig, disentangled: bool) -> None:
        self.embeddings, self.encoder, self.detector = Embeddings(build), make_stack(build), DetectorHead(build)
        small = replace(build, config=generator)
        self.generator, self.token_head = make_stack(small), TokenHead(small)
        self.embedding_delta = jax.tree.map(jnp.zeros_like, Embeddings(build)) if disentangled else None

    def propose(self, tokens: Array, segments: Array, keep: Array, keys: Array | None) -> Array:
        """The generator's features `[rows, K, embedding width]` at `keep [rows, K]`, which `projection` scores."""
        return self.token_head(self.generator(self.embeddings(tokens, segments), segments, keys, keep=keep))

    def projection(self) -> Projection:
        return self.token_head.projection(self.embeddings.tokens[...])

    def detect(self, tokens: Array, segments: Array, keys: Array | None) -> Array:
        """The discriminator's logits `[rows, length]`."""
        embeddings = self.embeddings
        if self.embedding_delta is not None:
            graph, shared = nnx.split(embeddings)
            own = jax.tree.map(jnp.add, jax.lax.stop_gradient(shared), nnx.state(self.embedding_delta))
            embeddings = nnx.merge(graph, own)
        return self.detector(self.encoder(embeddings(tokens, segments), segments, keys))


@register_objective("electra")
class ElectraObjective(Masking):
    Config = ElectraConfig
    scored_term, text_loss = "replaced", "generator_loss"
    size_keys = tuple(f"generator_{name}" for name in GENERATOR_SIZES)

    def setup(self) -> None:
        self.generator = self.config.generator(self.model)
        self.coefficients = {"replaced": self.config.discriminator_weight}
        self.evaluation = MaskingConfig(EVALUATION_RATE, None, self.config.mask_prob, self.config.random_prob)

    def build(self, build: Builder) -> Any:
        return ElectraPair(build, self.generator, self.config.disentangled)

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        inputs, weights = super().prepare(keys, batch, progress)
        return inputs, weights | {"replaced": batch["segments"] > 0}

    def losses(self, model: Any, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        tokens, segments, labels, keep = (inputs[name] for name in ("tokens", "segments", "text_labels", "keep"))
        dropout_keys, real = keys if training else None, segments > 0

        def sample(key: Array, *row: Array) -> tuple[Array, Array]:
            return replace_tokens(key, *row[:3], positions=row[3], temperature=self.config.temperature)

        projection = model.projection()

        def fill(features: Array, keys: Array, tokens: Array, labels: Array, keep: Array) -> tuple[Array, ...]:
            proposals = projection.padded_logits(features)
            return *label_scores(proposals, labels)[:2], *jax.vmap(sample)(keys, tokens, labels, proposals, keep)

        features = model.propose(tokens, segments, keep, fold(dropout_keys, 0))
        token_losses, right, corrupted, replaced = in_chunks(fill, features, fold(keys, 1), tokens, labels, keep)
        logits = model.detect(corrupted, segments, fold(dropout_keys, 2))
        bins = jnp.clip(jnp.floor((logits / AUC_RANGE + 1) * (AUC_BINS / 2)), 0, AUC_BINS - 1).astype(jnp.int32)
        histogram = jnp.zeros((2, AUC_BINS)).at[replaced.astype(jnp.int32), bins].add(real)
        detection = replaced_token_loss(logits, replaced, real, reduction="sum")
        return {"tokens": token_losses.sum(), "replaced": detection}, {"accuracy": right.sum(), "histogram": histogram}

    def flops_per_row(self) -> float:
        selected, width = self.max_selected(self.config), self.model.width
        generator = stack_flops(self.generator, self.length, selected) + token_head_flops(self.generator, selected)
        return 3 * (generator + stack_flops(self.model, self.length) + 2 * self.length * width * (width + 1))

    def attention_flops_per_row(self) -> float:
        generator = global_attention_flops(self.generator, self.length, self.max_selected(self.config))
        return super().attention_flops_per_row() + 3 * generator

    def metrics(self, totals: Totals) -> dict[str, float]:
        original, replaced = totals["sum/histogram"]
        false_alarms, found = totals["sum/histogram"][:, AUC_BINS // 2 :].sum(-1)
        outranked = np.cumsum(original) - original / 2  # A tie counts half.
        return {
            "accuracy": ratio(totals["sum/accuracy"], totals["weight/tokens"]),
            "generator_loss": ratio(totals["loss/tokens"], totals["weight/tokens"]),
            "discriminator_loss": ratio(totals["loss/replaced"], totals["weight/replaced"]),
            "replaced_share": ratio(replaced.sum(), totals["weight/replaced"]),
            "precision": ratio(found, found + false_alarms),
            "recall": ratio(found, replaced.sum()),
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
        if (generator := model.generator) is None:
            return settings
        require(generator.heads.tokens, f"{generator.name} cannot be a generator, because it has no token head")
        same_tokens = generator.tokenizer.backend.get_vocab() == model.tokenizer.backend.get_vocab()
        require(same_tokens, f"{generator.name} and {model.name} have different vocabularies")
        own, shared = _embeddings(model.params), _embeddings(generator.params)
        if not all(np.array_equal(own[name], shared.get(name, ())) for name in own):
            settings["disentangled"] = True  # That is the only way to keep both sets of embeddings.
        return settings | {f"generator_{name}": getattr(generator.config, name) for name in GENERATOR_SIZES}

    def starting_params(self, model: Pretrained) -> Params:
        params = without(super().starting_params(model), "token_head")  # Only the generator has a token head.
        if model.generator is None:
            return params
        params |= renamed(model.generator.params, encoder="generator", token_head="token_head")
        if self.config.disentangled:
            own, shared = _embeddings(model.params), _embeddings(model.generator.params)
            fit = jax.tree.map(np.shape, own) == jax.tree.map(np.shape, shared)
            require(fit, "the generator's embeddings must have the same shapes as the discriminator's")
            params |= shared | renamed(jax.tree.map(np.subtract, own, shared), embeddings="embedding_delta")
        return params

    @classmethod
    def to_pretrained(cls, config: ElectraConfig, model: Pretrained) -> Pretrained:
        """The discriminator is the model, and the generator goes with it as a second, plain encoder."""
        shared, delta = _embeddings(model.params), renamed(model.params, embedding_delta="embeddings")
        generator = shared | renamed(model.params, generator="encoder", token_head="token_head")
        own = jax.tree.map(operator.add, shared, delta) if delta else shared
        discriminator = own | renamed(model.params, encoder="encoder", detector="detector")
        small = replace(model, config=config.generator(model.config), params=generator)
        return replace(model, heads=Heads(detector=True), params=discriminator, generator=small)


def _embeddings(params: Params) -> Params:
    return renamed(params, embeddings="embeddings")
