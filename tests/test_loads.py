"""Load changes in the log of a nonlinear plant, against the plant's equations."""

import numpy as np
import pytest
import torch
from conftest import create_generator
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.models.neural import NeuralModel
from latentdrift.settings.training import NeuralSettings, TrainerSettings
from latentdrift.training.neural.latent_data import LatentTrainingData, Units
from latentdrift.training.neural.load_states import convert_loads_to_states
from latentdrift.training.neural.loads import LoadChange, append_validation_loads, find_load_changes
from latentdrift.training.neural.nonlinear import NonlinearFitter
from latentdrift.training.neural.structure import propose_input_structures
from latentdrift.training.stages import StageRunner

ROWS = np.arange(600)


def simulate_saturating_sensor(load):
    random = np.random.default_rng(0)
    u = random.uniform(-1, 1, len(ROWS) // 12).repeat(12)
    y = np.tanh(2 * lfilter([0, 0.2], [1, -0.8], u + load)) + random.normal(0, 0.02, len(ROWS))
    return ld.Series.from_arrays(y, u)


@pytest.mark.parametrize(("load", "expected_rows"), [(0.4 * (ROWS >= 250), [250]), (0, [])], ids=["step", "none"])
def test_load_step_behind_a_saturating_sensor_is_located(load, expected_rows):
    series, settings = simulate_saturating_sensor(load), NeuralSettings()
    structure = propose_input_structures(*ld.split(series), settings)[0]
    data = LatentTrainingData(series, Units.build_from_series(series), structure, 0)
    runner = StageRunner(TrainerSettings(enable_progress_bar=False))
    changes = find_load_changes(NonlinearFitter(data, data.build_objective(settings, data.grid), settings, runner))
    assert_allclose([change.centre * len(ROWS) for change in changes], expected_rows, atol=12)


def test_validation_rows_keep_the_last_load_of_their_trajectory():
    train, validation = ld.split(ld.Series.from_arrays(np.zeros((2, 50, 1))))
    loads = append_validation_loads(validation, train, [LoadChange(0.75, 0.01)]).inputs
    assert loads[:, 0].tolist() == [-1] * 10 + [1] * 10


def test_load_state_has_the_effect_of_the_input_that_it_replaces():
    generator = create_generator()
    model = NeuralModel(
        2, 1, 2, 0.5, hidden=[3], taps=[(0, 1), (1, 0)], disturbance_count=1, integrator_count=1
    ).double()
    buffers = model.drift.input_mean, model.disturbance_drift, model.disturbance_matrix, model.integrator_axes
    for values in (*model.parameters(), *buffers):
        values.detach().normal_(generator=generator)
    model.bounds[:] = torch.tensor([[-0.1], [0.1]])
    converted = convert_loads_to_states(model, 1, 100)
    x, u = (torch.randn(1, 1, size, generator=generator).double() for size in (4, 2))
    extended, dt = torch.cat([x[..., :2], u[..., 1:], x[..., 2:]], -1), torch.tensor([[[0.5]]]).double()
    next_state = converted.transition(extended, u[..., :1], dt).mean
    torch.testing.assert_close(next_state[..., [0, 1, 3, 4]], model.transition(x, u, dt).mean)
    torch.testing.assert_close(next_state[..., 2], u[..., 1], rtol=0, atol=1e-4)
    torch.testing.assert_close(converted.decode(extended, u[..., :1]), model.decode(x, u))
