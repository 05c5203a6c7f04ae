"""A model as one step sees it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from latentdrift.backend import Parameters, lift_parameter
from latentdrift.distributions import Periods
from latentdrift.models.calls import SENSOR_PARAMETER_NAMES, ModelCalls
from latentdrift.ops.linalg import get_diagonal
from latentdrift.ops.weights import Weights


class BoundModel(NamedTuple):
    """A model with the parameters of one step."""

    calls: ModelCalls
    parameters: Parameters
    sensor_noise: Tensor  # [b, 1, M] or [b, 1, M, M]
    sensor_matrix: Tensor | None  # [b, 1, M, D], if the decoder is linear
    periods: Periods

    @classmethod
    def bind_parameters(
        cls, calls: ModelCalls, parameters: Parameters, like: Tensor, periods: Periods = None
    ) -> BoundModel:
        """Return the model for the step that `like` belongs to."""
        noise, matrix = (
            lift_parameter(parameters[name], like) if name in parameters else constant
            for name, constant in zip(SENSOR_PARAMETER_NAMES, calls.sensors, strict=True)
        )
        return cls(calls, parameters, noise, matrix if matrix.shape[-1] else None, periods)

    @property
    def has_distribution(self) -> bool:
        return self.calls.model.has_observation_distribution

    @property
    def sensor_variance(self) -> Tensor:
        return get_diagonal(self.sensor_noise)

    @property
    def input_moments(self) -> Tensor:
        return self.calls.input_moments

    def compute_transition(self, x: Tensor, u: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next state's mean and covariance."""
        mean, covariance = self.calls.call_method("transition", False, self.parameters, x, u, dt)
        return mean, covariance

    def linearise_transition(self, x: Tensor, u: Tensor, dt: Tensor) -> tuple[Tensor, ...]:
        """Return the next state's mean, its Jacobian [B, N, D, D + U] by the state and input, and its covariance."""
        return self.calls.call_method("transition", True, self.parameters, x, u, dt)

    def decode(self, x: Tensor, u: Tensor) -> Tensor:
        return self.calls.call_method("decode", False, self.parameters, x, u)[0]

    def linearise_decoder(self, x: Tensor, u: Tensor) -> tuple[Tensor, ...]:
        """Return the decoder's value [B, N, M] and Jacobian [b, n, M, D]."""
        if self.sensor_matrix is not None:
            return self.decode(x, u), self.sensor_matrix
        return self.calls.call_method("decode", True, self.parameters, x, u)

    def replace_sensor_variance(self, variance: Tensor) -> BoundModel:
        """Use `variance` [B, 1, M] where it is positive and finite. The sensors keep their correlations."""
        is_valid = (variance > 0) & (variance < math.inf)
        if self.sensor_noise.ndim == 3:
            return self._replace(sensor_noise=torch.where(is_valid, variance, self.sensor_noise))
        scale = (torch.where(is_valid, variance, self.sensor_variance) / self.sensor_variance).sqrt()
        return self._replace(sensor_noise=scale[..., :, None] * self.sensor_noise * scale[..., None, :])

    def match_observation_variance(self, x: Tensor, u: Tensor, weights: Weights | None = None) -> BoundModel:
        """If the model has its own distribution, use that distribution's mean variance at x as the sensor noise."""
        if not self.has_distribution:
            return self
        (variance,) = self.calls.call_method("observation_variance", False, self.parameters, x, u)
        return self.replace_sensor_variance(variance if weights is None else weights.compute_mean(variance))

    def compute_observation_log_prob(self, x: Tensor, u: Tensor, observations: Tensor) -> Tensor:
        """Return [B, N, M], under the model's own distribution."""
        return self.calls.call_method("observation_log_prob", False, self.parameters, x, u, observations)[0]
