"""Advance a model by one row, and predict the readings of a few plans in many scenarios."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend import Array, Carry, Parameters, RandomSource, RandomStream, Schedule, cache_invariants
from latentdrift.distributions import Gaussian, align_periodic
from latentdrift.models.bound import BoundModel
from latentdrift.models.calls import ModelCalls
from latentdrift.models.observations import draw_observations
from latentdrift.ops.linalg import compute_cholesky, matvec
from latentdrift.planning.belief import Scenarios
from latentdrift.planning.problem import Bounds


class Prediction(NamedTuple):
    """[horizon, plans, scenarios, M] each."""

    outputs: Tensor
    readings: Tensor  # with sensor noise


class Predictor:
    """The scenarios lie along the particle axis, and the plans along the batch."""

    def __init__(self, calls: ModelCalls, output_bounds: Bounds, horizon: int, scenario_count: int) -> None:
        self.calls, self.scenario_count = calls, scenario_count
        periods = tuple(calls.model.output_periods or ())
        self._periods = periods if any(periods) else None
        self._bound_centres = calls.reference_state.new_tensor(output_bounds.compute_centres())
        self._scan = PlanScan(calls, self._run_step, horizon, scenario_count)

    def predict_outputs(self, plans: np.ndarray, scenarios: Scenarios, rng: RandomSource) -> Prediction:
        """Roll `plans` [horizon, plans, U] out in the same `scenario_count` scenarios."""
        inputs, initial_states = plans[:, :, None], np.tile(scenarios.states, (plans.shape[1], 1, 1))
        _, (step_outputs, step_states) = self._scan.run_rows(initial_states, (inputs, scenarios.disturbances[:, None]))
        outputs = torch.as_tensor(step_outputs)
        if step_states is None:
            zeros = outputs.new_zeros(1, len(outputs) * self.scenario_count, outputs.shape[-1])
            noise = Gaussian.from_batched(zeros, self.calls.sensors.noise).draw_sample(rng, RandomStream.SENSORS)
            readings = outputs + noise.reshape(outputs[:, :1].shape)
        else:
            states, row_inputs = (torch.as_tensor(values).to(outputs).flatten(0, 1) for values in (step_states, inputs))
            readings = self._draw_own_readings(states, row_inputs, outputs.flatten(0, 1), rng).reshape(outputs.shape)
        nominal_outputs = self.align_to_bounds(outputs[:, :1, :1])
        return Prediction(*(align_periodic(values, nominal_outputs, self._periods) for values in (outputs, readings)))

    def advance_states(self, states: Tensor, inputs: Tensor, disturbances: Tensor) -> tuple[Tensor, Tensor]:
        """Return the noise-free outputs of this row, and the states of the next."""
        model = BoundModel.bind_parameters(self.calls, {}, states)
        dt = states.new_full((states.shape[0], 1, 1), self.calls.model.dt)
        mean, covariance = model.compute_transition(states, inputs, dt)
        with cache_invariants(mean):
            noise_factor = compute_cholesky(covariance)
        return model.decode(states, inputs), mean + matvec(noise_factor, disturbances)

    def align_to_bounds(self, outputs: Tensor) -> Tensor:
        """Put each periodic output that has two bounds in the period around them."""
        return align_periodic(outputs, self._bound_centres, self._periods)

    def _run_step(
        self, _: Parameters, states: Tensor, step_input: tuple[Tensor, Tensor], rng: RandomSource
    ) -> tuple[Tensor, tuple[Tensor, Tensor | None]]:
        outputs, next_states = self.advance_states(states, *step_input)
        return next_states, (outputs, states if self.calls.model.has_observation_distribution else None)

    def _draw_own_readings(self, states: Tensor, inputs: Tensor, outputs: Tensor, rng: RandomSource) -> Tensor:
        """Sample the model's observation distribution, which may raise for a state that is not finite."""
        is_finite = outputs.isfinite().all(-1, keepdim=True) & states.isfinite().all(-1, keepdim=True)
        states = torch.where(is_finite, states, self.calls.reference_state)
        seed = int(rng.keys[0]) ^ int(rng.step_numbers[0])
        with self.calls.ignore_own_changes():
            readings = draw_observations(self.calls.model, states, inputs, seed)
        return torch.where(is_finite, readings, outputs)


class PlanScan:
    """A scan over the rows of a plan. Its step draws no random numbers: the noise is an input."""

    def __init__(self, calls: ModelCalls, step: Any, horizon: int, particle_count: int) -> None:
        self._calls, self._horizon, self._scan = calls, horizon, calls.backend.create_scan(step, particle_count)

    def run_rows(self, carry: Array, step_input: Any) -> tuple[Any, Any]:
        schedule = _create_schedule(self._horizon, carry.shape[0])
        with self._calls.ignore_own_changes():
            final, outputs = self._scan.run_steps({}, Carry(carry), step_input, schedule)
        return final.value, outputs


@lru_cache
def _create_schedule(horizon: int, batch_size: int) -> Schedule:
    step_numbers = np.zeros((horizon, batch_size), np.int64)
    return Schedule(np.zeros(batch_size, np.uint64), step_numbers, np.full(batch_size, horizon))
