"""`consistent` on a model whose drift has a slowly varying offset, which is estimated along with the state."""

import math

import torch
from torch import Tensor

from latentdrift.backend import select_branch
from latentdrift.filters.context import StepContext
from latentdrift.filters.geometric import ConsistentFilter
from latentdrift.filters.kernel_shrinkage import transport_auxiliary
from latentdrift.filters.particle import Observation, ParticleSet, Prediction, Proposal
from latentdrift.ops.linalg import compute_cholesky, matvec, scale_matrix
from latentdrift.settings.filters import AdaptiveSettings


class AdaptiveFilter(ConsistentFilter):
    """Each particle's `auxiliary` is the Kalman mean of the offset given its path. The variance is shared.

    The offset is in standard deviations of one model step's process noise. Over a step of relative length a², it
    moves the whitened state by a times its value.
    """

    Settings = AdaptiveSettings
    settings: AdaptiveSettings

    def predict_belief(self, belief: ParticleSet, context: StepContext) -> Prediction:
        mean, covariance = context.predict_particles(belief.particles)
        offset_gain, variance_factor = self._compute_factors(belief, context.dt)
        mean = mean + matvec(scale_matrix(compute_cholesky(covariance), offset_gain), belief.auxiliary)
        covariance = context.inflate_covariance(scale_matrix(covariance, variance_factor))
        return self.predict_observation(belief, mean, covariance, context)

    def propose(self, prediction: Prediction, observation: Observation, context: StepContext) -> Proposal:
        """Use full shrinkage in a row whose posterior lies beyond all particles.

        The weights would select one particle, and its offset would then persist without a spread to correct it by.
        """
        propose = super().propose
        if self.min_shrinkage or self.settings.smoothing == 0 or context.model.has_distribution:
            return propose(prediction, observation, context)

        def propose_from_gaussian() -> Proposal:
            return self._propose_shrunk(propose, prediction, observation, context, torch.ones_like(context.dt))

        # In standard deviations of the particles. The largest of N normal samples is about √(2 log N).
        squared_innovation = (observation.values - prediction.output_mean).square() / prediction.output_variance
        squared_shift = squared_innovation * prediction.variance_ratio / (1 + prediction.variance_ratio)
        is_beyond_particles = (squared_shift > 2 * math.log(self.settings.particles)).any(-1, keepdim=True)
        return select_branch(
            is_beyond_particles, propose_from_gaussian, lambda: propose(prediction, observation, context)
        )

    def update_auxiliary(
        self, prediction: Prediction, z: Tensor, particles: Tensor, context: StepContext
    ) -> tuple[Tensor, Tensor]:
        if context.is_first:
            return torch.zeros_like(z), torch.full_like(context.dt, self.settings.offset_variance)
        offset_variance = prediction.previous.shared_auxiliary
        offset_gain, variance_factor = self._compute_factors(prediction.previous, context.dt)
        weights, displacements = prediction.previous.weights, particles - prediction.compute_states(z)

        def transport_offset() -> Tensor:
            return transport_auxiliary(weights, prediction.previous.auxiliary, prediction.mean, displacements)

        if self.min_shrinkage:
            offset = transport_offset()
        else:
            is_displaced = (weights.compute_mean(displacements.square()) > 0).any(-1, keepdim=True)
            offset = select_branch(is_displaced, transport_offset, lambda: prediction.previous.auxiliary)
        if (state_count := self.model.drifting_state_count) is not None:
            z = z * z.new_tensor([index < state_count for index in range(z.shape[-1])])
        offset = offset + offset_gain * offset_variance / variance_factor.sqrt() * z
        return offset, offset_variance / variance_factor / self.settings.forgetting ** (offset_gain**2)

    def estimate_drift(self, weighted: ParticleSet, prediction: Prediction, context: StepContext) -> Tensor:
        drift = matvec(prediction.cholesky_factor, weighted.auxiliary)
        if not context.is_first:
            offset_gain, variance_factor = self._compute_factors(prediction.previous, context.dt)
            drift = drift * (offset_gain / context.inflate_covariance(variance_factor).sqrt() / context.dt)
        return weighted.weights.compute_mean(drift)

    def _compute_factors(self, belief: ParticleSet, dt: Tensor) -> tuple[Tensor, Tensor]:
        """Return a, and the factor by which the offset's uncertainty increases the transition's variance."""
        relative_dt = dt / self.model.dt
        return relative_dt.sqrt(), 1 + relative_dt * belief.shared_auxiliary
