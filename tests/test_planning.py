"""The controller, against the LQG optimum and against its own limits."""

import logging
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import latentdrift as ld
from latentdrift.planning.controller import FilterLostError
from latentdrift.planning.loss_detection import LossDetector
from latentdrift.planning.optimizer import NoFiniteCostError
from latentdrift.planning.weighting import average_elite, compute_weights
from latentdrift.systems.pendulums import Pendulum, wrap_angle


def create_lag(B=((0.5,),), Q=1e-4, R=1e-4):
    """x' = 0.5 x + B u, so that a constant input of 1 gives an output of 1."""
    return ld.LinearModel(A=[[0.5]], B=B, C=[[1.0]], Q=[Q], R=[R], x0_mean=[0.0], x0_cov=[0.01])


def create_controller(compute_cost=None, model=None, filter_class=ld.ExtendedKalmanFilter, backend="auto", **options):
    options = {"input_bounds": (-2, 2), "horizon": 8, "samples": 128, "initial_iterations": 4} | options
    filter = filter_class(model or create_lag(), backend=backend)
    return ld.MPPIController(filter, compute_cost or (lambda x, y, u: (y[..., 0] - 1) ** 2), **options)


def run_lag(controller, row_count, get_options=lambda row: {}, offset=0.0, process_std=0.0):
    """Return the outputs [rows] and the inputs [rows, U] of the closed loop."""
    generator, gains = np.random.default_rng(0), controller.filter.model.B[0].numpy()
    state, x, outputs, inputs = controller.start(torch.Generator().manual_seed(0)), 0.0, [], []
    for row in range(row_count):
        state, u = controller.step(state, [x], **get_options(row))
        outputs.append(x)
        inputs.append(u)
        x = 0.5 * x + gains @ u + offset + process_std * generator.standard_normal()
    return np.array(outputs), np.array(inputs)


def test_closed_loop_cost_is_within_five_percent_of_lqg():
    A, B, C = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]]), np.array([[1.0, 0]])
    compute_cost_ratio = runpy.run_path(str(Path(__file__).parents[1] / "scripts/lqg.py"))["compute_cost_ratio"]
    assert compute_cost_ratio(A, B, C, [1, 0.1], 0.01, 100, 300, np.random.default_rng(0), seed=0) < 1.05


def test_pendulum_swings_up_from_a_noisy_angle():
    plant, generator = Pendulum(), torch.Generator().manual_seed(0)
    controller = ld.MPPIController(ld.ConsistentFilter(Pendulum().float()), plant.compute_cost, plant.input_bounds)
    state, x = controller.start(generator), torch.tensor([math.pi - 0.2, 0.0])
    for _ in range(110):
        state, u = controller.step(state, x[:1] + 0.02 * torch.randn(1, generator=generator))
        x = plant.advance_state(x, torch.tensor(u).float(), torch.tensor(0.05))
    assert abs(wrap_angle(x[0])) < 0.1


def test_weights_do_not_depend_on_the_unit_of_the_cost():
    costs = np.sort(np.random.default_rng(0).random(32))
    weights = compute_weights(costs)
    assert 1 / np.square(weights).sum() == pytest.approx(3, rel=0.25)
    np.testing.assert_allclose(compute_weights(1e9 * costs - 7), weights)


def test_candidates_without_a_finite_cost_have_no_weight():
    costs, perturbations = np.array([np.nan, np.inf, 5.0, -np.inf]), np.arange(4.0).reshape(1, 1, 4)
    zero, unbounded, update = np.zeros((1, 1)), np.array([[[-np.inf]], [[np.inf]]]), np.zeros((1, 1))
    assert average_elite(costs, zero, perturbations, zero[0], np.array([np.inf]), unbounded, update)
    assert update[0, 0] == 2


def test_backends_give_the_same_inputs():
    inputs = [run_lag(create_controller(backend=name, scenarios=3), 3)[1] for name in ("numba", "eager")]
    np.testing.assert_allclose(*inputs, atol=1e-6)


def test_inputs_respect_bounds_and_rate_limits_exactly():
    controller = create_controller(model=create_lag().float(), input_bounds=([-0.1], [0.7]), rate_limits=[0.1])
    _, inputs = run_lag(controller, 15)
    assert inputs.max() <= 0.7
    assert inputs[-1, 0] == pytest.approx(0.7, abs=0.01)
    assert np.abs(np.diff(inputs[:, 0], prepend=0)).max() <= 0.1 + 1e-15


def test_setpoint_preview_moves_the_input_before_the_change():
    setpoints = np.where(np.arange(30) < 15, 0.5, -0.5)[:, None]
    controller = create_controller(lambda x, y, u, setpoint: ((y - setpoint) ** 2).sum(-1), samples=512, iterations=4)
    outputs, _ = run_lag(controller, 25, lambda row: {"setpoint": setpoints[row:]})
    np.testing.assert_allclose(outputs[5:], setpoints[5:25, 0], atol=0.15)


def test_cost_that_reads_a_changed_variable_is_not_stale(caplog):
    target = [1.0]
    controller = create_controller(lambda x, y, u: (y[..., 0] - target[0]) ** 2)

    def change_target(row):
        target[0] = 1.0 if row < 5 else -1.0
        return {}

    with caplog.at_level(logging.WARNING):
        outputs, _ = run_lag(controller, 15, change_target)
    assert outputs[-1] == pytest.approx(-1, abs=0.05)
    assert len(caplog.records) == 1


def test_untraceable_cost_and_terminal_cost():
    controller = create_controller(
        lambda x, y, u: torch.from_numpy(0.01 * u.numpy()[..., 0] ** 2),
        compute_terminal_cost=lambda x, y: 100 * (y[..., 0] - 1) ** 2,
        initial_iterations=30,
    )
    state, _ = controller.step(controller.start(torch.Generator()), [0.0])
    assert state.plan.inputs[:, 0] @ 0.5 ** np.arange(8, 0, -1) == pytest.approx(1, abs=0.02)


def test_measured_input_is_compensated_and_not_moved():
    controller = create_controller(model=create_lag(B=[[0.5, 0.1]]), measured_inputs=[1])
    outputs, inputs = run_lag(controller, 20, lambda row: {"measured": [np.nan if row % 2 else 5.0]})
    assert (inputs[:, 1] == 5).all()
    assert outputs[-1] == pytest.approx(1, abs=0.02)


def test_drift_offset_removes_the_steady_error():
    errors = [
        abs(run_lag(create_controller(model=create_lag(Q=1e-2), filter_class=filter_class), 300, offset=0.2)[0][-1] - 1)
        for filter_class in (ld.ConsistentFilter, ld.AdaptiveFilter)
    ]
    assert errors[0] > 0.15
    assert errors[1] < 0.05


@pytest.mark.parametrize("filter_class", [ld.ExtendedKalmanFilter, ld.BootstrapFilter])
def test_output_bound_is_crossed_at_about_the_risk(filter_class):
    model = create_lag(Q=0.01, R=0.001)
    controller = create_controller(model=model, filter_class=filter_class, output_bounds=(None, [0.8]), risk=0.1)
    outputs, _ = run_lag(controller, 300, process_std=0.1)
    assert 0.02 < (outputs > 0.8).mean() < 0.13


def test_output_bound_on_an_unstable_plant_counts_on_feedback():
    """Without feedback, the output's standard deviation would reach 0.6 within the horizon."""
    model = ld.LinearModel(A=[[1.2]], B=[[1.0]], C=[[1.0]], Q=[1e-4], R=[1e-4], x0_mean=[0.0], x0_cov=[1e-4])
    controller = create_controller(model=model, output_bounds=(None, 0.5), horizon=20, samples=512)
    state, generator, outputs = controller.start(torch.Generator().manual_seed(0)), np.random.default_rng(0), [0.0]
    for _ in range(100):
        state, u = controller.step(state, [outputs[-1] + generator.normal(0, 0.01)])
        outputs.append(1.2 * outputs[-1] + u[0] + generator.normal(0, 0.01))
    assert np.mean(outputs[20:]) > 0.4
    assert np.mean(np.array(outputs) > 0.5) < 0.07


def test_output_bound_is_kept_by_braking_early_under_a_rate_limit():
    """An integrator overshoots by u² / (2 × rate limit), unless the plan slows down before the bound."""
    model = ld.LinearModel(A=[[1.0]], B=[[1.0]], C=[[1.0]], Q=[1e-6], R=[1e-6], x0_mean=[0.0], x0_cov=[1e-6])
    options = {"rate_limits": 0.02, "output_bounds": (None, 1.0), "horizon": 16, "samples": 512}
    controller = create_controller(lambda x, y, u: (y[..., 0] - 3) ** 2, model, input_bounds=(-1, 1), **options)
    state, outputs, inputs = controller.start(torch.Generator().manual_seed(0)), [0.0], [0.0]
    for _ in range(40):
        state, u = controller.step(state, outputs[-1:])
        outputs.append(outputs[-1] + u[0])
        inputs.append(u[0])
    assert np.abs(np.diff(inputs)).max() <= 0.02 + 1e-15
    assert min(outputs[20:]) > 0.95 and max(outputs) <= 1


@pytest.mark.parametrize("backend", ["numba", "eager"])
def test_filter_receives_the_applied_input(backend):
    controller = create_controller(backend=backend)
    state, u = controller.step(controller.start(torch.Generator()), [0.0])
    assert controller.step(state, [np.nan], applied_input=[-1.0])[0].estimate.mean[0, 0] == pytest.approx(-0.5)
    assert controller.step(state, [np.nan])[0].estimate.mean[0, 0] == pytest.approx(0.5 * u[0])


def test_missing_readings_are_predicted():
    controller = create_controller()
    state = controller.start(torch.Generator())
    for _ in range(10):
        state, u = controller.step(state, [np.nan])
    assert u[0] == pytest.approx(1, abs=0.1)


def test_failures_raise_or_hold_the_fallback_input():
    def compute_nan(x, y, u):
        return y[..., 0] * math.nan

    with pytest.raises(NoFiniteCostError):
        run_lag(create_controller(compute_nan), 1)
    assert (run_lag(create_controller(compute_nan, fallback_input=[0.25]), 3)[1] == 0.25).all()

    def feed_alternating_readings(controller):
        state = controller.start(torch.Generator())
        for reading in (1e3, -1e3, 1e3):
            state, u = controller.step(state, [reading])
        return state, u

    with pytest.raises(FilterLostError, match="lost_timeout=3"):
        feed_alternating_readings(create_controller(lost_timeout=3))
    controller = create_controller(lost_timeout=3, fallback_input=[0.25])
    state, u = feed_alternating_readings(controller)
    assert (state.status, u[0]) == ("filter_lost", 0.25)
    assert controller.step(state, [0.0])[0].status == "ok"


def find_lost_rows(innovations, lost_timeout=10):
    detector, lost_rows = LossDetector(), []
    for row, innovation in enumerate(innovations):
        detector = detector.add_row(np.array([innovation]), lost_timeout)
        lost_rows += [row] * detector.is_lost
    return lost_rows


def test_converging_filter_is_not_lost():
    assert find_lost_rows(np.interp(np.arange(70), [0, 10, 70], [30, 77, 0]), lost_timeout=20) == []
    assert find_lost_rows([15.0] * 22) == [19, 20, 21]
    assert find_lost_rows(np.geomspace(1e5, 1e3, 11)) == [9, 10]  # as from a failed sensor


def test_restart_doubles_lost_timeout():
    load_response = [0.0, 0.0, *[15.0] * 30]
    assert find_lost_rows(load_response * 2) == list(range(21, 32))


def test_adaptive_filter_follows_a_jump_beyond_its_particles():
    A, C = [[0.99, 0.049], [-0.2, 0.98]], [[1.0, 0.0]]
    model = ld.LinearModel(A=A, C=C, Q=[5e-8, 5e-4], R=[1e-4], x0_mean=[0.0, 0.0], x0_cov=[0.01, 0.01])
    filter = ld.AdaptiveFilter(model, particles=512, offset_variance=20, forgetting=0.97, backend="eager")
    state = filter.start(torch.Generator().manual_seed(0))
    readings = [0.0] * 30 + [np.linalg.matrix_power(A, row)[0, 0] for row in range(35)]
    errors = []
    for reading in readings:
        state, estimate = filter.step(state, [reading])
        errors.append(abs(estimate.predicted[0, 0] - reading))
    assert max(errors[-10:]) < 0.05


def test_horizon_within_the_dead_time_logs_a_warning(caplog):
    A, B = np.eye(4, k=1), [[0.0], [0.0], [0.0], [1.0]]
    model = ld.LinearModel(A=A, B=B, C=np.eye(1, 4), Q=[1e-4] * 4, R=[1e-4], x0_mean=[0.0] * 4, x0_cov=[0.01] * 4)
    create_controller(model=model, horizon=5)
    assert not caplog.text
    create_controller(model=model, horizon=4)
    assert "horizon=4 is too short for the model's dead time of 3 rows" in caplog.text


def test_unknown_option_and_missing_directory_raise_latentdrift_error(tmp_path):
    with pytest.raises(ld.LatentDriftError, match=r"'rate_limit'.*rate_limits"):
        create_controller(rate_limit=[1.0])
    controller = create_controller()
    with pytest.raises(ld.LatentDriftError, match="absent does not exist"):
        controller.save_state(controller.start(torch.Generator()), tmp_path / "absent/controller.state")


@pytest.mark.parametrize("filter_class", [ld.ExtendedKalmanFilter, ld.AdaptiveFilter])
def test_saved_state_continues_identically(tmp_path, filter_class):
    controller = create_controller(filter_class=filter_class)
    state = controller.start(torch.Generator())
    for reading in (0.0, 0.1, 0.2):
        controller.save_state(state, tmp_path / "controller.state")
        _, restored_u = controller.step(controller.load_state(tmp_path / "controller.state"), [reading])
        state, u = controller.step(state, [reading])
        np.testing.assert_array_equal(restored_u, u)
    with pytest.raises(ld.LatentDriftError, match="horizon"):
        create_controller(filter_class=filter_class, horizon=9).load_state(tmp_path / "controller.state")
    with pytest.raises(ld.LatentDriftError, match="horizon"):
        create_controller(filter_class=filter_class, horizon=7).step(state, [0.0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_bounds": ([1], [0])}, "input_bounds is empty"),
        ({"input_bounds": ([0, 0], [1, 1])}, r"expected \[1\]"),
        ({"input_bounds": ([math.nan], [1])}, "NaN"),
        ({"rate_limits": 0}, "positive"),
        ({"measured_inputs": [0]}, "no input"),
        ({"fallback_input": [3]}, "outside input_bounds"),
        ({"compute_cost": lambda x, y, u: y}, "the cost returned shape"),
        ({"compute_cost": lambda x, u: x[..., 0]}, r"compute_cost takes \(x, u\), but .* \(x, y, u\)"),
        ({"compute_cost": lambda x, y, u, setpoint: x[..., 0]}, "received no setpoint"),
        ({"compute_cost": 1.0}, "compute_cost is 1.0; expected a function"),
        ({"compute_terminal_cost": lambda x: x[..., 0]}, r"compute_terminal_cost takes \(x\)"),
        ({"horizon": 2.5}, "horizon is 2.5; expected an integer"),
        ({"samples": None}, "samples is None; expected an integer"),
        ({"risk": "low"}, "risk is 'low'; expected a number"),
        ({"filter_class": lambda model, backend: model}, "filter is a LinearModel"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ld.LatentDriftError, match=message):
        run_lag(create_controller(**options), 1)


def test_offset_converges_under_kernel_shrinkage():
    """The first effect of the offset on the output has the opposite sign to its steady effect."""
    A, C, offset = np.array([[0.9, 0.2], [0, 0.8]]), np.array([[1.0, -0.5]]), np.array([0, 0.1])
    model = ld.LinearModel(A=A, C=C, Q=[1e-6, 1e-4], R=[0.0025], x0_mean=[0, 0], x0_cov=[0.01, 0.01])
    filter = ld.AdaptiveFilter(model, smoothing=0.7, offset_variance=20, forgetting=0.97)
    state, x = filter.start(torch.Generator().manual_seed(0)), np.zeros(2)
    for _ in range(400):
        x = A @ x + offset
        state, estimate = filter.step(state, C @ x)
    np.testing.assert_allclose(estimate.drift[0], offset, atol=0.02)
