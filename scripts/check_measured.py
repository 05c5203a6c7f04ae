"""Measure the figures in docs/results.md on public data: check_measured.py DATA_DIRECTORY [part …]."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from checks import OUTPUTS, SEEDS, compute_table, print_table, run_job, run_parts, run_training
from scipy import signal

DATA_DIRECTORY = Path(sys.argv[1] if len(sys.argv) > 1 else sys.exit(__doc__)).resolve()
IDENTIFICATION_METRICS = [
    "free_run_rmse",
    "linear_free_run_rmse",
    "free_run_coverage",
    "one_step_rmse",
    "persistence_rmse",
    "coverage",
]
NOISE_STD = 0.002  # of the simulated Wiener–Hammerstein system, whose output has a standard deviation of about 0.5
STREAM_METRICS = ["one_step_scaled_rmse", "coverage", "sensor_alarm_fraction", "dynamics_alarm_fraction"]


def build_file_overrides(path: str | Path, **settings) -> list[str]:
    overrides = [f"data.{key}={value}" for key, value in settings.items()]
    return ["data=file", f"data.path='{DATA_DIRECTORY / path}'", *overrides]


def identify_system(name: str, training_data: list[str], test_records: dict[str, list[str]], seed: int = 0) -> dict:
    """Train with the defaults, then score the free run and the one-step predictions of each test record."""
    row = {"train_seconds": run_training(name, *training_data, f"seed={seed}")["train_seconds"]}
    for record_name, test_data in test_records.items():
        overrides = f"ckpt_path={OUTPUTS / name}", "task.warmup=50", *test_data
        metrics = {}
        for task in ("forecast", "filter"):
            metrics |= run_job(f"{name}-{record_name}-{task}", f"task={task}", *overrides)
        row |= {f"{record_name}/{key}": metrics[key] for key in IDENTIFICATION_METRICS}
    return row


def check_tanks():
    path = "cascaded_tanks/dataBenchmark.csv"
    training_data = build_file_overrides(path, inputs="uEst", outputs="yEst")
    test_records = {"test": build_file_overrides(path, inputs="uVal", outputs="yVal")}
    cases = [(f"tanks{seed}", training_data, test_records, seed) for seed in SEEDS]
    print_table("Cascaded Tanks, by seed", compute_table(identify_system, cases).T)


def check_silverbox():
    def select_rows(start, stop):
        return build_file_overrides("silverbox/SNLS80mV.csv", inputs="V1", outputs="V2", rows=[start, stop])

    training_data = select_rows(40650, 105712)
    test_records = {"multisine": select_rows(105712, 127400), "arrow": select_rows(100, 40575)}
    cases = [(f"silverbox{seed}", training_data, test_records, seed) for seed in SEEDS[:3]]
    cases.append(("silverbox-tuned", ["experiment=silverbox", *training_data], test_records, 0))
    print_table("Silverbox: defaults by seed, and experiment=silverbox", compute_table(identify_system, cases).T)


def check_emps():
    training_data, test_data = (
        build_file_overrides(f"emps/{name}.mat", inputs="vir", outputs="qm", time="t")
        for name in ("DATA_EMPS", "DATA_EMPS_PULSES")
    )
    cases = [(f"emps{seed}", training_data, {"test": test_data}, seed) for seed in SEEDS]
    print_table("EMPS, in metres, by seed", compute_table(identify_system, cases).T)


def simulate_wiener_hammerstein(row_count: int, seed: int) -> list[str]:
    """Write a log of two third-order filters around a one-sided saturation, and return its overrides."""
    random = np.random.default_rng(seed)
    inputs = signal.lfilter(*signal.butter(6, 0.4), random.normal(0, 1.6, row_count))
    filtered = signal.lfilter(*signal.cheby1(3, 0.5, 0.17), inputs)
    saturated = np.where(filtered > 0.3, 0.3 + 0.3 * np.tanh(filtered / 0.3 - 1), filtered)
    outputs = signal.lfilter(*signal.cheby2(3, 40, 0.4), saturated) + random.normal(0, NOISE_STD, row_count)
    path = OUTPUTS / f"wiener-hammerstein-log{seed}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"u": inputs, "y": outputs}).to_csv(path, index=False)
    return build_file_overrides(path, inputs="u", outputs="y")


def check_wiener_hammerstein():
    training_data, test_data = simulate_wiener_hammerstein(100_000, 1), simulate_wiener_hammerstein(20_000, 2)
    table = compute_table(identify_system, [("wiener-hammerstein", training_data, {"test": test_data})])
    print_table(f"Simulated Wiener–Hammerstein system, with a sensor noise of {NOISE_STD}", table.T)


def check_furnace_and_heater():
    def select_furnace_rows(start, stop):
        path = "glass_furnace/glassfurnace.dat"
        return build_file_overrides(path, inputs=[1, 2, 3], outputs=[4, 5, 6, 7, 8, 9], rows=[start, stop])

    def select_heater_runs(pattern):
        return build_file_overrides(f"tclab/*run_{pattern}.csv", inputs="[Q1,Q2]", outputs="[T1,T2]")

    cases = [
        ("furnace", select_furnace_rows(0, 935), {"test": select_furnace_rows(935, 1247)}),
        ("heater", select_heater_runs("[12]"), {"test": select_heater_runs("3")}),
    ]
    print_table("Glass furnace, and the heater with each third run held out", compute_table(identify_system, cases).T)


def train_tracker(name: str, path: str | Path, **settings) -> None:
    run_training(name, "model=recursive_ssm", *build_file_overrides(path, **settings))


def track_file(name: str, path: str | Path, **settings) -> dict:
    """Track `path` with the model of `train_tracker(name, …)`, and return the metrics."""
    data = build_file_overrides(path, **settings)
    return run_job(f"{name}-track", "task=track", f"ckpt_path={OUTPUTS / name}", *data)


def score_stream(path: str, row_count: int) -> dict:
    name = Path(path).stem
    train_tracker(name, path, rows=[0, 2000])
    metrics = track_file(name, path, rows=[2000, row_count])
    return {"file": path} | {key: metrics[key] for key in STREAM_METRICS}


def check_streams():
    cases = [("ett/ETTh1.csv", 17420), ("skab/anomaly-free.csv", 9405)]
    print_table("One step ahead on a stream", compute_table(score_stream, cases).T)


if __name__ == "__main__":
    identification_parts = [check_tanks, check_silverbox, check_emps, check_wiener_hammerstein]
    run_parts([*identification_parts, check_furnace_and_heater, check_streams], sys.argv[2:])
