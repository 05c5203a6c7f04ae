"""`task=simulate`: write a simulator's trajectories as a file that `data=file` reads."""

from latentdrift.checkpoint import FILE_NAME, Checkpoint
from latentdrift.models.base import StateSpaceModel
from latentdrift.reporting.result import Result
from latentdrift.reporting.sections import build_signal_sections
from latentdrift.reporting.tables import build_channel_columns, build_row_table
from latentdrift.settings.tasks import NoSettings
from latentdrift.tasks.job import Job


def run(job: Job) -> Result:
    job.section("task", NoSettings)
    job.reject_unused_overrides("model", "filter", "trainer", "estimator", "callbacks", "ckpt_path")
    series = job.simulate("simulate")

    result = Result("Simulation", None, {"rows": len(series), "trajectories": len(series.trajectories)})
    result.headline = {"rows": "Rows", "trajectories": "Trajectories"}
    result.sections = build_signal_sections(series)
    columns = []
    for role, names in series.columns._asdict().items():
        columns += build_channel_columns(names, _=getattr(series, role))
    result.tables["data.csv"] = build_row_table(series, columns)
    if isinstance(job.system, StateSpaceModel):
        result.files[FILE_NAME] = Checkpoint(job.system, series.columns, timed=True).save
    return result
