"""Known states that are angles."""

import math

import numpy as np
import pytest
import torch

import latentdrift as ld
from latentdrift.ops.network import Network
from latentdrift.systems.pendulums import Pendulum
from latentdrift.training.neural.periodic import propose_periods


@pytest.mark.parametrize(
    ("scale", "compute_rate", "expected_periods"),
    [
        (300, np.sin, [2 * math.pi, 0]),
        (900, lambda angle: np.cos(np.radians(angle)), [360, 0]),
        (3, np.sin, []),  # less than one turn
        (300, lambda state: state / 100, []),
        (20, lambda state: (state / 10) ** 3, []),
    ],
)
def test_period_is_proposed_only_for_an_angle(scale, compute_rate, expected_periods):
    generator = np.random.default_rng(0)
    states, inputs = generator.uniform(-1, 1, (1000, 2)) * [scale, 10], generator.standard_normal((1000, 1))
    rates = np.column_stack([states[:, 1], compute_rate(states[:, 0]) + inputs[:, 0] + generator.normal(0, 0.1, 1000)])
    rates[::40] = np.nan
    assert propose_periods(states, inputs, rates) == expected_periods


def test_network_repeats_only_in_its_periodic_input():
    network = Network(2, [], 1, periods=[360.0]).requires_grad_(False)
    network.matrix.fill_(1)
    assert network(torch.tensor([[10.0, 0], [730, 0], [-10, 360]])).ravel().tolist() == [10, 10, 350]


def test_pendulum_is_learned_for_turns_that_its_log_never_reaches(run):
    overrides = "data.trajectories=10", "data.steps=200", "model.hidden=[16]", "model.diffusion=constant"
    job = run("task=train", "data=pendulum", *overrides, "trainer.max_epochs=3", "trainer.learning_rate=0.02")
    x = torch.stack([200 * math.pi + torch.linspace(-3, 3, 50), torch.zeros(50)], -1).double()[None]
    arguments = x, x.new_zeros(1, 1, 1), x.new_full((1, 1, 1), 0.05)
    errors = ld.Checkpoint.load(job.path).model.transition(*arguments).mean - Pendulum().advance_state(*arguments)
    assert errors.abs().mean() < 0.05  # gravity changes the rate by up to 0.75
