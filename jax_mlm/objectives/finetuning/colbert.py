"""Late interaction (Khattab and Zaharia, 2020, arXiv:2004.12832): a text keeps one vector for each token.

Each token of a query finds its nearest token in a document, and the score is the sum of those cosines.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.models import MASK_VALUE, DenseConfig, Encoder, Params, Pooling, Pretrained, matmul, token_vectors, without
from jax_mlm.objectives.base import Arrays
from jax_mlm.objectives.finetuning.pairs import InBatchNegatives, RetrieverConfig
from jax_mlm.objectives.finetuning.task import local_shard
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import AXES, segment_positions
from jax_mlm.utils import require, require_at_least

# The least length of a query. A shorter one is filled up with mask tokens, which learn to stand for related words.
MIN_QUERY_LENGTH = 32


@dataclass(frozen=True)
class ColbertConfig(RetrieverConfig):
    vector_size: int = 128
    query_length: int = 64

    def __post_init__(self) -> None:
        require_at_least(self, 1, "vector_size")
        require_at_least(self, MIN_QUERY_LENGTH, "query_length")


@register_objective("colbert")
class Colbert(InBatchNegatives):
    Config = ColbertConfig
    needs_token = "mask"
    size_keys = ("vector_size",)

    @classmethod
    def inherited_settings(cls, model: Pretrained, given: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().inherited_settings(model, given)
        pooling = model.pooling
        if pooling is not None and pooling.form == "tokens":
            settings["vector_size"] = pooling.size(model.config.width)
            settings["query_length"] = max(pooling.query_length or ColbertConfig.query_length, MIN_QUERY_LENGTH)
        return settings

    def _pooling(self) -> Pooling:
        projection = DenseConfig(self.model.width, self.config.vector_size, bias=False, activation=None)
        default = Pooling(
            form="tokens", similarity="maxsim", normalize=True, query_padding=MIN_QUERY_LENGTH, dense=(projection,)
        )
        pooling = self._inherited_pooling(default)
        padding = pooling.query_padding
        require(padding <= min(self.length, self.config.query_length), f"data.length must be at least {padding}")
        return replace(pooling, query_length=self.config.query_length)

    def starting_params(self, model: Pretrained) -> Params:
        """A new projection is orthogonal, so it keeps the angles between the states as far as its size allows."""
        params = super().starting_params(model)
        if model.pooling and model.pooling.form == "tokens":
            return params
        shape = (self.model.width, self.config.vector_size)
        left, _, right = np.linalg.svd(np.random.default_rng(0).standard_normal(shape), full_matrices=False)
        return without(params, "dense") | {"dense.0.linear.kernel": (left @ right).astype(np.float32)}

    def represent(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        """`[rows, length, size]`."""
        return token_vectors(model, inputs, keys)

    def contrast(self, vectors: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        queries = self.batch_size  # The table of all texts holds this many queries, and then the documents.
        table_size = self.batch_size * self.texts
        segments = inputs["segments"].reshape(-1, self.length)
        places = inputs["place"].reshape(len(segments), -1)  # `[rows, slots]`: each text's index in that table.
        text_of_token = jnp.take_along_axis(places, jnp.maximum(segments - 1, 0), 1)
        text_of_token = jnp.where(segments > 0, text_of_token, table_size)  # Padding falls outside the table.
        positions = segment_positions(segments)

        def by_text(x: Array) -> Array:
            """From `[rows, length, ...]` on each device to `[all texts, length, ...]`, with zeros after a text."""
            table = jnp.zeros((table_size, max(self.query_length, self.document_length), *x.shape[2:]), x.dtype)
            return jax.lax.psum(table.at[text_of_token, positions].add(x, mode="drop"), AXES)

        table = by_text(vectors.reshape(*segments.shape, -1))
        real = by_text(jnp.ones_like(segments)) > 0
        local_queries = local_shard(table[:queries, : self.query_length])
        # The axes are the query, its token, the document, and its token.
        cosines = matmul("qid,njd->qinj", local_queries, table[queries:])
        # Unlike `max`, `argmax` and a gather keep only the indices for the backward pass.
        # Queries need no mask: the zeros after a query add 0 to its score, and its mask tokens are meant to count.
        nearest = jnp.where(real[queries:], cosines, MASK_VALUE).argmax(-1, keepdims=True)
        scores = jnp.take_along_axis(cosines, nearest, -1).sum((1, 3))
        return self._choose_documents(scores, inputs)
