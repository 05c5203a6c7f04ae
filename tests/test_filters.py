import pickle

import numpy as np
import pytest
import torch
from backends import simulate_irregular_series
from conftest import create_generator
from kalman import kalman, random_system, sample
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import latentdrift as ld
from latentdrift.backend import ir
from latentdrift.evaluation import metrics
from latentdrift.filters import censoring
from latentdrift.filters.estimate import FilterDivergedError

FILTERS = [
    ld.BootstrapFilter,
    ld.ProjectedFilter,
    ld.ConsistentFilter,
    ld.AdaptiveFilter,
    ld.ExtendedKalmanFilter,
    ld.EnsembleKalmanFilter,
]


class UntracedLinearModel(ld.LinearModel):
    """Exercises the paths for a nonlinear decoder, state-dependent noise, and code that is not traced."""

    pure = False

    def sensor_matrix(self):
        return None

    def transition(self, x, u, dt):
        return ld.Gaussian(super().transition(x, u, dt).mean, covariance=self.Q.expand(*x.shape, -1))


def compute_errors_against_kalman(filter_class, model_class=ld.LinearModel, sizes=(3, 2), seed=0, **settings):
    system = random_system(seed, *sizes)
    y, u = sample(system, 40, seed)
    mean, variance, predicted, predicted_variance, total = kalman(system, y, u)
    actual = ld.run_filter(
        filter_class(model_class(**system), **settings), ld.Series.from_arrays(y, u), create_generator()
    )
    means = np.hstack([(actual.mean - mean) / variance**0.5, (actual.predicted - predicted) / predicted_variance**0.5])
    variances = np.hstack([actual.variance / variance, actual.predicted_variance / predicted_variance]) - 1
    return (
        metrics.compute_rmse(means),
        metrics.compute_rmse(variances),
        None if actual.log_likelihood is None else abs(actual.log_likelihood.sum() - total),
    )


@pytest.mark.parametrize(("seed", "sizes"), [(0, (3, 2)), (1, (2, 3)), (2, (1, 1))])
@pytest.mark.parametrize(
    ("filter_class", "model_class"),
    [
        (ld.BootstrapFilter, ld.LinearModel),
        (ld.ConsistentFilter, ld.LinearModel),
        (ld.ConsistentFilter, UntracedLinearModel),
        (ld.EnsembleKalmanFilter, ld.LinearModel),
    ],
)
def test_converges_to_the_kalman_filter(filter_class, model_class, seed, sizes):
    errors_200, errors_20000 = (
        compute_errors_against_kalman(filter_class, model_class, sizes, seed, particles=count)
        for count in (200, 20_000)
    )
    assert (
        errors_20000[0] < min(0.04, errors_200[0] / 3)
        and errors_20000[1] < min(0.05, errors_200[1] / 3)
        and errors_20000[2] < 0.3
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"rate": "difference", "tau": 8.0},
        {"rate": "zero", "tau": 100.0, "covariance": "transition"},
        {"tau": 0.5},
        {"covariance": "transition"},
        {"inflation": 2.0},
        {"jacobian_at": "state"},
        {"resample_below": 0.1},
    ],
)
def test_every_setting_keeps_the_posterior(settings):
    means, variances, log_likelihood = compute_errors_against_kalman(ld.ConsistentFilter, particles=30_000, **settings)
    assert means < 0.05 and variances < 0.07 and log_likelihood < 0.4


def test_projected_is_biased_and_reports_no_likelihood():
    means, _, log_likelihood = compute_errors_against_kalman(ld.ProjectedFilter, particles=20_000)
    assert means > 0.1 and log_likelihood is None


@pytest.mark.parametrize("sizes", [(3, 2), (2, 6)])
def test_ekf_is_the_kalman_filter(sizes):
    assert max(compute_errors_against_kalman(ld.ExtendedKalmanFilter, UntracedLinearModel, sizes)) < 1e-9


def test_a_gap_is_as_many_blank_rows():
    system = random_system(3)
    y, u = sample(system, 12, 3)
    y[[4, 5, 9]], u[[4, 5]], u[9] = np.nan, u[3], u[8]
    row_indices = np.delete(np.arange(12), [4, 5, 9])
    series_with_gaps = ld.Series.from_arrays(
        np.vstack([y[row_indices], y]),
        np.vstack([u[row_indices], u]),
        dt=np.append(np.diff(row_indices, prepend=-1), np.ones(12)),
        trajectory=[0] * 9 + [1] * 12,
    )
    mean = kalman(system, y, u)[0]
    assert_allclose(
        ld.run_filter(ld.ExtendedKalmanFilter(ld.LinearModel(**system)), series_with_gaps, create_generator()).mean,
        np.vstack([mean[row_indices], mean]),
    )


class NonlinearModel(ld.StateSpaceModel):
    """One state with a nonlinear drift, diffusion and sensor, written as a user would."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(0.8))

    def transition(self, x, u, dt):
        return ld.Gaussian(self.gain * x + torch.sin(x), 0.2 + 0.1 * torch.cos(x))

    def decode(self, x, u):
        return x + 0.1 * x**3

    def sensor_noise(self):
        return torch.tensor([0.3])

    def prior(self):
        return ld.Gaussian(torch.zeros(1), torch.ones(1))


@pytest.mark.parametrize("filter_class", [ld.BootstrapFilter, ld.ConsistentFilter])
def test_nonlinear_posterior_matches_a_grid(filter_class):
    series, x = ld.simulate(NonlinearModel(), 1, 25, create_generator(4)), np.linspace(-7, 7, 1401)
    transition_matrix = stats.norm.pdf(x[:, None], 0.8 * x + np.sin(x), np.sqrt(0.2 + 0.1 * np.cos(x))) * 0.01
    mass, means, total = stats.norm.pdf(x) * 0.01, [], 0
    for y in series.outputs[:, 0]:
        mass = mass * stats.norm.pdf(y, x + 0.1 * x**3, 0.3**0.5)
        total += np.log(mass.sum())
        means.append(mass @ x / mass.sum())
        mass = transition_matrix @ (mass / mass.sum())
    actual = ld.run_filter(filter_class(NonlinearModel(), particles=20_000), series, create_generator())
    assert_allclose(actual.mean[:, 0], means, atol=0.02)
    assert actual.log_likelihood.sum() == pytest.approx(total, abs=0.15)


@pytest.mark.parametrize("filter_class", FILTERS)
def test_live_steps_give_the_batch_run(filter_class):
    series = ld.simulate(NonlinearModel(), 1, 20, create_generator())
    series.outputs[5] = np.nan
    filter = filter_class(NonlinearModel(), particles=64)
    state, means = filter.start(create_generator(7)), []
    for y in series.outputs:
        filter.step(state, y + 1)  # a step leaves its state intact
        state, estimate = filter.step(state, y)
        means.append(estimate.mean[0])
    assert_array_equal(means, ld.run_filter(filter, series, create_generator(7)).mean)


@pytest.mark.parametrize(("trajectories", "particles"), [(40, 1024), (1, 20_000)])
def test_random_numbers_depend_on_neither_threads_nor_other_trajectories(trajectories, particles):
    model, thread_count = ld.Lorenz96().float(), torch.get_num_threads()
    series, filter = (
        ld.simulate(model, trajectories, 20, create_generator()),
        ld.ConsistentFilter(model, particles=particles),
    )
    try:
        torch.set_num_threads(2)
        expected = ld.run_filter(filter, series, create_generator())
        torch.set_num_threads(1)
        assert_array_equal(ld.run_filter(filter, series, create_generator()).mean, expected.mean)
    finally:
        torch.set_num_threads(thread_count)
    is_selected = series.position < 3 + series.trajectory % 7
    assert_array_equal(
        ld.run_filter(filter, series.take(is_selected), create_generator()).mean, expected.mean[is_selected]
    )


@pytest.mark.parametrize("filter_class", FILTERS)
@pytest.mark.parametrize("outlier", [30.0, 1e30])
def test_outlier_is_rejected(filter_class, outlier):
    series = ld.simulate(ld.Lorenz96(x0_mean=[1, 5, 3, -2], x0_variance=0.1), 1, 80, create_generator())
    filter, means = filter_class(ld.Lorenz96(x0_mean=[1, 5, 3, -2], x0_variance=0.1)), []
    for observation in (np.nan, outlier):
        series.outputs[30, 0] = observation
        means.append(ld.run_filter(filter, series, create_generator()).mean)
    assert_array_equal(*means)


def test_vanished_weights_name_the_row():
    series = ld.simulate(ld.Lorenz96(), 2, 10, create_generator())
    series.outputs[16] = 1e200
    with pytest.raises(FilterDivergedError, match="row 16: all weights vanished"):
        ld.run_filter(ld.BootstrapFilter(ld.Lorenz96(), gate=None), series, create_generator())


def test_no_process_noise_is_refused_by_the_projection():
    with pytest.raises(ld.LatentDriftError, match="Q = 0"):
        ld.ConsistentFilter(ld.Lorenz63(process_noise=0))


@pytest.mark.parametrize("filter_class", [ld.ConsistentFilter, ld.ExtendedKalmanFilter])
def test_a_missing_input_widens_the_band(filter_class):
    system = random_system(0)
    y, u = sample(system, 20, 0, missing=0)
    filter, u[9:] = filter_class(ld.LinearModel(**system), particles=4000), u[9]
    observed_variance = ld.run_filter(filter, ld.Series.from_arrays(y, u), create_generator()).predicted_variance
    u[10:] = np.nan
    held_variance = ld.run_filter(filter, ld.Series.from_arrays(y, u), create_generator()).predicted_variance
    assert_array_equal(held_variance[:11], observed_variance[:11])
    assert (held_variance[11:].sum(1) > 1.1 * observed_variance[11:].sum(1)).all()


@pytest.mark.parametrize("scale", [0.001, 1000])
def test_adaptive_finds_the_drift_error_in_any_units(scale):
    model, error = ld.Lorenz96(scale=scale), scale * torch.tensor([3.0, -3, 0, 2])
    series = ld.simulate(model, 16, 700, create_generator(), disturbance=lambda x, row: error)
    adaptive, consistent = (
        ld.run_filter(filter_class(model.float()), series, create_generator())
        for filter_class in (ld.AdaptiveFilter, ld.ConsistentFilter)
    )
    is_late = series.position > 400
    assert_allclose(adaptive.drift[is_late].mean(0), error, atol=0.5 * scale)
    assert metrics.compute_rmse((adaptive.mean - series.states)[is_late]) < 0.9 * metrics.compute_rmse(
        (consistent.mean - series.states)[is_late]
    )


def test_diagnostics_distinguish_a_correct_model_from_an_incorrect_one():
    system = random_system(0)
    series = ld.Series.from_arrays(*sample(system, 600, 0))
    correct, incorrect = (
        metrics.compute_diagnostics(
            ld.run_filter(ld.ConsistentFilter(ld.LinearModel(**model)), series, create_generator()), series, 256
        )[0]
        for model in (system, system | {"A": -system["A"], "R": system["R"] / 10})
    )
    assert (
        correct["innovation_variance"] == pytest.approx(1, abs=0.15)
        and correct["whiteness_p"] > 0.01
        and correct["lost_fraction"] == 0
    )
    assert incorrect["whiteness_p"] < 1e-6 and incorrect["lost_fraction"] > 0.1


def test_forecast_band_matches_the_closed_form():
    system = random_system(1)
    y, u = sample(system, 25, 1)
    forecast = ld.forecast(
        ld.ConsistentFilter(ld.LinearModel(**system), particles=20_000),
        ld.Series.from_arrays(y, u),
        10,
        create_generator(),
    )
    y[10:] = np.nan
    _, _, mean, variance, _ = kalman(system, y, u)
    for actual, level in ((forecast.low, 0.05), (forecast.predicted, 0.5), (forecast.high, 0.95)):
        assert_allclose((actual - mean) / variance**0.5, stats.norm.ppf(level), atol=0.08)


def test_closed_forms_match_integrals():
    crps = integrate.quad(lambda x: (stats.norm.cdf(x, 0, 2) - (x >= 1)) ** 2, -20, 20, points=[1])[0]
    assert metrics.compute_gaussian_crps(np.array([1.0]), np.array([2.0])) == pytest.approx(crps)
    clipped = np.clip(stats.norm.ppf(np.linspace(0, 1, 200_001)[1:-1], 1, 2), -1, 2)
    actual = censoring.compute_censored_moments(torch.tensor([1.0]), torch.tensor([4.0]), torch.tensor([[-1.0], [2.0]]))
    assert_allclose(np.ravel(actual), [clipped.mean(), clipped.var()], rtol=1e-3)


def test_a_mistake_in_a_model_is_named():
    model = NonlinearModel()
    model.decode = lambda x, u: x[..., 0]
    with pytest.raises(ld.LatentDriftError, match=r"decode\(\) returned shape"):
        ld.BootstrapFilter(model)


@pytest.mark.parametrize("sensor", ["linear", "nonlinear"])
@pytest.mark.parametrize("filter_class", FILTERS)
def test_backends_agree(filter_class, sensor):
    """The model is traced, called from the compiled step, or run eagerly."""
    model = ld.Lorenz96(sensor=sensor)
    series = simulate_irregular_series(model)
    expected = ld.run_filter(filter_class(model, particles=70, backend="eager"), series, create_generator())
    for model.pure in (True, False):
        actual = ld.run_filter(filter_class(model, particles=70, backend="numba"), series, create_generator())
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_step_that_is_too_large_to_trace_runs_eagerly(monkeypatch, caplog):
    model = ld.Lorenz96()
    series = simulate_irregular_series(model)
    expected = ld.run_filter(ld.ConsistentFilter(model), series, create_generator())
    monkeypatch.setattr(ir, "MAX_OPERAND_COUNT", 0)
    actual = ld.run_filter(ld.ConsistentFilter(model), series, create_generator())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert caplog.text.count("MAX_OPERAND_COUNT") == 1


@pytest.mark.parametrize("backend", ["numba", "eager"])
def test_ancestor_indices_link_each_particle_to_its_parent(backend):
    model = ld.LinearModel(A=np.eye(2), C=[[1, 0]], Q=[1, 0], R=[0.1], x0_mean=[0, 0], x0_cov=[1, 1])
    series, filter = (
        ld.simulate(model, 2, 10, create_generator()),
        ld.BootstrapFilter(model, backend=backend, resample_below=0.2),
    )
    history = ld.ParticleHistory(filter, series)
    ld.run_filter(filter, series, create_generator(), collector=history)
    labels, (earlier_rows, later_rows) = history.particles[..., 1], series.pairs  # the second state never changes
    assert_array_equal(
        labels[later_rows], np.take_along_axis(labels[earlier_rows], history.ancestor_indices[later_rows], 1)
    )
    is_resampled = (history.ancestor_indices != np.arange(256)).any(1)
    assert 0 < is_resampled.mean() < 1


def test_progress_counts_every_row():
    series, row_counts = simulate_irregular_series(ld.Lorenz96()), []
    ld.run_filter(ld.ExtendedKalmanFilter(ld.Lorenz96()), series, create_generator(), on_progress=row_counts.append)
    assert sum(row_counts) == len(series)


def test_lorenz_equations():
    x = torch.tensor([1.0, 2, 3, 5, 8]).double()
    assert_allclose(ld.Lorenz96(size=5, forcing=8).drift(x), [-17, 1, 13, 21, -10])
    assert_allclose(ld.Lorenz63().drift(x[:3]), [10, 23, -6])
    for system_class, point in ((ld.Lorenz63, x[:3]), (ld.Lorenz96, x[:4])):
        assert_allclose(system_class(scale=1000).drift(1000 * point), 1000 * system_class().drift(point))


def test_a_filter_and_its_state_can_be_pickled_but_not_mixed():
    filter = ld.ConsistentFilter(ld.Lorenz96())
    state, _ = filter.step(filter.start(create_generator()), [1, 2])
    restored_filter, restored_state = pickle.loads(pickle.dumps((filter, state)))
    assert_array_equal(restored_filter.step(restored_state, [1, 2])[1].mean, filter.step(state, [1, 2])[1].mean)
    with pytest.raises(ld.LatentDriftError, match="from a ConsistentFilter with 256 particles"):
        ld.AdaptiveFilter(ld.Lorenz96()).step(state, [1, 2])


def test_jitter_finds_a_state_that_the_particles_have_lost():
    def create_system(start):
        return ld.Lorenz63(dt=0.01, process_noise=0, sensor_noise=2, observed=None, x0_mean=start, x0_variance=0.01)

    series = ld.simulate(create_system([1.5, -1.5, 25]), 8, 80, create_generator(), observe_every=25)
    actual = ld.run_filter(
        ld.BootstrapFilter(create_system([-8, -8, 27]).float(), particles=400), series, create_generator()
    )
    assert metrics.compute_rmse((actual.mean - series.states)[series.position > 50]) < 1
