"""Train on the public data sets, then train deepSI for twice as long: training.py DATA_DIRECTORY."""

import io
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import deepSI
import pandas as pd
import torch

import latentdrift as ld
from latentdrift.evaluation.metrics import compute_rmse
from latentdrift.settings.training import TrainerSettings
from latentdrift.training.dataset import SHORT_LOG_ROW_COUNT
from latentdrift.training.stages import StageRunner

WARMUP_ROW_COUNT = 50


def benchmark_latentdrift(train: ld.Series, test: ld.Series) -> tuple[float, float]:
    """Return the training time in seconds, and the free-run RMSE on `test`."""
    runner = StageRunner(TrainerSettings(enable_progress_bar=False))
    learner = ld.NeuralLearner(runner)
    learner.provisional = len(train) < SHORT_LOG_ROW_COUNT
    with runner.measure_time():
        model = learner.fit(*ld.split(train))
        if learner.provisional:
            model = learner.refit(train) or model
    generator = torch.Generator().manual_seed(0)
    forecast = ld.forecast(ld.ConsistentFilter(model), test, WARMUP_ROW_COUNT, generator, band=False)
    return runner.elapsed_seconds, compute_rmse((forecast.predicted - test.outputs)[WARMUP_ROW_COUNT:])


def benchmark_subnet(train: ld.Series, test: ld.Series, timeout_seconds: float) -> float:
    """Return the free-run RMSE on `test` of SUBNET, with four states and otherwise deepSI's defaults."""
    training_data, validation_data, test_data = (
        deepSI.Input_output_data(series.inputs[:, 0], series.outputs[:, 0]) for series in (*ld.split(train), test)
    )
    torch.manual_seed(0)
    model = deepSI.SUBNET(*deepSI.get_nu_ny_and_auto_norm(training_data), nx=4)
    deadline = time.perf_counter() + timeout_seconds
    optimizer = torch.optim.Adam(model.parameters())

    def enforce_deadline(*_):
        if time.perf_counter() > deadline:
            raise KeyboardInterrupt  # deepSI then returns its best model

    optimizer.register_step_post_hook(enforce_deadline)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        deepSI.fit(model, training_data, validation_data, n_its=10**9, optimizer=optimizer)
    predicted = model.simulate(test_data[WARMUP_ROW_COUNT - model.na :]).y[model.na :]
    return compute_rmse(predicted - test_data.y[WARMUP_ROW_COUNT:])


def main(data_directory: Path) -> None:
    tanks = pd.read_csv(data_directory / "cascaded_tanks/dataBenchmark.csv")
    silverbox = pd.read_csv(data_directory / "silverbox/SNLS80mV.csv")
    data_sets = {
        "Cascaded Tanks": [ld.Series.from_arrays(tanks[f"y{part}"], tanks[f"u{part}"]) for part in ("Est", "Val")],
        "Silverbox": [
            ld.Series.from_arrays(part["V2"], part["V1"])
            for part in (silverbox[40650:105712], silverbox[105712:127400])
        ],
    }
    for name, (train, test) in data_sets.items():
        seconds, error = benchmark_latentdrift(train, test)
        subnet_error = benchmark_subnet(train, test, 2 * seconds)
        print(
            f"{name}: {error:.3g} V in {seconds:.0f} s; deepSI {subnet_error:.3g} V in {2 * seconds:.0f} s", flush=True
        )


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else sys.exit(__doc__)))
