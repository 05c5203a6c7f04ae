"""Settings of the tasks, `task.*`, and the top-level settings of every job."""

import re
from dataclasses import dataclass, field
from typing import Any

from latentdrift.errors import require, require_between, require_choice, require_positive

DEFAULT_WARMUP = 50  # rows before a free run that is scored


@dataclass
class JobSettings:
    seed: int = 0
    ckpt_path: str | None = None
    device: str = "cpu"  # of the filters: cpu, cuda or cuda:<index>
    backend: str = "auto"  # executes the filters: numba, triton or eager; `auto` selects by `device`
    precision: str = "auto"  # 32, 64, or `auto`: 32 where that resolves the noise
    threads: int | None = None  # None uses all cores, divided among a sweep's parallel jobs
    objective: str | None = None  # the metric that a sweeper minimises; None is the task's main error

    def __post_init__(self) -> None:
        require_between("seed", self.seed, 0)
        require(re.fullmatch(r"cpu|cuda(:\d+)?", self.device), f"device is {self.device!r}; choose cpu or cuda")
        require_choice("backend", self.backend, ("auto", "numba", "triton", "eager"))
        require_choice("precision", self.precision, ("auto", "32", "64"))
        require_positive("threads", self.threads)


@dataclass
class SimulationSettings:
    trajectories: int = 64
    steps: int = 500  # rows of each trajectory
    observe_every: int = 1  # model steps between rows
    prior_std: float | None = 0.3  # of the filters' prior around the true state; None uses the model's prior

    def __post_init__(self) -> None:
        require_between("data.prior_std", self.prior_std, 0)


@dataclass
class LinearSettings:
    A: Any = None
    B: Any = None
    C: Any = None
    Q: Any = None
    R: Any = None
    x0_mean: Any = None
    x0_cov: Any = None
    dt: float | None = None  # None is the data's typical interval


@dataclass
class NoSettings:
    """For a task without settings."""


@dataclass
class FilterTaskSettings:
    warmup: int = 0  # rows of each trajectory that the metrics exclude
    keep_particles: bool = False  # write every row's particles to particles.npz
    state_path: str | None = None  # with data.path=-: the run directory or stream.state of a stream to continue

    def __post_init__(self) -> None:
        require_between("task.warmup", self.warmup, 0)


@dataclass
class ForecastSettings:
    warmup: int | None = None  # rows whose outputs are used; None is all before future rows, or at least 50
    inputs_path: str | None = None  # a file of planned inputs, whose rows follow the log
    extend: int = 0  # rows to append to each trajectory, with its last inputs

    def __post_init__(self) -> None:
        require_between("task.warmup", self.warmup, 0)
        require_between("task.extend", self.extend, 0, 1_000_000)


@dataclass
class CompareSettings:
    filters: list[str] = field(default_factory=lambda: ["bootstrap", "projected", "consistent"])
    warmup: int = 50

    def __post_init__(self) -> None:
        require(self.filters, "task.filters is empty")
        require_between("task.warmup", self.warmup, 0)
