"""The base class of the filters, and filtering one row at a time."""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from latentdrift import limits
from latentdrift.backend import (
    Backend,
    Carry,
    Parameters,
    Scan,
    Schedule,
    convert_to_numpy,
    draw_trajectory_keys,
    map_leaves,
)
from latentdrift.distributions import Gaussian, Periods, compute_output_moments
from latentdrift.errors import LatentDriftError, require
from latentdrift.filters.context import HeldInput, StepContext, StepInput
from latentdrift.filters.estimate import Estimate, FilterDivergedError, Posterior, PrecisionError, build_estimate
from latentdrift.filters.gating import InnovationGate
from latentdrift.filters.step import FilterCarry, StepOptions, StepOutput, run_filter_step
from latentdrift.models.base import StateSpaceModel, check_model
from latentdrift.models.calls import ModelCalls
from latentdrift.models.constants import InitialConditions
from latentdrift.models.support import find_observation_support, require_supported_observations
from latentdrift.ops.inputs import UNOBSERVED_INPUT_AGE
from latentdrift.series import Series
from latentdrift.settings.filters import FilterSettings

_STEP_TOLERANCE = 1e-4  # relative; it absorbs the rounding of time stamps


class FilterState(NamedTuple):
    """A filter between two rows. A step returns a new state and leaves the old one unchanged."""

    carry: Carry
    row_count: int
    keys: np.ndarray
    signature: str  # of the filters that can continue it


class Filter(ABC):
    """A subclass predicts and updates a belief, in torch and without branching on values."""

    Settings: ClassVar[type[FilterSettings]] = FilterSettings
    prefers_float64: ClassVar[bool] = False  # under precision=auto
    has_particles: ClassVar[bool] = True
    has_weights: ClassVar[bool] = False
    has_log_likelihood: ClassVar[bool] = True

    def __init__(self, model: StateSpaceModel, *, backend: str = "auto", **settings: Any) -> None:
        self.model, self.settings, self.backend_name = model, self.Settings(**settings), backend
        self.prepare_model()

    def prepare_model(self) -> None:
        """Derive everything that depends on the model. It runs again whenever the model has changed."""
        self.shape = check_model(self.model)
        require(
            self.values_per_trajectory <= limits.PARTICLE_VALUES,
            f"filter.particles={self.settings.particles} would hold {self.values_per_trajectory:,} numbers "
            f"for this model; the limit is {limits.PARTICLE_VALUES:,}",
        )
        self.observation_support = find_observation_support(self.model)
        self.calls = ModelCalls(self.model, self.model.prior().mean, self.backend_name)
        # A model's own distribution says what an outlier is, and particle weights follow it.
        follows_distribution = self.model.has_observation_distribution and self.has_weights
        self.gate_threshold = None if follows_distribution else self.settings.gate
        # Only a stationary prior makes large innovations evidence that the filter has lost track.
        self.recovery_threshold = self.settings.recovery if self.model.has_stationary_prior else None
        self._signature = (
            f"{type(self).__name__} with {self.settings.particles} particles, {self.shape.states} states, "
            f"{self.shape.outputs} outputs and {'no ' * (self.model.sensor_range() is None)}sensor limits, "
            f"in {self.backend.dtype}"
        )
        self._scans: dict[Any, Scan] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_scans": {}}

    @property
    def backend(self) -> Backend:
        return self.calls.backend

    @property
    def values_per_trajectory(self) -> int:
        jacobian_size = 0 if self.shape.has_linear_decoder else self.shape.states * self.shape.outputs
        return self.settings.particles * (self.shape.states + self.shape.outputs + jacobian_size)

    @abstractmethod
    def predict_first_row(self, mean: Tensor, covariance: Tensor, context: StepContext) -> Any:
        """Return the prediction from the prior. It has `model`, and `output_mean` and `output_variance` [B, 1, M]."""

    @abstractmethod
    def predict_belief(self, belief: Any, context: StepContext) -> Any:
        """Return the prediction for a later step."""

    @abstractmethod
    def update_belief(
        self, prediction: Any, observations: Tensor, is_used: Tensor, context: StepContext
    ) -> tuple[Any, Posterior]:
        """Return the belief after the observations. Those that are not used equal their predictions."""

    @torch.no_grad()
    def start(self, generator: torch.Generator, trajectories: int = 1, prior: Gaussian | None = None) -> FilterState:
        """Return the state before the first row. The mean of `prior` is [D], or [trajectories, D]."""
        self.refresh_model()
        _, initial_conditions = self.calls.declare_parameters({})
        carry = self.create_carry(initial_conditions.replace_prior(prior, trajectories), trajectories)
        return FilterState(carry, 0, draw_trajectory_keys(generator, trajectories), self._signature)

    @torch.no_grad()
    def step(
        self,
        state: FilterState,
        y: ArrayLike,
        u: ArrayLike | None = None,
        dt: ArrayLike | None = None,
        y_std: ArrayLike | None = None,
    ) -> tuple[FilterState, Estimate]:
        """Filter one row: observations y [B, M] and inputs u [B, U], with NaN for missing values.

        `dt` is the time since the previous row, by default the model's step. `y_std` [B, M] replaces the sensor
        noise. With one trajectory, the first axis may be omitted.
        """
        self.refresh_model()
        require(
            state.signature == self._signature,
            f"the state is from a {state.signature}, but this is a {self._signature}",
        )
        model, batch_size = self.model, len(state.keys)
        observations = _convert_row("y", y, batch_size, self.shape.outputs)
        if self.observation_support is not None:
            row_numbers, column_indices = [state.row_count] * batch_size, range(self.shape.outputs)
            require_supported_observations(self.observation_support, observations[0, :, 0], row_numbers, column_indices)
        inputs = _convert_row("u", () if u is None else u, batch_size, model.inputs)
        observation_std = None if y_std is None else _convert_row("y_std", y_std, batch_size, self.shape.outputs)
        step_dt: Any = model.dt
        step_counts, steps_to_row = np.ones(batch_size, np.int64), np.zeros((1, batch_size), np.int64)
        if dt is not None and state.row_count:
            intervals = _convert_row("dt", np.broadcast_to(dt, batch_size), batch_size, 1).ravel()
            step_counts = model.count_steps(intervals, np.full(batch_size, state.row_count))
            require(
                step_counts.all(),
                f"row {state.row_count} follows a gap of more than {limits.GAP_STEPS:,} steps; call start again",
            )
            step_dt = step_dt if model.discrete else (intervals / step_counts)[:, None, None]
            steps_to_row = step_counts - np.arange(1, step_counts.max() + 1)[:, None]

        is_row = steps_to_row[..., None, None] == 0
        step_input = StepInput(np.array(step_dt, float, ndmin=4), is_row, observations, inputs, observation_std)
        schedule = Schedule(state.keys, number_steps(state.row_count, steps_to_row), step_counts)
        carry, output = self.run_steps(
            {}, state.carry, step_input, schedule, StepOptions(not state.row_count, self.get_periods())
        )

        index = (0, slice(None), 0) if len(steps_to_row) == 1 else (step_counts - 1, np.arange(batch_size), 0)
        estimate, checksum, is_unresolved, _ = map_leaves(lambda values: convert_to_numpy(values)[index], output)
        if not all(map(math.isfinite, checksum.flat)):
            raise FilterDivergedError(state.row_count)
        if is_unresolved is not None and any(is_unresolved.flat):
            raise PrecisionError(state.row_count)
        return FilterState(carry, state.row_count + 1, state.keys, state.signature), build_estimate(estimate)

    def refresh_model(self) -> None:
        if self.calls.is_stale():
            logged_levels = self.backend.logged_levels
            self.prepare_model()
            self.backend.logged_levels = logged_levels

    def create_carry(self, initial_conditions: InitialConditions, batch_size: int) -> Carry:
        def expand_batch(values: Tensor) -> Tensor:
            return values.expand(batch_size, *values.shape[1:])

        input_mean = self.calls.input_moments[None, :1]
        observations = input_mean.new_full((1, 1, self.shape.outputs), math.nan)
        carry = FilterCarry(
            belief=(initial_conditions.prior_mean, initial_conditions.prior_covariance),
            held_input=HeldInput(input_mean, torch.full_like(input_mean, UNOBSERVED_INPUT_AGE)),
            observations=observations,
            gate=InnovationGate.create_initial(observations),
            sensor_limits=initial_conditions.sensor_limits,
        )
        return Carry(map_leaves(expand_batch, carry))

    def run_steps(
        self, parameters: Parameters, carry: Carry, step_input: StepInput, schedule: Schedule, options: StepOptions
    ) -> tuple[Carry, StepOutput]:
        """Run the step on the filter's backend."""
        if self.model.has_fast_model_step:
            max_deviation = abs(step_input.dt - self.model.dt).max()
            options = options._replace(is_model_step=bool(max_deviation <= _STEP_TOLERANCE * self.model.dt))
        prior_axis_count = carry.value.belief[1].ndim if options.is_first else None
        parameter_shapes = tuple((name, value.shape[1:]) for name, value in parameters.items())
        key = options, prior_axis_count, parameter_shapes, step_input.observation_std is None
        if key not in self._scans:
            self._scans[key] = self.backend.create_scan(
                partial(run_filter_step, self, options), self.settings.particles
            )
        with self.calls.ignore_own_changes():
            return self._scans[key].run_steps(parameters, carry, step_input, schedule)

    def get_periods(self, series: Series | None = None) -> Periods:
        periods = (series and series.output_periods) or self.model.output_periods
        return tuple(periods) if periods and any(periods) else None

    def compute_filtered_outputs(self, belief: Any, context: StepContext) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of the noise-free outputs. By default, the belief is a `ParticleSet`."""
        outputs = context.model.decode(belief.particles, context.draw_inputs(context.current_input))
        return compute_output_moments(belief.weights, outputs, context.model.periods)


def number_steps(row_positions: Any, steps_to_row: Any) -> Any:
    """Return the counters of the random numbers. A row's own does not depend on the gaps before it."""
    return row_positions * limits.GAP_STEPS - steps_to_row


def _convert_row(name: str, values: Any, batch_size: int, size: int) -> np.ndarray:
    """Return [1, B, 1, size]."""
    array = np.asarray(convert_to_numpy(values), float)
    if array.size != batch_size * size or (array.ndim > 1 and array.shape != (batch_size, size)):
        raise LatentDriftError(f"{name} has shape {list(array.shape)}; expected {[batch_size, size]}")
    return array.reshape(1, batch_size, 1, size)
