"""The distributions of states and observations."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from latentdrift.backend import RandomSource, RandomStream, cache_invariants
from latentdrift.errors import LatentDriftError
from latentdrift.ops.linalg import (
    compute_cholesky,
    compute_log_determinant,
    compute_squared_norm,
    create_identity,
    matvec,
    solve_triangular,
)
from latentdrift.ops.network import wrap_columns
from latentdrift.ops.weights import Weights

type Periods = tuple[float | None, ...] | None  # for each output; None if no output wraps


class Gaussian(NamedTuple):
    """A mean [..., D] with either independent variances [..., D] or a full covariance [..., D, D].

    Omit the leading axes of a variance or covariance that all particles share: the filters then factorise it once.
    """

    mean: Tensor
    variance: Tensor | None = None
    covariance: Tensor | None = None

    @classmethod
    def from_batched(cls, mean: Tensor, covariance: Tensor) -> Gaussian:
        """`covariance` is in the form of `batched_covariance`."""
        return cls(mean, covariance) if covariance.ndim == 3 else cls(mean, covariance=covariance)

    @property
    def batched_covariance(self) -> Tensor:
        """The variances as [b, n, D] or the covariance as [b, n, D, D], which is what `ops.linalg` takes."""
        matrix, axis_count = (self.covariance, 4) if self.variance is None else (self.variance, 3)
        if matrix is None:
            raise LatentDriftError("a Gaussian needs a variance or a covariance")
        return matrix if matrix.ndim == axis_count else matrix[(None,) * (axis_count - matrix.ndim)]

    def draw_sample(self, rng: RandomSource, stream: RandomStream = RandomStream.PROCESS) -> Tensor:
        """Return one sample for each row of the mean [B, N, D]."""
        with cache_invariants(self.mean):
            cholesky_factor = compute_cholesky(self.batched_covariance)
        return self.mean + matvec(cholesky_factor, rng.draw_normal(self.mean, stream))


class ObservationWhitening:
    """The Gaussian noise of the sensors that are observed at one step. The others have zero rows in `matrix`."""

    def __init__(self, noise_covariance: Tensor, is_observed: Tensor, periods: Periods = None) -> None:
        """`noise_covariance` is [b, 1, M] or [b, 1, M, M], and `is_observed` is boolean [b, 1, M]."""
        self.is_observed, self.periods = is_observed, periods
        with cache_invariants(is_observed):
            if noise_covariance.ndim == 3:
                cholesky_factor = torch.where(is_observed, noise_covariance.sqrt(), 1.0)
                self.matrix = is_observed * noise_covariance.rsqrt()
            else:
                identity = create_identity(noise_covariance.shape[-1], noise_covariance)
                is_observed_pair = is_observed[..., None] & is_observed[..., None, :]
                cholesky_factor = compute_cholesky(torch.where(is_observed_pair, noise_covariance, identity))
                self.matrix = solve_triangular(cholesky_factor, is_observed[..., None] * identity)
            constants = is_observed * noise_covariance.new_tensor(0.5 * math.log(2 * math.pi))
            self.log_normaliser = -compute_log_determinant(cholesky_factor) - constants.sum(-1, keepdim=True)

    def whiten_residuals(self, residuals: Tensor) -> Tensor:
        return matvec(self.matrix, wrap_differences(residuals, self.periods))

    def compute_log_prob(self, residuals: Tensor) -> Tensor:
        return self.log_normaliser - 0.5 * compute_squared_norm(self.whiten_residuals(residuals))


def wrap_differences(differences: Tensor, periods: Periods) -> Tensor:
    """Reduce differences [..., M] of periodic outputs to within half a period of zero."""
    return differences if periods is None else wrap_columns(differences, periods)


def align_periodic(values: Tensor, references: Tensor, periods: Periods) -> Tensor:
    """Shift periodic `values` by whole periods to the nearest to `references`, where those are not NaN."""
    if periods is None:
        return values
    differences = torch.where(references.isnan(), 0.0, values - references)
    return values - (differences - wrap_differences(differences, periods))


def compute_output_moments(weights: Weights, outputs: Tensor, periods: Periods) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance. Periodic outputs are first unwrapped around their circular mean."""
    if periods is None:
        return weights.compute_moments(outputs)
    angles = outputs * outputs.new_tensor([2 * math.pi / period if period else 0 for period in periods])
    mean_angle = torch.atan2(weights.compute_mean(angles.sin()), weights.compute_mean(angles.cos()))
    centre = mean_angle * outputs.new_tensor([(period or 0) / (2 * math.pi) for period in periods])
    centre = align_periodic(centre, weights.compute_mean(outputs), periods)
    return weights.compute_moments(align_periodic(outputs, centre, periods))
