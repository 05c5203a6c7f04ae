"""Distinguish an outlier, which is rejected, from a filter that has lost track, which inflates its process noise."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentdrift.ops.outliers import should_reject
from latentdrift.settings.filters import FilterSettings

_SMOOTHING_RATE = 0.2  # of the running mean


class InnovationGate(NamedTuple):
    outlier_count: Tensor  # [B, 1, M]: each sensor's consecutive outliers
    mean_squared_innovation: Tensor  # [B, 1, 1]: a running mean, in predicted variances

    @classmethod
    def create_initial(cls, observations: Tensor) -> InnovationGate:
        return cls(torch.zeros_like(observations), torch.ones_like(observations[..., :1]))

    def screen_observations(
        self, squared_innovation: Tensor, is_observed: Tensor, threshold: float | None, settings: FilterSettings
    ) -> tuple[InnovationGate, Tensor]:
        """Return the next state of the gate, and which observations are accepted. Innovations are normalised."""
        is_accepted, outlier_count = is_observed, self.outlier_count
        if threshold is not None:
            limits = threshold, settings.gate_extreme_factor, settings.gate_max_rejection_count
            is_accepted = is_observed & ~should_reject(squared_innovation, outlier_count, *limits)
            next_count = torch.where(squared_innovation > threshold**2, outlier_count + 1, 0.0)
            outlier_count = torch.where(is_observed, next_count, outlier_count)
        deviations = squared_innovation.clamp(max=settings.innovation_cap) - self.mean_squared_innovation
        total_deviation = torch.where(is_accepted, deviations, 0.0).sum(-1, keepdim=True)
        mean_deviation = total_deviation / is_accepted.sum(-1, keepdim=True).clamp(min=1)
        return InnovationGate(
            outlier_count, self.mean_squared_innovation + _SMOOTHING_RATE * mean_deviation
        ), is_accepted

    def compute_noise_inflation(self, threshold: float, inflation: float) -> Tensor:
        """Return the factor [B, 1, 1] on the process noise's covariance."""
        is_lost = self.mean_squared_innovation > threshold
        return torch.where(is_lost, inflation, torch.ones_like(self.mean_squared_innovation))
