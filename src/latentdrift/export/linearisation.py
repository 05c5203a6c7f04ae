"""Linearise a model around an operating point, and find an equilibrium to use as that point."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
lazy from scipy.optimize import least_squares
lazy from scipy.signal import StateSpace

from latentdrift.errors import LatentDriftError, require
from latentdrift.models.base import StateSpaceModel

_MAX_SOLVER_EVALUATION_COUNT = 50
_EQUILIBRIUM_TOLERANCE = 1e-8  # on the change in one step, relative to each state's scale


class Linearisation(NamedTuple):
    """`x[k+1] − next_state = A (x[k] − state) + B (u[k] − inputs)`, and `y[k] − outputs` likewise with C and D."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray
    Q: np.ndarray  # [D, D], the covariance of one step's process noise
    dt: float
    state: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    next_state: np.ndarray  # equals `state` at an equilibrium


def linearize_model(model: StateSpaceModel, state: ArrayLike, inputs: ArrayLike | None = None) -> StateSpace:
    """Return the discrete-time system of the deviations from `state` [D] and `inputs` [U], with the step `model.dt`."""
    linearisation = compute_linearisation(copy_as_float64(model), state, [] if inputs is None else inputs)
    return StateSpace(linearisation.A, linearisation.B, linearisation.C, linearisation.D, dt=linearisation.dt)


def copy_as_float64(model: StateSpaceModel) -> StateSpaceModel:
    """Return a copy on the CPU, in evaluation mode, as the other functions of this package expect it."""
    return copy.deepcopy(model).to("cpu", torch.float64).eval().requires_grad_(False)


def compute_state_scale(model: StateSpaceModel) -> np.ndarray:
    """Return each state's prior standard deviation or, where that is zero, its magnitude or 1."""
    prior = model.prior()
    std = np.sqrt(_convert_to_matrix(prior.batched_covariance[0, 0]).diagonal())
    magnitude = np.abs(prior.mean.numpy(force=True))
    return np.select([std > 0, magnitude > 0], [std, magnitude], 1.0)


@torch.enable_grad()
def compute_linearisation(model: StateSpaceModel, state: ArrayLike, inputs: ArrayLike) -> Linearisation:
    state_count, output_count = len(model.prior().mean), len(model.sensor_noise())
    state = _convert_to_vector("state", state, state_count)
    inputs = _convert_to_vector("inputs", inputs, model.inputs)

    # One copy of the point for each row of the Jacobian gives all rows in one backward pass.
    row_count = state_count + output_count
    points = torch.from_numpy(np.append(state, inputs)).repeat(row_count, 1, 1).requires_grad_()
    x, u = points[..., :state_count], points[..., state_count:]
    try:
        transition = model.transition(x.clone(), u.clone(), points.new_full((row_count, 1, 1), model.dt))
        values = torch.cat([transition.mean, model.decode(x.clone(), u.clone())], -1)[:, 0]
        (gradients,) = torch.autograd.grad(values.trace(), points)
    except RuntimeError as error:
        raise LatentDriftError(f"{type(model).__name__} cannot be differentiated: {error}") from error
    require(gradients.isfinite().all(), "the model's derivatives are not finite at the operating point")

    state_rows, output_rows = np.split(gradients[:, 0].numpy(), [state_count])
    next_state, outputs = np.split(values[0].numpy(force=True), [state_count])
    return Linearisation(
        A=state_rows[:, :state_count],
        B=state_rows[:, state_count:],
        C=output_rows[:, :state_count],
        D=output_rows[:, state_count:],
        Q=_convert_to_matrix(transition.batched_covariance[0, 0]),
        dt=float(model.dt),
        state=state,
        inputs=inputs,
        outputs=outputs,
        next_state=next_state,
    )


def find_equilibrium(model: StateSpaceModel, inputs: np.ndarray) -> Linearisation | None:
    """Search from the prior's mean for a state that constant `inputs` maintain, or return None.

    A state that nothing changes, such as a parameter or a disturbance, keeps its prior mean.
    """
    start = compute_linearisation(model, model.prior().mean.numpy(force=True), inputs)
    scale, identity = compute_state_scale(model), np.eye(len(start.state))
    is_free = np.hstack([start.A - identity, start.B]).any(1)

    def linearise_at(offsets: np.ndarray) -> Linearisation:
        state = start.state.copy()
        state[is_free] += offsets * scale[is_free]
        return compute_linearisation(model, state, inputs)

    def compute_residuals(point: Linearisation) -> np.ndarray:
        return (point.next_state - point.state) / scale

    point = start
    if is_free.any() and compute_residuals(start).any():
        solution = least_squares(
            lambda offsets: compute_residuals(linearise_at(offsets)),
            np.zeros(is_free.sum()),
            lambda offsets: ((linearise_at(offsets).A - identity) * scale / scale[:, None])[:, is_free],
            method="lm",
            xtol=1e-13,
            ftol=1e-13,
            max_nfev=_MAX_SOLVER_EVALUATION_COUNT,
        )
        point = linearise_at(solution.x)
    return point if np.abs(compute_residuals(point)).max() < _EQUILIBRIUM_TOLERANCE else None


class OperatingPoint(NamedTuple):
    linearisation: Linearisation
    description: str  # completes "Linearised around …"


def select_operating_point(model: StateSpaceModel, inputs: np.ndarray, ranges: np.ndarray | None) -> OperatingPoint:
    """Use the equilibrium of `inputs`, or the prior's mean if there is none near the training `ranges` [2, M + U].

    A plant that integrates has no equilibrium, and its model has a spurious one far from the data.
    """
    equilibrium = find_equilibrium(model, inputs)
    if equilibrium is not None and ranges is not None:
        minimum, maximum = ranges[:, : len(equilibrium.outputs)]
        distances = np.abs(equilibrium.outputs - (minimum + maximum) / 2)
        if ((distances > maximum - minimum) & (maximum > minimum)).any():
            equilibrium = None
    if equilibrium is not None:
        return OperatingPoint(equilibrium, "an equilibrium")
    linearisation = compute_linearisation(model, model.prior().mean.numpy(force=True), inputs)
    return OperatingPoint(linearisation, "the mean state, since no equilibrium was found near it")


def _convert_to_vector(name: str, values: ArrayLike, size: int) -> np.ndarray:
    vector = np.array(values.numpy(force=True) if isinstance(values, torch.Tensor) else values, float).ravel()
    require(len(vector) == size, f"{name} has {len(vector)} values; expected {size}")
    require(np.isfinite(vector).all(), f"{name} is not finite")
    return vector


def _convert_to_matrix(covariance: torch.Tensor) -> np.ndarray:
    return (covariance.diag() if covariance.ndim == 1 else covariance).numpy(force=True)
