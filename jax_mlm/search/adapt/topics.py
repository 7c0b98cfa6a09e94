"""Latent semantic analysis (Deerwester et al., 1990), which is one of the teachers."""

import numpy as np
from scipy import sparse

from jax_mlm.svd import singular_vectors

# The randomised decomposition takes this many more axes than it keeps, and refines them this often.
SPARE_AXES = 64
POWER_STEPS = 3


def main_axes(matrix: sparse.csr_array, count: int) -> np.ndarray:
    """`[terms, at most count]` for `matrix [documents, terms]`, in which each document counts alike."""
    lengths = np.sqrt((matrix**2).sum(1))
    matrix = matrix.multiply(1 / (lengths[:, None] + 1e-9)).tocsr()
    return singular_vectors(matrix, count, SPARE_AXES, POWER_STEPS)
