"""Run the stages of a training under Lightning, with early stopping, a history and exact resuming."""

import copy
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast, override

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.core.optimizer import LightningOptimizer
from pytorch_lightning.loggers import Logger
from torch import Tensor

from latentdrift.errors import require
from latentdrift.settings.training import TrainerSettings
from latentdrift.training.callbacks import TRAINING_LOSS_KEY, VALIDATION_LOSS_KEY, CallbackStates, restore_callbacks
from latentdrift.training.progress import EpochProgressBar, TrainingTimer
from latentdrift.training.stage_files import load_stage_checkpoint
from latentdrift.training.trainer import StageTrainer, resolve_accelerator, silence_lightning

type EpochRecord = dict[str, Any]

_CHECKPOINT_INTERVAL_SECONDS = 5.0
_MAX_GRADIENT_NORM = 10.0


class StageProgress(TypedDict):
    """Stored under these keys in `STAGE_FORMAT`."""

    steps: int
    stalled_epoch_count: int  # since `reference_loss`
    reference_loss: float  # the validation loss of the last epoch that did not stall
    best_loss: float
    best_epoch: int
    history: list[dict[str, float]]  # the finite losses of each epoch
    damping: NotRequired[float]  # of Levenberg–Marquardt


class Stage(pl.LightningModule):
    """One optimisation. It ends with the weights of lowest validation loss, or the last ones if it has no such data."""

    steps_per_epoch = 1
    max_epoch_count = patience = sys.maxsize  # the lower of these and the `trainer.*` settings applies
    min_loss_decrease = 1e-3  # an epoch whose validation loss decreases by less counts as stalled
    has_validation_data = True

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.name, self.seed, self.settings = "", 0, TrainerSettings()  # set by `StageRunner.fit`
        self.progress = StageProgress(
            steps=0, stalled_epoch_count=0, reference_loss=math.inf, best_loss=math.inf, best_epoch=0, history=[]
        )
        self.best_weights: dict[str, Tensor] = {}
        self.validation_loss = math.nan
        self.step_losses: list[float] = []  # of the current epoch

    def run_optimisation_step(self, random: np.random.Generator) -> float:
        """Take one step on a batch drawn with `random`, and return its loss."""
        raise NotImplementedError

    def compute_validation_loss(self) -> float:
        raise NotImplementedError

    def on_stalled_epoch(self) -> None:
        """Called after an epoch that did not lower the validation loss."""

    @property
    def optimizer(self) -> LightningOptimizer:
        return cast(LightningOptimizer, self.optimizers())

    @property
    def max_step_count(self) -> int:
        epoch_count = min(self.settings.max_epochs, self.max_epoch_count)
        return min(epoch_count * self.steps_per_epoch, self.settings.max_steps or sys.maxsize)

    def has_converged(self) -> bool:
        return self.progress["stalled_epoch_count"] >= min(self.settings.patience, self.patience)

    @override
    def train_dataloader(self) -> Iterable[int]:
        return range(self.steps_per_epoch)

    @override
    def val_dataloader(self) -> Iterable[int]:
        return range(1)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer | None:
        return None

    @override
    def training_step(self, batch: int) -> Tensor:
        # The batch depends only on the seed and the step count, which makes resuming exact.
        loss = self.run_optimisation_step(np.random.default_rng([self.seed, self.progress["steps"]]))
        self.step_losses.append(loss)
        self.progress["steps"] += 1
        self.trainer.should_stop |= self.progress["steps"] >= self.max_step_count
        return torch.tensor(loss)

    @override
    def validation_step(self, batch: int) -> None:
        self._validate_weights()
        self.log(VALIDATION_LOSS_KEY, self.validation_loss, batch_size=1)

    def is_compatible(self, checkpoint: dict[str, Any]) -> bool:
        """Return whether a stored stage is this one. Version 1 may have selected other rows or another structure."""
        if _get_shapes(checkpoint["state_dict"]) != _get_shapes(self.state_dict()):
            return False
        is_unverified = checkpoint.get("is_migrated") and checkpoint["best_weights"]
        return not is_unverified or self.verify_weights(checkpoint["best_weights"], checkpoint["progress"]["best_loss"])

    def verify_weights(self, weights: dict[str, Tensor], stored_loss: float) -> bool:
        """Return whether migrated weights solve this stage's problem."""
        if not self.has_validation_data:
            return True
        loss = self.evaluate_weights(weights, self.compute_validation_loss)
        return math.isclose(loss, stored_loss, rel_tol=1e-2, abs_tol=1e-3)

    @torch.no_grad()
    def evaluate_weights(self, weights: dict[str, Tensor], compute_loss: Callable[[], float]) -> float:
        """Return the loss with `weights`, and keep the current ones."""
        current_weights = copy.deepcopy(self.state_dict())
        self.load_state_dict(weights)
        loss = compute_loss()
        self.load_state_dict(current_weights)
        return loss

    def record_initial_weights(self) -> None:
        """Make the initial weights the first candidate for `best_weights`."""
        if self.has_validation_data:
            self._validate_weights()
        else:
            self._store_best_weights(math.nan)

    def finish_epoch(self) -> dict[str, float]:
        """Log the epoch, apply the stopping rule, and return the new entry of the history."""
        losses = {TRAINING_LOSS_KEY: float(np.mean(self.step_losses)), VALIDATION_LOSS_KEY: self.validation_loss}
        self.step_losses.clear()
        self.log(TRAINING_LOSS_KEY, losses[TRAINING_LOSS_KEY])
        if not self.has_validation_data:
            self._store_best_weights(math.nan)
        finite_losses = {key: loss for key, loss in losses.items() if math.isfinite(loss)}
        self.progress["history"].append(finite_losses)
        self.trainer.should_stop |= self.has_converged()
        return finite_losses

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        del checkpoint["loops"]  # with these counters, Lightning would skip the epoch that was about to start
        checkpoint["progress"] = self.progress
        checkpoint["best_weights"] = self.best_weights
        checkpoint["finished"] = self.trainer.should_stop

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress, self.best_weights = checkpoint["progress"], checkpoint["best_weights"]

    @torch.no_grad()
    def _validate_weights(self) -> None:
        loss = self.validation_loss = self.compute_validation_loss()
        if loss < self.progress["reference_loss"] - self.min_loss_decrease:
            self.progress["reference_loss"] = loss
            self.progress["stalled_epoch_count"] = 0
        else:
            self.progress["stalled_epoch_count"] += 1
            self.on_stalled_epoch()
        if loss < self.progress["best_loss"]:
            self._store_best_weights(loss)

    def _store_best_weights(self, loss: float) -> None:
        self.progress["best_loss"] = loss
        self.progress["best_epoch"] = self.progress["steps"] // self.steps_per_epoch
        self.best_weights = {name: value.detach().cpu().clone() for name, value in self.state_dict().items()}


def _get_shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}


class AdamStage(Stage):
    """Adam, with a learning rate that halves after every second stalled epoch."""

    steps_per_epoch = 100
    learning_rate_factor = 1.0  # multiplies `trainer.learning_rate`

    def compute_loss(self, random: np.random.Generator) -> Tensor:
        raise NotImplementedError

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate_factor * self.settings.learning_rate, fused=True)

    @override
    def run_optimisation_step(self, random: np.random.Generator) -> float:
        loss = self.compute_loss(random)
        if loss.isfinite():
            optimizer = self.optimizer
            optimizer.zero_grad()
            self.manual_backward(loss)
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], _MAX_GRADIENT_NORM, foreach=True)
            optimizer.step()
        return loss.item()

    @override
    def on_stalled_epoch(self) -> None:
        if self.progress["stalled_epoch_count"] % 2 == 0:
            self.optimizer.param_groups[0]["lr"] /= 2


class StageRunner:
    """Fits stages one after another. With a `resume_directory`, a new runner continues an interrupted one."""

    def __init__(
        self,
        settings: TrainerSettings | None = None,
        seed: int = 0,
        resume_directory: Path | None = None,
        *,
        callbacks: Iterable[pl.Callback] = (),
        logger: Logger | None = None,
    ) -> None:
        self.settings, self.seed = settings or TrainerSettings(), seed
        self.resume_directory = resume_directory if self.settings.resume else None
        self.callbacks, self.logger = list(callbacks), logger
        self.history: list[EpochRecord] = []  # `epoch`, `stage` and the finite losses
        self._accelerator = resolve_accelerator(self.settings.accelerator)
        self._stage_count = self._step_count = 0
        self._callback_states = CallbackStates()
        self._progress_bar = EpochProgressBar(is_enabled=self.settings.enable_progress_bar)
        self._timer = TrainingTimer(self.resume_directory)

    @property
    def elapsed_seconds(self) -> float:
        """The time spent inside `fit` or `measure_time`, summed over all attempts."""
        return self._timer.elapsed_seconds

    @contextmanager
    def measure_time(self) -> Iterator[None]:
        """Wrap a learner's `fit` or `refit`, so that `elapsed_seconds` includes its work between the stages."""
        try:
            with self._timer.measure_time():
                yield
        except BaseException:
            self.close()  # so that an error message starts on an empty line
            raise

    def create_generator(self) -> torch.Generator:
        """Return the generator for the initial weights of the next stage."""
        return torch.Generator().manual_seed(self._compute_stage_seed())

    def fit(
        self, name: str, stage: Stage, callbacks: Iterable[pl.Callback] = (), *, queued_stage_count: int = 0
    ) -> float:
        """Train `stage` in place, and return its lowest validation loss.

        `callbacks` apply to this stage alone. `queued_stage_count` stages of the same size follow, and share its bar.
        """
        stage.name, stage.seed, stage.settings = name, self._compute_stage_seed(), self.settings
        self._stage_count += 1
        path = self.resume_directory and self.resume_directory / f"stage-{self._stage_count}.ckpt"
        with self.measure_time():
            checkpoint = load_stage_checkpoint(path, stage.is_compatible) if path else None
            if checkpoint:
                stage.on_load_checkpoint(checkpoint)
                for losses in stage.progress["history"]:
                    self._append_history(name, losses)
            if checkpoint and checkpoint["finished"]:
                restore_callbacks(self.callbacks, checkpoint["callbacks"])
            else:
                max_epoch_count = math.ceil(stage.max_step_count / stage.steps_per_epoch)
                remaining_epoch_count = (1 + queued_stage_count) * max_epoch_count - len(stage.progress["history"])
                self._progress_bar.start_stage(name, remaining_epoch_count)
                self._train_stage(stage, callbacks, path)
            require(stage.best_weights, f"training diverged: the validation loss of stage {name!r} was never finite")
        if not queued_stage_count:
            self.close()
        self._step_count += stage.progress["steps"]
        stage.load_state_dict(stage.best_weights)
        return stage.progress["best_loss"]

    def close(self) -> None:
        """Remove the progress bar."""
        self._progress_bar.close()

    def _compute_stage_seed(self) -> int:
        return int(np.random.SeedSequence([self.seed, self._stage_count]).generate_state(1)[0])

    def _append_history(self, name: str, losses: dict[str, float]) -> None:
        self.history.append({"epoch": len(self.history), "stage": name, **losses})

    def _train_stage(self, stage: Stage, stage_callbacks: Iterable[pl.Callback], path: Path | None) -> None:
        has_validation_data = stage.has_validation_data
        user_callbacks = self._callback_states.prepare_callbacks(
            self.callbacks, has_validation_data=has_validation_data
        )
        recorder = _StageRecorder(self, stage, path)
        with silence_lightning():
            trainer = StageTrainer(
                self._accelerator,
                [recorder, *stage_callbacks, *user_callbacks],
                self.logger,
                has_validation_data=has_validation_data,
            )
            trainer.advance_counters(len(self.history), self._step_count + stage.progress["steps"])
            trainer.fit_stage(stage, path if path and path.exists() else None)
            recorder.save_checkpoint(trainer)


class _StageRecorder(pl.Callback):
    """Records each epoch and saves the stage. It is the first callback, so that the others see current metrics."""

    def __init__(self, runner: StageRunner, stage: Stage, checkpoint_path: Path | None) -> None:
        self._runner, self._stage, self._checkpoint_path = runner, stage, checkpoint_path
        self._last_save_time = time.monotonic()

    def save_checkpoint(self, trainer: pl.Trainer) -> None:
        if self._checkpoint_path is not None:
            trainer.save_checkpoint(self._checkpoint_path, weights_only=False)
            self._runner._timer.save_elapsed_time()
            self._last_save_time = time.monotonic()

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.ckpt_path is None:
            self._stage.record_initial_weights()
        # As between the validation runs of one trainer, callbacks find the latest validation loss.
        losses = [record.get(VALIDATION_LOSS_KEY, math.nan) for record in self._runner.history]
        latest_loss = next(filter(math.isfinite, [self._stage.validation_loss, *reversed(losses)]), math.nan)
        trainer.callback_metrics[VALIDATION_LOSS_KEY] = torch.tensor(latest_loss)

    @override
    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if time.monotonic() - self._last_save_time >= _CHECKPOINT_INTERVAL_SECONDS:
            self.save_checkpoint(trainer)

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._stage.step_losses:  # a callback stopped the stage before the first step
            return
        losses = self._stage.finish_epoch()
        self._runner._append_history(self._stage.name, losses)
        self._runner._progress_bar.count_epoch(losses)
