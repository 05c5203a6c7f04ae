"""Find the changes of an unmeasured load in a short log, so that a nonlinear model does not learn them as a response.

Each change becomes an input of the model, since its effect may depend on the state. The model and the time of the
change are fitted alternately, and the Bayesian information criterion decides whether the change is kept.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize

from latentdrift.data.scaling import compute_scaling
from latentdrift.series import Series
from latentdrift.training.neural.ensemble import (
    MAX_SAFE_PENALTY,
    compute_correlation_time,
    select_member_count,
    shorten_horizon,
)
from latentdrift.training.neural.fitter import ObserverFitter
from latentdrift.training.neural.latent_data import LatentTrainingData
from latentdrift.training.neural.linear import fit_least_squares
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.prediction_error import build_stage
from latentdrift.training.windows import Windows

_MAX_CHANGE_COUNT, _ALTERNATION_COUNT = 3, 2
_HORIZON_DIVISOR = 2  # a longer free run is more sensitive to a stationary disturbance
_WINDOWS_PER_ROW, _MIN_WINDOW_COUNT = 2, 48  # fewer windows than usual, for speed
_PRIOR_ROW_COUNT = 5  # the penalty on the perceptron has the weight of this many rows
_INITIAL_EPOCH_COUNT, _REFINEMENT_EPOCH_COUNT = 6, 2
_MIN_INITIAL_SIGNIFICANCE = 0.5  # below it, refining the time of a change does not make it significant
_INITIAL_CENTRES, _INITIAL_HALF_WIDTH, _MIN_HALF_WIDTH = np.linspace(0.06, 0.96, 91), 0.01, 1e-5
_SIMPLEX_OFFSETS, _MAX_EVALUATION_COUNT = 0.05 * np.eye(3, 2, -1), 40


class LoadChange(NamedTuple):
    """A ramp from −1 to 1, which may be as short as a step or as long as the log. Times are fractions of the log."""

    centre: float
    half_width: float

    def compute_levels(self, times: np.ndarray) -> np.ndarray:
        return ((times - self.centre) / max(abs(self.half_width), _MIN_HALF_WIDTH)).clip(-1, 1)


def append_loads(data: LatentTrainingData, changes: Sequence[LoadChange]) -> LatentTrainingData:
    return data.append_inputs(_stack_levels(changes, _compute_times(data.series))) if changes else data


def append_validation_loads(validation: Series, train: Series, changes: Sequence[LoadChange]) -> Series:
    """On held-out rows, each load keeps its last level in the same trajectory of `train`, or else in all of `train`."""
    times = _compute_times(train)
    if validation is not train:
        end_times = {train.trajectory[rows[-1]]: times[rows[-1]] for rows in train.trajectories}
        times = np.array([end_times.get(trajectory, 1.0) for trajectory in validation.trajectory])
    return validation.append_inputs(_stack_levels(changes, times))


def find_load_changes(fitter: ObserverFitter) -> list[LoadChange]:
    """Return none unless the log is short, the model is small, and the settings leave its structure open."""
    settings, objective, grid = fitter.settings, fitter.objective, fitter.data.grid
    order = grid.outputs.shape[1] + 1  # more states would absorb a load
    if settings.has_requested_model or settings.members or select_member_count(fitter, order) == 1:
        return []
    objective = shorten_horizon(objective, _HORIZON_DIVISOR) if objective.has_free_run else objective
    row_count = max(_WINDOWS_PER_ROW * len(grid), _MIN_WINDOW_COUNT * (objective.lag_count + objective.horizon))
    fit = _fit_observer(replace(fitter, objective=objective._replace(max_batch_row_count=row_count)), order)
    changes: list[LoadChange] = []
    while len(changes) < _MAX_CHANGE_COUNT and (result := _fit_change(fit)):
        change, fit = result
        changes.append(change)
    return changes


class _ObserverFit(NamedTuple):
    fitter: ObserverFitter
    observer: Observer

    @property
    def windows(self) -> Windows:
        return self.fitter.objective.extract_validation_windows(self.fitter.data.grid)

    @property
    def loss(self) -> float:
        return self.fitter.objective.evaluate_observer(self.observer, self.windows)

    @torch.no_grad()
    def compute_errors(self) -> np.ndarray:
        """Return [length, windows, M], without the rows that the encoder reads."""
        objective, windows = self.fitter.objective, self.windows
        return self.observer(windows, objective.count_corrected_rows(windows)).errors[objective.lag_count :].numpy()

    def refine_observer(self, data: LatentTrainingData, epoch_count: int = _REFINEMENT_EPOCH_COUNT) -> _ObserverFit:
        """Train a copy of the observer on `data`. It is discarded if it has overfitted the stage's few windows."""
        observer, penalty = copy.deepcopy(self.observer), min(_PRIOR_ROW_COUNT / len(data.grid), MAX_SAFE_PENALTY)
        stage = build_stage(observer, self.fitter.objective, data.grid, None, [penalty] * epoch_count)
        self.fitter.runner.fit("loads", stage)
        fitter = replace(self.fitter, data=data)
        return min(_ObserverFit(fitter, observer), _ObserverFit(fitter, self.observer), key=attrgetter("loss"))


def _fit_observer(fitter: ObserverFitter, order: int) -> _ObserverFit:
    observer = fitter.add_perceptrons(fit_least_squares(fitter, order, None))
    return _ObserverFit(fitter, observer).refine_observer(fitter.data, _INITIAL_EPOCH_COUNT)


def _fit_change(null: _ObserverFit) -> tuple[LoadChange, _ObserverFit] | None:
    """Return one more change than `null` has and the fit with it, or None if it is not significant."""
    fitter, data, null_loss = null.fitter, null.fitter.data, null.loss
    if not np.isfinite(null_loss):
        return None
    timed_grid = data.append_inputs(_compute_times(data.series)[:, None]).grid
    times = fitter.objective.extract_validation_windows(timed_grid).inputs[..., -1].numpy()
    change = _locate_change(null, times)
    fit = _fit_observer(replace(fitter, data=append_loads(data, [change])), null.observer.state_count)
    if not fit.loss < null_loss:  # a local minimum, since `null` is a special case
        fit = fit._replace(observer=_extend_observer(null.observer, fit.fitter)).refine_observer(fit.fitter.data)
    if not _compute_significance(fit, null, null_loss) > _MIN_INITIAL_SIGNIFICANCE:
        return None
    for _ in range(_ALTERNATION_COUNT):
        change = _optimise_change(fit, change, times)
        fit = fit.refine_observer(append_loads(data, [change]))
    # The fit may have found a lower minimum that does not need the change.
    nested = fit.refine_observer(data.append_inputs(np.zeros((len(data.series), 1))))
    return (change, fit) if _compute_significance(fit, null, min(null_loss, nested.loss)) > 1 else None


@torch.no_grad()
def _extend_observer(source: Observer, fitter: ObserverFitter) -> Observer:
    """Return an observer with the predictions of `source`, and zero weights for the last input of `fitter.data`."""
    observer = fitter.build_observer(source.state_count, source.drift.hidden)
    for network, source_network in ((observer.drift, source.drift), (observer.decoder, source.decoder)):
        network.embed_network(source_network, [*range(len(source.decoder_mask))])
    observer.gain[:], observer.initial_state_matrix[:, :-1] = source.gain, source.initial_state_matrix
    observer.increment_scale = source.increment_scale
    return observer


def _compute_significance(fit: _ObserverFit, null: _ObserverFit, null_loss: float) -> float:
    """Return twice the gain in log-likelihood of the independent errors, as a multiple of the criterion's penalty."""
    if not (gain := null_loss - fit.loss) > 0:
        return 0.0
    count = np.isfinite(fit.fitter.data.grid.outputs).sum() / compute_correlation_time(fit.compute_errors())
    added_parameter_count = len(fit.observer.flatten_parameters()) - len(null.observer.flatten_parameters())
    return count * gain / (added_parameter_count * np.log1p(count))


def _locate_change(null: _ObserverFit, times: np.ndarray) -> LoadChange:
    """Return the step or the trend that correlates most with the errors of `null` and of a first-order linear model.

    The first may have absorbed the change in a slow state, and the second misses any nonlinearity.
    """
    first_order = null._replace(observer=fit_least_squares(null.fitter, 1, None))
    errors = np.concatenate([null.compute_errors(), first_order.compute_errors()], -1)
    errors, times = errors.reshape(-1, errors.shape[-1]).astype(float), times[-len(errors) :].ravel()
    errors = compute_scaling(errors)(errors)

    def compute_explained_variance(change: LoadChange) -> float:
        levels = change.compute_levels(times)
        return np.sum((levels @ errors) ** 2) / (levels.var() or np.inf)

    steps = [LoadChange(centre, _INITIAL_HALF_WIDTH) for centre in _INITIAL_CENTRES]
    return max([*steps, LoadChange(0.5, 0.5)], key=compute_explained_variance)


def _optimise_change(fit: _ObserverFit, change: LoadChange, times: np.ndarray) -> LoadChange:
    """Minimise the loss of the fixed observer, whose last input is `change`."""
    windows = fit.windows

    def compute_loss(values: np.ndarray) -> float:
        windows.inputs[..., -1] = torch.from_numpy(LoadChange(*values).compute_levels(times))
        return fit.fitter.objective.evaluate_observer(fit.observer, windows)

    options = {"initial_simplex": np.add(change, _SIMPLEX_OFFSETS), "maxfev": _MAX_EVALUATION_COUNT}
    return LoadChange(*minimize(compute_loss, change, method="Nelder-Mead", options=options).x)


def _compute_times(series: Series) -> np.ndarray:
    """Return each row's fraction of the log, with one trajectory after another."""
    return np.argsort(np.concatenate(series.trajectories)) / len(series)


def _stack_levels(changes: Sequence[LoadChange], times: np.ndarray) -> np.ndarray:
    return np.reshape([change.compute_levels(times) for change in changes], (len(changes), len(times))).T
