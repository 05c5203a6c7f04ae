"""The stage runner: Lightning's callbacks and loggers, signals, devices and progress."""

import re
import signal
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import Logger
from tqdm import tqdm

import latentdrift as ld
from latentdrift.settings.training import TrainerSettings
from latentdrift.training import progress, stages
from latentdrift.training.learner import Learner


@pytest.fixture(autouse=True)
def enable_sigint():
    """A shell starts a background job with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


class ScriptedStage(stages.AdamStage):
    """Its validation loss after k epochs is `validation_losses[k]`, and its training loss is the step index."""

    steps_per_epoch = 2

    def __init__(self, validation_losses=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.validation_losses, self.has_validation_data = validation_losses, validation_losses is not None
        self.max_epoch_count = len(validation_losses) - 1 if validation_losses else 3

    def compute_loss(self, random):
        return self.weight - self.weight.detach() + self.progress["steps"]

    def compute_validation_loss(self):
        return float(self.validation_losses[self.progress["steps"] // self.steps_per_epoch])


class MemoryLogger(Logger):
    name, version = "memory", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics | {"step": step})

    def log_hyperparams(self, params):
        pass

    def get_rows(self, *keys):
        return [tuple(row[key] for key in keys) for row in self.rows if keys[-1] in row]


def create_runner(resume_directory=None, callbacks=(), logger=None, **settings):
    settings = TrainerSettings(**{"enable_progress_bar": False} | settings)
    return stages.StageRunner(settings, 0, resume_directory, callbacks=callbacks, logger=logger)


def call_in_epoch(epoch, function):
    """Return a callback that calls `function` before the first step of `epoch`."""
    return LambdaCallback(on_train_epoch_start=lambda trainer, _: trainer.current_epoch == epoch and function())


@pytest.fixture(autouse=True)
def save_every_epoch(monkeypatch, tmp_path):
    monkeypatch.setattr(stages, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def set_sigterm_handler():
    original_handler = signal.getsignal(signal.SIGTERM)
    yield partial(signal.signal, signal.SIGTERM)
    signal.signal(signal.SIGTERM, original_handler)


def test_logger_receives_each_loss_once_with_epochs_counted_across_stages(tmp_path):
    logger = MemoryLogger()
    runner = create_runner(logger=logger)
    for validation_losses in ([9, 8, 7], None, [6, 5]):
        runner.fit("stage", ScriptedStage(validation_losses))
    assert logger.get_rows("epoch", "val/loss") == [(0, 8), (1, 7), (5, 5)]
    assert logger.get_rows("epoch", "train/loss") == list(enumerate([0.5, 2.5, 0.5, 2.5, 4.5, 0.5]))
    assert [step for step, _ in logger.get_rows("step", "train/loss")] == [1, 3, 5, 7, 9, 11]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("hook", "expected_losses"),
    [("on_validation_epoch_end", [8, 7]), ("on_validation_end", [8, 7]), ("on_train_epoch_end", [8, 7, 7, 7, 7])],
)
def test_callback_finds_the_latest_validation_loss(hook, expected_losses):
    losses, runner = [], create_runner()
    runner.callbacks.append(
        LambdaCallback(**{hook: lambda trainer, _: losses.append(trainer.callback_metrics["val/loss"].item())})
    )
    runner.fit("validated", ScriptedStage([9, 8, 7]))
    runner.fit("not validated", ScriptedStage())
    assert losses == expected_losses


@pytest.mark.parametrize("interrupted_epoch", [None, 2, 3, 9])
def test_early_stopping_applies_to_each_validated_stage_and_resumes(tmp_path, interrupted_epoch):
    def train(*callbacks):
        runner = create_runner(tmp_path, [EarlyStopping("val/loss", patience=2), *callbacks])
        runner.fit("a", ScriptedStage([9, 1, 2, 3, 4, 5]))
        runner.fit("b", ScriptedStage())
        runner.fit("c", ScriptedStage([99, 50, 40, 41, 42, 43, 44]))
        return "".join(record["stage"] for record in runner.history)

    if interrupted_epoch:
        with pytest.raises(KeyboardInterrupt):
            train(call_in_epoch(interrupted_epoch, partial(signal.raise_signal, signal.SIGINT)))
    assert train() == "aaabbbcccc"


@pytest.mark.parametrize(
    ("hook", "expected_step_count"),
    [("on_train_epoch_start", 0), ("on_train_batch_start", 1), ("on_validation_end", 2)],
)
def test_callback_can_stop_a_stage(hook, expected_step_count):
    def stop_stage(trainer, *_):
        trainer.should_stop = True

    stage = ScriptedStage([9, 8, 7])
    create_runner(callbacks=[LambdaCallback(**{hook: stop_stage})]).fit("stage", stage)
    assert stage.progress["steps"] == expected_step_count


def test_model_checkpoint_keeps_the_best_epoch_of_each_validated_stage(tmp_path):
    callback = ModelCheckpoint(monitor="val/loss", save_last=True)
    runner, last_stage = create_runner(callbacks=[callback]), ScriptedStage([99, 50, 40, 41])
    for stage in (ScriptedStage([9, 1, 2]), ScriptedStage(), last_stage):
        runner.fit("stage", stage)
    file_names = sorted(path.name for path in (tmp_path / "latentdrift_logs" / "checkpoints").iterdir())
    assert file_names == ["epoch=0-step=2.ckpt", "epoch=6-step=14.ckpt", "last.ckpt"]
    assert torch.load(callback.best_model_path)["state_dict"]["weight"] == last_stage.weight


def test_learning_rate_monitor_reports_the_schedule_and_needs_no_logger():
    logger = MemoryLogger()
    for runner_logger in (None, logger):
        runner = create_runner(callbacks=[LearningRateMonitor()], logger=runner_logger)
        runner.fit("stalled", ScriptedStage([1, 2, 2, 2]))
        runner.fit("improving", ScriptedStage([2, 1]))
    assert logger.get_rows("step", "lr-Adam") == [(0, 0.01), (2, 0.01), (4, 0.005), (6, 0.01)]


def test_lightning_callbacks_run_in_every_kind_of_latent_stage(tmp_path):
    u = np.random.default_rng(0).normal(size=200)
    series = ld.Series.from_arrays(np.convolve(u, 0.7 ** np.arange(20))[:200], u)
    callbacks = [EarlyStopping("val/loss"), ModelCheckpoint(tmp_path / "saved"), LearningRateMonitor()]
    runner = create_runner(callbacks=callbacks, max_steps=2)
    ld.NeuralLearner(runner, hidden=[], latent_size=1).fit(*ld.split(series))
    file_names = sorted(path.name for path in (tmp_path / "saved").iterdir())
    assert file_names == ["epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt"]


def test_callback_state_survives_an_interruption_between_stages(tmp_path):
    class EpochCounter(pl.Callback):
        epoch_count = 0

        def on_train_epoch_end(self, trainer, pl_module):
            self.epoch_count += 1

        def state_dict(self):
            return {"epoch_count": self.epoch_count}

        def load_state_dict(self, state_dict):
            self.epoch_count = state_dict["epoch_count"]

    create_runner(tmp_path, [EpochCounter()]).fit("first", ScriptedStage())
    counter = EpochCounter()
    runner = create_runner(tmp_path, [counter])
    runner.fit("first", ScriptedStage())
    runner.fit("second", ScriptedStage())
    assert counter.epoch_count == 6


@pytest.mark.skipif(sys.platform == "win32", reason="Lightning handles no signals on Windows")
class TestSigterm:
    send_sigterm = call_in_epoch(1, partial(signal.raise_signal, signal.SIGTERM))

    def test_training_continues_if_the_handler_returns_as_that_of_submitit_does(self, set_sigterm_handler):
        received_signals = []
        set_sigterm_handler(lambda number, frame: received_signals.append(number))
        runner = create_runner(callbacks=[self.send_sigterm])
        runner.fit("stage", ScriptedStage())
        assert received_signals == [signal.SIGTERM]
        assert len(runner.history) == 3

    def test_exit_status_of_a_handler_is_preserved(self, set_sigterm_handler):
        set_sigterm_handler(lambda number, frame: sys.exit(-1))  # as submitit exits after it requeues a job
        with pytest.raises(SystemExit, match="-1"):
            create_runner(callbacks=[self.send_sigterm]).fit("stage", ScriptedStage())

    @pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.default_int_handler], ids=["library", "command"])
    def test_training_is_otherwise_interrupted_and_resumable(self, tmp_path, set_sigterm_handler, handler):
        set_sigterm_handler(handler)
        with pytest.raises(KeyboardInterrupt):
            create_runner(tmp_path, [self.send_sigterm]).fit("stage", ScriptedStage())
        logger = MemoryLogger()
        create_runner(tmp_path, logger=logger).fit("stage", ScriptedStage())
        assert logger.get_rows("epoch", "train/loss") == [(1, 2.5), (2, 4.5)]


def test_hpc_checkpoint_in_the_working_directory_is_not_loaded(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "sweep")
    Path("hpc_ckpt_1.ckpt").write_text("from another project")
    assert create_runner().fit("stage", ScriptedStage([9, 8])) == 8


def test_automatic_accelerator_is_never_mps(monkeypatch):
    monkeypatch.setattr("lightning_fabric.accelerators.MPSAccelerator.is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    devices = []
    callback = LambdaCallback(on_train_start=lambda _, stage: devices.append(stage.device.type))
    create_runner(callbacks=[callback], accelerator="auto").fit("stage", ScriptedStage())
    assert devices == ["cpu"]
    with pytest.raises(ld.LatentDriftError, match="'gpu', but no CUDA device"):
        create_runner(accelerator="gpu")


def test_progress_bar_shows_a_total_and_the_remaining_time(monkeypatch, capsys):
    monkeypatch.setattr(progress, "tqdm", lambda **options: tqdm(**options | {"mininterval": 0, "miniters": 1}))
    runner = create_runner(enable_progress_bar=True, patience=1)
    runner.fit("members", ScriptedStage([1, 2, 3, 4]), queued_stage_count=1)  # stops after the first of 3 epochs
    runner.fit("members", ScriptedStage())
    counts = re.findall(r"members:.*?(\d+/\d+) \[\d\d:\d\d<\d\d:\d\d", capsys.readouterr().err)
    assert counts == ["1/6", "2/4", "3/4", "4/4"]


def test_progress_bar_is_erased_before_an_error_is_reported(capsys):
    with pytest.raises(ld.LatentDriftError, match="diverged"):
        create_runner(enable_progress_bar=True).fit("stage", ScriptedStage([np.nan, np.nan]))
    assert re.search(r"0/1.*\r +\r$", capsys.readouterr().err)


def test_elapsed_time_is_summed_over_attempts(tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def advance_clock(*_):
        clock.seconds += 10

    def train(*callbacks):
        runner = create_runner(tmp_path, [LambdaCallback(on_train_epoch_start=advance_clock), *callbacks])
        advance_clock()  # not part of the training
        with runner.measure_time():
            advance_clock()
            runner.fit("stage", ScriptedStage())
        return runner.elapsed_seconds

    with pytest.raises(KeyboardInterrupt):
        train(call_in_epoch(1, partial(signal.raise_signal, signal.SIGINT)))
    assert train() == (10 + 2 * 10) + (10 + 2 * 10)


def test_learner_subclass_receives_its_settings_and_a_runner():
    class CustomLearner(Learner):
        @dataclass
        class Settings:
            final_loss: float = 0.0

        def fit(self, train, validation):
            self.summary = f"loss {self.session.fit('custom', ScriptedStage([9, self.settings.final_loss]))}"

    learner = CustomLearner(create_runner(), final_loss=4)
    learner.fit(None, None)
    assert learner.summary == "loss 4.0"
    assert learner.refit(None) is None
