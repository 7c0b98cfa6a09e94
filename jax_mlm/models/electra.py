"""ELECTRA's two towers. The parent owns the embeddings, so no parameter has two names."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from jax_mlm.models.config import ModelConfig
from jax_mlm.models.heads import DetectorHead, TokenHead
from jax_mlm.models.layers import Builder
from jax_mlm.models.params import Params, renamed
from jax_mlm.models.stack import Embeddings, Stack


class ElectraPair(nnx.Module):
    """With `disentangled`, the discriminator reads the shared embeddings without training them, and adds
    a zero-initialised copy of its own."""

    def __init__(self, build: Builder, generator: ModelConfig, disentangled: bool) -> None:
        self.embeddings, self.encoder, self.detector = Embeddings(build), Stack(build), DetectorHead(build)
        small = replace(build, config=generator)
        self.generator, self.token_head = Stack(small), TokenHead(small)
        self.embedding_delta = _zeroed(Embeddings(build)) if disentangled else None

    def propose(self, tokens: jax.Array, segments: jax.Array, keep: jax.Array, keys: jax.Array | None) -> jax.Array:
        """The generator's logits `[rows, K, padded vocabulary]` at `keep [rows, K]`."""
        hidden = self.generator(self.embeddings(tokens, segments), segments, keys, keep=keep)
        return self.token_head.projection(self.embeddings.tokens[...]).padded_logits(self.token_head(hidden))

    def detect(self, tokens: jax.Array, segments: jax.Array, keys: jax.Array | None) -> jax.Array:
        """The discriminator's logits `[rows, length]`."""
        embeddings = self.embeddings
        if self.embedding_delta is not None:
            graph, shared = nnx.split(embeddings)
            own = jax.tree.map(jnp.add, jax.lax.stop_gradient(shared), nnx.state(self.embedding_delta))
            embeddings = nnx.merge(graph, own)
        return self.detector(self.encoder(embeddings(tokens, segments), segments, keys))


def _zeroed(module: Embeddings) -> Embeddings:
    graph, state = nnx.split(module)
    return nnx.merge(graph, jax.tree.map(jnp.zeros_like, state))


def split_towers(params: Params) -> tuple[Params, Params]:
    """A pair's parameters as those of two plain encoders: the discriminator and the generator."""
    shared = renamed(params, embeddings="embeddings")
    delta = renamed(params, embedding_delta="embeddings")
    own = {name: value + delta[name] if delta else value for name, value in shared.items()}
    return (
        own | renamed(params, encoder="encoder", detector="detector"),
        shared | renamed(params, generator="encoder", token_head="token_head"),
    )
