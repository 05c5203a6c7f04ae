"""The particle filter's step: predict, propose, weight and resample. With no better proposal it is `bootstrap`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from latentdrift.backend import (
    RandomStream,
    cache_invariants,
    gather_particles,
    get_particle_indices,
    resample_systematic,
    select_branch,
)
from latentdrift.distributions import Gaussian, ObservationWhitening, compute_output_moments
from latentdrift.filters import kernel_shrinkage
from latentdrift.filters.base import Filter
from latentdrift.filters.context import StepContext
from latentdrift.filters.estimate import Posterior
from latentdrift.filters.projection import Projection
from latentdrift.models.bound import BoundModel
from latentdrift.ops.linalg import compute_cholesky, compute_squared_norm, get_diagonal, matmul, matvec
from latentdrift.ops.weights import Weights
from latentdrift.settings.filters import RECOVERY_THRESHOLD, ParticleSettings

_DEFAULT_JITTER = 0.9  # for a model without process noise
_GAUSS_NEWTON_ITERATION_COUNT = 4
_MIN_GUIDE_INFLATION = 2.0


class ParticleSet(NamedTuple):
    particles: Tensor  # [B, N, D]
    weights: Weights
    auxiliary: Tensor  # [B, N, K], resampled with the particles
    shared_auxiliary: Tensor  # [B, 1, K]

    @classmethod
    def create_unweighted(cls, particles: Tensor, context: StepContext) -> ParticleSet:
        return cls(particles, Weights.create_uniform(particles), particles[..., :0], context.dt[..., :0])


class Prediction(NamedTuple):
    """Each particle's next state is `mean + cholesky_factor z`, with z ~ N(0, I)."""

    model: BoundModel
    previous: ParticleSet
    log_valid_mass: Tensor  # [B, 1, 1], of the particles whose prediction is finite
    mean: Tensor
    cholesky_factor: Tensor
    noise: Tensor  # a sample of z
    decoder_input: Tensor
    decoded_mean: Tensor
    output_mean: Tensor
    output_variance: Tensor
    variance_ratio: Tensor  # [B, 1, M]: the outputs' variance between the particles, over that given one particle

    def compute_states(self, z: Tensor) -> Tensor:
        return self.mean + matvec(self.cholesky_factor, z)


class Observation(NamedTuple):
    values: Tensor  # [B, 1, M], with the prediction in place of those that are not used
    whitening: ObservationWhitening


class Proposal(NamedTuple):
    z: Tensor
    particles: Tensor
    log_factor: Tensor  # on the weights


class BootstrapFilter(Filter):
    """Proposes from the transition and weights by the likelihood."""

    Settings = ParticleSettings
    settings: ParticleSettings
    has_weights = True

    def prepare_model(self) -> None:
        super().prepare_model()
        model, settings = self.model, self.settings
        default_jitter = _DEFAULT_JITTER if self.shape.is_deterministic else 0.0
        self._jitter = default_jitter if settings.jitter is None else settings.jitter
        if self._jitter and self.recovery_threshold is None and model.has_stationary_prior:
            self.recovery_threshold = RECOVERY_THRESHOLD
        self.min_shrinkage = settings.smoothing or 0.0
        if settings.smoothing is None:
            self.min_shrinkage = kernel_shrinkage.choose_min_shrinkage(model, self.shape, settings.particles)
        # Resampling makes duplicates, which only process noise or jitter separates.
        self._transports_particles = self.min_shrinkage == 1 and (
            self._jitter > 0 or not kernel_shrinkage.has_noise_free_state(model)
        )

    def predict_first_row(self, mean: Tensor, covariance: Tensor, context: StepContext) -> Prediction:
        mean = mean.expand(-1, self.settings.particles, -1)
        if context.model.sensor_matrix is None:
            # One linearisation cannot serve a wide prior, so write it as a mixture of narrower Gaussians.
            covariance = covariance / 2
            mean = Gaussian.from_batched(mean, covariance).draw_sample(context.rng, RandomStream.PRIOR)
        return self.predict_observation(ParticleSet.create_unweighted(mean, context), mean, covariance, context)

    def predict_belief(self, belief: ParticleSet, context: StepContext) -> Prediction:
        mean, covariance = context.predict_particles(belief.particles)
        return self.predict_observation(belief, mean, context.inflate_covariance(covariance), context)

    def predict_observation(
        self, previous: ParticleSet, mean: Tensor, covariance: Tensor, context: StepContext
    ) -> Prediction:
        model, noise, inputs = context.model, context.rng.draw_normal(mean), context.draw_inputs(context.current_input)
        with cache_invariants(covariance):
            factor = compute_cholesky(covariance)
        decoded_mean = decoded_sample = model.decode(mean, inputs)
        checked = [mean, get_diagonal(factor)] if factor.shape[1] > 1 else [mean]
        if model.sensor_matrix is None:
            decoded_sample = model.decode(mean + matvec(factor, noise), inputs)
            checked += [decoded_mean, decoded_sample]
        # A particle that has left the model's domain gets zero weight.
        weights, log_valid_mass = select_branch(
            previous.weights.detect_invalid(torch.cat(checked, -1)),
            lambda: previous.weights.exclude_invalid(torch.cat(checked, -1)),
            lambda: (previous.weights, torch.zeros_like(context.dt)),
        )
        if self.min_shrinkage == 1 and not self._transports_particles:
            noise = kernel_shrinkage.standardise_noise(weights, noise)
        elif self.min_shrinkage:
            noise = noise - weights.compute_mean(noise)

        model = model.match_observation_variance(mean, inputs, weights)
        output_mean, between_variance = compute_output_moments(weights, decoded_mean, model.periods)
        if model.sensor_matrix is None:
            output_mean, signal_variance = compute_output_moments(weights, decoded_sample, model.periods)
            output_variance = signal_variance + model.sensor_variance
            within_variance = torch.maximum(output_variance - between_variance, model.sensor_variance)
        else:
            with cache_invariants(factor):
                within_variance = matmul(model.sensor_matrix, factor).square().sum(-1) + model.sensor_variance
            if within_variance.shape[1] > 1:
                within_variance = weights.compute_mean(within_variance)
            output_variance = between_variance + within_variance
        return Prediction(
            model=model,
            previous=previous._replace(weights=weights),
            log_valid_mass=log_valid_mass,
            mean=mean,
            cholesky_factor=factor,
            noise=noise,
            decoder_input=inputs,
            decoded_mean=decoded_mean,
            output_mean=output_mean,
            output_variance=output_variance,
            variance_ratio=between_variance / within_variance,
        )

    def update_belief(
        self, prediction: Prediction, observations: Tensor, is_used: Tensor, context: StepContext
    ) -> tuple[ParticleSet, Posterior]:
        model, has_observation = prediction.model, is_used.any(-1, keepdim=True)
        if model.has_distribution:
            # The Gaussian only guides the proposal. It is made wide, so that an outlier cannot drag the particles away.
            squared_innovation = (observations - prediction.output_mean).square() / prediction.output_variance
            model = model.replace_sensor_variance(
                model.sensor_variance * squared_innovation.clamp(min=_MIN_GUIDE_INFLATION)
            )
        observation = Observation(observations, ObservationWhitening(model.sensor_noise, is_used, model.periods))

        def propose_with_observation() -> Proposal:
            if context.is_first:
                return self._condition_prior(prediction, observation)
            if self.settings.smoothing == 0:
                return self.propose(prediction, observation, context)
            return self._propose_with_shrinkage(prediction, observation, is_used, context)

        def propose_from_transition() -> Proposal:
            particles = prediction.compute_states(prediction.noise)
            return Proposal(prediction.noise, particles, torch.zeros_like(particles[..., :1]))

        z, particles, log_factor = select_branch(has_observation, propose_with_observation, propose_from_transition)
        weights, log_likelihood = prediction.previous.weights.update_weights(log_factor)
        weighted = ParticleSet(particles, weights, *self.update_auxiliary(prediction, z, particles, context))
        mean, variance = weights.compute_moments(particles)
        ess, drift = weights.compute_effective_size(), self.estimate_drift(weighted, prediction, context)

        needs_resampling = ess < self.settings.resample_below * self.settings.particles
        if self._jitter and context.noise_inflation is not None:  # jitter may be the only noise to inflate
            needs_resampling = needs_resampling | ((context.noise_inflation > 1) & has_observation)
        belief, ancestor_indices = select_branch(
            needs_resampling,
            lambda: self._resample_particles(weighted, context),
            lambda: (weighted, get_particle_indices(particles)),
        )
        return belief, Posterior(
            mean, variance, log_likelihood + prediction.log_valid_mass, ess, drift, ancestor_indices
        )

    def propose(self, prediction: Prediction, observation: Observation, context: StepContext) -> Proposal:
        return self.by_likelihood(prediction, observation, prediction.noise)

    def update_auxiliary(
        self, prediction: Prediction, z: Tensor, particles: Tensor, context: StepContext
    ) -> tuple[Tensor, Tensor]:
        """Return the next `auxiliary` and `shared_auxiliary`."""
        return prediction.previous.auxiliary, prediction.previous.shared_auxiliary

    def estimate_drift(self, weighted: ParticleSet, prediction: Prediction, context: StepContext) -> Tensor | None:
        return None

    def by_likelihood(self, prediction: Prediction, observation: Observation, z: Tensor) -> Proposal:
        """Return the particles at z, weighted by `p(y | x)` alone."""
        particles = prediction.compute_states(z)
        if prediction.model.has_distribution:
            log_probs = prediction.model.compute_observation_log_prob(
                particles, prediction.decoder_input, observation.values
            )
            return Proposal(
                z, particles, torch.where(observation.whitening.is_observed, log_probs, 0.0).sum(-1, keepdim=True)
            )
        residuals = observation.values - prediction.model.decode(particles, prediction.decoder_input)
        return Proposal(z, particles, observation.whitening.compute_log_prob(residuals))

    def by_importance(
        self, prediction: Prediction, observation: Observation, z: Tensor, log_determinant: Tensor | float
    ) -> Proposal:
        """Weight by `p(y | x) p(z) / q(z)`, where z is an affine map of the noise with this log-determinant."""
        proposal = self.by_likelihood(prediction, observation, z)
        log_ratio = 0.5 * (compute_squared_norm(prediction.noise) - compute_squared_norm(z)) + log_determinant
        return proposal._replace(log_factor=log_ratio + proposal.log_factor)

    def _condition_prior(self, prediction: Prediction, observation: Observation) -> Proposal:
        """Condition the prior on the first row before sampling from it, by Gauss–Newton iterations."""
        model, shift = prediction.model, torch.zeros_like(prediction.noise)
        for _ in range(_GAUSS_NEWTON_ITERATION_COUNT if model.sensor_matrix is None else 1):
            offset = matvec(prediction.cholesky_factor, shift)
            decoded, jacobian = model.linearise_decoder(prediction.mean + offset, prediction.decoder_input)
            projection = Projection(observation.whitening, jacobian, prediction.cholesky_factor)
            shift = projection.compute_shift(observation.values - decoded + matvec(jacobian, offset))
        z = shift + projection.transform_noise(prediction.noise)
        return self.by_importance(prediction, observation, z, projection.log_determinant)

    def _propose_with_shrinkage(
        self, prediction: Prediction, observation: Observation, is_used: Tensor, context: StepContext
    ) -> Proposal:
        variance_ratio = prediction.variance_ratio * is_used
        shrinkage = kernel_shrinkage.compute_shrinkage(variance_ratio, self.min_shrinkage, self.settings.particles)

        def propose_shrunk() -> Proposal:
            return self._propose_shrunk(self.propose, prediction, observation, context, shrinkage)

        if self.min_shrinkage:
            return propose_shrunk()
        return select_branch(shrinkage > 0, propose_shrunk, lambda: self.propose(prediction, observation, context))

    def _propose_shrunk(
        self,
        propose: Callable[[Prediction, Observation, StepContext], Proposal],
        prediction: Prediction,
        observation: Observation,
        context: StepContext,
        shrinkage: Tensor,
    ) -> Proposal:
        weights, process_factor = prediction.previous.weights, prediction.cholesky_factor
        mean, factor = kernel_shrinkage.shrink_mixture(weights, prediction.mean, process_factor, shrinkage)
        decoded_mean = context.model.decode(mean, prediction.decoder_input)
        noise = prediction.noise
        if self._transports_particles:
            noise = kernel_shrinkage.whiten_anomalies(weights, prediction.compute_states(noise) - mean, factor)
        shrunk = prediction._replace(mean=mean, cholesky_factor=factor, noise=noise, decoded_mean=decoded_mean)
        proposal = propose(shrunk, observation, context)
        return proposal._replace(z=kernel_shrinkage.estimate_process_noise(proposal.z, factor, process_factor))

    def _resample_particles(self, weighted: ParticleSet, context: StepContext) -> tuple[ParticleSet, Tensor]:
        ancestor_indices, is_duplicate = resample_systematic(weighted.weights.values, context.rng)
        particles = gather_particles(weighted.particles, ancestor_indices)
        if self._jitter:
            covariance = kernel_shrinkage.compute_jitter_covariance(weighted.weights, weighted.particles, self._jitter)
            kernel = Gaussian(particles, covariance=context.inflate_covariance(covariance))
            particles = torch.where(is_duplicate, kernel.draw_sample(context.rng, RandomStream.JITTER), particles)
        auxiliary = gather_particles(weighted.auxiliary, ancestor_indices)
        return ParticleSet(
            particles, Weights.create_uniform(particles), auxiliary, weighted.shared_auxiliary
        ), ancestor_indices
