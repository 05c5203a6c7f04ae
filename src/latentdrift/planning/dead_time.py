"""Measure a model's dead times from its step responses."""

import numpy as np
import torch

from latentdrift.backend import convert_to_numpy
from latentdrift.models.bound import BoundModel
from latentdrift.models.calls import ModelCalls
from latentdrift.ops.linalg import get_diagonal
from latentdrift.planning.problem import Bounds

UNBOUNDED_INPUT_STDS = 3.0  # stand in for half the range of an unbounded input
_RESPONSE_THRESHOLD = 2.0  # sensor noise standard deviations. A learned model only approximates a pure delay
_MAX_ROW_COUNT = 200  # of a step response


@torch.no_grad()
def compute_dead_times(calls: ModelCalls, input_bounds: Bounds, measured_indices: list[int]) -> np.ndarray:
    """Return [U, M]: the rows, beyond the one of any transition, before a step in an input changes an output.

    The steps go from the inputs' mean to each bound. The entry is NaN if the output does not respond, or if it
    responds only after each input and each output already has a dead time.
    """
    means, variances = convert_to_numpy(calls.input_moments[:2]).astype(float)
    base_input, input_count = means.clip(*input_bounds), len(means)
    default_bounds = base_input + UNBOUNDED_INPUT_STDS * np.sqrt(variances) * [[-1], [1]]
    steps = np.where(np.isfinite(input_bounds), input_bounds, default_bounds) - base_input
    steps[:, measured_indices] = 0
    like = calls.reference_state
    inputs = like.new_tensor(base_input + np.vstack([0 * base_input, *map(np.diag, steps)]))[None]
    states, dt = like.expand(1, inputs.shape[1], -1), like.new_full((1, 1, 1), calls.model.dt)
    thresholds = _RESPONSE_THRESHOLD * convert_to_numpy(get_diagonal(calls.sensors.noise).sqrt()).ravel()

    dead_times, model = np.full((input_count, len(thresholds)), np.nan), BoundModel.bind_parameters(calls, {}, states)
    with calls.ignore_own_changes():
        for row in range(_MAX_ROW_COUNT):
            outputs = convert_to_numpy(model.decode(states, inputs))[0]
            if not np.isfinite(outputs).all():
                break
            has_changed = (np.abs(outputs[1:] - outputs[0]) > thresholds).reshape(2, input_count, -1).any(0)
            dead_times[has_changed & np.isnan(dead_times)] = max(row - 1, 0)
            is_known = np.isfinite(dead_times[steps.any(0)])
            if is_known.any(0).all() and is_known.any(1).all():
                break
            states, _ = model.compute_transition(states, inputs, dt)
    return dead_times


def describe_short_horizon(setting_name: str, horizon: int, dead_time: float) -> str | None:
    """Return a warning if no row of a plan responds to its first input."""
    if not horizon <= dead_time + 1:
        return None
    return (
        f"{setting_name}={horizon} is too short for the model's dead time of {dead_time:.0f} rows, in which no input "
        f"changes the output by more than its sensor noise; set {setting_name} well above {dead_time + 1:.0f}."
    )
