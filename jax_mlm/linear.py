"""Linear models on a frozen encoder's vectors. They are what a probe scores, and what a new head starts as."""

from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import scipy

Link = Literal["softmax", "sigmoid", "identity"]  # What turns a linear model's outputs into predictions.

PENALTIES = np.logspace(-5, 2, 15)  # They suit standardised features, and are multiplied by the number of examples.
# A logistic regression's weights have a normal prior. Its variance is for centred vectors of length 1. Many classes lie
# closer together than a few, so they need larger weights.
VARIANCE_PER_CLASS = 0.25
MOST_VARIANCE = 20
CLEAR_GAIN = 0.9  # A higher variance is taken only if it multiplies the cross-validated loss by less than this.
FOLDS = 3
SIGMOID_VARIANCE = 10
CAUTION = 1.4  # For a head that gives scores; see `ridge`.
ITERATIONS = 60


class LinearModel(NamedTuple):
    kernel: np.ndarray  # `[size, outputs]`.
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


def fit(features: np.ndarray, targets: np.ndarray, link: Link) -> LinearModel:
    """A regularised model from `features [n, size]` to `targets [n, outputs]`, which are scores or probabilities."""
    centre = features.mean(0)
    length = np.sqrt(features.var(0).sum()) + 1e-6
    scaled = (features - centre) / length
    if link == "identity":
        bias = targets.mean(0)
        scale = np.sqrt(features.shape[1])  # It gives each feature a variance of about 1.
        kernel = scale * ridge(scale * scaled.astype(float), targets - bias, CAUTION)
    else:
        variance = _softmax_variance(scaled, targets) if link == "softmax" else SIGMOID_VARIANCE
        kernel, bias = logistic(scaled, targets, link, variance)
    kernel = kernel / length
    return LinearModel(kernel.astype(np.float32), (bias - centre @ kernel).astype(np.float32))


def _softmax_variance(features: np.ndarray, targets: np.ndarray) -> float:
    """A low variance leaves training more to learn from, but it fits too little if the classes lie far apart."""
    folds = np.argsort(np.argsort(targets.argmax(1), kind="stable")) % FOLDS  # Each gets its share of each class.

    @cache
    def held_out_loss(variance: float) -> float:
        loss = 0.0
        for fold in range(FOLDS):
            is_held = folds == fold
            logits = logistic(features[~is_held], targets[~is_held], "softmax", variance)(features[is_held])
            loss -= (targets[is_held] * (logits - scipy.special.logsumexp(logits, 1, keepdims=True))).sum()
        return loss

    variance = min(VARIANCE_PER_CLASS * targets.shape[1], MOST_VARIANCE)
    while 4 * variance <= MOST_VARIANCE and held_out_loss(4 * variance) < CLEAR_GAIN * held_out_loss(variance):
        variance *= 4
    return variance


def logistic(features: np.ndarray, targets: np.ndarray, link: Link, variance: float) -> LinearModel:
    """The most probable weights, by L-BFGS. The bias has a prior too, or a label that never occurs would have none."""
    count, size = features.shape
    outputs = targets.shape[1]
    shares = (targets.sum(0) + 0.5) / (count + 1)
    usual_bias = np.log(shares * outputs) if link == "softmax" else scipy.special.logit(shares)
    # The bias is the weight of one more feature. That is small, so that the bias is as easy to fit as the others.
    constant = 0.25
    features = np.pad(features, [(0, 0), (0, 1)], constant_values=constant).astype(np.float32)
    usual_bias = usual_bias.astype(np.float32)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(size + 1, outputs)
        logits = features @ weights.astype(np.float32) + usual_bias
        if link == "softmax":
            log_probabilities = scipy.special.log_softmax(logits, 1)
            losses = -targets * log_probabilities
            probabilities = np.exp(log_probabilities)
        else:
            losses = np.logaddexp(0, logits) - targets * logits
            probabilities = scipy.special.expit(logits)
        loss = losses.sum(dtype=float) + np.square(weights).sum() / (2 * variance)
        gradient = features.T @ (probabilities - targets) + weights / variance
        return loss, gradient.ravel()

    start = np.zeros((size + 1) * outputs)
    options = {"maxiter": ITERATIONS, "maxcor": 5, "ftol": 1e-6}
    found = scipy.optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    weights = found.x.reshape(size + 1, outputs)
    return LinearModel(weights[:-1], usual_bias + constant * weights[-1])


def cross_validated(features: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Predictions `[n, outputs]` for `features [n, size]`, each from a regression on the other `folds [n]`."""
    features = np.nan_to_num(features.astype(float))
    predictions = np.zeros(targets.shape)
    for fold in np.unique(folds):
        is_training = folds != fold
        centre = features[is_training].mean(0)
        scale = features[is_training].std(0) + 1e-6
        offset = targets[is_training].mean(0)
        standardised = (features - centre) / scale
        weights = ridge(standardised[is_training], targets[is_training] - offset)
        predictions[~is_training] = standardised[~is_training] @ weights + offset
    return predictions


def ridge(features: np.ndarray, targets: np.ndarray, caution: float = 1.0) -> np.ndarray:
    """Weights `[size, outputs]` for centred data. Generalised cross-validation picks the penalty.

    With fewer examples than features it often picks too low a one. `caution` multiplies the fit's degrees of freedom.
    """
    count = len(features)
    eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)
    projected = eigenvectors.T @ (features.T @ targets)
    inverses = 1 / (eigenvalues.clip(0) + count * PENALTIES[:, None])  # [penalties, size]
    shrinkage = eigenvalues * inverses
    # Each penalty's residual sum of squares follows from the eigenbasis, so no penalty needs a fit of its own.
    squared_errors = np.square(targets).sum() - ((2 - shrinkage) * inverses) @ np.square(projected).sum(1)
    degrees_of_freedom = np.maximum(count - 1 - caution * shrinkage.sum(1), 1e-9)
    best = np.argmin(squared_errors.clip(1e-9) / np.square(degrees_of_freedom))
    return eigenvectors @ (inverses[best][:, None] * projected)
