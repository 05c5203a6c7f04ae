"""The recursive estimator and the tracker's components, against independent answers."""

import numpy as np
import pytest
import torch
from conftest import create_generator
from hypothesis import given
from hypothesis import strategies as st
from kalman import kalman, random_system, sample
from numpy.testing import assert_allclose, assert_array_equal

import latentdrift as ld
from latentdrift.recursive.autoencoder import Autoencoder, ResidualNoiseEstimator
from latentdrift.recursive.feature_map import compute_jacobian, evaluate_network
from latentdrift.recursive.kalman import BlockModel, NoiseAdaptiveFilter
from latentdrift.recursive.matrices import compute_eigenpairs_above
from latentdrift.recursive.monitors.sensors import NoiseMonitor
from latentdrift.recursive.stability import project_spectrum
from latentdrift.settings.gating import GateSettings
from latentdrift.settings.recursive import AlarmSettings
from latentdrift.systems.switched import SwitchedLinear
from latentdrift.training.recursive.features import compute_row_encoder, initialise_linear_maps


@given(st.integers(1, 200), st.sampled_from([0.97, 1.0]))
def test_recursion_equals_weighted_least_squares(block_length, gamma):
    rng = np.random.default_rng(0)
    features, controls = 5 + rng.normal(size=(200, 3)), rng.normal(size=(200, 2))
    features[77] = np.nan
    estimator = ld.RecursiveEstimator(3, 2, gamma=gamma, ridge=0, epsilon=None)
    for start in range(0, 200, block_length):
        estimator.update(features[start : start + block_length], controls[start : start + block_length])
    rows = np.delete(np.arange(199), [76, 77])
    row_scale = gamma ** (np.arange(len(rows))[::-1, None] / 2)
    regressors = np.column_stack([features[rows], controls[rows], np.ones(len(rows))])
    expected = np.linalg.lstsq(regressors * row_scale, features[rows + 1] * row_scale)[0]
    assert_allclose(estimator.fit().compute_feature_coefficients(), expected[:-1].T, atol=1e-9)


def test_noise_shrinks_transition_unless_corrected(tmp_path):
    rng, states = np.random.default_rng(0), np.zeros((30_000, 2))
    for row in range(1, len(states)):
        states[row] = [0.9, 0.97] * states[row - 1] + np.sqrt([0.19, 0.0591]) * rng.normal(size=2)
    features = states @ np.linalg.qr(rng.normal(size=(5, 2)))[0].T + 0.5 * rng.normal(size=(len(states), 5))
    corrected, uncorrected = ld.RecursiveEstimator(5, gamma=1.0), ld.RecursiveEstimator(5, gamma=1.0)
    corrected.update(features, noise=0.25 * np.eye(5))
    uncorrected.update(features)
    assert (corrected.fit().rank, uncorrected.fit().rank) == (2, 5)
    assert_allclose(np.sort(np.linalg.eigvals(corrected.fit().A)), [0.9, 0.97], atol=0.015)
    assert uncorrected.fit().rho == pytest.approx(0.97 / 1.25, abs=0.03)

    corrected.save(tmp_path / "state")
    restored = ld.RecursiveEstimator.load(tmp_path / "state")
    for estimator in (corrected, restored):
        estimator.update(features[:9], noise=0.25 * np.eye(5))
    assert_array_equal(restored.fit().A, corrected.fit().A)


@given(st.integers(0, 1000), st.integers(1, 6))
def test_projection_changes_only_eigenvalues_outside_radius(seed, size):
    A = np.random.default_rng(seed).normal(size=(size, size)) / size**0.5
    moduli, projected_moduli = (np.sort(np.abs(np.linalg.eigvals(matrix))) for matrix in (A, project_spectrum(A, 0.9)))
    assert_allclose(projected_moduli, np.minimum(moduli, 0.9), atol=1e-6)
    assert_array_equal(project_spectrum(A, 10), A)


@given(st.integers(0, 12), st.sampled_from([1.3, 30.0, 1e4]), st.integers(0, 100))
def test_partial_spectrum_has_every_eigenpair_above_threshold(count, scale, seed):
    rng = np.random.default_rng(seed)
    expected_values = np.sort(np.append(scale * rng.uniform(1, 3, count), rng.uniform(-0.5, 0.5, 64 - count)))[::-1]
    expected_vectors = np.linalg.qr(rng.normal(size=(64, 64)))[0]
    values, vectors = compute_eigenpairs_above(expected_vectors * expected_values @ expected_vectors.T, np.eye(64))
    assert_allclose(values[values > 1], expected_values[:count])
    assert_allclose(np.abs((vectors[:, :count] * expected_vectors[:, :count]).sum(0)), 1)
    if 0 < count <= 8 and scale > 100:
        assert len(values) == count


@pytest.mark.parametrize("hidden_sizes", [[], [8]])
def test_feature_map_equals_torch_network_and_its_autograd_jacobian(hidden_sizes):
    autoencoder, points = Autoencoder(3, 1, 2, 4, hidden_sizes), np.random.default_rng(0).normal(size=(5, 4))
    for weight in autoencoder.requires_grad_(False).parameters():
        weight.normal_(generator=create_generator())
    decode, tensors = autoencoder.decoder.forward_standardised, torch.from_numpy(points)
    decoder = autoencoder.create_feature_map().row_decoder
    assert_allclose(evaluate_network(decoder, points), decode(tensors)[:, :3])
    jacobian = np.broadcast_to(compute_jacobian(decoder, points, np.eye(4)).mT, (5, 3, 4))
    assert_allclose(jacobian, torch.vmap(torch.func.jacrev(decode))(tensors)[:, :3])


def test_residual_underestimates_noise_unless_corrected():
    rows = SwitchedLinear().simulate_with_truth(3000, create_generator()).series.outputs
    autoencoder = Autoencoder(20, 0, 1, 10, [])
    initialise_linear_maps(autoencoder, compute_row_encoder(rows, 10), rows)
    noise = ResidualNoiseEstimator(autoencoder)
    noise.add_windows(
        autoencoder.create_feature_map(), SwitchedLinear().simulate_with_truth(3000, create_generator(1)).series.outputs
    )
    assert noise.raw_variance.mean() < 0.006
    assert noise.corrected_variance.mean() == pytest.approx(0.01, rel=0.1)


def test_noise_monitor_identifies_sensor_despite_shared_process_noise():
    rng, monitor = np.random.default_rng(0), NoiseMonitor(4, AlarmSettings(), innovation_cap=16.0)
    noise_std = np.where(np.arange(3000)[:, None] >= 2000, [0.1, 0.1, 0.4, 0.1], 0.1)
    errors = rng.normal(size=(3000, 1)) + noise_std * rng.normal(size=(3000, 4))
    scores = np.array(
        [
            monitor.score_block(std[0] ** 2, np.zeros(4), monitor.remove_shared_errors(block, np.ones(4)))
            for block, std in zip(np.split(errors, 120), np.split(noise_std, 120), strict=True)
        ]
    )
    assert scores[40:80].max() < 1
    assert np.flatnonzero(scores[80:90].max(0) > 1).tolist() == [2]


@pytest.mark.parametrize("seed", range(3))
def test_block_filter_and_its_residuals_equal_reference_kalman_filter(seed):
    system = random_system(seed, outputs=3)
    system["R"] = np.diag(system["R"].diagonal())
    A, B, C, Q = (system[name] for name in "ABCQ")
    # The block filter starts from the state before the first row.
    initial_mean, initial_covariance = system["x0_mean"], system["x0_cov"]
    system |= {"x0_mean": A @ initial_mean, "x0_cov": A @ initial_covariance @ A.T + Q}
    outputs, inputs = sample(system, 12, seed)
    block_filter = NoiseAdaptiveFilter(3, 0.998, GateSettings()).create_frozen_copy()
    block_filter.variance = system["R"].diagonal().copy()
    forcing = np.vstack([np.zeros(3), inputs[:-1] @ B.T])
    model = BlockModel(A, forcing, Q[None], C.T.copy()[None], np.full((1, 3), 2.0))
    estimate = block_filter.filter_block(initial_mean, initial_covariance, model, outputs + 2)

    mean, variance, predicted, predicted_variance, _ = kalman(system, outputs, inputs)
    assert_allclose(estimate.filtered_mean, mean, atol=1e-10)
    assert_allclose(estimate.final_covariance.diagonal(), variance[-1])
    assert_allclose(estimate.predicted_mean @ C.T, predicted, atol=1e-10)
    assert_allclose((C @ estimate.predicted_covariance * C).sum(-1) + estimate.noise_variance, predicted_variance)

    # Omitting one observation changes the log-likelihood by its leave-one-out log-density.
    for row, sensor in np.argwhere(~np.isnan(outputs))[-6:]:
        rows, reduced_rows = outputs[: row + 1], outputs[: row + 1].copy()
        reduced_rows[row, sensor] = np.nan
        reduced_mean, *_, reduced_log_likelihood = kalman(system, reduced_rows, inputs[: row + 1])
        residual = estimate.residual[row, sensor]
        assert residual == pytest.approx(outputs[row, sensor] - C[sensor] @ reduced_mean[-1])
        total_variance = estimate.estimate_variance[row, sensor] + system["R"][sensor, sensor]
        log_density = -0.5 * (residual**2 / total_variance + np.log(2 * np.pi * total_variance))
        assert log_density == pytest.approx(kalman(system, rows, inputs[: row + 1])[-1] - reduced_log_likelihood)


@pytest.mark.parametrize(
    ("errors", "expected_is_used"),
    [([7, 0], [True, True]), ([90, 90, 0], [False, True, True]), ([1e9] * 4, [False, False, False, True])],
)
def test_block_filter_follows_gate_settings(errors, expected_is_used):
    """The outlier is on the last sensor, and inflates the residuals of the others, which must still be used."""
    block_filter = NoiseAdaptiveFilter(6, 0.998, GateSettings(threshold=8, extreme_factor=100, max_rejection_count=3))
    outputs = np.zeros((len(errors), 6))
    outputs[:, -1] = errors
    prior = np.full((1, 1, 1), 100.0)
    model = BlockModel(np.zeros((1, 1)), np.zeros((len(errors), 1)), prior, np.ones((1, 1, 6)), np.zeros((1, 6)))
    is_used = block_filter.filter_block(np.zeros(1), prior[0], model, outputs).is_used
    assert is_used[:, -1].tolist() == expected_is_used
    assert is_used[~is_used[:, -1], :-1].all()
