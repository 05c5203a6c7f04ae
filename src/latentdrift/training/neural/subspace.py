"""Subspace identification: a linear state-space model by regression, from which training starts."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_discrete_are

from latentdrift.ops.regression import DEFAULT_RIDGE, fit_ridge_regression
from latentdrift.recursive.stability import project_spectrum
from latentdrift.training.neural.structure import InputStructure

_MIN_ROWS_PER_OUTPUT = 10  # for estimating the sensors' correlations
MAX_SPECTRAL_RADIUS = 0.9999
# State and output residuals are almost perfectly correlated, and a gain that uses this amplifies noise.
_CROSS_COVARIANCE_WEIGHTS = (0.0, 0.99)


class LinearFit(NamedTuple):
    """`x' = A x + B u + a + K e` and `y = C x + D u + c + e`, with states of unit variance."""

    transition: np.ndarray  # [A B a]
    decoder: np.ndarray  # [C D c]
    gain: np.ndarray  # K
    initial_state_matrix: np.ndarray  # estimates the state from one row's outputs and inputs


class SubspaceWindows(NamedTuple):
    """Standardised windows [windows, 2 × lags, channels] without missing values."""

    outputs: np.ndarray
    regressed_outputs: np.ndarray  # from which the state is computed; many outputs are reduced to principal components
    predicted_outputs: np.ndarray  # weighted, and reduced likewise; the state predicts these
    inputs: np.ndarray


class Subspace:
    """The linear functions of the past rows that predict the future outputs, in order of explained variance.

    Under feedback the future inputs depend on the future noise, so a regression on them is biased. Their effect is
    then removed with the coefficients of a high-order ARX predictor, which is the SSARX method of Jansson (2003).
    """

    def __init__(self, windows: SubspaceWindows, structure: InputStructure) -> None:
        outputs, components, predicted_components, inputs = windows
        window_count, lag_count = len(outputs), outputs.shape[1] // 2
        self._structure = structure
        rows = np.concatenate([components, inputs], -1)
        past = rows[:, :lag_count].reshape(window_count, -1)
        shifted_past = rows[:, 1 : lag_count + 1].reshape(window_count, -1)
        ones = np.ones((window_count, 1))

        if structure.has_feedback:
            future_outputs = _subtract_future_effects(components, inputs, structure.has_feedthrough)
            regressors = np.hstack([past, ones])
        else:
            future_outputs = predicted_components[:, lag_count:].reshape(window_count, -1)
            regressors = np.hstack([past, inputs[:, lag_count:].reshape(window_count, -1), ones])
        past_weights = _fit_weights(regressors, future_outputs)[:, : past.shape[1]]
        past_mean = past.mean(0)
        explained_outputs = (past - past_mean) @ past_weights.T
        variances, directions = np.linalg.eigh(explained_outputs.T @ explained_outputs / window_count)
        indices = np.flatnonzero(variances > 1e-12 * variances[-1])[::-1]
        encoder = past_weights.T @ directions[:, indices] / np.sqrt(variances[indices])

        self.max_order = len(indices)
        self._states = (past - past_mean) @ encoder
        self._next_states = (shifted_past - past_mean) @ encoder
        self._inputs_and_ones = np.hstack([inputs[:, lag_count], ones])
        self._outputs = outputs[:, lag_count]

    def fit_models(self, order: int) -> list[LinearFit]:
        """Return the model with `order` states, once with each of the steady-state Kalman gains."""
        regressors = np.hstack([self._states[:, :order], self._inputs_and_ones])
        next_states, (row_count, output_count) = self._next_states[:, :order], self._outputs.shape
        is_decoded = np.concatenate([np.ones(order, bool), self._structure.has_feedthrough, [True]])
        decoder = fit_ridge_regression(regressors * is_decoded, self._outputs)
        innovations = self._outputs - regressors @ decoder.T
        is_wide = output_count > row_count / _MIN_ROWS_PER_OUTPUT
        if self._structure.has_feedback and not is_wide:  # the inputs correlate with the innovations of their row
            transition = fit_ridge_regression(np.hstack([regressors, innovations]), next_states)[:, :-output_count]
        else:
            transition = fit_ridge_regression(regressors, next_states)
        residuals = np.hstack([next_states - regressors @ transition.T, innovations])
        covariance = residuals.T @ residuals / row_count + 1e-9 * np.eye(order + output_count)
        if not self._structure.has_feedback:  # only a controller keeps an unstable plant within range
            transition[:, :order] = project_spectrum(transition[:, :order], MAX_SPECTRAL_RADIUS)
        outputs_and_inputs = np.hstack([self._outputs, self._inputs_and_ones[:, :-1]])
        initial_state_matrix = fit_ridge_regression(outputs_and_inputs, self._states[:, :order], 1e-4)

        A, C = transition[:, :order], decoder[:, :order]
        Q, R = covariance[:order, :order], covariance[order:, order:]
        if is_wide:
            return [LinearFit(transition, decoder, _compute_wide_gain(A, C, Q, R.diagonal()), initial_state_matrix)]
        fits = []
        for weight in _CROSS_COVARIANCE_WEIGHTS:
            cross_covariance = weight * covariance[:order, order:]
            P = solve_discrete_are(A.T, C.T, Q, R, s=cross_covariance)
            gain = np.linalg.solve(C @ P @ C.T + R, C @ P @ A.T + cross_covariance.T).T
            fits.append(LinearFit(transition, decoder, gain, initial_state_matrix))
        return fits


def _fit_weights(regressors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return fit_ridge_regression(regressors, targets, DEFAULT_RIDGE + 1e-3 * (regressors.shape[1] / len(targets)) ** 2)


def _subtract_future_effects(outputs: np.ndarray, inputs: np.ndarray, has_feedthrough: np.ndarray) -> np.ndarray:
    """Return the second half of the windows' outputs, less the ARX predictor's terms in that half, whitened."""
    window_count, lag_count, output_count = len(outputs), outputs.shape[1] // 2, outputs.shape[2]
    rows, direct_inputs = np.concatenate([outputs, inputs], -1), inputs[..., has_feedthrough]

    def stack_regressors(first_row: int, row: int) -> np.ndarray:
        return np.hstack([rows[:, first_row:row].reshape(window_count, -1), direct_inputs[:, row]])

    regressors = np.hstack([np.ones((window_count, 1)), stack_regressors(0, lag_count)])
    weights = _fit_weights(regressors, outputs[:, lag_count])
    innovation_std = (outputs[:, lag_count] - regressors @ weights.T).std(0) + 1e-6
    remainders = np.empty((window_count, lag_count, output_count))
    for step in range(lag_count):
        future = stack_regressors(lag_count, lag_count + step)
        remainders[:, step] = outputs[:, lag_count + step] - future @ weights[:, weights.shape[1] - future.shape[1] :].T
    return (remainders / innovation_std).reshape(window_count, -1)


def _compute_wide_gain(A: np.ndarray, C: np.ndarray, Q: np.ndarray, sensor_variances: np.ndarray) -> np.ndarray:
    """Return the steady-state Kalman gain for independent sensors, from an equation of the state's size."""
    sensor_stds = np.sqrt(sensor_variances)
    basis, reduced_C = np.linalg.qr(C / sensor_stds[:, None])
    identity = np.eye(len(reduced_C))
    P = solve_discrete_are(A.T, reduced_C.T, Q, identity)
    return np.linalg.solve(reduced_C @ P @ reduced_C.T + identity, reduced_C @ P @ A.T).T @ basis.T / sensor_stds
