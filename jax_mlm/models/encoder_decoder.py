"""The encoder-decoder (Raffel et al., 2020), and greedy decoding with a key-value cache."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_mlm.models.attention import AttentionMask
from jax_mlm.models.layers import Builder, Keys, KeysValues
from jax_mlm.models.projection import Projection, Scores
from jax_mlm.models.stack import Embeddings, Stack
from jax_mlm.text.batch import Batch, fold


class EncoderDecoder(nnx.Module):
    """A row holds one sequence. The decoder starts from the padding token."""

    def __init__(self, build: Builder) -> None:
        config = self.config = build.config
        self.dtype = build.execution.dtype
        self.embeddings, self.encoder, self.decoder = (Embeddings(build), Stack(build), Stack(build, decoder=True))
        if not config.tied_output:
            self.output = build.normal((config.padded_vocab, config.width), config.width**-0.5)

    def __call__(
        self, tokens: Array, segments: Array | None = None, *, keys: Keys = None, keep: Array | None = None
    ) -> Array:
        """The encoder's hidden states `[rows, length, width]`; the arguments are as for `Encoder`."""
        segments = jnp.ones_like(tokens, jnp.int32) if segments is None else jnp.asarray(segments, jnp.int32)
        return self.encoder(self.embeddings(tokens, segments), segments, fold(keys, 0), keep=keep)

    def decode(self, encoded: Array, segments: Array, previous: Array, *, keys: Keys = None) -> Array:
        """The decoder's hidden states `[rows, targets, width]`, given the targets shifted right by one."""
        ones = jnp.ones_like(previous, jnp.int32)
        source = encoded, AttentionMask(ones, segments, dropout=self.config.attention_dropout)
        return self.decoder(self.embeddings(previous, ones), ones, fold(keys, 1), source=source)

    def logits(self, hidden: Array) -> Array:
        """Float32 `[..., vocabulary]` from the decoder's hidden states `[..., width]`."""
        return self.projection().logits(hidden)

    def score(self, inputs: Batch, labels: Array, keys: Keys) -> Scores:
        """The cross-entropy of `labels [rows, targets]`, given "tokens", "segments" and the "previous" targets."""
        encoded = self(inputs["tokens"], inputs["segments"], keys=keys)
        return self.projection().score(self.decode(encoded, inputs["segments"], inputs["previous"], keys=keys), labels)

    def projection(self) -> Projection:
        config = self.config
        table = self.embeddings.tokens[...] * config.width**-0.5 if config.tied_output else self.output[...]
        return Projection(table, None, config.vocab_size, self.dtype)

    def generate(self, tokens: Array, segments: Array, forced: Array, pad_id: int, eos_id: int) -> Array:
        """Greedy output `[rows, steps]`, padded after the end-of-sequence token.

        `forced [rows, steps]` holds the tokens that are given, and -1 where the model chooses.
        """
        (rows, steps), config = forced.shape, self.config
        encoded, projection = self(tokens, segments), self.projection()
        sources = [layer.cross.keys_values(encoded) for layer in self.decoder.layers]
        empty = jnp.zeros((rows, steps, config.heads, config.head_width), self.dtype)

        def advance(carry: tuple) -> tuple:
            step, last, done, out, cache = carry
            hidden, cache = self._decode_one(last, step, cache, sources, segments)
            last = jnp.where(forced[:, step] < 0, projection.logits(hidden).argmax(-1), forced[:, step])
            last = jnp.where(done, pad_id, last).astype(jnp.int32)
            return step + 1, last, done | (last == eos_id), out.at[:, step].set(last), cache

        out, done = jnp.full((rows, steps), pad_id, jnp.int32), ~segments.any(-1)
        start = (0, out[:, 0], done, out, [(empty, empty)] * len(sources))
        return jax.lax.while_loop(lambda carry: (carry[0] < steps) & ~carry[2].all(), advance, start)[3]

    def _decode_one(
        self, token: Array, step: Array, cache: list[KeysValues], sources: list[KeysValues], segments: Array
    ) -> tuple[Array, list[KeysValues]]:
        """The hidden state `[rows, width]` after `token [rows]`, and the cache with its keys and values."""
        one = jnp.ones((len(token), 1), jnp.int32)
        # The causal mask hides the part of the cache that is not yet written.
        mask = self.decoder.mask(one, jnp.ones(cache[0][0].shape[:2], jnp.int32))
        mask = replace(mask, query_index=jnp.full((1, 1), step))
        x, updated = self.embeddings(token[:, None], one), []
        for layer, stored, source in zip(self.decoder.layers, cache, sources, strict=True):
            q, fresh = layer.attention.queries_keys_values(x, layer.input_norm(layer.attention_norm), None)
            updated.append(tuple(old.at[:, step].set(new[:, 0]) for old, new in zip(stored, fresh, strict=True)))
            mixed = layer.attention.attend(q, updated[-1], mask)
            x = layer.finish(x, mixed, (source, AttentionMask(one, segments)), None)
        norm = self.decoder.final_norm
        return (x if norm is None else norm(x))[:, 0], updated
