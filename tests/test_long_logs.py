"""Nonlinear identification from 5,000 training rows or more."""

import numpy as np
import pytest
import torch
from conftest import create_generator
from plants import simulate_open_loop
from torch.testing import assert_close

import latentdrift as ld
from latentdrift.evaluation.metrics import compute_rmse
from latentdrift.settings.training import NeuralSettings, TrainerSettings
from latentdrift.training.neural.fitter import ObserverFitter
from latentdrift.training.neural.latent_data import LatentTrainingData, Units
from latentdrift.training.neural.structure import propose_input_structures
from latentdrift.training.stages import StageRunner


def simulate_axis(row_count, pulse_height):
    """A position loop around a mass with Coulomb friction and an encoder. Pulses are added to its force."""
    dt, time = 0.004, 0.004 * np.arange(row_count)
    references = 0.1 * np.sin(1.3 * time) + 0.02 * np.sin(4.1 * time)
    pulses = pulse_height * (time % 1 > 0.5)
    disturbances = np.random.default_rng(0).normal(0, 0.005, row_count)
    position, velocity, previous_reading, rows = 0.0, 0.2, -0.2 * dt, []
    for reference, pulse, disturbance in zip(references, pulses, disturbances, strict=True):
        reading = round(position, 5)
        force = 900 * (reference - reading) - 35 * (reading - previous_reading) / dt + pulse
        rows.append((reading, force))
        previous_reading = reading
        for _ in range(4):
            velocity += dt / 4 * (force + disturbance - 3 * velocity)
            velocity = np.sign(velocity) * max(0, abs(velocity) - dt / 4 * 0.3)
            position += dt / 4 * velocity
    return ld.Series.from_arrays(*np.transpose(rows))


def create_runner():
    return StageRunner(TrainerSettings(enable_progress_bar=False))


def test_friction_learned_under_feedback_predicts_the_response_to_pulses():
    learner = ld.NeuralLearner(create_runner(), latent_size=2, diffusion="constant")
    model, test_series = learner.fit(*ld.split(simulate_axis(6500, 0))), simulate_axis(2500, 2)
    predicted = ld.forecast(ld.ConsistentFilter(model), test_series, 50, create_generator(), band=False).predicted
    assert compute_rmse((predicted - test_series.outputs)[50:]) < 0.05 * test_series.outputs.std()


@pytest.mark.parametrize("sizes", [{}, {"hidden": [5, 4], "decoder_hidden": [3]}])
@torch.no_grad()
def test_added_state_keeps_the_predictions(sizes):
    series, settings, generator = simulate_axis(500, 2), NeuralSettings(**sizes), create_generator()
    structure = propose_input_structures(series, series, settings)[0]
    data = LatentTrainingData(series, Units.build_from_series(series), structure, 0)
    fitter = ObserverFitter(data, data.build_objective(settings, data.grid), settings, create_runner())
    observer = fitter.build_observer(2, settings.hidden or [6], settings.decoder_hidden or [])
    observer.load_parameter_vector(0.1 * torch.randn(len(observer.flatten_parameters()), generator=generator))
    windows = data.grid.extract_windows(np.array([0, 100]), 10)
    rollout = fitter.add_state(observer)(windows)
    assert_close(rollout.errors, observer(windows).errors)
    assert rollout.points[-1, :, 2].abs().min() > 0


def test_members_that_are_wider_than_the_default_distilled_model_are_merged():
    runner = StageRunner(TrainerSettings(enable_progress_bar=False, max_steps=1))
    learner = ld.NeuralLearner(runner, latent_size=4, members=2, horizon=8, lags=4, diffusion="constant")
    learner.fit(*ld.split(simulate_open_loop(6500)))
    assert "merging" in {record["stage"] for record in runner.history}
