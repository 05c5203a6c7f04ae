"""Settings of the simulated systems that have inputs: `data.*`."""

import math
from dataclasses import dataclass

from latentdrift.errors import require, require_between, require_positive


@dataclass
class ControlledSettings:
    dt: float = 0.05
    process_noise: float = 0.02  # a variance per unit of time
    sensor_noise: float = 4e-4  # a variance
    drift: float = 0.0  # the size of the system's own kind of fault

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name not in ("drift", "process_noise"):
                require_positive(f"data.{name}", value)
        require_between("data.process_noise", self.process_noise, 0)
        require(math.isfinite(self.drift), f"data.drift is {self.drift}; it must be finite")


@dataclass
class PendulumSettings(ControlledSettings):
    """`drift` is an angular acceleration."""

    gravity: float = 10.0
    mass: float = 1.0
    length: float = 1.0
    max_torque: float = 2.0
    max_speed: float = 8.0


@dataclass
class CartPoleSettings(ControlledSettings):
    """`drift` is a force on the cart."""

    sensor_noise: float = 1e-4
    gravity: float = 9.8
    cart_mass: float = 1.0
    pole_mass: float = 0.1
    half_length: float = 0.5
    max_force: float = 10.0


@dataclass
class TanksSettings(ControlledSettings):
    """`drift` is a leak of the lower tank, as a fraction of its outlet."""

    dt: float = 4.0
    process_noise: float = 1e-4
    sensor_noise: float = 2.5e-3
    pump_gain: float = 0.04  # level per unit of time and of input
    upper_outlet: float = 0.06  # level per unit of time, at a level of 1
    lower_outlet: float = 0.06
    height: float = 10.0
    max_input: float = 6.0
