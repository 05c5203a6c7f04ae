"""Measure the figures in docs/fitting.md.

Usage: check_fitting.py [coverage] [emps] [tanks]. The last two read the data sets in LATENTDRIFT_DATA.
"""

import os
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from checks import OUTPUTS, print_table, run_job, run_parts
from scipy.stats import norm

import latentdrift as ld

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
LOG_COUNT = 200


def run_example(name: str, *overrides: str) -> dict:
    with chdir(EXAMPLES):
        return run_job(name, "--config-dir=conf", *overrides)


def check_coverage() -> None:
    true_values, matrices = {"A": 0.9, "Q": 1.0, "R": 2.0}, {"C": [[1]], "x0_mean": [0], "x0_cov": [5]}
    model = ld.LinearModel(**{name: [[value]] for name, value in true_values.items()}, **matrices)
    start, z_scores = ld.LinearModel(A=[[0.5]], Q=[10], R=[0.1], **matrices), []
    for seed in range(LOG_COUNT):
        generator = torch.Generator().manual_seed(seed)
        fit = ld.fit_parameters(start, ld.simulate(model, 2, 200, generator), list(true_values), generator)
        z_scores.append(
            [(fit.estimates[n] - value).item() / fit.std_errors[n].item() for n, value in true_values.items()]
        )
    coverage = (np.abs(z_scores) < norm.ppf(0.95)).mean(0)
    print_table(f"Coverage of 90% intervals over {LOG_COUNT} logs", pd.Series(coverage, list(true_values)))


def check_emps() -> None:
    metrics = run_example("emps", "experiment=emps")
    print_table(f"EMPS, {metrics['fit_seconds']:.0f} s", pd.read_csv(OUTPUTS / "emps" / "parameters.csv"))


def check_tanks() -> None:
    metrics = run_example("tanks", "experiment=tanks")
    print_table(f"Tanks, converged={metrics['converged']}", pd.read_csv(OUTPUTS / "tanks" / "parameters.csv"))
    path = Path(os.environ["LATENTDRIFT_DATA"]) / "cascaded_tanks" / "dataBenchmark.csv"
    data_overrides = "data=file", f"data.path={path}", "data.dt=4", "data.inputs=[uVal]", "data.outputs=[yVal]"
    model_overrides = "model=tanks", f"ckpt_path={OUTPUTS / 'tanks'}"
    metrics = run_example("tanks-forecast", "task=forecast", *model_overrides, *data_overrides)
    print(f"Free-run RMSE on the test record: {metrics['free_run_rmse']:.3f} V")


if __name__ == "__main__":
    run_parts([check_coverage, check_emps, check_tanks], sys.argv[1:])
