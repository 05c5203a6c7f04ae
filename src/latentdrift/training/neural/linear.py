"""Fit linear observers of growing order, and select the order and the dead times."""

import copy
from functools import partial
from typing import NamedTuple

import numpy as np

from latentdrift.errors import require
from latentdrift.training.neural.fitter import ObserverFitter
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.prediction_error import build_stage, is_gauss_newton_feasible
from latentdrift.training.neural.regularisation import regularise_observer
from latentdrift.training.windows import Grid

_ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_ORDER_TOLERANCE, _SHORT_LOG_ORDER_TOLERANCE = 0.05, 0.4  # by which a higher order must lower the loss
_MAX_STALLED_STATE_COUNT = 4  # the search ends after two orders without a gain, or after this many states
_EPOCH_COUNT = 5
_MIN_ROWS_PER_PARAMETER = 5


class OrderSearch(NamedTuple):
    observers: dict[int, Observer]  # by order
    scores: dict[int, float]  # by order; the lowest is the best
    tolerance: float  # scores that differ by less are equal

    @property
    def best_score(self) -> float:
        return min(self.scores.values())

    def select_order(self) -> int:
        """Return the lowest order whose score is within `tolerance` of the best."""
        max_score = self.best_score + self.tolerance
        return min(order for order, score in self.scores.items() if score <= max_score)


def fit_linear(fitter: ObserverFitter, order: int, validation: Grid | None) -> Observer:
    return regularise_linear(fitter, fit_least_squares(fitter, order, validation))


def regularise_linear(fitter: ObserverFitter, observer: Observer) -> Observer:
    """One-step errors, as under feedback, are left unbiased, and may belong to an unstable plant."""
    if fitter.data.structure.has_feedback or not _is_refinable(fitter, observer):
        return observer
    return regularise_observer(observer, fitter.objective, fitter.data.grid, fitter.runner)


def search_orders(fitter: ObserverFitter, validation: Grid, max_order: int) -> OrderSearch:
    """Raise the order until the score stalls. The observers are not regularised."""
    requested_order, supported_order = fitter.settings.latent_size, fitter.data.max_order
    require(
        requested_order is None or requested_order <= supported_order,
        f"model.latent_size is {requested_order}, but this log can support at most {supported_order} states",
    )
    orders = [order for order in _ORDERS if order <= min(max_order, supported_order)]
    search = OrderSearch({}, {}, _ORDER_TOLERANCE if fitter.objective.has_free_run else 0.0)
    reference_score, reference_order = np.inf, 0
    for index, order in enumerate([requested_order] if requested_order else orders):
        search.observers[order] = fit_least_squares(fitter, order, validation)
        search.scores[order] = _score_observer(fitter, search.observers[order], validation)
        if search.scores[order] < reference_score - search.tolerance:
            reference_score, reference_order = search.scores[order], order
        has_stalled = (
            reference_order not in orders[max(index - 1, 0) : index + 1]
            or order >= reference_order + _MAX_STALLED_STATE_COUNT
        )
        if has_stalled and order >= min(len(fitter.data.output_scaling.mean), 12):
            break
    return search


def select_nonlinear_order(fitter: ObserverFitter, search: OrderSearch, validation: Grid) -> int:
    """A linear model approximates nonlinearity with extra states, which would overfit a short log.

    So a higher order must be much better there, on all rows: a few validation rows may not excite a state.
    """
    if not (fitter.data.is_short and fitter.objective.has_free_run):
        return search.select_order()
    losses = {order: _evaluate_all_rows(fitter, observer, validation) for order, observer in search.observers.items()}
    order = search._replace(scores=losses, tolerance=_SHORT_LOG_ORDER_TOLERANCE).select_order()
    return max(order, min(2, search._replace(scores=losses).select_order()))  # a second state costs little


def _score_observer(fitter: ObserverFitter, observer: Observer, validation: Grid) -> float:
    """Return the validation loss or, for one-step errors, the Bayesian information criterion of all rows.

    One-step losses differ too little between orders for the validation rows alone to resolve.
    """
    objective, grid = fitter.objective, fitter.data.grid
    if objective.has_free_run:
        return objective.evaluate_observer(observer, objective.extract_validation_windows(validation))
    row_count = min(len(grid), objective.max_validation_row_count)
    parameter_count = observer.state_count * (2 * observer.output_count + grid.inputs.shape[1])
    penalty = parameter_count * np.log(row_count) / (row_count * observer.output_count)
    return _evaluate_all_rows(fitter, observer, validation) + penalty


def _evaluate_all_rows(fitter: ObserverFitter, observer: Observer, validation: Grid) -> float:
    grids, objective = (fitter.data.grid, validation), fitter.objective
    losses = [objective.evaluate_observer(observer, objective.extract_validation_windows(grid)) for grid in grids]
    return float(np.average(losses, weights=[len(grid) for grid in grids]))


def fit_least_squares(fitter: ObserverFitter, order: int, validation: Grid | None) -> Observer:
    """Minimise the prediction errors, from the best of the subspace estimates and any validated observer."""
    data, objective = fitter.data, fitter.objective
    order = min(order, data.max_order)  # a refit on other rows may support fewer states
    fits = [fit for subspace in data.subspaces if subspace.max_order >= order for fit in subspace.fit_models(order)]
    observers = [fitter.build_observer(order).load_linear_fit(fit) for fit in fits]
    observers += [data.validated_observers[order]] if order in data.validated_observers else []
    evaluate = partial(objective.evaluate_observer, windows=objective.extract_validation_windows(data.grid))
    initial_observer = min(observers, key=evaluate)
    if not _is_refinable(fitter, initial_observer):
        return initial_observer
    observer = copy.deepcopy(initial_observer)
    validation = validation if objective.has_free_run else None  # see `_score_observer`
    stage = build_stage(observer, objective, data.grid, validation, [0.0] * _EPOCH_COUNT)
    fitter.runner.fit(f"linear, {order} states", stage)
    # Without validation, only these longer windows reveal that the stage has overfitted its own.
    return observer if validation is not None else min(observer, initial_observer, key=evaluate)


def _is_refinable(fitter: ObserverFitter, observer: Observer) -> bool:
    """Without inputs the subspace estimate is already efficient, so a stage that could overfit it is omitted."""
    may_overfit = len(fitter.data.grid) < _MIN_ROWS_PER_PARAMETER * len(observer.flatten_parameters())
    return is_gauss_newton_feasible(observer, fitter.objective) and (fitter.data.has_varying_inputs or not may_overfit)
