"""Linearisation, step responses and `task=export`, against closed forms and the model itself."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from conftest import create_generator
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator
from scipy import signal
from scipy.io import loadmat

import latentdrift as ld
from latentdrift.export import responses
from latentdrift.export.linearisation import compute_linearisation, find_equilibrium, select_operating_point
from latentdrift.export.onnx_graph import convert_to_onnx
from latentdrift.series import Columns


class Tank(ld.StateSpaceModel):
    """`dh/dt = u − leak √h`, observed as `h² + u`. The second state is the constant leak coefficient."""

    def __init__(self):
        super().__init__(inputs=1, dt=0.1)

    def transition(self, x, u, dt):
        level, leak = x.split(1, -1)
        return ld.Gaussian(torch.cat([level + dt * (u - leak * level.sqrt()), leak], -1), x.new_tensor([0.01, 0]))

    def decode(self, x, u):
        return x[..., :1] ** 2 + u

    def sensor_noise(self):
        return self.input_moments.new_ones(1)

    def prior(self):
        return ld.Gaussian(self.input_moments.new_tensor([5, 0.5]), self.input_moments.new_tensor([0.25, 0.01]))


class Oscillator(Tank):
    """A rotation that takes exact steps."""

    def transition(self, x, u, dt):
        step_matrix = torch.linalg.matrix_exp(x.new_tensor([[-0.1, 8], [-8, -0.1]]) * dt)
        return ld.Gaussian(x @ step_matrix.mT, x.new_ones(2))


def build_linear_model(A, B, C, dt=1.0):
    state_count = len(A)
    noise = {"Q": np.ones(state_count), "R": np.ones(len(C)), "x0_cov": np.ones(state_count)}
    return ld.LinearModel(A=A, B=B, C=C, x0_mean=np.zeros(state_count), dt=dt, **noise)


def assert_graph_matches(graph, model, state, inputs, dt):
    arguments = {"state": state, "input": inputs, "dt": dt}
    arguments = {name: np.asarray(values, np.float32) for name, values in arguments.items()}
    next_state, output = ReferenceEvaluator(graph).run(["next_state", "output"], arguments)
    x, u, dt = (torch.tensor(values, dtype=torch.float64)[:, None] for values in arguments.values())
    for actual, expected in ((next_state, model.transition(x, u, dt).mean), (output, model.decode(x, u))):
        expected = expected[:, 0].numpy(force=True)
        assert actual.dtype == np.float32 and (np.abs(actual - expected) <= 1e-4 * expected.std(0)).all()


def test_linearisation_equals_the_analytic_derivatives():
    model = Tank()
    system = ld.linearize_model(model, torch.tensor([4.0, 0.5]), [1.0])
    assert isinstance(system, signal.StateSpace) and system.dt == 0.1
    assert_allclose(np.block([[system.A, system.B], [system.C, system.D]]), [[0.9875, -0.2, 0.1], [0, 1, 0], [8, 0, 1]])
    assert model.input_moments.dtype == torch.float32
    with pytest.raises(ld.LatentDriftError, match="state has 1 values; expected 2"):
        ld.linearize_model(model, [4.0], [1.0])


def test_an_equilibrium_keeps_a_constant_state():
    system = find_equilibrium(Tank().double(), np.array([1.5]))
    assert_allclose(system.state, [9, 0.5])  # h = (u / leak)²
    poles = responses.compute_poles(system)
    assert poles.values == pytest.approx([1, 1 - 0.1 * 0.5 / 6]) and poles.is_driven.tolist() == [False, True]
    assert_allclose(responses.compute_static_gains(system), [[2 * 9 * 12 + 1]])


def test_an_integrator_has_no_equilibrium_and_no_static_gain():
    model = build_linear_model([[1, 0], [0, 0.5]], [[1], [1]], np.eye(2))
    point = select_operating_point(model, np.ones(1), ranges=None)
    assert "no equilibrium" in point.description
    assert_allclose(responses.compute_static_gains(point.linearisation), [[np.nan], [2]])


@given(delay=st.integers(0, 30), time_constant=st.floats(3, 200), gain=st.sampled_from([-40.0, 0.003]))
def test_a_delayed_lag_gives_its_gain_time_constant_and_dead_time(delay, time_constant, gain):
    pole = np.exp(-0.5 / time_constant)
    A = np.eye(delay + 1, k=-1)
    A[-1, -1] = pole
    model = build_linear_model(A, np.eye(delay + 1, 1), gain * (1 - pole) * np.eye(1, delay + 1, delay), dt=0.5)
    steps = responses.compute_step_responses(compute_linearisation(model, np.zeros(delay + 1), [0]))
    fit = responses.fit_first_order(steps.times, steps.values[:, 0, 0], steps.gains[0, 0])
    assert steps.gains[0, 0] == pytest.approx(gain)
    assert fit == pytest.approx((time_constant, 0.5 * delay), abs=0.05)


def test_the_step_band_is_the_accumulated_process_noise():
    steps = responses.compute_step_responses(compute_linearisation(build_linear_model([[0.5]], [[1]], [[3]]), [0], [0]))
    assert_allclose(steps.noise_std[:, 0], 3 * np.sqrt((1 - 0.25**steps.times) / 0.75))


def test_onnx_of_a_trained_network_matches_it(plant, run):
    exported = run("task=export", f"ckpt_path={plant}", "task.inputs={u:0.5}")
    checkpoint, rng = ld.Checkpoint.load(plant.path), np.random.default_rng(0)
    series = ld.read_files(plant.path.parent / "new.csv", ld.FileSettings(inputs=["u"], outputs=["y"]))
    states = ld.run_filter(ld.ExtendedKalmanFilter(checkpoint.model), series, create_generator()).mean
    graph = onnx.load(exported.path / "model.onnx")
    onnx.checker.check_model(graph, full_check=True)
    assert_graph_matches(graph, checkpoint.model, states, series.inputs, rng.uniform(0.4, 0.6, (len(series), 1)))
    assert json.loads({entry.key: entry.value for entry in graph.metadata_props}["inputs"]) == ["u"]
    assert str(Path(ld.__file__).parent).encode() not in (exported.path / "model.onnx").read_bytes()
    matrices = loadmat(exported.path / "linear_model.mat")
    assert matrices["u0"] == 0.5 and matrices["y0"] == pytest.approx(20 + 2 * np.tanh(1), abs=0.05)


@pytest.mark.parametrize(
    "model",
    [ld.Lorenz63(), build_linear_model([[0.9, 0.2], [0, 0.5]], [[0], [1]], [[1, 2]]), Oscillator().double()],
    ids=lambda model: type(model).__name__,
)
def test_onnx_of_known_equations_matches_them(model):
    rng, state_count = np.random.default_rng(0), len(model.prior().mean)
    graph = convert_to_onnx(model, Columns.create_default_names(len(model.sensor_noise()), model.inputs, state_count))
    dt = model.dt * rng.uniform(0.5, 1.5, (50, 1))
    assert_graph_matches(graph, model, 5 * rng.normal(size=(50, state_count)), rng.normal(size=(50, model.inputs)), dt)


def test_export_of_a_linear_plant_has_its_gain_and_poles(run, run_failing_cli, tmp_path):
    rng = np.random.default_rng(0)
    inputs = 50 + 10 * rng.normal(size=150).repeat(4)
    true_poles = [0.6, 0.9]
    outputs = 20 + signal.lfilter([0, 0, -0.12], np.poly(true_poles), inputs - 50) + 0.2 * rng.normal(size=600)
    pd.DataFrame({"time": 2 * np.arange(600), "u": inputs, "y": outputs}).to_csv(tmp_path / "log.csv", index=False)
    data_overrides = "data=file", f"data.path={tmp_path}/log.csv", "data.inputs=[u]"
    training = run("task=train", *data_overrides, "model.hidden=[]", "model.latent_size=2", "trainer.max_steps=20")
    matrices = loadmat(run("task=export", f"ckpt_path={training}").path / "linear_model.mat")
    A, B, C, D = (matrices[name] for name in "ABCD")
    assert (C @ np.linalg.solve(np.eye(len(A)) - A, B) + D).item() == pytest.approx(-3, rel=0.05)
    assert np.sort(np.linalg.eigvals(A))[-2:] == pytest.approx(true_poles, rel=0.05) and matrices["dt"] == 2
    page = (training.path / "report.html").read_text("utf-8")
    assert float(re.search(r'"static gain">([^<]*)', page)[1]) == pytest.approx(-3, rel=0.05) and "lowers it" in page
    assert "the model's inputs are ['u']" in run_failing_cli(
        "task=export", f"ckpt_path={training}", "task.inputs={v:1}"
    )
