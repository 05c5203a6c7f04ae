"""Score the candidate plans, with one step that the backend compiles."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend import Array, Parameters, RandomSource, convert_to_numpy
from latentdrift.models.bound import BoundModel
from latentdrift.planning.belief import Scenarios
from latentdrift.planning.cost import RunningCost, call_cost, require_arguments
from latentdrift.planning.packing import PackedArray
from latentdrift.planning.prediction import PlanScan, Predictor
from latentdrift.planning.problem import Conditions, Problem
from latentdrift.settings.planning import MPPISettings

_CHECKED_CANDIDATE_COUNT = 64


class _CandidateCarry(NamedTuple):
    """[scenarios, candidates, …] each."""

    states: Any
    total_cost: Any
    lowest_cost: Any  # of a row in the second half of the horizon
    violation: Any  # None without output bounds
    # The arguments and the result of the latest call of the running cost.
    previous_states: Any
    previous_outputs: Any
    previous_inputs: Any
    previous_cost: Any


class _RowValues(NamedTuple):
    """[horizon, scenarios, 1, …] each: what all candidates share."""

    plan: Any
    input_low: Any
    input_high: Any
    lowest_cost_floor: Any  # ∞ in the first half of the horizon, which discards those rows, and then −∞
    lowest_cost_weight: Any
    disturbances: Any
    setpoint: Any
    output_limits: Any  # low, high and scale; None without output bounds


class Rollout:
    """The candidates lie along the particle axis, which is the vectorised one, and the scenarios along the batch."""

    def __init__(
        self,
        predictor: Predictor,
        problem: Problem,
        settings: MPPISettings,
        input_limits: np.ndarray,
        setpoint_size: int,
    ) -> None:
        """`input_limits` is [2, horizon, U]. `setpoint_size` is 0 if the costs take no set point."""
        require_arguments("compute_cost", problem.compute_cost, ["x", "y", "u"], setpoint_size > 0)
        if problem.compute_terminal_cost is not None:
            require_arguments("compute_terminal_cost", problem.compute_terminal_cost, ["x", "y"], setpoint_size > 0)
        self._predictor, self._problem, self._settings = predictor, problem, settings
        self._like = like = predictor.calls.reference_state
        self._rate_limits = like.new_tensor(problem.rate_limits) if np.isfinite(problem.rate_limits).any() else None
        self._change_weights = like.new_tensor(problem.change_weights) if problem.change_weights.any() else None
        self._running_cost = RunningCost(problem.compute_cost, predictor.calls.backend, like)
        self._scan = self._create_scan()

        horizon, dtype, is_bounded = settings.horizon, convert_to_numpy(like).dtype, problem.output_bounds.is_bounded
        D, M, U = len(like), len(problem.output_bounds.low), len(problem.rate_limits)
        self._carry = PackedArray((settings.scenarios, 1), _CandidateCarry(D, 1, 1, is_bounded, D, M, U, 1), dtype)
        self._expanded_carry = torch.from_numpy(self._carry.array).expand(-1, settings.samples, -1).numpy()
        row_sizes = _RowValues(U, U, U, 1, 1, D, setpoint_size, 3 * M * is_bounded)
        self._rows = PackedArray((horizon, settings.scenarios, 1), row_sizes, dtype)
        rows = self._rows.fields
        with np.errstate(over="ignore"):  # a limit beyond the precision's range becomes infinite
            rows.input_low[:], rows.input_high[:] = input_limits[:, :, None, None]
        rows.lowest_cost_floor[: horizon // 2 + 1], rows.lowest_cost_floor[horizon // 2 + 1 :] = np.inf, -np.inf
        # As if feedback held the best late row for another horizon. Otherwise a plan postpones what pays only later.
        # The last row would not do: on an unstable plant, its cost is mostly noise.
        rows.lowest_cost_weight[-1] = horizon if problem.compute_terminal_cost is None else 0

    def evaluate_candidates(
        self,
        plan: np.ndarray,
        perturbations: Array,
        scenarios: Scenarios,
        conditions: Conditions,
        output_limits: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Score `plan` [horizon, U] plus each of the `perturbations` [horizon, U, N].

        `output_limits` [horizon, 3 M] has the lower and the upper limits of the nominal scenario's outputs, and the
        units of a violation. Return the mean cost over the scenarios, and the violation over the horizon, each [N].
        """
        start, rows = self._carry.fields, self._rows.fields
        start.states[:, 0], start.previous_inputs[:] = scenarios.states, conditions.previous_input
        rows.plan[:], rows.disturbances[:, :, 0] = plan[:, None, None], scenarios.disturbances
        setpoint: tuple[Tensor, ...] = ()
        if conditions.setpoint is not None:
            rows.setpoint[:] = conditions.setpoint[:, None, None]
            setpoint = (self._convert_to_tensor(rows.setpoint[-1, :1]),)
        if output_limits is not None:
            rows.output_limits[:] = output_limits[:, None, None]
        carry: Array = self._expanded_carry
        if not self._like.is_cpu:  # upload the carry of one candidate only
            carry = self._convert_to_tensor(self._carry.array).expand(carry.shape)
        step_input = self._rows.array, perturbations.mT[:, None]
        packed = self._run_scan(carry, step_input)
        if self._running_cost.is_traced and not self._verify_last_row(packed, setpoint):
            self._scan = self._create_scan()
            packed = self._run_scan(carry, step_input)

        final = self._carry.split_columns(packed)
        costs = final.total_cost[..., 0]
        if self._problem.compute_terminal_cost is not None:
            states, inputs = torch.as_tensor(final.states), torch.as_tensor(final.previous_inputs)
            outputs = BoundModel.bind_parameters(self._predictor.calls, {}, states).decode(states, inputs)
            costs = torch.as_tensor(costs) + call_cost(self._problem.compute_terminal_cost, states, outputs, *setpoint)
        return (
            convert_to_numpy(costs[0] if len(costs) == 1 else torch.as_tensor(costs).mean(0)),
            None if final.violation is None else convert_to_numpy(final.violation[0, :, 0]),
        )

    def _create_scan(self) -> PlanScan:
        return PlanScan(self._predictor.calls, self._run_step, self._settings.horizon, self._settings.samples)

    def _run_scan(self, carry: Array, step_input: tuple[np.ndarray, Array]) -> Array:
        """Return the last carry. On the CPU it is a NumPy array, whose slices are cheaper than a tensor's."""
        packed, _ = self._scan.run_rows(carry, step_input)
        return convert_to_numpy(packed) if packed.is_cpu else packed

    def _convert_to_tensor(self, values: Array) -> Tensor:
        tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
        return tensor if self._like.is_cpu else tensor.to(self._like.device, non_blocking=True)

    def _verify_last_row(self, packed: Array, setpoint: tuple[Tensor, ...]) -> bool:
        checked = self._carry.split_columns(packed[:1, :_CHECKED_CANDIDATE_COUNT])
        arguments = checked.previous_states, checked.previous_outputs, checked.previous_inputs
        return self._running_cost.verify_trace(
            checked.previous_cost, *map(self._convert_to_tensor, arguments), *setpoint
        )

    def _run_step(
        self, _: Parameters, packed: Tensor, step_input: tuple[Tensor, Tensor], rng: RandomSource
    ) -> tuple[Tensor, None]:
        carry, row = self._carry.split_columns(packed), self._rows.split_columns(step_input[0])
        inputs = (row.plan + step_input[1]).expand_as(carry.previous_inputs)
        if self._rate_limits is not None:
            inputs = inputs.clamp(carry.previous_inputs - self._rate_limits, carry.previous_inputs + self._rate_limits)
        inputs = inputs.clamp(row.input_low, row.input_high)
        outputs, next_states = self._predictor.advance_states(carry.states, inputs, row.disturbances)

        cost = self._running_cost(carry.states, outputs, inputs, *(() if row.setpoint is None else (row.setpoint,)))
        lowest_cost = torch.minimum(carry.lowest_cost.maximum(row.lowest_cost_floor), cost)
        total_cost = carry.total_cost + cost + row.lowest_cost_weight * lowest_cost
        if self._change_weights is not None:
            squared_changes = (inputs - carry.previous_inputs).square()
            total_cost = total_cost + (self._change_weights * squared_changes).sum(-1, keepdim=True)
        violation = carry.violation
        if violation is not None:
            low, high, scale = row.output_limits.unflatten(-1, (3, -1)).unbind(-2)
            aligned_outputs = self._predictor.align_to_bounds(outputs)
            excess = (low - aligned_outputs).clamp(min=0) + (aligned_outputs - high).clamp(min=0)
            violation = violation + (excess / scale).sum(-1, keepdim=True)
        next_carry = _CandidateCarry(
            next_states, total_cost, lowest_cost, violation, carry.states, outputs, inputs, cost
        )
        return torch.cat([field.expand(*packed.shape[:2], -1) for field in next_carry if field is not None], -1), None
