"""`task=perturb`: inject drift errors into a simulated plant, and score filters whose model lacks them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from latentdrift.errors import require
from latentdrift.filters.base import Filter
from latentdrift.filters.batch import run_filter
from latentdrift.filters.estimate import Estimate
from latentdrift.reporting.perturbation_sections import build_score_sections
from latentdrift.reporting.progress import ProgressBar
from latentdrift.reporting.result import Result
from latentdrift.series import Series
from latentdrift.settings.studies import PerturbSettings
from latentdrift.studies import perturbation as study
from latentdrift.systems.base import System
from latentdrift.systems.perturbations import Perturbations
from latentdrift.systems.simulate import require_simulation_size, simulate
from latentdrift.tasks.filtering import build_prior, needs_training, prepare_evaluation
from latentdrift.tasks.job import Job

TABLE_NAME = "perturbations.csv"
_TABLE_COLUMNS = ["kind", "perturbation", "filter", "norm", "projected_norm", "rmse", "ess", "crps", "coverage", "lost"]


def run(job: Job) -> Result:
    experiment = PerturbationExperiment(job, job.section("task", PerturbSettings))
    result = experiment.build_result("Filters under a wrong model")
    experiment.evaluation.add_training_result(result)
    return result


class PerturbationExperiment:
    """A model and the perturbed plants to evaluate it on. All kinds and filters use common random numbers.

    The `overrides` of a method replace fields of `settings` for that call.
    """

    def __init__(self, job: Job, settings: PerturbSettings) -> None:
        self.job, self.settings, self.system = job, settings, job.system
        require(isinstance(self.system, System), "perturbations need a system with a drift, such as data=lorenz96")
        self.step_count = job.simulation_settings.steps
        require(
            settings.warmup < self.step_count, f"task.warmup is {settings.warmup}, but data.steps is {self.step_count}"
        )
        require_simulation_size(settings.perturbations * settings.repeats, self.step_count, 2 * self.system.size)
        if not needs_training(job):
            job.reject_unused_overrides(
                "data.trajectories", because="task.perturbations and task.repeats set the number of trajectories"
            )
        self.evaluation = prepare_evaluation(job)
        self.model = self.evaluation.checkpoint.model
        require(not self.evaluation.checkpoint.latent, "state errors need a model that was trained on known states")

    def simulate_plant(self, kind: str, **overrides: Any) -> tuple[Perturbations, Series]:
        """Draw perturbations of this `kind`, and simulate `repeats` trajectories under each."""
        settings = replace(self.settings, **overrides)
        generator = self.job.generator("perturbations")
        sizes = torch.empty(settings.perturbations).uniform_(settings.min_size, settings.max_size, generator=generator)
        onset_row = settings.onset * self.step_count
        perturbations = Perturbations(
            self.system, kind, sizes * self.system.settings.scale, settings.repeats, onset_row, generator
        )
        series = simulate(
            self.system,
            settings.perturbations * settings.repeats,
            self.step_count,
            self.job.generator("plant"),
            observe_every=self.job.simulation_settings.observe_every,
            disturbance=perturbations,
            backend=self.job.simulation_backend,
        )
        return perturbations, series

    def estimate_states(
        self, filter: Filter, series: Series, progress_bar: ProgressBar, generator_purpose: str = "filter"
    ) -> Estimate:
        generator = self.job.generator(generator_purpose)
        prior = build_prior(self.job, series)
        return run_filter(filter, series, generator, prior=prior, on_progress=progress_bar.update)

    def score_filters(
        self,
        description: str,
        kinds: Sequence[str],
        filter_names: Sequence[str],
        particle_counts: Sequence[int | None] = (None,),
        **overrides: Any,
    ) -> pd.DataFrame:
        """Return a row for each kind, particle count, filter and perturbation. A count of None keeps the default."""
        settings = replace(self.settings, **overrides)
        run_count = len(kinds) * len(particle_counts) * len(filter_names)
        row_count = settings.perturbations * settings.repeats * self.step_count
        tables = []
        with self.job.create_progress_bar(description, run_count * row_count) as progress_bar:
            for kind in kinds:
                perturbations, series = self.simulate_plant(kind, **overrides)
                norms_by_tau = {}
                for particle_count in particle_counts:
                    filter_overrides = {} if particle_count is None else {"particles": particle_count}
                    for name in filter_names:
                        filter = self.job.filter(self.model, series, name, **filter_overrides)
                        tau = getattr(filter.settings, "tau", None)
                        if tau not in norms_by_tau:
                            norms_by_tau[tau] = study.compute_drift_norms(perturbations, series, settings.warmup, tau)
                        scores = self._score_filter(filter, series, progress_bar)
                        table = study.pool_repeats(scores, norms_by_tau[tau], settings.repeats)
                        tables.append(table.assign(kind=kind, filter=name)[_TABLE_COLUMNS].assign(**filter_overrides))
        return pd.concat(tables, ignore_index=True)

    def _score_filter(self, filter: Filter, series: Series, progress_bar: ProgressBar) -> pd.DataFrame:
        estimate = self.estimate_states(filter, series, progress_bar)
        lost_mse = self.settings.lost_mse * self.system.settings.scale**2
        return study.score_trajectories(estimate, series, self.settings.warmup, filter.settings.particles, lost_mse)

    def build_result(self, title: str) -> Result:
        """Score `task.filters` under each of `task.kinds`."""
        settings = self.settings
        table = self.score_filters("scoring filters", settings.kinds, settings.filters)
        pooled_scores = study.pool_perturbations(table)
        headline_kind = settings.kinds[-1]
        result = Result(title, f"{headline_kind}/{settings.filters[0]}/rmse", tables={TABLE_NAME: table})
        result.metrics = {"/".join(key): value for key, value in pooled_scores.stack().items()}
        result.headline = {f"{headline_kind}/{name}/rmse": f"RMSE, {name}" for name in settings.filters}
        result.sections = build_score_sections(table, pooled_scores, settings.perturbations, settings.repeats)
        return result
