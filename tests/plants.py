"""Simulated logs of plants under feedback, with dead time."""

import numpy as np
import torch

import latentdrift as ld

# The first-order paths [output, input] of the plant with two loops.
TWO_LOOP_GAINS = np.array([[1, 0.5], [-0.4, 1]])
TWO_LOOP_POLES = np.array([[0.9, 0.93], [0.85, 0.92]])
TWO_LOOP_DELAYS = np.array([[3, 8], [6, 12]])


def simulate_loop(set_points, pole, proportional_gain, integral_gain=0.0, noise_std=0.02, seed=0):
    """`x' = pole x + 0.1 u + w`, where a PI controller computes u[k] from y[k]."""
    random, state, integral, rows = np.random.default_rng(seed), 0.0, 0.0, []
    for set_point in set_points:
        y = state + random.normal(0, noise_std)
        integral += integral_gain * (set_point - y)
        u = proportional_gain * (set_point - y) + integral
        rows.append((y, u))
        state = pole * state + 0.1 * u + random.normal(0, 2 * noise_std)
    return ld.Series.from_arrays(*np.transpose(rows))


def simulate_two_loops(row_count, seed=0):
    """Two coupled PI loops, with a slow disturbance on each output."""
    random = np.random.default_rng(seed)
    set_points = np.column_stack([random.uniform(-1, 1, row_count).repeat(hold)[:row_count] for hold in (90, 130)])
    inputs, outputs = np.zeros((2, row_count, 2))
    states, integrals, disturbances = np.zeros((2, 2)), np.zeros(2), np.zeros(2)
    for row in range(row_count):
        disturbances = 0.98 * disturbances + random.normal(0, 0.01, 2)
        outputs[row] = states.sum(1) + disturbances + random.normal(0, 0.02, 2)
        errors = set_points[row] - outputs[row]
        integrals += [0.06, 0.03] * errors
        inputs[row] = [0.7, 0.4] * errors + integrals
        delayed_inputs = inputs[row - TWO_LOOP_DELAYS, [0, 1]]  # the rows before the first are still 0
        states = TWO_LOOP_POLES * states + (1 - TWO_LOOP_POLES) * TWO_LOOP_GAINS * delayed_inputs
    return ld.Series.from_arrays(outputs, inputs)


def simulate_open_loop(row_count, pole=0.8, delay=0, feedthrough=0.0, hold=15, noise_std=0.02, seed=0):
    """A first-order plant of unit gain, whose random input changes every `hold` rows."""
    random = np.random.default_rng(seed)
    inputs, states = random.uniform(-1, 1, row_count).repeat(hold)[:row_count], np.zeros(row_count)
    for row in range(delay, row_count - 1):
        states[row + 1] = pole * states[row] + (1 - pole) * inputs[row - delay]
    return ld.Series.from_arrays(states + feedthrough * inputs + random.normal(0, noise_std, row_count), inputs)


@torch.no_grad()
def compute_step_response(model, length, input_index=0, step_ratio=1.0):
    """Return [length, M], scaled to a unit step, from a small step of one input."""
    x = model.prior().mean.repeat(2, 1, 1)
    u = model.input_moments[0].to(x).repeat(2, 1, 1)
    u[1, 0, input_index] += 0.1
    responses = []
    for _ in range(length):
        responses.append(model.decode(x, u).diff(dim=0)[0, 0] / 0.1)
        x = model.transition(x, u, x.new_full((2, 1, 1), step_ratio * model.dt)).mean
    return torch.stack(responses).numpy()
