"""The embeddings, and the stack of transformer layers that makes an encoder or a decoder."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jax_mlm.masking.selection import changes
from jax_mlm.models.attention import AttentionMask, dropout
from jax_mlm.models.layers import INIT_STD, Builder, Convolution, DecoderSource, Keys, Layer, Linear, Norm, take
from jax_mlm.models.positions import disentangled_rows, relative_bias, rotary_angles
from jax_mlm.text.batch import fold, segment_positions
from jax_mlm.utils import InputError, require

KEPT_IN_TRAINING = 0.88  # The share of the tokens that is not the mask token, if 80% of 15% are.


class Embeddings(nnx.Module):
    """The sum of each token's embedding and, if the model has them, those of its position and its type."""

    def __init__(self, build: Builder) -> None:
        config = self.config = build.config
        width = config.table_width
        # With no norm after it, the table itself sets the scale of the residual stream.
        std = self.std = 1.0 if config.fan_in and not config.embedding_norm else INIT_STD
        self.tokens = build.normal((config.padded_vocab, width), std)
        positions = config.position_offset + config.max_positions
        self.positions = build.normal((positions, width), std) if config.has_position_table else None
        self.types = build.normal((config.token_types, width), std) if config.token_types else None
        self.norm = Norm(build, width) if config.embedding_norm else None

    def __call__(self, tokens: Array, segments: Array, types: Array | None = None) -> Array:
        """`[rows, length]` ids to `[rows, length, embedding width]`. A traced id past the table gives NaN."""
        config = self.config
        if not isinstance(tokens, jax.core.Tracer):
            wrong = np.setdiff1d(tokens, np.arange(config.vocab_size))
            require(not wrong.size, f"token ids {wrong[:3]} are outside the vocabulary of {config.vocab_size}")
        x = self.token_embeddings(tokens)
        if config.dropped_token is not None:
            x *= _token_dropout(tokens != config.dropped_token, segments)[..., None]
        if self.positions is not None:
            if tokens.shape[-1] > config.max_positions:
                raise InputError(f"length {tokens.shape[-1]} is past the model's {config.max_positions} positions")
            x += self.positions[...][segment_positions(segments) + config.position_offset]
        if self.types is not None:
            x += self.types[...][0] if types is None else jnp.take(self.types[...], types, 0)
        return x if self.norm is None else self.norm(x)

    def token_embeddings(self, tokens: Array) -> Array:
        """An id outside the vocabulary is moved past the table's end, where `jnp.take` gives NaN."""
        known = (tokens >= 0) & (tokens < self.config.vocab_size)
        return jnp.take(self.tokens[...], jnp.where(known, tokens, self.config.padded_vocab), 0)


def _token_dropout(is_kept: Array, segments: Array) -> Array:
    """The embeddings' factors `[rows, length]`: 0 at a mask, and elsewhere what makes up for the text's masks."""

    def kept_share(is_kept: Array, segments: Array) -> Array:
        texts = jnp.cumsum(changes(segments))
        sum_by_text = partial(jax.ops.segment_sum, segment_ids=texts, num_segments=len(texts) + 1)
        kept = sum_by_text(is_kept.astype(jnp.float32))
        sizes = sum_by_text(jnp.ones(len(texts)))
        return jnp.maximum(kept, 1)[texts] / sizes[texts]

    return is_kept * KEPT_IN_TRAINING / jax.vmap(kept_share)(is_kept, segments)


class Stack(nnx.Module):
    def __init__(self, build: Builder, *, decoder: bool = False) -> None:
        config = self.config = build.config
        self.execution = build.execution
        self.causal = config.causal or decoder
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
        # The first layer needs no norm of its own if the embeddings' norm comes just before it.
        normed = pre_norm and config.embedding_norm and not projected
        count = config.decoder_layers if decoder else config.layers
        self.layers = nnx.List(Layer(build, normed_input=normed and i == 0, cross=decoder) for i in range(count))
        self.final_norm = Norm(build, config.width) if pre_norm else None

    def __call__(
        self,
        x: Array,
        segments: Array,
        keys: Keys = None,
        *,
        keep: Array | None = None,
        source: DecoderSource = None,
        all_layers: bool = False,
    ) -> Array:
        """Maps embeddings `[rows, length, ...]` to float32 hidden states `[rows, length, width]`.

        With `keep [rows, K]`, only those positions are returned, and the last layer skips the others.
        With `all_layers`, the result is `[layers + 1, rows, length, width]`: each layer's input, and then the output.
        """
        if all_layers and keep is not None:
            return jax.vmap(take, (0, None))(self(x, segments, keys, source=source, all_layers=True), keep)
        config = self.config
        count = len(self.layers)
        x = dropout(x, config.dropout, fold(keys, count))  # The numbers below `count` are for the layers' keys.
        if self.projection is not None:
            x = self.projection(x)
        x = x.astype(self.execution.stream)
        angles_by_base = self._rotary_angles(segments)

        def run(layer: Layer, x: Array, number: int, key_number: int | Array, keep: Array | None = None) -> Array:
            """`number` picks the layer's window and rotary base, and `key_number` its dropout keys."""
            mask = self.mask(segments, segments, radius=config.radius(number))
            angles = angles_by_base.get(config.base_of(number))
            apply = partial(layer, mask=mask, angles=angles, keys=fold(keys, key_number), keep=keep, source=source)
            return jax.checkpoint(apply)(x) if self.execution.remat else apply(x)

        scanned = range(0) if all_layers else self._scanned_layers(has_keep=keep is not None)
        layer_inputs = []
        for number, layer in enumerate(self.layers):
            if all_layers:
                layer_inputs.append(x.astype(jnp.float32))
            if number in scanned:
                if number == scanned.start:
                    x = self._scan(run, x, scanned)
            elif number == 0 and config.convolution:
                x = self.convolution(x, run(layer, x, number, number), segments, fold(keys, count + 1))
            elif number == count - 1:
                x = run(layer, x, number, number, keep)
                keep = None  # The layer has picked the positions.
            else:
                x = run(layer, x, number, number)
        if keep is not None:
            x = take(x, keep)
        x = x.astype(jnp.float32) if self.final_norm is None else self.final_norm(x)
        return jnp.stack([*layer_inputs, x]) if all_layers else x

    def _rotary_angles(self, segments: Array) -> dict[float, Array]:
        """The angles for each rotary base. Without rotary positions, there are none."""
        config = self.config
        if config.positions != "rotary":
            return {}
        positions = segment_positions(segments)
        bases = sorted({config.rotary_base, config.local_rotary_base})
        return {base: rotary_angles(positions, config.frequencies(base)) for base in bases}

    def mask(self, query_segments: Array, key_segments: Array, radius: int | None = None) -> AttentionMask:
        """This stack's self-attention mask."""
        config = self.config
        mask = AttentionMask(
            query_segments, key_segments, radius=radius, causal=self.causal, dropout=config.attention_dropout
        )
        if config.positions == "relative":
            table = self.relative_bias[...]
            bias = partial(relative_bias, table, max_distance=config.relative_max_distance, causal=self.causal)
            return replace(mask, bias=bias)
        if config.positions == "disentangled":
            length = key_segments.shape[1]
            offsets = np.arange(-length, length + 1)
            rows = disentangled_rows(offsets, config.relative_buckets, config.relative_max_distance)
            return replace(mask, offset_states=self.relative_norm(self.relative_states[...])[rows])
        return mask

    @property
    def _period(self) -> int:
        """After how many layers the pattern of global and windowed layers repeats."""
        return 1 if self.config.window is None else self.config.global_every

    def _scanned_layers(self, has_keep: bool) -> range:
        """The layers that run under `lax.scan`. Each iteration runs one period of the global and windowed layers."""
        config = self.config
        first_differs = self.layers[0].attention_norm is None or config.convolution > 0
        start = 1 if first_differs else 0
        stop = len(self.layers)
        # The last layer can skip positions only outside the scan, but that unrolls its whole group. For a group of
        # several layers, it is done only with dropout, whose masks depend on the shape of what the layer computes.
        has_dropout = config.dropout > 0 or config.attention_dropout > 0
        if has_keep and (self._period == 1 or has_dropout):
            stop -= 1
        groups = (stop - start) // self._period
        if not self.execution.scan or groups < 2:
            return range(0)
        return range(start, start + groups * self._period)

    def _scan(self, run: Callable[..., Array], x: Array, scanned: range) -> Array:
        """Runs the `scanned` layers. Their weights are stacked only here, so the stored state stays per layer."""
        period = self._period
        graph = nnx.graphdef(self.layers[scanned.start])
        states = [nnx.state(self.layers[number]) for number in scanned]
        # There is one state for each place in the period. Its arrays are `[groups, ...]`.
        stacked = [jax.tree.map(lambda *leaves: jnp.stack(leaves), *states[place::period]) for place in range(period)]
        first_numbers = jnp.arange(scanned.start, scanned.stop, period)

        def run_group(x: Array, group: tuple[list[nnx.State], Array]) -> tuple[Array, None]:
            group_states, first_number = group
            for place, state in enumerate(group_states):
                # `first_number` is traced, so the layer at the same place in the first group gives the window.
                x = run(nnx.merge(graph, state), x, scanned.start + place, first_number + place)
            return x, None

        x, _ = jax.lax.scan(run_group, x, (stacked, first_numbers))
        return x
