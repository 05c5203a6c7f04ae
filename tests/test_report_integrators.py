"""The report's integrator slopes and the plant's poles, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_export import build_linear_model

import latentdrift as ld
from latentdrift.export.linearisation import OperatingPoint, compute_linearisation
from latentdrift.export.responses import compute_integrator_slopes
from latentdrift.reporting.model_sections import build_model_sections
from latentdrift.series import Columns

COLUMNS = Columns(["level", "flow"], ["valve"], ["x0", "x1"])


def build_level_model(pole):
    """The flow lags the valve with a gain of 2, and the level gains 3 times the flow in a step of 0.5."""
    return build_linear_model([[pole, 3], [0, 0.8]], [[0], [0.4]], np.eye(2), dt=0.5)


def build_gain_table(model):
    checkpoint = ld.Checkpoint(model, COLUMNS, timed=True, ranges=np.array([[-200, -4, -2], [200, 4, 2]]))
    point = OperatingPoint(compute_linearisation(model, [0, 0], [0]), "zero")
    return build_model_sections(checkpoint, point)[0].table.set_index("output")


@pytest.mark.parametrize("pole", [1, 0.9999, 1.0001])
def test_integrating_output_has_a_slope_and_no_static_gain(pole):
    table = build_gain_table(build_level_model(pole))
    assert table.loc["level", "effect"] == "raises it; the output integrates"
    assert_allclose(table[["slope", "static gain"]], [[12, np.nan], [np.nan, 2]], rtol=1e-3)


@pytest.mark.parametrize(("pole", "expected_effect"), [(0.995, "raises it"), (1.005, "does not settle")])
def test_slow_pole_that_matters_in_the_training_range_is_no_integrator(pole, expected_effect):
    assert build_gain_table(build_level_model(pole)).loc["level", "effect"] == expected_effect


def test_double_integrator_has_no_slope():
    system = compute_linearisation(build_linear_model([[1, 1], [0, 1]], [[0], [1]], [[1, 0]]), [0, 0], [0])
    assert np.isnan(compute_integrator_slopes(system, np.full((1, 1), np.inf))).all()


@pytest.mark.parametrize(("is_latent", "expected_radius"), [(True, 0.8), (False, 1)])
def test_spectral_radius_omits_a_latent_load(run, tmp_path, is_latent, expected_radius):
    model = build_linear_model([[1, 0], [1, 0.8]], [[0], [0.4]], np.eye(2))
    ld.Checkpoint(model, COLUMNS, timed=True, latent=is_latent).save(tmp_path / "model.ckpt")
    metrics = run("task=export", f"ckpt_path={tmp_path / 'model.ckpt'}").metrics
    assert metrics["spectral_radius"] == pytest.approx(expected_radius)
