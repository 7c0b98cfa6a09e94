"""Ridge regression with cross-validation, which is what a probe fits on a frozen model's states."""

import numpy as np

PENALTIES = np.logspace(-5, 2, 15)  # They suit standardised features, and are multiplied by the number of examples.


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


def ridge(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Weights `[size, outputs]` for centred data. Generalised cross-validation picks the penalty."""
    count = len(features)
    eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)
    projected = eigenvectors.T @ (features.T @ targets)
    inverses = 1 / (eigenvalues.clip(0) + count * PENALTIES[:, None])  # [penalties, size]
    shrinkage = eigenvalues * inverses
    # Each penalty's residual sum of squares follows from the eigenbasis, so no penalty needs a fit of its own.
    squared_errors = np.square(targets).sum() - ((2 - shrinkage) * inverses) @ np.square(projected).sum(1)
    degrees_of_freedom = np.maximum(count - 1 - shrinkage.sum(1), 1e-9)
    best = np.argmin(squared_errors / np.square(degrees_of_freedom))
    return eigenvectors @ (inverses[best][:, None] * projected)
