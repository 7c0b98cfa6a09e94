"""Scoring documents for a query, and fusing two rankings."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np
import scipy

FUSION_DEPTH = 100  # Each side of a hybrid search puts forward at least this many documents.
MODEL_SHARE = 0.5  # The model's weight in a hybrid score. BM25 has the rest.
Key = TypeVar("Key", bound=Hashable)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def similarities(queries: Any, documents: Any, kind: str) -> np.ndarray:
    """`[queries, documents]` from what `Model.embed` gives, by `Model.similarity`. A distance is negated."""
    if kind == "maxsim":
        tokens, starts = np.concatenate(documents), np.cumsum([0, *map(len, documents)])[:-1]
        return np.stack([max_similarities(query, tokens, starts) for query in queries])
    if not isinstance(queries, np.ndarray):  # Sparse weights are always compared by their dot product.
        return (queries @ documents.T).toarray()
    if kind in ("cosine", "dot"):
        return queries @ documents.T if kind == "dot" else unit(queries) @ unit(documents).T
    metric = "euclidean" if kind == "euclidean" else "cityblock"
    return -scipy.spatial.distance.cdist(queries, documents, metric).astype(np.float32)


def max_similarities(query: np.ndarray, tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Late interaction's scores `[documents]` for `query [its tokens, size]`.

    `tokens [all tokens, size]` holds one document after another, and each begins at its entry of `starts [documents]`.
    """
    return np.maximum.reduceat(query @ tokens.T, starts, axis=1).sum(0)


def highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest of `scores [n]`, in no order."""
    return np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))


def fused(by_model: Mapping[Key, float], by_keywords: Mapping[Key, float]) -> dict[Key, float]:
    """The weighted sum of the two sides' scores, each scaled to [0, 1] (Bruch et al., 2023, arXiv:2210.11934).

    A side that did not find a document gives it 0.
    """
    total = dict.fromkeys([*by_model, *by_keywords], 0.0)
    # If the keywords found fewer documents than the model did, the others are known to score 0.
    keyword_floor = min(by_keywords.values(), default=0) if len(by_keywords) >= len(by_model) else 0
    floors = min(by_model.values(), default=0), keyword_floor
    for share, floor, found in zip((MODEL_SHARE, 1 - MODEL_SHARE), floors, (by_model, by_keywords), strict=True):
        span = max(found.values(), default=0) - floor
        for key, score in found.items():
            total[key] += share * ((score - floor) / span if span else float(score > 0))
    return total
