"""Weights & Biases: what is uploaded, the user's own settings, and a server that does not respond."""

import json
import os
import runpy
import threading
from pathlib import Path

import pandas as pd
import probe_task
import pytest
import wandb
from conftest import run_main
from probe_task import PROBE_TASK
from wandb_helpers import MockWandbServer, get_logged_keys, get_run_attributes, read_offline_runs

from latentdrift.reporting.result import Result, Section


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A W&B session with no credentials, whose server is a mock."""
    server = MockWandbServer()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    wandb.teardown()
    for name in [name for name in os.environ if name.startswith("WANDB_") and name != "WANDB_ERROR_REPORTING"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "wandb-config"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    yield server
    wandb.teardown()
    server.shutdown_event.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def logged_in_server(server, tmp_path):
    """wandb stores the key under the host and the port, where `requests` looks up the host alone."""
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:{server.server_port} login user password {'a' * 40}\n")
    return server


def test_data_rows_are_uploaded_only_on_request(plant, tmp_path):
    data_path = plant.path.parent / "new.csv"
    overrides = "task=filter", f"ckpt_path={plant}", "data=file", f"data.path={data_path}"
    run_main(*overrides, f"hydra.run.dir={tmp_path}/private")
    run_main(*overrides, f"hydra.run.dir={tmp_path}/shared", "logger.upload_data=true")
    (private_run,), (shared_run,) = read_offline_runs(tmp_path / "private"), read_offline_runs(tmp_path / "shared")
    assert {"log_likelihood", "curves/ess", "row"} <= get_logged_keys(private_run)
    assert '"training"' in json.dumps(private_run)
    for text in ("figures/one_step_predictions", "estimates.csv"):
        assert text in json.dumps(shared_run) and text not in json.dumps(private_run)

    def count_stored_values(run_name, values):
        paths = (tmp_path / run_name / "wandb").rglob("*")
        stored_bytes = b"".join(path.read_bytes() for path in paths if path.is_file())
        return sum(value[:9].encode() in stored_bytes for value in values if len(value) >= 9)

    predictions = pd.read_csv(tmp_path / "private/estimates.csv", dtype=str)["y_pred"]
    assert count_stored_values("shared", predictions) > len(predictions) / 2
    assert count_stored_values("private", predictions) == 0
    assert count_stored_values("private", pd.read_csv(data_path, dtype=str)["y"]) == 0


def test_a_wandb_error_costs_no_result(tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    run_main(*PROBE_TASK, f"hydra.run.dir={tmp_path}")
    assert (tmp_path / "metrics.json").exists()


def test_a_wandb_error_does_not_stop_the_lightning_logger(tmp_path, monkeypatch):
    def run_logging_task(job):
        logger = job.dashboard.create_lightning_logger()
        logger.log_metrics({"val/loss": 1.0, "epoch": 0}, step=0)
        logger.experiment.finish()
        logger.log_metrics({"train/loss": 1.0, "epoch": 1}, step=1)
        return Result("Probe", None)

    monkeypatch.setattr(probe_task, "run_probe", run_logging_task)
    run_main(*PROBE_TASK, f"hydra.run.dir={tmp_path}")
    (records,) = read_offline_runs(tmp_path)
    assert {"val/loss", "train/loss", "epoch"} & get_logged_keys(records) == {"val/loss", "epoch"}


def test_without_a_login_the_run_is_offline_and_follows_the_environment(server, tmp_path, monkeypatch):
    environment = {"WANDB_PROJECT": "boiler", "WANDB_TAGS": "a,b", "WANDB_DIR": f"{tmp_path}/runs"}
    for name, value in (environment | {"WANDB_DATA_DIR": f"{tmp_path}/data"}).items():
        monkeypatch.setenv(name, value)
    result = Result("Probe", None, sections=[Section("Scores", table=pd.DataFrame({"score": [1]}))])
    monkeypatch.setattr(probe_task, "run_probe", lambda job: result)
    run_main(*PROBE_TASK, "logger.tags=[c]", f"hydra.run.dir={tmp_path}/run")
    (records,) = read_offline_runs(tmp_path / "runs")
    attributes = get_run_attributes(records)
    assert attributes["project"] == "boiler" and sorted(attributes["tags"]) == ["a", "b", "c"]
    assert any(path.is_file() for path in (tmp_path / "data").rglob("*"))
    assert not (tmp_path / "run/wandb").exists() and not server.created_run_ids


@pytest.mark.parametrize("failure", ["refused", "unresponsive"])
def test_an_unreachable_server_leaves_an_offline_run(logged_in_server, tmp_path, capsys, failure):
    logged_in_server.is_responsive = False
    if failure == "refused":
        logged_in_server.shutdown()
        logged_in_server.server_close()
    run_main(*PROBE_TASK, "logger.timeout=1", f"hydra.run.dir={tmp_path}/run")
    assert "Cannot start an online" in capsys.readouterr().out
    (records,) = read_offline_runs(tmp_path / "run")
    assert "score" in get_logged_keys(records)


def test_a_server_lost_during_the_job_leaves_an_offline_run(logged_in_server, tmp_path, monkeypatch):
    def run_disconnecting_task(job):
        logged_in_server.is_responsive = False
        return Result("Probe", None, {"score": 1}, sections=[Section("Scores", table=pd.DataFrame({"score": [1]}))])

    monkeypatch.setattr(probe_task, "run_probe", run_disconnecting_task)
    run_main(*PROBE_TASK, "logger.timeout=3", f"hydra.run.dir={tmp_path}/run")
    (records,) = read_offline_runs(tmp_path / "run")
    assert get_run_attributes(records)["run_id"] == logged_in_server.created_run_ids[0]
    assert "score" in get_logged_keys(records)


def test_a_resumed_job_continues_its_run_and_a_repeated_job_does_not(tmp_path, monkeypatch):
    run_ids = []

    def run_interrupted_task(job):
        run_ids.append(job.dashboard.create_lightning_logger().version)
        if len(run_ids) == 1:
            raise KeyboardInterrupt
        return Result("Probe", None)

    monkeypatch.setattr(probe_task, "run_probe", run_interrupted_task)
    arguments = *PROBE_TASK, f"hydra.run.dir={tmp_path}"
    with pytest.raises(SystemExit, match="130"):
        run_main(*arguments)
    run_main(*arguments)
    run_main(*arguments)
    assert run_ids[0] == run_ids[1] != run_ids[2]


def test_each_workspace_panel_names_a_logged_key(small_runs):
    script = runpy.run_path(str(Path(__file__).parents[1] / "scripts/workspaces.py"))
    assert len(script["build_workspaces"]("entity", "project")) == 5
    for job_type, sections in script["build_layouts"]().items():
        (records,) = read_offline_runs(small_runs[job_type])
        keys = get_logged_keys(records)
        for panel in (panel for panels in sections.values() for panel in panels):
            names = getattr(panel, "metrics", None) or getattr(panel, "media_keys", None) or [panel.x, *panel.y]
            for name in (name.replace("test/", "val/") for name in names):  # a simulator has no data.test_path
                assert any(key == name or key.startswith((f"{name}.", f"{name}/")) for key in keys), name
