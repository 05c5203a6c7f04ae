"""Report sections of a tracked stream."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from latentdrift.evaluation.metrics import find_flagged_intervals
from latentdrift.recursive import alarms
from latentdrift.recursive.output import TrackingOutput
from latentdrift.reporting.charts import FOREGROUND_COLOUR, MAX_CHANNEL_COUNT, Panel, Trace, format_rows, plot_record
from latentdrift.reporting.result import Section
from latentdrift.reporting.sections import build_prediction_section
from latentdrift.reporting.tables import build_interval_table
from latentdrift.series import Series

_MAX_LISTED_EPISODE_COUNT = 200
_MAX_PLOTTED_SCORE = 10.0  # so that the threshold stays visible beside a large fault
_ALARM_CODES = (alarms.SENSOR, alarms.DYNAMICS, alarms.UNKNOWN)


class _Episode(NamedTuple):
    rows: np.ndarray
    kind: str
    sensor_indices: np.ndarray  # by descending number of rows that name them


def build_tracking_sections(
    series: Series, output: TrackingOutput, predicted_std: np.ndarray, noise_std: np.ndarray, labels: np.ndarray | None
) -> list[Section]:
    """`labels` [rows] is nonzero on the rows that the user marked as faulty."""
    is_alarmed_sensor = output.suspect & (output.alarm == alarms.SENSOR)[:, None]
    named_row_counts = (output.anomaly_sensors | is_alarmed_sensor).sum(0)
    sensor_indices = np.argsort(-named_row_counts, kind="stable")[:MAX_CHANNEL_COUNT]
    alarmed_indices = sensor_indices[named_row_counts[sensor_indices] > 0]
    return [
        _build_score_section(series, output, alarmed_indices, labels),
        _build_episode_section(series, output, labels),
        _build_estimate_section(series, output, noise_std, sensor_indices),
        build_prediction_section(series, output.predicted, predicted_std),
    ]


def _build_score_section(
    series: Series, output: TrackingOutput, sensor_indices: np.ndarray, labels: np.ndarray | None
) -> Section:
    flag_traces = [
        Trace(f"{alarms.NAMES[code]} alarm", 1.0 * (output.alarm == code), is_stepped=True) for code in _ALARM_CODES
    ]
    if labels is not None:
        flag_traces.append(Trace("labelled fault", np.sign(np.abs(labels)), colour=FOREGROUND_COLOUR, is_stepped=True))
    panels = [Panel("Alarms", flag_traces, height=100)]
    if not np.isnan(output.anomaly_score[0]):
        score_traces = [
            Trace("score", np.minimum(output.anomaly_score, _MAX_PLOTTED_SCORE)),
            Trace("threshold", np.ones(len(series)), colour=FOREGROUND_COLOUR),
        ]
        panels.insert(0, Panel(f"Anomaly score, up to {_MAX_PLOTTED_SCORE:g}", score_traces))
    panels += [
        Panel(series.columns.outputs[index], [Trace("observation", series.outputs[:, index])])
        for index in sensor_indices
    ]
    text = "Shading marks anomalies. Below the alarms are the sensors that were named most often."
    return Section("Anomalies and alarms", text, plot_record(series, panels, shaded=output.anomaly), shows_rows=True)


def _list_episodes(series: Series, output: TrackingOutput) -> list[_Episode]:
    def create_episode(rows: np.ndarray, kind: str, is_named: np.ndarray) -> _Episode:
        row_counts = is_named.sum(0)
        return _Episode(rows, kind, np.argsort(-row_counts, kind="stable")[: np.count_nonzero(row_counts)])

    episodes = [
        create_episode(rows, "anomaly", output.anomaly_sensors[rows])
        for rows in find_flagged_intervals(output.anomaly, series)
    ]
    for code in _ALARM_CODES:
        for rows in find_flagged_intervals(output.alarm == code, series):
            # A further sensor that fails during an alarm starts a new episode.
            is_named = output.suspect[rows] & (code == alarms.SENSOR)
            starts = np.flatnonzero((is_named[1:] & ~np.logical_or.accumulate(is_named)[:-1]).any(1)) + 1
            for part_rows, is_part_named in zip(np.split(rows, starts), np.split(is_named, starts), strict=True):
                episodes.append(create_episode(part_rows, f"{alarms.NAMES[code]} alarm", is_part_named))
    return episodes


def _build_episode_section(series: Series, output: TrackingOutput, labels: np.ndarray | None) -> Section:
    episodes = _list_episodes(series, output)
    if not episodes:
        return Section("Episodes", "None.")
    longest = sorted(episodes, key=lambda episode: -len(episode.rows))[:_MAX_LISTED_EPISODE_COUNT]
    listed = sorted(longest, key=lambda episode: episode.rows[0])
    table = build_interval_table(series, [episode.rows for episode in listed])
    if series.time_columns:
        table["start"] = format_rows(series, np.array([episode.rows[0] for episode in listed]))
    table["kind"] = [episode.kind for episode in listed]
    table["sensors"] = [", ".join(np.take(series.columns.outputs, episode.sensor_indices)) for episode in listed]
    table["peak score"] = [output.anomaly_score[episode.rows].max() for episode in listed]
    if labels is not None:
        is_faulty = pd.notna(labels) & (labels != 0)
        table["fraction labelled"] = [is_faulty[episode.rows].mean() for episode in listed]
    selection = f", of which the {len(listed)} longest are listed" if len(listed) < len(episodes) else ""
    text = f"{len(episodes)} in all{selection}; track.csv marks every row."
    return Section("Episodes", text, table=table, shows_rows=bool(series.time_columns))


def _build_estimate_section(
    series: Series, output: TrackingOutput, noise_std: np.ndarray, sensor_indices: np.ndarray
) -> Section:
    names = series.columns.outputs
    panels = [
        Panel("Noise std", [Trace(names[index], noise_std[:, index]) for index in sensor_indices]),
        Panel("Bias", [Trace(names[index], output.bias[:, index]) for index in sensor_indices]),
        Panel("Rank", [Trace("rank", output.rank.astype(float), is_stepped=True)], height=100),
        Panel("Spectral radius", [Trace("before projection", output.rho_raw), Trace("after", output.rho)]),
    ]
    chart = plot_record(series, panels, shaded=output.alarm != alarms.NONE)
    return Section("The model over time", "Shading marks alarms.", chart, shows_rows=bool(series.time_columns))
