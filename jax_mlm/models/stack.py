"""The embeddings, and the stack of transformer layers that makes an encoder or a decoder."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jax_mlm.models.attention import AttentionMask, dropout
from jax_mlm.models.layers import (
    INIT_STD,
    LORA_SCALE,
    Builder,
    Convolution,
    DecoderSource,
    Keys,
    Layer,
    Linear,
    Norm,
    take,
)
from jax_mlm.models.matmul import matmul
from jax_mlm.models.positions import disentangled_rows, relative_bias, rotary_angles
from jax_mlm.text.batch import fold, segment_positions
from jax_mlm.utils import InputError, require


class Embeddings(nnx.Module):
    lora_a: nnx.Param  # Only `optim.lora` sets these two.
    lora_b: nnx.Param

    def __init__(self, build: Builder) -> None:
        config = self.config = build.config
        width = config.table_width
        # With no norm after it, the table itself sets the scale of the residual stream.
        std = self.std = 1.0 if config.fan_in and not config.embedding_norm else INIT_STD
        self.tokens = build.normal((config.padded_vocab, width), std)
        if config.has_position_table:
            self.positions = build.normal((config.position_offset + config.max_positions, width), std)
        if config.token_types:
            self.types = build.normal((config.token_types, width), std)
        self.norm = Norm(build, width) if config.embedding_norm else None

    def __call__(self, tokens: Array, segments: Array, types: Array | None = None) -> Array:
        """`[rows, length]` ids to `[rows, length, embedding width]`. A traced id past the table gives NaN."""
        config = self.config
        if not isinstance(tokens, jax.core.Tracer):
            wrong = np.setdiff1d(tokens, np.arange(config.vocab_size))
            require(not wrong.size, f"token ids {wrong[:3]} are outside the vocabulary of {config.vocab_size}")
        known = (tokens >= 0) & (tokens < config.vocab_size)
        x = jnp.take(self.tokens[...], jnp.where(known, tokens, config.padded_vocab), 0)
        if hasattr(self, "lora_a"):
            x += matmul("blr,rw->blw", LORA_SCALE * self.lora_a[...][tokens], self.lora_b[...])
        if config.has_position_table:
            if tokens.shape[-1] > config.max_positions:
                raise InputError(f"length {tokens.shape[-1]} is past the model's {config.max_positions} positions")
            x += self.positions[...][segment_positions(segments) + config.position_offset]
        if config.token_types:
            x += self.types[...][0] if types is None else jnp.take(self.types[...], types, 0)
        return x if self.norm is None else self.norm(x)


class Stack(nnx.Module):
    def __init__(self, build: Builder, *, decoder: bool = False) -> None:
        config = self.config = build.config
        self.execution, self.causal = build.execution, config.causal or decoder
        projected = config.table_width != config.width
        pre_norm = config.norm_placement == "pre"
        self.projection = Linear(build, config.table_width, config.width) if projected else None
        if config.positions == "relative":
            self.relative_bias = build.normal((config.relative_buckets, config.heads), config.width**-0.5)
        if config.positions == "disentangled":
            self.relative_states = build.normal((2 * config.relative_buckets, config.width), INIT_STD)
            self.relative_norm = Norm(build, config.width)
        if config.convolution:
            self.convolution = Convolution(build)
        normed = pre_norm and config.embedding_norm and not projected
        count = config.decoder_layers if decoder else config.layers
        self.layers = nnx.List(Layer(build, normed_input=normed and i == 0, cross=decoder) for i in range(count))
        self.final_norm = Norm(build, config.width) if pre_norm else None

    def __call__(
        self, x: Array, segments: Array, keys: Keys = None, *, keep: Array | None = None, source: DecoderSource = None
    ) -> Array:
        """Maps embeddings `[rows, length, ...]` to float32 hidden states `[rows, length, width]`.

        With `keep [rows, K]`, only those positions are returned, and the last layer skips the others.
        """
        config, count = self.config, len(self.layers)
        x = dropout(x, config.dropout, fold(keys, count))
        if self.projection is not None:
            x = self.projection(x)
        x = x.astype(self.execution.stream)
        angles = {}
        if config.positions == "rotary":
            positions = segment_positions(segments)
            bases = {config.rotary_base, config.local_rotary_base}
            angles = {base: rotary_angles(positions, config.head_width, base) for base in sorted(bases)}

        def run(layer: Layer, x: Array, like: int, number: int | Array, keep: Array | None) -> Array:
            mask, own_angles = (
                self.mask(segments, segments, radius=config.radius(like)),
                angles.get(config.base_of(like)),
            )
            apply = partial(layer, mask=mask, angles=own_angles, keys=fold(keys, number), keep=keep, source=source)
            return jax.checkpoint(apply)(x) if self.execution.remat else apply(x)

        scanned = self._scanned(spare_last=keep is not None)
        for i, layer in enumerate(self.layers):
            if i == 0 and config.convolution:
                x = self.convolution(x, run(layer, x, 0, 0, None), segments, fold(keys, count + 1))
            elif i not in scanned:
                x = run(layer, x, i, i, keep if i == count - 1 else None)
            elif i == scanned.start:
                x = self._scan(run, x, scanned)
        if keep is not None and (count - 1 in scanned or (config.convolution and count == 1)):
            x = take(x, keep)
        return x.astype(jnp.float32) if self.final_norm is None else self.final_norm(x)

    def mask(self, queries: Array, keys: Array, radius: int | None = None) -> AttentionMask:
        """This stack's self-attention mask, from the segments of the queries and of the keys."""
        config, bias = self.config, None
        if config.positions == "relative":
            table, distance = self.relative_bias[...], config.relative_max_distance
            bias = partial(relative_bias, table, max_distance=distance, causal=self.causal)
        mask = AttentionMask(queries, keys, None, radius, self.causal, bias, config.attention_dropout)
        if config.positions == "disentangled":
            offsets = np.arange(-keys.shape[1], keys.shape[1] + 1)
            rows = disentangled_rows(offsets, config.relative_buckets, config.relative_max_distance)
            return replace(mask, offset_states=self.relative_norm(self.relative_states[...])[rows])
        return mask

    @property
    def _period(self) -> int:
        return 1 if self.config.window is None else self.config.global_every

    def _scanned(self, spare_last: bool) -> range:
        """The layers that run under `lax.scan`. Each iteration runs one period of the global and windowed layers."""
        start = int(self.layers[0].attention_norm is None or self.config.convolution > 0)
        # Leaving the last layer out of the scan unrolls its whole group. For a group of several layers, that is
        # done only with dropout, whose masks depend on the shape of what the layer computes.
        spare_last &= self._period == 1 or self.config.dropout > 0 or self.config.attention_dropout > 0
        groups = (len(self.layers) - start - spare_last) // self._period
        return range(start, start + groups * self._period) if self.execution.scan and groups > 1 else range(0)

    def _scan(self, run: Callable[..., Array], x: Array, scanned: range) -> Array:
        """Runs the `scanned` layers. Their weights are stacked only here, so the stored state stays per layer."""
        graph, period = nnx.graphdef(self.layers[scanned.start]), self._period
        states = [nnx.state(self.layers[i]) for i in scanned]
        stacked = [jax.tree.map(lambda *leaves: jnp.stack(leaves), *states[j::period]) for j in range(period)]

        def run_group(x: Array, group: tuple[list[nnx.State], Array]) -> tuple[Array, None]:
            for j, state in enumerate(group[0]):
                x = run(nnx.merge(graph, state), x, scanned.start + j, group[1] + j, None)
            return x, None

        return jax.lax.scan(run_group, x, (stacked, jnp.arange(scanned.start, scanned.stop, period)))[0]
