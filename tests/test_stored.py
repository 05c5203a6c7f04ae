"""Files that a release stored must open in every later one. Never regenerate a file in tests/stored.

Each .npz file holds test data and the results that the release computed from the file of the same name.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import latentdrift as ld
from latentdrift.recursive.output import TrackingOutput
from latentdrift.series import Columns

VERSION_1 = Path(__file__).parent / "stored" / "version-1"
TRACKER_NAMES = [
    "filter_with_spares",
    "filter_without_spares",
    "filter_gradient",
    "encoder_window",
    "encoder_with_spares",
    "encoder_calibrated",
    "encoder_scratch",
]


class Pendulum(ld.StateSpaceModel):
    """The class in models/user_defined.ckpt."""

    def __init__(self, damping, dt):
        super().__init__(dt=dt)
        self.damping = damping
        self.register_buffer("noise_variance", torch.tensor([0.01]))

    @property
    def arguments(self):
        return {"damping": self.damping, "dt": self.dt}

    def transition(self, x, u, dt):
        angle, speed = x.unbind(-1)
        drift = torch.stack([speed, -angle.sin() - self.damping * speed], -1)
        return ld.Gaussian(x + dt * drift, x.new_full((2,), 0.01))

    def decode(self, x, u):
        return x[..., :1]

    def sensor_noise(self):
        return self.noise_variance

    def prior(self):
        return ld.Gaussian(self.noise_variance.new_zeros(2), self.noise_variance.new_ones(2))


def load_and_resave(path, tmp_path):
    """Migrate a checkpoint, and pass it through the current format."""
    ld.Checkpoint.load(path).save(tmp_path / "model.ckpt")
    return ld.Checkpoint.load(tmp_path / "model.ckpt")


def run_ekf(model, series):
    return ld.run_filter(ld.ExtendedKalmanFilter(model), series, torch.Generator())


def assert_same_tracking(actual, expected, prefix=""):
    assert not actual.anomaly.any()
    assert np.isnan(actual.anomaly_score).all()  # version 1 stored no calibration
    for name in (name for name in TrackingOutput._fields if not name.startswith("anomaly")):
        assert_allclose(getattr(actual, name), expected[prefix + name], rtol=1e-6, atol=1e-8, err_msg=name)


@pytest.mark.parametrize(
    ("name", "table_name", "overrides"),
    [
        ("latent", "estimates.csv", ["task=filter", "filter=ekf"]),
        ("known", "estimates.csv", ["task=filter", "filter=ekf"]),
        ("recursive", "track.csv", ["task=track", f"task.state_path={VERSION_1}/stream.state"]),
    ],
)
def test_command_reproduces_predictions(run, name, table_name, overrides):
    result = run(*overrides, f"ckpt_path={VERSION_1}/{name}.ckpt", "data=file", f"data.path={VERSION_1}/rows.csv")
    assert_allclose(result.table(table_name)["y_pred"], pd.read_csv(VERSION_1 / "rows.csv")[name], rtol=1e-6)


@pytest.mark.parametrize("name", ["linear", "neural", "lorenz63", "lorenz96", "user_defined"])
def test_checkpoint_keeps_every_field(name, tmp_path):
    checkpoint = load_and_resave(VERSION_1 / "models" / f"{name}.ckpt", tmp_path)
    expected = np.load(VERSION_1 / "models" / f"{name}.npz")
    series = ld.Series.from_arrays(expected["outputs"], expected["inputs"], dt=checkpoint.model.dt)
    estimate = run_ekf(checkpoint.model, series)
    for field in ("mean", "std", "predicted", "predicted_std", "log_likelihood"):
        assert_allclose(getattr(estimate, field), expected[field], rtol=1e-6, atol=1e-9, err_msg=field)
    assert_allclose(checkpoint.baseline.predict(series), expected["baseline_predicted"])
    channels = np.hstack([series.outputs, series.inputs])
    assert_array_equal(checkpoint.ranges, [channels.min(0), channels.max(0)])
    assert checkpoint.columns == Columns.create_default_names(
        series.outputs.shape[1], series.inputs.shape[1], expected["mean"].shape[1]
    )
    assert (checkpoint.timed, checkpoint.latent) == (True, False)
    assert (checkpoint.time_columns, checkpoint.group_columns) == (["date", "time"], ["batch"])
    assert checkpoint.settings == {"seed": 3, "data": {"missing": ["Bad"]}}
    assert checkpoint.model.kernel_shrinkage == (0.3 if name == "neural" else 0)


@pytest.mark.parametrize("name", TRACKER_NAMES)
def test_tracker_reproduces_every_column(name, tmp_path):
    """The rows have gaps, missing outputs and inputs, outliers and a fault. The stream stopped inside a block."""
    path = VERSION_1 / "trackers" / name
    model = load_and_resave(path.with_suffix(".ckpt"), tmp_path).model
    expected = np.load(path.with_suffix(".npz"))
    rows = expected["outputs"], expected["inputs"], expected["steps"]
    assert_same_tracking(ld.Stream(model, float(expected["encoder_rate"])).track(*rows), expected)

    ld.Stream.load(path.with_suffix(".state"), model).save(tmp_path / "stream.state")
    stream = ld.Stream.load(tmp_path, model)
    assert stream.notes == {"operator": ["night shift", 3]}
    assert_same_tracking(stream.track(*(values[expected["stop_row"] :] for values in rows)), expected, "continued_")


@pytest.mark.parametrize("name", ["filter_gradient", "encoder_window"])
def test_recursive_snapshot_reproduces_predictions(name):
    model = ld.Checkpoint.load(VERSION_1 / "trackers" / f"{name}.ckpt").model
    expected = np.load(VERSION_1 / "trackers" / f"{name}.npz")
    estimate = run_ekf(model, ld.Series.from_arrays(expected["outputs"][:30], expected["inputs"][:30]))
    assert_allclose(estimate.predicted, expected["snapshot_predicted"], rtol=1e-6)
    assert_allclose(estimate.predicted_std, expected["snapshot_predicted_std"], rtol=1e-6)


def test_estimator_reproduces_fit():
    assert_allclose(ld.RecursiveEstimator.load(VERSION_1 / "estimator.state").fit().A, [[0.5]], atol=1e-6)


def test_estimator_with_controls_continues():
    estimator = ld.RecursiveEstimator.load(VERSION_1 / "estimator_with_controls.state")
    expected = np.load(VERSION_1 / "estimator_with_controls.npz")
    estimator.update(expected["features"], expected["controls"], noise=0.01 * np.eye(3))
    fit = estimator.fit()
    assert_allclose(fit.compute_feature_coefficients(), expected["transition"])
    assert_allclose(fit.basis @ fit.Q @ fit.basis.T, expected["Q"])
    assert (fit.rank, fit.rho) == (expected["rank"], pytest.approx(expected["rho"]))


def test_report_reads_run_directories(run):
    summary = run("task=report", f"task.sweep={VERSION_1}/sweep").table("summary.csv")
    assert summary["status"].tolist() == ["finished", "failed"]
