"""An actuator's dead zone and saturation, identified from a long log."""

import numpy as np
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.settings.training import NeuralSettings, TrainerSettings
from latentdrift.training.neural.latent_data import LatentTrainingData, Units
from latentdrift.training.neural.linear import fit_linear
from latentdrift.training.neural.nonlinear import NonlinearFitter
from latentdrift.training.neural.structure import propose_input_structures
from latentdrift.training.stages import StageRunner

NOISE_STD = 0.01


def simulate_actuator(row_count: int, seed: int) -> ld.Series:
    random = np.random.default_rng(seed)
    inputs = random.uniform(-2, 2, row_count)
    forces = np.sign(inputs) * np.clip(np.abs(inputs) - 0.5, 0, 1) ** 0.5
    return ld.Series.from_arrays(lfilter([0, 0.3], [1, -0.8], forces) + random.normal(0, NOISE_STD, row_count), inputs)


def test_free_run_error_is_near_the_sensor_noise():
    train, validation = ld.split(simulate_actuator(6500, 0))
    settings = NeuralSettings(latent_size=1, horizon=16, lags=8)
    structure = propose_input_structures(train, validation, settings)[0]
    data = LatentTrainingData(train, Units.build_from_series(train), structure, 0)
    grid, runner = data.build_grid(validation), StageRunner(TrainerSettings(enable_progress_bar=False, max_epochs=6))
    fitter = NonlinearFitter(data, data.build_objective(settings, grid), settings, runner)
    observer = fitter.fit_candidates(fit_linear(fitter, 1, grid), grid, is_provisional=False)[0].observer

    windows = data.build_grid(simulate_actuator(500, 1)).extract_windows(np.array([0]), 500)
    errors = observer(windows).errors[50:].detach().numpy() * data.output_scaling.scale
    assert np.sqrt(np.mean(errors**2)) < 2.5 * NOISE_STD
