"""`task=switching_study`: the recursive model against its baselines, and a verdict on each of the three claims."""

from dataclasses import replace
from itertools import batched, product
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed

from latentdrift.errors import LatentDriftError, require
from latentdrift.recursive.model import RecursiveModel
from latentdrift.recursive.output import TrackingOutput
from latentdrift.recursive.stream import Stream
from latentdrift.reporting import tracking_sections as sections
from latentdrift.reporting.result import Result
from latentdrift.series import Series
from latentdrift.settings.recursive import EstimatorSettings
from latentdrift.settings.studies import SwitchingStudySettings
from latentdrift.settings.training import TrainerSettings
from latentdrift.studies import switching as study
from latentdrift.systems.switched import GroundTruth, SwitchedSystem
from latentdrift.tasks.job import Job
from latentdrift.training.dataset import split
from latentdrift.training.learner import Learner
from latentdrift.training.stages import StageRunner


class _Plant(NamedTuple):
    system_name: str
    seed: int
    training_series: Series
    truth: GroundTruth  # of the test run


class _TrialOutput(NamedTuple):
    tracking: TrackingOutput
    spectra: np.ndarray  # [refits, 2, F]: the eigenvalues and their noise floor after each refit


def run(job: Job) -> Result:
    settings = job.section("task", SwitchingStudySettings)
    job.reject_unused_overrides("filter", "ckpt_path", "data.steps", "data.trajectories")
    main_system = settings.systems[0]
    result = Result("The switching study", f"{main_system}/{settings.models[0]}/error_after_both")
    result.headline = {
        f"{main_system}/{name}/error_after_both": f"Error after both changes, {name}" for name in settings.models
    }
    scores = _add_model_comparison(job, settings, result)
    _add_rank_claim(scores, settings, result)
    rng = np.random.default_rng(job.settings.seed)
    _add_adaptation_claim(job, settings, rng, result)
    _add_stability_claim(job, settings, rng, result)
    return result


def _add_model_comparison(job: Job, settings: SwitchingStudySettings, result: Result) -> pd.DataFrame:
    """Add the scores of each model on each plant to `result`, and return them."""
    plants = [
        _simulate_plant(job, name, seed, settings.settling)
        for name in settings.systems
        for seed in range(settings.seeds)
    ]
    trial_outputs = _run_trials(job, plants, settings.models)
    score_rows, example_sections = [], []
    for plant, outputs in zip(plants, batched(trial_outputs, len(settings.models), strict=True), strict=True):
        tracking_by_model = {name: output.tracking for name, output in zip(settings.models, outputs, strict=True)}
        for name, tracking in tracking_by_model.items():
            metrics = study.score_tracking(tracking, plant.truth, settings.settling)
            score_rows.append({"system": plant.system_name, "model": name, "seed": plant.seed, **metrics})
        if plant.seed == 0:
            example_sections.append(
                sections.build_switching_run_section(
                    plant.system_name, tracking_by_model, outputs[0].spectra, plant.truth
                )
            )
    scores = pd.DataFrame(score_rows)
    mean_scores = scores.drop(columns="seed").groupby(["system", "model"], sort=False).mean()
    result.tables["switching.csv"] = scores
    result.metrics |= {"/".join(key): value for key, value in mean_scores.stack().items()}
    result.sections += [sections.build_switching_score_section(mean_scores, settings.seeds), *example_sections]
    return scores


def _simulate_plant(job: Job, system_name: str, seed: int, settling_row_count: int) -> _Plant:
    base_system = job.builder.build_system(system_name)
    require(isinstance(base_system, SwitchedSystem), f"task.systems has {system_name!r}, which does not switch")
    system = job.builder.build_system(system_name, plant_seed=base_system.settings.plant_seed + seed)
    phase_length = system.settings.change_at
    require(
        settling_row_count < phase_length,
        f"task.settling is {settling_row_count}, but the changes are only data.change_at={phase_length} rows apart",
    )
    training_series = system.simulate_with_truth(phase_length, job.generator(f"train {seed}"), changes=False).series
    return _Plant(
        system_name, seed, training_series, system.simulate_with_truth(3 * phase_length, job.generator(f"test {seed}"))
    )


def _run_trials(job: Job, plants: list[_Plant], model_names: list[str]) -> list[_TrialOutput]:
    """Train and test each model on each plant. A training uses one core, so each thread becomes a process."""
    trainer_settings = replace(job.section("trainer", TrainerSettings), enable_progress_bar=False)
    trials = []
    for index, (plant, model_name) in enumerate(product(plants, model_names)):
        stage_runner = StageRunner(
            trainer_settings,
            job.settings.seed + plant.seed,
            job.resume_directory / f"trial-{index}",
            callbacks=job.builder.build_callbacks(),
        )
        learner = job.builder.build_learner(stage_runner, model_name)
        trials.append(delayed(_train_and_track)(learner, plant.training_series, plant.truth.series))
    outputs = []
    with job.create_progress_bar("training and tracking", len(trials), "models") as progress_bar:
        for output in Parallel(torch.get_num_threads(), backend="loky", return_as="generator")(trials):
            outputs.append(output)
            progress_bar.update()
    return outputs


def _train_and_track(learner: Learner, training_series: Series, test_series: Series) -> _TrialOutput:
    validated_model = learner.fit(*split(training_series))
    model = learner.refit(training_series) or validated_model
    if not isinstance(model, RecursiveModel):
        raise LatentDriftError(f"task.models needs recursive models, but one learner returns a {type(model).__name__}")
    stream = Stream(model)
    stream.spectra = []
    return _TrialOutput(stream.track(test_series.outputs, test_series.inputs), np.array(stream.spectra))


def _add_rank_claim(scores: pd.DataFrame, settings: SwitchingStudySettings, result: Result) -> None:
    scores = scores[scores["system"] == settings.systems[0]]
    corrected_scores, uncorrected_scores = (scores[scores["model"] == name] for name in settings.models[:2])
    result.claims["rank_held"] = study.evaluate_rank_claim(
        corrected_scores["rank_right_after"].to_numpy(),
        uncorrected_scores["rank_right_before"].to_numpy(),
        uncorrected_scores["rank_high_after"].to_numpy(),
        settings.rank_share,
        settings.confidence,
    )


def _add_adaptation_claim(job: Job, settings: SwitchingStudySettings, rng: np.random.Generator, result: Result) -> None:
    run_count = len(study.ADAPTATION_CASES) * len(settings.gammas) * settings.adaptation_runs
    with job.create_progress_bar("measuring adaptation", run_count, "runs") as progress_bar:
        table = study.measure_adaptation(
            settings.gammas, settings.adaptation_runs, settings.confidence, rng, on_progress=progress_bar.update
        )
    equal_variance_claim, equal_noise_claim = (
        study.evaluate_adaptation_claim(rows, settings.adaptation_tolerance, settings.confidence)
        for rows in (table[table["equal_variance"]], table[~table["equal_variance"]])
    )
    result.tables["adaptation.csv"] = table
    result.claims["adaptation_time"] = equal_variance_claim | {
        "rule": f"with equal state variance, {equal_variance_claim['rule']}",
        "with_equal_process_noise": equal_noise_claim,
    }
    result.sections.append(sections.build_adaptation_section(table, equal_noise_claim["verdict"]))


def _add_stability_claim(job: Job, settings: SwitchingStudySettings, rng: np.random.Generator, result: Result) -> None:
    epsilon = job.section("estimator", EstimatorSettings).epsilon
    run_count = len(settings.radii) * settings.stability_runs
    with job.create_progress_bar("measuring stability", run_count, "runs") as progress_bar:
        table = study.measure_stability(
            settings.radii, settings.stability_runs, epsilon, rng, on_progress=progress_bar.update
        )
    result.tables["stability.csv"] = table
    result.claims["stability_boundary"] = study.evaluate_stability_claim(
        table, settings.stability_share, settings.confidence
    )
    result.sections.append(sections.build_stability_section(table))
