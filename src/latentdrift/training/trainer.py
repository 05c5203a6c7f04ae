"""The Lightning trainer of one stage."""

import logging
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import override

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException

from latentdrift.errors import require
from latentdrift.training.stage_files import StageCheckpointIO

# Not the working directory, since under Slurm Lightning loads any hpc_ckpt_*.ckpt in its root directory.
# It is created only if a user's callback writes to it.
_ROOT_DIRECTORY = "latentdrift_logs"


def resolve_accelerator(accelerator: str) -> str:
    """Return `cpu` or `cuda`. Lightning resolves `auto` and `gpu` to MPS on Apple silicon, which has no float64."""
    if accelerator == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    require(accelerator == "auto", f"trainer.accelerator is {accelerator!r}, but no CUDA device is available")
    return "cpu"


@contextmanager
def silence_lightning() -> Iterator[None]:
    """Suppress the notices and warnings that Lightning would repeat for every stage."""
    for package in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        yield


class StageTrainer(pl.Trainer):
    """Runs until `should_stop` is set, and leaves signals to the handlers that the process already has."""

    def __init__(
        self, accelerator: str, callbacks: Sequence[pl.Callback], logger: Logger | None, *, has_validation_data: bool
    ) -> None:
        self._has_sigterm_handler = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        super().__init__(
            accelerator=accelerator,
            devices=1,
            max_epochs=-1,
            limit_val_batches=1.0 if has_validation_data else 0,
            num_sanity_val_steps=0,
            callbacks=list(callbacks),
            logger=logger or DummyLogger(),  # LearningRateMonitor requires a logger
            plugins=[StageCheckpointIO(), LightningEnvironment()],  # the launcher requeues Slurm jobs, not Lightning
            default_root_dir=_ROOT_DIRECTORY,
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
            enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
            enable_model_summary=False,
            enable_autolog_hparams=False,
        )

    @property
    @override
    def received_sigterm(self) -> bool:
        """Lightning calls the process's own handler and then stops, but submitit's handler expects to continue."""
        return super().received_sigterm and not self._has_sigterm_handler

    def advance_counters(self, epoch_count: int, step_count: int) -> None:
        """Start `current_epoch`, `global_step` and the logger's step after those of earlier stages and attempts."""
        epoch_loop = self.fit_loop.epoch_loop
        self.fit_loop.epoch_progress.increment_by(epoch_count)
        epoch_loop.manual_optimization.optim_step_progress.increment_by(step_count)
        epoch_loop._batches_that_stepped += step_count

    def fit_stage(self, stage: pl.LightningModule, checkpoint_path: Path | None) -> None:
        """Call `fit`, and raise KeyboardInterrupt where Lightning would exit with status 0 (SIGTERM) or 1 (SIGINT)."""
        try:
            with torch.enable_grad():
                self.fit(stage, ckpt_path=checkpoint_path)
        except SystemExit as error:
            if isinstance(error, SIGTERMException) or isinstance(error.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
