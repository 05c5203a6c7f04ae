"""Select one output's orders, dead times and load changes.

The search is stepwise. It changes one component of the model at a time, refits all parameters, and keeps the change
if the information criterion decreases.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle

import numpy as np

from latentdrift.training.neural.box_jenkins.estimation import DelayPrior, OutputEstimator, ScoredModel
from latentdrift.training.neural.box_jenkins.parameters import (
    Disturbance,
    LoadStep,
    OutputModel,
    Path,
    add_pole,
    remove_fast_pole,
)

_MAX_PATH_ORDER, _MAX_DISTURBANCE_ORDER, _MAX_LOAD_STEP_COUNT = 4, 3, 4
_INITIAL_RATES, _INITIAL_ARCSINH_WEIGHTS = np.geomspace(0.003, 3, 7), (0.1, 0.5, 2.0)
_INITIAL_DISTURBANCE = Disturbance((np.log(0.03),), (2.0,))
_LOAD_STEP_WIDTHS = (1, 4, 16, 64, 256)  # of the moving sums of the innovations, whose peaks locate a load step
_MIN_HELD_PATH_COUNT = 2  # holding fewer saves little time
_MIN_GAIN, _MAX_EXTENSION_COST = 1.0, 25.0  # of the criterion

type Proposal = list[OutputModel]  # starting points for one structure
type Proposer = Callable[[OutputEstimator, OutputModel], Iterator[Proposal]]


def select_model(estimator: OutputEstimator) -> OutputModel:
    """A path and a load can imitate each other, so one search starts with the paths, and one with the loads."""
    indices = np.flatnonzero(np.ptp(estimator.log.grid.inputs, axis=0)).tolist()
    path_proposers = [partial(_propose_paths, index=index) for index in indices]
    results = []
    for has_trend in (False, True):
        model = OutputModel((Path(),) * len(estimator.delay_priors), _INITIAL_DISTURBANCE, has_trend=has_trend)
        for index in [*indices, *indices[:-1]]:
            model = min(_propose_first_order(estimator, model, index), key=estimator.compute_criterion)
        best = _descend(estimator, estimator.fit_model(model), [] if has_trend else path_proposers)
        results.append(_descend(estimator, best, [_propose_disturbances, _propose_load_steps, *path_proposers]))
    results.append(estimator.fit_model(results[-1].model._replace(has_trend=False)))
    return _round_delays(*_share_poles(estimator, _extend_slow_paths(estimator, min(results))))


def _descend(estimator: OutputEstimator, best: ScoredModel, proposers: Iterable[Proposer]) -> ScoredModel:
    stalled_proposers: set[Proposer] = set()
    for propose in cycle(proposers):
        if propose in stalled_proposers:
            break
        candidate = _fit_proposals(estimator, best, propose)
        stalled_proposers.add(propose)
        if candidate.criterion < best.criterion - _MIN_GAIN:
            best, stalled_proposers = candidate, set()
    return best


def _fit_proposals(estimator: OutputEstimator, best: ScoredModel, propose: Proposer) -> ScoredModel:
    """With many inputs, the proposals for one path are screened with the other paths held."""
    proposals, paths = list(propose(estimator, best.model)), best.model.paths
    starts = [model for proposal in proposals for model in proposal]
    held_inputs = [index for index, path in enumerate(paths) if all(model.paths[index] == path for model in starts)]
    if not _MIN_HELD_PATH_COUNT <= len(held_inputs) < len(paths):
        return min((estimator.fit_model(*proposal) for proposal in proposals), default=best)
    screened = min(estimator.fit_model(*proposal, held_inputs=held_inputs) for proposal in proposals)
    return estimator.fit_model(screened.model) if screened.criterion < best.criterion else screened


def _propose_first_order(estimator: OutputEstimator, model: OutputModel, index: int) -> Proposal:
    delays = estimator.delay_priors[index].initial_values
    return [model.replace_path(index, Path((np.log(rate),), delay)) for rate in _INITIAL_RATES for delay in delays]


def _propose_paths(estimator: OutputEstimator, model: OutputModel, index: int) -> Iterator[Proposal]:
    """A pole that is added or removed may be exchanged for dead time."""
    (log_rates, delay, has_zeros), prior = model.paths[index], estimator.delay_priors[index]

    def build_proposal(paths: Iterable[Path]) -> Proposal:
        clipped = {path._replace(delay=min(max(path.delay, prior.low), prior.high)) for path in paths}
        return [model.replace_path(index, path) for path in sorted(clipped)]

    if not log_rates:
        yield _propose_first_order(estimator, model, index)
        return
    if len(log_rates) < _MAX_PATH_ORDER:
        for uses_zeros in {True, has_zeros}:
            yield build_proposal(
                Path(add_pole(log_rates, rate), delay - shift, uses_zeros)
                for rate in _INITIAL_RATES
                for shift in (0, 1 / rate)
            )
    if len(log_rates) > 1:
        yield build_proposal([Path(log_rates, delay, not has_zeros)])
    yield build_proposal(
        Path(rates, delay + shift, has_zeros and len(rates) > 1)
        for rates in (remove_fast_pole(log_rates), log_rates[:-1])
        for shift in (0, 1, 3)
    )


def _propose_disturbances(_: OutputEstimator, model: OutputModel) -> Iterator[Proposal]:
    log_rates, weights = model.disturbance
    if len(log_rates) < _MAX_DISTURBANCE_ORDER:
        yield [
            model._replace(disturbance=Disturbance(add_pole(log_rates, rate), (weight, *weights)))
            for rate in _INITIAL_RATES
            for weight in _INITIAL_ARCSINH_WEIGHTS
        ]
    if log_rates:
        yield [model._replace(disturbance=Disturbance(remove_fast_pole(log_rates), weights[1:]))]


def _propose_load_steps(estimator: OutputEstimator, model: OutputModel) -> Iterator[Proposal]:
    """A step is added to the disturbance and the trend, or replaces them."""
    steps, rows = model.load_steps, estimator.log.observed_rows
    if len(steps) < _MAX_LOAD_STEP_COUNT:
        totals = np.cumulative_sum(estimator.log.regress(model).innovations, include_initial=True)
        widths = [width for width in _LOAD_STEP_WIDTHS if width < len(rows) / 2]
        start_rows = np.unique([rows[np.abs(totals[width:] - totals[:-width]).argmax()] - 1.0 for width in widths])
        added_steps = [LoadStep(np.log(rate), row) for rate in _INITIAL_RATES for row in start_rows]
        for base in dict.fromkeys([model, model._replace(disturbance=Disturbance(), has_trend=False)]):
            yield [base._replace(load_steps=(*steps, step)) for step in added_steps]
    if steps:
        yield [model._replace(load_steps=steps[:index] + steps[index + 1 :]) for index in range(len(steps))]


def _extend_slow_paths(estimator: OutputEstimator, best: ScoredModel) -> ScoredModel:
    """Where the log shows no steady state, a lag that is mistaken for dead time biases the gain, so one is kept."""
    for index, path in enumerate(best.model.paths):
        if len(path.log_rates) == 1 and path.delay > 1 and estimator.has_slow_pole(path):
            extended = Path(add_pole(path.log_rates, 1 / path.delay), estimator.delay_priors[index].low)
            candidate = estimator.fit_model(best.model.replace_path(index, extended))
            best = candidate if candidate.criterion < best.criterion + _MAX_EXTENSION_COST else best
    return best


def _share_poles(estimator: OutputEstimator, best: ScoredModel) -> tuple[OutputEstimator, ScoredModel]:
    """Process noise passes through the plant, so it needs no poles of its own."""
    results = [(estimator, best)]
    for index, (log_rates, _, _) in enumerate(best.model.paths):
        if log_rates and best.model.disturbance.log_rates:
            disturbances = [Disturbance(log_rates, (weight,) * len(log_rates)) for weight in _INITIAL_ARCSINH_WEIGHTS]
            shared = estimator._replace(disturbed_input=index)
            results.append(
                (shared, shared.fit_model(*(best.model._replace(disturbance=item) for item in disturbances)))
            )
    return min(results, key=lambda result: result[1].criterion)


def _round_delays(estimator: OutputEstimator, best: ScoredModel) -> OutputModel:
    """A fractional dead time needs a second tap, so it must be significant."""
    for index in range(len(best.model.paths)):
        delay, priors = round(best.model.paths[index].delay), list(estimator.delay_priors)
        priors[index] = DelayPrior((), delay, delay)
        rounded = estimator._replace(delay_priors=priors).fit_model(best.model)
        if rounded.criterion <= best.criterion:
            best, estimator = rounded, estimator._replace(delay_priors=priors)
    return best.model
