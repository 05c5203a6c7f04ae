"""Maximise the likelihood of one output's model of a given structure, and score it."""

from collections.abc import Container, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from latentdrift.recursive.matrices import compute_spectral_radius
from latentdrift.training.neural.box_jenkins.parameters import (
    Disturbance,
    LoadStep,
    OutputModel,
    Path,
    discretise_rates,
)
from latentdrift.training.neural.box_jenkins.regression import OutputLog

_LOG_RATE_BOUNDS, _ARCSINH_WEIGHT_BOUNDS = (np.log(1e-6), np.log(30.0)), (-10.0, 10.0)
_MIN_LOAD_STEP_ROW = 32  # an earlier one would imitate an initial state
_MIN_TIME_CONSTANT_COUNT, _AMBIGUITY_PARAMETER_COUNT = 4, 4
_LOAD_PARAMETER_COUNT = 2  # added for each step or trend, which a slow stationary disturbance often imitates
_MIN_VARIANCE = 1e-10  # of the innovations; below it, a higher order would fit rounding errors
_MAX_RESIDUAL = 1e6
_MAX_ITERATION_COUNT = 15
_DIFFERENCE_STEP = 1e-5  # an integrator's responses are almost collinear, which amplifies rounding errors
_CONVERGENCE_TOLERANCE = 0.2  # of the criterion


class DelayPrior(NamedTuple):
    """What is known about one input's dead time, in model steps."""

    initial_values: Sequence[int]
    low: int
    high: int


class ScoredModel(NamedTuple):
    criterion: float
    model: OutputModel


class OutputEstimator(NamedTuple):
    log: OutputLog
    delay_priors: Sequence[DelayPrior]
    disturbed_input: int | None = None  # if set, the disturbance has the poles of that input's path

    def fit_model(self, *starts: OutputModel, held_inputs: Container[int] = ()) -> ScoredModel:
        """Optimise the best of `starts`, except for the rates and the dead times of the paths from `held_inputs`."""
        model = min(starts, key=self.compute_criterion)
        values, low, high = self._flatten_parameters(model, held_inputs)
        values, is_free = values.clip(low, high), low < high

        def build_model(free_values: np.ndarray) -> OutputModel:
            values[is_free] = free_values
            return self._load_parameters(model, values)

        solution = values[is_free]
        if is_free.any():
            solution = least_squares(
                lambda free_values: self._compute_residuals(build_model(free_values)),
                solution,
                bounds=(low[is_free], high[is_free]),
                diff_step=_DIFFERENCE_STEP,
                ftol=_CONVERGENCE_TOLERANCE / len(self.log.observed_rows),
                gtol=None,
                max_nfev=_MAX_ITERATION_COUNT,
            ).x
        fitted = build_model(solution)
        return ScoredModel(self.compute_criterion(fitted), fitted)

    def compute_criterion(self, model: OutputModel) -> float:
        """Return the Bayesian information criterion. The initial states after the first have Akaike's penalty."""
        observation_count, state_count = len(self.log.observed_rows), sum(len(path.log_rates) for path in model.paths)
        # With a zero, a slow pole imitates any slow disturbance. Beside a trend, its initial state is one.
        ambiguous_count = sum(self.has_slow_pole(path) and (path.has_zeros or model.has_trend) for path in model.paths)
        parameter_count = (
            2 * state_count  # a rate and an initial value
            + sum(len(path.read_states) for path in model.paths)
            + _AMBIGUITY_PARAMETER_COUNT * ambiguous_count
            + sum(prior.low < prior.high for prior in self.delay_priors)
            + len(model.disturbance.log_rates) * (1 + (self.disturbed_input is None))
            + (3 + _LOAD_PARAMETER_COUNT) * len(model.load_steps)
            + (1 + _LOAD_PARAMETER_COUNT) * model.has_trend
            + len(self.log.static_columns)
            + len(self.log.noise_columns)
        )
        return (
            observation_count * np.log(np.mean(self._compute_residuals(model) ** 2) + _MIN_VARIANCE)
            + np.log(observation_count) * parameter_count
            + 2 * state_count * (len(self.log.segments) - 1)
        )

    def replace_log(self, **changes: Any) -> OutputEstimator:
        """`changes` are arguments of `OutputLog`."""
        arguments = {name: getattr(self.log, name) for name in ("output", "grid", "static_columns", "noise_columns")}
        return self._replace(log=OutputLog(**arguments | changes))

    def exclude_rows(self, is_excluded: np.ndarray) -> OutputEstimator:
        return self.replace_log(output=np.where(is_excluded, np.nan, self.log.output))

    def compute_regressor_gain(self, model: OutputModel, regressor: np.ndarray) -> float:
        """Return the decrease of the fitted `model`'s criterion when the output also reads `regressor`."""
        extended = self.replace_log(static_columns=np.vstack([np.nan_to_num(regressor), self.log.static_columns]))
        return self.compute_criterion(model) - extended.fit_model(model).criterion

    def _compute_residuals(self, model: OutputModel) -> np.ndarray:
        """A trial may have collinear responses, or overflow between uneven rows."""
        try:
            with np.errstate(all="ignore"):
                residuals = self.log.regress(model).likelihood_residuals
        except np.linalg.LinAlgError:
            return np.full(len(self.log.observed_rows), _MAX_RESIDUAL)
        return np.fmin(residuals, _MAX_RESIDUAL).clip(-_MAX_RESIDUAL)

    def has_slow_pole(self, path: Path) -> bool:
        """Return whether the log is too short to show the path's steady state."""
        A, max_radius = discretise_rates(path.log_rates)[0], 1 - _MIN_TIME_CONSTANT_COUNT / len(self.log.output)
        return bool(path.log_rates) and compute_spectral_radius(A) > max_radius

    def _flatten_parameters(self, model: OutputModel, held_inputs: Container[int]) -> np.ndarray:
        """Return the values, their lower bounds and their upper bounds [3, parameters]."""
        parameters = []
        for index, (path, prior) in enumerate(zip(model.paths, self.delay_priors, strict=True)):
            if index in held_inputs:
                parameters += [(value,) * 3 for value in (*path.log_rates, path.delay)]
                continue
            parameters += [(value, *_LOG_RATE_BOUNDS) for value in path.log_rates]
            parameters.append((path.delay, prior.low, prior.high if path.log_rates else prior.low))
        parameters += [(value, *_ARCSINH_WEIGHT_BOUNDS) for value in model.disturbance.arcsinh_weights]
        for log_rate, row in model.load_steps:
            parameters += [(log_rate, *_LOG_RATE_BOUNDS), (row, _MIN_LOAD_STEP_ROW, len(self.log.output))]
        if self.disturbed_input is None:
            parameters += [(value, *_LOG_RATE_BOUNDS) for value in model.disturbance.log_rates]
        return np.array(parameters, float).T

    def _load_parameters(self, model: OutputModel, values: np.ndarray) -> OutputModel:
        items = iter(values.tolist())
        paths = [Path(tuple(islice(items, len(rates))), next(items), has_zeros) for rates, _, has_zeros in model.paths]
        weights = tuple(islice(items, len(model.disturbance.arcsinh_weights)))
        load_steps = tuple(LoadStep(next(items), next(items)) for _ in model.load_steps)
        log_rates = tuple(items) if self.disturbed_input is None else paths[self.disturbed_input].log_rates
        return OutputModel(tuple(paths), Disturbance(log_rates, weights), load_steps, model.has_trend)
