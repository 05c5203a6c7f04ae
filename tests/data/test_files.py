"""File formats and layouts."""

import bz2
import gzip
import lzma

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_files import REFERENCE_VALUES, read_contents, read_sample
from scipy.io import savemat

from latentdrift import FileSettings, LatentDriftError, limits, read_files

CSV_TEXT = "time,u,y\n0,1.5,20.25\n0.5,-2,\n1,0.125,1021.5\n2,4,22\n"
EUROPEAN_TEXT = CSV_TEXT.replace(",", ";").replace(".", ",")
FRAME = pd.DataFrame({"time": [0, 0.5, 1, 2], "u": [1.5, -2, 0.125, 4], "y": [20.25, np.nan, 1021.5, 22]})
ROLES = {"time": "time", "inputs": ["u"], "outputs": ["y"]}


def assert_equals_frame(series):
    assert_array_equal(series.outputs, FRAME[["y"]])
    assert_array_equal(series.inputs, FRAME[["u"]])
    assert_allclose(series.dt[1:], [0.5, 0.5, 1])


@pytest.mark.parametrize(
    "contents",
    [
        CSV_TEXT,
        EUROPEAN_TEXT,
        EUROPEAN_TEXT.replace("1021", "1.021"),
        CSV_TEXT.replace("1021.5", '"1,021.5"'),
        CSV_TEXT.replace(",", "\t"),
        CSV_TEXT.replace(",", "|"),
        CSV_TEXT.replace(",", ", "),
        CSV_TEXT.replace(",\n", ",NaN\n").replace(",", "   "),
        CSV_TEXT.replace("\n", "\r\r\n"),
        CSV_TEXT.replace("\n", "\r"),
        CSV_TEXT.replace("\n", ",,\n"),
        CSV_TEXT.replace("-", "−"),
        CSV_TEXT.replace("\n1,", "\n\n,,\n1,") + ",,\n\n",
        "Rig 3, run 12\n\n" + CSV_TEXT,
        "Export,,\n" + CSV_TEXT.replace("y\n", "y\ns,V,mm\n"),
        CSV_TEXT.replace("y\n", "y\ns,1/min,1\n"),
        CSV_TEXT.replace("time,u,y", "Time [s], U (V) ,Ý"),
        CSV_TEXT.encode("utf-8-sig"),
        CSV_TEXT.encode("utf-16"),
    ],
)
def test_text_dialects(contents):
    assert_equals_frame(read_contents(contents, **ROLES))


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "y (°C)"), ("cp1251", "Уровень")])
def test_code_page_needs_the_encoding_setting(encoding, name):
    contents = CSV_TEXT.replace("y", name).encode(encoding)
    assert read_contents(contents, encoding=encoding).columns.outputs == ["u", name]
    with pytest.raises(LatentDriftError, match=r"data\.encoding"):
        read_contents(contents)


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_text(tmp_path, monkeypatch, suffix, codec):
    path = tmp_path / f"log.csv.{suffix}"
    path.write_bytes(codec.compress((CSV_TEXT + "\n" * 1000).encode()))
    assert_equals_frame(read_files(path, FileSettings(**ROLES)))
    monkeypatch.setattr(limits, "FILE_BYTES", 500)
    with pytest.raises(LatentDriftError, match="decompressed file exceeds 500"):
        read_files(path, FileSettings(**ROLES))


def test_columns_by_index_without_a_header():
    series = read_contents(CSV_TEXT.partition("\n")[2], time=0, inputs=[1], outputs=[2])
    assert_equals_frame(series)
    assert series.columns.outputs == ["2"]


@pytest.mark.parametrize(
    ("name", "output_names"), [("toa5", ["flow", "level"]), ("units3", ["flow", "level"]), ("desc", ["FI101", "LI102"])]
)
def test_titles_and_metadata_rows_are_not_samples(name, output_names):
    series = read_sample(name)
    assert series.columns.outputs == output_names
    assert_array_equal(series.outputs, REFERENCE_VALUES)
    assert_array_equal(series.dt[1:], 60)


def test_numbered_channels_above_a_row_of_units():
    assert read_contents(CSV_TEXT.replace("u,y\n", "101,102\ns,V,mm\n")).columns.outputs == ["101", "102"]


def test_leading_status_rows_are_samples():
    expected_values = np.vstack([np.full((3, 2), np.nan), REFERENCE_VALUES[3:]])
    assert_array_equal(read_sample("bad_first3_all", missing=["Bad"]).outputs, expected_values)
    with pytest.raises(LatentDriftError, match=r"row 0, column 'flow'.*data\.missing"):
        read_sample("bad_first3_all")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "mat", "npz", "npy"])
def test_binary_formats(tmp_path, suffix):
    path = tmp_path / f"log.{suffix}"
    arrays = {name: column.to_numpy() for name, column in FRAME.items()}
    writers = {
        "xlsx": lambda: FRAME.to_excel(path, index=False, startrow=2),
        "parquet": lambda: FRAME.to_parquet(path),
        "mat": lambda: savemat(path, arrays | {"rate": 2.0}),
        "npz": lambda: np.savez(path, **arrays),
        "npy": lambda: np.save(path, FRAME.to_records(index=False)),
    }
    writers[suffix]()
    assert_equals_frame(read_files(path, FileSettings(**ROLES)))


def test_big_endian_array(tmp_path):
    np.save(tmp_path / "log.npy", FRAME.to_numpy().astype(">f8"))
    assert_equals_frame(read_files(tmp_path / "log.npy", FileSettings(time=0, inputs=1, outputs=2)))
    assert read_files(tmp_path / "log.npy", FileSettings(group=0)).columns.outputs == ["1", "2"]


def test_sheet_by_numeric_name_or_index(tmp_path):
    path = tmp_path / "log.xlsx"
    with pd.ExcelWriter(path) as writer:
        (FRAME + 1).to_excel(writer, sheet_name="2023", index=False)
        FRAME.to_excel(writer, sheet_name="2024", index=False)
    for sheet in (2024, "2024", 1):
        assert_equals_frame(read_files(path, FileSettings(sheet=sheet, **ROLES)))
    with pytest.raises(LatentDriftError, match=r"data\.sheet"):
        read_files(path, FileSettings())


def test_matlab_structs_with_the_same_field(tmp_path):
    path = tmp_path / "log.mat"
    savemat(path, {"train": {"y": [1.0, 5, 2], "u": [0.0, 1, 0]}, "test": {"y": [7.0, 3]}})
    for name, expected_values in {"train.y": [1, 5, 2], "test.y": [7, 3], "u": [0, 1, 0], "train.u": [0, 1, 0]}.items():
        assert_array_equal(read_files(path, FileSettings(outputs=[name])).outputs[:, 0], expected_values)
    with pytest.raises(LatentDriftError, match=r"\['train\.y', 'test\.y'\]"):
        read_files(path, FileSettings(outputs=["y"]))


def test_empty_rows_without_a_clock_are_missing_samples():
    assert_array_equal(read_contents("a,b\n1,2\n,\n3,4\n").outputs[:, 0], [1, np.nan, 3])
    assert_array_equal(read_contents("a\n1\n2\n\n3\n").outputs[:, 0], [1, 2, np.nan, 3])


def test_each_file_of_a_glob_is_a_trajectory(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME[:3][["y", "u", "time"]].to_csv(tmp_path / "b.csv", index=False)
    series = read_files(tmp_path / "*.csv", FileSettings())
    assert [len(row_indices) for row_indices in series.trajectories] == [4, 3]
    assert_array_equal(series.outputs[:3], series.outputs[4:])


@pytest.mark.parametrize(
    ("contents", "settings", "message"),
    [
        (CSV_TEXT, {"outputs": "z"}, "no column 'z'"),
        (CSV_TEXT.replace("22\n", "2x2\n"), {"outputs": "y"}, "row 3, column 'y': '2x2' is not a number"),
        (CSV_TEXT.replace("20.25", "oops"), {"outputs": "y"}, "row 0, column 'y'"),
        (CSV_TEXT.replace("22\n", "inf\n"), {"outputs": "y"}, "row 3, column 'y'.* not finite"),
        (CSV_TEXT.replace("\n1,", "\n0.5,"), {}, "row 2, column 'time'.* not later"),
        (CSV_TEXT.replace("\n1,", "\n,"), {}, "row 2, column 'time'.* not a time"),
        (CSV_TEXT + "Total,3.6,1063\n", {}, "row 4, column 'time': 'Total' is not a time$"),
        (CSV_TEXT.replace("22\n", "22,5\n"), {}, "row 3 has more values"),
        (CSV_TEXT, {"rows": [0, 9]}, "there are 4 rows"),
        (CSV_TEXT, {"encoding": "klingon"}, "data.encoding"),
        (CSV_TEXT, {"timezone": "Berlin"}, "data.timezone"),
        (CSV_TEXT, {"tag_column": "u"}, "data.value_column"),
        ("y,y\n1,2\n", {"outputs": "y"}, "several columns"),
        ("a b c\n1 2 3\n4 5\n6 7 8\n", {}, "row 1 has too few values"),
        ("date,y\n01/02/2024,1\n02/02/2024,2\n", {}, "data.date_order"),
        ("a;y\n1;1,234\n2;2,345\n", {"outputs": "y"}, "data.decimal"),
        ("1,5\n2,25\n", {}, "data.decimal"),
        ("0,1\n0.5,2.5\n", {}, "data.header"),
        ("time,y\n", {}, "no rows"),
        ("", {}, "empty"),
    ],
)
def test_errors_name_the_cause(contents, settings, message):
    with pytest.raises(LatentDriftError, match=message):
        read_contents(contents, **settings)


def test_column_limit():
    with pytest.raises(LatentDriftError, match="limit is 1,000"):
        read_contents((",".join(["1.5"] * (limits.COLUMNS + 1)) + "\n") * 3)


def test_every_public_file_loads(data_directory):
    paths = [path for path in data_directory.rglob("*.*") if path.suffix != ".md"]
    assert paths
    for path in paths:
        series = read_files(path, FileSettings(missing=[-200] if "air" in path.parent.name else None))
        if path.name == "d00.dat":  # published with one row for each variable
            assert series.outputs.shape == (52, 500)
        else:
            assert len(series) >= 100
