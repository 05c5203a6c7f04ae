"""Settings of `task=smooth` and `task=fit`."""

from dataclasses import dataclass, field
from typing import Any

from latentdrift.errors import require, require_between


@dataclass
class SmoothSettings:
    lag: int | None = None  # the number of later rows that each estimate uses; None uses all
    warmup: int = 0  # rows of each trajectory that the metrics exclude

    def __post_init__(self) -> None:
        require_between("task.lag", self.lag, 0)
        require_between("task.warmup", self.warmup, 0)


@dataclass
class FitSettings:
    parameters: list[str] = field(default_factory=list)  # the model's parameters or buffers, or entries such as A[0,1]
    bounds: Any = None  # by name: [lower, upper], with null for no bound

    def __post_init__(self) -> None:
        require(
            self.bounds is None or isinstance(self.bounds, dict),
            f"task.bounds is {self.bounds!r}; expected a mapping such as {{mass:[0,null]}}",
        )
