"""Decide whether a forecast needs a learned model's offsets.

The noise in an estimated offset persists through a free run, where a slow plant amplifies it. So a forecast omits the
offsets unless its warm-up shows a bias, as under a prior that is concentrated at zero and has heavy tails.
"""

from collections.abc import Iterator

import numpy as np

from latentdrift.filters.base import Filter
from latentdrift.filters.variants import get_filter_variant
from latentdrift.models.neural import NeuralModel
from latentdrift.series import Series

_WINDOW_ROW_COUNT = 128  # the last rows of the warm-up; its first half may hold the filter's transient
_MIN_Z_SCORE = 4.0  # of their mean innovation
_OUTLIER_Z_SCORE = 3.0


def generate_forecast_filters(filter: Filter) -> Iterator[Filter]:
    """Yield filters of the same kind, each for the warm-ups in which the previous one leaves a bias.

    A nonlinear model's bias is often a local error of its perceptron, which must not be integrated, so it first gets
    offsets in the outputs alone. Those cannot remove the bias that a load causes on an integrating plant.
    """
    if isinstance(filter.model, NeuralModel) and filter.model.offset_count:
        yield get_filter_variant(filter, NeuralModel.remove_offsets)
        if filter.model.drift.hidden:
            yield get_filter_variant(filter, NeuralModel.restrict_offsets_to_outputs)
    yield filter


def find_biased_rows(series: Series, z_scores: np.ndarray, warmup: int | np.ndarray) -> np.ndarray:
    """Return the rows of the trajectories whose standardised innovations [rows, M] end the warm-up with a bias."""
    is_tested = (series.position < warmup) & (series.position >= np.maximum(warmup / 2, warmup - _WINDOW_ROW_COUNT))
    is_counted = is_tested[:, None] & np.isfinite(z_scores)
    sums, counts = np.zeros((2, series.trajectory.max() + 1, z_scores.shape[1]))
    np.add.at(sums, series.trajectory, np.where(is_counted, z_scores, 0).clip(-_OUTLIER_Z_SCORE, _OUTLIER_Z_SCORE))
    np.add.at(counts, series.trajectory, is_counted)
    return np.flatnonzero((np.abs(sums) > _MIN_Z_SCORE * np.sqrt(counts)).any(1)[series.trajectory])
