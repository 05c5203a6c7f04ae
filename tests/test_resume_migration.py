"""Repeating a command resumes the training that version 1 interrupted."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from conftest import Run, run_command, run_main

from latentdrift.cli import runner
from latentdrift.training.stages import Stage

# Version 1 left `run` on SIGINT, with 1 of 3 epochs saved, and wrote `expected_metrics.json` without that signal.
STORED_DIRECTORY = Path(__file__).parent / "stored" / "version-1" / "interrupted"
OVERRIDES = json.loads((STORED_DIRECTORY / "run" / "attempt.json").read_text())["overrides"]
FINGERPRINTS = json.loads((STORED_DIRECTORY / "fingerprints.json").read_text())  # by command, from version 1
USER_LEARNER_COMMAND = "model._target_=user_learner.Learner"


@pytest.fixture
def resume_directory(tmp_path, monkeypatch):
    """The version-1 resume directory, in a copy of the stored files that is the working directory."""
    shutil.copytree(STORED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    (path,) = (tmp_path / "run" / ".resume").iterdir()
    return path


def start_job(*overrides):
    """Interrupt the command at the start of its task, and return the job's resume directory."""
    with patch.object(runner, "run_task", side_effect=KeyboardInterrupt) as run_task, pytest.raises(SystemExit):
        run_command("run", *overrides)
    return run_task.call_args.args[0].resume_directory


@pytest.mark.parametrize(
    "arguments", [["hydra.run.dir=run"], ["-m", "hydra.sweep.dir=.", "hydra.sweep.subdir=run"]], ids=["run", "sweep"]
)
def test_repeated_command_trains_only_the_remaining_epochs(resume_directory, arguments):
    with patch.object(Stage, "finish_epoch", autospec=True, side_effect=Stage.finish_epoch) as finish_epoch:
        run_main(*arguments, *OVERRIDES)
    assert finish_epoch.call_count == 2
    metrics, expected_metrics = Run("run").metrics, json.loads(Path("expected_metrics.json").read_text())
    assert metrics["epochs"] == expected_metrics["epochs"]
    assert metrics["val/free_run_rmse"] == pytest.approx(expected_metrics["val/free_run_rmse"], rel=1e-3)
    assert not resume_directory.parent.exists()


@pytest.mark.parametrize("command", sorted(FINGERPRINTS.keys() - {USER_LEARNER_COMMAND}))
def test_version_1_fingerprint_is_recomputed(resume_directory, command):
    resume_directory.rename(resume_directory.with_name(FINGERPRINTS[command]))
    assert (start_job(*command.split()) / "stage-1.ckpt").is_file()


@pytest.mark.parametrize("override", ["seed=1", "data.encoding=cp1252", "callbacks.estimator_update=null"])
def test_changed_setting_prevents_resuming(resume_directory, override):
    assert not start_job(*OVERRIDES, override).exists()
    assert (resume_directory / "stage-1.ckpt").is_file()


def test_changed_input_file_prevents_resuming(resume_directory):
    with Path("log.csv").open("a") as file:
        file.write("0,0,0\n")
    assert not start_job(*OVERRIDES).exists()
    assert (resume_directory / "stage-1.ckpt").is_file()


def test_user_code_prevents_resuming(resume_directory, capsys):
    Path("user_learner.py").write_text("from latentdrift import NeuralLearner as Learner\n")
    source_path = resume_directory.rename(resume_directory.with_name(FINGERPRINTS[USER_LEARNER_COMMAND]))
    assert not start_job(USER_LEARNER_COMMAND).exists()
    assert (source_path / "stage-1.ckpt").is_file()
    assert "stored no digest of module user_learner" in capsys.readouterr().out
