"""The encoder-decoder (Raffel et al., 2020), and greedy decoding with a key-value cache."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_mlm.models.attention import AttentionMask
from jax_mlm.models.layers import Builder, Keys, KeysValues, normed
from jax_mlm.models.projection import Projection, Scores
from jax_mlm.models.stack import Embeddings, Stack
from jax_mlm.text.batch import Batch, fold


class _Decoding(NamedTuple):
    """The state of greedy decoding between two steps."""

    step: int | Array
    token: Array  # `[rows]`, the newest token.
    done: Array  # `[rows]`
    output: Array  # `[rows, steps]`
    cache: list[KeysValues]  # For each layer, the keys and values of the steps so far.


class EncoderDecoder(nnx.Module):
    """A row holds one sequence. The decoder starts from the padding token."""

    def __init__(self, build: Builder) -> None:
        config = self.config = build.config
        self.dtype = build.execution.dtype
        self.embeddings = Embeddings(build)
        self.encoder = Stack(build)
        self.decoder = Stack(build, decoder=True)
        if not config.tied_output:
            self.output = build.normal((config.padded_vocab, config.width), config.width**-0.5)

    def __call__(
        self,
        tokens: Array,
        segments: Array | None = None,
        *,
        keys: Keys = None,
        keep: Array | None = None,
        all_layers: bool = False,
    ) -> Array:
        """The encoder's hidden states `[rows, length, width]`; the arguments are as for `Encoder`."""
        segments = jnp.ones_like(tokens, jnp.int32) if segments is None else jnp.asarray(segments, jnp.int32)
        return self.encoder(
            self.embeddings(tokens, segments), segments, fold(keys, 0), keep=keep, all_layers=all_layers
        )

    def decode(self, encoded: Array, segments: Array, previous: Array, *, keys: Keys = None) -> Array:
        """The decoder's hidden states `[rows, targets, width]`, given the targets shifted right by one."""
        target_segments = jnp.ones_like(previous, jnp.int32)
        source_mask = AttentionMask(target_segments, segments, dropout=self.config.attention_dropout)
        x = self.embeddings(previous, target_segments)
        return self.decoder(x, target_segments, fold(keys, 1), source=(encoded, source_mask))

    def logits(self, hidden: Array) -> Array:
        """Float32 `[..., vocabulary]` from the decoder's hidden states `[..., width]`."""
        return self.projection().logits(hidden)

    def score(self, inputs: Batch, labels: Array, keys: Keys) -> Scores:
        """The cross-entropy of `labels [rows, targets]`, given "tokens", "segments" and the "previous" targets."""
        encoded = self(inputs["tokens"], inputs["segments"], keys=keys)
        projection = self.projection()
        decoded = self.decode(encoded, inputs["segments"], inputs["previous"], keys=keys)
        return projection.score(decoded, labels)

    def projection(self) -> Projection:
        config = self.config
        table = self.embeddings.tokens[...] * config.width**-0.5 if config.tied_output else self.output[...]
        return Projection(table, None, config.vocab_size, self.dtype)

    def generate(self, tokens: Array, segments: Array, forced: Array, pad_id: int, eos_id: int) -> Array:
        """Greedy output `[rows, steps]`, padded after the end-of-sequence token.

        `forced [rows, steps]` holds the tokens that are given, and -1 where the model chooses.
        """
        rows, steps = forced.shape
        encoded = self(tokens, segments)
        projection = self.projection()
        sources = [layer.cross.keys_values(encoded) for layer in self.decoder.layers]

        def unfinished(state: _Decoding) -> Array:
            return (state.step < steps) & ~state.done.all()

        def advance(state: _Decoding) -> _Decoding:
            hidden, cache = self._decode_one(state.token, state.step, state.cache, sources, segments)
            given = forced[:, state.step]
            token = jnp.where(given < 0, projection.logits(hidden).argmax(-1), given)
            token = jnp.where(state.done, pad_id, token).astype(jnp.int32)
            done = state.done | (token == eos_id)
            return _Decoding(state.step + 1, token, done, state.output.at[:, state.step].set(token), cache)

        output = jnp.full((rows, steps), pad_id, jnp.int32)
        empty = jnp.zeros((rows, steps, self.config.heads, self.config.head_width), self.dtype)
        cache: list[KeysValues] = [(empty, empty)] * len(sources)
        start = _Decoding(step=0, token=output[:, 0], done=~segments.any(-1), output=output, cache=cache)
        return jax.lax.while_loop(unfinished, advance, start).output

    def _decode_one(
        self, token: Array, step: int | Array, cache: list[KeysValues], sources: list[KeysValues], segments: Array
    ) -> tuple[Array, list[KeysValues]]:
        """The hidden state `[rows, width]` after `token [rows]`, and the cache with its keys and values."""
        rows, steps = cache[0][0].shape[:2]
        query_segments = jnp.ones((rows, 1), jnp.int32)
        # The causal mask hides the part of the cache that is not yet written.
        mask = self.decoder.mask(query_segments, jnp.ones((rows, steps), jnp.int32))
        mask = replace(mask, query_index=jnp.full((1, 1), step))
        source_mask = AttentionMask(query_segments, segments)

        x = self.embeddings(token[:, None], query_segments)
        new_cache: list[KeysValues] = []
        for layer, (keys, values), source in zip(self.decoder.layers, cache, sources, strict=True):
            q, (k, v) = layer.attention.queries_keys_values(x, layer.input_norm(layer.attention_norm), None)
            keys = keys.at[:, step].set(k[:, 0])
            values = values.at[:, step].set(v[:, 0])
            new_cache.append((keys, values))
            mixed = layer.attention.attend(q, (keys, values), mask)
            x = layer.finish(x, mixed, (source, source_mask), None)
        return normed(self.decoder.final_norm, x)[:, 0], new_cache
