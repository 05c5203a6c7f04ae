"""The off-diagonal entries of a covariance matrix, as numbers between −1 and 1.

If all of them are fitted, these are partial correlations, of which any values give a positive definite matrix.
Otherwise they are plain correlations, so that the other entries keep their values.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch

from latentdrift.ops.linalg import compute_cholesky


def compute_correlations(covariance: np.ndarray, fitted_count: int) -> np.ndarray:
    """Return a matrix with the numbers in its upper triangle. `fitted_count` entries of that triangle are fitted."""
    stds = np.sqrt(covariance.diagonal()).clip(1e-100)
    correlation = covariance / stds / stds[:, None]
    if fitted_count < math.comb(len(covariance), 2):
        return correlation
    factor = compute_cholesky(torch.from_numpy(correlation)[None, None])[0, 0].numpy()
    remaining_variances = 1 - np.cumsum(factor**2, 1) + factor**2
    return (factor / np.sqrt(remaining_variances.clip(1e-100))).T


def set_correlations(covariances: np.ndarray, correlations: Mapping[tuple[int, ...], np.ndarray]) -> None:
    """Fill entries of `covariances` [K, D, D] from its diagonal and from numbers [K] by upper-triangle position."""
    size = covariances.shape[1]
    matrix = np.zeros_like(covariances) + np.eye(size)
    for (row, column), values in correlations.items():
        matrix[:, column, row] = values
    if len(correlations) == math.comb(size, 2):
        matrix[..., 1:] *= np.sqrt(np.cumprod(1 - matrix**2, 2)[..., :-1])
        matrix = matrix @ matrix.mT
    for row, column in correlations:
        scale = np.sqrt(covariances[:, row, row] * covariances[:, column, column])
        covariances[:, row, column] = covariances[:, column, row] = matrix[:, column, row] * scale
