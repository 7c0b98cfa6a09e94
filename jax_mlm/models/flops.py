"""Counts the matrix products of a forward pass over one row. A multiply-add is two FLOPs.

Only needed work counts: the keys inside a window or before a causal query, the gathered positions, and no
recomputation.
"""

import jax
from flax import nnx

from jax_mlm.models.attention import needs_all_queries
from jax_mlm.models.config import Execution, ModelConfig
from jax_mlm.models.custom import CustomStack
from jax_mlm.models.layers import Builder

TRAINING_PASSES = 3  # The backward pass costs twice as much as the forward pass.


def stack_flops(config: ModelConfig, length: int, kept: int | None = None, source: int | None = None) -> float:
    """The FLOPs of the encoder, or with a `source` length of the decoder. The last layer computes `kept` positions."""
    if config.encoder:
        return _custom_stack_flops(config, length)
    is_decoder = source is not None
    layers = config.decoder_layers if is_decoder else config.layers
    inner = config.heads * config.head_width
    # These are the FLOPs for one position.
    projection = 2 * config.width * inner
    mlp = 2 * (3 if config.gated_mlp else 2) * config.width * config.mlp_width

    total = 2.0 * length * config.convolution * config.width**2
    if config.table_width != config.width:
        total += 2 * length * config.table_width * config.width
    for layer in range(layers):
        outputs = _outputs(layer, layers, length, kept)
        radius = config.radius(layer)
        queries = _queries(config, length, radius, outputs)
        total += (2 * length + queries + outputs) * projection  # Keys, values, queries and the output.
        total += _self_attention_flops(config, queries, length, radius, config.causal or is_decoder)
        total += outputs * mlp
        if config.positions == "disentangled":
            # Each query and each key is multiplied by the states of all offsets.
            total += 4 * length * min(2 * config.relative_buckets, 2 * length) * inner
        if source is not None:  # Cross-attention.
            total += 2 * (length + source) * projection + _attention_flops(config, length, source)
    return total


def global_attention_flops(config: ModelConfig, length: int, kept: int | None = None) -> float:
    """The part of `stack_flops` that global attention has in a row of one document. Packed documents need less."""
    if config.encoder:
        return 0.0
    total = 0.0
    for layer in range(config.layers):
        if config.radius(layer) is None:
            queries = _queries(config, length, None, _outputs(layer, config.layers, length, kept))
            total += _self_attention_flops(config, queries, length, None, config.causal)
    return total


def _outputs(layer: int, layers: int, length: int, kept: int | None) -> int:
    """How many positions a layer returns."""
    return kept if kept is not None and layer == layers - 1 else length


def _queries(config: ModelConfig, length: int, radius: int | None, outputs: int) -> int:
    """How many queries a layer computes to return `outputs` positions."""
    if needs_all_queries(length, radius) or config.positions == "disentangled":
        return length
    return outputs


def _self_attention_flops(config: ModelConfig, queries: int, length: int, radius: int | None, causal: bool) -> float:
    keys: float = length if radius is None else min(length, 2 * radius + 1)
    if causal:
        keys = (keys + 1) / 2
    return _attention_flops(config, queries, keys)


def _attention_flops(config: ModelConfig, queries: int, keys: float) -> float:
    """The two products of attention: queries with keys, and probabilities with values."""
    return 4.0 * queries * keys * config.heads * config.head_width


def _custom_stack_flops(config: ModelConfig, length: int) -> float:
    """The structure is unknown, so each weight is assumed to be used once for each token."""
    stack = nnx.eval_shape(lambda: CustomStack(Builder(config, Execution(), nnx.Rngs(0))))
    weights = jax.tree.leaves(nnx.state(stack, nnx.Param))
    return 2.0 * length * sum(weight.size for weight in weights)


def token_head_flops(config: ModelConfig, positions: int) -> float:
    return 2.0 * positions * config.table_width * (config.width + config.vocab_size)


def encoder_decoder_flops(config: ModelConfig, length: int, targets: int) -> float:
    decoder = stack_flops(config, targets, source=length) + 2 * targets * config.width * config.vocab_size
    return stack_flops(config, length) + decoder
