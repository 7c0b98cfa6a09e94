"""What a search keeps of a passage's embedding."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jax_mlm.inference.embedding import TextStates
from jax_mlm.inference.model import Model
from jax_mlm.search.scores import unit


class Vector(NamedTuple):
    """A passage's numbers in one row. Only a sparse vector has `terms`, which say what each number stands for.

    A dense vector may come with the passage's distinct `tokens`, and with `signs [tokens, width / 8]`: a bit for each
    entry of a token's mean state. The bits rank as well as the whole states, in a fiftieth of the room.
    """

    values: np.ndarray
    terms: np.ndarray = np.zeros(0, np.uint32)
    tokens: np.ndarray = np.zeros(0, np.uint32)
    signs: np.ndarray = np.zeros((0, 0), np.uint8)


def passage_vectors(model: Model, texts: list[str], with_tokens: bool) -> list[Vector]:
    """The texts' vectors, as an index stores them. Only a dense model can give them `with_tokens`."""
    if with_tokens:
        by_number = {number: _with_signs(model, text) for number, text in model._with_states(texts, "document")}
        return [by_number[number] for number in range(len(texts))]
    embedded = model.embed(texts, role="document")
    if model.form == "sparse":
        terms = embedded.indices.astype(np.uint32)
        return [Vector(embedded.data[start:stop], terms[start:stop]) for start, stop in pairwise(embedded.indptr)]
    return [Vector(_stored(model, values).ravel()) for values in embedded]


def _stored(model: Model, values: np.ndarray) -> np.ndarray:
    """With vectors of length 1, a search by cosines needs only dot products."""
    return unit(values) if model.similarity == "cosine" else values


def _with_signs(model: Model, text: TextStates) -> Vector:
    tokens = np.unique(text.ids)
    sums = (tokens[:, None] == text.ids).astype(np.float32) @ text.states
    return Vector(_stored(model, text.vector), tokens=tokens.astype(np.uint32), signs=np.packbits(sums > 0, axis=1))
