"""Time whole processes beside those of another source tree: release.py SOURCE_DIRECTORY [DATA_DIRECTORY]."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from timing import format_ratio, time_alternatives, time_call

SOURCE_DIRECTORIES = {
    "baseline": Path(sys.argv[1] if len(sys.argv) > 1 else sys.exit(__doc__)).resolve(),
    "current": Path(__file__).resolve().parents[2] / "src",
}
TRAINING_DATA = {
    "Cascaded Tanks": ("cascaded_tanks/dataBenchmark.csv", "data.inputs=[uEst]", "data.outputs=[yEst]"),
    "Silverbox": ("silverbox/SNLS80mV.csv", "data.inputs=[V1]", "data.outputs=[V2]", "data.rows=[40650,105712]"),
}


def run_command(tree_name: str, *overrides: str) -> None:
    command = [sys.executable, "-c", "from latentdrift.cli import main; main()", *overrides]
    environment = os.environ | {"PYTHONPATH": str(SOURCE_DIRECTORIES[tree_name]), "WANDB_MODE": "offline"}
    subprocess.run(command, env=environment, check=True, capture_output=True)


def compare_small_job(label: str, *overrides: str) -> None:
    seconds = time_alternatives({name: partial(run_command, name, *overrides) for name in SOURCE_DIRECTORIES}).seconds
    ratio = format_ratio(seconds["baseline"], seconds["current"])
    print(f"{label}: {np.median(seconds['current']):.1f} s; baseline {np.median(seconds['baseline']):.1f} s; {ratio}")


def compare_training(label: str, path: Path, *overrides: str) -> None:
    """One run of each, after a short one that compiles the kernels."""
    seconds, arguments = {}, ["task=train", "data=file", f"data.path='{path}'", *overrides]
    for name in SOURCE_DIRECTORIES:
        run_command(name, *arguments, "trainer.max_epochs=1", "model.members=2")
        seconds[name] = time_call(partial(run_command, name, *arguments))[0]
    ratio = seconds["baseline"] / seconds["current"]
    print(f"Train on {label}: {seconds['current']:.0f} s; baseline {seconds['baseline']:.0f} s; {ratio:.1f}×")


if __name__ == "__main__":
    data_directory = Path(sys.argv[2]).resolve() if len(sys.argv) > 2 else None
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        run_command("baseline", "task=simulate", "data.trajectories=1", "data.steps=1000", "hydra.run.dir=simulated")
        run_command("baseline", "data.trajectories=8", "trainer.max_epochs=3", "hydra.run.dir=trained")
        compare_small_job("--help", "--help")
        data = "data=file", "data.path=simulated/data.csv"
        compare_small_job("Filter 1,000 rows", "task=filter", "ckpt_path=trained", *data)
        for label, (path, *overrides) in TRAINING_DATA.items() if data_directory else ():
            compare_training(label, data_directory / path, *overrides)
