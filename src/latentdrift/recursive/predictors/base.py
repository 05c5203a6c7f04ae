"""What the predictors have in common."""

from typing import NamedTuple

import numpy as np

from latentdrift.jit import compile_kernel, inner_sum
from latentdrift.recursive.estimator import FilteredFeatures, Fit
from latentdrift.recursive.feature_map import NetworkWeights, compute_jacobian, evaluate_network
from latentdrift.recursive.matrices import add_to_rows, transpose_matrix


class BlockPrediction(NamedTuple):
    # These three depend on earlier rows only.
    signal: np.ndarray  # [L, M], the noise-free outputs of fault-free sensors
    signal_variance: np.ndarray  # [L, M]
    noise_variance: np.ndarray  # [L, M]
    # The others are for learning and monitoring, after the block.
    windows: np.ndarray  # [L, window size], with estimates for missing and rejected observations
    features: np.ndarray  # [L, F]
    is_informative: np.ndarray  # [L], whether the row has enough observations to learn from
    errors: np.ndarray  # [L, error size], NaN where a row gives none
    regressors: np.ndarray  # [L, F + U], the features and inputs from which each row was predicted
    error_basis: np.ndarray  # [error size, k], the directions in which `errors` vary
    masking_variance: np.ndarray  # [M], the variance from other sources that masks a change of noise
    filtered: FilteredFeatures | None = None


@compile_kernel
def project_features(fit: Fit, features: np.ndarray) -> np.ndarray:
    """Return the states [n, r] of `features` [n, F]."""
    return add_to_rows(features, fit.mean, -1.0) @ transpose_matrix(fit.projection)


@compile_kernel
def reconstruct_features(fit: Fit, states: np.ndarray) -> np.ndarray:
    """Return the features [n, F] of `states` [n, r]."""
    return add_to_rows(states @ transpose_matrix(fit.basis), fit.mean, 1.0)


@compile_kernel
def linearise_decoder(
    encoder: NetworkWeights, row_decoder: NetworkWeights, fit: Fit, observations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `Hᵀ` [L, r, M] and the offset [L, M] of `y ≈ H x + offset`, at each row of `observations` [L, M].

    For a linear decoder, L is 1.
    """
    states = np.zeros((1, len(fit.A)))
    if len(row_decoder.hidden_bias):
        states = project_features(fit, evaluate_network(encoder, fill_with_zeros(observations)))
    features = reconstruct_features(fit, states)
    H_transposed = compute_jacobian(row_decoder, features, transpose_matrix(fit.basis))
    offset = evaluate_network(row_decoder, features)
    for row in range(len(states)):
        for state in range(states.shape[1]):
            for sensor in range(offset.shape[1]):
                offset[row, sensor] -= states[row, state] * H_transposed[row, state, sensor]
    return H_transposed, offset


@inner_sum
def fill_with_zeros(values: np.ndarray) -> np.ndarray:
    """Return `values` [n, m] with 0 in place of NaN."""
    filled = np.empty(values.shape)
    for i in range(len(values)):
        for j in range(values.shape[1]):
            filled[i, j] = 0.0 if np.isnan(values[i, j]) else values[i, j]
    return filled
