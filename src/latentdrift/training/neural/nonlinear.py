"""Extend a linear observer by a perceptron, whose penalty decreases while the validation loss improves.

On a short log, an ensemble of such observers is distilled into one.
"""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentdrift.training.neural.drift_calibration import calibrate_drift
from latentdrift.training.neural.ensemble import fit_ensemble, select_member_count
from latentdrift.training.neural.fitter import ObserverFitter
from latentdrift.training.neural.linear import fit_linear
from latentdrift.training.neural.multistart import Multistart, MultistartFit
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.prediction_error import build_stage
from latentdrift.training.windows import Grid

_INITIAL_PENALTY = 0.03
_PRIOR_ROW_COUNT = 5  # the final penalty has the weight of this many rows
_FINAL_PENALTY_EPOCH_COUNT = 4


@dataclass(frozen=True)
class Hyperparameters:
    """The values that validation selects, and that `refit` reuses."""

    order: int
    penalties: tuple[float, ...] = ()  # one for each epoch; empty for a linear model
    member_count: int = 1
    has_state_dependent_noise: bool = False
    multistart_fit: MultistartFit | None = None  # of a long log

    @property
    def has_calibrated_drift(self) -> bool:
        return self.multistart_fit is not None and self.multistart_fit.drift_objective is not None


class Candidate(NamedTuple):
    hyperparameters: Hyperparameters
    observer: Observer


class NonlinearFitter(ObserverFitter):
    def fit_candidates(self, linear: Observer, validation: Grid, is_provisional: bool) -> list[Candidate]:
        """Return a distilled ensemble, or else one observer for each plausible structure, the best first."""
        data, order = self.data, linear.state_count
        final_penalty = min(_PRIOR_ROW_COUNT / len(data.grid), _INITIAL_PENALTY)
        epoch_count = round(np.log(_INITIAL_PENALTY / final_penalty)) + 1
        schedule = np.geomspace(_INITIAL_PENALTY, final_penalty, epoch_count).tolist()
        penalties = (*schedule, *[final_penalty] * _FINAL_PENALTY_EPOCH_COUNT)

        if (member_count := select_member_count(self, order)) > 1:
            trained_member_count = select_member_count(self, order, is_provisional=is_provisional)
            observer = self.fit_without_validation(Hyperparameters(order, penalties, trained_member_count))
            return [Candidate(Hyperparameters(order, penalties, member_count), observer)]

        multistart = Multistart(self, validation, final_penalty)
        if not data.is_short and data.has_varying_inputs and self.get_drift_hidden(order):
            fit = multistart.fit_observer(linear)
            return [Candidate(Hyperparameters(fit.observer.state_count, penalties, multistart_fit=fit), fit.observer)]

        losses = {}
        for other_order in self._propose_orders(order):
            observer = self.add_perceptrons(
                linear if other_order == order else fit_linear(self, other_order, validation)
            )
            stage = build_stage(observer, self.objective, data.grid, validation, penalties)
            loss = self.runner.fit(f"nonlinear, {other_order} states", stage)
            best_penalties = penalties[: max(stage.progress["best_epoch"], 1)]
            losses[Candidate(Hyperparameters(other_order, best_penalties), observer)] = loss
        candidates = sorted(losses, key=losses.__getitem__)
        if not data.is_short:
            multistart.fit_long_horizon(candidates[0].observer)
        return candidates

    def fit_without_validation(self, hyperparameters: Hyperparameters) -> Observer:
        """The observer of a long log keeps its weights, apart from a calibrated bias."""
        if fit := hyperparameters.multistart_fit:
            observer = copy.deepcopy(fit.observer)
            if fit.drift_objective is not None:
                calibrate_drift(self, observer, fit.drift_objective)
            return observer
        linear, penalties = fit_linear(self, hyperparameters.order, None), hyperparameters.penalties
        if not penalties:
            return linear
        if hyperparameters.member_count > 1:
            return fit_ensemble(self, linear, penalties, hyperparameters.member_count)
        observer = self.add_perceptrons(linear)
        self.runner.fit("nonlinear", build_stage(observer, self.objective, self.data.grid, None, penalties))
        return observer

    def _propose_orders(self, order: int) -> list[int]:
        """A chaotic flow has at least three states, and usually fewer than its linear approximation."""
        if self.data.has_varying_inputs or self.settings.latent_size:
            return [order]
        output_count, max_order = self.data.grid.outputs.shape[1], self.data.max_order
        return [order, *(other for other in (3, 4) if other != order and output_count < other <= max_order)]
