"""Tasks with `device=cuda` give the CPU's results: on a GPU if there is one, and otherwise on a simulated device."""

from contextlib import nullcontext

import pytest
import torch
from conftest import simulate_plant_log

pytest.importorskip("triton")
simulate_cuda = pytest.importorskip("simulated_cuda").simulate_cuda
use_cuda = nullcontext if torch.cuda.is_available() else simulate_cuda
SHORT_RUN = "model=known data.trajectories=1 data.steps=3 filter.particles=32"


def assert_same_metric(run, overrides, metric_name, cuda_overrides="device=cuda"):
    expected = run(*overrides.split()).metrics[metric_name]
    with use_cuda():
        actual = run(*overrides.split(), *cuda_overrides.split()).metrics[metric_name]
    assert actual == pytest.approx(expected, rel=1e-2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="checks the simulated device")
def test_simulated_device_enforces_device_rules():
    with simulate_cuda():
        values = torch.ones(2).to("cuda") * 2
        assert values.is_cuda
        assert values.cpu().numpy().tolist() == [2, 2]
        with pytest.raises(AssertionError, match="CUDA and the CPU"):
            values + torch.ones(2)
        with pytest.raises(AssertionError, match="NumPy"):
            values.numpy()


@pytest.mark.parametrize(
    ("overrides", "metric_name"),
    [
        (f"task=smooth {SHORT_RUN}", "rmse"),
        (
            "task=control model=known data=pendulum task.steps=2 task.episodes=1 task.samples=32 task.horizon=3 "
            "task.initial_iterations=1 filter.particles=32",
            "mean_return",
        ),
    ],
)
def test_task_on_the_triton_backend(overrides, metric_name, run):
    assert_same_metric(run, overrides, metric_name)


def test_training(run, tmp_path):
    simulate_plant_log(300, 0).to_csv(tmp_path / "log.csv", index=False)
    overrides = f"data=file data.path={tmp_path}/log.csv data.inputs=[u] data.outputs=[y]"
    settings = "model.latent_size=2 model.members=1 trainer.max_epochs=1 trainer.refit=false"
    assert_same_metric(run, f"{overrides} {settings}", "val/one_step_rmse", "trainer.accelerator=cuda")
