"""Settings of `task=export`."""

from dataclasses import dataclass
from typing import Any

from latentdrift.errors import require


@dataclass
class ExportSettings:
    """The operating point of the linearisation."""

    inputs: Any = None  # values by input name, as in {u:0.5}; the default of each is its mean in training
    state: list[float] | None = None  # None is the equilibrium of the inputs

    def __post_init__(self) -> None:
        self.inputs = {} if self.inputs is None else self.inputs
        require(
            isinstance(self.inputs, dict) and all(isinstance(value, int | float) for value in self.inputs.values()),
            f"task.inputs is {self.inputs!r}; expected a number for each input name, as in {{u:0.5}}",
        )
