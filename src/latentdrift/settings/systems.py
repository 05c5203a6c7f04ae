"""Settings of the simulated systems: `data.*` for a simulator."""

from dataclasses import dataclass, field

from latentdrift import limits
from latentdrift.errors import require, require_between, require_choice, require_positive


@dataclass
class SystemSettings:
    dt: float = 0.02
    process_noise: float = 1.0  # Q, a variance per unit of time
    sensor_noise: float = 0.01  # R, a variance
    observed: list[int] | None = field(default_factory=lambda: [0, 2])  # None observes every coordinate
    sensor: str = "linear"  # `nonlinear` reads x[i] + 2 sin(x[i+1] / 2)
    scale: float = 1.0  # the same system in other units: multiplies states, readings and their noise
    x0_mean: list[float] | None = None  # None starts on the attractor
    x0_variance: float = 1.0  # about `x0_mean`

    def __post_init__(self) -> None:
        for name in ("dt", "sensor_noise", "scale"):
            require_positive(f"data.{name}", getattr(self, name))
        for name in ("process_noise", "x0_variance"):
            require_between(f"data.{name}", getattr(self, name), 0)
        require_choice("data.sensor", self.sensor, ("linear", "nonlinear"))
        require(self.observed is None or len(self.observed), "data.observed is empty")


@dataclass
class Lorenz96Settings(SystemSettings):
    size: int = 4
    forcing: float = 12.0  # at the usual 8, four states are not chaotic

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("data.size", self.size, 4, limits.COLUMNS)


@dataclass
class Lorenz63Settings(SystemSettings):
    sigma: float = 10.0
    rho: float = 28.0
    beta: float = 8 / 3


@dataclass
class SwitchedSettings:
    sensors: int = 20
    state_std: float = 1.5  # a sensor's signal has about this standard deviation too
    noise_std: float = 0.1
    degraded_std: float = 0.7
    degraded: int | None = None  # how many sensors degrade, from the first; None is all
    change_at: int = 3000  # T: the noise changes at this row, and the transition at 2T
    plant_seed: int = 0

    def __post_init__(self) -> None:
        require_between("data.sensors", self.sensors, 1, limits.COLUMNS)
        require_between("data.degraded", self.degraded, 0, self.sensors)
        require_between("data.plant_seed", self.plant_seed, 0)
        for name in ("state_std", "noise_std", "degraded_std", "change_at"):
            require_positive(f"data.{name}", getattr(self, name))


@dataclass
class SwitchedLinearSettings(SwitchedSettings):
    size: int = 3
    controls: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("data.size", self.size, 1, limits.LATENT_SIZE)
        require_between("data.controls", self.controls, 0, limits.COLUMNS)


@dataclass
class SwitchedLorenzSettings(SwitchedSettings):
    dt: float = 0.02
    process_noise: float = 1.0
    sigma_after: float = 16.0
    rho_after: float = 40.0
