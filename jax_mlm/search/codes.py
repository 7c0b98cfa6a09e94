"""Compressed vectors, from which faiss picks the candidates in a large index.

Product quantisation (Jégou et al., 2011) keeps 4 bits for each two entries. Scanning all the codes needs no graph or
clusters, so building them is quick, and the result does not depend on how the passages are spread.
"""

import os
from collections.abc import Sequence

import numpy as np

from jax_mlm.search.parts import Part
from jax_mlm.utils import InputError, one_line
from jax_mlm.utils.storage import Path, write_bytes

EXACT_UP_TO = 50_000  # Up to this many passages, all the whole vectors are scanned.
TRAINING_VECTORS = 4096  # This is all that faiss uses for 16 centroids.


def write_codes(path: Path, parts: Sequence[Path], similarity: str) -> None:
    """One part is open at a time."""
    import faiss

    share, draws = -(-TRAINING_VECTORS // len(parts)), np.random.default_rng(0)
    sample = _even(np.concatenate([draws.choice(Part(part).vectors, share) for part in parts]))
    # At length 1, distances rank as cosines do, and the codes estimate them far better if all vectors point one way.
    metric = faiss.METRIC_INNER_PRODUCT if similarity == "dot" else faiss.METRIC_L2
    codes = faiss.IndexPQFastScan(sample.shape[1], sample.shape[1] // 2, 4, metric)
    codes.train(sample)
    for part in parts:
        codes.add(_even(Part(part).vectors))
    write_bytes(path, faiss.serialize_index(codes).data)


class Codes:
    def __init__(self, path: Path) -> None:
        import faiss

        try:
            self._codes = faiss.read_index(os.fspath(path))
        except RuntimeError as error:
            raise InputError(f"{path} is missing or damaged ({one_line(error)}). Run `jax-mlm index` again") from error

    def nearest(self, query: np.ndarray, count: int) -> np.ndarray:
        """The numbers of about the `count` nearest passages to `query [1, size]`."""
        found = self._codes.search(_even(query), count)[1][0]
        return found[found >= 0]


def _even(vectors: np.ndarray) -> np.ndarray:
    return np.pad(vectors, ((0, 0), (0, 1))) if vectors.shape[1] % 2 else vectors
