"""Measured states with noise: detect it, and fit the drift by the likelihood of a Kalman filter.

A regression on noisy states is biased towards zero, and takes their noise for process and sensor noise. The
likelihood does not. It is linearised about the filtered states, which are independent of the later innovations.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend import compute_value_and_jacobian
from latentdrift.filters.batch import run_filter
from latentdrift.filters.kalman import ExtendedKalmanFilter
from latentdrift.models.neural import NeuralModel
from latentdrift.ops.network import wrap_columns
from latentdrift.series import Series
from latentdrift.training.neural.examples import Examples
from latentdrift.training.neural.likelihood import KalmanLikelihood, minimise_loss

_MAX_ROW_COUNT = 4_000
_MIN_CORRELATION, _SIGNIFICANT_Z_SCORE = 0.05, 3.0
_PARAMETER_BOUNDS = (-6.0, 6.0)  # of the log of a standard deviation relative to its initial value, or of a weight


class StateNoise(NamedTuple):
    process_variance: Tensor  # [D], per unit of time
    measurement_variance: Tensor  # [D]


class FilteredExamples(NamedTuple):
    examples: Examples  # with filtered `states`
    measured_states: Tensor  # [1, rows, D]

    def select_rows(self, rows: np.ndarray | slice) -> FilteredExamples:
        return FilteredExamples(self.examples.select_rows(rows), self.measured_states[:, rows])

    def sample_windows(self, random: np.random.Generator, window_count: int, length: int) -> FilteredExamples:
        """Return the windows end to end. The filter restarts after each, as its last row has no next state."""
        length = min(length, self.examples.row_count)
        start_rows = random.integers(self.examples.row_count - length + 1, size=(window_count, 1))
        windows = self.select_rows((start_rows + np.arange(length)).ravel())
        windows.examples.next_states[:, length - 1 :: length] = torch.nan
        return windows


class _Linearisation(NamedTuple):
    """The transitions at the states of `examples`, and the errors of a sensor, as [1, rows, …]."""

    examples: Examples
    predicted_states: Tensor
    A: Tensor
    C: Tensor
    errors: Tensor
    prior_variance: Tensor

    @classmethod
    def build_for_measured_states(cls, model: NeuralModel, filtered: FilteredExamples) -> _Linearisation:
        """`predicted_states` is differentiable by the model's parameters."""
        examples, measured_states = filtered.select_rows(slice(_MAX_ROW_COUNT))
        _, A = compute_value_and_jacobian(lambda x: model.advance(x, examples.inputs, examples.dt), examples.states)
        predicted_states = model.advance(examples.states, examples.inputs, examples.dt)
        identity, errors = torch.eye(A.shape[-1]).to(A).expand_as(A), measured_states - examples.states
        return cls(examples, predicted_states, A.detach(), identity, errors, model.prior_covariance.diagonal())

    def compute_loss(self, process_variance: Tensor, sensor_variance: Tensor) -> Tensor:
        """Return the mean negative log-likelihood of `errors`."""
        examples = self.examples
        has_next_row = ~examples.next_states.isnan().any(-1, keepdim=True)  # otherwise the filter restarts
        has_next_row[:, -1] = False
        corrections = (examples.states.roll(-1, 1) - self.predicted_states) * has_next_row
        variances = torch.where(has_next_row, process_variance * examples.dt, self.prior_variance)
        system = self.A * has_next_row[..., None], corrections, self.C, self.errors.nan_to_num(0), ~self.errors.isnan()
        covariances = torch.diag_embed(variances.roll(1, 1)).transpose(0, 1)
        total = KalmanLikelihood.apply(
            covariances, sensor_variance, *(part.double().transpose(0, 1) for part in system)
        )
        return total / self.errors[0].numel()


@torch.no_grad()
def detect_state_noise(model: NeuralModel, examples: Examples) -> bool:
    """Noise in one measurement enters two consecutive transition errors, with opposite signs."""
    examples = examples.select_rows(slice(_MAX_ROW_COUNT))
    errors = (examples.next_states - model.advance(examples.states, examples.inputs, examples.dt))[0]
    products = errors[1:] * errors[:-1]
    total, standard_error = products.nansum(0), products.square().nansum(0).sqrt()
    min_total = _MIN_CORRELATION * errors.square().nansum(0) + _SIGNIFICANT_Z_SCORE * standard_error
    return bool((total < -min_total).any())


def compute_state_loss(model: NeuralModel, noise: StateNoise, filtered: FilteredExamples) -> Tensor:
    """Return the mean negative log-likelihood of the measured states."""
    return _Linearisation.build_for_measured_states(model, filtered).compute_loss(*noise)


@torch.no_grad()
def fit_linear_drift(model: NeuralModel, filtered: FilteredExamples) -> StateNoise:
    """Maximise the likelihood by the noise and by the linear part of the drift, which is updated in place."""
    system, drift = _Linearisation.build_for_measured_states(model, filtered), model.drift
    examples, state_count = system.examples, len(drift.bias)
    initial_variance = (examples.next_states - system.predicted_states).square().nanmean((0, 1)) / 2
    points = wrap_columns(torch.cat([examples.states, examples.inputs], -1), drift.periods)
    regressors = torch.cat([(points - drift.input_mean) / drift.input_scale, torch.ones_like(examples.dt)], -1)
    sizes = [state_count, state_count, state_count * regressors.shape[-1]]

    def convert_parameters(parameters: Tensor) -> tuple[StateNoise, Tensor]:
        """Return the noise, and the change of the rates by `regressors`."""
        process_part, measurement_part, weights = parameters.split(sizes)
        process_variance = initial_variance * (2 * process_part).exp() / model.dt
        noise = StateNoise(process_variance, initial_variance * (2 * measurement_part).exp())
        return noise, weights.view(state_count, -1) * initial_variance.sqrt()[:, None] / model.dt

    def compute_loss(parameters: Tensor) -> Tensor:
        noise, weights = convert_parameters(parameters)
        A = system.A + examples.dt[..., None] * (weights[:, :state_count] / drift.input_scale[:state_count])
        predicted_states = system.predicted_states + examples.dt * (regressors @ weights.T)
        return system._replace(predicted_states=predicted_states, A=A).compute_loss(*noise)

    noise, weights = convert_parameters(minimise_loss(compute_loss, sum(sizes), _PARAMETER_BOUNDS)[0])
    drift.matrix.add_(weights[:, :-1] / drift.output_scale[:, None])
    drift.bias.add_(weights[:, -1] / drift.output_scale)
    return noise


@torch.no_grad()
def fit_sensor_variance(model: NeuralModel, filtered: FilteredExamples) -> Tensor:
    """Maximise the likelihood of the outputs alone, which are all that the trained model will observe."""
    system = _Linearisation.build_for_measured_states(model, filtered)
    examples = system.examples
    outputs, jacobian = compute_value_and_jacobian(lambda x: model.decode(x, examples.inputs), examples.states)
    system = system._replace(C=jacobian.detach(), errors=examples.outputs - outputs.detach())
    initial_variance = system.errors.square().nanmean((0, 1)).nan_to_num(1) + model.sensor_variance / 10
    log_factors, _ = minimise_loss(
        lambda values: system.compute_loss(model.process_variance, initial_variance * (2 * values).exp()),
        len(initial_variance),
        _PARAMETER_BOUNDS,
    )
    return initial_variance * (2 * log_factors).exp()


@torch.no_grad()
def filter_states(model: NeuralModel, noise: StateNoise, series: Series) -> Tensor:
    """Return [1, rows, D] for the rows that have all their states, from those measurements alone."""
    state_count = len(model.prior_mean)
    state_model = NeuralModel(state_count, state_count, model.inputs, model.dt, integrator=model.integrator).double()
    state_model.drift = model.drift
    state_model.decoder.matrix.diagonal().fill_(1)
    state_model.process_variance, state_model.sensor_variance = noise
    state_model.prior_mean, state_model.prior_covariance = model.prior_mean, model.prior_covariance
    state_model.set_input_moments(series)
    measurements = replace(series, outputs=series.states, output_std=None, output_periods=None, target_indices=None)
    estimate = run_filter(ExtendedKalmanFilter(state_model, gate=None), measurements, torch.Generator())
    return torch.from_numpy(estimate.mean[None, ~np.isnan(series.states).any(1)])
