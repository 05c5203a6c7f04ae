"""Statistics of samples [B, N, D] with weights [B, N, 1]. A sample of weight zero may be NaN."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from latentdrift.backend import compute_weighted_outer_sum, compute_weighted_sum, exponentiate_log_weights


class Weights(NamedTuple):
    """Normalised weights. The logarithms stay exact where the values underflow."""

    log_values: Tensor
    values: Tensor

    @classmethod
    def create_uniform(cls, samples: Tensor) -> Weights:
        like, particle_count = samples[..., :1], samples.shape[1]
        return cls(torch.full_like(like, -math.log(particle_count)), torch.full_like(like, 1 / particle_count))

    def update_weights(self, log_factors: Tensor) -> tuple[Weights, Tensor]:
        """Return the normalised products, where NaN counts as zero, and the logarithm of their sum [B, 1, 1]."""
        log_values = self.log_values + log_factors
        log_values = torch.where(log_values < math.inf, log_values, -math.inf)
        maximum = log_values.amax(1, keepdim=True)
        log_values = log_values - maximum
        values = exponentiate_log_weights(log_values)
        total = compute_weighted_sum(values, 1.0)
        return Weights(log_values - total.log(), values / total), maximum + total.log()

    def detect_invalid(self, samples: Tensor) -> Tensor:
        """Return [B, 1, 1]: whether a sample of nonzero weight is not finite."""
        return ~self.compute_mean(samples.sum(-1, keepdim=True)).isfinite()

    def exclude_invalid(self, samples: Tensor) -> tuple[Weights, Tensor]:
        """Return the weights without the samples that are not finite, and the logarithm of the remaining mass."""
        checksums = samples.sum(-1, keepdim=True)
        return self.update_weights(torch.where(checksums.isfinite(), torch.zeros_like(checksums), -math.inf))

    def compute_effective_size(self) -> Tensor:
        return 1 / compute_weighted_sum(self.values, self.values)

    def compute_mean(self, samples: Tensor) -> Tensor:
        """Return [B, 1, D], in one pass."""
        return compute_weighted_sum(self.values, samples)

    def compute_moments(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance, [B, 1, D] each, by the corrected two-pass algorithm."""
        approximate_mean = self.compute_mean(samples)
        deviations = samples - approximate_mean
        correction = self.compute_mean(deviations)
        variance = compute_weighted_sum(self.values, deviations, deviations) - correction.square()
        return approximate_mean + correction, variance.abs()

    def compute_covariance(self, first: Tensor, second: Tensor | None = None) -> Tensor:
        """Return the cross-covariance [B, 1, I, J] of two sets of samples, or the covariance of one."""
        first = first - self.compute_moments(first)[0]
        second = first if second is None else second - self.compute_moments(second)[0]
        return compute_weighted_outer_sum(self.values, first, second)
