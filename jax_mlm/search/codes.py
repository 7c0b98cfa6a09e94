"""Compressed vectors, from which faiss picks the candidates in a large index.

Product quantisation (Jégou et al., 2011) keeps 4 bits for each two entries. Scanning all the codes needs no graph or
clusters, so building them is quick, and the result does not depend on how the passages are spread.
"""

import math
import os
from collections.abc import Sequence

import numpy as np

from jax_mlm.search.parts import Part
from jax_mlm.utils import InputError, one_line
from jax_mlm.utils.storage import Path, write_bytes

EXACT_UP_TO = 50_000  # Up to this many passages, all the whole vectors are scanned.
TRAINING_VECTORS = 4096  # This is all that faiss uses for 16 centroids.
CODE_BITS = 4  # For each two entries of a vector.


def write_codes(path: Path, parts: Sequence[Path], similarity: str) -> None:
    """Compresses the vectors of all the `parts` into one file. One part is open at a time."""
    import faiss

    random = np.random.default_rng(0)
    vectors_per_part = math.ceil(TRAINING_VECTORS / len(parts))
    sample = np.concatenate([random.choice(Part(part).vectors, vectors_per_part) for part in parts])
    sample = _with_even_size(sample)
    size = sample.shape[1]
    # At length 1, distances rank as cosines do, and the codes estimate them far better if all vectors point one way.
    metric = faiss.METRIC_INNER_PRODUCT if similarity == "dot" else faiss.METRIC_L2
    codes = faiss.IndexPQFastScan(size, size // 2, CODE_BITS, metric)
    codes.train(sample)
    for part in parts:
        codes.add(_with_even_size(Part(part).vectors))
    write_bytes(path, faiss.serialize_index(codes).data)


class Codes:
    """The file that `write_codes` wrote, in memory."""

    def __init__(self, path: Path) -> None:
        import faiss

        try:
            self._codes = faiss.read_index(os.fspath(path))
        except RuntimeError as error:
            raise InputError(f"{path} is missing or damaged ({one_line(error)}). Run `jax-mlm index` again") from error

    def nearest(self, query: np.ndarray, count: int) -> np.ndarray:
        """The numbers of about the `count` nearest passages to `query [1, size]`."""
        _, [numbers] = self._codes.search(_with_even_size(query), count)
        return numbers[numbers >= 0]  # faiss fills a short result up with -1.


def _with_even_size(vectors: np.ndarray) -> np.ndarray:
    """A code stands for two entries, so a vector of odd size gets a zero at its end."""
    return np.pad(vectors, ((0, 0), (0, 1))) if vectors.shape[1] % 2 else vectors
