"""The Lightning logger of a job's Weights & Biases run."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any, override

from pytorch_lightning.loggers import WandbLogger

from latentdrift.reporting.wandb_errors import suppress_wandb_errors


class GuardedWandbLogger(WandbLogger):
    """A `WandbLogger` whose errors do not stop the training."""

    @override
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with suppress_wandb_errors():
            super().log_metrics(metrics, step)

    @override
    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        with suppress_wandb_errors():
            super().log_hyperparams(params)
