"""The first-order effect of errors in a latent model's parameters on the predictions of its Kalman filter.

The gains are held constant. They were fitted to the innovations, and would be fitted again for other parameters.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from latentdrift.filters.sensitivity_kernel import LinearisedSteps, filter_sensitivities
from latentdrift.filters.steps import compute_step_intervals
from latentdrift.models.fractional_step import evaluate_step_polynomial
from latentdrift.models.neural import NeuralModel
from latentdrift.ops.network import Network, NetworkJacobian
from latentdrift.series import Series, apply_forward_fill

_BLOCK_LENGTH = 256  # rows whose Jacobians are in memory at once


class SensitivityBlock(NamedTuple):
    """For K directions in the space of the parameters."""

    row_indices: np.ndarray
    variances: np.ndarray  # [rows, M], of the predictions
    jacobians: np.ndarray  # [rows, M, K], of the predictions
    whitened_jacobians: np.ndarray  # [rows, M, K], of the whitened innovations; 0 for those without an observation


class ModelLinearisation(NamedTuple):
    """For one model step at each row, in the learned states and the disturbances."""

    A: np.ndarray  # [rows, S, S]
    C: np.ndarray  # [rows, M, S]
    points: Tensor  # the networks' standardised inputs
    drift: NetworkJacobian
    decoder: NetworkJacobian


@torch.no_grad()
def linearise_model(model: NeuralModel, x: Tensor, u: Tensor) -> ModelLinearisation:
    """`x` [rows, D] and `u` [rows, U] are states and inputs of a latent model, whose own states have unit scale."""
    count = model.learned_state_count
    points = (torch.cat(model.read_network_inputs(x, u), -1) - model.drift.input_mean) / model.drift.input_scale
    drift, decoder = model.drift.compute_jacobian(points), model.decoder.compute_jacobian(points)
    rates = model.drift.output_scale[:, None] * drift.input_jacobian[..., :count]
    C = model.decoder.output_scale[:, None] * decoder.input_jacobian[..., :count]
    if model.disturbance_count:
        rates = pad(rates, (0, 0, 0, model.disturbance_count))
        if model.disturbance_forcing is not None:
            rates[:, count:] = model.disturbance_forcing[:, :count]
        rates = torch.cat([rates, model.disturbance_drift.expand(len(x), -1, -1)], -1)
        C = torch.cat([C, model.disturbance_matrix.expand(len(x), -1, -1)], -1)
    return ModelLinearisation(np.eye(C.shape[-1]) + model.dt * rates.numpy(), C.numpy(), points, drift, decoder)


def get_sensor_covariance(model: NeuralModel) -> np.ndarray:
    """Return R as a matrix [M, M]."""
    noise = model.sensor_noise().numpy()
    return np.diag(noise) if noise.ndim == 1 else noise


def propagate_sensitivities(
    model: NeuralModel, series: Series, states: np.ndarray, directions: Tensor, process_variance: Tensor
) -> Iterator[SensitivityBlock]:
    """Linearise the float64 `model` about the filtered `states` [rows, D], and use `process_variance` [D].

    `directions` [K, P] is in the order of `model.get_mean_parameters`.
    """
    indices, learned_count = model.undelayed_state_indices, model.learned_state_count
    Q, R = process_variance.numpy()[indices] * model.dt, np.ascontiguousarray(get_sensor_covariance(model))
    prior_covariance, identity = model.prior_covariance.numpy()[np.ix_(indices, indices)], np.eye(len(indices))
    intervals, step_counts = compute_step_intervals(model, series)
    step_ratios, next_step_counts = np.ones(len(series)), np.zeros(len(series), int)  # of the steps after each row
    step_ratios[series.pairs.earlier] = (intervals / (model.dt * step_counts.clip(1)))[series.pairs.later]
    next_step_counts[series.pairs.earlier] = step_counts[series.pairs.later]
    inputs = apply_forward_fill(series.inputs, series, model.input_moments[0].numpy())
    low, high = model.saturation.numpy()
    drift_size = sum(parameter.numel() for parameter in model.drift.parameters())
    drift_directions, decoder_directions = directions.tensor_split([drift_size], 1)
    prior = np.hstack([prior_covariance, np.zeros((len(indices), len(directions)))])
    moments = prior.copy()
    for rows in np.array_split(np.concatenate(series.trajectories), len(series) // _BLOCK_LENGTH + 1):
        system = linearise_model(model, torch.from_numpy(states[rows]).double(), torch.from_numpy(inputs[rows]))
        forcings = model.dt * _differentiate_network(model.drift, system.drift, system.points, drift_directions)
        step_matrices = _compute_step_matrices(model, system.A - identity, step_ratios[rows])
        steps = LinearisedSteps(
            transitions=identity + step_matrices @ (system.A - identity),
            forcings=step_matrices[..., :learned_count] @ forcings,
            ratios=step_ratios[rows],
            counts=next_step_counts[rows],
        )
        jacobians = _differentiate_network(model.decoder, system.decoder, system.points, decoder_directions)
        block = SensitivityBlock(rows, np.empty(jacobians.shape[:2]), jacobians, np.zeros_like(jacobians))
        is_informative = (low < series.outputs[rows]) & (series.outputs[rows] < high)
        filter_sensitivities(moments, prior, steps, Q, np.ascontiguousarray(system.C), R, is_informative, *block[1:])
        yield block


@torch.no_grad()
def _compute_step_matrices(model: NeuralModel, jacobians: np.ndarray, step_ratios: np.ndarray) -> np.ndarray:
    """Return the matrices [rows, S, S] that turn the change over one model step into that over `step_ratios` steps."""
    matrices = np.tile(np.eye(jacobians.shape[-1]), (len(jacobians), 1, 1))
    if model.integrator == "exponential" and (step_ratios != 1).any():
        count, ratios = model.learned_state_count, torch.from_numpy(step_ratios[:, None])
        corrections = evaluate_step_polynomial(model.step_coefficients, ratios)
        if model.nonlinear_correction is not None:
            local_jacobians = torch.from_numpy(jacobians[:, :count, :count])
            corrections += model.nonlinear_correction.differentiate_by_rate(local_jacobians, ratios)
        matrices[:, :count, :count] += corrections.numpy()
    return step_ratios[:, None, None] * matrices


@torch.no_grad()
def _differentiate_network(
    network: Network, jacobian: NetworkJacobian, points: Tensor, directions: Tensor
) -> np.ndarray:
    """Return the derivatives [rows, O, K] along `directions` [K, parameters]."""
    if not len(directions):
        return np.zeros((*jacobian.value.shape, 0))
    output_jacobian, ones = torch.eye(len(network.bias)).double().expand(len(points), -1, -1), points[:, :1] ** 0
    # A weight matrix's derivative is the outer product of the one by its product and of the layer's input.
    factors = [
        (output_jacobian, points),
        (output_jacobian, ones),
        *zip([*jacobian.preactivation_jacobians, output_jacobian], jacobian.layer_inputs, strict=False),
        *((product_jacobian, ones) for product_jacobian in jacobian.preactivation_jacobians),
    ]
    blocks = [(product[..., None] * layer_input[:, None, None]).flatten(2) for product, layer_input in factors]
    return (network.output_scale[:, None] * (torch.cat(blocks, -1) @ directions.T)).numpy()
