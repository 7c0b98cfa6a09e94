"""A user's own Flax module in place of the transformer layers."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_mlm.models.attention import dropout
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.layers import Builder, Keys, Linear, take
from jax_mlm.models.stack import Stack
from jax_mlm.text.batch import fold
from jax_mlm.utils import check_config_class, require

ENCODERS: dict[str, Any] = {}
Module = TypeVar("Module", bound=type[nnx.Module])


def register_encoder(name: str) -> Callable[[Module], Module]:
    """A class decorator that makes an NNX module available as `model.encoder=NAME`.

    The module is built as `cls(config, rngs)` and called as `module(x, segments, keys)`. It maps embeddings
    `[rows, length, width]` to hidden states of the same shape. `segments [rows, length]` numbers the texts in each
    row, which must not see each other. `keys [rows]` are for dropout, and None outside training.

    If the class has a dataclass `Config` that extends `ModelConfig`, its fields become keys of the `model` section.
    """

    def register(cls: Module) -> Module:
        require(issubclass(cls, nnx.Module), f"{cls.__name__} must be a subclass of flax.nnx.Module")
        check_config_class(cls, ModelConfig)
        ENCODERS[name] = cls
        return cls

    return register


class CustomStack(nnx.Module):
    """Gives a registered encoder the interface of `Stack`."""

    def __init__(self, build: Builder) -> None:
        config = build.config
        self.remat = build.execution.remat
        self.dropout = config.dropout
        require(config.encoder in ENCODERS, f"no encoder is registered as {config.encoder!r}")
        projected = config.table_width != config.width
        self.projection = Linear(build, config.table_width, config.width) if projected else None
        self.module = ENCODERS[str(config.encoder)](config, build.rngs)

    def __call__(
        self, x: Array, segments: Array, keys: Keys = None, *, keep: Array | None = None, all_layers: bool = False
    ) -> Array:
        require(not all_layers, "a custom encoder gives only its last states, so it has no all_layers")
        x = dropout(x, self.dropout, fold(keys, 0))
        if self.projection is not None:
            x = self.projection(x).astype(jnp.float32)
        run = jax.checkpoint(self.module.__call__) if self.remat else self.module
        hidden = run(x, segments, fold(keys, 1))
        require(hidden.shape == x.shape, f"{type(self.module).__name__} must return {x.shape}, not {hidden.shape}")
        if keep is not None:
            hidden = take(hidden, keep)
        return hidden.astype(jnp.float32)


def make_stack(build: Builder) -> Stack | CustomStack:
    return CustomStack(build) if build.config.encoder else Stack(build)
