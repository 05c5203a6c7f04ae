"""Whether a nonlinear model replaces the linear one on a short log with a slow load disturbance."""

import numpy as np
import pytest
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.settings.training import TrainerSettings
from latentdrift.training.stages import StageRunner


def simulate_disturbed_lag(input_curvature: float) -> ld.Series:
    random = np.random.default_rng(0)
    inputs = random.uniform(-1, 1, 150).repeat(4)
    disturbances = lfilter([0.06], [1, -0.98], random.normal(size=len(inputs)))
    outputs = lfilter([0, 0.2], [1, -0.8], inputs + input_curvature * inputs**2 + disturbances)
    return ld.Series.from_arrays(outputs + random.normal(0, 0.02, len(inputs)), inputs, dt=1.0)


@pytest.mark.parametrize("input_curvature", [0.0, 0.4])
def test_perceptron_is_kept_only_if_the_plant_is_nonlinear(input_curvature):
    runner = StageRunner(TrainerSettings(max_epochs=3, enable_progress_bar=False))
    learner = ld.NeuralLearner(runner, latent_size=1, members=2, lags=8, horizon=32)
    model = learner.fit(*ld.split(simulate_disturbed_lag(input_curvature)))
    assert bool(model.drift.hidden) == (input_curvature > 0)
