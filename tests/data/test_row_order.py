"""Files that are newest first or in long format."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sample_files import REFERENCE_FRAME, REFERENCE_VALUES, SAMPLE_DIRECTORY, read_contents, read_sample

from latentdrift import FileSettings, LatentDriftError, read_files

LONG_FORMAT = {"tag_column": "tag", "value_column": "value"}


def convert_to_long_format(frame, id_columns=("timestamp",)):
    return frame.melt(list(id_columns), var_name="tag")


@pytest.mark.parametrize("settings", [{}, {"dt": 60}])
@pytest.mark.parametrize("name", ["newest", "newest_other_clock_name"])
def test_newest_first_gives_the_sorted_series(name, settings):
    series = read_sample(name, **settings)
    assert_array_equal(series.outputs, REFERENCE_VALUES)
    assert_array_equal(series.dt[1:], 60)
    assert_array_equal(series.outputs[series.source_order], REFERENCE_VALUES[::-1])
    assert_array_equal(series.row_numbers[series.source_order], np.arange(40))


def test_each_trajectory_has_its_own_direction():
    series = read_contents("run,time,y\na,4,3\nb,0,7\na,2,2\nb,3,8\na,1,1\n", group="run")
    assert [series.outputs[row_indices, 0].tolist() for row_indices in series.trajectories] == [[1, 2, 3], [7, 8]]
    assert series.outputs[series.source_order, 0].tolist() == [3, 7, 2, 8, 1]


def test_source_order_spans_files_and_puts_appended_rows_last(tmp_path):
    for name, text in {"a": "0,1\n1,2\n", "b": "1,4\n0,3\n"}.items():
        (tmp_path / f"{name}.csv").write_text("time,y\n" + text)
    series = read_files(tmp_path / "*.csv", FileSettings())
    assert series.outputs[:, 0].tolist() == [1, 2, 3, 4]
    extended_series = series.take(np.array([0, 1, 2, 3, 1, 3]))
    assert extended_series.source_order.tolist() == [0, 1, 3, 2, 4, 5]


def test_filter_writes_the_sorted_result_in_the_order_of_the_file(run, tmp_path):
    REFERENCE_FRAME.to_csv(tmp_path / "sorted.csv", index=False)
    model = "model=linear", "model.A=[[0.9]]", "model.C=[[1]]", "model.Q=[[0.1]]", "model.R=[[0.5]]"
    model += "model.x0_mean=[0]", "model.x0_cov=[[1]]"
    sorted_table, reversed_table = (
        run("task=filter", "filter=ekf", *model, "data=file", f"data.path={path}", "data.outputs=[level]").table(
            "estimates.csv"
        )
        for path in (tmp_path / "sorted.csv", SAMPLE_DIRECTORY / "newest.csv")
    )
    pd.testing.assert_frame_equal(reversed_table[::-1].reset_index(drop=True), sorted_table)


def test_long_format():
    series = read_sample("long", **LONG_FORMAT)
    assert series.columns.outputs == ["flow", "level"]
    assert_array_equal(series.outputs, REFERENCE_VALUES)
    assert_array_equal(series.labels["timestamp"], REFERENCE_FRAME["timestamp"])
    assert_array_equal(series.dt[1:], 60)


def test_long_format_with_staggered_times():
    expected_values = np.full((80, 2), np.nan)
    expected_values[::2, 0], expected_values[1::2, 1] = REFERENCE_VALUES.T
    series = read_sample("long_staggered", **LONG_FORMAT)
    assert_array_equal(series.outputs, expected_values)
    assert_array_equal(series.dt[1:5], [7, 53, 7, 53])
    assert_array_equal(read_sample("long_staggered", outputs="level", **LONG_FORMAT).outputs, REFERENCE_VALUES[:, 1:])


def test_long_format_in_any_row_order_with_groups():
    frame = REFERENCE_FRAME.assign(run="a")
    frame = pd.concat([frame, frame.assign(run="b", flow=frame["flow"] + 1)])
    long_frame = convert_to_long_format(frame, ["timestamp", "run"]).sample(frac=1, random_state=0)
    series = read_contents(long_frame, group="run", inputs="flow", **LONG_FORMAT)
    assert len(series.trajectories) == 2
    for row_indices in series.trajectories:
        expected_frame = frame[frame["run"] == series.labels["run"][row_indices[0]]]
        assert_array_equal(series.inputs[row_indices], expected_frame[["flow"]])
        assert_array_equal(series.outputs[row_indices], expected_frame[["level"]])


@pytest.mark.parametrize(("name", "interval"), [("dst_autumn_10min", 600), ("midnight", 60)])
def test_long_format_with_a_clock_that_wraps(name, interval):
    frame = pd.read_csv(SAMPLE_DIRECTORY / f"{name}.csv")
    series = read_contents(convert_to_long_format(frame), timezone="Europe/Berlin", **LONG_FORMAT)
    assert_array_equal(series.outputs, frame[["flow", "level"]])
    assert_array_equal(series.dt[1:], interval)


def test_two_spellings_of_a_tag_are_rejected():
    with pytest.raises(LatentDriftError, match=r"\['Flow', 'flow'\]"):
        read_contents("time,tag,value\n0,flow,1\n1,Flow,2\n2,flow,3\n", **LONG_FORMAT)


def test_numeric_tags_are_names():
    series = read_contents("t,tag,value\n0,1,5.5\n0,2,6.5\n1,1,7.5\n1,2,8.5\n", outputs=[1], **LONG_FORMAT)
    assert series.outputs[:, 0].tolist() == [5.5, 7.5]


@pytest.mark.parametrize(
    ("last_row", "message"), [("1,a,3", "row 3, column 'time'.* twice"), ("1,b,oops", "row 3, column 'b': 'oops'")]
)
def test_long_format_errors_name_the_row_of_the_file(last_row, message):
    with pytest.raises(LatentDriftError, match=message):
        read_contents(f"time,tag,value\n0,a,1\n0,b,2\n1,a,4\n{last_row}\n", **LONG_FORMAT)


@pytest.mark.parametrize("settings", [{}, {"outputs": "value"}, {"dt": 60}])
@pytest.mark.parametrize("name", ["long", "long_staggered"])
def test_undeclared_long_format_is_rejected(name, settings):
    with pytest.raises(LatentDriftError, match=r"data\.tag_column=tag data\.value_column=value"):
        read_sample(name, **settings)


def test_long_format_check_can_be_disabled():
    assert read_sample("long_staggered", tag_column=[]).columns.outputs == ["value"]
