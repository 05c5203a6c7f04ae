"""Measure the table of switched linear systems in docs/recursive.md."""

import numpy as np
import pandas as pd
import torch
from checks import OUTPUTS, SEEDS, compute_table, print_table, run_job, run_training

from latentdrift.systems.switched import SwitchedLinear

SHAPES = [(2, 8), (4, 16), (6, 24), (6, 48), (6, 8)]  # state count and sensor count
PHASE_ROWS = 3000  # the noise changes after the first phase, and the dynamics after the second
IS_SETTLED = np.arange(3 * PHASE_ROWS) % PHASE_ROWS >= 1500
FAULT_START_ROW = 500


def has_spare_sensors(state_count: int, sensor_count: int) -> bool:
    return sensor_count >= 4 * state_count


def select_plant(state_count: int, sensor_count: int, degraded_count: int | None, seed: int) -> SwitchedLinear:
    """With spare sensors, return the first plant whose weakest direction has twice the degraded noise variance."""
    plant_seeds = range(1000 * (seed + 1), 1000 * (seed + 2))
    for plant_seed in plant_seeds:
        system = SwitchedLinear(plant_seed=plant_seed, size=state_count, sensors=sensor_count, degraded=degraded_count)
        min_signal_std = np.linalg.svdvals(system.C)[-1] * system.settings.state_std
        is_observable = min_signal_std**2 >= 2 * system.settings.degraded_std**2
        if is_observable or not has_spare_sensors(state_count, sensor_count):
            return system
    raise RuntimeError(f"no plant_seed in {plant_seeds} gives a strong enough signal")


def write_log(run_name: str, outputs: np.ndarray, inputs: np.ndarray) -> list[str]:
    """Write a data file, and return the overrides that select it."""
    OUTPUTS.mkdir(parents=True, exist_ok=True)
    path = OUTPUTS / f"{run_name}.parquet"
    pd.DataFrame(outputs).add_prefix("y").assign(u0=inputs).to_parquet(path)
    return ["data=file", f"data.path={path}"]


def track_log(run_name: str, outputs: np.ndarray, inputs: np.ndarray) -> pd.DataFrame:
    data_overrides = write_log(run_name, outputs, inputs)
    run_job(f"{run_name}-stream", "task=track", f"ckpt_path={OUTPUTS / run_name}", *data_overrides)
    return pd.read_csv(OUTPUTS / f"{run_name}-stream" / "track.csv", dtype={"alarm": str, "alarm_sensors": str})


def measure_alarm_delay(result: pd.DataFrame, alarm_name: str, change_row: int) -> float:
    return next(iter(np.flatnonzero(result["alarm"][change_row:] == alarm_name)), np.inf)


def measure_fault_attribution(run_name: str, system: SwitchedLinear, sensor: int, generator: torch.Generator) -> float:
    """Return the fraction of late rows that name `sensor`, for the worst of an offset, a gain and a stuck value."""
    series = system.simulate_with_truth(2000, generator, changes=False).series
    correct_values, fractions = series.outputs[FAULT_START_ROW:, sensor], []
    for faulty_values in (correct_values + 0.5, correct_values * 1.3, correct_values[0]):
        outputs = series.outputs.copy()
        outputs[FAULT_START_ROW:, sensor] = faulty_values
        named_sensors = track_log(run_name, outputs, series.inputs)["alarm_sensors"][1500:]
        fractions.append((named_sensors == f"y{sensor}").mean())
    return min(fractions)


def evaluate_plant(state_count: int, sensor_count: int, degraded_count: int | None, seed: int) -> dict:
    system = select_plant(state_count, sensor_count, degraded_count, seed)
    run_name = f"track{state_count}-{sensor_count}-{degraded_count}-{seed}"
    generator = torch.Generator().manual_seed(seed)
    training = system.simulate_with_truth(PHASE_ROWS, generator, changes=False).series
    run_training(
        run_name, "model=recursive_ssm", f"seed={seed}", *write_log(run_name, training.outputs, training.inputs)
    )

    truth = system.simulate_with_truth(len(IS_SETTLED), generator)
    result = track_log(run_name, truth.series.outputs, truth.series.inputs)
    phase_errors, kalman_phase_errors = (
        np.square(predicted - truth.noise_free_outputs).mean(1)[IS_SETTLED].reshape(3, -1).mean(1)
        for predicted in (result.filter(regex="_pred$").to_numpy(), truth.kalman_predictions)
    )
    noise_errors = np.abs(result.filter(regex="_noise_std$").to_numpy() / truth.noise_std - 1)[IS_SETTLED]
    metrics = {
        "states": state_count,
        "sensors": sensor_count,
        "degraded": degraded_count or sensor_count,
        "correct rank": (result["rank"][IS_SETTLED] == state_count).mean(),
        "noise within 15%": (noise_errors <= 0.15).mean(),
        "worst sensor's median noise error": np.median(noise_errors.reshape(3, -1, sensor_count), 1).max(),
        "error / Kalman, worst phase": (phase_errors / kalman_phase_errors).max() ** 0.5,
        "sensor delay": measure_alarm_delay(result, "sensor", PHASE_ROWS),
        "dynamics delay": measure_alarm_delay(result, "dynamics", 2 * PHASE_ROWS),
        "settled rows with an alarm": result["alarm"][IS_SETTLED].notna().mean(),
    }
    if degraded_count is None and has_spare_sensors(state_count, sensor_count):
        metrics["faults attributed"] = measure_fault_attribution(run_name, system, seed, generator)
    return metrics


if __name__ == "__main__":
    cases = [(*shape, degraded_count, seed) for shape in SHAPES for degraded_count in (None, 2) for seed in SEEDS]
    groups = compute_table(evaluate_plant, cases).groupby(["states", "sensors", "degraded"])
    maximised_metrics = ["correct rank", "noise within 15%", "faults attributed"]
    print_table("The worst of five plants", groups.max().assign(**groups[maximised_metrics].min()).T)
