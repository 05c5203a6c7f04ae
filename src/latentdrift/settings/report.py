"""Settings of `task=report`."""

from dataclasses import dataclass

from latentdrift.errors import require_choice

PLANNED_JOBS_FILE = "planned_jobs.json"  # in a sweep's directory: the overrides of each job of its latest launch


@dataclass
class ReportSettings:
    sweep: str | None = None  # the sweep's directory
    metrics: list[str] | None = None  # to plot; None selects the main ones
    rank_by: str | None = None  # the metric that selects the best job; None is the jobs' objective
    direction: str = "auto"  # of the best job: `minimize` or `maximize`; `auto` is the sweeper's, or else the metric's

    def __post_init__(self) -> None:
        require_choice("task.direction", self.direction, ("auto", "minimize", "maximize"))
