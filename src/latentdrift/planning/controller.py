"""The closed loop: filter a row, improve the plan, and return its first input."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from inspect import getfullargspec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from latentdrift import limits
from latentdrift.backend import Carry, RandomSource, convert_to_numpy, draw_trajectory_keys, map_leaves
from latentdrift.distributions import Gaussian
from latentdrift.errors import LatentDriftError, require, require_choice
from latentdrift.filters.base import Filter
from latentdrift.filters.estimate import FilterDivergedError
from latentdrift.filters.forecast import BAND_PROBABILITY
from latentdrift.filters.step import FilterCarry
from latentdrift.planning.belief import Belief, standardize_innovation
from latentdrift.planning.dead_time import compute_dead_times, describe_short_horizon
from latentdrift.planning.kernels import limit_inputs
from latentdrift.planning.loss_detection import UNEXPLAINED_INNOVATION, LossDetector
from latentdrift.planning.optimizer import MPPIOptimizer, NoFiniteCostError, Plan
from latentdrift.planning.problem import (
    Bounds,
    Conditions,
    CostFunction,
    Problem,
    convert_to_array,
    parse_preview,
    parse_vector,
)
from latentdrift.planning.state import ControllerState, Status, create_state_format
from latentdrift.settings.planning import MAX_ITERATIONS, MPPISettings
from latentdrift.storage.formats import FileFormat, load_file, save_file

log = logging.getLogger(__name__)


class FilterLostError(LatentDriftError):
    """The filter has diverged, or does not explain the readings and has not converged for `lost_timeout` rows."""


class PlanForecast(NamedTuple):
    """[horizon, M] each, except `inputs` [horizon, U]."""

    inputs: np.ndarray
    predicted: np.ndarray
    low: np.ndarray  # of the readings' 90% band
    high: np.ndarray
    crossing_probability: np.ndarray  # of an output bound


class MPPIController:
    """Model predictive path integral control on the belief of a filter. docs/planning.md describes the arguments."""

    def __init__(
        self,
        filter: Filter,
        compute_cost: CostFunction,
        input_bounds: Any,
        *,
        compute_terminal_cost: CostFunction | None = None,
        rate_limits: ArrayLike | None = None,
        change_weights: ArrayLike | None = None,
        output_bounds: Any = None,
        measured_inputs: Sequence[int] = (),
        fallback_input: ArrayLike | None = None,
        **settings: Any,
    ) -> None:
        """`compute_cost(x, y, u)` returns the running cost [B, N]. `settings` are the fields of `MPPISettings`."""
        require(isinstance(filter, Filter), f"filter is a {type(filter).__name__}; expected a filter of the model")
        option_names = [*getfullargspec(MPPIController).kwonlyargs, *(field.name for field in fields(MPPISettings))]
        for name in settings:
            require_choice("an option's name", name, option_names)
        self.filter, self.settings = filter, MPPISettings(**settings)
        input_count, measured_indices = filter.model.inputs, list(measured_inputs)
        require(
            len(set(measured_indices) & set(range(input_count))) == len(measured_indices),
            f"measured_inputs is {measured_indices}; expected distinct indices below {input_count}",
        )
        require(len(measured_indices) < input_count, "the model has no input that the controller may move")
        self.problem = problem = Problem(
            compute_cost,
            compute_terminal_cost,
            Bounds.parse("input_bounds", input_bounds, input_count),
            parse_vector("rate_limits", rate_limits, input_count, np.inf),
            parse_vector("change_weights", change_weights, input_count, 0.0),
            Bounds.parse("output_bounds", output_bounds, filter.shape.outputs),
            measured_indices,
        )
        require((problem.rate_limits > 0).all(), f"rate_limits is {problem.rate_limits.tolist()}; it must be positive")
        require(
            (np.isfinite(problem.change_weights) & (problem.change_weights >= 0)).all(),
            f"change_weights is {problem.change_weights.tolist()}; it must be finite and at least 0",
        )
        is_one_sided = np.isfinite(problem.output_bounds.low) != np.isfinite(problem.output_bounds.high)
        for index, period in enumerate(filter.get_periods() or ()):
            require(
                not (period and is_one_sided[index]), f"output {index} wraps, so output_bounds needs both its bounds"
            )
        problem.input_bounds.low[measured_indices] = -np.inf
        problem.input_bounds.high[measured_indices] = problem.rate_limits[measured_indices] = np.inf
        self._input_limits = problem.input_bounds.tighten_over_horizon(self.settings.horizon, 0.0)
        self._fallback_input = None
        if fallback_input is not None:
            self._fallback_input = self._parse_input("fallback_input", fallback_input)
            require(
                (self._fallback_input == self._fallback_input.clip(*problem.input_bounds)).all(),
                f"fallback_input is {self._fallback_input.tolist()}, which is outside input_bounds",
            )
        row_size = self.settings.horizon * input_count + filter.shape.states + filter.shape.outputs
        value_count = self.settings.samples * self.settings.scenarios * row_size
        require(
            value_count <= limits.PARTICLE_VALUES,
            f"horizon, samples and scenarios need {value_count:,} numbers; the limit is {limits.PARTICLE_VALUES:,}",
        )
        dead_time = np.fmin.reduce(compute_dead_times(filter.calls, problem.input_bounds, measured_indices), None)
        if warning := describe_short_horizon("horizon", self.settings.horizon, dead_time):
            log.warning(warning)
        self._optimizer: MPPIOptimizer | None = None
        self._state_shapes = [*(values.shape for values in self._create_plan(np.zeros(input_count))), (input_count,)]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_optimizer": None}

    @property
    def optimizer(self) -> MPPIOptimizer:
        """It is rebuilt whenever the filter has found that the model changed."""
        if self._optimizer is None or self._optimizer.calls is not self.filter.calls:
            self._optimizer = MPPIOptimizer(self.filter.calls, self.problem, self.settings)
        return self._optimizer

    @torch.no_grad()
    def start(
        self, generator: torch.Generator, prior: Gaussian | None = None, initial_input: ArrayLike | None = None
    ) -> ControllerState:
        """Return the state before the first row. `initial_input` is the plant's input until then."""
        filter_state = self.filter.start(generator, prior=prior)
        previous_input = self._parse_input("initial_input", initial_input)
        plan = self._create_plan(previous_input.clip(*self.problem.input_bounds))
        return ControllerState(filter_state, plan, previous_input, draw_trajectory_keys(generator, 1))

    @torch.no_grad()
    def step(
        self,
        state: ControllerState,
        y: ArrayLike,
        *,
        setpoint: ArrayLike | None = None,
        measured: ArrayLike | None = None,
        applied_input: ArrayLike | None = None,
        dt: float | None = None,
    ) -> tuple[ControllerState, np.ndarray]:
        """Filter the readings y [M], and return the next state and the input [U] to apply until the next row.

        `setpoint` is passed to the costs, and `measured` has the values of `measured_inputs`. Each is one row, or
        this row and later ones. `applied_input` replaces the previous step's input, if the plant received another.
        """
        self._require_own_state(state)
        if applied_input is not None:
            previous_input = self._parse_input("applied_input", applied_input)
            carry = map_leaves(torch.clone, state.filter_state.carry.value)
            _write_held_input(carry, previous_input)
            filter_state = state.filter_state._replace(carry=Carry(carry))
            state = state._replace(filter_state=filter_state, previous_input=previous_input)
        row_input = state.previous_input.copy()  # the readings were taken before the new input acts
        conditions = self._parse_conditions(state.previous_input, setpoint, measured, row_input)
        state, innovation = self._filter_row(state, y, row_input, dt)
        if innovation is None:
            assert self._fallback_input is not None
            generator = torch.Generator().manual_seed(int(state.keys[0]) ^ state.row_count)
            state = state._replace(filter_state=self.filter.start(generator), estimate=None)
            return self._finish_row(state, self._create_plan(self._fallback_input), conditions, "filter_lost")

        assert state.estimate is not None
        carry = state.filter_state.carry.value
        try:
            plan = self._improve_plan(
                state, Belief(self.filter, carry.belief, state.estimate, innovation), conditions, dt
            )
            state, u = self._finish_row(state, plan, conditions, "ok")
        except NoFiniteCostError:
            if self._fallback_input is None:
                raise
            plan = self._create_plan(self._fallback_input)
            state, u = self._finish_row(state, plan, conditions, "no_finite_cost")
        _write_held_input(carry, u)
        return state, u

    @torch.no_grad()
    def predict_plan(self, state: ControllerState) -> PlanForecast:
        """Return the plan of the latest step, and what it would do without further feedback."""
        self._require_own_state(state)
        require(state.estimate is not None, "the state has no estimate to predict from; call step first")
        assert state.estimate is not None
        innovation = np.zeros(self.filter.shape.outputs)
        belief = Belief(self.filter, state.filter_state.carry.value.belief, state.estimate, innovation)
        inputs = np.vstack([state.previous_input, self._limit_inputs(state.plan.inputs[1:], state.previous_input)])
        rng = RandomSource(state.keys, state.row_count * MAX_ITERATIONS)
        prediction = self.optimizer.predict_outputs(inputs[:, None], belief, rng)
        outputs, readings = (convert_to_numpy(values[:, 0]).astype(float) for values in prediction)
        low, high = np.quantile(readings, [0.5 - BAND_PROBABILITY / 2, 0.5 + BAND_PROBABILITY / 2], axis=1)
        is_crossing = (readings < self.problem.output_bounds.low) | (readings > self.problem.output_bounds.high)
        return PlanForecast(inputs, outputs.mean(1), low, high, is_crossing.mean(1))

    def save_state(self, state: ControllerState, path: Path | str) -> None:
        save_file(path, self._create_state_format(), state)

    def load_state(self, path: Path | str) -> ControllerState:
        """The controller must have the filter and the horizon of the one that saved the state."""
        return load_file(path, self._create_state_format())

    def _require_own_state(self, state: ControllerState) -> None:
        """The compiled loops do not check their indices."""
        shapes = [values.shape for values in (*state.plan, state.previous_input)]
        if shapes != self._state_shapes:
            raise LatentDriftError(
                f"the state's plan has shapes {shapes}, but this controller's horizon needs {self._state_shapes}"
            )

    def _filter_row(
        self, state: ControllerState, y: ArrayLike, u: np.ndarray, dt: float | None
    ) -> tuple[ControllerState, np.ndarray | None]:
        """Return the next state and the standardised innovation [M], which is None if `fallback_input` applies."""
        try:
            filter_state, estimate = self.filter.step(state.filter_state, y, u, dt)
        except FilterDivergedError as error:
            if self._fallback_input is not None:
                return state, None
            raise FilterLostError(f"the filter has lost track at row {state.row_count}: it diverged") from error
        innovation = standardize_innovation(convert_to_array("y", y).ravel(), estimate, self.filter.get_periods())
        timeout, detector = self.settings.lost_timeout, state.loss_detector
        detector = LossDetector() if timeout is None else detector.add_row(innovation, timeout)
        if detector.is_lost and self._fallback_input is None:
            raise FilterLostError(
                f"the filter has lost track at row {state.row_count}: for lost_timeout={timeout} rows, the readings "
                f"were more than {UNEXPLAINED_INNOVATION:g} standard deviations from their predictions; "
                "increase lost_timeout if the filter needs more rows to converge, or set fallback_input"
            )
        state = state._replace(filter_state=filter_state, estimate=estimate, loss_detector=detector)
        return state, None if detector.is_lost else innovation

    def _improve_plan(self, state: ControllerState, belief: Belief, conditions: Conditions, dt: float | None) -> Plan:
        has_plan = state.row_count > 0 and state.status == "ok"
        iteration_count = self.settings.iterations if has_plan else self.settings.initial_iterations
        plan = state.plan.shift_rows(1 if dt is None or not has_plan else round(dt / self.filter.model.dt))
        return self.optimizer.improve_plan(plan, belief, conditions, state.keys, state.row_count, iteration_count)

    def _finish_row(
        self, state: ControllerState, plan: Plan, conditions: Conditions, status: Status
    ) -> tuple[ControllerState, np.ndarray]:
        u = self._limit_inputs(plan.inputs[:1], conditions.previous_input)[0]
        if self.problem.measured_indices:
            u[self.problem.measured_indices] = conditions.measured[0]
        return state._replace(plan=plan, previous_input=u, row_count=state.row_count + 1, status=status), u.copy()

    def _create_plan(self, constant_input: np.ndarray) -> Plan:
        return Plan.create_constant(constant_input, self.settings.horizon, self.filter.shape.outputs)

    def _limit_inputs(self, inputs: np.ndarray, previous_input: np.ndarray) -> np.ndarray:
        limited_inputs = inputs.copy()
        limit_inputs(limited_inputs, previous_input, self.problem.rate_limits, self._input_limits)
        return limited_inputs

    def _parse_input(self, name: str, values: ArrayLike | None) -> np.ndarray:
        """An entry that is None becomes the input's mean, within its bounds."""
        default = convert_to_numpy(self.filter.calls.input_moments[0]).clip(*self.problem.input_bounds)
        vector = parse_vector(name, values, len(default), default)
        require(np.isfinite(vector).all(), f"{name} is {vector.tolist()}; it must be finite")
        return vector

    def _parse_conditions(
        self, previous_input: np.ndarray, setpoint: ArrayLike | None, measured: ArrayLike | None, row_input: np.ndarray
    ) -> Conditions:
        """Also write this row's measured inputs, with NaN for those that are missing, to `row_input`."""
        horizon, measured_indices = self.settings.horizon, self.problem.measured_indices
        setpoint_rows = None if setpoint is None else parse_preview("setpoint", setpoint, horizon)
        if setpoint_rows is not None:
            require(setpoint_rows.size and np.isfinite(setpoint_rows).all(), "setpoint is empty or not finite")
        if measured is None and not measured_indices:
            return Conditions(previous_input, np.empty((horizon, 0)), setpoint_rows)

        measured_rows = parse_preview("measured", () if measured is None else measured, horizon)
        require(
            measured_rows.shape[1] == len(measured_indices),
            f"measured has {measured_rows.shape[1]} columns, but measured_inputs has {len(measured_indices)} entries",
        )
        row_input[measured_indices] = measured_rows[0]
        require(not np.isinf(measured_rows).any(), "measured contains an infinite value")
        held_values = previous_input[measured_indices]
        for row in measured_rows if np.isnan(measured_rows).any() else ():
            row[:] = held_values = np.where(np.isnan(row), held_values, row)
        return Conditions(previous_input, measured_rows, setpoint_rows)

    def _create_state_format(self) -> FileFormat[ControllerState]:
        first_state = self.start(torch.Generator())
        missing_readings = np.full(self.filter.shape.outputs, np.nan)
        later_state, _ = self.filter.step(first_state.filter_state, missing_readings, first_state.previous_input)
        return create_state_format(first_state, later_state.carry)


def _write_held_input(carry: FilterCarry, u: np.ndarray) -> None:
    """The filter takes a row before that row's input is chosen. `carry` must be new, since this modifies it."""
    carry.held_input.value.copy_(torch.from_numpy(u))
