"""Mix the tracker's prediction of each sensor with simpler ones, weighted by their recent likelihood.

The components are the tracker's prediction; that plus a regression on the sensor's own past; that plus its last
error; and the last value. The last two follow a sensor that jumps, until the tracker has adapted.
"""

from typing import NamedTuple

import numpy as np

from latentdrift.jit import compile_kernel, inner, inner_in_place
from latentdrift.ops.outliers import should_reject

_LAG_COUNT = 26
_REGRESSOR_COUNT = _LAG_COUNT + 2  # with the tracker's prediction and a constant
_REFIT_INTERVAL = 50  # observations
_REGRESSION_DECAY = (1 - 1 / 1_500) ** _REFIT_INTERVAL
_RIDGE_SAMPLE_COUNT = 10.0
_MAX_SAMPLE_MAGNITUDE = 10.0  # a larger sample is scaled down to this in the regression
_SWITCH_PROBABILITIES = (2e-3, 2e-3, 2e-5, 2e-5)  # per observation, to each component
_ERROR_WINDOW_ROWS = 50
_DEGREES_OF_FREEDOM = 4  # of the components' Student likelihood
_JUMP_WINDOW_COUNT = 20  # outliers over which the fraction that persists is averaged

_should_reject = inner(should_reject)


class MixtureState(NamedTuple):
    """In standardised units, updated in place. The field names are the keys of the stored form."""

    history: np.ndarray  # [M, lags], newest first, with the tracker's predictions for missing values
    last_value: np.ndarray  # [M]
    last_error: np.ndarray  # [M], of the tracker
    ages: np.ndarray  # [M], rows since each sensor was last used
    weights: np.ndarray  # [M, 4]
    error_variance: np.ndarray  # [M], of the mixture
    moments: np.ndarray  # [M, regressors + 1, regressors], the last row with the tracker's error
    coefficients: np.ndarray  # [M, regressors]
    sample_count: np.ndarray  # [M]
    outlier_count: np.ndarray  # [M], consecutive
    outlier_error: np.ndarray  # [M], of a first outlier in the sensor's latest observation; otherwise 0
    jump_sums: np.ndarray  # [M, 2]: the outliers that persisted, and all outliers

    @classmethod
    def create_initial(cls, output_count: int) -> MixtureState:
        return cls(
            history=np.zeros((output_count, _LAG_COUNT)),
            last_value=np.zeros(output_count),
            last_error=np.zeros(output_count),
            ages=np.full(output_count, np.inf),
            weights=np.tile([1.0, 0, 0, 0], (output_count, 1)),
            error_variance=np.ones(output_count),
            moments=np.zeros((output_count, _REGRESSOR_COUNT + 1, _REGRESSOR_COUNT)),
            coefficients=np.zeros((output_count, _REGRESSOR_COUNT)),
            sample_count=np.zeros(output_count, np.int64),
            outlier_count=np.zeros(output_count, np.int64),
            outlier_error=np.zeros(output_count),
            jump_sums=np.tile([0.0, 0.5], (output_count, 1)),
        )

    def start_trajectory(self) -> None:
        """Forget the latest rows, and keep what was learned."""
        self.ages[:] = np.inf
        self.outlier_count[:], self.outlier_error[:] = 0, 0
        self.weights[:, 0] += self.weights[:, 2:].sum(1)
        self.weights[:, 2:] = 0


@inner_in_place
def _solve_regression(moments: np.ndarray, coefficients: np.ndarray, ridge: float, factor: np.ndarray) -> None:
    """Solve the normal equations by Cholesky. Factorising the last row of `moments` is the forward substitution."""
    size = len(coefficients)
    for i in range(size + 1):
        for j in range(min(i + 1, size)):
            total = moments[i, j]
            for k in range(j):
                total -= factor[i, k] * factor[j, k]
            factor[i, j] = np.sqrt(max(total, 1e-9 * moments[i, j]) + ridge) if i == j else total / factor[j, j]
    for i in range(size - 1, -1, -1):
        total = factor[size, i]
        for k in range(i + 1, size):
            total -= factor[k, i] * coefficients[k]
        coefficients[i] = total / factor[i, i]


@inner_in_place
def _add_sample(state: MixtureState, sensor: int, sample: np.ndarray, work_matrix: np.ndarray) -> None:
    """`sample` holds the regressors and then the tracker's error."""
    moments, magnitude = state.moments[sensor], _MAX_SAMPLE_MAGNITUDE
    for i in range(len(sample)):
        magnitude = max(magnitude, abs(sample[i]))
    for i in range(len(sample)):
        weighted_value = sample[i] * (_MAX_SAMPLE_MAGNITUDE / magnitude) ** 2
        for j in range(_REGRESSOR_COUNT):  # a constant length vectorises better than a triangle
            moments[i, j] += weighted_value * sample[j]
    state.sample_count[sensor] += 1
    if state.sample_count[sensor] % _REFIT_INTERVAL == 0:
        ridge = _RIDGE_SAMPLE_COUNT * state.error_variance[sensor]
        _solve_regression(moments, state.coefficients[sensor], ridge, work_matrix)
        for i in range(len(sample)):
            for j in range(_REGRESSOR_COUNT):
                moments[i, j] *= _REGRESSION_DECAY


@inner_in_place
def _update_weights(weights: np.ndarray, components: np.ndarray, value: float, error_variance: float) -> None:
    total, precision = 0.0, 1 / (_DEGREES_OF_FREEDOM * error_variance)
    for index in range(len(_SWITCH_PROBABILITIES)):
        spread = 1 + min((value - components[index]) ** 2 * precision, 1e30)
        weights[index] /= spread ** (_DEGREES_OF_FREEDOM // 2) * np.sqrt(spread)
        total += weights[index]
    switch_probability = 0.0
    for probability in _SWITCH_PROBABILITIES:
        switch_probability += probability
    normaliser = (1 - switch_probability) / total
    for index in range(len(_SWITCH_PROBABILITIES)):
        weights[index] = normaliser * weights[index] + _SWITCH_PROBABILITIES[index]


@inner_in_place
def _mix_sensor(
    state: MixtureState,
    sensor: int,
    outputs: np.ndarray,
    predicted: np.ndarray,
    variance: np.ndarray,
    uses_regression: bool,
    gate: tuple[float, float, float],
    work_arrays: tuple[np.ndarray, np.ndarray, np.ndarray],
    mixed: np.ndarray,
) -> None:
    """Write the column `sensor` of `mixed`."""
    (threshold, extreme_factor, max_rejection_count), (sample, components, work_matrix) = gate, work_arrays
    history, weights, jump_sums = state.history[sensor], state.weights[sensor], state.jump_sums[sensor]
    for row in range(len(outputs)):
        value, tracked, correction = outputs[row, sensor], predicted[row, sensor], 0.0
        is_first = np.isinf(state.ages[sensor])
        has_regressors = uses_regression and state.ages[sensor] <= 1
        if has_regressors:
            sample[0], sample[_LAG_COUNT] = history[0], tracked - history[0]
            for lag in range(1, _LAG_COUNT):
                sample[lag] = history[lag] - history[0]
            for index in range(_REGRESSOR_COUNT):
                correction += state.coefficients[sensor, index] * sample[index]
        components[0], components[1] = tracked, tracked + correction
        components[2], components[3] = tracked + state.last_error[sensor], state.last_value[sensor]
        mixture = tracked
        for index in range(1, len(components)):
            mixture += weights[index] * (components[index] - tracked)
        outlier_error = state.outlier_error[sensor]
        mixed[row, sensor] = mixture + outlier_error * jump_sums[0] / jump_sums[1]

        error, is_used = value - mixture, not np.isnan(value)
        if is_used:
            outlier_count = state.outlier_count[sensor]
            # After a first outlier, only a value far outside the sensor's range is rejected.
            gate_variance = variance[row, sensor] + (outlier_count > 0)
            is_used = is_first or not _should_reject(
                error**2 / gate_variance, outlier_count, threshold, extreme_factor, max_rejection_count
            )
            is_outlier = not is_first and error**2 > threshold**2 * variance[row, sensor]
            is_plausible = abs(error) < threshold * extreme_factor
            state.outlier_count[sensor] = outlier_count + 1 if is_outlier else 0
            state.outlier_error[sensor] = error if not is_used and is_plausible else 0.0
            if outlier_error:
                decay = 1 - 1 / _JUMP_WINDOW_COUNT
                jump_sums[0] = decay * jump_sums[0] + min(max(error / outlier_error, 0), 1)
                jump_sums[1] = decay * jump_sums[1] + 1
                if is_outlier:  # the sensor has jumped, so score the components as if the outlier had been used
                    components[2] += outlier_error
                    components[3] = mixture + outlier_error

        for lag in range(_LAG_COUNT - 1 if uses_regression else 0, 0, -1):
            history[lag] = value if is_first and is_used else history[lag - 1]
        history[0] = value if is_used else tracked
        state.ages[sensor] = 0 if is_used else state.ages[sensor] + 1
        if not is_used:
            continue
        state.last_value[sensor], state.last_error[sensor] = value, 0.0 if is_first else value - tracked
        if is_first:
            continue
        error_variance = state.error_variance[sensor]
        _update_weights(weights, components, value, error_variance)
        step = (min(error**2, threshold**2 * error_variance) - error_variance) / _ERROR_WINDOW_ROWS
        state.error_variance[sensor] = max(error_variance + step, 1e-12)
        if has_regressors:
            sample[-1] = value - tracked
            _add_sample(state, sensor, sample, work_matrix)


@compile_kernel
def mix_predictions(
    state: MixtureState,
    outputs: np.ndarray,
    predicted: np.ndarray,
    variance: np.ndarray,
    uses_regression: bool,
    gate: tuple[float, float, float],
) -> np.ndarray:
    """Return the mixture [n, M] of the tracker's `predicted`, each row from the earlier `outputs`.

    `gate` holds the last three arguments of `should_reject`.
    """
    mixed = np.empty(outputs.shape)
    sample, components = np.ones(_REGRESSOR_COUNT + 1), np.empty(len(_SWITCH_PROBABILITIES))
    work_arrays = sample, components, np.empty((_REGRESSOR_COUNT + 1, _REGRESSOR_COUNT))
    for sensor in range(outputs.shape[1]):
        _mix_sensor(state, sensor, outputs, predicted, variance, uses_regression, gate, work_arrays, mixed)
    return mixed
