"""Poles, static gains and step responses of a linearisation."""

from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import eig

from latentdrift.export.linearisation import Linearisation

_SETTLING_TIME_CONSTANT_COUNT = 5
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 20, 20_000
_MAX_RESPONSE_VALUE_COUNT = 4_000_000  # bounds the steps times the entries of C
_MAX_GROWTH = 20.0  # of an unstable mode over a step response
_UNIT_CIRCLE_TOLERANCE = 1e-9
_MAX_INTEGRATOR_RATE = 0.01  # of a pole's distance from 1
_MIN_EIGENVECTOR_OVERLAP = 1e-6  # of the left and right ones; it is 0 for a double integrator
_FIRST_ORDER_TIMES = (1 / 3, 1.0)  # in time constants; a first-order response is at 28% and 63% of its gain then


class StepResponses(NamedTuple):
    """The change of each output after a unit step of each input at time 0."""

    times: np.ndarray  # [steps]
    values: np.ndarray  # [steps, M, U]
    noise_std: np.ndarray  # [steps, M]: the process noise that accumulates since time 0
    gains: np.ndarray  # [M, U]; NaN where the response does not settle


class FirstOrderFit(NamedTuple):
    time_constant: float
    dead_time: float


class Poles(NamedTuple):
    values: np.ndarray  # in discrete time, the slowest first and one of each conjugate pair
    is_driven: np.ndarray  # false for a pole of the states that no input reaches, such as a disturbance


def compute_poles(system: Linearisation) -> Poles:
    """The driven states do not affect the others, so the poles of A are those of its two diagonal blocks."""
    is_driven = _find_dependent_states(system.A, system.B.any(1))
    blocks = [system.A[np.ix_(mask, mask)] for mask in (is_driven, ~is_driven)]
    values = np.concatenate([np.linalg.eigvals(block) for block in blocks]).astype(complex)
    indices = np.argsort(-np.abs(values))
    indices = indices[values[indices].imag >= 0]
    return Poles(values[indices], indices < is_driven.sum())


def compute_step_responses(system: Linearisation) -> StepResponses:
    """Simulate until the slowest mode that an input drives has settled."""
    is_driven = _find_dependent_states(system.A, system.B.any(1))
    radius = np.abs(np.linalg.eigvals(system.A[np.ix_(is_driven, is_driven)])).max(initial=0)
    rate = max(abs(np.log(max(radius, 1e-3))), _UNIT_CIRCLE_TOLERANCE)
    step_count = (_SETTLING_TIME_CONSTANT_COUNT if radius < 1 else np.log(_MAX_GROWTH)) / rate + is_driven.sum()
    step_count = int(max(min(step_count, _MAX_STEP_COUNT, _MAX_RESPONSE_VALUE_COUNT / system.C.size), _MIN_STEP_COUNT))

    with np.errstate(over="ignore", invalid="ignore"):  # an unstable mode that no input drives may overflow
        output_maps, power = system.C[None], system.A  # C Aᵏ for each k, by repeated doubling
        while len(output_maps) < step_count:
            output_maps, power = np.concatenate([output_maps, output_maps @ power]), power @ power
        output_maps = output_maps[:step_count]
        values = np.cumulative_sum(output_maps @ system.B, axis=0, include_initial=True) + system.D
        variance_increments = ((output_maps @ system.Q) * output_maps).sum(-1)
        noise_std = np.sqrt(np.cumulative_sum(variance_increments, axis=0, include_initial=True).clip(0))
    return StepResponses(np.arange(step_count + 1) * system.dt, values, noise_std, compute_static_gains(system))


def compute_static_gains(system: Linearisation) -> np.ndarray:
    """Return the gains [M, U], with NaN where a state between the input and the output is not stable."""
    gains = system.D.copy()
    driven_masks = [_find_dependent_states(system.A, column != 0) for column in system.B.T]
    observed_masks = [_find_dependent_states(system.A.T, row != 0) for row in system.C]
    steady_states: dict[bytes, np.ndarray] = {}  # by mask; in a dense model all pairs share one
    for output_index, input_index in np.ndindex(gains.shape):
        mask = driven_masks[input_index] & observed_masks[output_index]
        if mask.tobytes() not in steady_states:
            steady_states[mask.tobytes()] = _compute_steady_state(system.A[np.ix_(mask, mask)], system.B[mask])
        steady_state = steady_states[mask.tobytes()][:, input_index]
        gains[output_index, input_index] += system.C[output_index, mask] @ steady_state
    return gains


def compute_integrator_slopes(system: Linearisation, max_gains: np.ndarray) -> np.ndarray:
    """Return each output's rate of change [M, U] for a unit change of an input that it integrates, and else NaN.

    An estimated pole is not exactly 1, so a slow mode also integrates if its gain exceeds `max_gains` [M, U].
    """
    no_slopes, is_driven = np.full_like(system.D, np.nan), _find_dependent_states(system.A, system.B.any(1))
    if not is_driven.any():
        return no_slopes
    poles, left, right = eig(system.A[np.ix_(is_driven, is_driven)], left=True)
    is_slow = np.abs(1 - poles) < _MAX_INTEGRATOR_RATE
    left, right, rates = left[:, is_slow].conj().T, right[:, is_slow], np.abs(1 - poles[is_slow])[:, None, None]
    has_simple_poles = (np.linalg.svdvals(left @ right) > _MIN_EIGENVECTOR_OVERLAP).all()
    if not has_simple_poles or (np.abs(poles[~is_slow]) > 1).any():
        return no_slopes
    input_weights = np.linalg.solve(left @ right, left @ system.B[is_driven])
    residues = np.einsum("mk,ku->kmu", system.C[:, is_driven] @ right, input_weights)
    is_integrator = (rates < _UNIT_CIRCLE_TOLERANCE) | (np.abs(residues) / max_gains > rates)
    is_unbounded = ~(np.abs(compute_static_gains(system)) <= max_gains)  # the gains of close poles may cancel
    slopes = (residues * is_integrator).sum(0).real / system.dt
    return np.where(is_unbounded & (slopes != 0), slopes, np.nan)


def fit_first_order(times: np.ndarray, response: np.ndarray, gain: float) -> FirstOrderFit:
    """Return the first-order lag with a dead time that reaches 28% and 63% of `gain` when `response` first does."""
    if not abs(gain) > 0:
        return FirstOrderFit(np.nan, np.nan)
    fractions = response / gain
    crossing_times = []
    for level in -np.expm1(np.negative(_FIRST_ORDER_TIMES)):
        if not (fractions >= level).any():
            return FirstOrderFit(np.nan, np.nan)
        index = int(np.argmax(fractions >= level))
        neighbours = slice(max(index - 1, 0), index + 1)
        crossing_times.append(np.interp(level, fractions[neighbours], times[neighbours]))
    time_constant = min(np.ptp(crossing_times) / np.ptp(_FIRST_ORDER_TIMES), crossing_times[1])
    return FirstOrderFit(time_constant, crossing_times[1] - time_constant)


def _compute_steady_state(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    if np.abs(np.linalg.eigvals(A)).max(initial=0) > 1 - _UNIT_CIRCLE_TOLERANCE:
        return np.full_like(B, np.nan)
    return np.linalg.solve(np.eye(len(A)) - A, B)


def _find_dependent_states(A: np.ndarray, is_source: np.ndarray) -> np.ndarray:
    """Return a mask of the source states and of those that depend on one through nonzero entries of `A`."""
    is_dependent, is_new = is_source, is_source
    while is_new.any():
        is_new = A[:, is_new].any(1) & ~is_dependent
        is_dependent = is_dependent | is_new
    return is_dependent
