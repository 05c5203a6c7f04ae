"""Measure the default model's step responses on random linear plants with disturbances: check_disturbances.py [part …].

Each score is the largest error at any lag and on any path, in percent of that path's gain.
"""

import sys
from itertools import product

import numpy as np
import pandas as pd
from check_plants import write_log
from checks import OUTPUTS, print_table, run_job, run_parts, run_training
from simulate_heater import apply_lag

ROW_COUNT, WARMUP, LAG_COUNT = 3000, 100, 400
NOISE_STD = 0.02


def sample_step_responses(random: np.random.Generator, size: int) -> np.ndarray:
    """Return [lags, outputs, inputs]. Each path has two time constants and a dead time; the cross paths are weaker."""
    responses = np.zeros((LAG_COUNT, size, size))
    for output_index, input_index in product(range(size), repeat=2):
        gain = 1 if output_index == input_index else random.choice([-1, 1]) * random.uniform(0.3, 0.6)
        step = gain * (np.arange(LAG_COUNT) > random.integers(2, 15))
        responses[:, output_index, input_index] = apply_lag(
            apply_lag(step, random.uniform(8, 25)), random.uniform(1, 5)
        )
    return responses


def sample_disturbances(random: np.random.Generator, kind: str, size: int) -> np.ndarray:
    fractions = np.linspace(0, 1, ROW_COUNT)
    samplers = {
        "load step": lambda: apply_lag(0.5 * (fractions > random.uniform(0.1, 0.95)), 20),
        "trend": lambda: random.choice([-0.8, 0.8]) * fractions,
        "slow noise": lambda: apply_lag(random.normal(0, 0.5, ROW_COUNT), 50),
    }
    return np.column_stack([samplers[kind]() for _ in range(size)]) + random.normal(0, NOISE_STD, (ROW_COUNT, size))


def simulate_log(
    random: np.random.Generator, responses: np.ndarray, outputs: np.ndarray, *, has_feedback: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Add the plant's response to the disturbances in `outputs`. With feedback, a PI controller sets each input."""
    size, impulse_responses = outputs.shape[1], np.diff(responses, axis=0, prepend=0)
    holds = random.integers(80, 160, size)
    inputs = np.column_stack([random.uniform(-1, 1, ROW_COUNT).repeat(hold)[:ROW_COUNT] for hold in holds])
    integrals = np.zeros(size)
    for row in range(ROW_COUNT):
        if has_feedback:
            errors = inputs[row] - outputs[row]
            integrals += 0.02 * errors
            inputs[row] = 0.4 * errors + integrals
        outputs[row : row + LAG_COUNT] += impulse_responses[: ROW_COUNT - row] @ inputs[row]
    return inputs, outputs


def score_plant(size: int, kind: str, seed: int, *, has_feedback: bool) -> dict:
    random = np.random.default_rng([size, has_feedback, seed])
    name = f"disturbed-{size}-{has_feedback}-{seed}"
    responses = sample_step_responses(random, size)
    inputs, outputs = simulate_log(
        random, responses, sample_disturbances(random, kind, size), has_feedback=has_feedback
    )
    metrics = run_training(name, *write_log(name, inputs[None], outputs[None]))

    steps = np.zeros((1 + size, WARMUP + LAG_COUNT, size))  # the first trajectory is the reference
    steps[1:, WARMUP:] = 0.5 * np.eye(size)[:, None]
    data = write_log(f"{name}-steps", steps, np.zeros_like(steps))
    run_job(f"{name}-steps", "task=forecast", f"ckpt_path={OUTPUTS / name}", f"task.warmup={WARMUP}", *data)
    predicted = pd.read_csv(OUTPUTS / f"{name}-steps" / "forecast.csv").filter(regex=r"^y\d+_pred$").to_numpy()
    predicted = predicted.reshape(steps.shape)[:, WARMUP:]
    errors = ((predicted[1:] - predicted[0]).transpose(1, 2, 0) / 0.5 - responses) / responses[-1]
    return {"disturbance": kind, "seed": seed, "error": 100 * np.abs(errors).max(), "seconds": metrics["train_seconds"]}


def score_plants(title: str, size: int, *, has_feedback: bool) -> None:
    cases = zip(("load step", "trend", "slow noise") * 2, range(6), strict=True)
    print_table(title, pd.DataFrame(score_plant(size, *case, has_feedback=has_feedback) for case in cases))


def check_open_loop():
    score_plants("One input in open loop", 1, has_feedback=False)


def check_coupled_loops():
    score_plants("Two coupled PI loops", 2, has_feedback=True)


if __name__ == "__main__":
    run_parts([check_open_loop, check_coupled_loops], sys.argv[1:])
