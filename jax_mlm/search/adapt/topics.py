"""Latent semantic analysis (Deerwester et al., 1990), which is one of the teachers."""

import numpy as np
from scipy import sparse

from jax_mlm.search.scores import unit

# The randomised decomposition takes this many more axes than it keeps, and refines them this often.
SPARE_AXES = 64
POWER_STEPS = 3


def main_axes(matrix: sparse.csr_array, count: int) -> np.ndarray:
    """`[terms, at most count]` for `matrix [documents, terms]`, in which each document counts alike.

    It is a randomised singular value decomposition (Halko et al., 2011, arXiv:0909.4061).
    """
    lengths = np.sqrt((matrix**2).sum(1))
    matrix = matrix.multiply(1 / (lengths[:, None] + 1e-9)).tocsr()
    count = max(min(count, min(matrix.shape) // 2), 1)  # With all the axes, no two terms would be alike.
    basis = np.random.default_rng(0).standard_normal((matrix.shape[0], count + SPARE_AXES), np.float32)
    for _ in range(POWER_STEPS):
        basis = np.linalg.qr(matrix @ (matrix.T @ basis))[0]
    projected = matrix.T @ basis
    _, eigenvectors = np.linalg.eigh(projected.T @ projected)  # In rising order of their eigenvalues.
    axes = projected @ eigenvectors[:, ::-1][:, :count]
    return unit(axes.T).T
