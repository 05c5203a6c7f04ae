"""Measure the control figures in docs/planning.md. The pendulum part needs Gymnasium, from the `bench` extra."""

import sys

import numpy as np
import pandas as pd
import torch
from checks import OUTPUTS, print_table, run_job, run_parts, run_training
from lqg import compute_cost_ratio
lazy import gymnasium

import latentdrift as ld
from latentdrift.systems.pendulums import Pendulum, wrap_angle
from latentdrift.systems.tanks import SETPOINT

ANGLE_NOISE_STD, DRIFT = 0.02, 3.0
LQG_PLANT_SEEDS, LQG_ROW_COUNT = range(10, 16), 1000


def run_gymnasium(filter, drift: float) -> float:
    """Return the mean return over reset seeds 0–49. The controller sees only a noisy angle."""
    system, environment = Pendulum(), gymnasium.make("Pendulum-v1").unwrapped
    controller = ld.MPPIController(filter, system.compute_cost, system.input_bounds, fallback_input=[0.0])
    total_reward = 0.0
    for seed in range(50):
        environment.reset(seed=seed)
        state, generator = controller.start(torch.Generator().manual_seed(seed)), np.random.default_rng([1, seed])
        for _ in range(200):
            state, u = controller.step(state, generator.normal(environment.state[:1], ANGLE_NOISE_STD))
            total_reward += environment.step(u)[1]
            angle, rate = environment.state
            drifted_rate = np.clip(rate + drift * environment.dt, -environment.max_speed, environment.max_speed)
            environment.state = np.array([angle + (drifted_rate - rate) * environment.dt, drifted_rate])
    return total_reward / 50


def create_adaptive_filter(model):
    return ld.AdaptiveFilter(model, particles=2048, offset_variance=20, forgetting=0.97)


def check_pendulum() -> None:
    cases = {
        "consistent": (ld.ConsistentFilter, 0.0),
        "adaptive": (create_adaptive_filter, 0.0),
        "adaptive, with drift": (create_adaptive_filter, DRIFT),
    }
    returns = {name: run_gymnasium(create(Pendulum().float()), drift) for name, (create, drift) in cases.items()}
    print_table("Pendulum-v1, known equations: mean return", pd.Series(returns))


def check_learned_pendulum() -> None:
    run_training("planning/pendulum", "data=pendulum")
    model = ld.Checkpoint.load(OUTPUTS / "planning/pendulum").model.float()
    filters = {"consistent": ld.ConsistentFilter(model), "adaptive": create_adaptive_filter(model)}
    returns = {name: run_gymnasium(filter, 0.0) for name, filter in filters.items()}
    print_table("Pendulum-v1, learned from 20,000 rows: mean return", pd.Series(returns))


def compare_with_lqg(seed: int) -> dict[str, float]:
    """Draw a plant, which may be unstable, and control it."""
    generator = np.random.default_rng(seed)
    state_count, input_count, output_count = (int(size) for size in generator.integers([2, 1, 1], [6, 3, 3]))
    A, radius = generator.standard_normal((state_count, state_count)), generator.uniform(0.9, 1.05)
    A *= radius / np.abs(np.linalg.eigvals(A)).max()
    B, C = generator.standard_normal((state_count, input_count)), generator.standard_normal((output_count, state_count))
    ratio = compute_cost_ratio(A, B, C, np.ones(state_count), 0.1, 20, LQG_ROW_COUNT, generator, seed)
    return {"states": state_count, "inputs": input_count, "radius": radius, "cost / LQG": ratio}


def check_lqg() -> None:
    print_table("Random linear-Gaussian plants", pd.DataFrame(map(compare_with_lqg, LQG_PLANT_SEEDS)))


def run_control(name: str, *overrides: str) -> pd.DataFrame:
    run_job(f"planning/{name}", "task=control", *overrides)
    table = pd.read_csv(OUTPUTS / "planning" / name / "control.csv")
    return table.assign(row=table.groupby("trajectory").cumcount())


def check_cartpole() -> None:
    table = run_control("cartpole", "data=cartpole", "model=known").query("row >= 100")
    angles = pd.Series(wrap_angle(torch.tensor(table["x1"].to_numpy())).abs(), table.index)
    is_balanced = angles.groupby(table["trajectory"]).max() < 0.2
    print(f"\nCart-pole: within 0.2 rad of upright for rows 100–199 in {is_balanced.sum()} of {len(is_balanced)} runs")


def check_tanks() -> None:
    run_job("planning/tanks_log", "task=simulate", "data=tanks", "data.trajectories=1", "data.steps=2000")
    log_overrides = "data=file", f"data.path={OUTPUTS}/planning/tanks_log/data.csv", "data.inputs=[u0]"
    run_training("planning/tanks", *log_overrides, "data.outputs=[y0]", "model.members=1")
    overrides = "data=tanks", f"ckpt_path={OUTPUTS}/planning/tanks", "task.episodes=4", "task.steps=500"
    leak = "task.drift=0.3", "task.change_at=100"
    figures = {}
    for name in ("adaptive", "consistent"):
        table = run_control(f"leak_{name}", *overrides, *leak, f"filter={name}")
        figures[f"offset in rows 300–499 after the leak, {name}"] = table.query("row >= 300")["x1"].mean() - SETPOINT
    table = run_control("bound", *overrides, f"task.output_bounds={{y0:[null,{SETPOINT}]}}")
    figures["fraction of readings above a bound at the set point"] = (table["y0"] > SETPOINT).mean()
    figures["mean level from row 100, with that bound"] = table.query("row >= 100")["x1"].mean()
    print_table("Tanks, learned from 2,000 rows of the input and the lower level", pd.Series(figures))


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_parts([check_pendulum, check_learned_pendulum, check_lqg, check_cartpole, check_tanks], sys.argv[1:])
