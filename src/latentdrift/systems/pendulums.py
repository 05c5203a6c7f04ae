"""The pendulum and the cart-pole. An angle is 0 when upright, and counts whole turns."""

import math

import numpy as np
import torch
from torch import Tensor

from latentdrift.settings.controlled_systems import CartPoleSettings, PendulumSettings
from latentdrift.systems.controlled import ControlledSystem


def wrap_angle(angle: Tensor) -> Tensor:
    """Return the equivalent angle in [−π, π)."""
    return angle - 2 * math.pi * torch.floor(angle * (0.5 / math.pi) + 0.5)


class Pendulum(ControlledSystem):
    """The equations and the cost of Gymnasium's Pendulum-v1. The states are the angle and its rate."""

    Settings = PendulumSettings
    settings: PendulumSettings
    observed = (0,)
    noise_factors = 0.001, 1.0
    initial_mean = 0.0, 0.0
    initial_std = math.pi / math.sqrt(3), 1 / math.sqrt(3)  # of the uniform distributions below
    mean_hold_length = 5

    @property
    def input_bounds(self) -> tuple[list[float], list[float]]:
        return [-self.settings.max_torque], [self.settings.max_torque]

    def advance_state(self, x: Tensor, u: Tensor, dt: Tensor) -> Tensor:
        settings, angle, rate = self.settings, x[..., :1], x[..., 1:]
        gravity_term = 1.5 * settings.gravity / settings.length * torch.sin(angle)
        torque_term = 3 / (settings.mass * settings.length**2) * u
        next_rate = rate + (gravity_term + torque_term + settings.drift) * dt
        next_rate = next_rate.clamp(-settings.max_speed, settings.max_speed)
        return torch.cat([angle + next_rate * dt, next_rate], -1)

    def compute_output_cost(self, y: Tensor, u: Tensor) -> Tensor:
        return wrap_angle(y[..., 0]) ** 2 + 0.001 * u[..., 0] ** 2

    def compute_cost(self, x: Tensor, y: Tensor, u: Tensor) -> Tensor:
        return self.compute_output_cost(y, u) + 0.1 * x[..., 1] ** 2

    def draw_initial_state(self, generator: np.random.Generator) -> np.ndarray:
        """A generator with the seed of Gymnasium's `reset` gives the same state."""
        return generator.uniform([-math.pi, -1.0], [math.pi, 1.0])


class CartPole(ControlledSystem):
    """A pole that starts hanging from a cart. The states are the position, the angle and their rates."""

    Settings = CartPoleSettings
    settings: CartPoleSettings
    observed = 0, 1
    noise_factors = 0.001, 0.001, 1.0, 1.0
    initial_mean = 0.0, math.pi, 0.0, 0.0
    initial_std = 0.1, 0.1, 0.1, 0.1
    mean_hold_length = 3

    @property
    def input_bounds(self) -> tuple[list[float], list[float]]:
        return [-self.settings.max_force], [self.settings.max_force]

    def advance_state(self, x: Tensor, u: Tensor, dt: Tensor) -> Tensor:
        settings, angle, angle_rate = self.settings, x[..., 1:2], x[..., 3:]
        total_mass = settings.cart_mass + settings.pole_mass
        mass_fraction, sine, cosine = settings.pole_mass / total_mass, torch.sin(angle), torch.cos(angle)
        force_term = (u + settings.drift) / total_mass + mass_fraction * settings.half_length * angle_rate**2 * sine
        effective_length = settings.half_length * (4 / 3 - mass_fraction * cosine**2)
        angle_acceleration = (settings.gravity * sine - cosine * force_term) / effective_length
        acceleration = force_term - mass_fraction * settings.half_length * angle_acceleration * cosine
        next_rates = x[..., 2:] + torch.cat([acceleration, angle_acceleration], -1) * dt
        return torch.cat([x[..., :2] + next_rates * dt, next_rates], -1)

    def compute_output_cost(self, y: Tensor, u: Tensor) -> Tensor:
        return 0.5 * y[..., 0] ** 2 + wrap_angle(y[..., 1]) ** 2 + 0.001 * u[..., 0] ** 2

    def compute_cost(self, x: Tensor, y: Tensor, u: Tensor) -> Tensor:
        return self.compute_output_cost(y, u) + 0.02 * (x[..., 2:] ** 2).sum(-1)
