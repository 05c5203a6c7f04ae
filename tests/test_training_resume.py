"""An interrupted training continues with the same result."""

import json
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
from conftest import create_generator
from numpy.testing import assert_allclose
from torch.testing import assert_close

import latentdrift as ld
from latentdrift.settings.training import TrainerSettings
from latentdrift.training import stages
from latentdrift.training.recursive import designs

# Version 1 wrote each case's stage files when it was interrupted, and `expected.json` without an interruption.
STORED_DIRECTORY = Path(__file__).parent / "stored" / "version-1" / "training"
CASES = {
    "nonlinear": (ld.NeuralLearner, {"latent_size": 1, "members": 1, "hidden": [3], "lags": 4, "horizon": 8}),
    "noise": (ld.NeuralLearner, {"latent_size": 1, "hidden": [], "lags": 4, "horizon": 8}),
    "known": (ld.NeuralLearner, {"hidden": [3], "decoder_hidden": [], "diffusion": "constant"}),
    "recursive": (ld.RecursiveLearner, {"lags": 2, "hidden": 3, "transition": "gradient"}),
}
COMPLETED_EPOCH_COUNTS = {"nonlinear": 4, "noise": 4, "known": 1, "recursive": 1}


class EpochRecorder(pl.Callback):
    def __init__(self, interrupted_epoch=None):
        self.interrupted_epoch, self.epochs = interrupted_epoch, []

    def on_train_epoch_end(self, trainer, pl_module):
        if trainer.current_epoch == self.interrupted_epoch:
            raise KeyboardInterrupt
        self.epochs.append(trainer.current_epoch)


def read_series(case):
    log = pd.read_csv(STORED_DIRECTORY / "log.csv")
    return ld.Series.from_arrays(log["y"], log["u"], log["x"] if case == "known" else None)


def train_model(case, resume_directory, callback, series=None):
    settings = TrainerSettings(enable_progress_bar=False, max_epochs=3, batch_size=32)
    runner = stages.StageRunner(settings, 0, resume_directory, callbacks=[callback])
    learner_class, model_settings = CASES[case]
    return learner_class(runner, **model_settings).fit(*ld.split(series or read_series(case))), runner.history


@pytest.mark.parametrize("case", ["nonlinear", "known", "recursive"])
def test_resumed_training_equals_uninterrupted_training(tmp_path, monkeypatch, case):
    expected_model, expected_history = train_model(case, None, EpochRecorder())
    monkeypatch.setattr(stages, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    interrupted_epoch = COMPLETED_EPOCH_COUNTS[case]
    with pytest.raises(KeyboardInterrupt):
        train_model(case, tmp_path, EpochRecorder(interrupted_epoch))
    recorder = EpochRecorder()
    model, history = train_model(case, tmp_path, recorder)
    assert recorder.epochs == list(range(interrupted_epoch, len(expected_history)))
    assert history == expected_history
    assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["nonlinear", "noise"])
def test_latent_training_continues_from_version_1_stage_files(tmp_path, case):
    """The stored epochs are kept. The later ones follow the current method, so they differ from version 1."""
    expected, stored_count = (
        json.loads((STORED_DIRECTORY / "expected.json").read_text())[case],
        COMPLETED_EPOCH_COUNTS[case],
    )
    recorder = EpochRecorder()
    model, history = train_model(case, shutil.copytree(STORED_DIRECTORY / case, tmp_path / case), recorder)
    assert recorder.epochs == list(range(stored_count, len(history)))
    assert history[:stored_count] == expected["history"][:stored_count]
    estimate = ld.run_filter(ld.ExtendedKalmanFilter(model), read_series(case), create_generator())
    assert_allclose(estimate.predicted[-5:, 0], expected["predicted"], atol=0.1 * min(expected["predicted_std"]))


def test_version_1_stage_of_another_problem_is_retrained(tmp_path, caplog):
    log = read_series("noise")
    series = ld.Series.from_arrays(-log.outputs, log.inputs)
    _, expected_history = train_model("noise", None, EpochRecorder(), series)
    _, history = train_model(
        "noise", shutil.copytree(STORED_DIRECTORY / "noise", tmp_path / "noise"), EpochRecorder(), series
    )
    assert caplog.text.count("are retrained") == 1
    assert history == expected_history


@pytest.mark.parametrize("case", ["known", "recursive"])
def test_training_resumes_from_version_1_stage_files(tmp_path, monkeypatch, case):
    # Version 1 initialised the tracker of the trained features from every row, and left the fixed gain uncorrected.
    monkeypatch.setattr("latentdrift.training.recursive.compute_input_correction", lambda *_: 0.0)
    monkeypatch.setattr(designs, "TrackerConfig", partial(designs.TrackerConfig, skips_unsettled_rows=False))
    expected = json.loads((STORED_DIRECTORY / "expected.json").read_text())[case]
    recorder = EpochRecorder()
    model, history = train_model(case, shutil.copytree(STORED_DIRECTORY / case, tmp_path / case), recorder)
    assert recorder.epochs == list(range(COMPLETED_EPOCH_COUNTS[case], len(expected["history"])))
    assert history == [pytest.approx(record, abs=1e-3) for record in expected["history"]]
    estimate = ld.run_filter(ld.ExtendedKalmanFilter(model), read_series(case), create_generator())
    assert_allclose(estimate.predicted[-5:, 0], expected["predicted"], atol=1e-4)
    assert_allclose(estimate.predicted_std[-5:, 0], expected["predicted_std"], rtol=1e-3)
