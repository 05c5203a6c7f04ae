"""Complete an observer to a stochastic model: fit its noise, and select among the alternatives."""

import numpy as np
import torch
from torch import Tensor

from latentdrift.errors import require
from latentdrift.models.neural import NeuralModel
from latentdrift.ops.network import Network
from latentdrift.training.neural.assemble import NoiseModel, assemble_model
from latentdrift.training.neural.coloured_noise import StationaryNoise, fit_coloured_noise
from latentdrift.training.neural.disturbance import add_coloured_noise
from latentdrift.training.neural.fitter import ObserverFitter
from latentdrift.training.neural.noise import (
    ConstantNoiseStage,
    LinearisedTrajectory,
    StateDependentNoiseStage,
    compute_negative_log_likelihood,
)
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.supervised import DIFFUSION_HIDDEN, MIN_VALIDATION_GAIN
from latentdrift.training.neural.validation import compute_forecast_loss, compute_one_step_error
from latentdrift.training.windows import Grid

_NOISE_INFLATION_ROW_COUNT = 100  # on n training rows, test errors exceed training errors by about this / n
_RETAINED_NOISE_FRACTION = 1 / 16  # of Q, when its noise is moved to the observed directions
_MOVED_NOISE_FRACTION = 0.5  # of the one-step variance that the sensor noise leaves unexplained


def fit_noise_model(
    fitter: ObserverFitter, observer: Observer, validation: Grid | None, *, has_state_dependent_noise: bool
) -> NeuralModel:
    """Fit Q, R and optionally a state-dependent diffusion, and return the assembled model."""
    data, settings, runner = fitter.data, fitter.settings, fitter.runner
    trajectory = LinearisedTrajectory.build_from_observer(observer, data.grid)
    require(
        all(values.isfinite().all() for values in trajectory),
        "training diverged: the model's states are not finite on its training rows",
    )

    def build_model(noise: StationaryNoise, diffusion: Network | None = None) -> NeuralModel:
        noise_model = NoiseModel(*_decompose_covariance(noise.Q), noise.R, diffusion)
        model = assemble_model(observer, noise_model, trajectory.unpadded_points, data)
        return model if noise.disturbances is None else add_coloured_noise(model, noise.disturbances)

    noise = _fit_stationary_noise(fitter, trajectory)
    mode = settings.diffusion if settings.process_noise is None else "constant"
    is_selected_by_validation = mode == "auto" and validation is not None and not data.is_short
    diffusion = None
    if mode == "state" or is_selected_by_validation or has_state_dependent_noise:
        diffusion = Network(observer.state_count, DIFFUSION_HIDDEN, observer.state_count, settings.activation).double()
        diffusion.initialise_weights(runner.create_generator())
        held_out = None if validation is None else LinearisedTrajectory.build_from_observer(observer, validation)
        axes, variances = _decompose_covariance(noise.Q)
        stage = StateDependentNoiseStage(trajectory, held_out, diffusion, axes, variances, noise.R, noise.disturbances)
        loss = runner.fit("state-dependent noise", stage)
        if is_selected_by_validation and held_out is not None:
            constant_loss = compute_negative_log_likelihood(held_out, *noise).item()
            diffusion = None if loss > constant_loss - MIN_VALIDATION_GAIN else diffusion
    model = build_model(noise, diffusion)

    is_simulator = observer.drift.hidden and data.has_varying_inputs and fitter.objective.has_free_run
    if not is_simulator or mode == "state" or settings.process_noise is not None:
        return model
    alternative = build_model(noise._replace(Q=_move_noise_to_observed_directions(trajectory, noise)))
    gain = _evaluate_model(fitter, model) - _evaluate_model(fitter, alternative)
    return alternative if gain > MIN_VALIDATION_GAIN else model


def _fit_stationary_noise(fitter: ObserverFitter, trajectory: LinearisedTrajectory) -> StationaryNoise:
    data, sensor_variance_floor = fitter.data, torch.from_numpy(fitter.data.sensor_variance_floor)
    stage = ConstantNoiseStage(trajectory, sensor_variance_floor)
    fitter.runner.fit("noise", stage)
    Q, R = stage.compute_covariances()
    noise = StationaryNoise(Q.detach(), R.detach())
    if not fitter.settings.has_fixed_state_count:
        noise = fit_coloured_noise(trajectory, noise, sensor_variance_floor, data.series.target_indices or ())
    return noise.scale_covariances(1 + _NOISE_INFLATION_ROW_COUNT / len(data.grid))


def _decompose_covariance(Q: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvectors and the positive eigenvalues."""
    variances, axes = torch.linalg.eigh(Q)
    return axes, variances.clamp(min=1e-14)


def _move_noise_to_observed_directions(trajectory: LinearisedTrajectory, noise: StationaryNoise) -> Tensor:
    """Return a Q with similar one-step variances, but with little noise in the states that no sensor reads.

    The linearised likelihood can explain one-step errors by a large noise in those states. Particles then leave the
    region in which the perceptron was fitted, which biases their mean in a free run.
    """
    observation_counts = trajectory.observation_mask.sum((0, 1)).clamp(min=1)
    unexplained_variances = (trajectory.errors.square().sum((0, 1)) / observation_counts - noise.R).clamp(min=0)
    inverse_C = torch.linalg.pinv(trajectory.C.sum((0, 1)) / observation_counts[:, None], rtol=0.1)
    return _RETAINED_NOISE_FRACTION * noise.Q + _MOVED_NOISE_FRACTION * inverse_C * unexplained_variances @ inverse_C.T


def _evaluate_model(fitter: ObserverFitter, model: NeuralModel) -> float:
    """Return the training loss under the particle filter, or infinity if that diverges."""
    series, objective = fitter.data.series, fitter.objective
    one_step_loss = np.log(compute_one_step_error(model, series, objective) + 1e-12)
    free_run_loss = compute_forecast_loss(model, series, objective._replace(validation_horizon=2 * objective.horizon))
    loss = objective.one_step_weight * one_step_loss + (1 - objective.one_step_weight) * free_run_loss
    return float(np.nan_to_num(loss, nan=np.inf))
