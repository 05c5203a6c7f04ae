"""Measure the default model on short logs of simulated nonlinear plants: check_plants.py [part …].

Each score is a free run's RMSE against the noise-free output, in percent of the training output's standard deviation.
The training method's constants were chosen on the part `development`, and never on `held_out`.
"""

import sys

import numpy as np
import pandas as pd
from checks import OUTPUTS, print_table, run_job, run_parts, run_training
from nonlinear_plants import DEVELOPMENT_PLANTS, HELD_OUT_PLANTS, WARMUP, Plant

SEEDS = range(2)


def write_log(name: str, inputs: np.ndarray, outputs: np.ndarray) -> list[str]:
    """Write trajectories [count, rows, channels] to a CSV file, and return the overrides that read it."""
    input_names, output_names = (
        [f"{prefix}{index}" for index in range(values.shape[-1])] for prefix, values in (("u", inputs), ("y", outputs))
    )
    frame = pd.DataFrame(np.vstack(np.concatenate([inputs, outputs], -1)), columns=input_names + output_names)
    path = OUTPUTS / "logs" / f"{name}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.assign(run=np.arange(len(inputs)).repeat(inputs.shape[1])).to_csv(path, index=False)
    roles = f"data.inputs={input_names}", f"data.outputs={output_names}", "data.group=run"
    return ["data=file", f"data.path='{path}'", *roles]


def score_plant(plant_name: str, plant: Plant, seed: int) -> dict:
    name, log = f"plant-{plant_name.replace(' ', '-')}-{seed}", plant.simulate_training_log(seed)
    metrics = run_training(name, *write_log(name, log.inputs, log.outputs), f"seed={seed}")
    row = {"plant": plant_name, "seed": seed, "train_seconds": metrics["train_seconds"]}
    for record_name, record in plant.simulate_test_records(log).items():
        job_name = f"{name}-{record_name}"
        data = write_log(job_name, record.inputs, record.outputs)
        run_job(job_name, "task=forecast", f"ckpt_path={OUTPUTS / name}", f"task.warmup={WARMUP}", *data)
        predicted = pd.read_csv(OUTPUTS / job_name / "forecast.csv").filter(regex=r"^y\d+_pred$").to_numpy()
        errors = (predicted.reshape(record.outputs.shape) - record.true_outputs) / log.outputs.std((0, 1))
        row[record_name] = 100 * np.sqrt(np.mean(errors[:, WARMUP:] ** 2))
    return row


def score_plants(title: str, plants: dict[str, Plant]) -> None:
    table = pd.DataFrame(score_plant(name, plant, seed) for name, plant in plants.items() for seed in SEEDS)
    table = table.set_index(["plant", "seed"])
    table.loc[("geometric mean", ""), :] = np.exp(np.log(table).mean())
    print_table(f"{title}: inputs inside their training range, held at its edges, and held 20% beyond them", table)


def check_development():
    score_plants("Development plants", DEVELOPMENT_PLANTS)


def check_held_out():
    score_plants("Held-out plants", HELD_OUT_PLANTS)


if __name__ == "__main__":
    run_parts([check_development, check_held_out], sys.argv[1:])
