"""Time the library on many shapes of model, where no peer runs the same job."""

import time

import numpy as np
import pandas as pd
import torch

import latentdrift as ld
from latentdrift.models.neural import NeuralModel

FILTERS = {
    "bootstrap": ld.BootstrapFilter,
    "consistent": ld.ConsistentFilter,
    "adaptive": ld.AdaptiveFilter,
    "enkf": ld.EnsembleKalmanFilter,
    "ekf": ld.ExtendedKalmanFilter,
}
SIZES = {"alone": (1, 1000), "32 together": (32, 100)}  # trajectories and rows


def create_generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def create_neural_model(states: int, outputs: int, pure: bool = True, **settings) -> NeuralModel:
    """A stable model with random dense weights."""
    model, generator = NeuralModel(states, outputs, dt=0.1, **{"hidden": [64, 64]} | settings), create_generator()
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(0, 0.3 / weight.shape[-1] ** 0.5, generator=generator)
    model.drift.matrix -= torch.eye(states)
    model.pure = pure
    return model


MODELS = {
    "Lorenz-63": ld.Lorenz63(),
    "MLP, 4 states": create_neural_model(4, 2),
    "the same, a quarter missing": create_neural_model(4, 2),
    "the same, float64": create_neural_model(4, 2).double(),
    "the same, not traced": create_neural_model(4, 2, pure=False),
    "width 256": create_neural_model(4, 2, hidden=[256, 256]),
    "learned diffusion": create_neural_model(4, 2, diffusion_hidden=[16]),
    "MLP decoder": create_neural_model(4, 2, decoder_hidden=[32]),
    "8 latent states, 20 sensors": create_neural_model(8, 20, hidden=[32], kernel_shrinkage=0.7),
    "40 states, 20 dense sensors": create_neural_model(40, 20),
}


def time_per_row(function, row_count: int) -> float:
    function()
    start_time = time.perf_counter()
    function()
    return (time.perf_counter() - start_time) / row_count * 1e6


def time_jobs(name: str, trajectories: int, steps: int) -> dict:
    model = MODELS[name] if "float64" in name else MODELS[name].float()
    series = ld.simulate(model, trajectories, steps, create_generator())
    if "missing" in name:
        series.outputs[np.random.default_rng(0).random(series.outputs.shape) < 0.25] = np.nan
    filters = {label: filter_class(model) for label, filter_class in FILTERS.items()}
    jobs = {
        label: lambda filter=filter: ld.run_filter(filter, series, create_generator())
        for label, filter in filters.items()
    }
    jobs["forecast"] = lambda: ld.forecast(filters["consistent"], series, 10, create_generator())
    jobs["simulate"] = lambda: ld.simulate(model, trajectories, steps, create_generator())
    return {label: time_per_row(job, len(series)) for label, job in jobs.items()}


if __name__ == "__main__":
    for title, size in SIZES.items():
        table = pd.DataFrame({name: time_jobs(name, *size) for name in MODELS}).T
        print(f"\nMicroseconds a row with 256 particles, {title}\n{table.round(1).to_string()}", flush=True)
