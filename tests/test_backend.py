"""The backend's primitives and scans, against torch and closed forms."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from backends import assert_equals_eager, draw_normal, evaluate_function, run_scan
from conftest import create_generator
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from latentdrift.backend import (
    RandomSource,
    RandomStream,
    cache_invariants,
    call_in_torch,
    compute_value_and_jacobian,
    draw_trajectory_keys,
    gather_particles,
    lift_parameter,
    resample_systematic,
    select_branch,
)
from latentdrift.ops import linalg
from latentdrift.ops.network import Network
from latentdrift.ops.weights import Weights

batch_sizes, particle_counts, sizes = st.integers(1, 3), st.sampled_from([2, 63, 300]), st.integers(1, 6)
both_backends = pytest.mark.parametrize("backend", ["numba", "eager"])


@given(batch_sizes, particle_counts, sizes, sizes, st.booleans())
def test_linear_algebra(batch_size, particle_count, row_count, column_count, is_shared):
    matrix = draw_normal(batch_size, 1 if is_shared else particle_count, row_count, column_count)
    vectors = draw_normal(batch_size, particle_count, column_count)
    assert_equals_eager(linalg.matvec, matrix, vectors)
    assert_close(linalg.matvec(matrix, vectors), (matrix @ vectors[..., None])[..., 0], rtol=1e-4, atol=1e-4)

    def solve_system(matrix, right_side, _):
        return linalg.solve_cholesky(linalg.compute_cholesky(matrix), right_side)

    covariance, right_side = (
        matrix @ matrix.mT + torch.eye(row_count),
        draw_normal(batch_size, particle_count, row_count),
    )
    expected = torch.linalg.solve(covariance, right_side[..., None])[..., 0]
    assert_close(evaluate_function("numba", solve_system, covariance, right_side), expected, rtol=1e-3, atol=1e-4)


@both_backends
@given(sizes, sizes)
def test_singular_matrix_has_a_cholesky_factor(backend, size, rank):
    factor = draw_normal(2, 1, size, rank).double()
    factor[0, 0, 0] = 0
    actual = evaluate_function(backend, lambda matrix, _: linalg.compute_cholesky(matrix), factor @ factor.mT)
    assert_close(actual @ actual.mT, factor @ factor.mT)


@given(batch_sizes, particle_counts, sizes)
def test_weights_ignore_a_nan_particle(batch_size, particle_count, size):
    def compute_statistics(samples):
        weights, log_sum = Weights.create_uniform(samples).update_weights(-linalg.compute_squared_norm(samples))
        moments = *weights.compute_moments(samples), weights.compute_covariance(samples)
        return weights.values, log_sum, weights.compute_effective_size(), *moments

    samples = draw_normal(batch_size, particle_count, size)
    samples[0, 0] = torch.nan
    assert_equals_eager(compute_statistics, samples)
    assert all(statistic.isfinite().all() for statistic in compute_statistics(samples))


@both_backends
@given(st.integers(0, 100))
def test_systematic_resampling_gives_proportional_offspring_counts(backend, seed):
    def resample_labels(labels, weights, rng):
        ancestor_indices, is_repeat = resample_systematic(weights, rng)
        return gather_particles(labels, ancestor_indices), is_repeat

    weights = (3 * torch.randn(1, 200, 1, generator=create_generator(seed))).softmax(1)
    labels, is_repeat = evaluate_function(backend, resample_labels, torch.arange(200.0).reshape(1, -1, 1), weights)
    assert (labels.long().flatten().bincount(minlength=200) - 200 * weights.flatten()).abs().max() < 1.001
    assert is_repeat.sum() == 200 - len(labels.unique())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ["silu", "tanh"])
@pytest.mark.parametrize("hidden", [[], [7], [64, 64], [5, 33, 2]])
def test_network_and_its_jacobian(hidden, activation, dtype):
    network, x = Network(3, hidden, 5, activation).to(dtype), 4 * draw_normal(2, 331, 3).to(dtype)
    network.set_units("input", np.array([1.0, -2, 0]), np.array([2.0, 1, 0.5]))
    network.set_units("output", 3.0, 0.5)
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.3 * draw_normal(*weight.shape)
    assert_equals_eager(lambda x: (network(x), *compute_value_and_jacobian(network, x)), x)
    assert_close(
        network.compute_jacobian(x).input_jacobian,
        compute_value_and_jacobian(network.forward_standardised, x)[1],
        rtol=1e-4,
        atol=1e-4,
    )


def test_branches_calls_and_cached_values_follow_each_trajectory():
    def step(parameters, carry, inputs, _):
        x, previous = carry
        with cache_invariants(inputs):
            gain = inputs[..., :1].exp().sin().tanh().cos().square().sqrt().exp().log()

        def call_python():
            return call_in_torch(lambda p, x: (x.cumsum(-1) * p["scale"][:, None],), parameters, [x], [torch.ones(1)])[
                0
            ]

        next_x = select_branch(inputs[..., 1:] > 0, call_python, lambda: previous * gain)
        return (next_x, x), next_x

    inputs = torch.cat([draw_normal(4, 3, 1, 1).repeat_interleave(3, 0), draw_normal(12, 3, 1, 1)], -1)
    carry, parameters = (draw_normal(3, 70, 2), draw_normal(3, 70, 2) + 1), {"scale": torch.tensor([[0.5], [1], [-1]])}
    last_carry, outputs, scan = run_scan("numba", step, carry, inputs, parameters=parameters)
    for step_inputs, output in zip(inputs, outputs, strict=True):
        carry, expected = step(parameters, carry, step_inputs, None)
        assert_close(output, expected, rtol=1e-4, atol=1e-4)
    assert_close(last_carry, carry, rtol=1e-4, atol=1e-4)
    assert len(scan.executor.step.graph.calls) == 1


@both_backends
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_computes_discounted_sums_of_ragged_trajectories(backend, reverse):
    def step(parameters, total, inputs, _):
        total = lift_parameter(parameters["log_discount"].exp(), total) * total + inputs
        return total, total

    inputs, lengths, discounts = draw_normal(6, 3, 5, 2), [6, 2, 4], torch.tensor([[0.5], [0.9], [1.1]])
    options = {"parameters": {"log_discount": discounts.log()}, "lengths": lengths, "reverse": reverse}
    last_total, totals, _ = run_scan(backend, step, torch.zeros(3, 5, 2), inputs, **options)
    for b, length in enumerate(lengths):
        lags = (torch.arange(length)[:, None] - torch.arange(length)) * (-1 if reverse else 1)
        expected = torch.tensordot(discounts[b] ** lags * (lags >= 0), inputs[:length, b], 1)
        assert_close(totals[:length, b], expected)
        assert_close(last_total[b], expected[0 if reverse else -1])


def test_random_numbers_are_independent_standard_normals():
    keys, like = draw_trajectory_keys(create_generator(), 2), torch.empty(2, 50_000, 3)
    samples = torch.cat(
        [RandomSource(keys, step).draw_normal(like, stream) for step, stream in ((0, 0), (1, 0), (0, 1))]
    )
    columns = samples.permute(0, 2, 1).flatten(0, 1).numpy()
    assert stats.kstest(columns.ravel(), "norm").pvalue > 0.001
    assert np.abs(np.corrcoef(np.vstack([columns, columns**2])) - np.eye(36)).max() < 0.03
    offsets = [RandomSource(keys, step).draw_resampling_offsets()[0] for step in range(2000)]
    assert stats.kstest(offsets, "uniform").pvalue > 0.001
    with pytest.raises(ValueError, match="stream=8"):
        RandomSource(keys, 0).draw_normal(like, 8)


def test_random_numbers_are_the_same_on_every_path():
    like = torch.empty(2, 1000, 4)
    compiled = evaluate_function("numba", lambda like, rng: rng.draw_normal(like, RandomStream.PRIOR), like)
    rng = RandomSource(draw_trajectory_keys(create_generator(), 2), 0)
    assert_close(rng.draw_normal(like, RandomStream.PRIOR), compiled, rtol=1e-5, atol=1e-5)
    assert_close(
        rng.generate_normals_in_torch(RandomStream.PRIOR, 1000, 2, like.device).mT, compiled, rtol=1e-4, atol=1e-4
    )


def run_python(code, directory, **environment):
    options = {"cwd": directory, "env": os.environ | environment, "capture_output": True, "text": True}
    process = subprocess.run([sys.executable, "-c", code], **options)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_two_threads_can_filter_under_the_workqueue_layer(tmp_path):
    code = """
from concurrent.futures import ThreadPoolExecutor
import torch, latentdrift as ld
torch.set_num_threads(2)
model = ld.Lorenz96(x0_mean=[1, 5, 3, -2]).float()
series = ld.simulate(model, 1, 60, torch.Generator())
def run_filter(_):
    return ld.run_filter(ld.ConsistentFilter(model, particles=20_000), series, torch.Generator()).mean.tobytes()
print(len(set(ThreadPoolExecutor(2).map(run_filter, range(4)))))
"""
    assert run_python(code, tmp_path, NUMBA_THREADING_LAYER="workqueue", NUMBA_NUM_THREADS="2") == "1"


def test_kernel_cache_notices_an_imported_module_and_tolerates_an_unwritable_directory(tmp_path):
    (tmp_path / "callee.py").write_text("from latentdrift.jit import inner\n@inner\ndef get_value(): return 1")
    (tmp_path / "caller.py").write_text(
        "from latentdrift.callee import get_value\nfrom latentdrift.jit import compile_kernel\n"
        "@compile_kernel\ndef run_kernel(): return get_value()"
    )
    code = (
        "import latentdrift; latentdrift.__path__.append('.'); from latentdrift.caller import run_kernel; "
        "print(run_kernel(), len(run_kernel.stats.cache_hits))"
    )
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    assert [run_python(code, tmp_path, **cache) for _ in range(2)] == ["1 0", "1 1"]
    (tmp_path / "callee.py").write_text((tmp_path / "callee.py").read_text().replace("1", "2"))
    assert run_python(code, tmp_path, **cache) == "2 0"
    (tmp_path / "__pycache__").touch()  # no directory can be created under a file, whatever the user's permissions
    unwritable = str(tmp_path / "__pycache__" / "cache")
    assert run_python(code, tmp_path, NUMBA_CACHE_DIR=unwritable, XDG_CACHE_HOME=unwritable) == "2 0"
