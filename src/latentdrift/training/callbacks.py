"""Carry a user's Lightning callbacks through the stages of a training."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, TypeIs

import pytorch_lightning as pl
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

VALIDATION_LOSS_KEY = "val/loss"
TRAINING_LOSS_KEY = "train/loss"


def _is_monitor(callback: pl.Callback) -> TypeIs[EarlyStopping | ModelCheckpoint]:
    return isinstance(callback, EarlyStopping | ModelCheckpoint)


class CallbackStates:
    """Resets the callbacks that compare a metric with its best value, since each stage has a different loss function.

    Every other callback keeps its state from one stage to the next.
    """

    def __init__(self) -> None:
        self._initial_states: dict[str, dict[str, Any]] = {}

    def prepare_callbacks(self, callbacks: Iterable[pl.Callback], *, has_validation_data: bool) -> list[pl.Callback]:
        """Return the callbacks that apply to the next stage."""
        selected_callbacks = []
        for callback in callbacks:
            if _is_monitor(callback):
                if callback.monitor == VALIDATION_LOSS_KEY and not has_validation_data:
                    continue
                self._reset_monitor(callback)
            selected_callbacks.append(callback)
        return selected_callbacks

    def _reset_monitor(self, callback: EarlyStopping | ModelCheckpoint) -> None:
        state = deepcopy(self._initial_states.setdefault(callback.state_key, deepcopy(callback.state_dict())))
        if isinstance(callback, ModelCheckpoint):
            state |= {"dirpath": callback.dirpath, "last_model_path": callback.last_model_path}
        callback.load_state_dict(state)


def restore_callbacks(callbacks: Iterable[pl.Callback], saved_states: Mapping[str, dict[str, Any]]) -> None:
    """Load the states saved at the end of a stage that a resumed training skips."""
    for callback in callbacks:
        if callback.state_key in saved_states and not _is_monitor(callback):
            callback.load_state_dict(saved_states[callback.state_key])
