"""Simulate trajectories from any model."""

from dataclasses import replace

import numpy as np
import torch

from latentdrift import limits
from latentdrift.backend import RandomSource, RandomStream, draw_trajectory_keys
from latentdrift.distributions import Gaussian
from latentdrift.errors import require, require_between
from latentdrift.models.base import StateSpaceModel, check_model
from latentdrift.models.observations import draw_observations
from latentdrift.models.rollout import Disturbance, simulate_states
from latentdrift.series import Series
from latentdrift.systems.base import System
from latentdrift.systems.controlled import ControlledSystem


def require_simulation_size(trajectories: int, steps: int, columns: int) -> None:
    require_between("data.trajectories", trajectories, 1)
    require_between("data.steps", steps, 1)
    require(
        trajectories * steps <= min(limits.ROWS, limits.CELLS // columns),
        f"data.trajectories × data.steps is {trajectories * steps:,} rows of {columns} columns; "
        f"the limits are {limits.ROWS:,} rows and {limits.CELLS:,} cells",
    )


@torch.no_grad()
def simulate(
    model: StateSpaceModel,
    trajectories: int,
    steps: int,
    generator: torch.Generator,
    *,
    inputs: np.ndarray | None = None,
    observe_every: int = 1,
    disturbance: Disturbance | None = None,
    backend: str = "auto",
) -> Series:
    """Return `steps` rows of each trajectory, `observe_every` model steps apart, under inputs [trajectories, steps, U].

    The random numbers do not depend on the disturbance, so equal seeds give paired runs. Without `inputs`, a
    `ControlledSystem` draws random ones.
    """
    shape = check_model(model)
    require_simulation_size(trajectories, steps, shape.states + shape.outputs)
    require_between("data.observe_every", observe_every, 1, limits.GAP_STEPS)
    expected_shape = (trajectories, steps, model.inputs)
    if inputs is None and isinstance(model, ControlledSystem):
        inputs = model.draw_inputs(trajectories, steps, generator)
    inputs = np.empty((trajectories, steps, 0)) if inputs is None else inputs
    require(
        inputs.shape == expected_shape, f"the inputs have shape {list(inputs.shape)}; expected {list(expected_shape)}"
    )

    keys, prior = draw_trajectory_keys(generator, 1), model.prior()
    x = prior.mean.expand(1, trajectories, -1)
    if isinstance(model, System) and model.settings.x0_mean is None:
        x = model.draw_attractor_states(trajectories, generator)[None]
    else:
        x = Gaussian.from_batched(x, prior.batched_covariance).draw_sample(RandomSource(keys, 0))
    later_states = simulate_states(model, x, inputs[:, :-1], keys, observe_every, disturbance, backend)
    states = torch.cat([x.transpose(0, 1), later_states], 1)
    require(states.isfinite().all(), "the simulation diverged; use a smaller data.dt or a smaller perturbation")

    outputs = model.decode(states.clone(), torch.tensor(inputs).to(x))
    distribution = Gaussian.from_batched(outputs.reshape(1, -1, shape.outputs), model.sensor_noise()[None, None])
    observations = distribution.draw_sample(RandomSource(keys, 0), RandomStream.SENSORS).reshape(outputs.shape)
    if model.has_observation_distribution:
        observations = draw_observations(model, states.clone(), torch.tensor(inputs).to(x), int(keys[0]))
    arrays = observations.numpy(force=True), inputs, states.numpy(force=True)
    return add_time_labels(Series.from_arrays(*arrays, dt=model.dt * observe_every))


def add_time_labels(series: Series) -> Series:
    """Give an evenly spaced series the `trajectory` and `time` columns of a file."""
    time = np.round(series.position * series.dt, 12)
    labels = {"trajectory": series.trajectory, "time": time}
    return replace(series, labels=labels, time_columns=["time"], group_columns=["trajectory"])
