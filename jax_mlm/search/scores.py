"""Scoring documents for a query, and fusing two rankings."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np
import scipy

FUSION_DEPTH = 100  # Each side of a hybrid search puts forward at least this many documents.
MODEL_SHARE = 0.5  # The model's weight in a hybrid score. BM25 has the rest.
ROUNDING = 1e-6  # Scores that differ by this share of their size count as equal.
Key = TypeVar("Key", bound=Hashable)


def unit(vectors: np.ndarray) -> np.ndarray:
    """The vectors `[..., size]`, scaled to length 1."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def similarities(queries: Any, documents: Any, kind: str) -> np.ndarray:
    """`[queries, documents]` from what `Model.embed` gives, by `Model.similarity`. A distance is negated."""
    if kind == "maxsim":
        tokens = np.concatenate(documents)
        starts = np.cumsum([0, *map(len, documents)])[:-1]
        return np.stack([max_similarities(query, tokens, starts) for query in queries])
    if not isinstance(queries, np.ndarray):  # Sparse weights are always compared by their dot product.
        return (queries @ documents.T).toarray()
    if kind == "dot":
        return queries @ documents.T
    if kind == "cosine":
        return unit(queries) @ unit(documents).T
    metric = "euclidean" if kind == "euclidean" else "cityblock"
    return -scipy.spatial.distance.cdist(queries, documents, metric).astype(np.float32)


def max_similarities(query: np.ndarray, tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Late interaction's scores `[documents]` for `query [its tokens, size]`.

    `tokens [all tokens, size]` holds one document after another, and each begins at its entry of `starts [documents]`.
    """
    return np.maximum.reduceat(query @ tokens.T, starts, axis=1).sum(0)


def highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest of `scores [n]`, in no order."""
    if count >= len(scores):
        return np.arange(len(scores))
    return np.argpartition(-scores, count)[:count]


def fused(by_model: Mapping[Key, float], by_keywords: Mapping[Key, float]) -> dict[Key, float]:
    """The weighted sum of the two sides' scores, each scaled to [0, 1] (Bruch et al., 2023, arXiv:2210.11934).

    A side that did not find a document gives it 0.
    """
    model_floor = min(by_model.values(), default=0)
    # If the keywords found fewer documents than the model did, the others are known to score 0.
    keyword_floor = min(by_keywords.values(), default=0) if len(by_keywords) >= len(by_model) else 0
    total = dict.fromkeys([*by_model, *by_keywords], 0.0)
    for key, score in _scaled(by_model, model_floor).items():
        total[key] += MODEL_SHARE * score
    for key, score in _scaled(by_keywords, keyword_floor).items():
        total[key] += (1 - MODEL_SHARE) * score
    return total


def _scaled(scores: Mapping[Key, float], floor: float) -> dict[Key, float]:
    """`floor` becomes 0 and the highest score 1. If these are equal, a score above 0 becomes 1."""
    span = max(scores.values(), default=0) - floor
    if span <= ROUNDING * abs(floor):
        return {key: float(score > 0) for key, score in scores.items()}
    return {key: (score - floor) / span for key, score in scores.items()}
