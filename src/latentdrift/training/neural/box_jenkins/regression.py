"""Solve for the parameters on which an output depends linearly, by generalised least squares."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from latentdrift.ops.regression import fit_ridge_regression
from latentdrift.training.neural.box_jenkins.kernels import simulate_states, whiten_columns
from latentdrift.training.neural.box_jenkins.parameters import LoadStep, OutputModel, Path, discretise_rates
from latentdrift.training.windows import Grid

_RIDGE = 1e-13
_CACHE_SIZE = 32  # a finite difference changes one path or load step at a time


class Regression(NamedTuple):
    weights: np.ndarray  # of each path's `read_states`, the static columns and the loads
    initial_weights: list[np.ndarray]  # of the free responses, in each segment
    innovations: np.ndarray  # [observations], scaled to the sensor noise's variance
    mean_log_variance: float  # of the innovations before that scaling, relative to the sensor noise

    @property
    def likelihood_residuals(self) -> np.ndarray:
        """Minimising their sum of squares maximises the exact Gaussian likelihood."""
        return self.innovations * np.exp(self.mean_log_variance / 2)


class OutputLog:
    """One standardised output, which is NaN where it is missing, on the rows of a grid."""

    def __init__(
        self, output: np.ndarray, grid: Grid, static_columns: np.ndarray, noise_columns: Sequence[np.ndarray] = ()
    ) -> None:
        """`static_columns` [columns, rows] are the regressors without dynamics. `noise_columns` predict the noise."""
        self.output, self.grid, self.static_columns, self.noise_columns = output, grid, static_columns, noise_columns
        self._is_observed, self._position = ~np.isnan(output), grid.position
        self.observed_rows = np.flatnonzero(self._is_observed)
        bounds = np.unique(np.append(0, self._is_observed.cumsum()[grid.segment_ends - 1]))
        self.segments = [slice(start, end) for start, end in pairwise(bounds)]  # of `observed_rows`
        self.simulate_path = lru_cache(_CACHE_SIZE)(self._compute_path_responses)
        self._simulate_load_step = lru_cache(_CACHE_SIZE)(self._compute_load_response)
        self._trend = np.linspace(-0.5, 0.5, len(output))

    def regress(self, model: OutputModel) -> Regression:
        """Each segment has its own initial state."""
        free_responses = self._stack_free_responses(model)
        forced_responses = [
            self.simulate_path(index, path)[2, path.read_states.start :] for index, path in enumerate(model.paths)
        ]
        loads = self.simulate_loads(model)
        columns = np.vstack(
            [free_responses, *self.noise_columns, *forced_responses, self.static_columns, *loads, self.output]
        )
        whitened = np.empty((len(columns), len(self.observed_rows)))
        A, noise_weights = discretise_rates(model.disturbance.log_rates)[0], np.sinh(model.disturbance.arcsinh_weights)
        log_determinant = whiten_columns(
            A, noise_weights, columns, self._is_observed, self.grid.step_ratios, self._position, whitened
        )
        free, forced, projections = whitened[: len(free_responses)].T, whitened[len(free_responses) :].T, []
        for rows in self.segments:
            projections.append(fit_ridge_regression(free[rows], forced[rows], _RIDGE).T)
            forced[rows] -= free[rows] @ projections[-1]
        weights = fit_ridge_regression(forced[:, :-1], forced[:, -1], _RIDGE)
        error_weights = np.append(-weights, 1)
        initial_weights = [projection @ error_weights for projection in projections]
        weights = weights[len(self.noise_columns) :]
        return Regression(weights, initial_weights, forced @ error_weights, log_determinant / len(forced))

    def simulate_loads(self, model: OutputModel) -> list[np.ndarray]:
        """Return the response to each load step, and any trend."""
        return [*map(self._simulate_load_step, model.load_steps), *[self._trend] * model.has_trend]

    def simulate_transient(self, model: OutputModel, regression: Regression) -> np.ndarray:
        """Return the response to the segments' initial states, at the observed rows."""
        free_responses, transient = self._stack_free_responses(model), np.full(len(self.output), np.nan)
        for rows, weights in zip(self.segments, regression.initial_weights, strict=True):
            transient[self.observed_rows[rows]] = weights @ free_responses[:, self.observed_rows[rows]]
        return transient

    def _stack_free_responses(self, model: OutputModel) -> np.ndarray:
        responses = [self.simulate_path(index, path) for index, path in enumerate(model.paths)]
        return np.vstack([part for initial, earlier_input, _ in responses for part in (initial, earlier_input[-1:])])

    def _compute_path_responses(self, input_index: int, path: Path) -> np.ndarray:
        """Return [3, order, rows]; see `simulate_states`. The first span the responses to any initial state."""
        responses = np.empty((3, len(path.log_rates), len(self.output)))
        (A, b), values = discretise_rates(path.log_rates), self.grid.inputs[:, input_index].astype(float)
        simulate_states(A, b, values, float(path.delay), self.grid.step_ratios, self._position, responses)
        return responses

    def _compute_load_response(self, step: LoadStep) -> np.ndarray:
        return -np.expm1(-np.exp(step.log_rate) * (np.arange(len(self.output)) - step.row).clip(0))
