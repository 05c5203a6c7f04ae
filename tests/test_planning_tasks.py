"""`task=plan`, `task=control`, the planning study and the controlled systems."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import create_generator
from scipy.stats import poisson

import latentdrift as ld
from latentdrift.studies.planning import evaluate_drift_claim, evaluate_risk_claim
from latentdrift.systems.pendulums import CartPole, Pendulum
from latentdrift.systems.tanks import CascadedTanks

SMALL_LOOP = "model=known", "task.episodes=2", "task.samples=64", "task.initial_iterations=2", "data.trajectories=1"


@pytest.fixture
def plan_overrides(tmp_path):
    """A plant y' = 0.8 y + 0.4 u + 0.2 w that rests at y = 3, with u = 1 and w = 1."""
    pd.DataFrame({"time": 2.0 * np.arange(20), "u": 1.0, "w": 1.0, "y": 3.0}).to_csv(tmp_path / "log.csv", index=False)
    return (
        "task=plan data=file data.inputs=[u,w] data.outputs=[y] model=linear model.A=[[0.8]] model.B=[[0.4,0.2]] "
        "model.C=[[1]] model.Q=[0.0036] model.R=[0.0001] model.x0_mean=[3] model.x0_cov=[1] filter=ekf "
        f"task.horizon=20 task.iterations=60 task.samples=256 data.path={tmp_path}/log.csv"
    ).split()


def test_plan_reaches_the_setpoint_within_its_limits(run, plan_overrides):
    job = run(*plan_overrides, "task.setpoint={y:6}", "task.input_bounds={u:[0,3]}", "task.rate_limits={u:0.5}")
    plan = job.table("plan.csv")
    np.testing.assert_array_equal(plan["time"], 40 + 2 * np.arange(20))
    assert plan["u"].between(0, 3).all()
    assert np.abs(np.diff(plan["u"], prepend=1)).max() <= 0.5 + 1e-12
    assert (plan["w"] == 1).all()
    expected_outputs = [3.0]
    for u in plan["u"][:-1]:
        expected_outputs.append(0.8 * expected_outputs[-1] + 0.4 * u + 0.2)
    np.testing.assert_allclose(plan["y_pred"], expected_outputs, atol=1e-3)
    assert expected_outputs[-1] == pytest.approx(6, abs=0.01)
    assert (plan["y_hi"] - plan["y_lo"])[10:].mean() == pytest.approx(2 * 1.645 * 0.1, rel=0.1)
    assert job.metrics["setpoint_reached"] == 1


def test_plan_keeps_an_output_bound_and_reports_the_missed_setpoint(run, plan_overrides, capsys):
    job = run(*plan_overrides, "task.setpoint={y:6}", "task.input_bounds={u:[0,5]}", "task.output_bounds={y:[null,5]}")
    assert job.table("plan.csv")["y_hi"].max() == pytest.approx(5, abs=0.03)
    assert job.metrics["setpoint_reached"] == 0
    assert "y=6 is out of reach" in capsys.readouterr().out


@pytest.fixture
def delayed_plan_overrides(plan_overrides):
    """The same plant, with a dead time of 2 rows. A small inverse response precedes it, as in a learned model."""
    model_overrides = (
        "model.A=[[0.8,0.4,0],[0,0,1],[0,0,0]] model.B=[[-0.002,0.2],[0,0],[1,0]] model.C=[[1,0,0]] "
        "model.Q=[0.0036,0,0] model.x0_mean=[3,1,1] model.x0_cov=[1,1,1] task.input_bounds={u:[0,3]}"
    )
    return [*plan_overrides, *model_overrides.split()]


def test_plan_holds_its_last_inputs_within_the_dead_time(run, delayed_plan_overrides):
    plan = run(*delayed_plan_overrides, "task.setpoint={y:30}", "task.change_weight=0").table("plan.csv")
    assert len(plan) == 20
    np.testing.assert_allclose(plan["u"], 3, atol=0.05)


def test_plan_ignores_an_output_bound_within_the_dead_time(run, delayed_plan_overrides):
    job = run(
        *delayed_plan_overrides, "task.setpoint={y:2}", "task.output_bounds={y:[null,2.9]}", "task.iterations=200"
    )
    np.testing.assert_allclose(job.table("plan.csv")["u"][10:], 0.5, atol=0.1)


def test_plan_names_a_short_horizon_and_an_exceeded_rate_limit(run, delayed_plan_overrides, capsys):
    limits = "task.horizon=3", "task.input_bounds={u:[2,3]}", "task.rate_limits={u:0.5}"
    run(*delayed_plan_overrides, "task.setpoint={y:6}", *limits)
    output = " ".join(capsys.readouterr().out.split())
    assert "task.horizon=3 is too short for the model's dead time of 2 rows" in output
    assert "exceeds task.rate_limits=0.5 for u: it moves from 1 to 2" in output


def test_plan_warns_about_leaving_the_range_of_a_fit(run, plan_overrides, tmp_path):
    log = pd.read_csv(tmp_path / "log.csv")
    log.assign(y=3 + 0.1 * np.sin(log["time"])).to_csv(tmp_path / "log.csv", index=False)
    fitted = run("task=fit", *(key for key in plan_overrides if not key.startswith("task")), "task.parameters=[A]")
    overrides = [key for key in plan_overrides if not key.startswith("model")]
    job = run(*overrides, f"ckpt_path={fitted}", "task.setpoint={y:6}", "task.input_bounds={u:[0,3]}")
    plan = job.table("plan.csv")  # u was constant in the fit, which does not make its change an error
    assert plan["outside_training_range"].tolist() == (plan["y_pred"] > 3.1).tolist()
    assert 0 < job.metrics["rows_outside_training_range"] < len(plan)


def test_forecast_beyond_the_training_range_is_flagged(run, plan_overrides, tmp_path):
    log = pd.read_csv(tmp_path / "log.csv")
    log.assign(u=np.arange(20) % 2 * 2.0, y=3 + 0.1 * np.sin(log["time"])).to_csv(tmp_path / "log.csv", index=False)
    fitted = run("task=fit", *(key for key in plan_overrides if not key.startswith("task")), "task.parameters=[A]")
    overrides = [key for key in plan_overrides if key.startswith("data")]
    table = run("task=forecast", *overrides, f"ckpt_path={fitted}", "task.extend=10").table("forecast.csv")
    assert table["y_pred"].iloc[-1] > 3.5  # the last input, 2, is held
    assert table["outside_training_range"].iloc[[0, -1]].tolist() == [0, 1]


def test_plan_names_an_unknown_column(run_failing_cli, plan_overrides):
    message = run_failing_cli(*plan_overrides, "task.setpoint={z:6}", "task.input_bounds={u:[0,5]}")
    assert "task.setpoint names 'z'; choose from y" in message


def test_control_changes_the_plant_at_the_given_row(run):
    overrides = "task=control", "data=tanks", *SMALL_LOOP, "task.steps=12", "task.change_at=5"
    nominal, leaking = (run(*overrides, f"task.drift={drift}") for drift in (0, 1))
    table = leaking.table("control.csv")
    level_differences = (table["x1"] - nominal.table("control.csv")["x1"]).to_numpy().reshape(2, 12)
    assert (level_differences[:, :6] == 0).all()
    assert (level_differences[:, 6:] < 0).all()
    assert leaking.metrics["mean_return"] == pytest.approx(-((table["x1"] - 5) ** 2).sum() / 2)


def test_study_writes_both_claims(run):
    job = run("experiment=planning", *SMALL_LOOP, "task.steps=4", "task.drifts=[0,3]", "task.filters=[ekf,adaptive]")
    assert json.loads((job.path / "claims.json").read_text()).keys() == {"drift_compensated", "risk_respected"}
    assert len(job.table("drift.csv")) == 8


def test_claims_can_fail():
    spread = np.linspace(-1, 1, 10)
    verdicts = [
        evaluate_drift_claim(spread, drifted + spread[::-1], adaptive + spread, 0.8, 0.95)["verdict"]
        for drifted, adaptive in ((-100, -5), (-100, -50), (0, 0))
    ]
    assert verdicts == ["held", "failed", "inconclusive"]
    verdicts = [
        evaluate_risk_claim(bounded + spread / 100, unbounded + spread / 100, 0.05, 0.02, 0.95)["verdict"]
        for bounded, unbounded in ((0.04, 0.5), (0.2, 0.5), (0.02, 0.02))
    ]
    assert verdicts == ["held", "failed", "inconclusive"]


@pytest.mark.parametrize("system_class", [Pendulum, CartPole, CascadedTanks])
def test_simulated_inputs_cover_their_bounds(system_class):
    system = system_class()
    (low,), (high,) = system.input_bounds
    inputs = ld.simulate(system, 20, 50, create_generator()).inputs
    assert low <= inputs.min() < low + 0.1 * (high - low)
    assert high - 0.1 * (high - low) < inputs.max() <= high


def test_cart_pole_conserves_momentum_and_energy():
    system, x = CartPole(), torch.tensor([0.0, 1.0, 0.0, 0.0], dtype=torch.float64)
    for _ in range(1000):
        x = system.advance_state(x, x.new_zeros(1), x.new_tensor(5e-4))
    _, angle, speed, rate = x.tolist()
    coupling = 0.05 * rate * math.cos(angle)
    energy = 0.55 * speed**2 + speed * coupling + 0.1 * 0.25 * 2 / 3 * rate**2 + 0.49 * math.cos(angle)
    assert 1.1 * speed + coupling == pytest.approx(0, abs=1e-3)
    assert energy == pytest.approx(0.49 * math.cos(1), abs=5e-3)


def test_tanks_overflow_into_the_lower_tank():
    levels = CascadedTanks().advance_state(torch.tensor([10.0, 4.0]), torch.tensor([6.0]), torch.tensor(4.0))
    outflow = 0.24 * math.sqrt(10)
    np.testing.assert_allclose(levels, [10, 4 + outflow - 0.48 + (0.96 - outflow) / 2], rtol=1e-6)


class Integrator(ld.StateSpaceModel):
    pure = True

    def __init__(self):
        super().__init__(inputs=1, dt=1.0)
        self.register_buffer("variance", torch.tensor([1e-4]))

    def transition(self, x, u, dt):
        return ld.Gaussian(x + u * dt, variance=self.variance * dt)

    def decode(self, x, u):
        return x

    def sensor_noise(self):
        return self.variance

    def prior(self):
        return ld.Gaussian(0 * self.variance, variance=1e5 * self.variance)


class CountedIntegrator(Integrator):
    def decode(self, x, u):
        return x.exp()

    def get_observation_distribution(self, x, u):
        return torch.distributions.Poisson(self.decode(x, u))


@pytest.fixture
def plan_integrator(run, tmp_path):
    """A function that plans 20 rows after a log with constant readings."""

    def run_plan(model_class, reading, *overrides, interval=1.0):
        log = pd.DataFrame({"time": interval * np.arange(50), "Rate (1/s)": 0.0, "Level (m)": reading})
        log.to_csv(tmp_path / "log.csv", index=False)
        (tmp_path / "conf/model").mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf/model/integrator.yaml").write_text(f"_target_: {__name__}.{model_class.__name__}")
        settings = (
            f"--config-dir={tmp_path}/conf task=plan model=integrator filter=ekf data=file "
            "data.inputs=[rate] data.outputs=[level] task.input_bounds={rate:[-1,1]} task.horizon=20 "
            f"task.iterations=200 task.samples=256 data.path={tmp_path}/log.csv"
        )
        return run(*settings.split(), *overrides)

    return run_plan


def test_plan_takes_the_short_way_to_a_periodic_setpoint(plan_integrator):
    job = plan_integrator(Integrator, 355.0, "data.periods={level:360}", "task.setpoint={level:5}")
    predicted = job.table("plan.csv")["Level (m)_pred"]
    np.testing.assert_allclose(predicted.iloc[[0, -1]], [355, 365], atol=0.05)
    assert job.metrics["setpoint_reached"] == 1


def test_bounds_on_a_periodic_output_hold_in_any_period(plan_integrator):
    overrides = "data.periods={level:360}", "task.setpoint={level:5}", "task.output_bounds={level:[340,358]}"
    job = plan_integrator(Integrator, 355.0, *overrides)
    assert job.table("plan.csv")["Level (m)_hi"].max() == pytest.approx(358, abs=0.05)


def test_a_single_bound_on_a_periodic_output_is_rejected():
    model = Integrator()
    model.output_periods = (360.0,)
    with pytest.raises(ld.LatentDriftError, match="output 0 wraps"):
        ld.MPPIController(ld.ExtendedKalmanFilter(model), None, (-1, 1), output_bounds=(None, 358))


def test_plan_takes_its_band_and_risk_from_the_observation_distribution(plan_integrator):
    job = plan_integrator(CountedIntegrator, 1, "task.setpoint={level:8}", "task.output_bounds={level:[null,9]}")
    plan = job.table("plan.csv")
    assert plan["Level (m)_lo"].min() == 0
    assert 0.01 < poisson.sf(9, plan["Level (m)_pred"]).max() < 0.07


def test_plan_labels_its_rows_with_the_model_step(plan_integrator):
    plan = plan_integrator(Integrator, 1.0, "task.setpoint={level:10}", interval=4.0).table("plan.csv")
    assert plan["time"][0] == 197
    expected_changes = plan["Rate (1/s)"][:-1] * np.diff(plan["time"])
    np.testing.assert_allclose(np.diff(plan["Level (m)_pred"]), expected_changes, atol=1e-3)
