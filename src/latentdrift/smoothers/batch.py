"""Run a filter over a whole series, and then the smoother that matches it."""

from collections.abc import Callable
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
import torch

from latentdrift.backend import draw_trajectory_keys
from latentdrift.distributions import Gaussian, Periods, align_periodic
from latentdrift.errors import LatentDriftError, require, require_between
from latentdrift.filters.base import Filter
from latentdrift.filters.batch import run_filter
from latentdrift.filters.estimate import Estimate
from latentdrift.filters.kalman import EnsembleKalmanFilter, ExtendedKalmanFilter
from latentdrift.filters.particle import BootstrapFilter
from latentdrift.models.calls import ModelCalls
from latentdrift.series import Series
from latentdrift.smoothers.base import Smoother
from latentdrift.smoothers.gaussian import EnsembleSmoother, ExtendedKalmanSmoother
from latentdrift.smoothers.simulation import OverlapCollector, SimulationSmoother
from latentdrift.smoothers.windows import WindowCollector

_PILOT_ROW_COUNT = 50
# With fewer plausible parents of a state, in a typical row or in any row, backward simulation degenerates.
_MIN_MEDIAN_PARENT_COUNT, _MIN_PARENT_COUNT = 40, 10


@torch.no_grad()
def run_smoother(
    filter: Filter,
    series: Series,
    generator: torch.Generator,
    *,
    lag: int | None = None,
    prior: Gaussian | None = None,
    on_progress: Callable[[int], Any] | None = None,
) -> Estimate:
    """Return the estimate of each row given all rows of its trajectory, or given those up to `lag` rows later.

    `mean` and `variance` are smoothed, and so are the noise-free outputs in `filtered` and `filtered_variance`.
    The other fields, `prior` and `on_progress` are those of `run_filter`.
    """
    require(lag is None or isinstance(lag, Integral), f"lag is {lag!r}; it must be a whole number of rows")
    require_between("lag", lag, 0)
    filter.refresh_model()
    smoother_class = select_smoother(filter, series, generator.clone_state(), prior)
    smoother = _get_smoother(smoother_class, filter, filter.get_periods(series), filter.calls)
    collector = WindowCollector(smoother, series, lag, draw_trajectory_keys(generator.clone_state(), 1))
    estimate = run_filter(filter, series, generator, prior=prior, collector=collector, on_progress=on_progress)
    is_finite = np.isfinite(np.hstack(collector.marginals)).all(1)
    require(
        is_finite.all(),
        f"the smoother's estimate is not finite at row {series.row_numbers[is_finite.argmin()]}; "
        "the state overflowed or left the decoder's domain",
    )
    mean, variance, outputs, output_variance = collector.marginals
    outputs = align_periodic(torch.from_numpy(outputs), torch.from_numpy(estimate.predicted), smoother.periods).numpy()
    return estimate._replace(mean=mean, variance=variance, filtered=outputs, filtered_variance=output_variance)


def select_smoother(
    filter: Filter, series: Series, generator: torch.Generator, prior: Gaussian | None = None
) -> type[Smoother]:
    """A particle filter gets backward simulation, unless its process noise is too small for the paths to move."""
    if isinstance(filter, ExtendedKalmanFilter):
        return ExtendedKalmanSmoother
    if isinstance(filter, EnsembleKalmanFilter):
        return EnsembleSmoother
    if not isinstance(filter, BootstrapFilter):
        raise LatentDriftError(f"{type(filter).__name__} has no smoother")
    if filter.min_shrinkage:  # its particles do not descend from their ancestors by the model's transition
        return EnsembleSmoother
    pilot_series, collector = series.take_first_rows(_PILOT_ROW_COUNT), OverlapCollector()
    if prior is not None and prior.mean.ndim > 1:
        prior = prior._replace(mean=prior.mean[: len(pilot_series.trajectories)])
    run_filter(filter, pilot_series, generator, prior=prior, collector=collector)
    parent_counts = filter.settings.particles * np.array(collector.overlaps or [0])
    has_enough_parents = (
        np.median(parent_counts) >= _MIN_MEDIAN_PARENT_COUNT and parent_counts.min() >= _MIN_PARENT_COUNT
    )
    return SimulationSmoother if has_enough_parents else EnsembleSmoother


@lru_cache(maxsize=4)
def _get_smoother(smoother_class: type[Smoother], filter: Filter, periods: Periods, _: ModelCalls) -> Smoother:
    """The latest smoothers stay compiled. A filter replaces its `ModelCalls` when its model has changed."""
    return smoother_class(filter, periods)
