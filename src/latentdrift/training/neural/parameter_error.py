"""Draw the error in a latent model's parameters, from the Fisher information of its Kalman filter's innovations.

The filter includes the autocorrelated noise, so a slow trend in the log counts as weak evidence about a steady state.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import polar
from torch import Tensor

from latentdrift.filters.batch import run_filter
from latentdrift.filters.delayed_inputs import bypass_delay_line
from latentdrift.filters.estimate import FilterDivergedError
from latentdrift.filters.sensitivity import propagate_sensitivities
from latentdrift.models.model_error import ModelError
from latentdrift.models.neural import NeuralModel
from latentdrift.series import Series, apply_forward_fill
from latentdrift.training.neural.validation import get_filter

_DRAW_COUNT = 16
_PRIOR_STD = 1.0  # of a standardised parameter that the data does not determine
_UNIDENTIFIABLE_PRIOR_STD = 5.0  # a controller narrows the outputs' range, so standardised effects may be large
_INPUT_RATE_RATIO = 3.0  # of an input's plausible effect to the drift's rates, in which the states partly cancel it
_MIN_ROW_COUNT, _MAX_ROW_COUNT, _MAX_FLOP_COUNT = 256, 32_768, 2e10
_MAX_STATE_COUNT = 40
_WINDOW_LENGTH = 1_024  # of the parts that are taken from a longer log


@torch.no_grad()
def estimate_model_error(
    model: NeuralModel, series: Series, offset_count: int, *, is_identifiable: bool, unexcited_taps: Sequence[int] = ()
) -> ModelError:
    """The last `offset_count` states of `model` are offsets. The band's scales are left at 1."""
    model_error = ModelError(0, 0, series.outputs.shape[1]).double()
    model_error.offset_count.fill_(offset_count)
    filter, series, _ = bypass_delay_line(get_filter(model), series)
    assert isinstance(filter.model, NeuralModel)
    process_variance = model_error.remove_offset_noise(filter.model.process_variance)
    prior_std = _PRIOR_STD if is_identifiable else _UNIDENTIFIABLE_PRIOR_STD
    deviations = _sample_deviations(filter.model, series, process_variance, prior_std)
    model_error.parameter_deviations = _append_gain_deviations(model, deviations, unexcited_taps)
    return model_error


def _append_gain_deviations(model: NeuralModel, deviations: Tensor, tap_indices: Sequence[int]) -> Tensor:
    """Append one draw for each tap, which gives its gain the variance of the prior.

    The models that fit a log without excitation differ in their gains, but not to first order under integral action.
    """
    if not tap_indices:
        return deviations
    parameters, draws = model.get_mean_parameters(), []
    for index in tap_indices:
        draw = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        draw["decoder.matrix"][:, model.learned_state_count + index] = _UNIDENTIFIABLE_PRIOR_STD
        draws.append(torch.cat([values.flatten() for values in draw.values()]))
    # A forecast averages over the draws.
    weighted_draws = torch.cat([deviations / max(len(deviations), 1) ** 0.5, torch.stack(draws)])
    return weighted_draws * len(weighted_draws) ** 0.5


def _sample_deviations(model: NeuralModel, series: Series, process_variance: Tensor, prior_std: float) -> Tensor:
    """Return [draws, P] in the order of `model.get_mean_parameters`."""
    parameter_count = sum(parameter.numel() for parameter in model.get_mean_parameters().values())
    no_draws = torch.zeros(0, parameter_count).double()
    state_count = model.learned_state_count + model.disturbance_count
    row_flop_count = parameter_count * (parameter_count * series.outputs.shape[1] + state_count**2)
    max_row_count = min(_MAX_ROW_COUNT, int(_MAX_FLOP_COUNT / row_flop_count))
    is_potentially_chaotic = model.drift.hidden and not (np.nanstd(series.inputs, 0) > 0).any()
    is_too_large = max_row_count < _MIN_ROW_COUNT or state_count > _MAX_STATE_COUNT
    if is_potentially_chaotic or is_too_large:  # a chaotic model's sensitivity is unbounded
        return no_draws
    sample = _select_windows(series, max_row_count)
    try:
        states = run_filter(get_filter(model), sample, torch.Generator().manual_seed(0)).mean
        directions = prior_std * _build_prior_factor(model, sample, states)
        blocks = propagate_sensitivities(model, sample, states, directions, process_variance)
        jacobians = (block.whitened_jacobians.reshape(-1, parameter_count) for block in blocks)
        information = sum(jacobian.T @ jacobian for jacobian in jacobians) * len(series) / len(sample)
        precisions, axes = np.linalg.eigh(information)
    except FilterDivergedError, np.linalg.LinAlgError:
        return no_draws
    # Orthogonal draws have less sampling error than independent ones, and none if they outnumber the parameters.
    draws = polar(np.random.default_rng(0).normal(size=(_DRAW_COUNT, parameter_count)))[0]
    draws *= np.sqrt(max(_DRAW_COUNT, parameter_count) / (1 + precisions.clip(0)))
    deviations = torch.from_numpy(draws @ axes.T) @ directions
    return deviations if deviations.isfinite().all() else no_draws


def _build_prior_factor(model: NeuralModel, series: Series, states: np.ndarray) -> Tensor:
    """Return the square root [P, P] of the parameters' prior covariance.

    The drift's weights have the scale of its rates at `states`, so that a slow state stays slow.
    Feedthrough has a prior even where the model excludes it: it stands in for fast dynamics that no input excited.
    """
    inputs = torch.tensor(apply_forward_fill(series.inputs, series, model.input_moments[0].numpy()))
    rates = model.dt * model.drift(torch.cat(model.read_network_inputs(torch.from_numpy(states).double(), inputs), -1))
    mean_squares, axes = torch.linalg.eigh(rates.T @ rates / len(rates))
    rate_factor = (axes * mean_squares.clamp(min=0).sqrt() @ axes.T).contiguous()
    parameters = model.get_mean_parameters()
    blocks = {name: torch.eye(parameter.numel()).double() for name, parameter in parameters.items()}
    column_scales = torch.where(torch.arange(model.drift.matrix.shape[1]) < len(axes), 1.0, _INPUT_RATE_RATIO)
    blocks["drift.matrix"] = torch.kron(rate_factor, column_scales.diag().double())
    if hidden := model.drift.hidden:
        blocks[f"drift.weights.{len(hidden)}"] = torch.kron(rate_factor, torch.eye(hidden[-1]))
    return torch.block_diag(*blocks.values())


def _select_windows(series: Series, max_row_count: int) -> Series:
    """Return evenly spaced parts of `series` as trajectories, with about `max_row_count` rows in all."""
    if len(series) <= max_row_count:
        return series
    row_order, length = np.concatenate(series.trajectories), min(_WINDOW_LENGTH, max_row_count)
    start_rows = np.linspace(0, len(series) - length, max_row_count // length).astype(int)
    windows = series.take(row_order[(start_rows[:, None] + np.arange(length)).ravel()])
    is_start = (np.arange(len(windows)) % length == 0) | (np.diff(windows.trajectory, prepend=-1) != 0)
    return replace(windows, trajectory=is_start.cumsum() - 1)
