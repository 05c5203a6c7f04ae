"""A system and a model of your own. See docs/extending.md."""

from dataclasses import dataclass

import torch

from latentdrift import Gaussian, StateSpaceModel, System
from latentdrift.settings.systems import SystemSettings


@dataclass
class VanDerPolSettings(SystemSettings):
    mu: float = 1.0


class VanDerPol(System):
    Settings = VanDerPolSettings
    parameter = "mu"
    size = 2

    def drift(self, x):
        position, velocity = x.unbind(-1)
        return torch.stack([velocity, self.settings.mu * (1 - position**2) * velocity - position], -1)


class Spring(StateSpaceModel):
    """A linear approximation of that system, whose first state is observed."""

    def __init__(self, dt, noise):
        super().__init__(dt=dt)
        self.register_buffer("drift_matrix", torch.tensor([[0.0, 1.0], [-1.0, 0.0]]))
        self.noise = noise

    def transition(self, x, u, dt):
        return Gaussian(x + x @ self.drift_matrix.T * dt, variance=self.noise * dt.expand(-1, -1, 2))

    def decode(self, x, u):
        return x[..., :1]

    def sensor_noise(self):
        return self.drift_matrix.new_tensor([0.01])

    def prior(self):
        return Gaussian(self.drift_matrix.new_zeros(2), variance=self.drift_matrix.new_full((2,), 4.0))
