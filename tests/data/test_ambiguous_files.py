"""Files that allow several readings are refused, and the advice of each refusal gives the right one."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_files import create_frame, read_contents
from scipy.io import savemat

from latentdrift import FileSettings, LatentDriftError, read_files

FRAME = create_frame(u=np.random.default_rng(1).normal(size=30).round(3)).add(100).round(3)
TEXT = FRAME.to_csv(index=False, float_format="%.3f")
RAMP = 0.5 * np.arange(30)


def assert_rejected(contents, *fragments, **settings):
    with pytest.raises(LatentDriftError, match=".*".join(map(re.escape, fragments))):
        read_contents(contents, **settings)


@pytest.mark.parametrize("name", ["setpoint", "time_left", "timer", "temp_setpoint", "T"])
@pytest.mark.parametrize(
    ("values", "settings"), [(100 - RAMP, {}), (100 - RAMP, {"outputs": "y"}), (100 - 2 * RAMP, {"outputs": "y"})]
)
def test_decreasing_signal_does_not_reverse_the_rows(name, values, settings):
    frame = create_frame(**{name: values})
    assert_rejected(frame, f"newest first, set data.time={name};", "data.time=[]", **settings)
    assert_array_equal(read_contents(frame, time=[], **settings).outputs[:, -1], frame["y"])
    assert_array_equal(read_contents(frame, time=name, **settings).outputs[:, -1], frame["y"][::-1])


def test_decreasing_column_with_a_fixed_interval():
    frame = create_frame(sample=100 - RAMP)
    assert_rejected(frame, "rename it to time", "data.time=[]", dt=2)
    assert_array_equal(read_contents(frame, dt=2, time=[]).outputs, frame)
    assert_array_equal(read_contents(frame.rename(columns={"sample": "time"}), dt=2).outputs[:, 0], frame["y"][::-1])


def test_increasing_ramp_is_rejected_only_if_the_result_depends_on_it():
    frame = create_frame(setpoint=RAMP)
    assert_rejected(frame, "data.time=setpoint", "data.time=[]")
    assert read_contents(frame, time=[]).columns.outputs == ["setpoint", "y"]
    assert read_contents(frame, inputs="setpoint").columns.outputs == ["y"]
    assert read_contents(frame, outputs="y").time_columns == []
    assert_rejected(frame.drop(index=10), "data.time=setpoint", outputs="y")


def test_monotonic_measurement_of_a_duration_is_not_a_clock():
    assert_rejected(FRAME.assign(residence_time=np.sqrt(1 + RAMP)), "data.time=[]")


@pytest.mark.parametrize(
    "summary", ["\n1.5,2.5\n", ",\n1.5,2.5\n3.5,4.5\n", "{},{}\n".format(*FRAME.sum().round(1))], ids=range(3)
)
def test_summary_rows(summary):
    row_count = 30 + len(re.findall(r"\d\n", summary))
    assert_rejected(TEXT + summary, "data.rows=[0,30] if so", "if they are samples")
    assert_array_equal(read_contents(TEXT + summary, rows=[0, 30]).outputs, FRAME)
    assert np.isfinite(read_contents(TEXT + summary, rows=[0, row_count]).outputs[:30]).all()


def test_totals_row_with_a_clock_in_a_sheet(tmp_path):
    frame = FRAME.assign(time=RAMP)
    frame.loc[30] = frame.sum()
    frame.to_excel(tmp_path / "log.xlsx", index=False)
    with pytest.raises(LatentDriftError, match="column sums"):
        read_files(tmp_path / "log.xlsx", FileSettings())


def test_omitted_summary_does_not_hide_the_clock():
    text = create_frame(t=RAMP).to_csv(index=False) + "Total,1.5\n"
    assert read_contents(text, rows=[0, 30]).time_columns == ["t"]


def test_blank_line_after_every_row_is_not_a_summary():
    assert_array_equal(read_contents(TEXT.replace("\n", "\n\n")).outputs, FRAME)


@pytest.mark.parametrize("separator", [",", " "])
def test_last_line_truncated_at_any_character(separator):
    text = TEXT.replace(",", separator).rstrip()
    assert_array_equal(read_contents(text).outputs, FRAME)
    for length in range(text.rindex("\n") + 2, len(text)):
        assert_rejected(text[:length], "truncated", "data.rows=[0,29]")
        assert_array_equal(read_contents(text[:length], rows=[0, 29]).outputs, FRAME[:29])


@pytest.mark.parametrize(
    ("frame", "names"), [(FRAME, ["1", "2"]), (FRAME, ["101", "205"]), (FRAME.astype(int), ["1", "2"])]
)
def test_channel_numbers_as_a_header(frame, names):
    text = frame.to_csv(sep=";", header=names, index=False)
    assert_rejected(text, "data.header=true", "data.header=false")
    assert_array_equal(read_contents(text, header=True).outputs, frame)
    assert len(read_contents(text, header=False)) == 31


def test_round_initial_values_are_a_sample():
    assert len(read_contents("0,20\n" + TEXT.partition("\n")[2])) == 31


@pytest.mark.parametrize(
    ("formats", "frequency", "interval"),
    [
        ({"year": "%Y", "month": "%m", "day": "%d", "hour": "%H"}, "h", 3600),
        ({"Day": "%d", "Month": "%m", "Year": "%y"}, "D", 86_400),
        ({"YYYY": "%Y", "MM": "%m", "DD": "%d", "hh": "%H", "mm": "%M", "ss": "%S"}, "s", 1),
    ],
)
def test_clock_in_calendar_fields(formats, frequency, interval):
    times = pd.date_range("2023-12-31 23:59:50", periods=30, freq=frequency)
    frame = create_frame(**{name: times.strftime(date_format) for name, date_format in formats.items()})
    for series in (read_contents(frame), read_contents(frame[::-1], time=list(formats))):
        assert_array_equal(series.outputs, frame[["y"]])
        assert_array_equal(series.dt[1:], interval)


def test_invalid_calendar_date():
    assert_rejected("year,month,day,y\n2023,2,28,1.5\n2023,2,29,2.5\n", "row 1, column 'day'")


@pytest.mark.parametrize("suffix", ["npy", "npz", "mat", "txt"])
def test_matrix_with_a_column_for_each_sample(tmp_path, suffix):
    path, matrix = tmp_path / f"log.{suffix}", FRAME.to_numpy().T
    writers = {"npy": np.save, "npz": np.savez, "txt": np.savetxt, "mat": lambda path, y: savemat(path, {"y": y})}
    writers[suffix](path, matrix)
    with pytest.raises(LatentDriftError, match=r"2 rows and 30 columns; set data\.transpose=true"):
        read_files(path, FileSettings())
    assert_allclose(read_files(path, FileSettings(transpose=True)).outputs, FRAME)
    assert_allclose(read_files(path, FileSettings(transpose=False)).outputs, matrix)


@pytest.mark.parametrize("header", ["time u y", "time,u,y", "my test run\ntime u y\ns V mm"])
@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_header_of_savetxt(delimiter, header):
    buffer = io.StringIO()
    np.savetxt(buffer, np.column_stack([RAMP, FRAME]), delimiter=delimiter, header=header, footer="end of log")
    series = read_contents(buffer.getvalue())
    assert (series.time_columns, series.columns.outputs) == (["time"], ["u", "y"])
    assert_allclose(series.outputs, FRAME)
    assert_rejected(buffer.getvalue() * 2, "repeats the header")


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
@pytest.mark.parametrize("names", [["u", "y"], ["y"]])
def test_row_names_of_r(names, separator):
    frame = FRAME[names].set_axis([str(3 * index + 1) for index in range(30)])
    series = read_contents(frame.to_csv(sep=separator, quoting=2, index_label=False))
    assert series.columns.outputs == names
    assert_array_equal(series.outputs, frame)


def test_decimal_commas_are_not_row_names():
    assert_rejected("n,y\n1,20,5\n2,21,5\n3,22,5\n", "more values than the header")


@pytest.mark.parametrize("comment", ["# restart, 5", "#restart", '# a, "b, c, d', "#"])
@pytest.mark.parametrize("index", [0, 1, 15, 331])
def test_comment_lines(comment, index):
    frame = pd.concat([FRAME] * 12)
    lines = frame.to_csv(index=False).splitlines()
    lines.insert(index, comment)
    series = read_contents("\n".join([*lines, ""]))
    assert series.columns.outputs == ["u", "y"]
    assert_array_equal(series.outputs, frame)


def test_cells_that_start_with_a_hash_are_not_comments():
    assert_array_equal(read_contents("u,y\n1,2\n#N/A,#N/A\n#N/A,4\n").outputs[:, 1], [2, np.nan, 4])
    assert len(read_contents("#,y\n#1,1.5\n#1,2.5\n#2,3.5\n", group="#").trajectories) == 2


@pytest.mark.parametrize("names", [["u", "y"], ["y", "u"]])
def test_concatenated_logs(names):
    assert_rejected(TEXT + FRAME[names].to_csv(index=False), "row 30 repeats the header", "data.path")


@pytest.mark.parametrize(
    ("method", "suffix", "format_name"),
    [("to_csv", "zip", "ZIP"), ("to_json", "json", "JSON"), ("to_html", "csv", "HTML"), ("to_pickle", "pkl", "binary")],
)
def test_unsupported_format_is_named(tmp_path, caplog, method, suffix, format_name):
    path = tmp_path / f"log.{suffix}"
    getattr(FRAME, method)(path)
    with pytest.raises(LatentDriftError, match=f"not a supported table.*{format_name}"):
        read_files(path, FileSettings())
    assert not caplog.text
