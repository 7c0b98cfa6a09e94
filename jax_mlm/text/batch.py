"""What the data pipeline, the models and the objectives agree on.

A batch is a dictionary of arrays that share their leading (row) axes:

    tokens       [..., length] int32
    segments     [..., length] int32   1, 2, ... for the documents in a row; 0 for padding
    word_starts  [..., length] bool
    index        [..., 2] uint32       the high and low 32 bits of the row's number in the whole run
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Batch = dict[str, Any]
AXES = ("data", "fsdp")  # The axes of the device mesh. Rows are split over both.


@dataclass(frozen=True)
class Vocabulary:
    """The special token ids that an objective needs, without the tokenizer itself.

    A text is put between `prefix` and `suffix`. In a pair, `middle` separates the two texts, and the second
    text has the token type `pair_type`. A text that is too long loses its end, or with `cut_left` its start.
    """

    size: int
    pad: int
    mask: int | None = None
    eos: int | None = None
    special: tuple[int, ...] = ()
    sentinels: tuple[int, ...] = ()
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    middle: tuple[int, ...] = ()
    pair_type: int = 0
    cut_left: bool = False


@dataclass(frozen=True)
class RowLayout:
    """How documents become rows of `length` tokens.

    Each piece of a document is a segment between `prefix` and `suffix`. With a `separator`, documents are
    instead joined by it, and a row is one segment.
    """

    length: int
    pad: int
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    separator: int | None = None


def segment_positions(segments: Array) -> Array:
    """`[..., length]` positions that restart at each segment, and are 0 in padding."""
    index = jnp.arange(segments.shape[-1], dtype=jnp.int32)
    begins = segments != jnp.roll(segments, 1, -1)
    segment_starts = jax.lax.cummax(jnp.where(begins, index, 0), axis=segments.ndim - 1)
    return jnp.where(segments > 0, index - segment_starts, 0)


def row_keys(key: Array, index: Array) -> Array:
    """One key per row from `index [rows, 2]`, so that randomness does not depend on where a row is run."""

    def row_key(high_and_low: Array) -> Array:
        return jax.random.fold_in(jax.random.fold_in(key, high_and_low[0]), high_and_low[1])

    return jax.vmap(row_key)(index)


def fold(keys: Any, number: int | Array) -> Any:
    """Folds `number` into each of `keys [rows]`. None, which means "no dropout", stays None."""
    return None if keys is None else jax.vmap(lambda key: jax.random.fold_in(key, number))(keys)
