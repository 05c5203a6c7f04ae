"""The scale of the states that a perceptron reads, on a log with little excitation."""

from types import SimpleNamespace

import numpy as np
import torch
from numpy.testing import assert_allclose

from latentdrift.ops.network import Network
from latentdrift.training.neural.excitation import compute_excitation_covariance
from latentdrift.training.neural.observer import Observer

GRID = SimpleNamespace(inputs=np.array([[-2.0], [2.0]]))


def build_observer():
    """Two first-order lags with the pole 0.5, whose gains are 10 and 0.1."""
    observer = Observer(Network(3, (), 2), Network(3, (), 1), torch.zeros(2, 1), 1, [False]).requires_grad_(False)
    observer.drift.matrix[:] = torch.tensor([[-0.5, 0, 5], [0, -0.5, 0.05]])
    observer.decoder.matrix[0, :2] = 1
    return observer


def test_covariance_is_that_of_a_lag_under_an_autoregressive_input():
    gains, variance = np.array([10, 0.1]), 4 * (1 - 0.5) / (1 + 0.5) * (1 + 0.5 * 0.9) / (1 - 0.5 * 0.9)
    assert_allclose(compute_excitation_covariance(build_observer(), GRID), variance * np.outer(gains, gains), rtol=1e-5)


def test_shrinking_limits_the_covariance_and_keeps_the_static_gain():
    observer = build_observer()
    observer.shrink_states(compute_excitation_covariance(observer, GRID))
    assert_allclose(torch.linalg.eigvalsh(compute_excitation_covariance(observer, GRID)), [0, 1], atol=1e-5)
    steady_state = torch.linalg.solve(-observer.drift.matrix[:, :2], observer.drift.matrix[:, 2])
    assert_allclose(observer.decoder.matrix[0, :2] @ steady_state, 10.1, rtol=1e-5)
