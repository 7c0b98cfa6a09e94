"""Turns a classifier's logits into predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from jax_mlm.models import MULTI_LABEL


@dataclass(frozen=True)
class Prediction:
    """The likeliest label with its probability, and every label's. A model with one output has only a `score`."""

    label: str | None
    score: float
    probabilities: dict[str, float]


@dataclass(frozen=True)
class MultiLabelPrediction(Prediction):
    """From a model that may give several labels. `labels` are those whose probability is above 0.5, likeliest first."""

    labels: list[str]


def predictions(logits: np.ndarray, labels: Sequence[str], problem_type: str | None = None) -> list[Prediction]:
    """One for each row of `logits [examples, labels]`. The outputs of a regression stay as they are."""
    if len(labels) == 1:
        return [Prediction(None, float(score), {}) for score in logits[:, 0]]
    if problem_type == MULTI_LABEL:
        return [_several_labels(labels, row) for row in scipy.special.expit(logits).tolist()]
    scores = logits if problem_type == "regression" else scipy.special.softmax(logits, -1)
    return [_likeliest(labels, row) for row in scores.tolist()]


def _likeliest(labels: Sequence[str], row: list[float]) -> Prediction:
    probabilities = dict(zip(labels, row, strict=True))
    best = max(probabilities, key=probabilities.__getitem__)
    return Prediction(best, probabilities[best], probabilities)


def _several_labels(labels: Sequence[str], row: list[float]) -> MultiLabelPrediction:
    best = _likeliest(labels, row)
    probabilities = best.probabilities
    likely = [label for label, probability in probabilities.items() if probability > 0.5]
    likely.sort(key=probabilities.__getitem__, reverse=True)
    return MultiLabelPrediction(best.label, best.score, probabilities, likely)
