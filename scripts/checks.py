"""Helpers of the scripts that measure the figures in docs/. Every measurement runs the `latentdrift` command."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import pandas as pd

from latentdrift import cli

OUTPUTS = Path(__file__).parents[1] / "outputs" / "checks"
SEEDS = range(5)


def run_job(name: str, *overrides: str) -> dict:
    """Run one job on one core in outputs/checks/<name>, and return its metrics."""
    arguments = ["latentdrift", *overrides, "logger=none", "threads=1", f"hydra.run.dir={OUTPUTS / name}"]
    with patch.object(sys, "argv", arguments), redirect_stdout(StringIO()):
        cli.main()
    return json.loads((OUTPUTS / name / "metrics.json").read_text())


def run_training(name: str, *overrides: str) -> dict:
    return run_job(name, "task=train", "trainer.enable_progress_bar=false", *overrides)


def compute_table(function, cases) -> pd.DataFrame:
    """Return the row `function(*case)` for each of `cases`, computed in two processes."""
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        return pd.DataFrame(pool.map(function, *zip(*cases, strict=True)))


def print_table(title: str, frame) -> None:
    print(f"\n{title}\n{frame.to_string(float_format='{:.4g}'.format)}", flush=True)


def run_parts(parts: list, selected_names: list[str]) -> None:
    """Call the functions in `parts` that `selected_names` names, or all of them. A `check_` prefix is left out."""
    part_by_name = {part.__name__.removeprefix("check_"): part for part in parts}
    if unknown_names := set(selected_names) - part_by_name.keys():
        sys.exit(f"unknown part {', '.join(sorted(unknown_names))}; choose from {', '.join(part_by_name)}")
    for name in selected_names or part_by_name:
        part_by_name[name]()
