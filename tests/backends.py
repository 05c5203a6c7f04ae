"""Run functions through a scan, to compare the backends."""

import logging

import numpy as np
import torch
from conftest import create_generator
from torch.testing import assert_close

import latentdrift as ld
from latentdrift.backend import Backend, Carry, Schedule, draw_trajectory_keys, map_leaves
from latentdrift.backend.eager import EagerExecutor
from latentdrift.backend.trees import iterate_leaves


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def draw_normal(*shape):
    return torch.randn(*shape, generator=create_generator(sum(shape)))


def simulate_irregular_series(model):
    """Three trajectories with missing observations, an outlier, a gap and a fractional step."""
    series = ld.simulate(model, 3, 10, create_generator())
    series.outputs[[3, 14], 0], series.outputs[5], series.outputs[26, 1] = np.nan, np.nan, 99
    series.dt[7], series.dt[18] = 3 * model.dt, 1.5 * model.dt
    return series


@torch.no_grad()
def run_scan(backend, step, carry, inputs, *, parameters=None, lengths=None, reverse=False):
    """Return the last carry, the outputs and the scan. `inputs` is a tensor [T, B, 1 or N, …]."""
    step_count, batch_size = inputs.shape[:2]
    particle_count = max(inputs.shape[2], *(tensor.shape[1] for tensor in iterate_leaves(carry)))
    scan = Backend(backend, inputs).create_scan(step, particle_count)
    lengths = np.full(batch_size, step_count) if lengths is None else np.array(lengths)
    step_numbers = np.arange(step_count)[:, None].repeat(batch_size, 1)
    schedule = Schedule(draw_trajectory_keys(create_generator(), batch_size), step_numbers, lengths)
    last_carry, outputs = scan.run_steps(parameters or {}, Carry(carry), inputs, schedule, reverse=reverse)
    assert isinstance(scan.executor, EagerExecutor) == (backend == "eager")
    return last_carry.value, map_leaves(torch.as_tensor, outputs), scan


def evaluate_function(backend, function, *arguments):
    """Return `function(*arguments, rng)` from one step."""
    inputs = arguments[0].new_zeros(1, len(arguments[0]), 1, 1)
    _, outputs, _ = run_scan(backend, lambda _, carry, __, rng: (carry, function(*carry, rng)), arguments, inputs)
    return map_leaves(lambda values: values[0], outputs)


def assert_equals_eager(function, *arguments, backend="numba", rtol=1e-4, atol=1e-4):
    actual, expected = (
        evaluate_function(name, lambda *values: function(*values[:-1]), *arguments) for name in (backend, "eager")
    )
    assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True, check_dtype=False)
