"""A continuous-time system with known equations, additive noise and a choice of sensors."""

from abc import abstractmethod
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend import draw_trajectory_keys
from latentdrift.distributions import Gaussian
from latentdrift.errors import require
from latentdrift.models.base import StateSpaceModel
from latentdrift.models.rollout import simulate_states
from latentdrift.ops.calculus import step_runge_kutta
from latentdrift.ops.linalg import matvec
from latentdrift.settings.systems import SystemSettings

_SPIN_UP_TIME = 20.0
_ATTRACTOR_SAMPLE_COUNT = 1024


class System(StateSpaceModel):
    """`dx = drift(x) dt + √Q dW`, stepped by Runge–Kutta. A subclass supplies `size` and `drift`."""

    Settings: ClassVar[type[SystemSettings]] = SystemSettings
    parameter: ClassVar[str | None] = None  # the setting that a `parameter` perturbation changes
    constants: ClassVar[tuple[str, ...]] = ()  # settings that are also buffers of the same name, so they can be fitted
    has_stationary_prior = pure = True
    selection: Tensor
    diffusion: Tensor  # [1, 1, D], the diagonal of Q
    sensor_variance: Tensor  # the setting `sensor_noise`

    def __init__(self, **options: Any) -> None:
        self.settings = settings = self.Settings(**options)
        super().__init__(dt=settings.dt)
        self.observed = list(range(self.size)) if settings.observed is None else list(settings.observed)
        require(
            all(0 <= index < self.size for index in self.observed),
            f"data.observed is {self.observed}, but the coordinates run from 0 to {self.size - 1}",
        )
        require(
            settings.x0_mean is None or len(settings.x0_mean) == self.size,
            f"data.x0_mean must have {self.size} entries",
        )
        identity = torch.eye(self.size, dtype=torch.float64)
        self.register_buffer("selection", identity[None, None, self.observed])
        self.register_buffer("diffusion", identity.diagonal()[None, None] * settings.process_noise * settings.scale**2)
        for buffer_name, setting_name in self.setting_names.items():  # a checkpoint stores them as arguments
            value = torch.tensor(getattr(settings, setting_name), dtype=torch.float64)
            self.register_buffer(buffer_name, value, persistent=False)
        self.double()

    @property
    def setting_names(self) -> dict[str, str]:
        """The settings that are also buffers, by the buffer's name."""
        return {name: name for name in self.constants} | {"sensor_variance": "sensor_noise"}

    @property
    def arguments(self) -> dict[str, Any]:
        """The settings, with the value of each buffer that has changed by more than its rounding."""
        arguments = asdict(self.settings)
        for buffer_name, setting_name in self.setting_names.items():
            buffer = self.get_buffer(buffer_name)
            if not torch.equal(buffer, buffer.new_tensor(arguments[setting_name])):
                arguments[setting_name] = buffer.tolist()
        return arguments

    def update_settings(self) -> None:
        """Make `settings` and the attractor follow a change of the buffers."""
        self.settings = replace(self.settings, **self.arguments)
        vars(self).pop("attractor", None)

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of states."""

    @abstractmethod
    def drift(self, x: Tensor) -> Tensor:
        """dx/dt, for x [..., D]."""

    def transition(self, x: Tensor, u: Tensor, dt: Tensor) -> Gaussian:
        return Gaussian(step_runge_kutta(self.drift, x, dt), self.diffusion * dt)

    def decode(self, x: Tensor, u: Tensor) -> Tensor:
        selection = self.selection
        if self.settings.sensor == "linear":
            return matvec(selection, x)
        wavelength = 2 * self.settings.scale
        return matvec(selection, x) + wavelength * torch.sin(matvec(selection.roll(1, -1), x) / wavelength)

    def sensor_matrix(self) -> Tensor | None:
        return self.selection[0, 0] if self.settings.sensor == "linear" else None

    def sensor_noise(self) -> Tensor:
        return (self.sensor_variance * self.settings.scale**2).repeat(len(self.observed))

    def prior(self) -> Gaussian:
        like, settings = self.diffusion, self.settings
        if settings.x0_mean is None:
            points = self.attractor.to(like)
            return Gaussian(points.mean(0), covariance=points.T.cov().reshape(self.size, self.size))
        mean = like.new_tensor(settings.x0_mean) * settings.scale
        return Gaussian(mean, torch.full_like(mean, settings.x0_variance * settings.scale**2))

    @cached_property
    def attractor(self) -> Tensor:
        """A fixed sample [points, D] of the states after the spin-up time."""
        return self.draw_attractor_states(_ATTRACTOR_SAMPLE_COUNT, torch.Generator().manual_seed(0))

    @torch.no_grad()
    def draw_attractor_states(self, count: int, generator: torch.Generator) -> Tensor:
        x = torch.randn(1, count, self.size, generator=generator).to(self.diffusion) * self.settings.scale
        step_count = min(max(round(_SPIN_UP_TIME / self.dt), 1), 2000)
        x = simulate_states(
            self, x, np.empty((count, 1, 0)), draw_trajectory_keys(generator, 1), steps_per_row=step_count
        )[:, 0]
        require(x.isfinite().all(), f"the simulation diverges at data.dt={self.dt:g}; use a smaller step")
        return x
