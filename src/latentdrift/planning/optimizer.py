"""Improve a plan by model predictive path integral iterations."""

import math
import threading
from typing import NamedTuple

import numpy as np

from latentdrift.backend import RandomSource, convert_to_numpy
from latentdrift.errors import LatentDriftError
from latentdrift.models.calls import ModelCalls
from latentdrift.planning.belief import Belief
from latentdrift.planning.dead_time import UNBOUNDED_INPUT_STDS, compute_dead_times
from latentdrift.planning.kernels import apply_update, limit_inputs
from latentdrift.planning.prediction import Prediction, Predictor
from latentdrift.planning.problem import Conditions, Problem
from latentdrift.planning.rollout import Rollout
from latentdrift.planning.sampling import UPDATE_COUNT, PerturbationSampler
from latentdrift.planning.weighting import average_elite, penalize_violations
from latentdrift.settings.planning import MAX_ITERATIONS, MPPISettings

_MIN_RISK_SCENARIO_COUNT = 512
_TAIL_SCENARIO_COUNT = 20  # at least this many scenarios lie beyond the quantile of the risk
_FEEDBACK_FRACTION = 0.5  # of an input's distance from its bound, which feedback is assumed to use
_FEEDBACK_MARGIN_FACTOR = 1.5  # at 1, the nearest rows have no slack, and the inputs jump to keep them within a bound


class NoFiniteCostError(LatentDriftError):
    """Every candidate's cost is NaN or infinite."""


class Plan(NamedTuple):
    """The inputs, and what the search has learned about their updates from one row to the next."""

    inputs: np.ndarray  # [horizon, U], from the current row
    gain: np.ndarray  # [horizon, U, M]: predicts the update from the filter's standardised innovation
    recent_updates: np.ndarray  # [horizon, U, UPDATE_COUNT], beyond that prediction, the latest first

    @classmethod
    def create_constant(cls, constant_input: np.ndarray, horizon: int, output_count: int) -> Plan:
        inputs = np.tile(constant_input, (horizon, 1))
        return cls(inputs, np.zeros((*inputs.shape, output_count)), np.zeros((*inputs.shape, UPDATE_COUNT)))

    def shift_rows(self, row_count: int) -> Plan:
        """Drop the first rows and hold the last input. The other fields stay aligned with the current row."""
        inputs, kept_count = np.empty_like(self.inputs), max(len(self.inputs) - row_count, 0)
        inputs[:kept_count], inputs[kept_count:] = self.inputs[row_count:], self.inputs[-1]
        return Plan(inputs, self.gain, self.recent_updates)


class MPPIOptimizer:
    """The rollouts run on the model's device. A plan is small, so the host perturbs and updates it."""

    def __init__(self, calls: ModelCalls, problem: Problem, settings: MPPISettings) -> None:
        self.calls, self.problem, self.settings = calls, problem, settings
        self._input_limits = problem.input_bounds.tighten_over_horizon(settings.horizon, settings.input_reserve)
        self._full_limits = problem.input_bounds.tighten_over_horizon(settings.horizon, 0.0)
        self._has_output_bounds = problem.output_bounds.is_bounded
        dead_times = np.fmin.reduce(compute_dead_times(calls, problem.input_bounds, problem.measured_indices))
        # No input changes these [horizon, M], and their violations would outweigh every difference between the costs.
        # Feedback keeps the bound in the last such row, where the response of a slow lag has already begun.
        unbounded_row_counts = dead_times + (dead_times > 0) * (settings.input_reserve == 0)
        self._is_within_dead_time = np.arange(settings.horizon)[:, None] < unbounded_row_counts
        risk_scenario_count = max(_MIN_RISK_SCENARIO_COUNT, math.ceil(_TAIL_SCENARIO_COUNT / settings.risk))
        self._predictor = Predictor(calls, problem.output_bounds, settings.horizon, risk_scenario_count)
        self._rollouts: dict[int, Rollout] = {}  # by the size of the set point

        half_ranges = (problem.input_bounds.high - problem.input_bounds.low) / 2
        input_stds = convert_to_numpy(calls.input_moments[1].sqrt())
        input_scales = np.where(np.isfinite(half_ranges), half_ranges, UNBOUNDED_INPUT_STDS * input_stds)
        input_scales[problem.measured_indices] = 0
        self._sampler = PerturbationSampler(input_scales, settings.horizon, settings.samples, calls.reference_state)
        # A plan that reserves nothing runs without feedback.
        self._feedback_ranges = 2 * input_scales * (settings.input_reserve > 0)
        self._buffer_lock = threading.Lock()  # the sampler and the rollout reuse their arrays

    def improve_plan(
        self, plan: Plan, belief: Belief, conditions: Conditions, keys: np.ndarray, row: int, iteration_count: int
    ) -> Plan:
        """`keys` and `row` select the random numbers. All iterations use the same scenarios."""
        settings, row_rng = self.settings, RandomSource(keys, row * MAX_ITERATIONS)
        scenarios = belief.draw_scenarios(settings.scenarios, settings.horizon, row_rng)
        rollout, innovation = self._get_rollout(conditions), belief.innovation
        inputs, gain, recent_updates = plan = Plan(*map(np.ndarray.copy, plan))
        if self.problem.measured_indices:
            inputs[:, self.problem.measured_indices] = conditions.measured
        predicted_update = gain.dot(innovation)
        for iteration in range(iteration_count):
            rng = RandomSource(keys, row * MAX_ITERATIONS + iteration) if iteration else row_rng
            output_limits = self._compute_output_limits(inputs, belief, row_rng) if self._has_output_bounds else None
            with self._buffer_lock:
                perturbations = self._sampler.draw_perturbations(inputs, recent_updates, predicted_update, rng)
                scores = rollout.evaluate_candidates(inputs, perturbations, scenarios, conditions, output_limits)
                update = self._average_perturbations(inputs, *scores, conditions.previous_input)
            apply_update(inputs, gain, recent_updates, predicted_update, update, innovation)
        return plan

    def predict_outputs(self, plans: np.ndarray, belief: Belief, rng: RandomSource) -> Prediction:
        """Roll `plans` [horizon, plans, U] out in enough scenarios to resolve the quantiles of `risk`."""
        scenarios = belief.draw_scenarios(self._predictor.scenario_count, self.settings.horizon, rng)
        return self._predictor.predict_outputs(plans, scenarios, rng)

    def _get_rollout(self, conditions: Conditions) -> Rollout:
        size = 0 if conditions.setpoint is None else conditions.setpoint.shape[1]
        if size not in self._rollouts:
            self._rollouts[size] = Rollout(self._predictor, self.problem, self.settings, self._input_limits, size)
        return self._rollouts[size]

    def _average_perturbations(
        self, inputs: np.ndarray, costs: np.ndarray, violations: np.ndarray | None, previous_input: np.ndarray
    ) -> np.ndarray:
        costs = costs if violations is None else penalize_violations(costs, violations)
        update, limits = np.zeros(inputs.shape), (self.problem.rate_limits, self._input_limits)
        if not average_elite(costs, inputs, self._sampler.perturbations, previous_input, *limits, update):
            raise NoFiniteCostError(f"none of the {len(costs):,} candidate plans has a finite cost")
        return update

    def _compute_output_limits(self, inputs: np.ndarray, belief: Belief, rng: RandomSource) -> np.ndarray:
        """Tighten each bound by the distance from the nominal output to the readings' quantile, under `inputs`.

        Without feedback, that distance grows without limit on an unstable or integrating plant. With feedback, the
        largest distance so far under the best correction is enough.
        """
        prediction = self.predict_outputs(self._list_corrected_plans(inputs), belief, rng)
        differences = (prediction.readings - prediction.outputs[:, :1, :1]).nan_to_num(0, 0, 0)
        deviations = np.sort(convert_to_numpy(differences.mT))
        tail_count = int(self.settings.risk * deviations.shape[-1])
        margins = np.stack([-deviations[..., tail_count - 1], deviations[..., -tail_count]])  # [2, horizon, plans, M]
        margins[:, :, 1:] = _FEEDBACK_MARGIN_FACTOR * np.maximum.accumulate(margins[:, :, 1:], 1)
        (low, high), (low_margins, high_margins) = self.problem.output_bounds, margins.min(2)
        scale = np.maximum(np.abs(deviations[:, 0]).mean(-1), np.finfo(deviations.dtype).tiny)
        low_margins[self._is_within_dead_time] = high_margins[self._is_within_dead_time] = -np.inf
        return np.hstack([low + low_margins, high - high_margins, scale])

    def _list_corrected_plans(self, inputs: np.ndarray) -> np.ndarray:
        """Return [horizon, plans, U]: `inputs`, and then plans that move one input towards one of its bounds."""
        plans, shifts = [inputs], np.diag(self._feedback_ranges)[self._feedback_ranges > 0]
        for shift in (*shifts, *-shifts):
            extreme = np.vstack([inputs[:1], inputs[1:] + shift])
            limit_inputs(extreme, inputs[0], self.problem.rate_limits, self._full_limits)
            plans.append(inputs + _FEEDBACK_FRACTION * (extreme - inputs))
        return np.stack(plans, 1)
