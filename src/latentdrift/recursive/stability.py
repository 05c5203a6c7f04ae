"""Limit the spectral radius of a transition matrix."""

import numpy as np
from scipy.linalg import schur

from latentdrift.recursive.matrices import compute_spectral_radius


def project_spectrum(matrix: np.ndarray, radius: float) -> np.ndarray:
    """Scale each eigenvalue whose modulus exceeds `radius` to that modulus, and keep the others.

    It uses the real Schur form, which exists even if `matrix` is defective.
    """
    if compute_spectral_radius(matrix) <= radius:
        return matrix
    schur_form, schur_vectors = schur(matrix)
    start = 0
    while start < len(matrix):
        is_complex_pair = start + 1 < len(matrix) and schur_form[start + 1, start] != 0
        stop = start + (2 if is_complex_pair else 1)
        diagonal_block = schur_form[start:stop, start:stop]
        diagonal_block *= radius / max(compute_spectral_radius(diagonal_block), radius)
        start = stop
    return schur_vectors @ schur_form @ schur_vectors.T
