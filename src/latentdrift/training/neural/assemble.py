"""Convert a fitted observer and its noise model to a model in the user's units."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend import compute_value_and_jacobian
from latentdrift.data.scaling import Scaling
from latentdrift.models.fractional_step import NonlinearCorrection, fit_step_coefficients
from latentdrift.models.neural import NeuralModel
from latentdrift.ops.network import Network, concatenate_inputs
from latentdrift.training.neural.examples import Examples
from latentdrift.training.neural.integrators import find_integrator_axes
from latentdrift.training.neural.latent_data import LatentTrainingData
from latentdrift.training.neural.observer import Observer

_BOUND_FACTOR = 3.0  # times the largest deviation of a training state from their mean
_PRIOR_INFLATION = 1e-3
_KERNEL_SHRINKAGE = 0.7  # of a nonlinear model; a linear model's posterior is Gaussian, so it uses 1
_DELAY_NOISE_FRACTION = 1e-6  # of an input's variance; it gives the delay line a transition density
HELD_STEP_COUNT = 3  # an input with the same value in rows up to 4 steps apart is unlikely to have changed between


class NoiseModel(NamedTuple):
    """In the observer's standardised units."""

    process_axes: Tensor  # [D, D], the eigenvectors of Q
    process_variances: Tensor  # [D], its eigenvalues
    sensor_variances: Tensor  # [M]
    diffusion: Network | None


@torch.no_grad()
def assemble_model(
    observer: Observer, noise: NoiseModel, training_points: Tensor, data: LatentTrainingData
) -> NeuralModel:
    """Rotate the state onto the eigenvectors of Q, which makes the diffusion diagonal, and restore the units.

    `training_points` [rows, D + taps] are the observer's states and inputs on training rows.
    """
    observer = copy.deepcopy(observer).double()
    axes, state_count, dt = noise.process_axes, observer.state_count, data.dt
    has_nonlinear_drift = bool(observer.drift.hidden)
    is_nonlinear = has_nonlinear_drift or observer.decoder.hidden or noise.diffusion
    model = NeuralModel(
        state_count,
        observer.output_count,
        len(data.input_scaling.mean),
        dt,
        held_step_count=HELD_STEP_COUNT,
        bounded=has_nonlinear_drift,
        kernel_shrinkage=_KERNEL_SHRINKAGE if is_nonlinear else 1.0,
        taps=data.structure.taps if data.structure.max_delay else (),
    ).double()
    drift_jacobian = observer.drift.compute_jacobian(training_points).input_jacobian[..., :state_count].mean(0)
    model.drift, model.decoder, model.diffusion = observer.drift, observer.decoder, copy.deepcopy(noise.diffusion)
    _set_exponential_step(model, axes.T @ drift_jacobian @ axes)

    for weight in (model.decoder.matrix, *model.decoder.weights[:1]):
        weight.mul_(observer.decoder_mask)
    observer.rotate_states(axes)
    if model.diffusion is not None:
        model.diffusion.transform_inputs(axes)

    tap_scaling = _select_columns(data.input_scaling, [tap.input_index for tap in data.structure.taps])
    state_scaling = Scaling(np.zeros(state_count), np.ones(state_count))
    for network in (model.drift, model.decoder):
        network.set_units("input", *state_scaling.concatenate_columns(tap_scaling))
    model.drift.set_units("output", 0.0, np.array(1 / dt))
    model.decoder.set_units("output", *data.output_scaling)
    model.sensor_variance = noise.sensor_variances * torch.from_numpy(data.output_scaling.scale) ** 2
    model.saturation = torch.from_numpy(data.saturation_levels)

    states = training_points[:, :state_count] @ axes
    state_mean = states.mean(0)
    state_covariance = states.T.cov().reshape(state_count, state_count) + torch.diag(noise.process_variances)
    half_width = _BOUND_FACTOR * (states - state_mean).abs().amax(0) + 10 * noise.process_variances.sqrt()
    model.bounds = torch.stack([state_mean - half_width, state_mean + half_width])
    if has_nonlinear_drift:
        points = torch.cat([states, training_points[:, state_count:]], 1)
        model.integrator_axes = find_integrator_axes(model.drift, points)

    delayed_indices = [index for index, length in enumerate(model.delay_line.lengths) for _ in range(length)]
    delay_mean, delay_std = map(torch.from_numpy, _select_columns(data.input_scaling, delayed_indices))
    model.process_variance = torch.cat([noise.process_variances, _DELAY_NOISE_FRACTION * delay_std**2]) / dt
    model.prior_mean = torch.cat([state_mean, delay_mean])
    model.prior_covariance = torch.block_diag(inflate_variances(state_covariance), torch.diag(delay_std**2))
    return model


@torch.no_grad()
def build_affine_network(affine_map: np.ndarray) -> Network:
    """The last column of `affine_map` is the bias."""
    network = Network(affine_map.shape[1] - 1, (), len(affine_map)).double()
    network.matrix[:], network.bias[:] = torch.from_numpy(affine_map[:, :-1]), torch.from_numpy(affine_map[:, -1])
    return network


def inflate_variances(covariance: Tensor) -> Tensor:
    """States may be almost collinear, and a filter in float32 must still factorise their covariance."""
    return covariance + _PRIOR_INFLATION * covariance.diagonal().diag()


@torch.no_grad()
def enable_exponential_step(model: NeuralModel, examples: Examples) -> None:
    """Keep the Euler step at the training interval, and take fractions of that step at other intervals."""
    _, jacobians = compute_value_and_jacobian(
        lambda x: model.drift(concatenate_inputs(x, examples.inputs)), examples.states
    )
    _set_exponential_step(model, model.dt * jacobians.mean((0, 1)))


def _set_exponential_step(model: NeuralModel, mean_jacobian: Tensor) -> None:
    """`mean_jacobian` is that of the change in the state over one model step."""
    model.integrator = "exponential"
    model.register_buffer("step_coefficients", fit_step_coefficients(mean_jacobian.numpy()))
    if model.drift.hidden:
        model.nonlinear_correction = NonlinearCorrection.build_from_jacobian(mean_jacobian.numpy())


def _select_columns(scaling: Scaling, indices: list[int]) -> Scaling:
    return Scaling(scaling.mean[indices], scaling.scale[indices])
