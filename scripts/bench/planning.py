"""Time a control step beside pytorch-mppi and a jitted JAX version. Requires the `bench` extra.

All three roll out the same number of candidates over the same horizon, in float32. Only this package's step also
runs a filter; the others receive the true state. A step takes its readings from the host and returns its input to the
host. On the CPU, the figures are CPU time on one core; with `--device cuda`, they are wall-clock time.
"""

import argparse
import copy
import itertools
import math
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytorch_mppi
import torch

import latentdrift as ld
from latentdrift.backend import convert_to_numpy
from latentdrift.models.neural import NeuralModel
from latentdrift.systems.pendulums import Pendulum

HORIZON, DT, MAX_TORQUE = 30, 0.05, 2.0
ROUND_COUNT = 5
ROUND_SECONDS = 0.4  # for each alternative
LATENCY_STEP_COUNT = 2000


def compute_cost(angle, rate, torque):
    """For torch and JAX."""
    return ((angle + math.pi) % (2 * math.pi) - math.pi) ** 2 + 0.1 * rate**2 + 0.001 * torque**2


def create_network_model() -> NeuralModel:
    """A 3→64→64→2 SiLU drift with random weights, whose sensor reads the first state."""
    torch.manual_seed(0)
    model = NeuralModel(2, 1, 1, DT, hidden=(64, 64)).requires_grad_(False)
    for parameter in model.drift.parameters():
        parameter.normal_(0, 0.1)
    for parameter in model.decoder.parameters():
        parameter.zero_()
    model.decoder.matrix[0, 0] = 1
    return model


def create_jax_dynamics(model):
    if isinstance(model, Pendulum):

        def advance_pendulum(x, u):
            rate = jnp.clip(x[:, 1] + (15 * jnp.sin(x[:, 0]) + 3 * u[:, 0]) * DT, -8, 8)
            return jnp.stack([x[:, 0] + rate * DT, rate], 1)

        return advance_pendulum
    perceptron = model.drift.fold_units()
    weights, biases = ([*map(convert_to_numpy, tensors)] for tensors in (perceptron.weights, perceptron.biases))
    skip_matrix = convert_to_numpy(perceptron.skip_matrix)

    def advance_network(x, u):
        hidden = features = jnp.concatenate([x, u], 1)
        for weight, bias in zip(weights[:-1], biases, strict=False):
            hidden = jax.nn.silu(hidden @ weight.T + bias)
        return x + DT * (hidden @ weights[-1].T + biases[-1] + features @ skip_matrix.T)

    return advance_network


def create_jax_step(model, sample_count: int):
    advance_state = create_jax_dynamics(model)

    @jax.jit
    def improve_plan(key, plan, x):
        key, noise_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, (HORIZON, sample_count, 1))
        candidates = jnp.clip(plan[:, None] + noise, -MAX_TORQUE, MAX_TORQUE)

        def run_row(carry, u):
            states, costs = carry
            return (advance_state(states, u), costs + compute_cost(states[:, 0], states[:, 1], u[:, 0])), None

        (_, costs), _ = jax.lax.scan(run_row, (jnp.tile(x, (sample_count, 1)), jnp.zeros(sample_count)), candidates)
        plan = jnp.einsum("n,tnu->tu", jax.nn.softmax(-costs), candidates)
        return key, jnp.concatenate([plan[1:], plan[-1:]]), plan[0]

    key, plan = jax.random.key(0), jnp.zeros((HORIZON, 1))

    def run_step(x):
        nonlocal key, plan
        key, plan, u = improve_plan(key, plan, x)
        return np.asarray(u)

    return run_step


def create_pytorch_mppi_step(model, sample_count: int):
    advance_state = model.advance_state if isinstance(model, Pendulum) else model.advance
    device = model.input_moments.device
    controller = pytorch_mppi.MPPI(
        lambda x, u: advance_state(x, u, DT),
        lambda x, u: compute_cost(x[:, 0], x[:, 1], u[:, 0]),
        2,
        torch.eye(1, device=device),
        num_samples=sample_count,
        horizon=HORIZON,
        device=device,
        u_max=torch.tensor([MAX_TORQUE], device=device),
    )
    return lambda x: controller.command(torch.from_numpy(x).to(device)).numpy(force=True)


def create_own_step(model, sample_count: int):
    controller = ld.MPPIController(
        ld.ConsistentFilter(model),
        lambda x, y, u: compute_cost(x[..., 0], x[..., 1], u[..., 0]),
        (-MAX_TORQUE, MAX_TORQUE),
        horizon=HORIZON,
        samples=sample_count,
        initial_iterations=1,
    )
    state = controller.start(torch.Generator().manual_seed(0))
    sensor_noise = itertools.cycle(np.random.default_rng(0).normal(0, 0.02, (LATENCY_STEP_COUNT, 1)))

    def run_step(x):
        nonlocal state
        state, u = controller.step(state, x[:1] + next(sensor_noise))
        return u

    return run_step


def iterate_step_seconds(run_step, model, clock):
    """Close the loop on `model`, and yield the duration of each step of the controller."""
    plant, x = copy.deepcopy(model).cpu(), torch.tensor([[2.5, 0.0]])
    while True:
        observed_state = x[0].numpy()
        start_time = clock()
        u = run_step(observed_state)
        yield clock() - start_time
        x, _ = plant(x, torch.tensor(u, dtype=torch.float32)[None], torch.tensor([[DT]]))


def measure_round(durations) -> float:
    seconds = [next(durations)]
    while sum(seconds) < ROUND_SECONDS:
        seconds.append(next(durations))
    return float(np.median(seconds))


def compare_steps(model, sample_count: int) -> dict[str, float]:
    factories = {"latentdrift": create_own_step, "pytorch-mppi": create_pytorch_mppi_step, "JAX": create_jax_step}
    clock = time.process_time if model.input_moments.is_cpu else time.perf_counter
    loops = [iterate_step_seconds(create(model, sample_count), model, clock) for create in factories.values()]
    for loop in loops * 2:  # compile the first row and the later ones
        next(loop)
    seconds = np.array([[measure_round(loop) for loop in loops] for _ in range(ROUND_COUNT)])
    milliseconds = {f"{name} ms": 1000 * value for name, value in zip(factories, np.median(seconds, 0), strict=True)}
    _, torch_ratio, jax_ratio = np.median(seconds / seconds[:, :1], 0)
    return milliseconds | {"pytorch-mppi / latentdrift": torch_ratio, "JAX / latentdrift": jax_ratio}


def measure_latency(model) -> str:
    loop = iterate_step_seconds(create_own_step(model, 1000), model, time.perf_counter)
    seconds = [next(loop) for _ in range(LATENCY_STEP_COUNT + 2)][2:]
    median, tail = 1000 * np.quantile(seconds, [0.5, 0.99])
    return f"median {median:.2f} ms, 99th percentile {tail:.2f} ms"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[300, 3000, 30_000])
    parser.add_argument("--models", nargs="+", default=["equations", "mlp"], choices=["equations", "mlp"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU
    jax.config.update("jax_platforms", arguments.device)
    if arguments.device == "cpu":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    models = {"equations": Pendulum().float(), "mlp": create_network_model()}
    for name in arguments.models:
        model = models[name].to(arguments.device)
        rows = {count: compare_steps(model, count) for count in arguments.samples}
        print(f"\n{name}, by samples\n{pd.DataFrame(rows).T.to_string(float_format='{:.2f}'.format)}")
        print(f"Wall-clock latency at 1,000 samples: {measure_latency(model)}", flush=True)


if __name__ == "__main__":
    main()
