"""Time tracking beside another source tree: tracking.py OTHER_SRC_DIRECTORY [SENSOR_COUNT ...].

Each tree trains its own model with the defaults, on the same simulated log, and runs in its own process.
"""

import argparse
import json
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from subprocess import DEVNULL, run
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from timing import format_ratio, time_alternatives

lazy import latentdrift as ld  # after a worker has selected its tree

TRAINING_ROW_COUNT = 3_000
FILE_ROW_COUNT = 10_000
SINGLE_ROW_COUNT = 500


def simulate_log(sensor_count: int, row_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(sensor_count)
    inputs = rng.uniform(-1, 1, row_count // 12 + 1).repeat(12)[:row_count]
    states = [
        lfilter([0, 1], [1, -pole], 0.3 * rng.normal() * inputs + 0.2 * rng.normal(size=row_count))
        for pole in rng.uniform(0.6, 0.95, 2 + sensor_count // 12)
    ]
    outputs = np.transpose(states) @ rng.normal(size=(len(states), sensor_count))
    return pd.DataFrame(outputs + 0.1 * rng.normal(size=outputs.shape)).add_prefix("y").assign(u0=inputs)


def run_command(source_directory: Path, run_directory: Path, *overrides: str) -> dict:
    """Run one job as a whole process, and return its metrics."""
    command = [Path(sys.executable).with_name("latentdrift"), "data=file", "logger=none", "threads=1", *overrides]
    environment = os.environ | {"PYTHONPATH": str(source_directory)}
    run([*command, f"hydra.run.dir={run_directory}"], env=environment, stdout=DEVNULL, stderr=DEVNULL, check=True)
    return json.loads((run_directory / "metrics.json").read_text())


def select_source_tree(source_directory: Path) -> None:
    sys.path.insert(0, str(source_directory))


@cache
def load_case(model_directory: Path, data_path: Path) -> tuple:
    rows = pd.read_csv(data_path, nrows=FILE_ROW_COUNT).to_numpy()
    return ld.Checkpoint.load(model_directory).model, rows[:, :-1].copy(), rows[:, -1:].copy()


def track_rows(model_directory: Path, data_path: Path, row_count: int, call_length: int) -> float:
    """Call `Stream.track` on `call_length` rows at a time, and return the one-step RMSE."""
    model, outputs, inputs = load_case(model_directory, data_path)
    stream, calls = ld.Stream(model), [slice(row, row + call_length) for row in range(0, row_count, call_length)]
    predicted = np.concatenate([stream.track(outputs[rows], inputs[rows]).predicted for rows in calls])
    return np.sqrt(np.mean((predicted - outputs[:row_count]) ** 2))


def call_in_worker(worker: ProcessPoolExecutor, *arguments):
    return worker.submit(*arguments).result()


def compare_library(workers: dict[str, ProcessPoolExecutor], directory: Path) -> None:
    for label, row_count, call_length in (
        ("one call", FILE_ROW_COUNT, FILE_ROW_COUNT),
        ("row by row", SINGLE_ROW_COUNT, 1),
    ):
        arguments = directory / "test.csv", row_count, call_length
        _, seconds, errors = time_alternatives(
            {
                name: partial(call_in_worker, worker, track_rows, directory / name, *arguments)
                for name, worker in workers.items()
            }
        )
        costs = {name: np.median(values) / row_count * 1e6 for name, values in seconds.items()}
        print(
            f"  library, {label}: {costs['this']:.1f} µs a row, the other {costs['other']:.1f} µs:",
            f"{format_ratio(seconds['other'], seconds['this'])}; RMSE {errors['this']:.4f} and {errors['other']:.4f}",
            flush=True,
        )


def compare_commands(trees: dict[str, Path], directory: Path) -> None:
    seconds = {}
    for name, tree in trees.items():
        start_time = time.perf_counter()
        overrides = "task=track", f"ckpt_path={directory / name}", f"data.path={directory / 'test.csv'}"
        metrics = run_command(tree, directory / f"{name}-track", *overrides)
        seconds[name] = np.array([metrics["track_seconds"], time.perf_counter() - start_time])
    for label, this, other in zip(("track_seconds", "whole process"), seconds["this"], seconds["other"], strict=True):
        print(f"  command, {label}: {this:.1f} s, the other {other:.1f} s: {other / this:.1f}×", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_source_directory", type=Path)
    parser.add_argument("sensor_counts", type=int, nargs="*", default=[2, 8, 30, 52])
    parser.add_argument("--command-rows", type=int, default=100_000, help="0 omits the command")
    arguments = parser.parse_args()
    trees = {"this": Path(__file__).parents[2] / "src", "other": arguments.other_source_directory.resolve()}
    if not (trees["other"] / "latentdrift").is_dir():
        parser.error(f"{trees['other']} does not contain the package latentdrift")
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"), select_source_tree, (tree,)))
            for name, tree in trees.items()
        }
        for sensor_count in arguments.sensor_counts:
            print(f"{sensor_count} sensors", flush=True)
            directory = Path(stack.enter_context(TemporaryDirectory()))
            log = simulate_log(sensor_count, TRAINING_ROW_COUNT + max(arguments.command_rows, FILE_ROW_COUNT))
            log[:TRAINING_ROW_COUNT].to_csv(directory / "train.csv", index=False, float_format="%.6g")
            log[TRAINING_ROW_COUNT:].to_csv(directory / "test.csv", index=False, float_format="%.6g")
            for name, tree in trees.items():
                run_command(
                    tree, directory / name, "task=train", "model=recursive_ssm", f"data.path={directory}/train.csv"
                )
            compare_library(workers, directory)
            if arguments.command_rows:
                compare_commands(trees, directory)


if __name__ == "__main__":
    main()
