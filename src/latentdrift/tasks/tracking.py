"""Steps that tracking a file and tracking live input share."""

import logging
from dataclasses import asdict, replace

import numpy as np

from latentdrift.checkpoint import Checkpoint
from latentdrift.errors import LatentDriftError, require
from latentdrift.recursive import alarms
from latentdrift.recursive.model import RecursiveModel
from latentdrift.recursive.output import TrackingOutput
from latentdrift.recursive.stream import Stream
from latentdrift.reporting.tables import Column, build_channel_columns
from latentdrift.settings.recursive import EstimatorSettings, TrackSettings
from latentdrift.tasks.job import Job

log = logging.getLogger(__name__)


def parse_track_settings(job: Job) -> TrackSettings:
    settings = job.section("task", TrackSettings)
    reason = "task=track runs its own Kalman filter"
    job.reject_unused_overrides("filter", "backend", "precision", because=reason)
    require("filter" not in job.overridden_keys, f"filter is set, but {reason}")
    if job.settings.device != "cpu":
        log.info("device is %s, but %s on the CPU, one small row at a time", job.settings.device, reason)
    job.reject_unused_overrides("data.periods", "data.output_std", because="task=track does not support it")
    return settings


def apply_estimator_overrides(job: Job, checkpoint: Checkpoint) -> RecursiveModel:
    """Return the checkpoint's model, with the `estimator.*` settings that this job sets."""
    model = checkpoint.model
    if not isinstance(model, RecursiveModel):
        raise LatentDriftError("task=track needs a checkpoint trained with model=recursive_ssm, pca_ssm or neural_ssm")
    default_values = asdict(EstimatorSettings())
    changed_values = {
        name: value
        for name, value in asdict(job.section("estimator", EstimatorSettings)).items()
        if value != default_values[name] or f"estimator.{name}" in job.overridden_keys
    }
    model.design = replace(model.design, estimator=replace(model.design.estimator, **changed_values))
    return model


def load_stream(job: Job, path: str, model: RecursiveModel, settings: TrackSettings) -> Stream:
    """The stream keeps its false-alarm rate, unless this job sets one."""
    stream = Stream.load(path, model)
    is_default_rate = settings.false_alarm_rate == TrackSettings().false_alarm_rate
    if not is_default_rate or "task.false_alarm_rate" in job.overridden_keys:
        stream.set_false_alarm_rate(settings.false_alarm_rate)
    return stream


def list_model_warnings(model: RecursiveModel) -> list[str]:
    warnings = []
    if model.calibration is None:
        warnings.append(
            "This model was trained by version 0.1.0 and has no calibration: the anomaly columns are blank, "
            "task.false_alarm_rate has no effect, and `alarm` follows that version's rules. Train it again."
        )
    if not model.design.spare_sensor_count:
        warnings.append(
            "With no redundant sensors, the noise levels and the rank are approximate, and offsets are not identified."
        )
    return warnings


def build_tracking_columns(
    output: TrackingOutput, output_names: list[str], predicted_std: np.ndarray, noise_std: np.ndarray
) -> list[Column]:
    is_alarmed_sensor = output.suspect & (output.alarm == alarms.SENSOR)[:, None]
    is_calibrated = not np.isnan(output.anomaly_score[0])
    return [
        *build_channel_columns(
            output_names, _pred=output.predicted, _pred_std=predicted_std, _noise_std=noise_std, _bias=output.bias
        ),
        ("rank", output.rank),
        ("rho_raw", output.rho_raw),
        ("rho", output.rho),
        ("alarm", alarms.NAMES[output.alarm]),
        ("alarm_sensors", _join_flagged_names(is_alarmed_sensor, output_names)),
        ("anomaly", output.anomaly if is_calibrated else output.anomaly_score),
        ("anomaly_score", output.anomaly_score),
        ("anomaly_sensors", _join_flagged_names(output.anomaly_sensors, output_names)),
    ]


def compute_flag_masks(output: TrackingOutput) -> dict[str, np.ndarray]:
    """Return a mask of the rows for each metric that is a fraction of the rows."""
    masks = {
        f"{alarms.NAMES[code]}_alarm_fraction": output.alarm == code
        for code in (alarms.SENSOR, alarms.DYNAMICS, alarms.UNKNOWN)
    }
    return masks if np.isnan(output.anomaly_score[0]) else masks | {"anomaly_fraction": output.anomaly}


def _join_flagged_names(flags: np.ndarray, names: list[str]) -> np.ndarray:
    """Return, for each row of `flags` [rows, M], the flagged names as one string. Equal adjacent rows share it."""
    if not np.count_nonzero(flags):
        return np.full(len(flags), "", object)
    change_rows = np.flatnonzero(np.append(True, (flags[1:] != flags[:-1]).any(1)))
    joined_names = np.array(["; ".join(np.compress(row_flags, names)) for row_flags in flags[change_rows]], object)
    return np.repeat(joined_names, np.diff(change_rows, append=len(flags)))
