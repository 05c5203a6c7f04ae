"""The interface between a model and the filters.

Shapes: B trajectories, N particles, D states, M outputs, U inputs. An axis of length 1 is shared.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from latentdrift import limits
from latentdrift.data.time_grid import count_steps
from latentdrift.distributions import Gaussian
from latentdrift.errors import LatentDriftError, require
from latentdrift.series import Series

_MAX_CLOCK_JITTER = 0.3  # in steps, for a discrete-time model
_VALIDATION_LOCK = threading.RLock()  # the default of validate_args is global


class StateSpaceModel(nn.Module, ABC):
    """`x[k+1] ~ transition(x[k], u[k], dt)` and `y[k] ~ N(decode(x[k], u[k]), sensor_noise())`."""

    discrete = False  # True if `transition` can only take steps of exactly `self.dt`
    has_stationary_prior = False  # True if the prior is also the state's distribution after a very long gap
    has_fast_model_step = False  # True if `transition` omits work when its `dt` is known to be `self.dt`
    held_step_count = 0  # an input that is missing for this many steps, and is then unchanged, counts as known
    drifting_state_count: int | None = None  # of the first states, to which `adaptive` adds an offset; None is all
    kernel_shrinkage = (
        0.0  # the minimum h² for `consistent`, for a model in which some states have almost no process noise
    )
    pure = False  # True if `transition` and `decode` depend only on their arguments and the model's attributes
    is_trace_tested = False  # True if the test suite compares this very class with its trace; it is not inherited
    configured_arguments: dict[str, Any] | None = None  # set by a task that builds the model from its configuration
    output_periods: Sequence[float | None] | None = None  # for each output, the period at which it wraps, or None
    input_moments: Tensor

    def __init__(self, inputs: int = 0, dt: float = 1.0) -> None:
        """`dt` is the model's own step. Rows that lie further apart are crossed in several steps."""
        super().__init__()
        self.inputs, self.dt = inputs, dt
        self.register_buffer("input_moments", torch.tensor([[0.0], [1.0], [1.0]]).repeat(1, inputs))

    @abstractmethod
    def transition(self, x: Tensor, u: Tensor, dt: Tensor) -> Gaussian:
        """The next state, from x [B, N, D], u [B, 1 or N, U] and dt [B, 1, 1]."""

    @abstractmethod
    def decode(self, x: Tensor, u: Tensor) -> Tensor:
        """The noise-free outputs [B, N, M]."""

    @abstractmethod
    def sensor_noise(self) -> Tensor:
        """Variances [M] or a covariance [M, M]."""

    @abstractmethod
    def prior(self) -> Gaussian:
        """The state [D] at the first row, before its observations."""

    def forward(self, state: Tensor, input: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean next state [B, D] and the outputs [B, M] of `state`, for `input` [B, U] and `dt` [B, 1]."""
        x, u = state[:, None], input[:, None]
        return self.transition(x, u, dt[:, None]).mean[:, 0], self.decode(x, u)[:, 0]

    def get_observation_distribution(self, x: Tensor, u: Tensor) -> torch.distributions.Distribution:
        """Override it for observations that are not Gaussian. Its batch shape is [B, N, M], and its mean `decode`."""
        raise NotImplementedError

    @property
    def has_observation_distribution(self) -> bool:
        return type(self).get_observation_distribution is not StateSpaceModel.get_observation_distribution

    def sensor_matrix(self) -> Tensor | None:
        """The decoder's Jacobian [M, D] if it is the same everywhere, which avoids differentiating it."""
        return None

    def sensor_range(self) -> Tensor | None:
        """The lower and upper limits [2, M] at which the sensors clip the result of `decode`, if any do."""
        return None

    @property
    def arguments(self) -> dict[str, Any]:
        """Plain values from which the constructor rebuilds the model. Only checkpoints need them."""
        if self.configured_arguments is None:
            raise LatentDriftError(f"{type(self).__name__} cannot be saved, since it does not define `arguments`")
        return self.configured_arguments

    def set_input_moments(self, series: Series) -> None:
        """Store each input's mean, variance and mean squared change, which describe a missing input."""
        earlier_rows, later_rows = series.pairs
        inputs = np.ma.masked_invalid(series.inputs)
        moments = [inputs.mean(0), inputs.var(0), ((inputs[later_rows] - inputs[earlier_rows]) ** 2).mean(0)]
        self.input_moments = torch.as_tensor(np.ma.stack(moments).filled(0)).to(self.input_moments)

    def count_steps(self, intervals: np.ndarray, row_numbers: np.ndarray) -> np.ndarray:
        """Return how many model steps cross each interval, or 0 to restart. `row_numbers` are for error messages."""
        step_ratios = intervals / self.dt
        step_counts = count_steps(step_ratios)
        is_long_gap = step_counts > limits.GAP_STEPS
        is_fractional = ~is_long_gap & (np.abs(step_ratios - step_counts) > _MAX_CLOCK_JITTER)
        violations = {
            "time must advance": ~(step_ratios > 0),
            f"a gap may span at most {limits.GAP_STEPS:,} steps": is_long_gap & (not self.has_stationary_prior),
            "a discrete-time model takes whole steps": is_fractional & self.discrete,
        }
        for rule, is_violated in violations.items():
            if is_violated.any():
                index = is_violated.argmax()
                raise LatentDriftError(
                    f"row {row_numbers[index]} comes {intervals[index]:g} after the one before and the model's step is "
                    f"{self.dt:g}, but {rule}"
                )
        return np.where(is_long_gap, 0, step_counts).astype(np.int64)


def build_distribution(model: StateSpaceModel, x: Tensor, u: Tensor) -> torch.distributions.Distribution:
    """Call `get_observation_distribution` without torch's validation, which one NaN particle would fail."""
    base_class = torch.distributions.Distribution
    with _VALIDATION_LOCK:
        validates_arguments = base_class._validate_args
        base_class.set_default_validate_args(False)
        try:
            distribution = model.get_observation_distribution(x, u)
        finally:
            base_class.set_default_validate_args(validates_arguments)
    require(isinstance(distribution, base_class), "get_observation_distribution() must return a torch distribution")
    distribution._validate_args = False
    return distribution


def require_covariance(name: str, matrix: Tensor, size: int, *, allow_singular: bool = False) -> None:
    """Validate variances [size] or a covariance [size, size]."""
    require(matrix.shape in ((size,), (size, size)), f"{name} has shape {list(matrix.shape)}; expected {size}×{size}")
    require(matrix.isfinite().all(), f"{name} is not finite")
    covariance = (torch.diag(matrix) if matrix.ndim == 1 else matrix).double().cpu()
    std = covariance.diagonal().abs().sqrt().clamp(min=1e-100)
    correlation = covariance / std / std[:, None]  # so that the tolerances do not depend on the units
    require(torch.allclose(correlation, correlation.T, atol=1e-5), f"{name} is not symmetric")
    min_eigenvalue = torch.linalg.eigvalsh(correlation)[0]
    definiteness = "semi-definite" if allow_singular else "definite"
    require(min_eigenvalue > (-1e-5 if allow_singular else 1e-14), f"{name} is not positive {definiteness}")


class ModelShape(NamedTuple):
    states: int
    outputs: int
    is_deterministic: bool  # it has no process noise
    has_linear_decoder: bool


@torch.no_grad()
def check_model(model: StateSpaceModel) -> ModelShape:
    """Call each method once, so that a mistake is named here and does not surface later as a NaN."""
    prior, noise = model.prior(), model.sensor_noise()
    require(prior.mean.ndim == 1, f"prior() returned a mean of shape {list(prior.mean.shape)}; expected [states]")
    state_count, output_count = len(prior.mean), len(noise)
    require_covariance("the prior's covariance", prior.batched_covariance[0, 0], state_count, allow_singular=True)
    require_covariance("the sensor noise", noise, output_count)
    x = prior.mean.expand(2, 3, state_count)
    u = model.input_moments[0].to(x).expand(2, 1, -1)
    transition = model.transition(x.clone(), u.clone(), x.new_full((2, 1, 1), model.dt))
    require(isinstance(transition, Gaussian), "transition() must return a latentdrift.Gaussian")
    results = ("transition", transition.mean, state_count), ("decode", model.decode(x.clone(), u.clone()), output_count)
    for name, result, size in results:
        require(
            result.shape == (2, 3, size),
            f"{name}() returned shape {list(result.shape)} for x of shape {list(x.shape)}; expected {[2, 3, size]}",
        )
        require(result.dtype == x.dtype, f"{name}() returned {result.dtype}, but the prior is {x.dtype}")
    covariance = transition.batched_covariance
    require(
        covariance.shape[:2] in ((1, 1), (2, 1), (2, 3)),
        f"transition() returned a covariance for {list(covariance.shape[:2])} trajectories and particles, not [2, 3]",
    )
    require_covariance("the process noise", covariance[0, 0], state_count, allow_singular=True)
    if model.has_observation_distribution:
        distribution = build_distribution(model, x.clone(), u.clone())
        require(
            distribution.batch_shape == (2, 3, output_count) and not distribution.event_shape,
            f"get_observation_distribution() returned the batch shape {list(distribution.batch_shape)} and the event "
            f"shape {list(distribution.event_shape)}; expected {[2, 3, output_count]} and []",
        )
    periods = model.output_periods
    require(
        periods is None or (len(periods) == output_count and all(period is None or period > 0 for period in periods)),
        f"output_periods is {periods}; expected a positive period or None for each of the {output_count} outputs",
    )
    matrix = model.sensor_matrix()
    require(
        matrix is None or matrix.shape == (output_count, state_count),
        f"sensor_matrix() must be {output_count}×{state_count}",
    )
    return ModelShape(state_count, output_count, not covariance.any(), matrix is not None)
