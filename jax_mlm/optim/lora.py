"""LoRA (Hu et al., 2021, arXiv:2106.09685): a frozen matrix W is trained as W + 2AB, with A and B of a low rank."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_mlm.models import Builder, Embeddings, Encoder, Layer, Linear, Params, matmul
from jax_mlm.utils import require

LORA_SCALE = 2.0  # The paper's alpha / rank.
ADAPTERS = (".lora_a", ".lora_b")
HEADS = ("classifier", "dense", "detector", "head", "token_head")  # These modules are trained in full.


class LoRALinear(Linear):
    """A linear layer with an adapter. It takes over the parameters of `base`, so their names stay the same."""

    joinable = False

    def __init__(self, base: Linear, rank: int, build: Builder) -> None:
        inputs, outputs = base.kernel.shape
        require(rank <= max(inputs, outputs), f"train.lora_rank={rank} is more than the width of the model")
        self.dtype = base.dtype
        self.kernel = base.kernel
        self.bias = base.bias
        self.lora_a = build.normal((inputs, rank), (3 * inputs) ** -0.5)  # As in the authors' code.
        self.lora_b = nnx.Param(jnp.zeros((rank, outputs), jnp.float32))

    def product(self, x: Array) -> Array:
        y = super().product(x)
        narrow = matmul("ni,ir->nr", x, (LORA_SCALE * self.lora_a[...]).astype(self.dtype))
        return y + matmul("nr,ro->no", narrow, self.lora_b[...].astype(self.dtype))


class LoRAEmbeddings(Embeddings):
    """Embeddings with an adapter on the token table. They take over the parameters of `base`."""

    def __init__(self, base: Embeddings, rank: int, build: Builder) -> None:
        entries, width = base.tokens.shape
        self.config = base.config
        self.std = base.std
        self.tokens = base.tokens
        self.positions = base.positions
        self.types = base.types
        self.norm = base.norm
        self.lora_a = nnx.Param(jnp.zeros((entries, rank), jnp.float32))
        self.lora_b = build.normal((rank, width), (3 * width) ** -0.5)

    def token_embeddings(self, tokens: Array) -> Array:
        x = super().token_embeddings(tokens)
        return x + matmul("blr,rw->blw", LORA_SCALE * self.lora_a[...][tokens], self.lora_b[...])


def with_adapters(make: Callable[[Builder], nnx.Module], rank: int, build: Builder) -> nnx.Module:
    """The model that `make` builds, with adapters on its attention and MLP matrices. Each product AB starts at 0."""
    model = make(build)
    layers = [module for _, module in nnx.iter_modules(model) if isinstance(module, Layer)]
    require(layers, "train.lora_rank needs the built-in encoder. For a custom one, use train.freeze")
    for layer in layers:
        _adapt_linears(layer, rank, build)
    # A small encoder has most of its weights in the token table. The table is adapted unless an output layer shares it.
    if isinstance(model, Encoder) and not hasattr(model, "token_head"):
        model.embeddings = LoRAEmbeddings(model.embeddings, rank, build)
    return model


def _adapt_linears(module: nnx.Module, rank: int, build: Builder) -> None:
    """Replaces each linear layer inside `module`, in place."""
    for name, child in list(vars(module).items()):
        if isinstance(child, Linear):
            setattr(module, name, LoRALinear(child, rank, build))
        elif isinstance(child, nnx.Module):
            _adapt_linears(child, rank, build)


def trained_under_lora(name: str) -> bool:
    return name.endswith(ADAPTERS) or name.partition(".")[0] in HEADS


def merge_adapters(params: Params) -> Params:
    """NumPy parameters without adapters, in which each W is replaced by W + 2AB."""
    merged = {name: value for name, value in params.items() if not name.endswith(ADAPTERS)}
    adapted_modules = [name.removesuffix(".lora_a") for name in params if name.endswith(".lora_a")]
    for module in adapted_modules:
        name = "embeddings.tokens" if module == "embeddings" else f"{module}.kernel"
        merged[name] = params[name] + LORA_SCALE * params[f"{module}.lora_a"] @ params[f"{module}.lora_b"]
    return merged
