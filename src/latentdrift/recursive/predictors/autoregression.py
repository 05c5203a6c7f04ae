"""Predict a filter's next innovation from its previous ones.

The innovations of an exact model are white. Those of a linear model of a nonlinear plant are autocorrelated.
"""

import numpy as np

from latentdrift.jit import compile_kernel, inner_sum
from latentdrift.recursive.matrices import (
    add_block,
    add_to_diagonal,
    compute_trace,
    copy_block,
    solve_positive_definite,
    transform_covariance,
    transpose_matrix,
)
from latentdrift.recursive.moments import compute_second_moment

AUTOREGRESSION_ORDER = 3

_MIN_SAMPLES_PER_REGRESSOR = 10


@compile_kernel
def fit_autoregression(basis: np.ndarray, mean: np.ndarray, covariance: np.ndarray, sample_count: float) -> np.ndarray:
    """Return the coefficients [order · r, r], from the moments of the rows that `predict_innovations` returns."""
    feature_count, state_count = basis.shape
    regressor_count, transposed_basis = AUTOREGRESSION_ORDER * state_count, transpose_matrix(basis)
    shrunk_coefficients = np.zeros((regressor_count, state_count))
    if sample_count <= _MIN_SAMPLES_PER_REGRESSOR * regressor_count:
        return shrunk_coefficients
    lagged_projection = np.zeros((state_count + regressor_count, len(mean)))
    for lag in range(AUTOREGRESSION_ORDER + 1):
        add_block(lagged_projection, lag * state_count, lag * feature_count, transposed_basis, 1.0)
    moment = transform_covariance(lagged_projection, compute_second_moment(mean, covariance))
    add_to_diagonal(moment, 1e-9)
    gram = copy_block(moment, state_count, state_count, regressor_count, regressor_count)
    cross_moment = copy_block(moment, state_count, 0, regressor_count, state_count)
    coefficients = solve_positive_definite(gram, cross_moment)
    # Shrink the prediction to zero unless its χ² statistic clearly exceeds the degrees of freedom.
    total_moment = copy_block(moment, 0, 0, state_count, state_count)
    explained_moment = transpose_matrix(cross_moment) @ coefficients
    statistic = sample_count * compute_trace(solve_positive_definite(total_moment, explained_moment))
    add_block(shrunk_coefficients, 0, 0, coefficients, max(1 - 1.5 * coefficients.size / (statistic + 1e-9), 0.0))
    return shrunk_coefficients


@inner_sum
def predict_innovations(
    innovations: np.ndarray, basis: np.ndarray, history: np.ndarray, coefficients: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the predictions [L, r], each row's features followed by their lags [L, (order + 1) F], and the history."""
    order, row_count, (feature_count, state_count) = len(history), len(innovations), basis.shape
    rows = np.zeros((order + row_count, feature_count))
    add_block(rows, 0, 0, history, 1.0)
    add_block(rows, order, 0, innovations @ transpose_matrix(basis), 1.0)
    lagged_rows = np.zeros((row_count, (order + 1) * feature_count))
    for lag in range(order + 1):
        add_block(lagged_rows, 0, lag * feature_count, copy_block(rows, order - lag, 0, row_count, feature_count), 1.0)
    lagged_states, regressors = rows @ basis, np.zeros((row_count, order * state_count))
    for row in range(row_count):
        for lag in range(order):
            for state in range(state_count):
                value = lagged_states[order + row - lag - 1, state]
                if not np.isnan(value):
                    regressors[row, lag * state_count + state] = value
    predicted = regressors @ coefficients
    return predicted, lagged_rows, copy_block(rows, row_count, 0, order, feature_count)
