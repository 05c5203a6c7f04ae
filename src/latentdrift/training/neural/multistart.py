"""Fit a nonlinear observer to a long log: screen several initial perceptrons, then refine the best one.

Short free runs come first, since the loss of a long one has more local minima.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from latentdrift.training.neural.drift_calibration import build_drift_objective, calibrate_drift
from latentdrift.training.neural.fitter import ObserverFitter
from latentdrift.training.neural.linear import fit_linear
from latentdrift.training.neural.objective import Objective
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.prediction_error import MIN_WINDOW_COUNT, is_gauss_newton_feasible
from latentdrift.training.neural.relevance import (
    MAX_SMALL_ORDER,
    build_relevance_stage,
    count_independent_rows,
    isolate_integrators,
    sharpen_perceptron,
    smooth_perceptron,
)
from latentdrift.training.windows import Grid, Windows

_MAX_LINEAR_EXCESS_LOSS = 2.0  # of a lower order that is screened too
_INITIAL_PENALTY = 0.003
_SHORT_HORIZON, _LONG_HORIZON = 64, 256
_SCREENING_ROW_COUNT, _REFINEMENT_ROW_COUNT = 9_000, 60_000  # at most, in a batch
_EPOCH_COUNT, _MAX_REFINEMENT_EPOCH_COUNT = 6, 30
_BLOCK_COUNT, _MIN_T_STATISTIC = 8, 2.5
_MAX_FREE_RUN_LOSS = np.log(0.01)  # an RMSE of a tenth of the outputs' standard deviation
_CLEAR_GAIN = np.log(4)  # half of the RMSE


class MultistartFit(NamedTuple):
    observer: Observer
    objective: Objective  # under feedback, it may have a free run that the linear models' has not
    drift_objective: Objective | None = None  # on which an integrating plant's drift was calibrated


@dataclass(frozen=True)
class Multistart:
    fitter: ObserverFitter
    validation: Grid
    penalty: float  # the final one on the perceptron's weights

    @property
    def short_objective(self) -> Objective:
        objective = self.fitter.objective
        horizon = min(objective.horizon, _SHORT_HORIZON)
        return objective._replace(horizon=horizon, validation_horizon=min(objective.validation_horizon, 4 * horizon))

    def fit_observer(self, linear: Observer) -> MultistartFit:
        if not self.fitter.objective.has_free_run and (fit := self._fit_free_run_under_feedback(linear)):
            return fit
        observer = self._screen_observers(linear)
        is_improvement = self._compute_gain(observer, linear) > 0
        return (
            self._refine_observer(observer, linear)
            if is_improvement
            else MultistartFit(observer, self.fitter.objective)
        )

    def fit_long_horizon(self, observer: Observer) -> None:
        """Continue in place with the largest batches. A long log supports a longer free run than the default."""
        fitter, grid = self.fitter, self.fitter.data.grid
        length = fitter.objective.lag_count + fitter.objective.horizon
        row_count = min(_REFINEMENT_ROW_COUNT, max(2 * len(grid), MIN_WINDOW_COUNT * length))
        objective = fitter.objective._replace(max_batch_row_count=row_count)
        if objective.has_free_run and fitter.data.has_varying_inputs and not fitter.settings.horizon:
            horizon = min(_LONG_HORIZON, grid.typical_length - objective.lag_count)
            longer = objective._replace(horizon=max(objective.horizon, horizon))
            objective = longer if is_gauss_newton_feasible(observer, longer) else objective
        uses_adam = not is_gauss_newton_feasible(observer, objective)
        epoch_count = fitter.runner.settings.max_epochs if uses_adam else _MAX_REFINEMENT_EPOCH_COUNT
        self._fit_stage("refinement", observer, objective, [self.penalty] * epoch_count)

    def _fit_free_run_under_feedback(self, linear: Observer) -> MultistartFit | None:
        """Return None unless the nonlinearity exceeds the disturbances, which bias a free run under feedback.

        One-step errors hardly show the nonlinearity of an oversampled plant. The bias is the part of the disturbances
        that the inputs explain, so the free-run error of the consistent `linear` bounds it.
        """
        data = self.fitter.data
        objective = data.build_objective(replace(self.fitter.settings, horizon=data.select_horizon()), self.validation)
        free_run = objective._replace(one_step_weight=0.0, validation_horizon=_SHORT_HORIZON)
        windows = free_run.extract_validation_windows(self.validation)
        if free_run.evaluate_observer(linear, windows) > _MAX_FREE_RUN_LOSS:
            return None
        search = replace(self, fitter=replace(self.fitter, objective=objective))
        linear = fit_linear(search.fitter, linear.state_count, self.validation)
        observer = search._screen_observers(linear)
        is_nonlinear = search._compute_gain(observer, linear) > _CLEAR_GAIN
        return search._refine_observer(observer, linear) if is_nonlinear else None

    def _screen_observers(self, linear: Observer) -> Observer:
        """A linear model approximates nonlinearity with extra states, so a lower order is screened too."""
        observer = self._screen_perceptrons(linear)
        if self.fitter.settings.latent_size:
            return observer
        for order in range(2, min(linear.state_count, MAX_SMALL_ORDER + 1)):
            reduced = fit_linear(self.fitter, order, self.validation)
            if self._compute_gain(linear, reduced) < _MAX_LINEAR_EXCESS_LOSS:
                return self._select_order(self._screen_perceptrons(reduced), observer)
        return observer

    def _screen_perceptrons(self, linear: Observer) -> Observer:
        """Return the best of a smooth perceptron, one that is sharp in the states, and one also sharp in the inputs.

        For an integrating plant the last must be clearly better: its log is recorded under feedback, where a
        nonlinearity in the inputs can imitate one in the states.
        """
        fitter, losses = self.fitter, {}
        objective = self.short_objective._replace(max_batch_row_count=_SCREENING_ROW_COUNT)
        penalties = np.geomspace(_INITIAL_PENALTY, self.penalty, _EPOCH_COUNT).tolist()
        windows, integrator_count = fitter.extract_state_windows(), self._count_integrators(linear)
        margins: dict[Callable[[Observer], None], float] = {smooth_perceptron: 0.0}
        if linear.state_count <= MAX_SMALL_ORDER:
            margins[sharpen_perceptron] = 0.0
            margins[partial(sharpen_perceptron, includes_inputs=True)] = _CLEAR_GAIN if integrator_count else 0.0
        for initialise_perceptron, margin in margins.items():
            observer = fitter.add_perceptrons(linear)
            isolate_integrators(observer, windows, integrator_count)
            initialise_perceptron(observer)
            losses[observer] = self._fit_stage("nonlinear", observer, objective, penalties) + margin
        return min(losses, key=losses.__getitem__)

    def _refine_observer(self, observer: Observer, linear: Observer) -> MultistartFit:
        """Continue with larger batches, then with one more state, which a linear model's errors can hide."""
        fitter, penalties = self.fitter, [self.penalty] * _EPOCH_COUNT
        is_small = observer.state_count <= MAX_SMALL_ORDER
        if is_small:
            self._fit_stage("nonlinear", observer, self.short_objective, penalties)
        if is_small and not fitter.settings.latent_size:
            extended = fitter.add_state(observer)
            self._fit_stage("nonlinear", extended, self.short_objective, penalties)
            self._fit_stage("nonlinear", observer, self.short_objective, penalties)  # as many steps as `extended`
            observer = self._select_order(observer, extended)
        self.fit_long_horizon(observer)
        if not (fitter.objective.has_free_run and self._count_integrators(linear)):
            return MultistartFit(observer, fitter.objective)
        objective = build_drift_objective(fitter, observer)
        if objective is not None:
            calibrate_drift(fitter, observer, objective)
        return MultistartFit(observer, fitter.objective, objective)

    def _count_integrators(self, linear: Observer) -> int:
        """Return the number of modes that outlast the validation horizon."""
        rates = np.linalg.eigvals(linear.drift.matrix[:, : linear.state_count].numpy(force=True))
        return int((np.abs(rates) * self.fitter.objective.validation_horizon < 1).sum())

    def _fit_stage(self, name: str, observer: Observer, objective: Objective, penalties: list[float]) -> float:
        stage = build_relevance_stage(observer, objective, self.fitter.data.grid, self.validation, penalties)
        return self.fitter.runner.fit(f"{name}, {observer.state_count} states", stage)

    def _compute_gain(self, observer: Observer, reference: Observer, windows: Windows | None = None) -> float:
        """Return by how much `observer` lowers the short objective, by default on all validation windows."""
        objective = self.short_objective
        windows = windows or objective.extract_validation_windows(self.validation)
        return objective.evaluate_observer(reference, windows) - objective.evaluate_observer(observer, windows)

    def _select_order(self, smaller: Observer, larger: Observer) -> Observer:
        """`larger` must pass a paired t-test on blocks of consecutive windows, whose errors are autocorrelated.

        It must also pass Akaike's criterion, since the validation rows of a periodic log repeat the training rows.
        """
        added_count = len(larger.flatten_parameters()) - len(smaller.flatten_parameters())
        observation_count = count_independent_rows(smaller, self.fitter.data.grid) * smaller.output_count
        windows = self.short_objective.extract_validation_windows(self.validation)
        blocks = map(Windows._make, zip(*(values.chunk(_BLOCK_COUNT, 1) for values in windows), strict=True))
        gains = np.nan_to_num(list(map(partial(self._compute_gain, larger, smaller), blocks)), posinf=1e3, neginf=-1e3)
        is_significant = gains.mean() * np.sqrt(len(gains) - 1) > _MIN_T_STATISTIC * gains.std()
        return larger if is_significant and gains.mean() > 2 * added_count / observation_count else smaller
