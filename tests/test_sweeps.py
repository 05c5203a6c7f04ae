"""Launchers, failed and repeated sweeps, Optuna, and `task=report`."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import probe_task
import pytest
from conftest import run_main
from omegaconf import OmegaConf
from probe_task import PROBE_TASK
from wandb_helpers import get_run_attributes, read_offline_runs

from latentdrift.cli.fingerprint import clear_source_cache, compute_code_digests
from latentdrift.reporting.result import Result
from latentdrift.storage.run_directory import RunDirectory

SMALL_FILTER = "task=filter", "model=known", "data.trajectories=2", "data.steps=60"


def run_sweep(directory, *overrides):
    run_main("-m", *overrides, f"hydra.sweep.dir={directory}")


def run_probe_sweep(directory, *overrides):
    run_sweep(directory, *PROBE_TASK, "logger=none", *overrides)


def read_job_metrics(directory):
    """Return one row for each job of a sweep, without the timings."""
    table = pd.DataFrame([RunDirectory(path).load_metrics() for path in sorted(directory.glob("[0-9]"))])
    return table.drop(columns=table.filter(like="seconds").columns)


@pytest.fixture
def run_report(run):
    return lambda directory, *overrides: run("task=report", f"task.sweep={directory}", *overrides)


def test_launchers_agree_and_give_each_job_one_wandb_run(tmp_path, capsys):
    tables = []
    for launcher in ("basic", "joblib", "submitit_local"):
        run_sweep(tmp_path / launcher, *SMALL_FILTER, "filter=bootstrap,consistent", f"hydra/launcher={launcher}")
        assert "Sweep: 2/2 jobs" in capsys.readouterr().out
        tables.append(read_job_metrics(tmp_path / launcher))
        runs = [get_run_attributes(records) for records in read_offline_runs(tmp_path / launcher)]
        assert len({run["run_id"] for run in runs}) == 2 and len({run["run_group"] for run in runs}) == 1
    assert tables[0]["rmse"].nunique() == 2
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table, tables[0])


def test_a_failed_job_is_recorded_and_the_others_finish(run_report, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run_probe_sweep(tmp_path / "sweep", f"seed={probe_task.FAILING_SEED},1", "threads=1,2")
    output = capsys.readouterr()
    assert "2 of the sweep's jobs did not finish" in output.err
    assert re.search(r"Sweep: 4/4 jobs, \d\d:\d\d elapsed, 00:00 left", output.out)
    table = run_report(tmp_path / "sweep", "task.metrics=[score]").table("summary.csv")
    assert table["status"].tolist() == ["failed", "failed", "finished", "finished"]
    assert table["threads"].tolist() == [1, 2, 1, 2] and table["score"][2:].tolist() == [1, 1]
    assert "seed 13 is rejected" in table["error"][0]


def test_a_job_in_a_locked_directory_fails_the_sweep(tmp_path, capsys):
    with RunDirectory(tmp_path / "0").hold_lock(), pytest.raises(SystemExit, match="1"):
        run_probe_sweep(tmp_path)
    assert "another job is running" in capsys.readouterr().err


def test_only_unchanged_jobs_are_skipped(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_task.py").write_text("from probe_task import run_probe\n")
    data_path = tmp_path / "log.csv"
    data_path.write_text("y\n1\n")

    def is_skipped(*overrides):
        task_overrides = "task._target_=edited_task.run_probe", "data=file", f"data.path={data_path}"
        run_probe_sweep(tmp_path / "sweep", *task_overrides, *overrides)
        return "Already finished" in capsys.readouterr().out

    assert not is_skipped() and is_skipped()
    assert not is_skipped("seed=1")
    data_path.write_text("y\n2\n")
    assert not is_skipped("seed=1")
    (tmp_path / "edited_task.py").write_text("from probe_task import run_probe\nGAIN = 2\n")
    assert not is_skipped("seed=1")


def test_code_digests_cover_the_local_modules_that_a_target_imports(tmp_path, monkeypatch):
    sources = {
        "plant/__init__.py": "",
        "plant/model.py": "import numpy\nfrom . import drift\nclass Model:\n    def run(self):\n        import gains",
        "plant/drift.py": "from shared.physics.constants import G\nraise SystemExit",
        "shared/physics/constants.py": "G = 9.8",
        "gains.py": "import plant.model",
        "plant/unrelated.py": "",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    config = {"callbacks": [{"_target_": "plant.model.Model"}, {"_target_": "tqdm.tqdm"}]}
    digests = compute_code_digests(config)
    assert {name for name in digests if name.startswith("package")} == {"package latentdrift", "package tqdm"}
    for name, source in sources.items():
        (tmp_path / name).write_text(f"{source}\n# edited")
        clear_source_cache()
        previous_digests, digests = digests, compute_code_digests(config)
        assert (digests == previous_digests) == (name == "plant/unrelated.py")


def test_the_report_does_not_rank_jobs_that_read_an_earlier_file(run_report, tmp_path):
    (tmp_path / "log.csv").write_text("y\n1\n")
    overrides = "data=file", f"data.path={tmp_path}/log.csv"
    run_probe_sweep(tmp_path / "sweep", *overrides, "seed=2,1")
    (tmp_path / "log.csv").write_text("y\n2\n")
    run_probe_sweep(tmp_path / "sweep", *overrides, "seed=2")
    report = run_report(tmp_path / "sweep", "task.metrics=[score]")
    table = report.table("summary.csv")
    assert table["status"].tolist() == ["finished", "outdated"] and "log.csv" in table["error"][1]
    assert report.metrics["best/score"] == 2


def test_the_report_takes_the_direction_from_the_metric_or_the_setting(run_report, tmp_path):
    run_probe_sweep(tmp_path / "sweep", "objective=log_likelihood", "seed=1,2")
    for direction, expected in (("auto", 2), ("minimize", 1)):
        report = run_report(tmp_path / "sweep", "task.metrics=[score]", f"task.direction={direction}")
        assert report.metrics["best/log_likelihood"] == expected


def test_a_sweep_continues_after_sigterm(tmp_path, capsys):
    overrides = "data.trajectories=5", "data.steps=100", "trainer.max_epochs=4", "logger=none"
    overrides += "model.decoder_hidden=[]", "model.diffusion=constant"
    interrupted_directory = tmp_path / "interrupted"
    command = [Path(sys.executable).with_name("latentdrift"), "-m", *overrides, "seed=0,1"]
    process = subprocess.Popen([*command, f"hydra.sweep.dir={interrupted_directory}"], stderr=subprocess.DEVNULL)
    while process.poll() is None and not (interrupted_directory / "1/attempt.json").exists():
        time.sleep(0.02)
    time.sleep(0.3)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 130 and not (interrupted_directory / "1/metrics.json").exists()
    run_sweep(interrupted_directory, *overrides, "seed=0,1")
    assert capsys.readouterr().out.count("Already finished") == 1
    run_sweep(tmp_path / "uninterrupted", *overrides, "seed=1")
    expected = read_job_metrics(tmp_path / "uninterrupted").iloc[0]
    pd.testing.assert_series_equal(read_job_metrics(interrupted_directory).iloc[1], expected, check_names=False)


@pytest.mark.parametrize(
    ("objective", "overrides"),
    [
        ("val/one_step_rmse", "experiment=tune data.change_at=300 data.sensors=12 trainer.max_steps=1"),
        ("rmse", "experiment=tune_filter data.trajectories=2 data.steps=60"),
    ],
)
def test_optuna_minimises_the_objective(tmp_path, objective, overrides):
    run_sweep(tmp_path, *overrides.split(), "hydra.sweeper.n_trials=2", "logger=none")
    objectives = read_job_metrics(tmp_path)[objective]
    best_value = OmegaConf.load(tmp_path / "optimization_results.yaml").best_value
    assert best_value == pytest.approx(objectives.min(), abs=1e-9) and objectives.min() < objectives.max()


@pytest.mark.parametrize(("direction", "expected"), [("maximize", 2), ("minimize", 1)])
def test_a_failed_trial_is_not_the_best(run_report, tmp_path, direction, expected):
    sweeper = "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", f"hydra.sweeper.direction={direction}"
    with pytest.raises(SystemExit, match="1"):
        run_probe_sweep(tmp_path / "sweep", *sweeper, "hydra.sweeper.n_jobs=1", f"seed=1,2,{probe_task.FAILING_SEED}")
    assert OmegaConf.load(tmp_path / "sweep/optimization_results.yaml").best_params == {"seed": expected}
    assert run_report(tmp_path / "sweep", "task.metrics=[score]").metrics["best/score"] == expected


def test_no_trial_is_the_best_if_all_fail(tmp_path):
    with pytest.raises(SystemExit, match="1"):
        run_probe_sweep(tmp_path, "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", f"seed={probe_task.FAILING_SEED}")
    assert not (tmp_path / "optimization_results.yaml").exists()


def test_the_report_lists_jobs_that_never_started(run_report, tmp_path, monkeypatch):
    def run_interrupted_task(job):
        if job.settings.seed == 2:
            raise KeyboardInterrupt
        return Result("Probe", None)

    monkeypatch.setattr(probe_task, "run_probe", run_interrupted_task)
    with pytest.raises(SystemExit, match="130"):
        run_probe_sweep(tmp_path / "sweep", "seed=1,2,3")
    table = run_report(tmp_path / "sweep").table("summary.csv")
    assert table["status"].tolist() == ["finished", "interrupted", "not started"] and table["seed"][2] == 3


def test_the_report_ranks_by_a_test_metric_only_on_request(run_report, tmp_path, monkeypatch):
    def run_scored_task(job):
        metrics = {"val/free_run_rmse": job.settings.seed, "test/free_run_rmse": 10 - job.settings.seed}
        return Result("Probe", "val/free_run_rmse", metrics | {"test/linear_free_run_rmse": 20})

    monkeypatch.setattr(probe_task, "run_probe", run_scored_task)
    run_probe_sweep(tmp_path / "sweep", "seed=1,2")
    for overrides, expected in (((), 9), (("task.rank_by=test/free_run_rmse",), 8)):
        metrics = run_report(tmp_path / "sweep", *overrides).metrics
        assert metrics["best/test/free_run_rmse"] == expected and metrics["best/test/linear_free_run_rmse"] == 20
