"""Evaluate an assembled latent model under the particle filter, in standardised units."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from latentdrift.evaluation.metrics import compute_mean
from latentdrift.filters.batch import run_filter
from latentdrift.filters.delayed_inputs import estimate_outputs
from latentdrift.filters.estimate import Estimate, FilterDivergedError
from latentdrift.filters.forecast import forecast
from latentdrift.filters.geometric import ConsistentFilter
from latentdrift.models.neural import NeuralModel
from latentdrift.series import Series
from latentdrift.training.neural.objective import Objective

ONE_STEP_ROW_COUNT = 2_000
_FORECAST_COUNT = 24


def compute_one_step_error(model: NeuralModel, series: Series, objective: Objective) -> float:
    """Return the mean squared error one step ahead, on the first `ONE_STEP_ROW_COUNT` rows of `series`."""
    series = series.take_first_rows(ONE_STEP_ROW_COUNT)
    return compute_mean(_compute_squared_errors(model, series, None)[series.position >= _get_warmup(model, objective)])


def compute_log_likelihood(model: NeuralModel, series: Series, warmup: int) -> float:
    """Return that of the first `ONE_STEP_ROW_COUNT` rows of `series`, after each trajectory's `warmup` rows."""
    series = series.take_first_rows(ONE_STEP_ROW_COUNT)
    try:
        log_likelihoods = _run_default_filter(model, series).log_likelihood
    except FilterDivergedError:
        return -np.inf
    assert log_likelihoods is not None
    return float(log_likelihoods[series.position >= warmup].sum())


def compute_forecast_loss(model: NeuralModel, series: Series, objective: Objective) -> float:
    """Return the mean log of each output's mean squared error, over free runs that start throughout `series`."""
    warmup = _get_warmup(model, objective)
    windows = extract_forecast_windows(series, warmup + objective.validation_horizon)
    errors = _compute_squared_errors(model, windows, warmup)[windows.position >= warmup]
    return compute_mean(np.log([compute_mean(column) + 1e-12 for column in errors.T]))


def extract_forecast_windows(series: Series, length: int) -> Series:
    """Return overlapping parts of `series` with at most `length` rows, each as a trajectory."""
    stride = len(series) // _FORECAST_COUNT + 1
    window_rows = [
        rows[start : start + length] for rows in series.trajectories for start in range(0, len(rows), stride)
    ]
    window_indices = np.repeat(range(len(window_rows)), [len(rows) for rows in window_rows])
    return replace(series.take(np.concatenate(window_rows)), trajectory=window_indices)


def predict_outputs(model: NeuralModel, series: Series, warmup: int | None) -> np.ndarray:
    """Return the outputs one step ahead or, after `warmup` rows of each trajectory, in a free run."""
    try:
        if warmup is None:
            return _run_default_filter(model, series).predicted
        return forecast(get_filter(model), series, warmup, torch.Generator().manual_seed(0), band=False).predicted
    except FilterDivergedError:
        return np.full_like(series.outputs, np.inf)


@lru_cache(maxsize=4)
def get_filter(model: NeuralModel) -> ConsistentFilter:
    """The filters of the latest models stay compiled."""
    return ConsistentFilter(model)


def _run_default_filter(model: NeuralModel, series: Series) -> Estimate:
    return estimate_outputs(run_filter, get_filter(model), series, torch.Generator().manual_seed(0))


def _get_warmup(model: NeuralModel, objective: Objective) -> int:
    return objective.lag_count + max(model.delay_line.lengths, default=0)


def _compute_squared_errors(model: NeuralModel, series: Series, warmup: int | None) -> np.ndarray:
    return np.square((predict_outputs(model, series, warmup) - series.outputs) / model.decoder.output_scale.numpy())
