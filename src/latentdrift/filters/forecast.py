"""Filter through a warm-up, then predict under the given inputs with no observations."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import ndtri

from latentdrift.data.time_grid import expand_gaps
from latentdrift.errors import require_between
from latentdrift.filters.bands import BandCollector, constrain_band
from latentdrift.filters.base import Filter
from latentdrift.filters.batch import run_filter
from latentdrift.filters.delayed_inputs import bypass_delay_line
from latentdrift.filters.estimate import Estimate
from latentdrift.filters.offsets import find_biased_rows, generate_forecast_filters
from latentdrift.filters.sensitivity import propagate_sensitivities
from latentdrift.filters.steps import compute_step_intervals
from latentdrift.models.base import StateSpaceModel
from latentdrift.models.neural import NeuralModel
from latentdrift.series import Series
from latentdrift.settings.tasks import DEFAULT_WARMUP

BAND_PROBABILITY = 0.9
BAND_Z_SCORE = float(ndtri(0.5 + BAND_PROBABILITY / 2))
_SETTLING_ROW_COUNT = 20
_MAX_SAMPLING_RATIO = 1.3  # of the particles' variance to the exact one


class Forecast(NamedTuple):
    """[rows, M] each. The rows of the warm-up hold one-step predictions."""

    predicted: np.ndarray
    low: np.ndarray
    high: np.ndarray
    free: np.ndarray  # [rows]: the row lies after the warm-up

    def compute_z_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Return the errors in the standard deviations that the band implies."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return (outputs - self.predicted) * 2 * BAND_Z_SCORE / (self.high - self.low)


def select_validation_warmup(series: Series) -> int:
    """Return the default warm-up of a forecast, limited to a quarter of the longest trajectory."""
    return min(DEFAULT_WARMUP, (series.position.max() + 1) // 4)


def compute_min_warmup(model: StateSpaceModel) -> int:
    """Return the rows that fill any delay line, and then let the filter estimate the state under known inputs."""
    dead_time = max(model.delay_line.lengths, default=0) if isinstance(model, NeuralModel) else 0
    return dead_time and dead_time + _SETTLING_ROW_COUNT


def forecast(
    filter: Filter,
    series: Series,
    warmup: int,
    generator: torch.Generator,
    *,
    band: bool = True,
    on_progress: Callable[[int], Any] | None = None,
) -> Forecast:
    """The observations after each trajectory's first `warmup` rows are not used.

    The 90% band comes from the particles' quantiles or, if `band` is false, from their variance. For a learned
    model it also includes the error in the parameters, and is scaled as calibrated in training.
    """
    require_between("task.warmup", warmup, 0)
    first_filter, *other_filters = generate_forecast_filters(filter)
    prediction = _run_forecast(first_filter, series, warmup, generator, band, on_progress)
    for other_filter in other_filters:
        if not len(rows := find_biased_rows(series, prediction.compute_z_scores(series.outputs), warmup)):
            break
        other_prediction = _run_forecast(other_filter, series.take(rows), warmup, generator, band, None)
        for values, other_values in zip(prediction, other_prediction, strict=True):
            values[rows] = other_values
    return prediction


def _run_forecast(
    filter: Filter,
    series: Series,
    warmup: int,
    generator: torch.Generator,
    band: bool,
    on_progress: Callable[[int], Any] | None,
) -> Forecast:
    row_horizons = series.position - warmup + 1
    filter, series, grid = bypass_delay_line(filter, series)
    horizons = row_horizons[grid.row_indices]
    is_free_run = horizons > 0
    masked_series = replace(series, outputs=np.where(is_free_run[:, None], np.nan, series.outputs))
    collector = BandCollector(filter, is_free_run, BAND_PROBABILITY) if band and filter.has_particles else None
    estimate = run_filter(filter, masked_series, generator, collector=collector, on_progress=on_progress)
    bounds = estimate.predicted + np.multiply.outer([-BAND_Z_SCORE, BAND_Z_SCORE], estimate.predicted_std)
    if collector is not None:
        bounds[:, is_free_run] = collector.bounds[:, is_free_run]
    if (held := _predict_with_held_inputs(filter, masked_series, is_free_run, generator)) is not None:
        shift = np.where(is_free_run[:, None], held - estimate.predicted, 0)
        estimate, bounds = estimate._replace(predicted=estimate.predicted + shift), bounds + shift
    if isinstance(filter.model, NeuralModel) and filter.model.model_error is not None:
        scales = filter.model.model_error.get_band_scales(horizons[is_free_run])
        corrections = _compute_variance_corrections(filter.model, masked_series, estimate)
        noise_fraction, model_variance = (values[is_free_run] for values in corrections)
        centre, limits = estimate.predicted[is_free_run], filter.model.saturation.numpy(force=True)
        free_bounds = bounds[:, is_free_run]
        half_widths = scales * np.sqrt(noise_fraction * (free_bounds - centre) ** 2 + BAND_Z_SCORE**2 * model_variance)
        bounds[0, is_free_run] = np.maximum(centre - half_widths[0], np.minimum(free_bounds[0], limits[0]))
        bounds[1, is_free_run] = np.minimum(centre + half_widths[1], np.maximum(free_bounds[1], limits[1]))
    fields = *constrain_band(filter, series, estimate.predicted, *bounds), is_free_run
    return Forecast(*(values[grid.step_indices] for values in fields))


def _predict_with_held_inputs(
    filter: Filter, series: Series, is_free_run: np.ndarray, generator: torch.Generator
) -> np.ndarray | None:
    """Predict with each input held across the free run's short gaps. Return None if there are none.

    A filter draws random inputs there. They give the band its width, but bias the mean of a nonlinear model.
    """
    if not filter.model.held_step_count or not series.inputs.size:
        return None
    intervals, step_counts = compute_step_intervals(filter.model, series)
    is_short_gap = is_free_run & (step_counts > 1) & (step_counts <= filter.model.held_step_count + 1)
    if not is_short_gap.any():
        return None
    step_counts, previous_inputs = np.where(is_short_gap, step_counts, 1), series.inputs.copy()
    previous_inputs[series.pairs.later] = series.inputs[series.pairs.earlier]
    grid = expand_gaps(step_counts)
    inputs = previous_inputs[grid.row_indices]
    inputs[grid.step_indices] = series.inputs
    steps = replace(series, dt=intervals / step_counts).take(grid.row_indices)
    return run_filter(filter, replace(steps, inputs=inputs), generator).predicted[grid.step_indices]


def _compute_variance_corrections(
    model: NeuralModel, series: Series, estimate: Estimate
) -> tuple[np.ndarray, np.ndarray]:
    """Return two first-order corrections [rows, M] of the variance of `estimate.predicted`.

    The first is the fraction of it that remains without the offsets' noise, which was not fitted to the plant. The
    second is the variance that the error in the parameters adds.
    """
    model = copy.deepcopy(model).double().cpu()
    assert model.model_error is not None
    deviations, offset_count = model.model_error.parameter_deviations, model.offset_count
    noise_fraction, model_variance, full_variance = np.ones_like(series.outputs), *np.zeros((2, *series.outputs.shape))
    if not len(deviations) and not offset_count:
        return noise_fraction, model_variance
    propagate = partial(propagate_sensitivities, model, series, estimate.mean)
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        for block in propagate(deviations, model.process_variance):
            full_variance[block.row_indices] = block.variances
            model_variance[block.row_indices] = np.square(block.jacobians).sum(-1) / max(len(deviations), 1)
        if offset_count:
            # Variance beyond the linearised model's and the particles' sampling error, as of a missing input, is kept.
            total_variance = full_variance + (estimate.predicted_std**2 - _MAX_SAMPLING_RATIO * full_variance).clip(0)
            for block in propagate(deviations[:0], model.model_error.remove_offset_noise(model.process_variance)):
                rows = block.row_indices
                noise_fraction[rows] -= (full_variance[rows] - block.variances) / total_variance[rows]
    # Where the linearised model overflows, it is unstable, and the particles' spread dominates.
    return np.nan_to_num(noise_fraction, nan=1).clip(0, 1), np.nan_to_num(model_variance, posinf=0)
