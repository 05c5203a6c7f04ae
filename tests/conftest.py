import gc
import itertools
import json
import math
import os
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings

from latentdrift import cli
from latentdrift.reporting import progress

os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_MODE="offline")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
gc.set_threshold(100_000)  # full collections over the libraries' objects are slow
settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
progress.DELAY_SECONDS = math.inf  # so that standard error does not depend on the machine's speed

SLOW_FIXTURES = {"plant", "small_runs", "track_overrides", "trained"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign the tests that share a slow fixture to the same worker."""
    for item in items:
        for name in SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


class Run:
    """The output directory of a finished job."""

    def __init__(self, path):
        self.path = Path(path)

    def __str__(self):
        return str(self.path)

    @property
    def metrics(self):
        return json.loads((self.path / "metrics.json").read_text())

    def table(self, name):
        return pd.read_csv(self.path / name)


def run_main(*arguments):
    """Run the `latentdrift` command in this process."""
    with patch.object(sys, "argv", ["latentdrift", *map(str, arguments)]):
        cli.main()


def run_command(output_directory, *overrides):
    run_main(*overrides, "logger=none", f"hydra.run.dir={output_directory}")
    return Run(output_directory)


@pytest.fixture
def run(tmp_path):
    """A function that runs the command, each time in a new output directory."""
    run_indices = itertools.count()
    return lambda *overrides: run_command(tmp_path / f"run{next(run_indices)}", *overrides)


@pytest.fixture
def run_failing_cli(run, capsys):
    """A function that runs a command that must fail, and returns its one-line error message."""

    def run_and_get_error(*overrides):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            run(*overrides)
        assert exit_info.value.code == 1
        (line,) = capsys.readouterr().err.strip().splitlines()
        return line

    return run_and_get_error


@pytest.fixture(scope="session")
def data_directory():
    """The directory of public data sets, which is not part of the repository."""
    directory = Path(os.environ.get("LATENTDRIFT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("set LATENTDRIFT_DATA to the directory of public data sets")
    return directory


def simulate_plant_log(rows, seed):
    """Return a log of a first-order lag in series with a saturating lag, observed with noise."""
    rng = np.random.default_rng(seed)
    inputs = np.repeat(rng.uniform(-2, 2, rows // 10 + 1), 10)[:rows]
    first_state, second_state = 0.0, 0.0
    responses = np.empty(rows)
    for row in range(rows):
        responses[row] = second_state
        second_state = 0.8 * second_state + 0.4 * np.tanh(2 * first_state)
        first_state = 0.7 * first_state + 0.3 * inputs[row]
    outputs = 20 + responses + 0.03 * rng.normal(size=rows)
    return pd.DataFrame({"time": 0.5 * np.arange(rows), "u": inputs, "y": outputs})


@pytest.fixture(scope="session")
def plant(tmp_path_factory):
    """A training run on a plant's `log.csv`. That file and a second log, `new.csv`, are in the parent directory."""
    directory = tmp_path_factory.mktemp("plant")
    simulate_plant_log(800, 0).to_csv(directory / "log.csv", index=False)
    simulate_plant_log(300, 1).to_csv(directory / "new.csv", index=False)
    data_overrides = f"data.path={directory}/log.csv", "data.inputs=[u]", "data.outputs=[y]"
    return run_command(directory / "run", "task=train", "data=file", *data_overrides, "model.members=1")


@pytest.fixture(scope="session")
def small_runs(tmp_path_factory):
    """The output directories, by task, of a small job of each task that has a W&B workspace."""
    directory = tmp_path_factory.mktemp("small")
    overrides_by_task = {
        "train": "model=recursive_ssm data=switched_linear data.change_at=400 trainer.max_steps=3",
        "track": f"task=track ckpt_path={directory}/train data=switched_linear data.steps=200",
        "perturbation_study": "experiment=perturbation model=known data.steps=70 task.perturbations=8 "
        "task.agreement_particles=256 task.particle_counts=[8,16]",
        "planning_study": "experiment=planning task.episodes=2 task.steps=4 task.samples=64 "
        "task.initial_iterations=2 task.drifts=[0,3] data.trajectories=1",
        "switching_study": "experiment=switching data.change_at=300 task.settling=200 task.seeds=2 "
        "task.adaptation_runs=4 task.gammas=[0.99] task.stability_runs=2 trainer.max_steps=3 "
        f"+callbacks.losses._target_=user_extensions.LossRecorder +callbacks.losses.path={directory}/losses.txt",
    }
    for task, overrides in overrides_by_task.items():
        run_main(*overrides.split(), f"hydra.run.dir={directory / task}")
    return {task: directory / task for task in overrides_by_task}
