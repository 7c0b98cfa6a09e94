"""A randomised singular value decomposition of a sparse matrix (Halko et al., 2011, arXiv:0909.4061)."""

import numpy as np
import scipy


def singular_vectors(matrix: "scipy.sparse.sparray", count: int, spare: int, power_steps: int) -> np.ndarray:
    """The first right singular vectors of `matrix [rows, columns]`, as `[columns, at most count]`.

    It works with `spare` more vectors than it returns, and refines them `power_steps` times.
    """
    count = max(min(count, min(matrix.shape) // 2), 1)  # With all the vectors, no two columns would be alike.
    basis = np.random.default_rng(0).standard_normal((matrix.shape[0], count + spare), np.float32)
    for _ in range(power_steps):
        basis = np.linalg.qr(matrix @ (matrix.T @ basis))[0]
    projected = matrix.T @ basis
    _, eigenvectors = np.linalg.eigh(projected.T @ projected)  # In rising order of their eigenvalues.
    vectors = projected @ eigenvectors[:, ::-1][:, :count]
    return vectors / np.maximum(np.linalg.norm(vectors, axis=0), 1e-12)
