"""The refit of an integrating plant on a long log."""

import numpy as np
import pytest
import torch

import latentdrift as ld
from latentdrift.settings.training import NeuralSettings, TrainerSettings
from latentdrift.training.neural.drift_calibration import build_drift_objective
from latentdrift.training.neural.latent_data import LatentTrainingData, Units
from latentdrift.training.neural.multistart import MultistartFit
from latentdrift.training.neural.nonlinear import Hyperparameters, NonlinearFitter
from latentdrift.training.neural.structure import propose_input_structures
from latentdrift.training.stages import StageRunner


@torch.no_grad()
def test_refit_sets_only_the_bias_to_the_mean_disturbance_of_all_rows():
    inputs = np.random.default_rng(0).normal(size=6000)
    disturbances = np.where(np.arange(6000) < 4800, 0.01, 0.06)  # the step is in the last fifth
    series = ld.Series.from_arrays(np.append(0, np.cumsum(inputs + disturbances)[:-1]), inputs)
    settings = NeuralSettings(horizon=64, feedthrough=False, input_delay=0)
    structure = propose_input_structures(series, series, settings)[0]
    data = LatentTrainingData(series, Units.build_from_series(series), structure, 0)
    runner = StageRunner(TrainerSettings(enable_progress_bar=False))
    fitter = NonlinearFitter(data, data.build_objective(settings, data.grid), settings, runner)

    output_std, observer = data.output_scaling.scale[0], fitter.build_observer(1)  # an exact integrator without a bias
    observer.drift.matrix[0, 1] = data.input_scaling.scale[0] / output_std
    observer.decoder.matrix[0, 0] = observer.gain[0, 0] = observer.initial_state_matrix[0, 0] = 1
    fit = MultistartFit(observer, fitter.objective, build_drift_objective(fitter, observer))
    refitted = fitter.fit_without_validation(Hyperparameters(1, multistart_fit=fit))

    estimated_disturbance = refitted.drift.bias.item() * output_std - data.input_scaling.mean[0]
    assert estimated_disturbance == pytest.approx(disturbances.mean(), rel=0.1)
    torch.testing.assert_close(refitted.drift.matrix, observer.drift.matrix)
    assert observer.drift.bias.item() == 0
