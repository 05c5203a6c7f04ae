"""The two Lorenz systems, with their states multiplied by `scale`."""

import torch
from torch import Tensor

from latentdrift.settings.systems import Lorenz63Settings, Lorenz96Settings
from latentdrift.systems.base import System


class Lorenz63(System):
    Settings = Lorenz63Settings
    settings: Lorenz63Settings
    is_trace_tested = True
    parameter = "rho"
    constants = "sigma", "rho", "beta"
    sigma: Tensor
    rho: Tensor
    beta: Tensor

    @property
    def size(self) -> int:
        return 3

    def drift(self, x: Tensor) -> Tensor:
        x, y, z = x.unbind(-1)
        sigma, rho, beta, unscaled_x = self.sigma, self.rho, self.beta, x / self.settings.scale
        return torch.stack([sigma * (y - x), rho * x - unscaled_x * z - y, unscaled_x * y - beta * z], -1)


class Lorenz96(System):
    Settings = Lorenz96Settings
    settings: Lorenz96Settings
    is_trace_tested = True
    parameter = "forcing"
    constants = ("forcing",)
    forcing: Tensor

    @property
    def size(self) -> int:
        return self.settings.size

    def drift(self, x: Tensor) -> Tensor:
        scale = self.settings.scale
        return (x.roll(-1, -1) - x.roll(2, -1)) * (x / scale).roll(1, -1) - x + self.forcing * scale
