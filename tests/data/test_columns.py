"""The selection of columns, and the values of their cells."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sample_files import REFERENCE_VALUES, create_frame, read_contents, read_sample

from latentdrift import FileSettings, LatentDriftError, read_files


def test_column_that_starts_with_status_words_is_not_dropped(caplog):
    series = read_sample("bad_leading", missing=["Bad"])
    assert series.columns.outputs == ["flow", "level"]
    assert np.flatnonzero(np.isnan(series.outputs[:, 0])).tolist() == [*range(12), 30]
    assert "I/O Timeout" in caplog.text
    with pytest.raises(LatentDriftError, match=r"row 0, column 'flow'.*data\.missing"):
        read_sample("bad_leading")


def test_every_omitted_column_is_logged(caplog):
    frame = create_frame(record=range(30), note="ok", spare=np.nan, calibrated="2020-01-01", firmware="3.1.4.1")
    assert read_contents(frame).columns.outputs == ["y"]
    assert all(f"Ignoring the column {name!r}" in caplog.text for name in frame.columns[:-1])


def test_unnamed_row_counter_is_not_an_output():
    assert read_contents(create_frame().to_csv()).columns.outputs == ["y"]


def test_error_in_a_default_output_offers_to_omit_it():
    with pytest.raises(LatentDriftError, match=r"column 'batch'.*data\.outputs"):
        read_contents(create_frame(3, batch=["12A", "12A", "12B"]))


def test_percent_signs():
    assert_array_equal(read_sample("percent").outputs, REFERENCE_VALUES)


@pytest.mark.parametrize(
    ("cells", "expected_values"),
    [
        (["1.5 bar", "2 bar", "", "-3e2 bar"], [1.5, 2, np.nan, -300]),
        (["1,5 m3/h", "2,25 m3/h"], [1.5, 2.25]),
        (["ON", "off", "", "On"], [1, 0, np.nan, 1]),
        (["True", "False", "", "True"], [1, 0, np.nan, 1]),
    ],
)
def test_cell_spellings(cells, expected_values):
    frame = create_frame(len(cells), u=cells)
    assert_array_equal(read_contents(frame, inputs="u").inputs[:, 0], expected_values)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["900 kW", "950 kW", "1.1 MW"], "'1.1 MW' is not a number in the unit 'kW'"),
        (["20.5", "21.5", "OPEN"], "'OPEN' is not a number"),
        (["ON", "OFF", "AUTO"], "'AUTO' is not a number"),
        (["20.5", "Bad", "<0.5"], "'<0.5' is not a number"),
        (["20.5", "21.5", "oops"], "'oops' is not a number"),
    ],
)
def test_invalid_cells_are_rejected(cells, message):
    with pytest.raises(LatentDriftError, match=message):
        read_contents(create_frame(len(cells), u=cells), inputs="u", missing=["Bad"])


@pytest.mark.parametrize(("cell", "value"), [("1,25", 1.25), ("1,125", 1.125)])
def test_decimal_commas_with_a_late_status_word(cell, value):
    """The file is long enough that pandas infers the types of several chunks separately."""
    header = ";".join(f"y{index}" for index in range(20))
    row = ";".join([cell] * 20)
    text = "\n".join([header, *[row] * 39_999, row.replace(cell, "ERR", 1)])
    expected_values = np.full((40_000, 20), value)
    expected_values[-1, 0] = np.nan
    assert_array_equal(read_contents(text, missing=["ERR"], decimal="comma").outputs, expected_values)


def test_stray_point_does_not_make_commas_thousands():
    text = "n;y\n1;12.5\n" + "1;1,125\n" * 30
    with pytest.raises(LatentDriftError, match=r"data\.decimal"):
        read_contents(text, outputs="y")


def test_sheet_with_one_text_cell(tmp_path):
    path = tmp_path / "log.xlsx"
    pd.DataFrame({"y": [12.5, 2.375, "1,125"]}).to_excel(path, index=False)
    assert_array_equal(read_files(path, FileSettings(decimal="comma")).outputs[:, 0], [12.5, 2.375, 1.125])
    with pytest.raises(LatentDriftError, match=r"data\.decimal"):
        read_files(path, FileSettings())


@pytest.mark.parametrize("code", [-200, -99999999])
def test_advice_names_the_exact_missing_code(code):
    frame = pd.DataFrame({"y": [code if index % 9 == 0 else index for index in range(1, 40)]})
    with pytest.raises(LatentDriftError, match=rf"data\.missing=\[{code}\]"):
        read_contents(frame)


def test_groups_rows_and_missing_codes():
    text = "run,time,y\nz,0,9\nb,0,1\na,5,-200\nb,1,ERR\na,7,4\n"
    series = read_contents(text, group="run", outputs="y", rows=[1, 5], missing=[-200, "ERR"])
    assert [row_indices.tolist() for row_indices in series.trajectories] == [[0, 2], [1, 3]]
    assert_array_equal(series.dt[2:], [1, 2])
    assert_array_equal(series.outputs[:, 0], [1, np.nan, np.nan, 4])


def test_group_names_are_compared_as_text():
    series = read_sample("group_float", group="batch")
    assert [series.labels["batch"][row_indices[0]] for row_indices in series.trajectories] == ["1.1", "1.10"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_group_named_like_a_blank(tmp_path, suffix):
    path, frame = tmp_path / f"log.{suffix}", create_frame(4, region=["NA", "NA", "EU", "EU"])
    (frame.to_csv if suffix == "csv" else frame.to_excel)(path, index=False)
    assert read_files(path, FileSettings(group="region")).labels["region"].tolist() == ["NA", "NA", "EU", "EU"]
