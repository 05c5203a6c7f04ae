import numpy as np
import pandas as pd
import pytest
import torch
from conftest import create_generator
from kalman import kalman, random_system, sample
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import norm, poisson

import latentdrift as ld
from latentdrift.fitting.coordinates import Coordinates

SCALAR_SYSTEM = {
    name: np.array(value)
    for name, value in {"A": [[-0.8]], "B": [[2.0]], "C": [[1.0]], "Q": [[1.0]], "R": [[0.5]]}.items()
} | {"x0_mean": np.zeros(1), "x0_cov": np.zeros((1, 1))}
SCALAR_SERIES = ld.Series.from_arrays(*sample(SCALAR_SYSTEM, 100, 0))


def fit_scalar_system(names, bounds=None, **starts):
    model = ld.LinearModel(**SCALAR_SYSTEM | starts)
    return ld.fit_parameters(model, SCALAR_SERIES, names, create_generator(), bounds=bounds)


class Level(ld.StateSpaceModel):
    """A constant that is known exactly, so that the observations are independent."""

    pure = True

    def __init__(self, level=1.0, noise_std=1.0):
        super().__init__()
        self.level = torch.nn.Parameter(torch.tensor(level))
        self.register_buffer("noise_std", torch.tensor(noise_std))
        self.register_buffer("unused", torch.tensor(1.0))

    def transition(self, x, u, dt):
        return ld.Gaussian(x, 1e-20 + 0 * self.level[None])

    def decode(self, x, u):
        return x

    def sensor_noise(self):
        return self.noise_std[None] ** 2

    def prior(self):
        return ld.Gaussian(self.level[None], 0 * self.level[None])


def test_estimates_and_standard_errors_equal_the_closed_form():
    y, model = np.random.default_rng(0).normal(-300, 20, (3, 20, 1)), Level()
    fit = ld.fit_parameters(model, ld.Series.from_arrays(y), ["level", "noise_std", "unused"], create_generator())
    assert_allclose([fit.estimates["level"], fit.estimates["noise_std"]], [y.mean(), y.std()], rtol=1e-3)
    assert_allclose([fit.std_errors["level"], fit.std_errors["noise_std"]], y.std() / np.sqrt([60, 120]), rtol=1e-2)
    assert fit.log_likelihood == pytest.approx(norm.logpdf(y, y.mean(), y.std()).sum())
    assert fit.unidentifiable == [["unused"]]
    assert (model.level.item(), fit.model.level.item()) == (1, pytest.approx(y.mean(), rel=1e-3))


def test_a_poor_start_reaches_the_maximum_of_the_textbook_likelihood():
    def compute_log_likelihood(values):
        return kalman(SCALAR_SYSTEM | values, SCALAR_SERIES.outputs, SCALAR_SERIES.inputs)[-1]

    fit = fit_scalar_system(["A", "B", "Q", "R"], A=[[0.5]], B=[[200]], Q=[100], R=[0.005])
    assert fit.log_likelihood == pytest.approx(compute_log_likelihood(fit.estimates))
    for name, estimate in fit.estimates.items():
        for offset in (-0.1 * fit.std_errors[name], 0.1 * fit.std_errors[name]):
            assert compute_log_likelihood(fit.estimates | {name: estimate + offset}) < fit.log_likelihood
    assert fit.estimates["A"] == pytest.approx(-0.8, abs=0.1)
    assert not fit.warnings


@pytest.mark.parametrize(("process_factor", "sensor_factor"), [(100, 0.01), (0.01, 100)])
def test_nile_gives_the_published_values(data_directory, process_factor, sensor_factor):
    series = ld.Series.from_arrays(pd.read_csv(data_directory / "nile" / "nile.csv").iloc[:, -1])
    noise = {"Q": [1469.1 * process_factor], "R": [15099 * sensor_factor]}
    model = ld.LinearModel(A=[[1]], C=[[1]], x0_mean=[0], x0_cov=[1e7], **noise)
    fit = ld.fit_parameters(model, series, ["Q", "R"], create_generator())
    assert_allclose([entry.estimate for entry in fit.entries], [1469.1, 15099], rtol=0.01)


def test_parameters_that_only_matter_together_are_named():
    fit = fit_scalar_system(["A", "B", "C", "Q", "R"])
    assert fit.unidentifiable == [["B[0,0]", "C[0,0]", "Q[0,0]"]]
    assert np.isinf(fit.std_errors["B"]).all()
    assert_allclose(fit.std_errors["A"], fit_scalar_system(["A", "B", "Q", "R"]).std_errors["A"], rtol=0.02)


def test_an_active_bound_is_respected_and_reported():
    fit = fit_scalar_system(["B", "R"], {"B": [3, None], "R[0,0]": [0.01, 100]})
    assert 3 <= fit.estimates["B"].item() < 3.001
    assert fit.at_bound == ["B[0,0]"]


@pytest.mark.parametrize(
    ("names", "bounds", "message"),
    [
        ([], None, "list the parameters"),
        (["mass"], None, "are A, C, x0_mean, B, Q, R, x0_cov"),
        (["A[0,1]"], None, r"has shape \[1, 1\]"),
        (["A"], {"Q": [0, 1]}, "not among the parameters"),
        (["A"], {"A": 1}, r"expected \[lower, upper\]"),
        (["Q"], {"Q": [None, -1]}, "leave no values"),
    ],
)
def test_bad_requests_are_rejected(names, bounds, message):
    with pytest.raises(ld.LatentDriftError, match=message):
        fit_scalar_system(names, bounds)


@torch.no_grad()
def test_any_coordinates_give_a_covariance_with_the_same_zeros():
    system = random_system(0) | {"x0_cov": np.diag([1.0, 0, 2])}
    system["Q"][0, 1] += 1e-15  # symmetric up to rounding
    coordinates = Coordinates(ld.LinearModel(**system), ["Q", "x0_cov"], {})
    assert_allclose(coordinates.build_tensors(coordinates.start[None])["Q"][0], system["Q"])
    tensors = coordinates.build_tensors(np.random.default_rng(0).normal(0, 2, (50, 8)))
    assert (np.linalg.eigvalsh(tensors["Q"]) > 0).all()
    assert ((tensors["x0_cov"] != 0) == (system["x0_cov"] != 0)).all()


class Counts(ld.StateSpaceModel):
    pure = discrete = True

    def __init__(self, rho, variance):
        super().__init__()
        self.register_buffer("rho", torch.tensor([rho]))
        self.register_buffer("variance", torch.tensor([variance]))

    def transition(self, x, u, dt):
        return ld.Gaussian(self.rho * x, self.variance)

    def decode(self, x, u):
        return x.exp()

    def get_observation_distribution(self, x, u):
        return torch.distributions.Poisson(self.decode(x, u))

    def sensor_noise(self):
        return torch.ones_like(self.rho)

    def prior(self):
        return ld.Gaussian(0 * self.rho, torch.ones_like(self.rho))


@pytest.mark.parametrize("value", [-1.0, 2.5])
def test_an_observation_outside_the_support_is_rejected(value):
    series = ld.Series.from_arrays(np.array([[3.0], [np.nan], [value]]))
    with pytest.raises(ld.LatentDriftError, match=f"row 2, .*: {value:g} is outside the support"):
        ld.fit_parameters(Counts(0.5, 0.1), series, ["rho"], create_generator())


def test_a_count_model_reaches_the_maximum_of_a_grid_filter():
    series, grid = ld.simulate(Counts(0.8, 0.4), 1, 80, create_generator()), np.linspace(-6, 6, 120)
    likelihoods = poisson.pmf(series.outputs, np.exp(grid))

    def compute_deviance(values):
        transition = norm.pdf(grid, values[0] * grid[:, None], np.sqrt(abs(values[1])))
        density, total = norm.pdf(grid), 0
        for likelihood in likelihoods:
            evidence = density @ likelihood * (grid[1] - grid[0])
            density = density * likelihood / evidence @ transition * (grid[1] - grid[0])
            total -= np.log(evidence)
        return total

    fit = ld.fit_parameters(Counts(0.1, 10.0), series, ["rho", "variance"], create_generator())
    minimum = minimize(compute_deviance, [0.8, 0.4])
    assert compute_deviance([entry.estimate for entry in fit.entries]) < minimum.fun + 0.2
    assert_allclose([entry.std_error for entry in fit.entries], np.sqrt(minimum.hess_inv.diagonal()), rtol=0.4)


def test_a_fitted_system_keeps_its_constants_in_a_checkpoint(run):
    data = run("task=simulate", "data=lorenz96", "data.forcing=9", "data.trajectories=2", "data.steps=40")
    start = run("task=simulate", "data=lorenz96", "data.trajectories=1", "data.steps=2")
    log_overrides = "data=file", f"data.path={data}/data.csv"
    fitted = run("task=fit", f"ckpt_path={start}", *log_overrides, "task.parameters=[forcing]", "filter=ekf")
    (row,) = fitted.table("parameters.csv").itertuples()
    assert (row.name, row.estimate) == ("forcing", pytest.approx(9, abs=3 * row.std_error))
    assert ld.Checkpoint.load(fitted.path).model.settings.forcing == pytest.approx(row.estimate)


def test_other_tasks_take_a_users_fitted_model(run, tmp_path):
    levels = np.random.default_rng(0).normal(7, 2, 30)
    pd.DataFrame({"time": np.arange(30), "height": levels}).to_csv(tmp_path / "log.csv", index=False)
    overrides = "model=known", "data=file", f"data.path={tmp_path}/log.csv"
    model_overrides = "+model._target_=test_fitting.Level", "+model.noise_std=5.0"
    fitted = run("task=fit", *overrides, *model_overrides, "task.parameters=[level]", "task.bounds={level:[0,null]}")
    fitted = run("task=fit", *overrides[1:], f"ckpt_path={fitted}", "task.parameters=[noise_std]")
    table = run("task=smooth", *overrides[1:], f"ckpt_path={fitted}", "filter=ekf", "task.lag=2").table("smoothed.csv")
    assert list(table)[:5] == ["time", "x0", "x0_std", "height_smoothed", "height_smoothed_std"]
    assert_allclose(table["height_smoothed"], levels.mean(), rtol=1e-3)
