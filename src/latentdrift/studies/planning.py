"""Run a controller on a simulator, and test the two claims about control."""

from typing import NamedTuple

import numpy as np
import torch

from latentdrift.errors import require
from latentdrift.planning.controller import MPPIController
from latentdrift.planning.problem import CostFunction
from latentdrift.studies.claims import INCONCLUSIVE, Claim, apply_conditions, build_claim, compute_bootstrap_interval
from latentdrift.systems.controlled import ControlledSystem


class Plant(NamedTuple):
    nominal: ControlledSystem
    changed: ControlledSystem
    change_at: int = 0  # the row from which `changed` applies


class Episode(NamedTuple):
    """[rows, …] each. A row's input acts on the step to the next row."""

    states: np.ndarray
    readings: np.ndarray
    inputs: np.ndarray
    rewards: np.ndarray  # the negative running cost, of the true states and the noise-free outputs
    is_fallback: np.ndarray  # the controller held its fallback input


@torch.no_grad()
def run_episode(
    controller: MPPIController, plant: Plant, compute_cost: CostFunction, row_count: int, seed: int
) -> Episode:
    """The initial state and the noise depend on `seed` alone, so equal seeds give paired episodes."""
    generator = np.random.default_rng(seed)
    x = torch.from_numpy(plant.nominal.draw_initial_state(generator))[None, None]
    process_noise = torch.from_numpy(generator.standard_normal((row_count, x.shape[-1])))
    sensor_noise = torch.from_numpy(generator.standard_normal((row_count, controller.filter.shape.outputs)))
    state, dt = controller.start(torch.Generator().manual_seed(seed)), x.new_full((1, 1, 1), plant.nominal.dt)
    u, rows, is_fallback = torch.from_numpy(state.previous_input)[None, None], [], []
    for row in range(row_count):
        system = plant.changed if row >= plant.change_at else plant.nominal
        outputs = system.decode(x, u)
        readings = outputs + system.sensor_noise().sqrt() * sensor_noise[row]
        state, next_input = controller.step(state, readings[0, 0].numpy())
        u = torch.from_numpy(next_input)[None, None]
        rows.append((x, outputs, readings, u))
        is_fallback.append(state.status != "ok")
        transition = system.transition(x, u, dt)
        x = transition.mean + transition.batched_covariance.sqrt() * process_noise[row]
        require(x.isfinite().all(), f"the simulation diverged at row {row}; use a smaller data.dt or task.drift")
    states, outputs, readings, inputs = (torch.cat(values, 1) for values in zip(*rows, strict=True))
    rewards = -compute_cost(states, outputs, inputs)
    return Episode(states[0].numpy(), readings[0].numpy(), inputs[0].numpy(), rewards[0].numpy(), np.array(is_fallback))


def evaluate_drift_claim(
    nominal_returns: np.ndarray,
    drifted_returns: np.ndarray,
    adaptive_returns: np.ndarray,
    min_fraction: float,
    confidence: float,
) -> Claim:
    """The returns [seeds] are the baseline's without and with the drift, and those of `adaptive` with it."""
    losses, gains = nominal_returns - drifted_returns, adaptive_returns - drifted_returns
    estimate = compute_bootstrap_interval(lambda gain, loss: gain.mean() / loss.mean(), confidence, gains, losses)
    loss_estimate = compute_bootstrap_interval(np.mean, confidence, losses)
    rule = f"adaptive recovers more than {min_fraction:.0%} of the return that the baseline loses to the largest drift"
    claim = build_claim(estimate, rule, above=min_fraction, baseline_loss=loss_estimate._asdict())
    # Without a loss there is nothing to recover, and the ratio has no meaning.
    return claim if loss_estimate.low > 0 else claim | INCONCLUSIVE


def evaluate_risk_claim(
    crossing_fractions: np.ndarray, unbounded_fractions: np.ndarray, risk: float, tolerance: float, confidence: float
) -> Claim:
    """The fractions [seeds] of rows beyond the bound are those of a controller with and without that bound."""
    estimate = compute_bootstrap_interval(np.mean, confidence, crossing_fractions)
    control = compute_bootstrap_interval(np.mean, confidence, unbounded_fractions)
    limit = risk + tolerance
    rule = f"at a risk of {risk:.0%}, fewer than {limit:.0%} of the readings cross the bound, and more do without it"
    claim = build_claim(estimate, rule, below=limit, without_bound=control._asdict())
    return claim if control.low > limit else apply_conditions(claim, INCONCLUSIVE)
