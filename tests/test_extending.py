"""A user's callbacks, learners, tasks and YAML files, through the command."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import latentdrift as ld

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL_DATA = ["data.trajectories=5", "data.steps=60"]


@pytest.fixture
def config_directory(tmp_path, monkeypatch):
    """The `--config-dir` option for the example YAML files and a few more."""
    monkeypatch.syspath_prepend(EXAMPLES)
    directory = shutil.copytree(EXAMPLES / "conf", tmp_path / "conf")
    (directory / "model/oracle.yaml").write_text("_target_: user_extensions.OracleLearner\n")
    (directory / "task").mkdir()
    (directory / "task/count.yaml").write_text("_target_: user_extensions.count_rows\noffset: 0\n")
    return f"--config-dir={directory}"


def test_callback_sees_the_validation_loss(run, tmp_path):
    callback = "+callbacks.mine._target_=user_extensions.LossRecorder", f"+callbacks.mine.path={tmp_path}/losses.txt"
    training = run(*SMALL_DATA, "trainer.max_steps=2", "model.hidden=[4]", "model.diffusion=constant", *callback)
    losses = np.loadtxt(tmp_path / "losses.txt", ndmin=1)
    assert len(losses) == training.metrics["epochs"] > 0
    assert np.isfinite(losses).all()


def test_callback_reaches_every_trial_of_the_switching_study(small_runs):
    losses = np.loadtxt(small_runs["switching_study"].parent / "losses.txt")
    assert len(losses) == 2 * 2 * 3  # systems × seeds × models, one epoch each


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+callbacks.mine._target_=no_such_module.Callback", "No module named 'no_such_module'"),
        ("+callbacks.mine._target_=user_extensions.LossRecorder", "'path'"),
        ("+callbacks.mine._target_=user_extensions.CountSettings", "not a pytorch_lightning.Callback"),
        ("+callbacks.mine.path=losses.txt", "callbacks.mine._target_ is not set"),
        ("task=filter model=known +callbacks.mine._target_=x.Y", "callbacks.mine._target_ is set, but"),
    ],
)
def test_invalid_callback_is_rejected(run_failing_cli, overrides, message):
    assert message in run_failing_cli(*overrides.split())


def test_learner_trains_under_compare(run, config_directory):
    overrides = config_directory, "task=compare", "task.filters=[ekf]", *SMALL_DATA
    learned = run(*overrides, "model=oracle", "+model.fit_seconds=0.2")
    assert learned.metrics["ekf/rmse"] == run(*overrides, "model=known").metrics["ekf/rmse"]
    assert learned.metrics["train_seconds"] >= 0.2


def test_latent_learner_is_not_scored_against_the_true_states(run, config_directory):
    comparison = run(
        config_directory, "task=compare", "task.filters=[ekf]", *SMALL_DATA, "model=oracle", "+model.latent=true"
    )
    assert "ekf/one_step_rmse" in comparison.metrics
    assert "ekf/rmse" not in comparison.metrics


def test_learner_with_nested_settings_trains_under_perturb(run, config_directory):
    size = "task.filters=[ekf]", "task.kinds=[none]", "task.perturbations=2", *SMALL_DATA
    perturbed = run(config_directory, "task=perturb", *size, "model=oracle", "+model.noise.sensor=0.02")
    assert perturbed.metrics["none/ekf/rmse"] < 0.5
    assert ld.Checkpoint.load(perturbed.path).model.settings.sensor_noise == 0.02


def test_task_uses_the_job_interface(run, config_directory):
    counted = run(config_directory, "task=count", "task.offset=1", "model=known", *SMALL_DATA)
    assert counted.metrics == {"row_count": 301, "state_count": 4}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=filter model=oracle", "needs a trained model"),
        ("model=oracle +model.noise.sensr=1", "unknown setting model.noise.sensr"),
        ("model=oracle +model.noise.sensor=low", "model.noise.sensor cannot be 'low'"),
        ("task=simulate data=van_der_pol data.mu=large", "data.mu cannot be 'large'"),
        ("task=filter data=van_der_pol model=spring +model.mass=1", "unexpected keyword argument 'mass'"),
        ("data=van_der_pol model=spring", "not a Learner"),
    ],
)
def test_invalid_settings_of_a_users_class_are_rejected(run_failing_cli, config_directory, overrides, message):
    assert message in run_failing_cli(config_directory, *overrides.split())
