"""Settings of the controller, and of the tasks that plan and control: `task.*`."""

from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, ClassVar

from latentdrift import limits
from latentdrift.errors import require, require_between

MAX_ITERATIONS = 1000
MAX_HORIZON = 10_000


@dataclass
class MPPISettings:
    horizon: int = 30  # rows of a plan
    samples: int = 1000  # candidate plans in each iteration
    iterations: int = 1  # for each row
    initial_iterations: int = 20  # for the first row, which has no earlier plan to start from
    scenarios: int = 1  # rollouts of each candidate: the belief's mean, and then samples with process noise
    input_reserve: float = 0.05  # the fraction of each input's range that later rows of a plan leave for feedback
    risk: float = 0.05  # the limit on the probability that a row's reading crosses an output bound
    lost_timeout: int | None = 20  # consecutive rows far from their predictions, after which the filter is lost

    prefix: ClassVar[str] = ""  # of the names in error messages

    def __post_init__(self) -> None:
        ranges = {
            "horizon": (2, MAX_HORIZON),
            "samples": (8, limits.PARTICLES),
            "iterations": (1, MAX_ITERATIONS),
            "initial_iterations": (1, MAX_ITERATIONS),
            "scenarios": (1, limits.PARTICLES),
            "input_reserve": (0, 0.9),
            "risk": (0.001, 0.5),
            "lost_timeout": (1, limits.ROWS),
        }
        for name, (low, high) in ranges.items():
            value, is_integer = getattr(self, name), isinstance(high, int)
            require(
                isinstance(value, Integral if is_integer else Real) or (value is None and name == "lost_timeout"),
                f"{self.prefix}{name} is {value!r}; expected {'an integer' if is_integer else 'a number'}",
            )
            require_between(self.prefix + name, value, low, high)


@dataclass
class PlanSettings:
    """The first four are mappings by column name. OmegaConf cannot merge a mapping into a typed None."""

    setpoint: Any = None
    input_bounds: Any = None  # [low, high]; other inputs are held. None is every input's range
    output_bounds: Any = None  # [low, high], where either may be null
    rate_limits: Any = None  # the largest change of an input between two rows
    change_weight: float = 0.02  # of an input's squared change against the squared error, each relative to its range
    horizon: int = 50
    samples: int = MPPISettings.samples
    iterations: int = 400
    risk: float = MPPISettings.risk

    def __post_init__(self) -> None:
        require(self.setpoint, "task.setpoint is not set; give it as in task.setpoint={y:6}")
        require_between("task.change_weight", self.change_weight, 0)
        require_between("task.horizon", self.horizon, 2, MAX_HORIZON)
        require_between("task.iterations", self.iterations, 1, MAX_ITERATIONS)


@dataclass
class ClosedLoopSettings(MPPISettings):
    episodes: int = 50
    steps: int = 200  # rows of each episode
    prefix: ClassVar[str] = "task."

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("task.episodes", self.episodes, 1)
        require_between("task.steps", self.steps, 2, limits.ROWS // self.episodes)


@dataclass
class ControlSettings(ClosedLoopSettings):
    """`setpoint`, `output_bounds` and `rate_limits` are mappings by column name."""

    drift: float = 0.0  # added to `data.drift` in the plant only
    plant: Any = None  # other `data.*` settings that differ in the plant only
    change_at: int = 0  # the row from which the plant differs
    setpoint: Any = None  # its squared error replaces the system's own cost
    output_bounds: Any = None
    rate_limits: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            isinstance(self.plant, dict | None), f"task.plant is {self.plant!r}; expected a mapping, as in {{mass:2}}"
        )
        require_between("task.change_at", self.change_at, 0, self.steps - 1)


@dataclass
class PlanningStudySettings(ClosedLoopSettings):
    episodes: int = 12  # one seed each
    drifts: list[float] = field(default_factory=lambda: [0.0, 1.5, 3.0])
    filters: list[str] = field(default_factory=lambda: ["consistent", "ekf", "adaptive"])
    confidence: float = 0.95
    recovered_fraction: float = 0.8  # of the return that the first filter loses, which `adaptive` must recover
    risk_tolerance: float = 0.02  # by which the fraction of rows that cross the bound may exceed `risk`
    leak: float = 0.2  # `data.drift` of the tanks, in the case with a leak

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("task.episodes", self.episodes, 2)
        require(0 in self.drifts and any(self.drifts), "task.drifts must include 0 and another size")
        require("adaptive" in self.filters[1:], "task.filters must list a baseline first, and include adaptive")
        require_between("task.confidence", self.confidence, 0.5, 0.999)
