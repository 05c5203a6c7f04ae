"""What filters and simulators need of a model's own observation distribution."""

import math
from contextlib import suppress

import torch
from torch import Tensor
from torch.distributions import Cauchy, StudentT

from latentdrift.models.base import StateSpaceModel, build_distribution


def compute_observation_variance(model: StateSpaceModel, x: Tensor, u: Tensor) -> Tensor:
    """Return [B, N, M], which is infinite where the distribution has no variance."""
    distribution = build_distribution(model, x, u)
    if isinstance(distribution, StudentT):  # torch's formula assigns in place, so it cannot be traced
        df = distribution.df
        return torch.where(df > 2, distribution.scale.square() * df / (df - 2), math.inf)
    if not isinstance(distribution, Cauchy):
        with suppress(NotImplementedError):
            return distribution.variance
    return torch.full_like(x[..., :1], math.inf).expand(-1, -1, distribution.batch_shape[-1])


def draw_observations(model: StateSpaceModel, x: Tensor, u: Tensor, seed: int) -> Tensor:
    """Return one sample [B, N, M]. torch's distributions use the global generator, which is restored afterwards."""
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        (torch.cuda.default_generators[x.device.index] if x.is_cuda else torch.default_generator).manual_seed(seed)
        return build_distribution(model, x, u).sample()
