"""Express one output's Box–Jenkins model as a sum of state-space blocks."""

from math import floor
from typing import NamedTuple

import numpy as np

from latentdrift.models.delay import Tap
from latentdrift.training.neural.box_jenkins.parameters import OutputModel, Path, discretise_rates
from latentdrift.training.neural.box_jenkins.regression import OutputLog

_MIN_SENSOR_VARIANCE = 1e-14
_MIN_GAIN = 1e-6
_LOAD_DECAY_RATE = 1e-5
_MIN_LOAD_RATE, _TREND_RATE = 1e-4, 0.01  # of the lag through which a load acts
_LOAD_PRIOR_FACTOR = 2.0  # on the covariance in the log, as the load of another log differs


class PathBlock(NamedTuple):
    """`x' = A x + b Σ weight × tap`, which adds `c x` to the output."""

    A: np.ndarray
    b: np.ndarray
    c: np.ndarray
    tap_weights: dict[Tap, float]
    states: np.ndarray  # [order, rows]


class NoiseBlock(NamedTuple):
    """`x' = A x + N(0, Q)`, which adds `c x` to the output."""

    A: np.ndarray
    c: np.ndarray
    Q: np.ndarray
    prior_covariance: np.ndarray


class OutputBlocks(NamedTuple):
    paths: list[PathBlock]
    noises: list[NoiseBlock]
    static_weights: np.ndarray  # of the inputs with feedthrough, and of a constant
    sensor_variance: float
    residuals: np.ndarray  # [rows], the part of the output that `noises` and the sensor noise explain


def build_blocks(log: OutputLog, model: OutputModel) -> OutputBlocks:
    regression = log.regress(model)
    sizes = [*(len(path.read_states) for path in model.paths), len(log.static_columns)]
    *path_weights, static_weights, load_weights = np.split(regression.weights, np.cumsum(sizes))
    paths = [
        _build_path_block(log, index, path, weights)
        for index, (path, weights) in enumerate(zip(model.paths, path_weights, strict=True))
    ]
    sensor_variance = float(np.mean(regression.innovations**2)) + _MIN_SENSOR_VARIANCE
    A = discretise_rates(model.disturbance.log_rates)[0]
    c, identity = np.sqrt(sensor_variance) * np.sinh(model.disturbance.arcsinh_weights), np.eye(len(A))
    noises = [NoiseBlock(A, c, identity - A @ A.T, identity)]
    load = load_weights @ np.reshape(log.simulate_loads(model), (-1, len(log.output)))
    static_weights[-1] += load.mean()
    if model.has_load_changes:
        noises.append(_build_load_block(model, load))
    transient = log.simulate_transient(model, regression)
    response = transient + sum(path.c @ path.states for path in paths) + static_weights @ log.static_columns
    paths = _shift_states(paths, np.nan_to_num(transient, nan=np.nanmean(transient)))
    return OutputBlocks(paths, noises, static_weights, sensor_variance, log.output - response)


def _build_path_block(log: OutputLog, input_index: int, path: Path, weights: np.ndarray) -> PathBlock:
    (A, b), lag, fraction = discretise_rates(path.log_rates), floor(path.delay), path.delay % 1
    tap_weights = {Tap(input_index, lag): 1 - fraction, Tap(input_index, lag + 1): fraction}
    tap_weights = {tap: weight for tap, weight in tap_weights.items() if weight and path.log_rates}
    return PathBlock(
        A, b, np.pad(weights, (len(b) - len(weights), 0)), tap_weights, log.simulate_path(input_index, path)[2]
    )


def _build_load_block(model: OutputModel, load: np.ndarray) -> NoiseBlock:
    """The load will change again at unknown times, so it becomes a random walk that acts through a lag.

    An integrating plant has a very slow lag, so there the random walk sets the output's slope.
    """
    log_rate = max((step.log_rate for step in model.load_steps), default=np.log(_TREND_RATE))
    rate = max(-np.expm1(-np.exp(log_rate)), _MIN_LOAD_RATE)
    states = np.array([load[:-1] + np.diff(load) / rate, load[:-1]]) - load.mean()
    scales = np.abs(states).max(1) + _MIN_GAIN
    states /= scales[:, None]
    coupling = rate * scales[0] / scales[1]
    A = np.array([[1 - _LOAD_DECAY_RATE, 0], [coupling, 1 - rate]])
    variance = np.ptp(states[0]) ** 2 / len(load)
    Q = np.diag([variance, coupling**2 * variance])
    return NoiseBlock(A, np.array([0, scales[1]]), Q, _LOAD_PRIOR_FACTOR * states @ states.T / len(load))


def _shift_states(paths: list[PathBlock], output_shifts: np.ndarray) -> list[PathBlock]:
    """Add the steady states of the smallest constant inputs that shift the output by `output_shifts` [rows].

    The states were simulated from rest, so they lack the initial transient, which persists in an integrator.
    """
    steady_states = [np.linalg.solve(np.eye(len(path.b)) - path.A, path.b) for path in paths]
    gains = np.array([path.c @ state for path, state in zip(paths, steady_states, strict=True)])
    input_shifts = np.outer(gains, output_shifts) / (gains @ gains + _MIN_GAIN**2)
    return [
        path._replace(states=path.states + shift * state[:, None])
        for path, shift, state in zip(paths, input_shifts, steady_states, strict=True)
    ]
