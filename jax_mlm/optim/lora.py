"""LoRA (Hu et al., 2021, arXiv:2106.09685): a frozen matrix W is trained as W + 2AB, with A and B of a low rank."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jax_mlm.models import LORA_SCALE, Builder, Encoder, Layer, Linear, Params
from jax_mlm.utils import require

ADAPTERS = (".lora_a", ".lora_b")
HEADS = ("classifier", "dense", "detector", "head", "token_head")  # These modules are trained in full.


def with_adapters(make: Callable[[Builder], nnx.Module], rank: int, build: Builder) -> nnx.Module:
    """The model that `make` builds, with adapters on its attention and MLP matrices. Each product AB starts at 0."""
    model = make(build)
    layers = [layer for _, layer in nnx.iter_modules(model) if isinstance(layer, Layer)]
    require(layers, "train.lora_rank needs the built-in encoder. For a custom one, use train.freeze")
    linears: list[Any] = [part for layer in layers for _, part in nnx.iter_modules(layer) if isinstance(part, Linear)]
    for linear in linears:
        inputs, outputs = linear.kernel.shape
        require(rank <= max(inputs, outputs), f"train.lora_rank={rank} is more than the width of the model")
        linear.lora_a = build.normal((inputs, rank), (3 * inputs) ** -0.5)  # As in the authors' code.
        linear.lora_b = nnx.Param(jnp.zeros((rank, outputs), jnp.float32))
    # A small encoder has most of its weights in the token table. The table is adapted unless an output layer shares it.
    if isinstance(model, Encoder) and not hasattr(model, "token_head"):
        entries, width = model.embeddings.tokens.shape
        model.embeddings.lora_a = nnx.Param(jnp.zeros((entries, rank), jnp.float32))
        model.embeddings.lora_b = build.normal((rank, width), (3 * width) ** -0.5)
    return model


def merge_adapters(params: Params) -> Params:
    """NumPy parameters without adapters, in which each W is replaced by W + 2AB."""
    merged = {name: value for name, value in params.items() if not name.endswith(ADAPTERS)}
    for module in (name.removesuffix(".lora_a") for name in params if name.endswith(".lora_a")):
        name = "embeddings.tokens" if module == "embeddings" else f"{module}.kernel"
        merged[name] = params[name] + LORA_SCALE * params[f"{module}.lora_a"] @ params[f"{module}.lora_b"]
    return merged
