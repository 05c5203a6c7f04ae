"""The filters that project the drift towards the observations: `projected` and `consistent`."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from latentdrift.errors import require
from latentdrift.filters.context import StepContext
from latentdrift.filters.particle import BootstrapFilter, Observation, Prediction, Proposal
from latentdrift.filters.projection import Projection
from latentdrift.ops.linalg import matvec
from latentdrift.settings.filters import ConsistentSettings, ProjectionSettings


class ProjectedFilter(BootstrapFilter):
    """Follows the projected drift and weights by the likelihood alone, so it uses each observation twice."""

    Settings = ProjectionSettings
    settings: ProjectionSettings
    has_log_likelihood: ClassVar[bool] = False

    def prepare_model(self) -> None:
        super().prepare_model()
        require(
            not self.shape.is_deterministic,
            "the model has no process noise (Q = 0), so there is no transition density to project; "
            "use filter=bootstrap, enkf or ekf",
        )

    def propose(self, prediction: Prediction, observation: Observation, context: StepContext) -> Proposal:
        projection, mismatch = self.build_projection(prediction, observation, context)
        return self.by_likelihood(prediction, observation, projection.compute_shift(mismatch) + prediction.noise)

    def build_projection(
        self, prediction: Prediction, observation: Observation, context: StepContext
    ) -> tuple[Projection, Tensor]:
        """Return the step's projection, and the mismatch `(ẏ − H f) Δt` that it reduces."""
        settings, model, previous_states = self.settings, context.model, prediction.previous.particles
        decoded, jacobian = prediction.decoded_mean, model.sensor_matrix
        if jacobian is None and settings.jacobian_at == "prediction":
            decoded, jacobian = model.linearise_decoder(prediction.mean, prediction.decoder_input)
        elif jacobian is None:
            _, jacobian = model.linearise_decoder(previous_states, prediction.decoder_input)
        mismatch = observation.values - decoded
        if settings.rate != "innovation":
            predicted_change = matvec(jacobian, prediction.mean - previous_states)
            if settings.rate == "zero":
                mismatch = -predicted_change
            else:  # a sensor that was not observed in the previous row keeps its innovation
                observed_change = observation.values - context.previous_observations
                mismatch = torch.where(observed_change.isnan(), mismatch, observed_change - predicted_change)
        ridge = None if settings.tau is None else settings.tau * context.dt
        return Projection(observation.whitening, jacobian, prediction.cholesky_factor, ridge), mismatch


class ConsistentFilter(ProjectedFilter):
    """Proposes from the projected drift and corrects for it in the weights."""

    Settings = ConsistentSettings
    settings: ConsistentSettings
    has_log_likelihood = True

    def propose(self, prediction: Prediction, observation: Observation, context: StepContext) -> Proposal:
        settings = self.settings
        projection, mismatch = self.build_projection(prediction, observation, context)
        noise = prediction.noise * math.sqrt(settings.inflation)
        log_determinant: Tensor | float = 0.5 * self.shape.states * math.log(settings.inflation)
        if settings.covariance == "posterior":
            noise, log_determinant = projection.transform_noise(noise), projection.log_determinant + log_determinant
        z = projection.compute_shift(mismatch) + noise
        choices = settings.rate, settings.tau, settings.covariance, settings.inflation
        is_linear_gaussian = context.model.sensor_matrix is not None and not context.model.has_distribution
        if is_linear_gaussian and choices == ("innovation", None, "posterior", 1):
            # The proposal is locally optimal, so the weight reduces to the density of the innovation.
            return Proposal(z, prediction.compute_states(z), projection.compute_log_prob(mismatch))
        return self.by_importance(prediction, observation, z, log_determinant)
