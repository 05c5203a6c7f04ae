"""The accuracy of the learned models, and the mathematics of each training step."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import create_generator, simulate_plant_log
from kalman import kalman, random_system, sample
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from torch.testing import assert_close

import latentdrift as ld
from latentdrift.data.scaling import Scaling, compute_scaling
from latentdrift.evaluation import metrics
from latentdrift.filters.kalman import SquareRootGaussian, propagate_covariance, update_gaussian
from latentdrift.models.arx import Arx
from latentdrift.ops.causality import Signals, detect_feedback
from latentdrift.ops.network import Network
from latentdrift.ops.regression import fit_ridge_regression
from latentdrift.settings.training import TrainerSettings
from latentdrift.training.dataset import compute_noise_floor, detect_saturation_levels
from latentdrift.training.neural.noise import LinearisedTrajectory, compute_negative_log_likelihood
from latentdrift.training.neural.observer import Observer
from latentdrift.training.stages import StageRunner
from latentdrift.training.windows import Grid, Windows


def create_runner(**settings):
    return StageRunner(TrainerSettings(enable_progress_bar=False, **settings))


def test_known_states_recover_the_noise_and_filter_like_the_true_system():
    system = ld.Lorenz96(observed=[1, 3])
    model = ld.NeuralLearner(create_runner()).fit(*ld.split(ld.simulate(system, 40, 400, create_generator())))
    assert_allclose(model.process_variance, 1, rtol=0.1)
    assert_allclose(model.sensor_noise(), 0.01, rtol=0.1)
    test_series = ld.simulate(system, 16, 300, create_generator(1))

    def compute_state_rmse(model):
        estimate = ld.run_filter(ld.ConsistentFilter(model.float()), test_series, create_generator())
        return metrics.compute_rmse((estimate.mean - test_series.states)[test_series.position >= 50])

    assert compute_state_rmse(model) < 1.1 * compute_state_rmse(system)


class HeteroscedasticModel(ld.StateSpaceModel):
    def transition(self, x, u, dt):
        return ld.Gaussian(0.8 * x, 0.3 * torch.exp(1.5 * torch.tanh(x)))

    def decode(self, x, u):
        return torch.sin(x)

    def sensor_noise(self):
        return torch.tensor([0.01])

    def prior(self):
        return ld.Gaussian(torch.zeros(1), torch.ones(1))


def test_nonlinear_decoder_and_state_dependent_diffusion_are_recovered():
    system = HeteroscedasticModel()
    series = ld.simulate(system, 10, 1000, create_generator())
    model = ld.NeuralLearner(create_runner(max_epochs=10)).fit(*ld.split(series))
    x, u, dt = torch.linspace(-1, 1.5, 6).double().reshape(1, -1, 1), torch.empty(1, 1, 0), torch.ones(1, 1, 1)
    assert_close(model.decode(x, u), torch.sin(x), atol=0.05, rtol=0)
    assert_close(model.transition(x, u, dt).variance, system.transition(x, u, dt).variance, rtol=0.25, atol=0)


def test_latent_model_predicts_like_the_kalman_filter_with_missing_observations():
    system = random_system(4, states=2)
    series = ld.Series.from_arrays(*sample(system, 3000, 0))
    model = ld.NeuralLearner(create_runner(), members=1).fit(*ld.split(series))
    y, u = sample(system, 600, 1)
    particle_filter = ld.ConsistentFilter(model, particles=1000)
    estimate = ld.run_filter(particle_filter, ld.Series.from_arrays(y, u), create_generator())
    assert metrics.compute_rmse(estimate.predicted - y) < 1.04 * metrics.compute_rmse(kalman(system, y, u)[2] - y)
    assert 0.86 < metrics.compute_band_coverage(y, estimate.predicted, estimate.predicted_std) < 0.94


def test_nonlinear_model_outperforms_the_linear_baseline(plant):
    assert plant.metrics["val/free_run_rmse"] < 0.5 * plant.metrics["val/linear_free_run_rmse"]
    assert 0.8 < plant.metrics["val/coverage"] < 0.98


@pytest.mark.parametrize(("decoder_hidden", "activation"), [([], "silu"), ([3], "silu"), ([3], "tanh")])
def test_compiled_rollout_and_jacobian_match_autograd(decoder_hidden, activation):
    generator, saturation_levels = create_generator(), torch.tensor([[-9, -9], [0.3, 9]])
    drift, decoder = Network(3, [4, 3], 2, activation), Network(3, decoder_hidden, 2, activation)
    observer = Observer(drift, decoder, saturation_levels, 3, [bool(decoder_hidden)])
    with torch.no_grad():
        for parameter in observer.parameters():
            parameter.copy_(0.3 * torch.randn(parameter.shape, generator=generator))
    mask = (torch.rand(7, 2, 2, generator=generator) > 0.2).float()
    windows = Windows(
        outputs=torch.randn(7, 2, 2, generator=generator).clamp(*saturation_levels) * mask,
        observation_mask=mask,
        inputs=torch.randn(7, 2, 1, generator=generator),
        step_ratios=0.5 + torch.rand(7, 2, 1, generator=generator),
    )
    rollout = observer(windows)
    with torch.no_grad():
        assert_close(observer(windows), rollout)
    expected_rows = []
    for error in rollout.errors.flatten():
        gradients = torch.autograd.grad(-error, list(observer.parameters()), retain_graph=True)
        expected_rows.append(observer.flatten_parameters(dict(zip(observer.parameters(), gradients, strict=True))))
    jacobian = observer.compute_jacobian(windows, rollout).flatten(0, 2)
    assert_close(jacobian, torch.stack(expected_rows), atol=1e-5, rtol=1e-4)


def test_dry_friction_on_an_integrator_is_learned():
    def simulate_axis(row_count, seed):
        """A position loop, whose reference moves at a new speed every 100 rows."""
        speeds = np.random.default_rng(seed).uniform(0.3, 1, row_count // 100) * np.resize([1, -1], row_count // 100)
        position, velocity, rows = 0.0, 0.0, []
        for reference in 0.01 * speeds.repeat(100).cumsum():
            force = 40 * (reference - position) - 8 * velocity
            rows.append((position, force))
            position += 0.01 * velocity
            velocity += 0.01 * (force - 2 * velocity - np.tanh(velocity / 0.05) + 0.2)
        return ld.Series.from_arrays(*np.transpose(rows))

    learner = ld.NeuralLearner(create_runner(), latent_size=2, members=1, horizon=64, diffusion="constant")
    model, test_series = learner.fit(*ld.split(simulate_axis(3000, 0))), simulate_axis(600, 1)
    predicted = ld.forecast(ld.ConsistentFilter(model), test_series, 50, create_generator(), band=False).predicted
    assert metrics.compute_rmse((predicted - test_series.outputs)[50:]) < 0.05 * test_series.outputs.std()


def test_smooth_open_loop_input_is_not_taken_for_feedback():
    random, harmonics = np.random.default_rng(0), np.arange(1, 41)
    phases = np.outer(np.arange(800), 2 * np.pi * harmonics / 1024) + random.uniform(0, 7, 40)
    u = np.sin(phases) @ (1 / (1 + (harmonics / 8) ** 2))
    series = ld.Series.from_arrays(lfilter([0, 0.001], [1, -1.94, 0.941], u) + random.normal(0, 0.002, 800), u)
    assert not detect_feedback(Signals.build_from_series(series)).is_controlled.any()


def test_noise_likelihood_and_its_gradient_equal_those_of_the_square_root_kalman_filter():
    generator, length, burn_in_row_count = create_generator(), 20, 8

    def draw_normal(*shape):
        return torch.randn(length, 5, *shape, generator=generator, dtype=torch.float64)

    mask = (draw_normal(2) > -0.5).double()
    trajectory = LinearisedTrajectory(
        points=draw_normal(3),
        A=0.4 * draw_normal(3, 3),
        C=draw_normal(2, 3) * mask[..., None],
        corrections=draw_normal(3),
        errors=draw_normal(2) * mask,
        observation_mask=mask,
        step_ratios=1 + 0.1 * draw_normal(1),
        input_noise_factors=draw_normal(3, 2),
    )
    variances = torch.tensor([0.5, 1, 2, 0.3, 0.7], dtype=torch.float64, requires_grad=True)
    Q, R = torch.diag(variances[:3]), variances[3:]

    mean, covariance = torch.zeros(5, 1, 3).double(), 10 * Q * trajectory.step_ratios[0, :, None, None]
    log_likelihoods = []
    for index in range(length):
        row = LinearisedTrajectory(*(values[index, :, None] for values in trajectory))
        prior = SquareRootGaussian(mean, torch.linalg.cholesky(covariance))
        innovation = row.errors - (row.C @ mean[..., None])[..., 0]
        posterior, log_likelihood = update_gaussian(prior, innovation, row.C, R[None, None], row.observation_mask > 0)
        log_likelihoods.append(log_likelihood.sum())
        mean = (row.A @ posterior.mean[..., None])[..., 0] - row.corrections
        process_covariance = Q * row.step_ratios[..., None] + row.input_noise_factors @ row.input_noise_factors.mT
        covariance = propagate_covariance(posterior.cholesky_factor, row.A, process_covariance)
    expected = -sum(log_likelihoods[burn_in_row_count:]) / mask[burn_in_row_count:].sum() - np.log(2 * np.pi) / 2

    loss = compute_negative_log_likelihood(trajectory, Q, R)
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, variances, retain_graph=True), torch.autograd.grad(expected, variances))


@pytest.mark.parametrize(
    ("trajectory_count", "expected_rows"),
    [(1, np.r_[40:50]), (3, np.r_[40:50, 90:100, 140:150]), (10, np.r_[400:500])],
    ids=["end of one", "end of each", "trajectories 8 and 9"],
)
def test_split_holds_out_the_last_fifth(trajectory_count, expected_rows):
    train, validation = ld.split(ld.Series.from_arrays(np.zeros((trajectory_count, 50, 1))))
    assert_array_equal(validation.row_numbers, expected_rows)
    assert_array_equal(train.row_numbers, np.setdiff1d(np.arange(50 * trajectory_count), expected_rows))


def test_grid_expands_short_gaps_and_splits_at_long_ones():
    series = ld.Series.from_arrays([1, 2, 3, 4, 5], [10, 20, np.nan, 40, 50], dt=[np.nan, 1, 3.3, 51, 1])
    identity_scaling = Scaling(np.zeros(1), np.ones(1))
    grid = Grid.build_from_series(series, 1.0, identity_scaling, identity_scaling)
    assert_array_equal(grid.outputs[:, 0], [1, 2, np.nan, np.nan, 3, 4, 5])
    assert_array_equal(grid.inputs[:, 0], [10, 20, 20, 20, 20, 40, 50])
    assert_allclose(grid.step_ratios, [1, 1.1, 1.1, 1.1, 1, 1, 1])
    assert_array_equal(grid.segment_starts, [0, 5])


def test_quantisation_and_saturation_are_detected():
    wave, decay = np.sin(np.arange(2000) / 17), np.round(np.exp(-np.arange(2000) / 100), 3)
    assert_allclose(compute_noise_floor(np.round(wave * 4)[:, None] / 4, np.ones(1)), 0.25**2 / 12)
    levels = detect_saturation_levels(np.column_stack([wave.clip(max=0.8), wave.clip(min=-0.7), decay]))
    assert_array_equal(levels, [[-np.inf, -0.7, -np.inf], [0.8, np.inf, np.inf]])


def test_scaling_of_varying_constant_and_empty_columns():
    values = np.array([[1, -3, 0, np.nan], [5, -3, 0, np.nan], [np.nan, -3, 0, np.nan]])
    assert_array_equal(compute_scaling(values), [[3, -3, 0, 0], [2, 3, 1, 1]])
    with pytest.raises(ld.LatentDriftError, match="'d' has no value"):
        Scaling.build_from_columns(values, list("abcd"))


def test_ridge_regression_equals_augmented_least_squares():
    regressors, targets = np.split(np.random.default_rng(0).normal(size=(20, 5)), [3], axis=1)
    expected, *_ = np.linalg.lstsq(np.vstack([regressors, 2 * np.eye(3)]), np.pad(targets, ((0, 3), (0, 0))))
    assert_allclose(fit_ridge_regression(regressors, targets, ridge=2**2 / 20), expected.T)


def test_arx_recovers_a_noise_free_system_with_a_constant_input():
    u, y = np.random.default_rng(0).normal(size=200), np.zeros(200)
    for row in range(2, 200):
        y[row] = 1.2 * y[row - 1] - 0.5 * y[row - 2] + u[row - 1] + 3
    series = ld.Series.from_arrays(y, np.column_stack([u, np.full(200, 0.1)]))
    assert_allclose(Arx.fit(series, 2).predict(series, warmup=5)[5:, 0], y[5:], atol=1e-5)


def test_input_that_was_constant_in_training_may_not_change(run, run_failing_cli, tmp_path):
    log = simulate_plant_log(300, 0).assign(valve=2.0)
    log.to_csv(tmp_path / "log.csv", index=False)
    pd.concat([log[:7], log[7:].assign(valve=3.0)]).to_csv(tmp_path / "new.csv", index=False)
    training_run = run(
        "data=file", f"data.path={tmp_path}/log.csv", "data.inputs=[u,valve]", "model.hidden=[]", "trainer.max_epochs=1"
    )
    assert "'valve' was always 2" in run_failing_cli(
        "task=filter", f"ckpt_path={training_run}", "data=file", f"data.path={tmp_path}/new.csv"
    )
