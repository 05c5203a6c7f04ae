"""Standard errors from the observed information, and the parameters that have none."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from latentdrift.fitting.likelihood import Likelihood, Optimum, Sensitivities

_MIN_EIGENVALUE = 1e-8  # of the sensitivities' correlation matrix
_MIN_LOADING = 1e-3  # of a parameter on the directions without information
_BOUND_DISTANCE = 10.0  # in a logarithmic coordinate
_BOUND_TOLERANCE = 0.05  # of the log-likelihood
_VALUE_STEP = 1e-5


class Uncertainty(NamedTuple):
    std_errors: np.ndarray  # [P]: infinite for an unidentifiable entry, and NaN for one at its bound
    unidentifiable: list[list[str]]  # groups of entries of which the data determine only a combination, or nothing
    at_bound: list[str]


def estimate_uncertainty(likelihood: Likelihood, optimum: Optimum, sensitivities: Sensitivities) -> Uncertainty:
    coordinates, point = likelihood.coordinates, optimum.point
    names = np.array([entry.name for entry in coordinates.entries])
    is_at_bound = _find_active_bounds(likelihood, point)
    information = sensitivities.fisher + sensitivities.score_products
    is_free = ~is_at_bound & (information.diagonal() > 0)
    is_at_bound &= information.diagonal() > 0

    # The rows' sensitivities obey an exact linear relation if the likelihood is constant along some curve.
    scales = np.sqrt(information.diagonal()[is_free])
    eigenvalues, eigenvectors = np.linalg.eigh(information[np.ix_(is_free, is_free)] / scales / scales[:, None])
    null_space = eigenvectors[:, eigenvalues < _MIN_EIGENVALUE]
    is_coupled = np.diag(~is_free & ~is_at_bound)
    is_coupled[np.ix_(is_free, is_free)] = np.abs(null_space @ null_space.T) > _MIN_LOADING**2
    is_unidentifiable = is_coupled.diagonal()

    basis = np.zeros((len(point), len(eigenvalues) - null_space.shape[1]))
    is_determined = eigenvalues >= _MIN_EIGENVALUE
    basis[is_free] = eigenvectors[:, is_determined] / np.sqrt(eigenvalues[is_determined]) / scales[:, None]
    curvatures, directions = np.linalg.eigh(basis.T @ optimum.information @ basis)
    covariance_factor = basis @ directions / np.sqrt(np.abs(curvatures).clip(1e-12))
    offsets = _VALUE_STEP * np.eye(len(point))
    jacobian = (coordinates.compute_values(point + offsets) - coordinates.compute_values(point - offsets)).T
    std_errors = np.linalg.norm(jacobian / (2 * _VALUE_STEP) @ covariance_factor, axis=1)
    std_errors[is_unidentifiable], std_errors[is_at_bound] = np.inf, np.nan

    _, labels = connected_components(is_coupled)
    groups = [names[labels == label].tolist() for label in np.unique(labels[is_unidentifiable])]
    return Uncertainty(std_errors, groups, names[is_at_bound].tolist())


def _find_active_bounds(likelihood: Likelihood, point: np.ndarray) -> np.ndarray:
    """Return which entries can move onto their nearer bound without lowering the likelihood."""
    bound_counts = np.array([np.isfinite([e.lower, e.upper]).sum() for e in likelihood.coordinates.entries])
    directions = np.where((bound_counts == 2) & (point > 0), 1, -1) * (bound_counts > 0)
    value, *moved_values = likelihood.evaluate_points(np.vstack([point, point + np.diag(_BOUND_DISTANCE * directions)]))
    return (bound_counts > 0) & (np.array(moved_values) > value - _BOUND_TOLERANCE)
