"""The results of a model's methods that take no arguments, as tensors [1 or B, 1, …]."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.distributions import Gaussian
from latentdrift.errors import require
from latentdrift.models.base import StateSpaceModel
from latentdrift.ops.linalg import convert_to_dense, get_diagonal


class SensorConstants(NamedTuple):
    noise: Tensor  # [b, 1, M] or [b, 1, M, M]
    matrix: Tensor  # [b, 1, M, D], or [b, 1, M, 0] if the decoder is not declared linear

    @classmethod
    def evaluate_model(cls, model: StateSpaceModel, like: Tensor) -> SensorConstants:
        noise, matrix = model.sensor_noise(), model.sensor_matrix()
        matrix = like.new_empty(len(noise), 0) if matrix is None else matrix
        return cls(*(values.to(like, copy=True)[None, None] for values in (noise, matrix)))

    def simplify_noise(self) -> SensorConstants:
        """Reduce the noise to its diagonal if the other entries are zero and need no gradient."""
        diagonal = get_diagonal(self.noise)
        if self.noise.requires_grad or not torch.equal(convert_to_dense(diagonal), self.noise):
            return self
        return self._replace(noise=diagonal)


class InitialConditions(NamedTuple):
    prior_mean: Tensor
    prior_covariance: Tensor  # diagonal if it has three axes
    sensor_limits: Tensor  # [b, 1, 2, M], or [b, 1, 0, M] if no sensor saturates

    @classmethod
    def evaluate_model(cls, model: StateSpaceModel, like: Tensor) -> InitialConditions:
        prior, limits = model.prior(), model.sensor_range()
        limits = like.new_empty(0, len(model.sensor_noise())) if limits is None else limits
        return cls(
            *(values.to(like, copy=True)[None, None] for values in (prior.mean, prior.batched_covariance[0, 0], limits))
        )

    def replace_prior(
        self, prior: Gaussian | None, trajectory_count: int, trajectory_indices: np.ndarray | slice = slice(None)
    ) -> InitialConditions:
        """Use a given `prior`, whose mean is [D] or [trajectory_count, D], for the selected trajectories."""
        if prior is None:
            return self
        state_count = self.prior_mean.shape[-1]
        require(
            prior.mean.shape in ((state_count,), (trajectory_count, state_count)),
            f"the prior's mean has shape {list(prior.mean.shape)}; "
            f"expected {[state_count]} or {[trajectory_count, state_count]}",
        )
        mean, covariance = (
            values.to(self.prior_mean).expand(trajectory_count, 1, *values.shape[2:])[trajectory_indices]
            for values in (prior.mean.reshape(-1, 1, state_count), prior.batched_covariance)
        )
        return self._replace(prior_mean=mean, prior_covariance=covariance)
