"""Calibrate the scale of a fitted model's forecast band, for each horizon and output.

The factor on the model's variance has a scaled inverse χ² prior, which free runs update. The band is the interval of
the resulting Student's t distribution, so it is wider where few independent forecasts support it.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import stdtrit

from latentdrift.filters.estimate import FilterDivergedError
from latentdrift.filters.forecast import (
    BAND_PROBABILITY,
    BAND_Z_SCORE,
    compute_min_warmup,
    forecast,
    select_validation_warmup,
)
from latentdrift.models.model_error import BIN_RATIO, ModelError, compute_bin_horizons, find_horizon_bins
from latentdrift.models.neural import NeuralModel
from latentdrift.series import Series
from latentdrift.training.neural.validation import get_filter

_PRIOR_COUNT = 8.0  # the weight of the prior, in independent forecasts
_TRAINING_WEIGHT = 0.5  # of a forecast on rows that the model was fitted to
_HORIZON_BIN_COUNT = 8  # the last one starts beyond `_MAX_ROW_COUNT`
_FORECAST_COUNT, _MIN_HORIZON, _MAX_ROW_COUNT = 32, 64, 10_000


class BandEvidence(NamedTuple):
    """[horizon bins, M] each."""

    variance_factors: np.ndarray  # with which the band covers its nominal fraction of the observations
    counts: np.ndarray  # of independent forecasts
    variances: np.ndarray  # the median of the model's own, or NaN without forecasts


def calibrate_band(model: NeuralModel, train: Series, validation: Series) -> None:
    """Set the band's scales from free runs on the rows that `model` was fitted to, and on held-out ones."""
    if model.model_error is None:
        parameter_count = sum(parameter.numel() for parameter in model.get_mean_parameters().values())
        model.model_error = ModelError(0, parameter_count, validation.outputs.shape[1]).double()
    model_error, deviations = model.model_error, model.model_error.parameter_deviations
    model_error.band_scales = torch.ones_like(model_error.band_scales)
    held_out = _collect_evidence(model, validation)
    model_error.parameter_deviations = deviations[:0]  # the fit has absorbed their error on the training rows
    fitted = _collect_evidence(model, train)
    model_error.parameter_deviations = deviations
    evidence = [held_out, fitted._replace(counts=_TRAINING_WEIGHT * fitted.counts)]
    model_error.band_scales = torch.from_numpy(compute_band_scales(evidence, compute_prior_growth(fitted.variances)))


def compute_band_scales(evidence: list[BandEvidence], prior_growth: np.ndarray) -> np.ndarray:
    """Return [horizon bins, M]. A bin's prior is its `prior_growth` times the previous bin's variance factor, or 1."""
    part_factors, part_counts, _ = np.stack(evidence, 1)
    counts, factors = _PRIOR_COUNT + part_counts.sum(0), [1.0]
    for count, total, growth in zip(counts, (part_counts * part_factors).sum(0), prior_growth, strict=True):
        factors.append((_PRIOR_COUNT * growth * factors[-1] + total) / count)
    return np.sqrt(factors[1:]) * stdtrit(counts, 0.5 + BAND_PROBABILITY / 2) / BAND_Z_SCORE


def compute_prior_growth(variances: np.ndarray) -> np.ndarray:
    """Return the expected ratio of each bin's variance factor to the previous one's, from the noise's `variances`.

    A plant that accumulates independent noise also accumulates a persistent load or model error, whose variance grows
    as the square. A log hardly separates the two at long horizons, so the prior is their geometric mean. It is 1 once
    the plant has settled, and where the noise's own variance grows as fast as a ramp's.
    """
    ratios = np.exp(np.diff(np.log(variances), axis=0, prepend=np.nan))
    ratios[1:] = np.where(np.isnan(ratios[1:]), ratios[:-1], ratios[1:])  # one bin beyond the longest forecast
    return np.sqrt(np.fmax(np.minimum(ratios, BIN_RATIO**2 / ratios), 1))


def _collect_evidence(model: NeuralModel, series: Series) -> BandEvidence:
    series = series.take_first_rows(_MAX_ROW_COUNT)
    shape = _HORIZON_BIN_COUNT, series.outputs.shape[1]
    evidence = BandEvidence(np.zeros(shape), np.zeros(shape), np.full(shape, np.nan))
    warmup = max(select_validation_warmup(series), compute_min_warmup(model))
    for max_horizon in (len(series), _MIN_HORIZON):  # an unstable model overflows in a long free run
        with suppress(FilterDivergedError):
            rows, bin_indices, errors, half_widths = _run_forecasts(model, series, warmup, max_horizon)
            break
    else:
        return evidence
    for bin_index, horizon in enumerate(compute_bin_horizons(_HORIZON_BIN_COUNT)):
        is_in_bin = bin_indices == bin_index
        bin_rows = rows[is_in_bin]
        if is_in_bin.any():
            evidence.variances[bin_index] = np.median(half_widths[is_in_bin] / BAND_Z_SCORE, 0) ** 2
        for output_index, scales in enumerate(np.abs(errors[is_in_bin] / half_widths[is_in_bin]).T):
            if (is_observed := np.isfinite(scales)).any():
                # The errors at a horizon are correlated over about as many rows.
                count = min(len(np.unique(bin_rows)) / horizon, len(np.unique(bin_rows[is_observed])))
                evidence.counts[bin_index, output_index] = count
                scale = np.quantile(scales[is_observed], BAND_PROBABILITY)
                evidence.variance_factors[bin_index, output_index] = scale**2
    return evidence


def _run_forecasts(model: NeuralModel, series: Series, warmup: int, max_horizon: int) -> tuple[np.ndarray, ...]:
    """Return each forecast row's index in `series`, its horizon bin, its errors [M] and its band's half-widths [M].

    The forecasts start at regular intervals. Every second one spans two intervals, every fourth one four, and so on.
    """
    stride, window_rows = len(series) // _FORECAST_COUNT + 1, []
    for rows in series.trajectories:
        for index, start in enumerate(range(0, max(len(rows) - warmup, 1), stride)):
            horizon = stride * (index & -index) or len(rows)
            window_rows.append(rows[start : start + warmup + min(max(horizon, _MIN_HORIZON), max_horizon)])
    rows = np.concatenate(window_rows)
    windows = replace(series.take(rows), trajectory=np.repeat(range(len(window_rows)), [*map(len, window_rows)]))
    predicted, low, high, is_free_run = forecast(
        get_filter(model), windows, warmup, torch.Generator().manual_seed(0), band=False
    )
    half_widths = np.maximum(high - predicted, predicted - low)  # a sensor's limit may clip one side
    errors, horizons = windows.outputs - predicted, windows.position[is_free_run] - warmup + 1
    return rows[is_free_run], find_horizon_bins(horizons), errors[is_free_run], half_widths[is_free_run]
