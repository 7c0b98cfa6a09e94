"""The encoder with its heads."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jax_mlm.models.config import ModelConfig
from jax_mlm.models.custom import make_stack
from jax_mlm.models.heads import ClassifierConfig, ClassifierHead, DenseConfig, DenseHead, DetectorHead, TokenHead
from jax_mlm.models.layers import Builder, Keys
from jax_mlm.models.projection import Projection, Scores
from jax_mlm.models.stack import Embeddings
from jax_mlm.utils import require


@dataclass(frozen=True)
class Heads:
    """Which heads an encoder has. `custom` makes an objective's own head, which becomes the attribute `head`."""

    tokens: bool = False
    detector: bool = False
    classifier: ClassifierConfig | None = None
    # Comparisons ask only which of Hugging Face's heads a model has, so they leave these two out.
    custom: Callable[[ModelConfig, nnx.Rngs], nnx.Module | None] | None = field(default=None, compare=False)
    dense: tuple[DenseConfig, ...] = field(default=(), compare=False)  # The layers after an embedding model's pooling.


class Encoder(nnx.Module):
    def __init__(self, build: Builder, heads: Heads) -> None:
        self.config = build.config
        self.embeddings = Embeddings(build)
        self.encoder = make_stack(build)
        if heads.tokens:
            self.token_head = TokenHead(build)
        if heads.detector:
            self.detector = DetectorHead(build)
        if heads.classifier:
            self.classifier = ClassifierHead(build, heads.classifier)
        if heads.dense:
            self.dense = nnx.List(DenseHead(build, config) for config in heads.dense)
        head = heads.custom(build.config, build.rngs) if heads.custom else None
        if head is not None:
            self.head = head

    def __call__(
        self,
        tokens: Array,
        segments: ArrayLike | None = None,
        *,
        types: Array | None = None,
        keys: Keys = None,
        keep: Array | None = None,
        all_layers: bool = False,
    ) -> Array:
        """Float32 hidden states `[rows, length, width]`.

        Args:
            tokens: `[rows, length]` ids.
            segments: `[rows, length]`: 0 at padding and 1, 2, ... for the texts in a row, so an attention
                mask will do. Without it, each row is one text with no padding.
            types: `[rows, length]` token types, for a model that has them.
            keys: `[rows]` PRNG keys, which turn dropout on.
            keep: `[rows, K]` positions; the result is then `[rows, K, width]`, for less work.
            all_layers: the result is then `[layers + 1, rows, length, width]`: the embeddings, and each layer's
                output, as transformers' `hidden_states`. Only the last has been through any final norm.
        """
        segments = jnp.ones_like(tokens, jnp.int32) if segments is None else jnp.asarray(segments, jnp.int32)
        return self.encoder(self.embeddings(tokens, segments, types), segments, keys, keep=keep, all_layers=all_layers)

    def logits(self, hidden: Array) -> Array:
        """Float32 `[..., vocabulary]` from hidden states `[..., width]`."""
        return self.projection().logits(self.token_head(hidden))

    def score(self, hidden: Array, labels: Array) -> Scores:
        """The cross-entropy of `logits(hidden)` at `labels [...]`, computed without holding all the logits."""
        return self.projection().score(self.token_head(hidden), labels)

    def projection(self) -> Projection:
        require(hasattr(self, "token_head"), "this model has no token head, so it cannot predict tokens")
        table = self.embeddings.tokens[...]  # The index takes the array out of its NNX variable.
        return self.token_head.projection(table)
