"""The linear baseline: an autoregressive model with exogenous inputs (ARX), fitted by least squares."""

from typing import NamedTuple

import numpy as np

from latentdrift.data.scaling import compute_scaling
from latentdrift.ops.causality import Signals, detect_feedback
from latentdrift.ops.regression import fit_ridge_regression
from latentdrift.series import Series, apply_forward_fill

_LAG_COUNTS = (1, 2, 4, 8, 16)
_MAX_ROW_COUNT = 50_000  # in one regression, and in one block of predictions
_MAX_REGRESSOR_COUNT = 400
_MIN_ROWS_PER_REGRESSOR = 5
_RIDGE = 1e-9


class Arx(NamedTuple):
    """Treats rows as evenly spaced, and fills missing values forward. Checkpoints store these field names."""

    coefficients: np.ndarray  # [lags, M + U, M], the latest row first
    feedthrough: np.ndarray  # [U, M]
    offset: np.ndarray  # [M]
    mean: np.ndarray  # [M + U]

    @classmethod
    def fit(cls, series: Series, lag_count: int, has_feedthrough: np.ndarray | None = None) -> Arx:
        """By default the inputs that a controller computes have no feedthrough, as they would reveal the outputs."""
        if has_feedthrough is None:
            has_feedthrough = _find_uncontrolled_inputs(series)
        series = series.take_first_rows(4 * _MAX_ROW_COUNT)
        output_count = series.outputs.shape[1]
        signals = np.hstack([series.outputs, series.inputs])
        scaling = compute_scaling(signals)
        row_order = np.concatenate(series.trajectories)
        values = scaling(apply_forward_fill(signals, series, scaling.mean))[row_order]

        rows = np.flatnonzero(series.position[row_order] >= min(lag_count, series.position.max()))
        rows = rows[:: len(rows) // _MAX_ROW_COUNT + 1]
        lagged_values = [values[rows - lag] for lag in range(1, lag_count + 1)]
        regressors = np.hstack([*lagged_values, values[rows, output_count:] * has_feedthrough, np.ones((len(rows), 1))])
        weights = fit_ridge_regression(regressors, values[rows, :output_count], _RIDGE).T * scaling.scale[:output_count]

        lag_weights, input_weights, (offset,) = np.split(weights, [lag_count * signals.shape[1], -1])
        return cls(
            coefficients=lag_weights.reshape(lag_count, -1, output_count) / scaling.scale[:, None],
            feedthrough=input_weights / scaling.scale[output_count:, None],
            offset=offset,
            mean=scaling.mean,
        )

    @classmethod
    def select(cls, train: Series, validation: Series, warmup: int) -> Arx:
        """Return the fit with the lowest validation error: in a free run if there are inputs, else one step ahead."""
        channel_count = train.outputs.shape[1] + train.inputs.shape[1]
        max_regressor_count = min(_MAX_REGRESSOR_COUNT, len(train) // _MIN_ROWS_PER_REGRESSOR)
        max_lag_count = max(1, max_regressor_count // channel_count)
        output_scale = compute_scaling(train.outputs).scale

        def compute_validation_loss(model: Arx) -> float:
            predicted = model.predict(validation, warmup if train.inputs.size else None)
            errors = np.clip((predicted - validation.outputs) / output_scale, -1e6, 1e6)
            return float(np.nanmean(errors[validation.position >= warmup] ** 2))

        has_feedthrough = _find_uncontrolled_inputs(train)
        models = (cls.fit(train, lag_count, has_feedthrough) for lag_count in _LAG_COUNTS if lag_count <= max_lag_count)
        return min(models, key=compute_validation_loss)

    def predict(self, series: Series, warmup: int | None = None) -> np.ndarray:
        """Return the outputs [rows, M] one step ahead or, after `warmup` rows of each trajectory, in a free run."""
        lag_count, _, output_count = self.coefficients.shape
        outputs = apply_forward_fill(series.outputs, series, self.mean[:output_count])
        inputs = apply_forward_fill(series.inputs, series, self.mean[output_count:])
        predicted = np.empty_like(series.outputs)
        for trajectory in series.trajectories:
            first_row = trajectory[0]
            history = np.tile(np.append(outputs[first_row], inputs[first_row]) - self.mean, (lag_count, 1))
            for start in range(0, len(trajectory), _MAX_ROW_COUNT):
                rows = trajectory[start : start + _MAX_ROW_COUNT]
                history = np.vstack([history[-lag_count:], np.hstack([outputs[rows], inputs[rows]]) - self.mean])
                free_run_start = len(rows) if warmup is None else max(warmup - start, 0)
                predicted[rows] = self._predict_block(history, free_run_start) + self.mean[:output_count]
            predicted[first_row] = np.nan  # it has no earlier row
        return predicted

    def _predict_block(self, history: np.ndarray, free_run_start: int) -> np.ndarray:
        """Predict the centred outputs of `history[lags:]`. From `free_run_start` on, write them to `history`."""
        lag_count, _, output_count = self.coefficients.shape
        direct_terms = history[lag_count:, output_count:] @ self.feedthrough + self.offset
        predicted = direct_terms + sum(
            history[lag_count - lag : -lag] @ matrix for lag, matrix in enumerate(self.coefficients, start=1)
        )
        stacked_coefficients = self.coefficients[::-1].reshape(-1, output_count)
        for row in range(free_run_start, len(predicted)):
            lag_terms = history[row : row + lag_count].ravel() @ stacked_coefficients
            predicted[row] = np.clip(lag_terms + direct_terms[row], -1e100, 1e100)  # an unstable fit stays finite
            history[row + lag_count, :output_count] = predicted[row]
        return predicted


def _find_uncontrolled_inputs(series: Series) -> np.ndarray:
    if not series.inputs.size:
        return np.zeros(0, bool)
    return ~detect_feedback(Signals.build_from_series(series)).is_controlled
