"""A task that takes no time, for tests of what surrounds every job. Select it with `PROBE_TASK`."""

from latentdrift.errors import require
from latentdrift.reporting.result import Result

PROBE_TASK = "task=simulate", "task._target_=probe_task.run_probe"
FAILING_SEED = 13


def run_probe(job):
    """Report the seed as `score` and `log_likelihood`, and fail for `FAILING_SEED`."""
    seed = job.settings.seed
    require(seed != FAILING_SEED, f"seed {seed} is rejected")
    return Result("Probe", job.settings.objective or "score", {"score": seed, "log_likelihood": seed})
