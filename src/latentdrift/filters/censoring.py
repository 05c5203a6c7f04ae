"""Sensors that saturate. `limits` [B, 1, 2, M] holds the lower and upper limits; it is [B, 1, 0, M] if none do."""

import math

import torch
from torch import Tensor

_RELATIVE_TOLERANCE = 1e-6  # the limits may be stored in single precision
_MAX_Z_SCORE = 1e4  # stands for an infinite limit


def clip_outputs(outputs: Tensor, limits: Tensor) -> Tensor:
    return outputs.clamp(*limits.unbind(-2)) if limits.shape[-2] else outputs


def compare_with_limits(
    observations: Tensor, is_used: Tensor, predicted: Tensor, limits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return which observations are informative, and the limits that no observation has exceeded.

    An observation at a limit is uninformative if the prediction lies beyond that limit.
    """
    is_informative, remaining_limits = is_used, []
    for direction, limit in zip((-1, 1), limits.unbind(-2), strict=False):
        is_at_limit = (observations - limit).abs() < _RELATIVE_TOLERANCE * limit.abs() + torch.finfo(limit.dtype).tiny
        is_informative = is_informative & ~(is_at_limit & (direction * (predicted - limit) > 0))
        exceeds_limit = (direction * (observations - limit) > 0) & ~is_at_limit
        remaining_limits.append(torch.where(exceeds_limit, direction * math.inf, limit))
    return is_informative, torch.stack(remaining_limits, -2) if remaining_limits else limits


def compute_censored_moments(mean: Tensor, variance: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of a Gaussian after it is clipped at `limits`."""
    std = variance.sqrt()
    lower, upper = (((limit - mean) / std).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE) for limit in limits.unbind(-2))
    mass_below, mass_above = (0.5 + 0.5 * (z / math.sqrt(2)).erf() for z in (lower, -upper))
    lower_density, upper_density = ((-0.5 * z.square()).exp() / math.sqrt(2 * math.pi) for z in (lower, upper))
    first_moment = lower * mass_below + upper * mass_above + lower_density - upper_density
    second_moment = lower.square() * mass_below + upper.square() * mass_above + (1 - mass_below - mass_above)
    second_moment = second_moment + lower * lower_density - upper * upper_density
    censored_variance = variance * (second_moment - first_moment.square()).clamp(0, 1)
    return clip_outputs(mean + std * first_moment, limits), censored_variance
