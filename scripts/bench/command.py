"""Time whole processes and one live step, and see how time and memory grow with the job."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import latentdrift as ld
from latentdrift.systems.switched import SwitchedLinear


def time_process(label: str, *overrides: str) -> None:
    start_time = time.perf_counter()
    child = subprocess.Popen(
        [Path(sys.executable).with_name("latentdrift"), *overrides],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(child.pid, 0)
    print(
        f"{label}: {time.perf_counter() - start_time:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB"
        + ", failed" * bool(status),
        flush=True,
    )


def time_small_jobs() -> None:
    time_process("--help", "--help")
    time_process("a mistyped setting", "filter.partcles=3")
    time_process(
        "simulate 1,000 rows", "task=simulate", "data.trajectories=1", "data.steps=1000", "hydra.run.dir=simulated"
    )
    time_process("train on 32,000 rows with known states", "hydra.run.dir=trained")
    for task in ("filter", "filter", "forecast"):
        time_process(
            f"{task} 1,000 rows", f"task={task}", "ckpt_path=trained", "data=file", "data.path=simulated/data.csv"
        )
    for name in ("bootstrap", "projected", "consistent", "adaptive", "ekf", "enkf"):
        cost = measure_filter_nanoseconds(128, 256, 200, "model=known", f"filter={name}")
        print(f"filter={name}: {cost:.1f} ns by filter_seconds")
    base_sizes, tenfold_sizes = (
        [(128, 256, 200), (1, 1000, 3000), (1, 100_000, 60)],
        [(128, 256, 2000), (128, 2560, 200)],
    )
    for size in (*base_sizes, *tenfold_sizes, (1280, 256, 200)):
        known, learned = (measure_filter_nanoseconds(*size, model) for model in ("model=known", "ckpt_path=trained"))
        print(f"trajectories, particles, rows = {size}: RK4 {known:.1f} ns, MLP {learned:.1f} ns by filter_seconds")

    filter = ld.ConsistentFilter(ld.Checkpoint.load("trained").model.float())
    state, times = filter.start(torch.Generator()), []
    for y in pd.read_csv("simulated/data.csv")[["y0", "y1"]].to_numpy():
        start_time = time.perf_counter()
        state, _ = filter.step(state, y)
        times.append(time.perf_counter() - start_time)
    print("a live step: median {:.0f} µs, 99th percentile {:.0f} µs".format(*np.quantile(times, [0.5, 0.99]) * 1e6))


def measure_filter_nanoseconds(trajectories: int, particles: int, steps: int, *overrides: str) -> float:
    sizes = f"data.trajectories={trajectories}", f"filter.particles={particles}", f"data.steps={steps}"
    command = [Path(sys.executable).with_name("latentdrift"), "task=filter", "logger=none", "hydra.run.dir=timed"]
    subprocess.run([*command, *overrides, *sizes], check=True, capture_output=True)
    return (
        json.loads(Path("timed/metrics.json").read_text())["filter_seconds"] / (trajectories * particles * steps) * 1e9
    )


def time_long_logs() -> None:
    for row_count in (100_000, 1_000_000):
        settings = "task=simulate", "data=switched_linear", f"data.steps={row_count}", f"data.change_at={row_count}"
        time_process(
            f"simulate {row_count:,} rows of {SwitchedLinear().settings.sensors} sensors",
            *settings,
            "hydra.run.dir=long",
        )
        data = "data=file", "data.path=long/data.csv", "data.states=[]"
        for model, task in (("mlp", "filter"), ("recursive_ssm", "track")):
            time_process(f"  train {model}", f"model={model}", *data, f"hydra.run.dir={model}")
            time_process(f"  {task}", f"task={task}", f"ckpt_path={model}", *data)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        time_long_logs() if "--long" in sys.argv else time_small_jobs()
