"""Fit an ensemble on a short log, where one model overfits and the validation rows are too few to detect it.

Members that differ only in their initial weights overfit alike. These also differ in their structure and horizon.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from latentdrift.training.neural.distillation import distil_members
from latentdrift.training.neural.fitter import ObserverFitter
from latentdrift.training.neural.linear import fit_linear
from latentdrift.training.neural.objective import Objective
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.prediction_error import PredictionErrorStage, build_stage
from latentdrift.training.neural.relevance import MAX_SMALL_ORDER
from latentdrift.training.windows import Grid

# Every second member's perceptron does not read the inputs, so it cannot memorise a disturbance by their values.
_INPUT_AFFINE_STRIDE = 2
_OTHER_ORDER_STRIDE = 3  # one of this many members has another order
_STRUCTURE_COUNT = _INPUT_AFFINE_STRIDE * _OTHER_ORDER_STRIDE
_MEMBER_COUNT = 5 * _STRUCTURE_COUNT
_EXCLUSION_PENALTY = 1e6  # relative to that on the other weights
# A long free run fits the slow response best. A short one and the one-step errors are less sensitive to disturbances.
_HORIZON_DIVISORS, _MIN_HORIZON = (2, 5), 8
_MIN_ONE_STEP_WEIGHT = 0.5
# The median reduces the members' variance but not their bias, so their final penalty is below that of a single model.
_FINAL_PENALTY_FACTOR = 0.3
_DECREASING_EPOCH_COUNT, _FINAL_EPOCH_COUNT = 4, 3
# A penalty on a hidden bias moves the unit's threshold to the mean state, but saturation occurs at the range's edge.
_BIAS_PENALTY_FACTOR = 0.1
# A higher penalty can collapse a perceptron to zero, which is a local minimum for an odd nonlinearity such as a
# symmetric saturation. After one member has collapsed, the others start from this penalty.
MAX_SAFE_PENALTY, _COLLAPSED_WEIGHT_NORM = 0.005, 0.1
_MAX_OUTPUT_COUNT = 8  # above it, an ensemble is too slow
# With n validation rows, an ensemble must lower the loss by this / n.
_MIN_FREE_RUN_GAIN, _MIN_ONE_STEP_GAIN = 15, 20
# On n training rows, overfitting lowers the loss by up to about 200 / n. Halving the RMSE beyond that is decisive.
_OVERFITTING_ROW_COUNT, _DECISIVE_TRAINING_GAIN = 200, np.log(4)
_LOSS_TOLERANCE_FACTOR = 4  # times the decrease of the training loss that overfitting is expected to cause


def select_member_count(fitter: ObserverFitter, order: int, *, is_provisional: bool = False) -> int:
    """Return 1 where a single model suffices. One member of each structure suffices if a refit follows."""
    data = fitter.data
    is_small = order <= MAX_SMALL_ORDER and data.grid.outputs.shape[1] <= _MAX_OUTPUT_COUNT
    needs_ensemble = data.is_short and data.has_varying_inputs and is_small
    default_count = _MEMBER_COUNT if fitter.objective.has_free_run else _STRUCTURE_COUNT
    member_count = fitter.settings.members or (default_count if needs_ensemble else 1)
    return min(member_count, _STRUCTURE_COUNT) if is_provisional else member_count


def fit_ensemble(fitter: ObserverFitter, linear: Observer, penalties: Sequence[float], member_count: int) -> Observer:
    """Return one observer that represents `member_count` nonlinear extensions of `linear`."""
    objective, grid = fitter.objective, fitter.data.grid
    if objective.has_free_run:
        build_member_stage = partial(_build_free_run_stage, fitter, linear)
    else:
        build_member_stage = partial(_build_one_step_stage, fitter, linear, _fit_lower_order(fitter, linear))
    members = []
    for index in range(member_count):
        stage = build_member_stage(penalties, index, has_other_order=(index + 1) % _OTHER_ORDER_STRIDE == 0)
        if index % _INPUT_AFFINE_STRIDE:
            _exclude_inputs(stage)
        fitter.runner.fit("members", stage, queued_stage_count=member_count - index - 1)
        members.append(stage.observer)
        if any(weight.norm() < _COLLAPSED_WEIGHT_NORM for weight in stage.observer.drift.get_hidden_weights()):
            penalties = np.minimum(penalties, max(MAX_SAFE_PENALTY, penalties[-1])).tolist()
    if not objective.has_free_run:  # one-step errors are independent, so members overfit too little to need a median
        return _select_by_information_criterion(members, objective, grid)
    return distil_members(fitter, drop_underfitted_members(members, objective, grid), linear)


def is_ensemble_improvement(fitter: ObserverFitter, ensemble: Observer, linear: Observer, validation: Grid) -> bool:
    """Return whether `ensemble` beats `linear` by more than chance. The validation rows alone are too few to show it.

    Disturbances dominate a long free run, so the shortest horizon of the members is compared. Its training loss still
    overfits, and counts only as much as the validation loss. A decisive gain in training suffices, since the
    validation rows may reach states that the ensemble sees only in the refit. Without a free run, all rows count
    equally.
    """
    objective, grids, gains = fitter.objective, (fitter.data.grid, validation), []
    if objective.has_free_run:
        objective = shorten_horizon(objective, max(_HORIZON_DIVISORS))
    for windows in map(objective.extract_validation_windows, grids):
        gains.append(objective.evaluate_observer(linear, windows) - objective.evaluate_observer(ensemble, windows))
    if objective.has_free_run:
        is_decisive = gains[0] > _DECISIVE_TRAINING_GAIN + _OVERFITTING_ROW_COUNT / len(grids[0])
        return bool(is_decisive or np.mean(gains) > _MIN_FREE_RUN_GAIN / len(validation))
    return bool(np.average(gains, weights=[len(grid) for grid in grids]) > _MIN_ONE_STEP_GAIN / len(validation))


@torch.no_grad()
def drop_underfitted_members(members: Sequence[Observer], objective: Objective, grid: Grid) -> list[Observer]:
    """Keep the members whose loss on `grid` exceeds the lowest by no more than overfitting can explain.

    With p parameters and n independent errors, overfitting lowers the log of the mean squared error by about p / n.
    """
    windows = objective.extract_validation_windows(grid)
    losses = np.array([objective.evaluate_observer(member, windows) for member in members])
    best_member = members[int(losses.argmin())]
    errors = best_member(windows, objective.count_corrected_rows(windows)).errors[objective.lag_count :]
    independent_error_count = np.isfinite(grid.outputs).sum() / compute_correlation_time(errors.numpy())
    tolerance = _LOSS_TOLERANCE_FACTOR * len(best_member.flatten_parameters()) / independent_error_count
    return [member for member, loss in zip(members, losses, strict=True) if loss <= losses.min() + tolerance]


def compute_correlation_time(errors: np.ndarray) -> float:
    """Return the number of rows for each independent error, from `errors` [length, windows, M].

    It is the sum of their autocorrelation between its first zero crossings.
    """
    power = np.abs(np.fft.rfft(errors.astype(float), 2 * len(errors), axis=0)) ** 2
    autocovariance = np.fft.irfft(power.sum((1, 2)))[: len(errors)]
    positive_lag_count = np.argmin(np.append(autocovariance, 0) > 0)
    return float(1 + 2 * (autocovariance[1:positive_lag_count] / autocovariance[0]).sum())


def _select_by_information_criterion(members: Sequence[Observer], objective: Objective, grid: Grid) -> Observer:
    """Return the member with the lowest value of Akaike's criterion."""
    windows, observation_count = objective.extract_validation_windows(grid), np.isfinite(grid.outputs).sum()

    def compute_criterion(member: Observer) -> float:
        return objective.evaluate_observer(member, windows) + 2 * len(member.flatten_parameters()) / observation_count

    return min(members, key=compute_criterion)


def _build_free_run_stage(
    fitter: ObserverFitter, linear: Observer, penalties: Sequence[float], index: int, *, has_other_order: bool
) -> PredictionErrorStage:
    """The other order adds a stable state. A linear fit of that order would often start with a spurious slow mode."""
    member = fitter.add_perceptrons(linear)
    if has_other_order and not fitter.settings.latent_size:
        member = fitter.add_state(member)
    objective = shorten_horizon(
        fitter.objective, _HORIZON_DIVISORS[index // _INPUT_AFFINE_STRIDE % len(_HORIZON_DIVISORS)]
    )
    schedule = np.geomspace(penalties[0], _FINAL_PENALTY_FACTOR * penalties[-1], _DECREASING_EPOCH_COUNT).tolist()
    stage = build_stage(member, objective, fitter.data.grid, None, schedule + schedule[-1:] * _FINAL_EPOCH_COUNT)
    stage.penalty_mask *= member.build_parameter_vector(dict.fromkeys(member.drift.biases, _BIAS_PENALTY_FACTOR), 1.0)
    return stage


def _build_one_step_stage(
    fitter: ObserverFitter,
    linear: Observer,
    lower: Observer,
    penalties: Sequence[float],
    index: int,
    *,
    has_other_order: bool,
) -> PredictionErrorStage:
    member = fitter.add_perceptrons(lower if has_other_order else linear)
    return build_stage(member, fitter.objective, fitter.data.grid, None, penalties)


def _fit_lower_order(fitter: ObserverFitter, linear: Observer) -> Observer:
    """Under feedback the order is that of the best linear model, which approximates nonlinearity with extra states."""
    is_fixed = fitter.settings.latent_size or linear.state_count == 1
    return linear if is_fixed else fit_linear(fitter, linear.state_count - 1, None)


@torch.no_grad()
def _exclude_inputs(stage: PredictionErrorStage) -> None:
    """Zero the weights by which the drift's perceptron reads the inputs, and keep them there by the penalty."""
    observer = stage.observer
    for weight in observer.drift.get_hidden_weights()[:1]:
        is_input = torch.arange(weight.shape[1]) >= observer.state_count
        weight[:, is_input] = 0
        stage.penalty_mask *= observer.build_parameter_vector({weight: 1 + _EXCLUSION_PENALTY * is_input}, 1.0)


def shorten_horizon(objective: Objective, divisor: int) -> Objective:
    horizon = max(objective.horizon // divisor, min(objective.horizon, _MIN_HORIZON))
    one_step_weight = max(objective.one_step_weight, _MIN_ONE_STEP_WEIGHT)
    return objective._replace(horizon=horizon, validation_horizon=horizon, one_step_weight=one_step_weight)
