"""The return value of a task, which the runner writes to the run directory and uploads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from latentdrift.reporting.charts import Chart

type SectionFigure = Chart | Figure  # a dataclass evaluates its annotations, which would import Matplotlib


@dataclass
class Section:
    """One part of `report.html`."""

    title: str
    text: str = ""
    figure: SectionFigure | None = None
    table: pd.DataFrame | None = None
    shows_rows: bool = False  # shows the user's data, so it is uploaded only with `logger.upload_data`


@dataclass
class Result:
    title: str
    objective: str | None  # the metric that a sweeper minimises by default
    metrics: dict[str, float] = field(default_factory=dict)
    headline: dict[str, str] = field(default_factory=dict)  # by metric name: its label at the top of the report
    sections: list[Section] = field(default_factory=list)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)  # by file name
    files: dict[str, Callable[[Path], object]] = field(default_factory=dict)  # by file name: its writer
    curves: pd.DataFrame | None = None  # for dashboards; the first column is the step axis
    claims: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # shown below the headline
    has_verdict: bool = False  # the model was checked, so `warnings` are its verdict, and no warning is a pass
    verdict_note: str = ""  # shown first in the verdict, if that does not describe the saved model

    def include(self, other: Result) -> None:
        """Add the metrics, sections, files and warnings of `other`, the result of a subtask."""
        self.metrics |= other.metrics
        self.sections += other.sections
        self.files |= other.files
        self.warnings += other.warnings
