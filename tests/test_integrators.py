"""A nonlinear model of an integrating plant, beyond its training range."""

import numpy as np
import pytest
import torch
from conftest import create_generator
from numpy.testing import assert_allclose

import latentdrift as ld
from latentdrift.models.model_error import ModelError
from latentdrift.models.neural import NeuralModel
from latentdrift.training.neural.integrators import find_integrator_axes

ROTATION = torch.tensor([[0.6, -0.8], [0.8, 0.6]], dtype=torch.float64)


def build_model(leak):
    """`p' = p + 0.1 v − leak p`, `v' = 0.5 v + 0.5 u` and `y = p`, in rotated coordinates."""
    model = NeuralModel(2, 1, 1, hidden=[2], bounded=True).double().requires_grad_(False)
    matrix = torch.tensor([[-leak, 0.1], [0, -0.5]], dtype=torch.float64)
    model.drift.matrix[:] = torch.cat([ROTATION @ matrix @ ROTATION.T, 0.5 * ROTATION[:, 1:]], 1)
    model.decoder.matrix[0, :2], model.process_variance[:], model.sensor_variance[:] = ROTATION[:, 0], 1e-10, 1e-6
    points = 2 * torch.rand(500, 3, generator=create_generator(), dtype=torch.float64) - 1
    points[:, :2] = points[:, :2] @ ROTATION.T
    model.bounds = 3 * torch.stack([points[:, :2].amin(0), points[:, :2].amax(0)])
    model.integrator_axes = find_integrator_axes(model.drift, points)
    return model


@pytest.mark.parametrize("leak", [0.02, 0.3])
def test_stable_plant_has_no_integrator_axes(leak):
    assert build_model(leak).integrator_axes is None


def test_stored_integrator_ramps_far_beyond_the_bounds(tmp_path):
    series = ld.Series.from_arrays(0.1 * np.arange(500), np.ones(500))
    ld.Checkpoint.trained_on(build_model(0.0), series, latent=True).save(tmp_path / "model.ckpt")
    model = ld.Checkpoint.load(tmp_path / "model.ckpt").model
    prediction = ld.forecast(ld.ConsistentFilter(model), series, 10, create_generator())
    assert_allclose(prediction.predicted[10:], series.outputs[10:], atol=0.01)


def test_forecast_holds_the_load_that_the_warmup_reveals():
    """A constant input balances a new load. Without the load, the output would rise by 0.02 in each row."""
    model = build_model(0.0)
    model.process_variance[:], model.sensor_variance[:] = 1e-6, 1e-4
    load_effect = torch.cat([0.001 * ROTATION[:, :1], torch.tensor([[-1e-4]]).double()])
    identity = torch.eye(1).double()
    model = model.append_disturbances(load_effect, 0.003 * identity, identity[0], identity)
    model.model_error = ModelError(0, 0, 1).double()
    model.model_error.offset_count.fill_(1)
    series = ld.Series.from_arrays(np.zeros(400), np.full(400, 0.2))
    assert abs(ld.forecast(ld.ExtendedKalmanFilter(model), series, 300, create_generator()).predicted[-1, 0]) < 0.1
