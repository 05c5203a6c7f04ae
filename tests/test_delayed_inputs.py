"""A model whose delay line is replaced by delayed inputs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import create_generator
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.filters.delayed_inputs import bypass_delay_line, estimate_outputs, estimate_states
from latentdrift.models.neural import NeuralModel


def build_model(first_delay=7):
    """`x[k+1] = 0.8 x[k] + u0[k − first_delay] − 2 u1[k−3] + 0.5 u1[k]`, and `y = x`."""
    model = NeuralModel(1, 1, 2, taps=[(0, first_delay), (1, 3), (1, 0)]).double().requires_grad_(False)
    model.drift.matrix[:], model.decoder.matrix[0, 0] = torch.tensor([-0.2, 1, -2, 0.5]).double(), 1
    model.process_variance[1:] = 1e-12
    model.prior_covariance[1:] *= 2  # the variance of an input that has never been observed
    return model


def build_series(**columns):
    random = np.random.default_rng(0)
    return ld.Series.from_arrays(random.normal(size=160), random.normal(size=(160, 2)), **columns)


@pytest.mark.parametrize("run", [ld.run_filter, ld.run_smoother])
def test_estimate_equals_that_of_the_delay_line_on_interleaved_trajectories(run):
    series, filter = build_series(trajectory=[0, 1] * 80), ld.ExtendedKalmanFilter(build_model(), gate=None)
    actual, expected = estimate_states(run, filter, series, create_generator()), run(filter, series, create_generator())
    assert estimate_outputs(run, filter, series, create_generator()).mean.shape[1] == 1
    for name in ("mean", "variance", "predicted", "predicted_variance", "log_likelihood"):
        # A smoother also infers the inputs before the first row, which the bypass leaves at their prior.
        rows = series.position >= (7 if run is ld.run_smoother else 0)
        assert_allclose(getattr(actual, name)[rows], getattr(expected, name)[rows], atol=1e-5)


def test_gap_delays_the_inputs_by_time_and_not_by_rows():
    """The input with two taps is known, since the bypass omits the correlation between its missing values."""
    series = build_series(dt=np.where(np.arange(160) == 60, 6.0, 1.0))
    model = build_model()
    model.input_moments[1:, 1], model.prior_covariance[-3:] = 0, 1e-12 * model.prior_covariance[-3:]
    filter = ld.ExtendedKalmanFilter(model, gate=None)
    actual = estimate_states(ld.run_filter, filter, series, create_generator())
    expected = ld.run_filter(filter, series, create_generator())
    assert len(bypass_delay_line(filter, series).series) == 165
    assert_allclose(actual.mean, expected.mean, atol=1e-5)
    assert_allclose(actual.variance, expected.variance, atol=1e-5)
    free_run = replace(series, outputs=np.where(series.position[:, None] < 50, series.outputs, np.nan))
    expected = ld.run_filter(filter, free_run, create_generator())
    assert_allclose(ld.forecast(filter, series, 50, create_generator()).predicted, expected.predicted, atol=1e-5)


@pytest.mark.parametrize(("interval", "is_bypassed"), [(0.5, False), (1.01, False), (2.0, False), (1.001, True)])
def test_delay_line_is_kept_at_another_interval(interval, is_bypassed):
    filter = ld.ExtendedKalmanFilter(build_model())
    assert (bypass_delay_line(filter, build_series(dt=interval)).filter is not filter) == is_bypassed


def test_forecast_with_a_long_dead_time_matches_the_transfer_function():
    inputs = np.random.default_rng(0).normal(size=(400, 2))
    forcing = np.pad(inputs[:-200, 0], (200, 0)) - 2 * np.pad(inputs[:-3, 1], (3, 0)) + 0.5 * inputs[:, 1]
    outputs = lfilter([0, 1], [1, -0.8], forcing)
    filter, series = ld.ExtendedKalmanFilter(build_model(200)), ld.Series.from_arrays(outputs, inputs)
    assert_allclose(ld.forecast(filter, series, 250, create_generator()).predicted[250:, 0], outputs[250:], atol=1e-6)


def test_forecast_task_extends_the_default_warmup_beyond_the_dead_time(run, tmp_path):
    series = build_series()
    ld.Checkpoint.trained_on(build_model(70), series, latent=True).save(tmp_path / "model.ckpt")
    frame = pd.DataFrame(np.hstack([series.outputs, series.inputs]), columns=["y0", "u0", "u1"])
    frame.to_csv(tmp_path / "log.csv", index=False)
    overrides = "task=forecast", f"ckpt_path={tmp_path}/model.ckpt", "data=file", f"data.path={tmp_path}/log.csv"
    default, short = run(*overrides), run(*overrides, "task.warmup=50")
    assert default.table("forecast.csv").free_run.tolist() == [False] * 90 + [True] * 70
    assert "dead time needs 90" in (short.path / "report.html").read_text()
    assert "dead time needs" not in (default.path / "report.html").read_text()
