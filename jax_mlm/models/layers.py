"""The parts of a transformer layer.

Attribute names become the checkpoint's names, which is why Linear and Norm are ours and not Flax's.
Parameters and norms are float32. Matrix products run in `Execution.dtype`, and layers add to a residual stream of the
type `Execution.stream`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_mlm.models.arrays import pad_axis
from jax_mlm.models.attention import AttentionMask, dropout, needs_all_queries
from jax_mlm.models.config import Execution, ModelConfig
from jax_mlm.models.matmuls import matmul
from jax_mlm.text.batch import fold

INIT_STD = 0.02
KeysValues = tuple[Array, Array]
Keys = Array | None  # `[rows]` PRNG keys, which turn dropout on.
DecoderSource = tuple[Array, AttentionMask] | None  # The encoder's output, and the mask through which it is read.


def _gelu(x: Array) -> Array:
    # jax.nn.gelu goes through erfc, which is slower. This uses float32, as 1 + erf loses its digits in bfloat16.
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _gelu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


@dataclass(frozen=True)
class Builder:
    """What every module needs to make its parameters."""

    config: ModelConfig
    execution: Execution
    rngs: nnx.Rngs

    def normal(self, shape: tuple[int, ...], std: float) -> nnx.Param:
        return nnx.Param(std * jax.random.normal(self.rngs.params(), shape, jnp.float32))


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _standardised(x: Array, centre: bool, eps: float) -> tuple[Array, Array]:
    """`x` at variance 1 in its own type, and the float32 factor `[..., 1]`. Our JVP stores only these two."""
    wide = x.astype(jnp.float32)
    if centre:
        wide -= wide.mean(-1, keepdims=True)
    factor = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)
    return (wide * factor).astype(x.dtype), factor


@_standardised.defjvp
def _standardised_jvp(centre: bool, eps: float, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (x,) = primals
    (dx,) = tangents
    y, factor = _standardised(x, centre, eps)
    wide = y.astype(jnp.float32)
    scaled = factor * dx
    # A change of x along y only changes the factor. With `centre`, a change of the mean changes nothing.
    along = (wide * scaled).mean(-1, keepdims=True)
    dy = scaled - wide * along
    if centre:
        dy -= scaled.mean(-1, keepdims=True)
    return (y, factor), (dy.astype(y.dtype), -factor * along)


class Norm(nnx.Module):
    """LayerNorm or RMSNorm, as the config says."""

    def __init__(self, build: Builder, width: int) -> None:
        self.centre = build.config.norm == "layer"
        self.eps = build.config.norm_eps
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32)) if build.config.bias and self.centre else None

    def __call__(self, x: Array) -> Array:
        """The result is float32."""
        x = self.standardised(x) * self.scale[...]
        return x if self.bias is None else x + self.bias[...]

    def standardised(self, x: Array) -> Array:
        """The result before the scale and the bias, in the type of `x`."""
        return _standardised(x, self.centre, self.eps)[0]


class Linear(nnx.Module):
    """`bias` adds a bias whatever the config says. A `residual` layer starts smaller under depth-scaled init."""

    joinable = True  # Whether `product` uses only `kernel`, so that `joined_product` can take its place.

    def __init__(
        self, build: Builder, inputs: int, outputs: int, bias: bool = False, residual: bool = False, gain: float = 1.0
    ) -> None:
        config = build.config
        std = inputs**-0.5 if config.fan_in else INIT_STD
        if config.init == "depth_scaled" and residual:
            std /= math.sqrt(2 * config.layers)
        self.dtype = build.execution.dtype
        self.kernel = build.normal((inputs, outputs), gain * std)
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if bias or config.bias else None

    def __call__(self, x: Array) -> Array:
        y = self.product(x.reshape(-1, x.shape[-1]).astype(self.dtype))
        if self.bias is not None:
            y += self.bias[...].astype(self.dtype)
        return y.reshape(*x.shape[:-1], -1)

    def product(self, x: Array) -> Array:
        """`[n, inputs]` to `[n, outputs]`, without the bias."""
        return matmul("ni,io->no", x, self.kernel[...].astype(self.dtype))


def normed(norm: Norm | None, x: Array) -> Array:
    return x if norm is None else norm(x)


def can_join(linears: Sequence[Linear], execution: Execution) -> bool:
    return execution.join_products and all(linear.joinable for linear in linears)


def joined_product(linears: Sequence[Linear], norm: Norm | None, x: Array) -> Array:
    """The outputs of `linears` for `normed(norm, x)`, side by side, from one matrix product.

    The norm's scale multiplies the weights and not the input, so its gradient needs no pass over the activations.
    """
    dtype = linears[0].dtype
    kernel = jnp.concatenate([linear.kernel[...] for linear in linears], 1)
    if norm is not None and norm.bias is None:
        x = norm.standardised(x)
        kernel = norm.scale[...][:, None] * kernel
    else:
        x = normed(norm, x)
    y = matmul("ni,io->no", x.reshape(-1, x.shape[-1]).astype(dtype), kernel.astype(dtype))
    biases = [linear.bias[...] for linear in linears if linear.bias is not None]
    if biases:
        y += jnp.concatenate(biases).astype(dtype)
    return y.reshape(*x.shape[:-1], -1)


class MLP(nnx.Module):
    """With `gated_mlp`, this is a gated linear unit (Shazeer, 2020, arXiv:2002.05202)."""

    def __init__(self, build: Builder) -> None:
        config = build.config
        self.activation = config.activation
        self.execution = build.execution
        self.gate = Linear(build, config.width, config.mlp_width) if config.gated_mlp else None
        self.up = Linear(build, config.width, config.mlp_width)
        self.down = Linear(build, config.mlp_width, config.width, residual=True)

    def __call__(self, x: Array, norm: Norm | None) -> Array:
        """The output for `normed(norm, x)`."""
        linears = [self.up] if self.gate is None else [self.up, self.gate]

        activation = ACTIVATIONS[self.activation]

        def activate(up: Array, gate: Array | None = None) -> Array:
            return activation(up) if gate is None else activation(gate) * up

        def split_and_activate(joined: Array) -> Array:
            return activate(*jnp.split(joined, len(linears), -1))

        # Computing the activation again is cheaper than keeping its intermediate arrays.
        if can_join(linears, self.execution):
            inner = jax.checkpoint(split_and_activate)(joined_product(linears, norm, x))
        else:
            x = normed(norm, x)
            inner = jax.checkpoint(activate)(*[linear(x) for linear in linears])
        return self.down(inner)


class Attention(nnx.Module):
    def __init__(self, build: Builder) -> None:
        config = build.config
        terms = 3 if config.positions == "disentangled" else 1  # The score is then a sum of three products.
        scale = (terms * config.head_width) ** -0.5
        inner = config.heads * config.head_width
        self.heads = config.heads
        self.execution = build.execution
        # Without `scale_attention`, the initial query weights are multiplied by the scale instead.
        self.scale: float = scale if config.scale_attention else 1.0
        self.query = Linear(build, config.width, inner, gain=scale / self.scale)
        self.key = Linear(build, config.width, inner)
        self.value = Linear(build, config.width, inner)
        self.output = Linear(build, inner, config.width, residual=True)

    def queries(self, x: Array, angles: Array | None = None) -> Array:
        """Scaled queries `[rows, length, heads, size]` of `x [rows, length, width]`."""
        return self._by_head(self.query(x), angles) * self.scale

    def keys_values(self, x: Array, angles: Array | None = None) -> KeysValues:
        """Keys and values, each `[rows, length, heads, size]`, of `x [rows, length, width]`."""
        return self._by_head(self.key(x), angles), self._by_head(self.value(x))

    def queries_keys_values(self, x: Array, norm: Norm | None, angles: Array | None) -> tuple[Array, KeysValues]:
        """`queries` and `keys_values` of `normed(norm, x)`."""
        linears = self.query, self.key, self.value
        if not can_join(linears, self.execution):
            x = normed(norm, x)
            return self.queries(x, angles), self.keys_values(x, angles)
        q, k, v = jnp.split(joined_product(linears, norm, x), 3, -1)
        q = self._by_head(q, angles) * self.scale
        return q, (self._by_head(k, angles), self._by_head(v))

    def attend(self, q: Array, memory: KeysValues, mask: AttentionMask) -> Array:
        """Attends from the queries `q` to the keys and values in `memory`, without the output projection."""
        if mask.offset_states is not None:
            states = mask.offset_states[None]
            offset_queries = self.queries(states)[0]
            offset_keys = self._by_head(self.key(states))[0]
            mask = replace(mask, disentangled=(offset_queries, offset_keys))
        k, v = memory
        return self.execution.attention(q, k, v, mask).reshape(*q.shape[:2], -1)

    def _by_head(self, x: Array, angles: Array | None = None) -> Array:
        """Splits the last axis into `[heads, size]`, and rotates by the `angles` of rotary positions."""
        x = x.reshape(*x.shape[:2], self.heads, -1)
        return x if angles is None else self.execution.rotate(x, angles)


class Convolution(nnx.Module):
    """A residual branch beside the first layer, which mixes each token with its neighbours in the same text."""

    def __init__(self, build: Builder) -> None:
        config = self.config = build.config
        self.dtype = build.execution.dtype
        std = (config.convolution * config.width) ** -0.5 if config.fan_in else INIT_STD
        self.filter = build.normal((config.width, config.width, config.convolution), std)
        self.bias = nnx.Param(jnp.zeros(config.width, jnp.float32))
        self.norm = Norm(build, config.width)

    def __call__(self, before: Array, after: Array, segments: Array, keys: Keys) -> Array:
        """Maps the layer's input and output, each `[rows, length, width]`, to its new output."""
        length = before.shape[1]
        margin = self.config.convolution // 2
        padded = pad_axis(before, 1, margin, margin)
        padded_segments = pad_axis(segments, 1, margin, margin)
        neighbours = []
        for start in range(self.config.convolution):
            window = slice(start, start + length)
            same_text = padded_segments[:, window] == segments
            neighbours.append(jnp.where(same_text[..., None], padded[:, window], 0))
        stacked = jnp.stack(neighbours, -1).astype(self.dtype)
        mixed = matmul("blin,oin->blo", stacked, self.filter[...].astype(self.dtype))
        mixed = dropout(mixed + self.bias[...], self.config.dropout, keys)
        return self.norm(after + ACTIVATIONS[self.config.activation](mixed)).astype(after.dtype)


def take(x: Array, keep: Array) -> Array:
    """`x [rows, length, ...]` at `keep [rows, K]`; an unused slot (-1) reads position 0."""
    return jax.vmap(lambda row, index: row[index])(x, jnp.maximum(keep, 0))


class Layer(nnx.Module):
    """Self-attention, cross-attention (in a decoder) and an MLP, each a residual branch."""

    def __init__(self, build: Builder, *, normed_input: bool = False, cross: bool = False) -> None:
        width = build.config.width
        self.config = build.config
        self.attention_norm = None if normed_input else Norm(build, width)
        self.attention = Attention(build)
        if cross:
            self.cross_norm = Norm(build, width)
            self.cross = Attention(build)
        self.mlp_norm = Norm(build, width)
        self.mlp = MLP(build)

    def __call__(
        self, x: Array, mask: AttentionMask, angles: Array | None, keys: Keys, keep: Array | None, source: DecoderSource
    ) -> Array:
        """Maps `x [rows, length, width]` to the same shape, or to `[rows, K, width]` at `keep [rows, K]`."""
        mixed = self._self_attention(x, replace(mask, dropout_keys=fold(keys, 0)), angles, keep)
        if keep is not None:
            x = take(x, keep)
        if source is None:
            return self.finish(x, mixed, None, keys)
        encoded, source_mask = source
        return self.finish(x, mixed, (self.cross.keys_values(encoded), source_mask), keys)

    def _self_attention(self, x: Array, mask: AttentionMask, angles: Array | None, keep: Array | None) -> Array:
        """The heads' results before the output projection, at all positions or at `keep`."""
        norm = self.input_norm(self.attention_norm)
        if keep is None or needs_all_queries(x.shape[1], mask.radius) or mask.offset_states is not None:
            q, memory = self.attention.queries_keys_values(x, norm, angles)
            mixed = self.attention.attend(q, memory, mask)
            return mixed if keep is None else take(mixed, keep)

        # Only the kept positions need queries, but all positions are still keys.
        x = normed(norm, x)
        query_angles = None if angles is None else take(angles, keep)
        q = self.attention.queries(take(x, keep), query_angles)
        mask = replace(mask, query_segments=take(mask.query_segments, keep), query_index=jnp.maximum(keep, 0))
        return self.attention.attend(q, self.attention.keys_values(x, angles), mask)

    def finish(self, x: Array, mixed: Array, cross: tuple[KeysValues, AttentionMask] | None, keys: Keys) -> Array:
        """The rest of the layer after `Attention.attend`: the output projection, any cross-attention, and the MLP."""
        x = self._add_residual(self.attention_norm, x, self.attention.output(mixed), fold(keys, 1))
        if cross is not None:
            memory, mask = cross
            q = self.cross.queries(normed(self.input_norm(self.cross_norm), x))
            mixed = self.cross.attend(q, memory, replace(mask, dropout_keys=fold(keys, 2)))
            x = self._add_residual(self.cross_norm, x, self.cross.output(mixed), fold(keys, 3))
        branch = self.mlp(x, self.input_norm(self.mlp_norm))
        return self._add_residual(self.mlp_norm, x, branch, fold(keys, 4))

    def input_norm(self, norm: Norm | None) -> Norm | None:
        """The norm of a residual branch, if it applies to the branch's input."""
        return norm if self.config.norm_placement == "pre" else None

    def _add_residual(self, norm: Norm | None, x: Array, branch: Array, keys: Keys) -> Array:
        x += dropout(branch, self.config.dropout, keys)
        if norm is not None and self.config.norm_placement == "post":
            return norm(x).astype(x.dtype)
        return x
