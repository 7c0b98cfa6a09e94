"""Counts the matrix products of a forward pass over one row. A multiply-add is two FLOPs.

Only needed work counts: the keys inside a window or before a causal query, the gathered positions, and no
recomputation. Training costs three forward passes.
"""

import jax
from flax import nnx

from jax_mlm.models.attention import needs_all_queries
from jax_mlm.models.config import Execution, ModelConfig
from jax_mlm.models.custom import CustomStack
from jax_mlm.models.layers import Builder


def stack_flops(config: ModelConfig, length: int, kept: int | None = None, source: int | None = None) -> float:
    """The FLOPs of the encoder, or with a `source` length of the decoder. The last layer computes `kept` positions."""
    if config.encoder:  # Its structure is unknown, so each weight is assumed to be used once for each token.
        stack = nnx.eval_shape(lambda: CustomStack(Builder(config, Execution(), nnx.Rngs(0))))
        return 2.0 * length * sum(weight.size for weight in jax.tree.leaves(nnx.state(stack, nnx.Param)))
    inner = config.heads * config.head_width
    projection = config.width * inner
    mlp = (3 if config.gated_mlp else 2) * config.width * config.mlp_width
    layers = config.layers if source is None else config.decoder_layers
    total = float(length * config.width * config.table_width * (config.table_width != config.width))
    total += length * config.convolution * config.width**2
    disentangled = config.positions == "disentangled"
    for layer in range(layers):
        outputs = kept if kept is not None and layer == layers - 1 else length
        radius = config.radius(layer)
        queries = length if needs_all_queries(length, radius) or disentangled else outputs
        seen: float = length if radius is None else min(length, 2 * radius + 1)
        seen = (seen + 1) / 2 if config.causal or source is not None else seen
        total += (2 * length + queries + outputs) * projection + 2 * queries * seen * inner + outputs * mlp
        total += disentangled * 2 * length * min(2 * config.relative_buckets, 2 * length) * inner
        if source is not None:
            total += 2 * (length + source) * projection + 2 * length * source * inner
    return 2 * total


def global_attention_flops(config: ModelConfig, length: int, kept: int | None = None) -> float:
    """The part of `stack_flops` that global attention has in a row of one document. Packed documents need less."""
    if config.encoder:
        return 0.0
    last = length if kept is None or config.positions == "disentangled" else kept
    queries = [last if n == config.layers - 1 else length for n in range(config.layers) if config.radius(n) is None]
    return 4.0 * sum(queries) * ((length + 1) / 2 if config.causal else length) * config.heads * config.head_width


def token_head_flops(config: ModelConfig, positions: int) -> float:
    return 2.0 * positions * config.table_width * (config.width + config.vocab_size)


def encoder_decoder_flops(config: ModelConfig, length: int, targets: int) -> float:
    decoder = stack_flops(config, targets, source=length) + 2 * targets * config.width * config.vocab_size
    return stack_flops(config, length) + decoder
