import numpy as np
import pytest
import torch
from conftest import create_generator
from kalman import random_system, sample
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.signal import dlsim

import latentdrift as ld
from latentdrift.smoothers import windows
from latentdrift.smoothers.batch import select_smoother
from latentdrift.smoothers.gaussian import EnsembleSmoother
from latentdrift.smoothers.simulation import SimulationSmoother


def compute_joint_posterior(system, y, u, noise=None):
    """Condition the joint Gaussian of all states on all observations. Return the means and covariances by row."""
    A, B, C, Q = (np.asarray(system[key]) for key in "ABCQ")
    row_count, size = len(y), len(A)
    propagation = np.linalg.inv(np.eye(row_count * size) - np.kron(np.eye(row_count, k=-1), A))
    mean = propagation @ np.concatenate([system["x0_mean"], *(u[:-1] @ B.T)])
    covariance = propagation @ block_diag(system["x0_cov"], *[Q] * (row_count - 1)) @ propagation.T
    is_observed = ~np.isnan(y).ravel()
    H = np.kron(np.eye(row_count), C)[is_observed]
    noise = np.kron(np.eye(row_count), system["R"]) if noise is None else noise
    gain = covariance @ H.T @ np.linalg.inv(H @ covariance @ H.T + noise[np.ix_(is_observed, is_observed)])
    mean, covariance = mean + gain @ (y.ravel()[is_observed] - H @ mean), covariance - gain @ H @ covariance
    rows = np.arange(row_count)
    return mean.reshape(row_count, size), covariance.reshape(row_count, size, row_count, size)[rows, :, rows]


def create_log_with_gaps(system, step_count=30, seed=1):
    """Return a series that lacks some rows, the same data with NaN in those rows, and the steps of its rows."""
    y, u = sample(system | {"B": 0 * system["B"]}, step_count, seed)
    steps = np.delete(np.arange(step_count), [4, 11, 12, 13])
    is_gap = ~np.isin(np.arange(step_count), steps)
    y[is_gap], u = np.nan, u[np.maximum.accumulate(np.arange(step_count) * ~is_gap)]
    y += dlsim((system["A"], system["B"], system["C"], np.zeros((2, 1)), 1), u)[1]  # the response to the held input
    return ld.Series.from_arrays(y[steps], u[steps], dt=np.diff(steps, prepend=-1)), y, u, steps


def test_smoothers_use_each_readings_noise():
    system = random_system(0) | {"R": np.eye(2)}
    y, u = sample(system, 20, 0)
    output_std = np.random.default_rng(0).uniform(0.7, 4, y.shape)
    means, covariances = compute_joint_posterior(system, y, u, np.diag(output_std.ravel() ** 2))
    model, series = ld.LinearModel(**system), ld.Series.from_arrays(y, u, output_std=output_std)
    exact = ld.run_smoother(ld.ExtendedKalmanFilter(model, gate=None), series, create_generator())
    assert_allclose(exact.mean, means, atol=1e-9)
    assert_allclose(exact.variance, get_variances(covariances), atol=1e-9)
    sampled = ld.run_smoother(ld.ConsistentFilter(model, particles=4000), series, create_generator())
    assert np.abs((sampled.mean - means) / exact.std).mean() < 0.06


def get_variances(covariances):
    return covariances.diagonal(axis1=1, axis2=2)


def create_constant_state_system():
    system = random_system(2, states=2)
    return system | {"A": np.array([[0.8, 0.3], [0, 1]]), "B": np.array([[1.0], [0]]), "Q": np.diag([0.3, 0])}


@pytest.mark.parametrize("backend", ["numba", "eager"])
@pytest.mark.parametrize("system", [random_system(0), create_constant_state_system()], ids=["full", "singular"])
def test_rts_smoother_equals_the_joint_posterior(system, backend):
    series, y, u, steps = create_log_with_gaps(system)
    means, covariances = (values[steps] for values in compute_joint_posterior(system, y, u))
    filter = ld.ExtendedKalmanFilter(ld.LinearModel(**system), backend=backend, gate=None)
    smoothed, C = ld.run_smoother(filter, series, create_generator()), system["C"]
    assert_allclose(smoothed.mean, means, atol=1e-9)
    assert_allclose(smoothed.variance, get_variances(covariances), atol=1e-9)
    assert_allclose(smoothed.filtered, means @ C.T, atol=1e-9)
    assert_allclose(smoothed.filtered_variance, get_variances(C @ covariances @ C.T), atol=1e-9)


@pytest.mark.parametrize("lag", [0, 3, 100])
def test_fixed_lag_uses_exactly_that_many_later_rows(lag, monkeypatch):
    monkeypatch.setattr(windows, "_MAX_CHUNK_LENGTH", 4)  # so that the buffer wraps around
    system = random_system(0)
    series, y, u, steps = create_log_with_gaps(system)
    filter = ld.ExtendedKalmanFilter(ld.LinearModel(**system), gate=None)
    smoothed = ld.run_smoother(filter, series, create_generator(), lag=lag)
    for row, step in enumerate(steps):
        stop = steps[min(row + lag, len(steps) - 1)] + 1
        means, covariances = compute_joint_posterior(system, y[:stop], u[:stop])
        assert_allclose(smoothed.mean[row], means[step], atol=1e-9)
        assert_allclose(smoothed.variance[row], covariances[step].diagonal(), atol=1e-9)


@pytest.mark.parametrize(("lag", "max_batch_values"), [(None, 10**6), (2, 10**6), (None, 1)])
def test_interleaved_trajectories_are_smoothed_separately(lag, max_batch_values, monkeypatch):
    monkeypatch.setattr(windows, "_MAX_BATCH_VALUES", max_batch_values)
    system = random_system(3)
    trajectory = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [9, 1, 14, 2]))
    series = ld.Series.from_arrays(*sample(system, len(trajectory), 0), trajectory=trajectory)
    filter = ld.ExtendedKalmanFilter(ld.LinearModel(**system), gate=None)
    smoothed = ld.run_smoother(filter, series, create_generator(), lag=lag)
    for rows in series.trajectories:
        expected = ld.run_smoother(filter, series.take(rows), create_generator(), lag=lag)
        assert_allclose(smoothed.mean[rows], expected.mean, atol=1e-12)


@pytest.mark.parametrize(
    ("filter_class", "system", "smoother_class"),
    [
        (ld.EnsembleKalmanFilter, random_system(0), EnsembleSmoother),
        (ld.BootstrapFilter, random_system(0), SimulationSmoother),
        (ld.ConsistentFilter, random_system(0), SimulationSmoother),
        (ld.ConsistentFilter, create_constant_state_system(), EnsembleSmoother),
    ],
)
def test_sampling_smoothers_converge_to_the_joint_posterior(filter_class, system, smoother_class):
    series, y, u, steps = create_log_with_gaps(system)
    means, covariances = (values[steps] for values in compute_joint_posterior(system, y, u))
    stds = np.sqrt(get_variances(covariances))
    filter = filter_class(ld.LinearModel(**system), particles=20_000, gate=None, recovery=None)
    assert select_smoother(filter, series, create_generator()) is smoother_class
    smoothed = ld.run_smoother(filter, series, create_generator())
    assert np.abs((smoothed.mean - means) / stds).mean() < 0.03
    assert np.abs(smoothed.std / stds - 1).mean() < 0.02


class StateDependentNoise(ld.StateSpaceModel):
    pure = True

    def transition(self, x, u, dt):
        return ld.Gaussian(0.7 * x + torch.sin(x), 0.2 + 0.1 * x.square())

    def decode(self, x, u):
        return x + 0.1 * x.square()

    def sensor_noise(self):
        return torch.tensor([0.8])

    def prior(self):
        return ld.Gaussian(torch.zeros(1), torch.ones(1))


def test_backward_simulation_matches_a_grid_smoother():
    def compute_density(value, mean, variance):
        return np.exp(-0.5 * (value - mean) ** 2 / variance) / np.sqrt(variance)

    grid, y = np.linspace(-12, 12, 800), np.array([0.3, -0.6, 1.5, 0.1, 2.9, -0.4, 0.2, 1.1])
    transition = compute_density(grid, (0.7 * grid + np.sin(grid))[:, None], (0.2 + 0.1 * grid**2)[:, None])
    likelihoods = compute_density(y[:, None], grid + 0.1 * grid**2, 0.8)
    forward, backward = [compute_density(grid, 0, 1) * likelihoods[0]], [np.ones_like(grid)]
    for row in range(1, len(y)):
        forward.append(forward[-1] @ transition * likelihoods[row])
        backward.insert(0, transition @ (backward[0] * likelihoods[-row]))
    posterior = np.multiply(forward, backward)
    posterior /= posterior.sum(1, keepdims=True)

    filter = ld.BootstrapFilter(StateDependentNoise(), particles=50_000, gate=None)
    smoothed = ld.run_smoother(filter, ld.Series.from_arrays(y), create_generator())
    assert_allclose(smoothed.mean[:, 0], posterior @ grid, atol=0.03)
    assert_allclose(smoothed.std[:, 0], np.sqrt(posterior @ grid**2 - (posterior @ grid) ** 2), rtol=0.05)
    assert_allclose(smoothed.filtered[:, 0], posterior @ (grid + 0.1 * grid**2), atol=0.03)


def test_paths_stay_diverse_far_from_the_end():
    """Without the Metropolis moves, 64 paths would share one ancestor long before the first of 600 rows."""
    model = ld.LinearModel(A=[[0.9]], C=[[1]], Q=[1], R=[1], x0_mean=[0], x0_cov=[5])
    series = ld.simulate(model, 1, 600, create_generator())
    expected = ld.run_smoother(ld.ExtendedKalmanFilter(model), series, create_generator())
    smoothed = ld.run_smoother(ld.BootstrapFilter(model, particles=64), series, create_generator())
    assert 0.9 < (smoothed.std / expected.std)[:100].mean() < 1.05


def test_missing_rows_under_a_diffuse_prior_get_their_exact_spread():
    model = ld.LinearModel(A=[[0.95]], C=[[1]], Q=[1], R=[1], x0_mean=[0], x0_cov=[1e7])
    series = ld.Series.from_arrays([np.nan, np.nan, *np.sin(np.arange(20))])
    expected = ld.run_smoother(ld.ExtendedKalmanFilter(model), series, create_generator())
    smoothed = ld.run_smoother(ld.ConsistentFilter(model, particles=2000), series, create_generator())
    assert_allclose(smoothed.std, expected.std, rtol=0.2)


def test_ensemble_smoother_decodes_a_nonlinear_sensor():
    model = ld.Lorenz63(sensor="nonlinear")
    series = ld.simulate(model, 1, 40, create_generator())
    smoothed = ld.run_smoother(ld.EnsembleKalmanFilter(model), series, create_generator())
    expected = model.decode(torch.from_numpy(smoothed.mean)[None], torch.empty(1, 1, 0))[0]
    assert_allclose(smoothed.filtered[5:], expected[5:], atol=0.05)


def test_backends_draw_the_same_paths():
    model = ld.Lorenz63(sensor="nonlinear", process_noise=20, sensor_noise=1)
    series = ld.simulate(model, 2, 6, create_generator())
    filters = [ld.BootstrapFilter(model, particles=2000, backend=backend) for backend in ("numba", "eager")]
    assert select_smoother(filters[0], series, create_generator()) is SimulationSmoother
    compiled, eager = (ld.run_smoother(filter, series, create_generator(), lag=3) for filter in filters)
    assert_allclose(compiled.mean, eager.mean, atol=1e-3)


def test_a_log_too_long_to_keep_names_the_lag():
    model = ld.LinearModel(A=[[0.9]], C=[[1]], Q=[1], R=[1], x0_mean=[0], x0_cov=[5])
    filter, series = ld.BootstrapFilter(model, particles=2000), ld.Series.from_arrays(np.zeros(50_000))
    with pytest.raises(ld.LatentDriftError, match=r"task\.lag"):
        ld.run_smoother(filter, series, create_generator())
