"""What a model is (`ModelConfig`), and how it is run (`Execution`)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.models.attention import Attend, xla_attention
from jax_mlm.models.positions import rotary_frequencies, rotate
from jax_mlm.utils import InputError, require, require_at_least

# The vocabulary is padded to this multiple, which suits matrix units and any usual mesh. Checkpoints depend on it.
VOCAB_MULTIPLE = 128


@dataclass(frozen=True)
class ModelConfig:
    """The `model` section of a config. `docs/configuration.md` describes each key."""

    vocab_size: int = 4096
    layers: int = 2
    decoder_layers: int = 0
    width: int = 128
    embedding_width: int | None = None
    heads: int = 2
    head_size: int | None = None
    mlp_width: int = 192
    gated_mlp: bool = True
    activation: Literal["gelu", "gelu_tanh", "relu", "silu"] = "gelu"
    bias: bool = False
    norm: Literal["layer", "rms"] = "layer"
    norm_placement: Literal["pre", "post"] = "pre"
    norm_eps: float = 1e-5
    embedding_norm: bool = True
    dropped_token: int | None = None
    positions: Literal["rotary", "learned", "relative", "disentangled"] = "rotary"
    learned_positions: bool = False
    max_positions: int = 8192
    position_offset: int = 0
    token_types: int = 0
    rotary_base: float = 10_000.0
    local_rotary_base: float = 10_000.0
    rotary_float16: bool = False
    relative_buckets: int = 32
    relative_max_distance: int = 128
    convolution: int = 0
    window: int | None = None
    global_every: int = 3
    causal: bool = False
    scale_attention: bool = True
    tied_output: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0
    init: Literal["fan_in", "local", "fixed", "depth_scaled"] = "fan_in"
    encoder: str | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 1, "vocab_size", "layers", "width", "embedding_width", "heads", "head_size")
        require_at_least(self, 1, "mlp_width", "max_positions", "global_every", "rotary_base")
        require_at_least(self, 1, "local_rotary_base")
        require_at_least(self, 0, "decoder_layers", "position_offset", "token_types", "norm_eps", "dropped_token")
        require_at_least(self, 2, "window")
        require_at_least(self, 4, "relative_buckets")
        require_at_least(self, self.relative_buckets // 2 + 1, "relative_max_distance")
        for name in ("dropout", "attention_dropout"):
            require(0 <= getattr(self, name) < 1, f"{name} must be at least 0 and below 1")
        if not self.head_size and self.width % self.heads:
            raise InputError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.positions == "rotary" and self.head_width % 2:
            raise InputError(f"rotary positions need an even head size, got {self.head_width}")
        require(self.window is None or self.window % 2 == 0, "window spans both sides, so it must be even")
        if self.convolution:
            require(self.convolution > 0 and self.convolution % 2 == 1, "convolution must be 0 or odd")
            require(not self.causal and not self.decoder_layers, "convolution would see later tokens")
        if self.learned_positions:
            require(self.positions != "learned", "learned_positions adds to other positions")
        if self.positions == "disentangled":
            require(self.window is None, "disentangled positions cannot be used with window")
            require_at_least(self, self.relative_buckets // 2 + 2, "relative_max_distance")
        require(not (self.encoder and self.decoder_layers), "a custom encoder cannot have decoder_layers")
        require(self.tied_output or self.decoder_layers, "tied_output=false needs decoder_layers")
        if self.decoder_layers:
            only_relative = self.positions == "relative" and not self.learned_positions
            require(only_relative, "decoder_layers needs positions=relative, and no learned_positions")
            require(self.table_width == self.width, "decoder_layers needs embedding_width equal to width")
            require(self.window is None and not self.causal, "decoder_layers cannot be used with window or causal")

    @property
    def head_width(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def has_position_table(self) -> bool:
        """Whether each position has a learned embedding, so that no text can be longer than `max_positions`."""
        return self.positions == "learned" or self.learned_positions

    @property
    def table_width(self) -> int:
        """The width of the embedding tables."""
        return self.embedding_width or self.width

    @property
    def padded_vocab(self) -> int:
        return math.ceil(self.vocab_size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @property
    def fan_in(self) -> bool:
        """Whether a matrix starts with the standard deviation 1 / sqrt(inputs)."""
        return self.init in ("fan_in", "local")

    def radius(self, layer: int) -> int | None:
        """The radius of a layer's attention window, in tokens. It is None for a global layer."""
        if self.window is None or layer % self.global_every == 0:
            return None
        return self.window // 2

    def base_of(self, layer: int) -> float:
        """A layer's rotary base."""
        return self.rotary_base if self.radius(layer) is None else self.local_rotary_base

    def frequencies(self, base: float) -> np.ndarray:
        """The rotary frequencies `[head size / 2]`. Some released weights were trained with them in float16."""
        frequencies = rotary_frequencies(self.head_width, base)
        return frequencies.astype(np.float16).astype(np.float32) if self.rotary_float16 else frequencies


@dataclass(frozen=True)
class Execution:
    """Choices that change speed and memory, but neither the parameters nor (beyond rounding) the result."""

    dtype: Any = jnp.float32
    attention: Attend = xla_attention
    remat: bool = False
    scan: bool = False
    rotate: Callable[[Array, Array], Array] = rotate
    stream: Any = jnp.float32  # The type of the residual stream.
    join_products: bool = False  # Whether linear layers that read the same input run as one matrix product.
