"""The Lightning callback that runs the recursive estimator during feature training."""

from typing import Any

import pytorch_lightning as pl

from latentdrift.storage.migrations import migrate_estimator_state_v1
from latentdrift.training.recursive.feature_stage import FeatureStage


class EstimatorUpdateCallback(pl.Callback):
    """Update a `FeatureStage`'s estimator from its minibatches. It has no effect on any other stage."""

    def __init__(self) -> None:
        self._stage: FeatureStage | None = None

    @property
    def state_key(self) -> str:
        """The key in a stage's checkpoint. It is a literal, since Lightning's default is the class name."""
        return "EstimatorCallback"

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._stage = pl_module if isinstance(pl_module, FeatureStage) else None

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._stage is not None and self._stage.progress["steps"] % self._stage.update_interval == 0:
            self._stage.update_estimator()

    def state_dict(self) -> dict[str, Any]:
        if self._stage is None:
            return {}
        return {"estimator_version": 2, "estimator": self._stage.estimator.encode_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._stage is not None:
            is_version_1 = "estimator_version" not in state_dict
            state = migrate_estimator_state_v1(state_dict) if is_version_1 else state_dict["estimator"]
            self._stage.estimator.restore_state(state)
