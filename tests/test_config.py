"""Typed configuration, and the errors for invalid settings."""

import subprocess
import sys

import hydra
import pytest
from hydra.errors import ConfigCompositionException

from latentdrift.cli import config
from latentdrift.cli.schemas import register_schemas


def compose_config(*overrides):
    register_schemas()
    with hydra.initialize_config_dir(str(config.CONF), version_base="1.3"):
        return hydra.compose("config", list(overrides))


@pytest.mark.parametrize(
    ("key", "value"), [("seed", "x"), ("filter.particles", "many"), ("data.steps", "few"), ("trainer.refit", "maybe")]
)
def test_types_are_checked_at_composition(key, value):
    with pytest.raises(ConfigCompositionException) as error_info:
        compose_config(f"{key}={value}")
    assert config.describe_type_error(error_info.value).startswith(f"{key} cannot be {value!r}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("filter.partcles=3", "unknown setting filter.partcles; did you mean filter.particles?"),
        ("task=filter model=known +filter.partcles=3", "unknown setting filter.partcles"),
        ("task=filter model=known filter.particles=many", "filter.particles cannot be 'many'"),
        ("task=filter model=known filter.particles=1000000000", "filter.particles"),
        ("task=filter model=known filter.rate=fast", "innovation, difference, zero"),
        ("task=filter model=known data.steps=100000000", "the limits are"),
        ("task=filter model=known trainer.max_epochs=1", "trainer.max_epochs is set, but"),
        ("task=compare model=known estimator.c=2", "estimator.c is set, but"),
        ("model=recursive_ssm model.gate.threshold=high", "model.gate.threshold cannot be 'high'"),
        ("model=recursive_ssm model.alarm.hold_row=5", "did you mean model.alarm.hold_rows?"),
        ("model=recursive_ssm model.alarm.noise_ratio=0.5", "model.alarm.noise_ratio is 0.5"),
        ("task=compare model=known task.filters=[ukf]", "no option 'ukf'; choose from adaptive, "),
        ("device=mps", "device is 'mps'; choose cpu or cuda"),
        ("device=cuda:99", "device is cuda:99, but"),
        ("backend=jax", "auto, numba, triton, eager"),
        ("task=filter", "set ckpt_path"),
        ("task=flter", "task/flter"),
        ("task=filter ckpt_path=nowhere", "nowhere: no such file"),
        ("data=file data.path=nowhere.csv", "nowhere.csv: no such file"),
    ],
)
def test_invalid_setting_is_rejected(run_failing_cli, overrides, message):
    assert message in run_failing_cli(*overrides.split())


def test_help_does_not_import_torch():
    code = (
        "import sys; from latentdrift import cli; sys.argv[1:] = ['--help']\n"
        "try: cli.main()\n"
        "finally: assert 'torch' not in sys.modules"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "experiment=quickstart" in process.stdout
