"""The Kalman update, and the extended and ensemble Kalman filters."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentdrift.backend import RandomStream, select_branch
from latentdrift.distributions import Gaussian, ObservationWhitening, compute_output_moments
from latentdrift.filters.base import Filter
from latentdrift.filters.context import StepContext
from latentdrift.filters.estimate import Posterior
from latentdrift.filters.particle import ParticleSet
from latentdrift.filters.projection import Projection
from latentdrift.models.bound import BoundModel
from latentdrift.ops.linalg import (
    compute_cholesky,
    compute_log_determinant,
    compute_squared_norm,
    convert_to_dense,
    create_identity,
    matmul,
    matvec,
    solve_cholesky,
    solve_triangular,
)
from latentdrift.settings.filters import EnsembleSettings


class SquareRootGaussian(NamedTuple):
    mean: Tensor  # [B, 1, D]
    cholesky_factor: Tensor  # [B, 1, D, D]: any matrix L with covariance L Lᵀ


def propagate_covariance(cholesky_factor: Tensor, jacobian: Tensor, process_covariance: Tensor) -> Tensor:
    """The Kalman prediction `A P Aᵀ + Q` [B, 1, D, D], where P is given by its factor and Q may be diagonal."""
    factor = jacobian @ cholesky_factor
    return factor @ factor.mT + convert_to_dense(process_covariance)


def update_gaussian(
    prior: SquareRootGaussian, innovation: Tensor, jacobian: Tensor, noise_covariance: Tensor, is_observed: Tensor
) -> tuple[SquareRootGaussian, Tensor]:
    """The Kalman update: the posterior, and the log-likelihood [B, 1, 1] of the observed innovations.

    `innovation` is finite and `is_observed` is boolean, both [B, 1, M]. `jacobian` is [b, 1, M, D], and
    `noise_covariance` is [b, 1, M] or [b, 1, M, M]. Every floating-point argument is differentiable.
    """
    mean, factor = prior
    projection = Projection(ObservationWhitening(noise_covariance, is_observed), jacobian, factor)
    posterior_mean = mean + matvec(factor, projection.compute_shift(innovation))
    posterior_factor = factor @ projection.transform_noise(create_identity(mean.shape[-1], mean))
    return SquareRootGaussian(posterior_mean, posterior_factor), projection.compute_log_prob(innovation)


class LinearisedPrediction(NamedTuple):
    model: BoundModel
    state: SquareRootGaussian
    decoder_jacobian: Tensor
    output_mean: Tensor
    output_variance: Tensor


class ExtendedKalmanFilter(Filter):
    """Linearises the model about its mean. On a linear model it is the Kalman filter."""

    prefers_float64, has_particles = True, False

    @property
    def values_per_trajectory(self) -> int:
        return (self.shape.states + self.shape.outputs) ** 2

    def predict_first_row(self, mean: Tensor, covariance: Tensor, context: StepContext) -> LinearisedPrediction:
        model = context.model.match_observation_variance(mean, context.current_input.value)
        output_mean, jacobian = model.linearise_decoder(mean, context.current_input.value)
        factor = convert_to_dense(compute_cholesky(covariance))
        output_variance = (jacobian @ factor).square().sum(-1) + model.sensor_variance
        return LinearisedPrediction(model, SquareRootGaussian(mean, factor), jacobian, output_mean, output_variance)

    def compute_filtered_outputs(self, belief: SquareRootGaussian, context: StepContext) -> tuple[Tensor, Tensor]:
        output_mean, jacobian = context.model.linearise_decoder(belief.mean, context.current_input.value)
        return output_mean, (jacobian @ belief.cholesky_factor).square().sum(-1)

    def predict_belief(self, belief: SquareRootGaussian, context: StepContext) -> LinearisedPrediction:
        mean, jacobian, covariance = context.model.linearise_transition(
            belief.mean, context.previous_input.value, context.dt
        )
        state_jacobian, input_jacobian = jacobian[..., : self.shape.states], jacobian[..., self.shape.states :]
        covariance = propagate_covariance(
            belief.cholesky_factor, state_jacobian, context.inflate_covariance(covariance)
        )
        input_factor = matmul(input_jacobian, context.compute_input_variance(context.previous_input).sqrt())
        return self.predict_first_row(mean, covariance + input_factor @ input_factor.mT, context)

    def update_belief(
        self, prediction: LinearisedPrediction, observations: Tensor, is_used: Tensor, context: StepContext
    ) -> tuple[SquareRootGaussian, Posterior]:
        innovation, noise = observations - prediction.output_mean, prediction.model.sensor_noise
        state, log_likelihood = update_gaussian(
            prediction.state, innovation, prediction.decoder_jacobian, noise, is_used
        )
        return state, Posterior(state.mean, state.cholesky_factor.square().sum(-1), log_likelihood)


class EnsemblePrediction(NamedTuple):
    model: BoundModel
    ensemble: ParticleSet
    member_outputs: Tensor  # [B, N, M]
    output_mean: Tensor
    output_variance: Tensor


class EnsembleKalmanFilter(Filter):
    """The stochastic form, which updates each member towards a perturbed copy of the observations."""

    Settings = EnsembleSettings
    settings: EnsembleSettings

    def predict_first_row(self, mean: Tensor, covariance: Tensor, context: StepContext) -> EnsemblePrediction:
        members = Gaussian.from_batched(mean.expand(-1, self.settings.particles, -1), covariance).draw_sample(
            context.rng
        )
        ensemble, inputs = ParticleSet.create_unweighted(members, context), context.draw_inputs(context.current_input)
        model = context.model.match_observation_variance(members, inputs, ensemble.weights)
        member_outputs = model.decode(members, inputs)
        output_mean, signal_variance = compute_output_moments(ensemble.weights, member_outputs, model.periods)
        return EnsemblePrediction(model, ensemble, member_outputs, output_mean, signal_variance + model.sensor_variance)

    def predict_belief(self, belief: ParticleSet, context: StepContext) -> EnsemblePrediction:
        mean, covariance = context.predict_particles(belief.particles)

        def replace_invalid_members() -> Tensor:
            valid_weights, _ = belief.weights.exclude_invalid(mean)
            return torch.where(valid_weights.values > 0, mean, valid_weights.compute_mean(mean))

        mean = select_branch(belief.weights.detect_invalid(mean), replace_invalid_members, lambda: mean)
        return self.predict_first_row(mean, context.inflate_covariance(covariance), context)

    def update_belief(
        self, prediction: EnsemblePrediction, observations: Tensor, is_used: Tensor, context: StepContext
    ) -> tuple[ParticleSet, Posterior]:
        ensemble = prediction.ensemble
        members, log_likelihood = select_branch(
            is_used.any(-1, keepdim=True),
            lambda: self._update_members(prediction, observations, is_used, context),
            lambda: (ensemble.particles, torch.zeros_like(context.dt)),
        )
        return ensemble._replace(particles=members), Posterior(
            *ensemble.weights.compute_moments(members), log_likelihood
        )

    def _update_members(
        self, prediction: EnsemblePrediction, observations: Tensor, is_used: Tensor, context: StepContext
    ) -> tuple[Tensor, Tensor]:
        members, weights = prediction.ensemble.particles, prediction.ensemble.weights
        whitening = ObservationWhitening(prediction.model.sensor_noise, is_used, prediction.model.periods)
        bessel_factor = self.settings.particles / (self.settings.particles - 1)

        def centre_samples(samples: Tensor) -> Tensor:
            return samples - weights.compute_mean(samples)

        # The covariance of the whitened outputs takes the place of G Gᵀ.
        anomalies = whitening.whiten_residuals(prediction.member_outputs - prediction.output_mean)
        identity = create_identity(self.shape.outputs, members)
        factor = compute_cholesky(bessel_factor * weights.compute_covariance(anomalies) + identity)
        innovation = whitening.whiten_residuals(observations - prediction.output_mean)
        perturbations = centre_samples(context.rng.draw_normal(anomalies, RandomStream.SENSORS))
        cross_covariance = bessel_factor * weights.compute_covariance(members, anomalies)
        members = members + matvec(cross_covariance, solve_cholesky(factor, innovation + perturbations - anomalies))
        log_density = -compute_log_determinant(factor) - 0.5 * compute_squared_norm(
            solve_triangular(factor, innovation)
        )
        inflated_members = members + (self.settings.inflation - 1) * centre_samples(members)
        return inflated_members, whitening.log_normaliser + log_density
