"""A job never destroys a file that it did not write, and its results survive a failure at any point."""

import itertools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import probe_task
import pytest
from conftest import run_command
from hydra.core.global_hydra import GlobalHydra
from probe_task import PROBE_TASK

from latentdrift.errors import LatentDriftError
from latentdrift.reporting.result import Result
from latentdrift.storage.job_record import JobRecord
from latentdrift.storage.run_directory import RunDirectory

VERSION_1 = Path(__file__).parent / "stored" / "version-1"
RESULT_NAMES = "metrics.json", "model.ckpt", "report.html"


class PowerLoss(BaseException):
    pass


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def publish_files(path, task, contents, names=RESULT_NAMES, input_files=()):
    directory = RunDirectory(path)
    with directory.hold_lock(), directory.stage_results() as staging_directory:
        record = JobRecord(task, [contents], start_time=0)
        directory.save_attempt(record)
        for name in names:
            (staging_directory / name).write_text(contents)
        directory.publish_results(record, input_files)


def get_published_contents(path):
    """Return the contents that all the result files share with their record, or None if there is no record."""
    record = RunDirectory(path).load_record()
    if record is None:
        return None
    assert [(path / name).read_text() for name in RESULT_NAMES] == record.overrides * len(RESULT_NAMES)
    return record.overrides[0]


def inject_failure(monkeypatch, failing_index, error):
    """Make one file operation raise. After a `PowerLoss`, every later one raises too. Return the list of calls."""
    calls = []

    def wrap_operation(operation):
        def run_operation(*arguments, **keywords):
            calls.append(operation)
            call_index = len(calls) - 1
            if call_index == failing_index or (call_index > failing_index and error is PowerLoss):
                raise error
            return operation(*arguments, **keywords)

        return run_operation

    for name in ("replace", "fsync", "unlink", "mkdir", "rmdir"):
        monkeypatch.setattr(os, name, wrap_operation(getattr(os, name)))
    return calls


@pytest.mark.parametrize("error", [PermissionError, PowerLoss])
@pytest.mark.parametrize("task", ["train", "simulate"])
def test_results_survive_a_failure_at_every_step(tmp_path, monkeypatch, task, error):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    outcomes = set()
    for failing_index in itertools.count():
        path = tmp_path / str(failing_index)
        publish_files(path, "train", "old")
        with monkeypatch.context() as patch, suppress(error, LatentDriftError):
            calls = inject_failure(patch, failing_index, error)
            publish_files(path, task, "new")
        get_published_contents(path)  # a record never describes mixed files, even before the recovery
        RunDirectory(path).recover_publication()
        contents = get_published_contents(path)
        outcomes.add(contents)
        if contents == "new" and task != "train":
            assert [(path / "earlier-train" / name).read_text() for name in RESULT_NAMES] == ["old"] * 3
        publish_files(path, task, "newest")
        assert get_published_contents(path) == "newest"
        if len(calls) <= failing_index:
            break
    assert outcomes == {"old", "new"}


def test_a_file_that_cannot_be_renamed_costs_neither_result(tmp_path, monkeypatch, capsys):
    run_command(tmp_path, *PROBE_TASK, "seed=1")
    earlier_files = read_files(tmp_path)
    replace_file = os.replace

    def replace_unless_open(source, target):
        if tmp_path / "report.html" in (Path(source), Path(target)):
            raise PermissionError("the file is open in another program")
        replace_file(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_open)
    with pytest.raises(SystemExit, match="1"):
        run_command(tmp_path, *PROBE_TASK, "seed=2")
    assert str(tmp_path / "unpublished") in capsys.readouterr().err
    assert earlier_files.items() <= read_files(tmp_path).items()
    assert json.loads((tmp_path / "unpublished/metrics.json").read_text())["score"] == 2


def test_a_job_recovers_the_run_directory_that_it_reads(tmp_path, monkeypatch, run):
    path, replace_file = tmp_path / "training", os.replace

    def replace_until_checkpoint(source, target):
        if Path(target) == path / "model.ckpt":
            raise PowerLoss
        replace_file(source, target)

    with monkeypatch.context() as patch, pytest.raises(PowerLoss):
        patch.setattr(os, "replace", replace_until_checkpoint)
        publish_files(path, "train", "new")
    run(*PROBE_TASK, f"ckpt_path={path}")
    assert get_published_contents(path) == "new"


@pytest.mark.parametrize("name", ["data.csv", "config.yaml", "job.json", "attempt.json", "attempt.log"])
def test_a_users_file_is_not_replaced(tmp_path, capsys, name):
    (tmp_path / name).write_text('{"owner": "user"}')
    with pytest.raises(SystemExit, match="1"):
        run_command(tmp_path, *PROBE_TASK)
    assert str(tmp_path / name) in capsys.readouterr().err
    assert (tmp_path / name).read_text() == '{"owner": "user"}' and not (tmp_path / "metrics.json").exists()


def test_an_input_is_not_replaced(tmp_path):
    data_path = Path(shutil.copy(VERSION_1 / "rows.csv", tmp_path / "track.csv"))
    with pytest.raises(SystemExit, match="1"):
        run_command(
            tmp_path, "task=track", f"ckpt_path={VERSION_1}/recursive.ckpt", "data=file", f"data.path={data_path}"
        )
    assert data_path.read_bytes() == (VERSION_1 / "rows.csv").read_bytes()


def test_only_unmodified_results_of_the_same_task_are_discarded(tmp_path):
    names = "unmodified", "edited", "input"
    publish_files(tmp_path, "track", "old", names)
    (tmp_path / "edited").write_text("annotated")
    (tmp_path / "unknown").write_text("user's")
    publish_files(tmp_path, "track", "new", (*names, "unknown"), input_files=[tmp_path / "input"])
    assert {name: contents for name, contents in read_files(tmp_path).items() if name.startswith("earlier-")} == {
        "earlier-track/edited": b"annotated",
        "earlier-track/input": b"old",
        "earlier-files/unknown": b"user's",
    }


def test_alternating_tasks_keep_every_checkpoint(tmp_path):
    for index, task in enumerate(["train", "simulate", "train", "filter", "simulate", "train"]):
        publish_files(tmp_path, task, str(index), ["report.html"] if task == "filter" else RESULT_NAMES)
        RunDirectory(tmp_path).reject_collisions(RESULT_NAMES)
    assert sorted(path.read_text() for path in tmp_path.rglob("model.ckpt")) == ["0", "1", "2", "4", "5"]


def test_another_task_keeps_the_progress_of_an_interrupted_training(tmp_path):
    resume_directory = RunDirectory(tmp_path).get_resume_directory("train", "0" * 64)
    resume_directory.mkdir(parents=True)
    publish_files(tmp_path, "simulate", "simulated")
    assert resume_directory.is_dir()
    publish_files(tmp_path, "train", "trained")
    assert not resume_directory.parent.exists()


def test_a_second_job_is_rejected_and_changes_nothing(tmp_path, monkeypatch, capsys):
    def run_second_job(job):
        monkeypatch.undo()
        GlobalHydra.instance().clear()
        earlier_files = read_files(tmp_path)
        assert "attempt.json" in earlier_files
        with pytest.raises(SystemExit, match="1"):
            run_command(tmp_path, *PROBE_TASK)
        assert read_files(tmp_path) == earlier_files
        return Result("Probe", None, {"first_job": 1})

    monkeypatch.setattr(probe_task, "run_probe", run_second_job)
    assert run_command(tmp_path, *PROBE_TASK).metrics == {"first_job": 1}
    assert "another job is running" in capsys.readouterr().err


def test_the_files_of_a_version_1_directory_are_known(tmp_path):
    released_files = read_files(VERSION_1 / "run")
    for name in ("same", "other"):
        shutil.copytree(VERSION_1 / "run", tmp_path / name)
    assert set(RunDirectory(tmp_path / "same").load_record().file_digests) == released_files.keys() - {"job.json"}
    assert "score" in run_command(tmp_path / "same", *PROBE_TASK).metrics
    assert not list((tmp_path / "same").glob("earlier-*"))
    publish_files(tmp_path / "other", "train", "new")
    assert read_files(tmp_path / "other/earlier-simulate") == {name: released_files[name] for name in RESULT_NAMES}


def test_a_record_of_a_later_version_is_rejected(tmp_path):
    (tmp_path / "job.json").write_text('{"format_version": 99}')
    with pytest.raises(LatentDriftError, match="format version 99"):
        RunDirectory(tmp_path).load_record()
