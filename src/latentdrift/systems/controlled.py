"""A simulator with bounded inputs and a control objective."""

from abc import abstractmethod
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from latentdrift.distributions import Gaussian
from latentdrift.models.base import StateSpaceModel
from latentdrift.settings.controlled_systems import ControlledSettings


class ControlledSystem(StateSpaceModel):
    """A subclass supplies the dynamics, the input bounds and the cost."""

    Settings: ClassVar[type[ControlledSettings]] = ControlledSettings
    pure = True
    observed: ClassVar[tuple[int, ...]]  # the indices of the states that the sensors read
    noise_factors: ClassVar[tuple[float, ...]]  # multiply `process_noise`, for each state
    initial_mean: ClassVar[tuple[float, ...]]
    initial_std: ClassVar[tuple[float, ...]]
    mean_hold_length: ClassVar[int]  # rows for which a random input stays constant
    change_weight: ClassVar[float] = 0.0  # a controller's penalty on an input's squared change between two rows
    selection: Tensor
    diffusion: Tensor

    def __init__(self, **options: Any) -> None:
        self.settings = self.Settings(**options)
        super().__init__(len(self.input_bounds[0]), self.settings.dt)
        self.double()
        identity = torch.eye(len(self.initial_mean), dtype=torch.float64)
        self.register_buffer("selection", identity[list(self.observed)])
        self.register_buffer("diffusion", identity.new_tensor(self.noise_factors) * self.settings.process_noise)

    @property
    def arguments(self) -> dict[str, Any]:
        return asdict(self.settings)

    @property
    @abstractmethod
    def input_bounds(self) -> tuple[list[float], list[float]]:
        """The lower and the upper limit of each input."""

    @abstractmethod
    def advance_state(self, x: Tensor, u: Tensor, dt: Tensor) -> Tensor:
        """The mean of the next state."""

    @abstractmethod
    def compute_output_cost(self, y: Tensor, u: Tensor) -> Tensor:
        """The terms [B, N] of the running cost that a model with learned states can evaluate too."""

    def compute_cost(self, x: Tensor, y: Tensor, u: Tensor) -> Tensor:
        """The running cost [B, N]. Its negative sum over an episode is the return."""
        return self.compute_output_cost(y, u)

    def transition(self, x: Tensor, u: Tensor, dt: Tensor) -> Gaussian:
        return Gaussian(self.advance_state(x, u, dt), self.diffusion * dt)

    def decode(self, x: Tensor, u: Tensor) -> Tensor:
        return x @ self.selection.T

    def sensor_matrix(self) -> Tensor:
        return self.selection

    def sensor_noise(self) -> Tensor:
        return self.diffusion.new_full((len(self.observed),), self.settings.sensor_noise)

    def prior(self) -> Gaussian:
        return Gaussian(self.diffusion.new_tensor(self.initial_mean), self.diffusion.new_tensor(self.initial_std) ** 2)

    def draw_initial_state(self, generator: np.random.Generator) -> np.ndarray:
        """Return the state [D] that an episode starts in."""
        return generator.normal(self.initial_mean, self.initial_std)

    def draw_inputs(self, trajectory_count: int, row_count: int, generator: torch.Generator) -> np.ndarray:
        """Return [trajectories, rows, U]: levels that are uniform within the bounds, held for random durations."""
        shape = trajectory_count, row_count, self.inputs
        fractions = torch.rand(shape, generator=generator, dtype=torch.float64)
        is_new_level = torch.rand(shape, generator=generator) < 1 / self.mean_hold_length
        level_rows = (is_new_level * torch.arange(row_count)[:, None]).cummax(1).values
        low, high = np.array(self.input_bounds)
        return low + (high - low) * fractions.gather(1, level_rows).numpy()
