"""The ensemble of a short log: its members' selection, and the distilled model's extrapolation."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.ops.threads import limit_to_one_thread
from latentdrift.settings.training import NeuralSettings, TrainerSettings
from latentdrift.training.neural.distillation import distil_members
from latentdrift.training.neural.ensemble import compute_correlation_time, drop_underfitted_members
from latentdrift.training.neural.fitter import ObserverFitter
from latentdrift.training.neural.latent_data import LatentTrainingData, Units
from latentdrift.training.neural.linear import fit_linear
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.structure import propose_input_structures
from latentdrift.training.stages import StageRunner
from latentdrift.training.windows import Windows


def create_runner() -> StageRunner:
    return StageRunner(TrainerSettings(enable_progress_bar=False))


@pytest.fixture(scope="module")
def fitter() -> ObserverFitter:
    """Of a first-order lag with a gain of 1."""
    random, settings = np.random.default_rng(0), NeuralSettings(lags=8, horizon=32)
    inputs = random.uniform(-1, 1, 150).repeat(4)
    series = ld.Series.from_arrays(lfilter([0, 0.2], [1, -0.8], inputs) + random.normal(0, 0.01, 600), inputs, dt=1.0)
    structure = propose_input_structures(*ld.split(series), settings)[0]
    data = LatentTrainingData(series, Units.build_from_series(series), structure, 0)
    return ObserverFitter(data, data.build_objective(settings, data.grid), settings, create_runner())


@pytest.fixture(scope="module")
def linear(fitter) -> Observer:
    return fit_linear(fitter, 1, None)


@torch.no_grad()
def build_member(fitter: ObserverFitter, linear: Observer, threshold: float, slope: float) -> Observer:
    """Return `linear`, with `slope` added to the drift's derivative where the output exceeds `threshold`."""
    member = fitter.add_perceptrons(linear)
    drift, steepness = member.drift, np.copysign(4, threshold)
    weight = steepness * member.decoder.matrix[0, 0].item()
    drift.weights[0][0] = torch.tensor([weight, 0])
    drift.biases[0][0], drift.weights[1][0, 0] = -steepness * threshold, slope / weight
    return member


@torch.no_grad()
def compute_steady_outputs(observer: Observer, input_levels: torch.Tensor) -> torch.Tensor:
    zeros = torch.zeros(200, len(input_levels), 1)
    return observer.decode_points(observer(Windows(zeros, zeros, zeros + input_levels[:, None], zeros + 1)).points[-1])


@pytest.mark.parametrize("thresholds", [(2.8, 3.0, -3.0), (2.8, 3.0)])
def test_distilled_model_is_stable_beyond_the_input_range_although_its_members_diverge(fitter, linear, thresholds):
    members = [build_member(fitter, linear, threshold, 0.5) for threshold in thresholds]
    input_levels = 1.4 * torch.tensor([fitter.data.grid.inputs.min(), fitter.data.grid.inputs.max()])
    for member in members:
        assert not compute_steady_outputs(member, input_levels).abs().max() < 100
    with limit_to_one_thread():
        observer = distil_members(fitter, members, linear)
    outputs = compute_steady_outputs(observer, input_levels)
    torch.testing.assert_close(outputs, compute_steady_outputs(linear, input_levels), rtol=0.15, atol=0)


def test_member_is_dropped_only_if_overfitting_cannot_explain_its_loss(fitter, linear):
    members = [build_member(fitter, linear, 0.5, slope) for slope in (0.1, 0.0, 0.001)]
    assert drop_underfitted_members(members, fitter.objective, fitter.data.grid) == members[1:]


@pytest.mark.parametrize("pole", [0.0, 0.8])
def test_correlation_time_is_that_of_an_autoregression(pole):
    errors = lfilter([1], [1, -pole], np.random.default_rng(0).normal(size=(1000, 50, 2)), axis=0)
    assert compute_correlation_time(errors) == pytest.approx((1 + pole) / (1 - pole), rel=0.1)


def test_short_log_under_feedback_gives_the_static_curve_of_an_equal_percentage_valve():
    random, inputs, outputs = np.random.default_rng(0), [], []
    state = integral = 0.3
    for setpoint in random.uniform(0.15, 0.85, 20).repeat(40):
        outputs.append(state + random.normal(0, 0.005))
        integral += 0.15 * (setpoint - outputs[-1])
        inputs.append(integral + 0.8 * (setpoint - outputs[-1]))
        state += (10 ** (inputs[-1] - 1) - state) / 8 + random.normal(0, 0.001)
    series = ld.Series.from_arrays(outputs, inputs, dt=1.0)
    model = ld.NeuralLearner(create_runner(), latent_size=1).fit(*ld.split(series))

    openings = np.array([0.3, 0.6, 0.9])
    held_inputs = openings[:, None, None].repeat(80, 1)
    future = ld.Series.from_arrays(np.full_like(held_inputs, np.nan), held_inputs, dt=1.0)
    predicted = ld.run_filter(ld.ExtendedKalmanFilter(model), future, torch.Generator().manual_seed(0)).predicted
    np.testing.assert_allclose(predicted.reshape(3, -1)[:, -1], 10 ** (openings - 1), atol=0.02)
