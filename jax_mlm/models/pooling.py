"""One vector for each of the texts that are packed into a row."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_mlm.models.attention import HIDDEN
from jax_mlm.models.products import matmul
from jax_mlm.text.batch import Batch


def pooled(model: Any, batch: Batch, mode: str, keys: jax.Array | None = None) -> jax.Array:
    """`[rows, slots, width]` for packed texts (see `examples`), by "first", "mean" or "max"; `keys` turn dropout on."""
    tokens, segments = batch["tokens"], batch["segments"]
    members = segments[:, None, :] == jnp.arange(1, batch["sequence"].shape[1] + 1)[:, None]
    # With a single type there is nothing to tell a pair's two texts by.
    types = {"types": batch["types"]} if model.config.token_types > 1 else {}
    if mode == "first":
        return model(tokens, segments, keys=keys, keep=members.argmax(-1), **types)
    hidden, sizes = model(tokens, segments, keys=keys, **types), members.sum(-1, keepdims=True)
    if mode == "max":
        return jnp.where(sizes > 0, jnp.where(members[..., None], hidden[:, None], HIDDEN).max(2), 0)
    return matmul("bsl,blw->bsw", members.astype(hidden.dtype), hidden) / jnp.maximum(sizes, 1)
