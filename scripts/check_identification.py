"""Measure learned models away from their training conditions: check_identification.py DATA_DIRECTORY [part …]."""

import sys
from itertools import starmap
from pathlib import Path

import numpy as np
import pandas as pd
from checks import OUTPUTS, print_table, run_job, run_parts, run_training
from scipy.io import loadmat
from scipy.linalg import expm, solve_discrete_are
from simulate_heater import apply_lag

DATA_DIRECTORY = Path(sys.argv[1] if len(sys.argv) > 1 else sys.exit(__doc__)).resolve()
WARMUP = 50
HEATER_ROLES = "data.inputs=[Q1,Q2]", "data.outputs=[T1,T2]", "data.group=run"
SUBSTEP = 0.05  # of the simulation, in training intervals
INTERVAL_RATIOS = {33: (1, 0.3, 0.5, 1.1, 1.5, 3), 3: (1, 0.3, 1.5, 3)}  # by the time for which a test input is held
RUN_DURATION = 330
MAX_JITTER = 5  # in substeps
OSCILLATOR_MATRIX = np.array([[0, 0.4], [-0.4, -0.2]])
PLANT_DRIFTS = {
    "oscillator": lambda x, u: OSCILLATOR_MATRIX @ x + [0, 0.4 * u],
    "two lags": lambda x, u: np.array([0.1 * (x[1] - x[0]), 0.8 * (u - x[1])]),
    "hardening spring": lambda x, u: OSCILLATOR_MATRIX @ x + [0, 0.4 * u - 0.3 * x[0] ** 3],
    "pendulum": lambda x, u: np.array([0.5 * x[1], 0.3 * u - 0.5 * np.sin(x[0]) - 0.25 * x[1]]),
    "valve with dead time": lambda x, u: np.array([0.15 * (np.tanh(2 * x[1]) - x[0]), 0.4 * (u - x[1])]),
}
DEAD_TIMES = {"valve with dead time": 20}


def write_log(name: str, frame: pd.DataFrame) -> list[str]:
    """Write `frame` to a CSV file, and return the overrides that read it."""
    path = OUTPUTS / "logs" / f"{name}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path, index=False)
    return ["data=file", f"data.path='{path}'"]


def run_prediction(name: str, task: str, *overrides: str) -> pd.DataFrame:
    """Run `task` with the model that `run_training(name, …)` saved, and return its table."""
    run_job(f"{name}-{task}", f"task={task}", f"ckpt_path={OUTPUTS / name}", *overrides)
    return pd.read_csv(OUTPUTS / f"{name}-{task}" / {"forecast": "forecast.csv", "filter": "estimates.csv"}[task])


def compute_rmse(errors) -> float:
    return float(np.sqrt(np.nanmean(np.square(errors))))


def simulate_plant(plant: str, duration: int, hold_duration: int, seed: int) -> pd.DataFrame:
    """Return one row for each substep. The output is the first state, with noise."""
    random, drift, row_count = np.random.default_rng(seed), PLANT_DRIFTS[plant], round(duration / SUBSTEP)
    inputs = random.uniform(-1, 1, duration).repeat(round(hold_duration / SUBSTEP))[:row_count]
    states = np.zeros((row_count, 2))
    for row, u in enumerate(np.pad(inputs, (round(DEAD_TIMES.get(plant, 0) / SUBSTEP), 0))[: row_count - 1]):
        midpoint = states[row] + SUBSTEP / 2 * drift(states[row], u)
        states[row + 1] = states[row] + SUBSTEP * drift(midpoint, u) + random.normal(0, 0.004 * SUBSTEP**0.5, 2)
    outputs = states[:, 0] + random.normal(0, 0.03, row_count)
    return pd.DataFrame(
        {"time": SUBSTEP * np.arange(row_count), "u": inputs, "y": outputs, "x0": states[:, 0], "x1": states[:, 1]}
    )


def sample_with_jitter(log: pd.DataFrame) -> pd.DataFrame:
    """Return rows about one training interval apart. A row at which the input changes keeps its time."""
    rows = np.arange(0, len(log), round(1 / SUBSTEP))
    is_unchanged = np.diff(log.u.to_numpy()[rows], prepend=np.nan) == 0
    return log.iloc[rows + is_unchanged * np.random.default_rng(0).integers(-MAX_JITTER, MAX_JITTER + 1, len(rows))]


def score_intervals(plant: str, has_states: bool, has_jitter: bool) -> list[dict]:
    """`has_jitter` is for the training log."""
    name, log = f"intervals-{plant.replace(' ', '-')}-{has_states}", simulate_plant(plant, 7000, 8, seed=0)
    roles = "data.inputs=u", "data.outputs=y", *["data.states=[x0,x1]"] * has_states
    run_training(name, *write_log(name, sample_with_jitter(log) if has_jitter else log[:: round(1 / SUBSTEP)]), *roles)

    def score_free_run(log: pd.DataFrame) -> float:
        """An offset that a warm-up estimates persists, so the score is over several forecasts."""
        log = log.assign(run=(log.time + SUBSTEP / 2) // RUN_DURATION)
        overrides = *write_log(f"{name}-test", log), "data.group=run", f"task.warmup={(log.time < WARMUP).sum()}"
        table = run_prediction(name, "forecast", *overrides)
        return compute_rmse((table.y_pred.to_numpy() - log.x0.to_numpy())[table.free_run.to_numpy(bool)])

    rows = []
    for hold_duration, ratios in INTERVAL_RATIOS.items():
        log = simulate_plant(plant, 8 * RUN_DURATION, hold_duration, seed=1)
        row = {"plant": plant, "known states": has_states, "jitter in training": has_jitter, "hold": hold_duration}
        row |= {ratio: score_free_run(log[:: round(ratio / SUBSTEP)]) for ratio in ratios}
        rows.append(row | {"jitter": score_free_run(sample_with_jitter(log))})
    return rows


def check_intervals():
    cases = [
        (plant, has_states, plant == "pendulum")
        for plant in PLANT_DRIFTS
        for has_states in (False, True)
        if not (has_states and plant in DEAD_TIMES)
    ]
    rows = [row for case in cases for row in score_intervals(*case)]
    print_table("Free-run RMSE against the true state, by the ratio to the training interval", pd.DataFrame(rows))


def score_noisy_states(state_noise_std: float, seed: int) -> dict:
    """The ideal filter is the Kalman filter of the true plant."""
    A, process_std, sensor_std = expm(OSCILLATOR_MATRIX), 0.02, 0.05
    B = np.linalg.solve(OSCILLATOR_MATRIX, (A - np.eye(2)) @ [0, 0.4])
    random, states = np.random.default_rng(seed), np.zeros((6000, 2))
    inputs = random.uniform(-1, 1, 600).repeat(10)
    for row, u in enumerate(inputs[:-1]):
        states[row + 1] = A @ states[row] + B * u + random.normal(0, process_std, 2)
    measured_states = states + random.normal(0, state_noise_std, states.shape)
    log = pd.DataFrame(measured_states, columns=["x0", "x1"])
    log = log.assign(u=inputs, y=states[:, 0] + random.normal(0, sensor_std, len(states)))
    name = f"noisy-states-{state_noise_std}-{seed}"
    roles = "data.inputs=u", "data.outputs=y", "data.states=[x0,x1]"
    run_training(name, *write_log(name, log[:3000]), *roles, f"seed={seed}")
    table = run_prediction(name, "filter", *write_log(f"{name}-test", log[3000:][["u", "y"]]))

    P = solve_discrete_are(A.T, np.eye(2, 1), process_std**2 * np.eye(2), sensor_std**2)
    gain, ideal_states = P[0] / (P[0, 0] + sensor_std**2), np.zeros_like(states)
    for row in range(1, len(states)):
        predicted = A @ ideal_states[row - 1] + B * inputs[row - 1]
        ideal_states[row] = predicted + gain * (log.y[row] - predicted[0])
    rmse, ideal_rmse = (
        compute_rmse((estimates - states[3000:])[WARMUP:])
        for estimates in (table[["x0", "x1"]].to_numpy(), ideal_states[3000:])
    )
    return {"state noise": state_noise_std, "seed": seed, "rmse": rmse, "ideal": ideal_rmse, "ratio": rmse / ideal_rmse}


def check_noisy_states():
    rows = [score_noisy_states(noise_std, seed) for seed, noise_std in enumerate((0.02, 0.05, 0.1, 0.2))]
    print_table("State RMSE after training on noisy measured states", pd.DataFrame(rows))


def read_heater_runs(*patterns: str) -> pd.DataFrame:
    paths = sorted(path for pattern in patterns for path in DATA_DIRECTORY.glob(f"tclab/*env_2_{pattern}.csv"))
    runs = [pd.read_csv(path).assign(run=index) for index, path in enumerate(paths)]
    return pd.concat(runs, ignore_index=True)


def score_operating_point(training_names: list[str], test_name: str) -> dict:
    name, test_log = f"operating-point-{test_name}", read_heater_runs(f"{test_name}_50_run_3")
    training_log = read_heater_runs(*(f"{training_name}_50_run_1" for training_name in training_names))
    run_training(name, *write_log(name, training_log), *HEATER_ROLES)
    table = run_prediction(name, "filter", *write_log(f"{name}-test", test_log))
    row = {"training": " ".join(training_names), "test": test_name}
    for output in ("T1", "T2"):
        errors, changes = (test_log[output] - table[f"{output}_pred"])[WARMUP:], test_log[output].diff()[WARMUP:]
        row |= {f"{output} bias": errors.mean(), f"{output} rmse": compute_rmse(errors)}
        row[f"{output} last value"] = compute_rmse(changes)
    return row


def check_operating_points():
    """The step run is hotter than any sine run, and `sin_50` has a shorter period than the others."""
    cases = [(["sin_2", "sin_5", "sin_50"], "step"), (["step", "sin_2", "sin_5"], "sin_50")]
    print_table("One-step errors on a heater run of another kind", pd.DataFrame(starmap(score_operating_point, cases)))


def check_soft_sensor():
    def read_log(file_name: str) -> tuple[pd.DataFrame, np.ndarray]:
        values = np.loadtxt(DATA_DIRECTORY / "tennessee_eastman" / file_name)
        log = pd.DataFrame(values[:, :22]).add_prefix("sensor")
        return log.assign(target=np.where(log.index % 10 == 0, values[:, 30], np.nan)), values[:, 30]

    (training_log, _), (test_log, true_targets) = read_log("d08_te.dat"), read_log("d08.dat")
    run_training("soft-sensor", *write_log("soft-sensor", training_log), "data.targets=target")
    table = run_prediction("soft-sensor", "filter", *write_log("soft-sensor-test", test_log))
    errors = table[["target_pred", "target_filtered"]].sub(true_targets, axis=0)[test_log.target.isna()]
    print_table("Tennessee Eastman: RMSE of column 30 where it is hidden", errors.apply(compute_rmse))


def score_band(log: pd.DataFrame, table: pd.DataFrame) -> dict:
    """The interval score is the width, plus 2 / 0.1 times the distance of an observation outside the 90% band."""
    outputs, is_free_run = [name for name in log if f"{name}_lo" in table], table.free_run.to_numpy(bool)
    observed = log[outputs].to_numpy()[is_free_run]
    predicted, low, high = (
        table[[name + suffix for name in outputs]].to_numpy()[is_free_run] for suffix in ("_pred", "_lo", "_hi")
    )
    distances = np.abs(observed - observed.clip(low, high))
    return {
        "rmse": compute_rmse(observed - predicted),
        "coverage": np.mean(distances == 0),
        "interval score": np.mean(high - low + 20 * distances),
    }


def print_band_scores(name: str, training_log: pd.DataFrame, test_logs: dict[str, pd.DataFrame], *roles: str) -> None:
    run_training(name, *write_log(name, training_log), *roles)
    rows = {
        record: score_band(
            log, run_prediction(name, "forecast", *write_log(f"{name}-test", log), f"task.warmup={WARMUP}")
        )
        for record, log in test_logs.items()
    }
    print_table(f"Forecast band: {name}", pd.DataFrame(rows).T)


def check_tanks_band():
    frame = pd.read_csv(DATA_DIRECTORY / "cascaded_tanks/dataBenchmark.csv")
    training_log, test_log = (pd.DataFrame({"u": frame[f"u{part}"], "y": frame[f"y{part}"]}) for part in ("Est", "Val"))
    print_band_scores("tanks", training_log, {"test": test_log}, "data.inputs=u")


def check_silverbox_band():
    frame = 1000 * pd.read_csv(DATA_DIRECTORY / "silverbox/SNLS80mV.csv")[["V1", "V2"]]
    test_logs = {"multisine": frame[105712:127400], "arrow": frame[100:40575]}
    print_band_scores("silverbox", frame[40650:105712], test_logs, "data.inputs=V1")


def check_emps_band():
    records = [loadmat(DATA_DIRECTORY / f"emps/DATA_EMPS{suffix}.mat", squeeze_me=True) for suffix in ("", "_PULSES")]
    training_log, test_log = (pd.DataFrame({"u": record["vir"], "y": 1000 * record["qm"]}) for record in records)
    print_band_scores("emps", training_log, {"pulses": test_log}, "data.inputs=u")


def check_furnace_band():
    frame = pd.DataFrame(np.loadtxt(DATA_DIRECTORY / "glass_furnace/glassfurnace.dat")[:, 1:]).add_prefix("c")
    print_band_scores("furnace", frame[:935], {"last quarter": frame[935:]}, "data.inputs=[c0,c1,c2]")


def check_heater_band():
    print_band_scores(
        "heater", read_heater_runs("*_run_[12]"), {"third runs": read_heater_runs("*_run_3")}, *HEATER_ROLES
    )


def score_short_log(seed: int) -> dict:
    """The log lasts 0.5 to 1.7 time constants, under steps or a sine. The input is then 0 for three time constants."""
    random = np.random.default_rng([1, seed])
    row_count = random.integers(200, 600)
    time_constant = row_count * random.uniform(0.6, 2)
    inputs = np.zeros(row_count + round(3 * time_constant))
    steps = random.uniform(-30, 30, row_count).repeat(30)[:row_count]
    inputs[:row_count] = 50 + (steps if seed % 2 else 40 * np.sin(np.arange(row_count) / random.uniform(8, 30)))
    heat_flow = np.append(0, 0.7 * inputs + random.normal(0, 1.5 * (seed % 3), len(inputs)))  # the plant starts cold
    temperature = 20 + apply_lag(apply_lag(heat_flow, time_constant), random.uniform(5, 20))[1:]
    log, name = pd.DataFrame({"u": inputs, "y": temperature + random.normal(0, 0.1, len(inputs))}), f"short-log-{seed}"
    run_training(name, *write_log(name, log[:row_count]), "data.inputs=u")
    table = run_prediction(name, "forecast", *write_log(f"{name}-test", log), f"task.warmup={row_count}")
    return score_band(log, table) | {"covers the end": table.y_lo.iloc[-1] < temperature[-1] < table.y_hi.iloc[-1]}


def check_short_logs():
    print_table("Long forecasts after a log without a steady state", pd.DataFrame(map(score_short_log, range(10))))


if __name__ == "__main__":
    parts = [check_intervals, check_noisy_states, check_operating_points, check_soft_sensor, check_short_logs]
    band_parts = [check_tanks_band, check_silverbox_band, check_emps_band, check_furnace_band, check_heater_band]
    run_parts([*parts, *band_parts], sys.argv[2:])
