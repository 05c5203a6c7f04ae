"""Observations that are not Gaussian, wrap or have their own noise, and posteriors on which particles collapse."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from backends import get_warnings
from conftest import create_generator
from kalman import kalman, random_system, sample
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from torch import distributions

import latentdrift as ld


class AutoregressiveModel(ld.StateSpaceModel):
    pure = True

    def __init__(self, build_distribution, compute_mean):
        super().__init__()
        self.build_distribution, self.compute_mean = build_distribution, compute_mean
        self.double()

    def transition(self, x, u, dt):
        return ld.Gaussian(0.9 * x, 0.2 * torch.ones_like(dt))

    def get_observation_distribution(self, x, u):
        return self.build_distribution(x)

    def decode(self, x, u):
        return self.compute_mean(x)

    def sensor_noise(self):
        return torch.ones(1).double()

    def prior(self):
        return ld.Gaussian(torch.zeros(1).double(), torch.ones(1).double())


DISTRIBUTIONS = {  # in torch, its mean, and its density in SciPy
    "counts": (lambda x: distributions.Poisson(x.exp()), torch.exp, lambda x: stats.poisson(np.exp(x)).pmf),
    "heavy tails": (lambda x: distributions.StudentT(2.0, x, 0.3), torch.clone, lambda x: stats.t(2, x, 0.3).pdf),
    "volatility": (
        lambda x: distributions.Normal(0.0, (x / 2).exp()),
        torch.zeros_like,
        lambda x: stats.norm(0, np.exp(x / 2)).pdf,
    ),
}


@pytest.mark.parametrize(
    ("filter_class", "backend"),
    [(ld.BootstrapFilter, "numba"), (ld.ConsistentFilter, "numba"), (ld.ConsistentFilter, "eager")],
)
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_own_distribution_matches_a_grid_filter(name, filter_class, backend, caplog):
    build_distribution, compute_mean, build_density = DISTRIBUTIONS[name]
    model, x = AutoregressiveModel(build_distribution, compute_mean), np.linspace(-7, 7, 701)
    series = ld.simulate(model, 1, 15, create_generator())
    series.outputs[5], series.outputs[9] = np.nan, 40 if name == "heavy tails" else 3
    transition_matrix, mass = stats.norm.pdf(x[:, None], 0.9 * x, 0.2**0.5) * 0.02, stats.norm.pdf(x) * 0.02
    means, log_likelihood = [], 0
    for y in series.outputs[:, 0]:
        mass = mass if np.isnan(y) else mass * build_density(x)(y)
        means.append(mass @ x / mass.sum())
        log_likelihood += np.log(mass.sum())
        mass = transition_matrix @ (mass / mass.sum())
    estimate = ld.run_filter(filter_class(model, particles=10_000, backend=backend), series, create_generator())
    assert not get_warnings(caplog)
    assert_allclose(estimate.mean[:, 0], means, atol=0.06)
    assert estimate.log_likelihood.sum() == pytest.approx(log_likelihood, abs=0.2)


@pytest.mark.parametrize("filter_class", [ld.ExtendedKalmanFilter, ld.EnsembleKalmanFilter, ld.ConsistentFilter])
def test_each_observation_has_its_own_noise(filter_class):
    y, std = np.array([1.0, 5, np.nan, -2, 0.5]), np.array([0.5, 10, 0, np.nan, 0.1])
    model = ld.LinearModel(A=[[1]], C=[[1]], Q=[1e-6], R=[4], x0_mean=[0], x0_cov=[1])
    filter = filter_class(model, particles=20_000)
    estimate = ld.run_filter(
        filter, ld.Series.from_arrays(y, output_std=std), create_generator(), filtered_outputs=True
    )
    precisions = np.array([4, 0.01, 0, 0.25, 100])
    variance = 1 / (1 + precisions.cumsum())
    assert_allclose(estimate.filtered_variance[:, 0], variance, rtol=0.08)
    assert_allclose(estimate.filtered[:, 0], variance * np.nancumsum(precisions * y), atol=0.02)
    state = filter.start(create_generator())
    assert_array_equal(filter.step(state, y[:1], y_std=std[:1])[1].mean, estimate.mean[:1])


class HeadingModel(ld.LinearModel):
    output_periods = (360, None)

    def decode(self, x, u):
        return torch.cat([x % 360, x[..., :1] * 0], -1)


@pytest.mark.parametrize(
    "filter_class", [ld.ExtendedKalmanFilter, ld.EnsembleKalmanFilter, ld.BootstrapFilter, ld.ConsistentFilter]
)
def test_wrapped_output_gives_the_posterior_of_the_unwrapped_one(filter_class):
    system = {
        "A": [[1]],
        "B": np.zeros((1, 0)),
        "C": [[1], [0]],
        "Q": [[4]],
        "R": np.diag([9, 1]),
        "x0_mean": [358],
        "x0_cov": [[25]],
    }
    y, u = sample({name: np.array(value, float) for name, value in system.items()}, 40, 1)
    mean, _, predicted, predicted_variance, log_likelihood = kalman(system, y, u)
    wrapped = np.column_stack([y[:, 0] % 360, y[:, 1]])
    assert np.nanmin(wrapped[:, 0]) < 10 and np.nanmax(wrapped[:, 0]) > 350
    filter = filter_class(HeadingModel(**system | {"B": None}), particles=5000)
    estimate = ld.run_filter(filter, ld.Series.from_arrays(wrapped), create_generator())
    assert_allclose(estimate.mean, mean, atol=0.4)
    assert_allclose(wrapped - estimate.predicted, y - predicted, atol=0.4)
    assert_allclose(estimate.predicted_variance, predicted_variance, rtol=0.15)
    assert estimate.log_likelihood.sum() == pytest.approx(log_likelihood, abs=0.6)


def test_file_declares_noise_periods_and_targets(tmp_path):
    path = tmp_path / "log.csv"
    columns = {"Heading (deg)": [350, 5, None, 20], "sigma": [1, 2, 0, None], "speed": [1.5, 2.5, 2, 3]}
    pd.DataFrame(columns).to_csv(path, index=False)
    series = ld.read_files(
        path, ld.FileSettings(output_std={"heading": "sigma"}, periods={"heading": 360}, targets=["speed"])
    )
    assert (series.columns.outputs, series.output_periods, series.target_indices) == (
        ["Heading (deg)", "speed"],
        (360, None),
        (1,),
    )
    assert_array_equal(series.take(slice(1, None)).output_std, [[2, np.nan], [0, np.nan], [np.nan, np.nan]])
    assert_array_equal(series.unwrap_outputs().outputs[:, 0], [350, 365, np.nan, 380])
    with pytest.raises(ld.LatentDriftError, match=r"row 2, column 'sigma'.*not a positive"):
        ld.read_files(path, ld.FileSettings(output_std={"speed": "sigma"}))
    with pytest.raises(ld.LatentDriftError, match=r"data\.periods names 'yaw'"):
        ld.read_files(path, ld.FileSettings(periods={"yaw": 360}))


def test_log_likelihood_includes_rejected_observations():
    model = ld.LinearModel(A=[[0]], C=[[1]], Q=[0.01], R=[0.01], x0_mean=[0], x0_cov=[0.01])
    y = np.array([0.1, -0.2, 5, 0, 0.1])
    estimate = ld.run_filter(ld.ExtendedKalmanFilter(model), ld.Series.from_arrays(y), create_generator())
    assert not estimate.used[2, 0]
    assert_allclose(estimate.log_likelihood, stats.norm.logpdf(y, 0, 0.02**0.5))


@pytest.mark.parametrize("state_count", [2, 12])
def test_default_filter_keeps_the_variance_of_constant_or_many_unobserved_states(state_count):
    if state_count == 2:
        system = {"A": np.array([[0.9, 1], [0, 1]]), "B": np.zeros((2, 1)), "C": np.eye(2)[:1], "Q": np.diag([0.09, 0])}
        system |= {"R": np.array([[0.09]]), "x0_mean": np.zeros(2), "x0_cov": np.eye(2)}
    else:
        system = random_system(0, state_count, 1)
    y, u = sample(system, 300, 0)
    mean, variance, *_ = kalman(system, y, u)
    estimate = ld.run_filter(
        ld.ConsistentFilter(ld.LinearModel(**system)), ld.Series.from_arrays(y, u), create_generator()
    )
    assert_allclose(estimate.variance[-1], variance[-1], rtol=0.3)
    assert_allclose((estimate.mean[-1] - mean[-1]) / variance[-1] ** 0.5, 0, atol=0.3)


class DrainingTank(ld.StateSpaceModel):
    def transition(self, x, u, dt):
        return ld.Gaussian(x + 0.01 - 0.05 * x.sqrt(), torch.tensor([4e-4]))

    def decode(self, x, u):
        return x

    def sensor_noise(self):
        return torch.tensor([0.0025])

    def prior(self):
        return ld.Gaussian(torch.tensor([0.04]), torch.tensor([0.0025]))


def test_default_filter_covers_a_chaotic_system_with_few_sensors():
    model = ld.Lorenz96(size=24, forcing=8.0, observed=[0, 12]).float()
    series = ld.simulate(model, 3, 200, create_generator())
    estimate = ld.run_filter(ld.ConsistentFilter(model), series, create_generator(1))
    is_covered = np.abs(estimate.mean - series.states) < 1.645 * estimate.std
    assert 0.84 < is_covered[series.position > 50].mean() < 0.96


@pytest.mark.parametrize("filter_class", [ld.BootstrapFilter, ld.ConsistentFilter, ld.EnsembleKalmanFilter])
def test_particles_outside_the_domain_do_not_stop_the_filter(filter_class):
    y = 0.04 + 0.05 * np.random.default_rng(0).normal(size=50)
    estimate = ld.run_filter(filter_class(DrainingTank()), ld.Series.from_arrays(y), create_generator())
    assert math.sqrt(np.mean((estimate.mean - 0.04) ** 2)) < 0.04


def test_float32_that_cannot_resolve_the_noise_is_rejected():
    model = ld.LinearModel(A=[[1]], C=[[1]], Q=[1e-4], R=[4e-4], x0_mean=[5e6], x0_cov=[1])
    series = ld.simulate(model, 1, 5, create_generator())
    assert_allclose(
        ld.run_filter(ld.ConsistentFilter(model), series, create_generator()).mean, series.states, rtol=0, atol=0.05
    )
    with pytest.raises(ld.LatentDriftError, match=r"row 0 .* float64"):
        ld.run_filter(ld.ConsistentFilter(model.float()), series, create_generator())


@pytest.mark.parametrize("count", [-1, 2.5])
def test_impossible_count_is_refused(count):
    filter = ld.ConsistentFilter(AutoregressiveModel(*DISTRIBUTIONS["counts"][:2]))
    with pytest.raises(ld.LatentDriftError, match=f"row 2, .*: {count:g} is outside the support"):
        ld.run_filter(filter, ld.Series.from_arrays([1, np.nan, count]), create_generator())
    with pytest.raises(ld.LatentDriftError, match=f"row 0, column 0: {count:g} is outside the support"):
        filter.step(filter.start(create_generator()), [count])
