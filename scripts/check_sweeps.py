"""Check launchers, resuming after SIGKILL, and installation outside the checkout: check_sweeps.py [check …]."""

import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
from checks import run_parts

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
EXECUTABLE = Path(sys.executable).with_name("latentdrift")
DISCARD_OUTPUT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def run_quietly(command: list, **options) -> None:
    subprocess.run(command, check=True, **DISCARD_OUTPUT, **options)


def build_sweep_command(directory: Path, job_count: int, *overrides: str) -> list:
    return [EXECUTABLE, "-m", "logger=none", f"seed=range({job_count})", f"hydra.sweep.dir={directory}", *overrides]


def create_summary(directory: Path) -> pd.DataFrame:
    """Return the sweep's `summary.csv`, without the timings."""
    run_quietly(
        [EXECUTABLE, "task=report", f"task.sweep={directory}", "logger=none", f"hydra.run.dir={directory}-report"]
    )
    return pd.read_csv(f"{directory}-report/summary.csv").filter(regex="^(?!.*seconds)")


def compare_launchers():
    with tempfile.TemporaryDirectory() as temporary_directory:
        summaries = {}
        for launcher in ("basic", "joblib"):
            directory = Path(temporary_directory, launcher)
            start_time = time.perf_counter()
            run_quietly(build_sweep_command(directory, 12, "data.trajectories=16", f"hydra/launcher={launcher}"))
            print(f"12 trainings with {launcher}: {time.perf_counter() - start_time:.0f} s")
            summaries[launcher] = create_summary(directory).select_dtypes("number")
    differences = (summaries["basic"] - summaries["joblib"]).abs()
    print(f"largest difference in a metric: {differences.max(axis=None):.2g}")


def is_training(sweep_directory: Path, start_time: float) -> bool:
    with suppress(FileNotFoundError):
        log_paths = sweep_directory.glob("*/.latentdrift-staging/new/run.log")
        return any(path.stat().st_mtime > start_time and "Training on" in path.read_text() for path in log_paths)
    return False


def resume_after_kills():
    """Kill the sweep at a random time after it has started to train, and restart it."""
    overrides = "data.trajectories=5", "data.steps=100", "trainer.max_epochs=5", "threads=1"
    job_count, kill_count, rng = 19, 0, random.Random(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        killed_directory = Path(temporary_directory, "killed")
        reference_directory = Path(temporary_directory, "reference")
        for _ in range(20):
            start_time = time.time()
            process = subprocess.Popen(build_sweep_command(killed_directory, job_count, *overrides), **DISCARD_OUTPUT)
            while process.poll() is None and not is_training(killed_directory, start_time):
                time.sleep(0.05)
            time.sleep(rng.uniform(0, 2.5))
            if process.poll() is None:
                kill_count += 1
            process.kill()
            process.wait()
        for directory in (killed_directory, reference_directory):
            run_quietly(build_sweep_command(directory, job_count, *overrides))
        is_equal = create_summary(killed_directory).equals(create_summary(reference_directory))
    print(f"after {kill_count} kills, the summary equals that of an uninterrupted sweep: {is_equal}")


def check_installation():
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_quietly([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", temporary_directory, REPOSITORY_ROOT])
        sources = {"wheel": next(Path(temporary_directory).glob("*.whl")), "git": f"git+{REPOSITORY_ROOT.as_uri()}"}
        for source_name, source in sources.items():
            environment = Path(temporary_directory, source_name)
            run_quietly([sys.executable, "-m", "venv", environment])
            run_quietly([environment / "bin/pip", "install", source])
            start_time = time.perf_counter()
            run_quietly([environment / "bin/latentdrift", "experiment=quickstart"], cwd=temporary_directory)
            print(f"{source_name}: the quickstart ran in {time.perf_counter() - start_time:.0f} s", flush=True)


if __name__ == "__main__":
    run_parts([compare_launchers, resume_after_kills, check_installation], sys.argv[1:])
