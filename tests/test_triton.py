"""The Triton backend against the CPU: on a CUDA device if there is one, and otherwise under Triton's interpreter."""

import copy
import multiprocessing
from functools import partial

import numpy as np
import pytest
import torch
from backends import draw_normal, get_warnings, run_scan, simulate_irregular_series
from conftest import create_generator
from kalman import random_system, sample
from torch.testing import assert_close

import latentdrift as ld
from latentdrift.backend import lift_parameter
from latentdrift.backend.gpu import plan
from latentdrift.models.neural import NeuralModel

triton = pytest.importorskip("triton")
executor = pytest.importorskip("latentdrift.backend.gpu.executor")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="needs a CUDA device")


def create_neural_model(activation="silu"):
    model = NeuralModel(4, 2, dt=0.1, hidden=[20, 7], activation=activation).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(0.4 * draw_normal(*weight.shape))
    model.saturation.copy_(torch.tensor([[-0.5, -torch.inf], [1, torch.inf]]))
    return model


def assert_matches_cpu(run, filter_class, model, caplog, tolerance=2e-4, backend="triton", **settings):
    actual = run(filter_class(copy.deepcopy(model).to(DEVICE), backend=backend, **settings))
    assert not get_warnings(caplog)
    assert_close(actual, run(filter_class(model, backend="numba", **settings)), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("filter_class", "sensor"),
    [
        (ld.BootstrapFilter, "linear"),
        (ld.ProjectedFilter, "linear"),
        (ld.ConsistentFilter, "nonlinear"),
        (ld.AdaptiveFilter, "linear"),
        (ld.ExtendedKalmanFilter, "nonlinear"),
        (ld.EnsembleKalmanFilter, "linear"),
    ],
)
def test_filters(filter_class, sensor, caplog):
    model = ld.Lorenz96(sensor=sensor, x0_mean=[1, 5, 3, -2], x0_variance=0.1)
    series = simulate_irregular_series(model).take(slice(15))
    assert_matches_cpu(
        lambda filter: ld.run_filter(filter, series, create_generator()), filter_class, model, caplog, particles=50
    )


@pytest.mark.parametrize("activation", ["silu", "tanh"])
def test_forecast_with_a_perceptron_over_several_tiles(activation, caplog, monkeypatch):
    monkeypatch.setattr(plan, "_MAX_PERCEPTRON_TILE_SIZE", 64)
    model = create_neural_model(activation)
    series = ld.simulate(model, 1, 5, create_generator())

    def run(filter):
        return ld.forecast(filter, series, 3, create_generator())

    assert_matches_cpu(run, ld.ConsistentFilter, model, caplog, 1e-3, particles=100, resample_below=1.0)


def test_parameter_sets(caplog):
    model = create_neural_model()
    series = ld.simulate(model, 1, 3, create_generator())
    parameters = {
        name: torch.stack([value, 0.5 * value])
        for name, value in model.state_dict().items()
        if name in ("drift.weights.1", "sensor_variance")
    }

    def run(filter):
        return ld.run_parameter_sets(filter, series, create_generator(), parameters)

    assert_matches_cpu(run, ld.BootstrapFilter, model, caplog, particles=20)


def test_live_steps_with_missing_inputs(caplog):
    system = random_system(0)
    y, u = sample(system, 4, 0)
    u[1] = np.nan

    def run(filter):
        state, estimates = filter.start(create_generator()), []
        for observations, inputs, dt in zip(y, u, [1, 1, 2, 1], strict=True):
            state, estimate = filter.step(state, observations, inputs, dt)
            estimates.append(estimate)
        return estimates

    assert_matches_cpu(run, ld.ConsistentFilter, ld.LinearModel(**system), caplog, particles=20)


def test_simulation():
    model, inputs = ld.LinearModel(**random_system(0)), draw_normal(3, 5, 1).numpy()
    expected = ld.simulate(model, 3, 5, create_generator(), inputs=inputs, observe_every=2)
    actual = ld.simulate(model.to(DEVICE), 3, 5, create_generator(), inputs=inputs, observe_every=2, backend="triton")
    assert_close(actual.outputs, expected.outputs, rtol=1e-4, atol=1e-4)


def test_reverse_scan_of_ragged_trajectories():
    def step(parameters, total, inputs, _):
        total = lift_parameter(parameters["discount"], total) * total + inputs
        return total, total

    def run(backend, device):
        options = {
            "parameters": {"discount": torch.tensor([[0.5], [0.9]], device=device)},
            "lengths": [4, 2],
            "reverse": True,
        }
        total, totals, _ = run_scan(
            backend, step, torch.zeros(2, 5, 2, device=device), draw_normal(4, 2, 5, 2).to(device), **options
        )
        return total, totals[:2]

    assert_close(run("triton", DEVICE), run("eager", "cpu"), check_device=False)


def test_model_that_cannot_be_lowered_runs_eagerly_with_one_logged_line(caplog):
    model = ld.Lorenz96(x0_mean=[1, 5, 3, -2])
    series, expected_filter = ld.simulate(model, 1, 4, create_generator()), ld.ConsistentFilter(copy.deepcopy(model))
    model.pure = False
    actual = ld.run_filter(ld.ConsistentFilter(model.to(DEVICE), backend="triton"), series, create_generator())
    assert len(get_warnings(caplog)) == 1
    assert_close(actual, ld.run_filter(expected_filter, series, create_generator()), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("has_perceptron", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3, 100, 5000])
@pytest.mark.parametrize("particle_count", [2, 1000, 100_001, 10_000_000])
def test_plan_covers_the_particles_with_coresident_programs(particle_count, batch_size, has_perceptron):
    tile_size, tile_count, program_count, _ = plan.plan_launch(particle_count, batch_size, 132, 6, has_perceptron)
    assert tile_size * tile_count * (program_count - 1) < particle_count <= tile_size * tile_count * program_count
    assert program_count == 1 or program_count * batch_size <= 132


class ConcurrentKernel:
    """The interpreter runs programs in sequence. This runs each in a process, so that they can wait for each other."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return partial(self.run_programs, *grid)

    def run_programs(self, program_count, *arguments, **options):
        def run_program(program_index):
            builder = triton.runtime.interpreter.interpreter_builder
            builder.set_grid_idx = lambda *_: setattr(builder, "grid_idx", (program_index, 0, 0))
            self.kernel[1,](*arguments, **options)

        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                argument.share_memory_()
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=run_program, args=[k], daemon=True) for k in range(program_count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(timeout=60)
            process.kill()
        assert [process.exitcode for process in processes] == [0] * program_count


@pytest.mark.skipif(DEVICE == "cuda", reason="runs under the interpreter")
@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("launch_plan", [plan.LaunchPlan(32, 1, 3, 1), plan.LaunchPlan(32, 2, 2, 1)])
def test_particles_divided_among_interpreted_programs(launch_plan, caplog, monkeypatch):
    load_kernel = executor.load_kernel
    monkeypatch.setattr(executor, "load_kernel", lambda source: ConcurrentKernel(load_kernel(source)))
    monkeypatch.setattr(executor, "plan_launch", lambda *_: launch_plan)
    model = ld.Lorenz96(x0_mean=[1, 5, 3, -2], x0_variance=0.1)
    series = ld.simulate(model, 1, 4, create_generator())

    def run(filter):
        return ld.run_filter(filter, series, create_generator())

    assert_matches_cpu(run, ld.BootstrapFilter, model, caplog, particles=90, resample_below=1.0)


@needs_cuda
@pytest.mark.parametrize("backend", ["triton", "eager"])
@pytest.mark.parametrize(("trajectory_count", "particle_count"), [(3, 5000), (1, 300_000)])
def test_particles_divided_among_programs(trajectory_count, particle_count, backend, caplog):
    model = ld.Lorenz96(x0_mean=[1, 5, 3, -2], x0_variance=0.1)
    series = ld.simulate(model, trajectory_count, 10, create_generator())

    def run(filter):
        return ld.run_filter(filter, series, create_generator())._replace(ess=None)

    assert_matches_cpu(run, ld.BootstrapFilter, model, caplog, 1e-2, backend, particles=particle_count)
