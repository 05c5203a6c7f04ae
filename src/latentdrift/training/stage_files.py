"""The files from which an interrupted training resumes."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, override

from pytorch_lightning.plugins.io import TorchCheckpointIO

from latentdrift.storage.formats import FileFormat, Payload, load_file, save_file

logger = logging.getLogger(__name__)


def _rename_keys(mapping: Payload, new_keys: dict[str, str]) -> Payload:
    return {new_keys.get(key, key): value for key, value in mapping.items()}


def _migrate_stage_v1(payload: Payload) -> Payload:
    payload["progress"] = {"reference_loss": float("inf")} | _rename_keys(
        payload["progress"], {"stale": "stalled_epoch_count", "best": "best_loss", "reference": "reference_loss"}
    )
    new_weight_keys = {
        "observer.start": "observer.initial_state_matrix",
        "observer.limits": "observer.saturation_levels",
        "root": "initial_cholesky_factor",
        "floor": "sensor_variance_floor",
    }
    for key in ("state_dict", "best_weights"):
        payload[key] = _rename_keys(payload[key], new_weight_keys)
    return payload | {"is_migrated": True}


# A Lightning checkpoint with the entries that `Stage.on_save_checkpoint` adds. The keys of each stage's
# `state_dict`, and of its callbacks' states, are part of the format.
STAGE_FORMAT = FileFormat[Payload]("training stage", 2, dict, dict, {1: _migrate_stage_v1})

ELAPSED_TIME_FORMAT = FileFormat[float](
    "training time", 1, lambda seconds: {"seconds": seconds}, lambda payload: payload["seconds"]
)


def load_stage_checkpoint(path: Path, is_compatible: Callable[[Payload], bool]) -> Payload | None:
    """Return the stored stage, or None. An incompatible one is removed, with the stages that built on it."""
    if not path.exists():
        return None
    checkpoint = load_file(path, STAGE_FORMAT)
    if is_compatible(checkpoint):
        return checkpoint
    logger.warning(
        "%s is for other rows or another model structure, so it and the later stages are retrained", path.name
    )
    stage_number = _parse_stage_number(path)
    for other_path in sorted(path.parent.glob("stage-*.ckpt"), key=_parse_stage_number, reverse=True):
        if _parse_stage_number(other_path) >= stage_number:
            other_path.unlink()
    return None


def _parse_stage_number(path: Path) -> int:
    return int(path.stem.removeprefix("stage-"))


class StageCheckpointIO(TorchCheckpointIO):
    """Makes Lightning write its checkpoints atomically in `STAGE_FORMAT`, and migrate them when it reads them."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        save_file(path, STAGE_FORMAT, checkpoint)

    @override
    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return load_file(path, STAGE_FORMAT)
