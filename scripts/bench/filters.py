"""Time `consistent` beside its peers, in float32, and check that all are equally accurate."""

import argparse
import copy
import os
import resource
import sys
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
import pandas as pd
import peers
import torch
from timing import format_ratio, time_alternatives

import latentdrift as ld
from latentdrift.settings.training import TrainerSettings
from latentdrift.training.stages import StageRunner


class Size(NamedTuple):
    trajectory_count: int
    particle_count: int
    row_count: int


SIZES = {
    "cpu": [Size(128, 256, 200), Size(1, 1_000, 3_000), Size(1, 100_000, 60)],
    "cuda": [
        Size(128, 256, 500),
        Size(4096, 256, 500),
        Size(1, 1_000, 3_000),
        Size(1, 100_000, 200),
        Size(1, 1_000_000, 200),
    ],
}
RMSE_TOLERANCE = 0.1
JAX_PEER = {"JAX": peers.build_jax_filter}
ALL_PEERS = JAX_PEER | {"cuthbert": peers.build_cuthbert_filter, "particles": peers.build_particles_filter}


def create_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def train_model(system):
    """Return a model with the default drift, 4→64→64→4 with SiLU, the true noise and sensors, and its transition."""
    runner = StageRunner(TrainerSettings(enable_progress_bar=False))
    learner = ld.NeuralLearner(runner, decoder_hidden=[], process_noise=[1.0])
    model = learner.fit(*ld.split(ld.simulate(system, 64, 500, create_generator(0))))
    model.decoder.set_units("input", 0.0, 1.0)
    model.decoder.set_units("output", 0.0, 1.0)
    model.decoder.matrix.copy_(system.sensor_matrix())
    model.decoder.bias.zero_()
    model.sensor_variance.fill_(peers.R)
    weights, biases, skip_matrix, _ = model.float().drift.fold_units()
    layers = [(weight.numpy(), bias.numpy()) for weight, bias in zip(weights, biases, strict=True)]
    return model, peers.build_perceptron_transition(layers, skip_matrix.numpy())


def build_alternatives(system, model, transition, size, peer_builders, device="cpu") -> tuple[dict, np.ndarray]:
    """Return a function from NumPy arrays to NumPy arrays for each tool, and the true states."""
    series = ld.simulate(system, size.trajectory_count, size.row_count, create_generator(1))
    states, observations = (
        values.reshape(size.trajectory_count, size.row_count, -1).astype(np.float32)
        for values in (series.states, series.outputs)
    )
    prior = ld.Gaussian(torch.from_numpy(states[:, 0]), torch.full((system.size,), peers.PRIOR_STD**2))
    filter = ld.ConsistentFilter(copy.deepcopy(model).to(device, torch.float32), particles=size.particle_count)
    problem = peers.Problem(
        transition, system.selection[0, 0].numpy(), system.sensor_matrix() is None, size.particle_count
    )

    def run_latentdrift():
        return ld.run_filter(filter, series, create_generator(2), prior=prior).mean.reshape(states.shape)[:, 1:]

    def bind_data(run_peer):
        return lambda: run_peer(states[:, 0], observations[:, 1:])

    alternatives = {name: bind_data(build_peer(problem)) for name, build_peer in peer_builders.items()}
    return {"latentdrift": run_latentdrift} | alternatives, states


def measure_extra_memory(name: str) -> float:
    """Return the megabytes by which the first case raises the peak memory of a new process."""
    transition = peers.build_lorenz96_transition(12)
    alternatives, _ = build_alternatives(ld.Lorenz96(), ld.Lorenz96(), transition, SIZES["cpu"][0], ALL_PEERS)
    initial_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    alternatives[name]()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak) / 1e3


def compare_tools(label, system, model, transition, size, peer_builders, device) -> dict:
    alternatives, states = build_alternatives(system, model, transition, size, peer_builders, device)
    first_seconds, seconds, means = time_alternatives(alternatives)
    errors = {
        name: np.median(np.square(mean - states[:, 1:])[:, size.row_count // 5 :].mean((1, 2))) ** 0.5
        for name, mean in means.items()
    }
    if any(abs(error / errors["latentdrift"] - 1) > RMSE_TOLERANCE for error in errors.values()):
        sys.exit(f"{label} {size}: the filters' RMSEs disagree: {errors}")
    row = {"case": f"{label} {size.trajectory_count:,}×{size.particle_count:,}"}
    for name, prefix in (("latentdrift", ""), ("JAX", "JAX ")):
        row[f"{prefix}RMSE"] = errors[name]
        row[f"{prefix}ms"] = np.median(seconds[name]) * 1e3
        row[f"{prefix}start-up s"] = first_seconds[name] - seconds[name].min()
    row["ns"] = row["ms"] * 1e6 / np.prod(size)
    ratios = {name: format_ratio(seconds[name], seconds["latentdrift"]) for name in peer_builders}
    print(f"{row['case']}: {row['ns']:.0f} ns, {ratios}", flush=True)  # all peers together take over seven minutes
    return row | ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--jax-only", action="store_true")
    arguments = parser.parse_args()
    device = arguments.device
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of the GPU's memory
    peers.jax.config.update("jax_platforms", device)
    peer_builders = JAX_PEER if arguments.jax_only or device == "cuda" else ALL_PEERS
    if peer_builders is ALL_PEERS:
        with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # first, since a child inherits this peak
            memory = {name: round(pool.apply(measure_extra_memory, [name])) for name in ("latentdrift", *ALL_PEERS)}
        print(f"Peak memory that the first case adds, in MB: {memory}")

    system = ld.Lorenz96()
    models = {"RK4": (system, peers.build_lorenz96_transition(12)), "MLP": train_model(system)}
    rows = [
        compare_tools(label, system, model, transition, size, peer_builders, device)
        for label, (model, transition) in models.items()
        for size in SIZES[device]
    ]
    variants = {
        "nonlinear sensor": {"sensor": "nonlinear"},
        "40 states": {"size": 40, "forcing": 8.0, "observed": None},
    }
    for label, settings in variants.items():
        system = ld.Lorenz96(**settings)
        transition = peers.build_lorenz96_transition(system.settings.forcing)
        rows.append(compare_tools(label, system, system, transition, Size(128, 256, 100), JAX_PEER, device))
    print("\nTimes of whole calls, ns per particle per row, and each peer's time over ours: median (range)")
    print(pd.DataFrame(rows).set_index("case").to_string(float_format="{:.4g}".format, na_rep=""))


if __name__ == "__main__":
    main()
