"""A launch never replaces a user's file, or the results of another of its jobs."""

import json

import pytest
from conftest import run_main
from probe_task import PROBE_TASK

from latentdrift import LatentDriftError
from latentdrift.cli.sweep import claim_output_directory

OPTUNA = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1"


def run_sweep(directory, *overrides):
    run_main("-m", *PROBE_TASK, "seed=0,1", "logger=none", f"hydra.sweep.dir={directory}", *overrides)


@pytest.mark.parametrize(
    ("name", "contents", "overrides"),
    [
        ("multirun.yaml", "hydra:\n  mode: MULTIRUN\n", ()),
        ("multirun.yaml", "[not: yaml", ()),
        ("planned_jobs.json", '["calibrate"]', ()),
        ("planned_jobs.json", "not JSON", ()),
        ("optimization_results.yaml", "best_value: 1\n", OPTUNA),
    ],
)
def test_sweep_keeps_a_file_that_it_did_not_write(tmp_path, capsys, name, contents, overrides):
    (tmp_path / name).write_text(contents)
    with pytest.raises(SystemExit, match="1"):
        run_sweep(tmp_path, *overrides)
    assert f"this sweep writes {name}" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == [contents]


@pytest.mark.parametrize(("overrides", "expected_seeds"), [((), ["seed=0", "seed=1"]), (OPTUNA, [])])
def test_sweep_replaces_its_own_files(tmp_path, overrides, expected_seeds):
    for _ in range(2):
        run_sweep(tmp_path, *overrides)
    planned_jobs = json.loads((tmp_path / "planned_jobs.json").read_text())
    assert len(planned_jobs) == 2
    assert [override for job in planned_jobs for override in job if "seed" in override] == expected_seeds


def test_constant_subdirectory_is_rejected_before_any_job(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run_sweep(tmp_path, "hydra.sweep.subdir=same")
    assert "set hydra.sweep.subdir" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_only_one_configuration_of_a_launch_claims_a_directory(tmp_path):
    for launch_id, seed in (("first", 0), ("first", 0), ("second", 1)):
        claim_output_directory(tmp_path, launch_id, tmp_path / "job", [f"seed={seed}"])
    with pytest.raises(LatentDriftError, match=r"hydra\.sweep\.subdir"):
        claim_output_directory(tmp_path, "first", tmp_path / "job", ["seed=1"])


@pytest.mark.parametrize("directory", ["log.csv", "log.csv/run"])
@pytest.mark.parametrize(("key", "flags"), [("hydra.run.dir", ()), ("hydra.sweep.dir", ("-m",))])
def test_output_directory_is_a_file(tmp_path, capsys, directory, key, flags):
    (tmp_path / "log.csv").write_text("y\n1\n")
    with pytest.raises(SystemExit, match="1"):
        run_main(*flags, *PROBE_TASK, "logger=none", f"{key}={tmp_path / directory}")
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{key} is {tmp_path / directory}, but {tmp_path / 'log.csv'} is a file" in line


def test_job_does_not_replace_another_job_of_its_launch(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run_sweep(tmp_path, "hydra.sweep.subdir=${hydra.job.name}")
    assert "another job of this sweep" in capsys.readouterr().err
    (metrics_path,) = tmp_path.glob("*/metrics.json")
    assert json.loads(metrics_path.read_text())["score"] == 0
