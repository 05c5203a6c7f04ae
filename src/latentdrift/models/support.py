"""Refuse observations that a model's own distribution cannot produce, since their log-density may be unbounded."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.distributions import constraints

from latentdrift.errors import LatentDriftError
from latentdrift.models.base import StateSpaceModel, build_distribution


@torch.no_grad()
def find_observation_support(model: StateSpaceModel) -> constraints.Constraint | None:
    """Return the declared support of the model's own distribution. A tensor bound may depend on the state."""
    if not model.has_observation_distribution:
        return None
    x = model.prior().mean[None, None].clone()
    distribution = build_distribution(model, x, model.input_moments[None, :1].to(x).clone())
    try:
        support = distribution.support
    except NotImplementedError:
        return None
    return None if constraints.is_dependent(support) else support


def require_supported_observations(
    support: constraints.Constraint | None,
    observations: np.ndarray,
    row_numbers: Sequence[int] | np.ndarray,
    column_names: Sequence[str | int],
) -> None:
    """`observations` is [rows, M], with NaN for missing values."""
    if support is None or any(isinstance(bound, torch.Tensor) for bound in vars(support).values()):
        return
    is_invalid = ~support.check(torch.tensor(observations)).numpy() & ~np.isnan(observations)
    for row, column in np.argwhere(is_invalid):
        raise LatentDriftError(
            f"row {row_numbers[row]}, column {column_names[column]!r}: {observations[row, column]:g} "
            f"is outside the support of the model's observation distribution, {support}"
        )
