"""`task=track`: process a stream with a recursive model, predicting each row before it is observed."""

import time
from dataclasses import replace

import numpy as np
import pandas as pd

from latentdrift import limits
from latentdrift.checkpoint import Checkpoint
from latentdrift.data import clock
from latentdrift.errors import LatentDriftError, require
from latentdrift.evaluation.detection import compute_detection_metrics
from latentdrift.evaluation.metrics import compute_prediction_rmse, compute_rmse
from latentdrift.evaluation.predictions import compute_one_step_metrics
from latentdrift.filters.steps import compute_step_intervals
from latentdrift.recursive import alarms
from latentdrift.recursive.model import RecursiveModel
from latentdrift.recursive.output import TrackingOutput
from latentdrift.recursive.stream import FILE_NAME, Stream
from latentdrift.reporting.monitoring_sections import build_tracking_sections
from latentdrift.reporting.progress import ProgressBar
from latentdrift.reporting.result import Result
from latentdrift.reporting.tables import build_row_table
from latentdrift.series import Series
from latentdrift.settings.data import FileSettings
from latentdrift.settings.recursive import TrackSettings
from latentdrift.tasks import inputs, tracking
from latentdrift.tasks.filtering import flag_unreliable_rows
from latentdrift.tasks.job import Job

_CHUNK_ROW_COUNT = 5_000  # between updates of the progress bar
_CLOCK_SAMPLE_ROW_COUNT = 1_000  # rows from which the format of the time columns is inferred
_HEADLINE = {
    "anomaly_fraction": "Fraction of rows with an anomaly",
    "anomaly_f1": "F1 of the anomaly flag",
    "anomaly_detection_rate": "Fraction of faulty rows flagged",
    "anomaly_false_alarm_rate": "Fraction of normal rows flagged",
    "one_step_rmse": "One-step RMSE",
    "linear_one_step_rmse": "One-step RMSE, frozen linear baseline",
    "coverage": "Coverage of the 90% band",
    "sensor_alarm_fraction": "Fraction of rows with a sensor alarm",
    "dynamics_alarm_fraction": "Fraction of rows with a dynamics alarm",
    "unknown_alarm_fraction": "Fraction of rows with an alarm of unknown cause",
}


def run(job: Job) -> Result:
    settings = tracking.parse_track_settings(job)
    checkpoint, series = job.model_and_data()
    is_outside_training = checkpoint.find_rows_outside_training(series)
    model = tracking.apply_estimator_overrides(job, checkpoint)
    labels = None if settings.label_column is None else _read_labels(job, checkpoint, settings.label_column)
    resumed_stream = tracking.load_stream(job, settings.state_path, model, settings) if settings.state_path else None
    if resumed_stream is not None:
        series = _set_first_interval(job, series, resumed_stream, checkpoint)

    start_time = time.perf_counter()
    with job.create_progress_bar("tracking", len(series)) as progress_bar:
        output, stream = _track_series(model, series, resumed_stream, settings, progress_bar)
    track_seconds = time.perf_counter() - start_time
    last_row = series.trajectories[-1][-1]
    stream.notes["time"] = [str(series.labels[name][last_row]) for name in series.time_columns]

    # In place, because the arrays of a long stream occupy most of the memory.
    predicted_std = np.sqrt(output.variance, out=output.variance)
    noise_std = np.sqrt(output.noise, out=output.noise)
    has_predecessor = (series.position > 0) | (resumed_stream is not None)
    is_scored = (series.position >= settings.warmup) & has_predecessor
    metrics = compute_one_step_metrics(series, output.predicted, predicted_std, checkpoint.baseline, is_scored)
    output_errors = compute_prediction_rmse(output.predicted, series.outputs, is_scored).by_column
    metrics["one_step_scaled_rmse"] = compute_rmse(output_errors / model.output_scale.numpy())
    metrics |= {name: mask.mean() for name, mask in tracking.compute_flag_masks(output).items()}
    if labels is not None and model.calibration is not None:
        scored_labels = np.where(series.position >= settings.warmup, labels, np.nan)
        detection_metrics = compute_detection_metrics(output.anomaly, scored_labels, series)
        metrics |= {f"anomaly_{name}": value for name, value in detection_metrics.items()}
    metrics |= {"track_seconds": track_seconds, "rank": int(output.rank[last_row])}

    result = Result("Tracking", "one_step_rmse", metrics, dict(_HEADLINE))
    columns = tracking.build_tracking_columns(output, series.columns.outputs, predicted_std, noise_std)
    columns += flag_unreliable_rows(result, series, is_outside_training, checkpoint.ranges)
    result.tables["track.csv"] = build_row_table(series, columns)
    result.files[FILE_NAME] = stream.save
    result.warnings += tracking.list_model_warnings(model)
    result.sections = build_tracking_sections(series, output, predicted_std, noise_std, labels)
    curves = {"rank": output.rank, "rho_raw": output.rho_raw, "rho": output.rho, "alarm": output.alarm != alarms.NONE}
    if model.calibration is not None:
        curves["anomaly_score"] = output.anomaly_score
    result.curves = pd.DataFrame(
        {"row": np.arange(len(series)), **{f"curves/{name}": values for name, values in curves.items()}}
    )
    return result


def _track_series(
    model: RecursiveModel,
    series: Series,
    resumed_stream: Stream | None,
    settings: TrackSettings,
    progress_bar: ProgressBar,
) -> tuple[TrackingOutput, Stream]:
    """Track each trajectory from the trained model or from `resumed_stream`. Also return the last stream."""
    _, step_counts = compute_step_intervals(model, series)
    is_first_row = series.position == 0
    step_counts[is_first_row] = 1
    if resumed_stream is not None and not np.isnan(series.dt[is_first_row]).any():
        step_counts[is_first_row] = model.count_steps(series.dt[is_first_row], series.row_numbers)
    step_counts[step_counts == 0] = limits.GAP_STEPS  # a count of 0 marks a gap above the limit

    arrays: list[np.ndarray] = []
    for trajectory_rows in series.trajectories:
        stream = resumed_stream or Stream(model, settings.encoder_rate, settings.false_alarm_rate)
        for start in range(0, len(trajectory_rows), _CHUNK_ROW_COUNT):
            rows = trajectory_rows[start : start + _CHUNK_ROW_COUNT]
            chunk = stream.track(series.outputs[rows], series.inputs[rows], step_counts[rows])
            arrays = arrays or [np.empty((len(series), *values.shape[1:]), values.dtype) for values in chunk]
            for array, values in zip(arrays, chunk, strict=True):
                array[rows] = values
            progress_bar.update(len(rows))
    return TrackingOutput(*arrays), stream


def _set_first_interval(job: Job, series: Series, resumed_stream: Stream, checkpoint: Checkpoint) -> Series:
    """Return `series` with the interval from the last row of `resumed_stream` to its first row."""
    require(
        len(series.trajectories) == 1, "task.state_path continues one stream, but the data has several trajectories"
    )
    dt = series.dt.copy()
    dt[0] = series.typical_dt or np.nan
    last_time = resumed_stream.notes.get("time", [])
    if checkpoint.timed and last_time and len(last_time) == len(series.time_columns):
        time_columns = [
            pd.Series([last_value, *map(str, series.labels[name][:_CLOCK_SAMPLE_ROW_COUNT])], name=name)
            for last_value, name in zip(last_time, series.time_columns, strict=True)
        ]
        settings = FileSettings() if job.is_simulated else job.get_file_settings(checkpoint)
        elapsed_times = clock.compute_elapsed_times(
            time_columns, settings.date_order, settings.decimal, settings.timezone
        )
        dt[0] = elapsed_times[1] - elapsed_times[0]
        require(
            dt[0] > 0,
            f"the stream in task.state_path ended at {' '.join(last_time)}, and this data does not start after that",
        )
    return replace(series, dt=dt)


def _read_labels(job: Job, checkpoint: Checkpoint, label_column: str) -> np.ndarray:
    """Read the column in the role of a true state, which gives it the rows and the order of the tracked series."""
    require(not job.is_simulated, "task.label_column needs data=file")
    settings = replace(job.get_file_settings(checkpoint), states=[label_column])
    try:
        return inputs.read_for_checkpoint(settings, {}, checkpoint, blank_tail=False).states[:, 0]
    except LatentDriftError as error:
        message = str(error).replace("data.states", "task.label_column")
        raise LatentDriftError(f"cannot read task.label_column={label_column}: {message}") from error
