"""Physical models of two public benchmarks, for `task=fit`. See docs/fitting.md."""

import torch

from latentdrift import Gaussian, StateSpaceModel


class Plant(StateSpaceModel):
    """It has one input and one sensor. Each keyword argument becomes a buffer, so that it can be fitted."""

    pure = True

    def __init__(self, dt, **constants):
        super().__init__(inputs=1, dt=dt)
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))

    def sensor_noise(self):
        return self.sensor_variance[None]

    def prior(self):
        return Gaussian(self.x0_mean, self.x0_variance)


class Carriage(Plant):
    """A rigid carriage with viscous and dry friction. The states are its position and its velocity."""

    def transition(self, x, u, dt):
        position, velocity = x[..., :1], x[..., 1:]
        force = self.gain * u - self.viscous_friction * velocity - self.dry_friction * velocity.sign() - self.offset
        acceleration = force / self.mass
        mean = torch.cat([position + velocity * dt + acceleration * dt**2 / 2, velocity + acceleration * dt], -1)
        return Gaussian(mean, self.diffusion * dt)

    def decode(self, x, u):
        return x[..., :1]


class Tanks(Plant):
    """A pump fills the upper tank, which drains and overflows into the lower one. Both levels end at 10."""

    def transition(self, x, u, dt):
        upper, lower = x[..., :1].clamp(1e-3, 10), x[..., 1:].clamp(max=10)
        upper_outflow = self.upper_drain * upper.sqrt() + self.upper_loss * upper
        lower_outflow = self.lower_drain * (lower - self.outlet_level).clamp(min=1e-3).sqrt() + self.lower_loss * lower
        next_upper = upper + dt * (self.pump_gain * u - upper_outflow)
        overflow = (next_upper - 10).relu()
        next_lower = lower + dt * (self.area_ratio * upper_outflow - lower_outflow) + self.overflow_gain * overflow
        return Gaussian(torch.cat([next_upper - overflow, next_lower.clamp(max=10)], -1), self.diffusion * dt)

    def decode(self, x, u):
        return x[..., 1:]
