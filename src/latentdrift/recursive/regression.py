"""The compiled steps of the recursive estimator's fit, from the moments of (o[k], u[k], o[k+1])."""

import numpy as np

from latentdrift.jit import compile_kernel, inner_sum
from latentdrift.recursive.matrices import (
    add_block,
    add_to_diagonal,
    compute_quadratic_forms,
    compute_trace,
    copy_block,
    factorise_cholesky,
    solve_positive_definite,
    substitute_forward,
    transform_covariance,
    transpose_matrix,
)

_MAX_NOISE_FRACTION = 0.97  # of a direction's variance, that is subtracted as noise
_MIN_RELATIVE_VARIANCE = 1e-10  # a direction below this fraction of the largest variance is numerically zero


@compile_kernel
def build_pairs(
    previous_regressors: np.ndarray, regressor_features: np.ndarray, controls: np.ndarray, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row of `features` after its predecessor's regressors, and the last row's regressors."""
    (row_count, feature_count), regressor_count = features.shape, len(previous_regressors)
    pairs = np.zeros((row_count + 1, regressor_count + feature_count))
    add_block(pairs, 0, 0, previous_regressors.reshape(1, -1), 1.0)
    add_block(pairs, 1, 0, regressor_features, 1.0)
    add_block(pairs, 1, feature_count, controls, 1.0)
    add_block(pairs, 0, regressor_count, features, 1.0)
    return pairs[:row_count], copy_block(pairs, row_count, 0, 1, regressor_count)[0]


@compile_kernel
def select_directions(
    values: np.ndarray,
    vectors: np.ndarray,
    noise_covariance: np.ndarray,
    rank_threshold: float,
    keep_threshold: float,
    is_relative: bool,
    state_count: int,
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the basis and the variances of the eigenpairs to keep, and the rank.

    If `is_relative`, a threshold is a multiple of the direction's noise. A nonzero `state_count` keeps that many.
    """
    noise_variances, max_variance = compute_quadratic_forms(noise_covariance, vectors), 0.0
    for index in range(len(values)):
        max_variance = max(max_variance, values[index] + noise_variances[index])
    kept_indices, kept_count, rank = np.zeros(len(values), np.int64), 0, 0
    for index in range(len(values)):
        is_nonzero = values[index] + noise_variances[index] > _MIN_RELATIVE_VARIANCE * max_variance
        unit = noise_variances[index] if is_relative else 1.0
        rank += is_nonzero and values[index] > rank_threshold * unit
        if index < state_count if state_count else is_nonzero and values[index] > keep_threshold * unit:
            kept_indices[kept_count] = index
            kept_count += 1
    kept_count = max(kept_count, 1)  # the first direction, if none qualifies
    basis, variances = np.empty((len(vectors), kept_count)), np.empty(kept_count)
    for state in range(kept_count):
        variances[state] = max(values[kept_indices[state]], 1e-12)
        for feature in range(len(vectors)):
            basis[feature, state] = vectors[feature, kept_indices[state]]
    return basis, variances, rank


@inner_sum
def _compute_projection(basis: np.ndarray, noise_covariance: np.ndarray) -> np.ndarray:
    """Use generalised least squares: the directions without signal predict the noise in those with signal."""
    total_noise = compute_trace(noise_covariance)
    if basis.shape[1] == len(basis) or not total_noise:
        return transpose_matrix(basis)
    regularised_noise = noise_covariance.copy()
    add_to_diagonal(regularised_noise, 1e-6 * total_noise)
    weighted_basis = transpose_matrix(solve_positive_definite(regularised_noise, basis))
    return solve_positive_definite(weighted_basis @ basis, weighted_basis)


@inner_sum
def _limit_noise(noise: np.ndarray, covariance: np.ndarray, max_fraction: float) -> np.ndarray:
    """Return `noise`, reduced to `max_fraction` of `covariance` in each direction where it exceeds that."""
    if factorise_cholesky(max_fraction * covariance - noise):
        return noise
    factor, whitened_noise = covariance.copy(), noise.copy()
    add_to_diagonal(factor, 1e-10 * (compute_trace(covariance) + 1))
    factorise_cholesky(factor)
    substitute_forward(factor, whitened_noise)
    whitened_noise = transpose_matrix(whitened_noise)
    substitute_forward(factor, whitened_noise)
    fractions, vectors = np.linalg.eigh(whitened_noise)
    limited_fractions = np.zeros(noise.shape)
    for i in range(len(noise)):
        limited_fractions[i, i] = min(fractions[i], max_fraction)
        for j in range(i):
            factor[j, i] = 0
    return transform_covariance(factor @ vectors.copy(), limited_fractions)


@compile_kernel
def project_moments(
    covariance: np.ndarray, noise_covariance: np.ndarray, basis: np.ndarray, subtracts_noise: bool, is_filtered: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the projection, the covariance of (x[k], u[k], x[k+1]) less the noise, and that noise [r, r]."""
    feature_count, state_count = basis.shape
    control_count = len(covariance) - 2 * feature_count
    regressor_count = state_count + control_count
    projection = _compute_projection(basis, noise_covariance) if subtracts_noise else transpose_matrix(basis)
    joint_projection = np.zeros((regressor_count + state_count, len(covariance)))
    add_block(joint_projection, 0, 0, projection, 1.0)
    add_block(joint_projection, regressor_count, feature_count + control_count, projection, 1.0)
    for control in range(control_count):
        joint_projection[state_count + control, feature_count + control] = 1
    covariance = transform_covariance(joint_projection, covariance)
    if not subtracts_noise or not compute_trace(noise_covariance):
        return projection, covariance, np.zeros((state_count, state_count))

    next_covariance = copy_block(covariance, regressor_count, regressor_count, state_count, state_count)
    noise = _limit_noise(transform_covariance(projection, noise_covariance), next_covariance, _MAX_NOISE_FRACTION)
    # A filtered estimate is uncorrelated with its own error, so as a regressor it needs no correction.
    if not is_filtered:
        # Only white noise shrinks A, and it contributes twice to the covariance of x[k+1] − x[k].
        difference_map = np.zeros((state_count, len(covariance)))
        for state in range(state_count):
            difference_map[state, state], difference_map[state, regressor_count + state] = -1, 1
        noise = _limit_noise(noise, transform_covariance(difference_map, covariance), 0.5)
        add_block(covariance, 0, 0, noise, -1.0)
    add_block(covariance, regressor_count, regressor_count, noise, -1.0)
    return projection, covariance, noise


@compile_kernel
def solve_transition(
    covariance: np.ndarray,
    basis: np.ndarray,
    prior_coefficients: np.ndarray,
    state_noise: np.ndarray,
    ridge: float,
    noise_ridge: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return A and B, shrunk to `prior_coefficients` by the penalty `ridge I + noise_ridge state_noise`."""
    feature_count, state_count = basis.shape
    regressor_count = len(covariance) - state_count
    regressor_basis = np.zeros((prior_coefficients.shape[1], regressor_count))
    add_block(regressor_basis, 0, 0, basis, 1.0)
    for control in range(regressor_count - state_count):
        regressor_basis[feature_count + control, state_count + control] = 1
    prior = transpose_matrix(basis) @ prior_coefficients @ regressor_basis

    penalty = np.zeros((regressor_count, regressor_count))
    add_block(penalty, 0, 0, state_noise, noise_ridge)
    add_to_diagonal(penalty, ridge + 1e-12)
    gram = copy_block(covariance, 0, 0, regressor_count, regressor_count)
    add_block(gram, 0, 0, penalty, 1.0)
    cross_covariance = copy_block(covariance, regressor_count, 0, state_count, regressor_count)
    add_block(cross_covariance, 0, 0, prior @ penalty, 1.0)
    coefficients = transpose_matrix(solve_positive_definite(gram, transpose_matrix(cross_covariance)))
    A = copy_block(coefficients, 0, 0, state_count, state_count)
    return A, copy_block(coefficients, 0, state_count, state_count, regressor_count - state_count)


@compile_kernel
def compute_residual_moments(
    A: np.ndarray,
    B: np.ndarray,
    projection: np.ndarray,
    mean: np.ndarray,
    covariance: np.ndarray,
    estimate_covariance: np.ndarray,
    state_noise: np.ndarray,
    sample_count: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the transition's offset and Q. `estimate_covariance` [F, F] is the error of the regressors' features."""
    (state_count, feature_count), control_count = projection.shape, B.shape[1]
    offset, residual_map = np.zeros(state_count), np.zeros((state_count, len(covariance)))
    add_block(residual_map, 0, 0, A, -1.0)
    add_block(residual_map, 0, state_count, B, -1.0)
    for state in range(state_count):
        residual_map[state, state_count + control_count + state] = 1
        for feature in range(feature_count):
            mean_change = mean[feature_count + control_count + feature] - mean[feature]
            offset[state] += projection[state, feature] * mean_change
        for control in range(control_count):
            offset[state] -= B[state, control] * mean[feature_count + control]
    residual_covariance = transform_covariance(residual_map, covariance)
    add_block(residual_covariance, 0, 0, transform_covariance(A @ projection, estimate_covariance), -1.0)

    # Q is a difference of two estimates, so their sampling error is a lower bound on its eigenvalues.
    values, vectors = np.linalg.eigh(residual_covariance)
    basis = vectors.copy()
    noise_variances, bounded_values = compute_quadratic_forms(state_noise, basis), np.zeros(A.shape)
    for state in range(state_count):
        bounded_values[state, state] = max(values[state], 2 * noise_variances[state] / np.sqrt(sample_count) + 1e-12)
    return offset, transform_covariance(basis, bounded_values)
