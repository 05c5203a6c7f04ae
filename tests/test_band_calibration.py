"""The scale of a forecast band, for models whose error is known."""

import numpy as np
import pytest
from conftest import create_generator
from numpy.testing import assert_allclose

import latentdrift as ld
from latentdrift.models.neural import NeuralModel
from latentdrift.training.neural.uncertainty import (
    BandEvidence,
    calibrate_band,
    compute_band_scales,
    compute_prior_growth,
)


def build_model(pole, sensor_std):
    """Its state is 0, except for a tiny noise."""
    model = NeuralModel(1, 1).double().requires_grad_(False)
    model.drift.matrix[:], model.decoder.matrix[:], model.sensor_variance[:] = pole - 1, 1, sensor_std**2
    model.process_variance[:], model.prior_covariance[:] = 1e-12, 1e-12
    return model


def test_scale_without_evidence_is_that_of_students_t():
    assert_allclose(compute_band_scales([BandEvidence(*np.zeros((3, 3, 1)))], np.ones(3)), 1.860 / 1.645, rtol=1e-3)


def test_one_accurate_forecast_does_not_narrow_the_band():
    assert compute_band_scales([BandEvidence(np.zeros((1, 1)), *np.ones((2, 1, 1)))], np.ones(1)) > 1


@pytest.mark.parametrize("pole", [0.5, 1.15], ids=["stable", "overflows in a long free run"])
def test_underestimated_noise_is_corrected(pole):
    model = build_model(pole, sensor_std=1.0)
    calibrate_band(model, *ld.split(ld.Series.from_arrays(np.random.default_rng(0).normal(0, 3, 4000))))
    assert_allclose(model.model_error.get_band_scales(np.array([2, 8])), 3, rtol=0.2)


def test_drift_widens_the_band_at_horizons_of_thousands_of_rows(tmp_path):
    model, drift = build_model(1.0, sensor_std=1.0), np.arange(4000) / 500
    series = ld.Series.from_arrays(drift + np.random.default_rng(0).normal(size=4000))
    model.prior_covariance[:] = 100
    calibrate_band(model, *ld.split(series))
    ld.Checkpoint.trained_on(model, series, latent=True).save(tmp_path / "model.ckpt")
    model = ld.Checkpoint.load(tmp_path / "model.ckpt").model
    prediction = ld.forecast(ld.ExtendedKalmanFilter(model), series, 50, create_generator())
    widths = (prediction.high - prediction.low)[:, 0]
    assert widths[2000] > 1.3 * widths[60]


@pytest.mark.parametrize("variance_factor", [0.25, 9.0])
def test_horizons_without_evidence_keep_the_last_variance_factor(variance_factor):
    evidence = BandEvidence(np.full((4, 1), variance_factor), np.array([[1e9], [0], [0], [0]]), np.ones((4, 1)))
    assert_allclose(
        compute_band_scales([evidence], np.ones(4))[1:], np.sqrt(variance_factor) * 1.860 / 1.645, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("exponent", "expected"), [(0, 1), (1, 2), (2, 1), (3, 1)], ids=["settled", "integrator", "ramp", "faster"]
)
def test_prior_growth_is_between_independent_and_persistent_errors(exponent, expected):
    variances = np.append((4.0 ** np.arange(3)) ** exponent, [np.nan, np.nan])
    assert_allclose(compute_prior_growth(variances[:, None])[:, 0], [1, expected, expected, expected, 1])


def test_integrator_band_allows_for_a_persistent_load_beyond_the_evidence():
    """The exact band of a random walk covers this load for 271 rows, and a Student's t band for 346."""
    model = build_model(1.0, sensor_std=0.1)
    model.process_variance[:], model.prior_covariance[:] = 1, 1e4
    calibrate_band(model, *ld.split(ld.Series.from_arrays(np.random.default_rng(0).normal(size=600).cumsum())))
    series = ld.Series.from_arrays(0.1 * np.arange(1000))
    prediction = ld.forecast(ld.ExtendedKalmanFilter(model), series, 1, create_generator())
    assert (series.outputs < prediction.high)[1:].all()
    assert_allclose(prediction.high[2] - prediction.predicted[2], 1.645 * 2**0.5, rtol=0.2)
