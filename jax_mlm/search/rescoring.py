"""Reorders a hybrid search's best passages by the model's token vectors, and then by feedback. It needs no training."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from jax_mlm.inference.embedding import TextStates
from jax_mlm.search.keywords import idf
from jax_mlm.search.scores import ROUNDING, Key, fused, unit
from jax_mlm.search.vectors import Vector

RESCORED = 50
TOKEN_SHARE = 0.7  # The token vectors' weight beside the fused score.
FEEDBACK_SHARE = 0.5
FEEDBACK_TEMPERATURE = 0.1  # A passage that scores this much less than another counts 1/e as much in the feedback.
USUAL_LEAD = 0.2  # Up to this share of its score, the lead of BM25's best passage says little.
LEAD_WEIGHT = 2


class Query(NamedTuple):
    text: str
    embedded: TextStates


class TokenCounts:
    """In how many passages each token of a vocabulary occurs."""

    def __init__(self, vocabulary_size: int) -> None:
        self._counts = np.zeros(vocabulary_size, np.int64)
        self._passages = 0

    def add(self, tokens: np.ndarray, passages: int) -> None:
        """`tokens` holds the distinct tokens of each of so many `passages`."""
        self._counts += np.bincount(tokens, minlength=len(self._counts))
        self._passages += passages

    def idf(self, ids: np.ndarray) -> np.ndarray:
        return idf(self._counts[ids], self._passages)


def hybrid_scores(
    query: Query,
    by_model: Mapping[Key, float],
    by_keywords: Mapping[Key, float],
    vector_of: Callable[[Key], Vector],
    counts: TokenCounts | None,
) -> dict[Key, float]:
    """The two sides' `fused` scores, in which the best passages get new ones from the range that they had.

    Without `counts`, the passages have no token vectors, and there is only feedback.
    """
    scores = fused(by_model, by_keywords)
    best = sorted(scores, key=scores.__getitem__, reverse=True)[:RESCORED]
    if len(best) < 2:
        return scores
    vectors = [vector_of(key) for key in best]
    old = np.array([scores[key] for key in best])
    new = _from_0_to_1(old)
    if counts:
        matches = _best_matches(query.embedded.states, vectors)
        new = _blend(new, counts.idf(query.embedded.ids) @ matches, TOKEN_SHARE)
    if any(map(str.isdigit, query.text)):  # A model hardly tells numbers apart, such as those of two invoices.
        new += _bonus_for_keywords(np.array([by_keywords.get(key, 0) for key in best]))
    new = _blend(new, _feedback(new, vectors), FEEDBACK_SHARE)
    in_range = old.min() + np.ptp(old) * _from_0_to_1(new)
    return scores | dict(zip(best, in_range.tolist(), strict=True))


def _best_matches(states: np.ndarray, vectors: Sequence[Vector]) -> np.ndarray:
    """`[query's tokens, passages]`: how well each token's best match in each passage fits, as in ColBERT.

    The signs are read as 0 and 1. With -1 and 1, all passages' scores would be scaled and shifted alike.
    """
    directions = unit(states).T
    width = len(directions)
    matches = [(np.unpackbits(vector.signs, axis=1, count=width) @ directions).max(0) for vector in vectors]
    return np.stack(matches, 1)


def _bonus_for_keywords(scores: np.ndarray) -> np.ndarray:
    """From BM25's `scores [passages]`: a bonus for the best one, which grows with its lead over the second."""
    second, first = np.sort(scores)[-2:]
    lead = 1 - second / first if first else 0
    return (scores == first) * LEAD_WEIGHT * max(lead - USUAL_LEAD, 0)


def _feedback(scores: np.ndarray, vectors: Sequence[Vector]) -> np.ndarray:
    """`[passages]`: each one's similarity to the best of them.

    If one passage is far ahead, it is the only one that counts. It is the most similar to itself, and so stays first.
    """
    directions = unit(np.stack([vector.values for vector in vectors]))
    return directions @ (softmax(scores / FEEDBACK_TEMPERATURE) @ directions)


def _blend(scores: np.ndarray, others: np.ndarray, share: float) -> np.ndarray:
    return (1 - share) * scores + share * _from_0_to_1(others)


def _from_0_to_1(scores: np.ndarray) -> np.ndarray:
    """Scores that differ only by rounding become ones, so that the rounding decides nothing."""
    span = np.ptp(scores)
    if span <= ROUNDING * np.abs(scores).max():
        return np.ones(len(scores))
    return (scores - scores.min()) / span
