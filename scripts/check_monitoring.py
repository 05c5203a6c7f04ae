"""Measure the monitoring figures in docs/monitoring.md: `check_monitoring.py DATA_DIRECTORY [PART ...]`."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from checks import OUTPUTS, print_table, run_job, run_parts, run_training
from monitored_plants import ControlledProcess, DriftingMachine, LinearPlant, Log

import latentdrift as ld
from latentdrift.recursive.alarms import DYNAMICS, NAMES, NONE, SENSOR, UNKNOWN
from latentdrift.settings.training import TrainerSettings
from latentdrift.training.stages import StageRunner

DATA_DIRECTORY = Path(sys.argv[1])
PLANT_SHAPES = [(2, 2), (3, 4), (2, 10)]  # state count and sensor count
SKAB_TRAINING_ROWS = 400
EASTMAN_FAULT_ROW = 160
FIRST_SEED = 2_000  # the seeds below this were used in development
FAST_TRAINING = "trainer.max_steps=1"  # the anomaly monitor does not use the networks


def train_model(log: Log):
    learner = ld.RecursiveLearner(StageRunner(TrainerSettings(max_steps=1, enable_progress_bar=False)))
    return learner.fit(*ld.split(ld.Series.from_arrays(log.outputs, log.inputs)))


def check_calibration() -> None:
    records = []
    for shape in PLANT_SHAPES:
        for seed, row_count in enumerate(3 * [400, 2_000, 10_000], FIRST_SEED):
            plant = LinearPlant(*shape, seed)
            model, log = train_model(plant.simulate_log(row_count)), plant.simulate_log(10_000)
            for rate in (0.001, 0.01, 0.05):
                output = ld.Stream(model, false_alarm_rate=rate).track(log.outputs, log.inputs)
                fractions = {"anomaly": output.anomaly.mean(), "alarm": (output.alarm != NONE).mean()}
                records.append({"rate": rate, "training rows": row_count} | fractions)
    fractions = pd.DataFrame(records).groupby(["rate", "training rows"]).agg(["mean", "max"])
    print_table("Flagged fraction of the rows of stationary plants", fractions)


def check_causes() -> None:
    records = []
    for shape in PLANT_SHAPES:
        for seed in range(FIRST_SEED + 10, FIRST_SEED + 16):
            plant = LinearPlant(*shape, seed)
            model = train_model(plant.simulate_log(2_000))
            for fault in plant.SENSOR_FAULTS + plant.PROCESS_FAULTS:
                log = plant.simulate_log(2_000, fault)
                output = ld.Stream(model).track(log.outputs, log.inputs)
                counts = np.bincount(output.alarm[log.is_faulty], minlength=len(NAMES))
                right, wrong = (SENSOR, DYNAMICS) if fault in plant.SENSOR_FAULTS else (DYNAMICS, SENSOR)
                records.append(
                    {"fault": fault, "right": counts[right], "wrong": counts[wrong], "unknown": counts[UNKNOWN]}
                    | {"anomaly in the last 500 rows": output.anomaly[-500:].mean()}
                )
    print_table("Rows with an alarm, by its cause", pd.DataFrame(records).groupby("fault", sort=False).mean())


def check_detection() -> None:
    records = []
    for plant_class, plant_count, training_rows, test_rows, normal_rows in (
        (DriftingMachine, 60, 400, 750, 6_000),
        (ControlledProcess, 10, 500, 960, 960),
    ):
        for plant in map(plant_class, range(FIRST_SEED, FIRST_SEED + plant_count)):
            model = train_model(plant.simulate_log(training_rows))
            for fault in (*plant.FAULTS, None):
                log = plant.simulate_log(test_rows if fault else normal_rows, fault)
                flags = pd.Series(ld.Stream(model).track(log.outputs).anomaly)
                records.append(
                    {"plant": plant_class.__name__, "fault": fault or "none"}
                    | {"faulty": flags[log.is_faulty].mean(), "normal": flags[~log.is_faulty].mean()}
                )
    print_table(
        "Fraction of rows with an anomaly", pd.DataFrame(records).groupby(["plant", "fault"], sort=False).mean()
    )


def track_file(name: str, path: Path, *overrides: str) -> pd.DataFrame:
    run_job(f"{name}-track", "task=track", f"ckpt_path={OUTPUTS / name}", "data=file", f"data.path={path}", *overrides)
    return pd.read_csv(OUTPUTS / f"{name}-track" / "track.csv", low_memory=False)


def track_skab_record(path: Path) -> pd.DataFrame:
    """Return the `anomaly` flag and the authors' `label` of each row after the training rows."""
    log, overrides = pd.read_csv(path, sep=";"), [FAST_TRAINING, "model=recursive_ssm", "data=file"]
    overrides += [f"data.path={path}", "data.outputs=[1,2,3,4,5,6,7,8]", f"data.rows=[0,{SKAB_TRAINING_ROWS}]"]
    run_training("skab", *overrides)
    table = track_file("skab", path, f"data.rows=[{SKAB_TRAINING_ROWS},{len(log)}]")
    return table[["anomaly"]].assign(label=log["anomaly"][SKAB_TRAINING_ROWS:].to_numpy() if "anomaly" in log else 0)


def check_skab() -> None:
    rows = pd.concat(map(track_skab_record, sorted(DATA_DIRECTORY.glob("skab/*/*.csv"))))
    scores = {
        "F1": 2 * (rows["anomaly"] * rows["label"]).sum() / rows.to_numpy().sum(),
        "normal rows flagged": rows["anomaly"][rows["label"] == 0].mean(),
        "anomaly-free.csv flagged": track_skab_record(DATA_DIRECTORY / "skab/anomaly-free.csv")["anomaly"].mean(),
    }
    print_table("SKAB", pd.Series(scores))


def check_eastman() -> None:
    OUTPUTS.mkdir(parents=True, exist_ok=True)
    training_path = OUTPUTS / "eastman.dat"
    np.savetxt(training_path, np.loadtxt(DATA_DIRECTORY / "tennessee_eastman/d00.dat").T)
    run_training("eastman", FAST_TRAINING, "model=recursive_ssm", "data=file", f"data.path={training_path}")
    normal_run, *fault_runs = (
        track_file("eastman", path) for path in sorted(DATA_DIRECTORY.glob("tennessee_eastman/d*_te.dat"))
    )
    normal_rows = pd.concat([normal_run, *(run[:EASTMAN_FAULT_ROW] for run in fault_runs)])
    faulty_rows = pd.concat(run[EASTMAN_FAULT_ROW:] for run in fault_runs)
    scores = {
        "faulty rows flagged": faulty_rows["anomaly"].mean(),
        "normal rows flagged": normal_rows["anomaly"].mean(),
        "normal rows with an alarm": normal_rows["alarm"].notna().mean(),
    } | {f"faulty rows with the alarm {name}": (faulty_rows["alarm"] == name).mean() for name in NAMES[1:]}
    print_table("Tennessee Eastman", pd.Series(scores))


def check_live_memory() -> None:
    """Pipe 1,000,000 rows through `task=track`, and read the process's peak memory as the answers arrive."""
    OUTPUTS.mkdir(parents=True, exist_ok=True)
    outputs, inputs, _ = LinearPlant(2, 2, 0).simulate_log(10_000)
    path, log = OUTPUTS / "live.csv", pd.DataFrame(np.hstack([outputs, inputs]), columns=[*"yzu"])
    log[:2_000].to_csv(path, index=False)
    run_training("live", FAST_TRAINING, "model=recursive_ssm", "data=file", f"data.path={path}", "data.inputs=[u]")
    path.write_text("y,z,u\n" + 100 * log.to_csv(index=False, header=False))
    with TemporaryDirectory() as run_directory, path.open() as rows:
        overrides = f"task=track ckpt_path={OUTPUTS / 'live'} data=file data.path=- logger=none threads=1"
        command = [Path(sys.executable).with_name("latentdrift"), *overrides.split(), f"hydra.run.dir={run_directory}"]
        with subprocess.Popen(command, stdin=rows, stdout=subprocess.PIPE) as process:
            for row_count, _ in enumerate(process.stdout or ()):
                if row_count and row_count % 100_000 == 0:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    print(f"{row_count:,} rows: peak memory {status.split('VmHWM:')[1].split()[0]} kB", flush=True)


if __name__ == "__main__":
    run_parts(
        [check_causes, check_detection, check_eastman, check_skab, check_calibration, check_live_memory], sys.argv[2:]
    )
