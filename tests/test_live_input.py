"""`data.path=-`: piped rows give the table of the same rows in a file."""

import io
import os
import signal
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import run_command, simulate_plant_log

import latentdrift as ld
from latentdrift.data import live
from latentdrift.reporting.tables import build_row_table, format_csv_rows, write_csv


@pytest.fixture(scope="module")
def live_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("live")
    create_log(400, 0).to_csv(directory / "log.csv", index=False)
    overrides = f"data=file data.path={directory}/log.csv data.inputs=[u] model.lags=3 trainer.max_steps=1"
    return run_command(directory / "run", "model=recursive_ssm", "trainer.refit=false", *overrides.split())


def create_log(row_count, seed):
    times = pd.date_range("2024-03-01 23:00", periods=row_count, freq="min")
    return simulate_plant_log(row_count, seed)[["u", "y"]].round(6).assign(time=times)


@pytest.fixture
def pipe_text(live_checkpoint, tmp_path, monkeypatch, capfd):
    """A function that runs a task on text as its standard input, and returns the table and standard error."""

    def run_on_text(task, text):
        (tmp_path / "input.txt").write_text(text)
        capfd.readouterr()
        with (tmp_path / "input.txt").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            run_command(tmp_path / "live", f"task={task}", f"ckpt_path={live_checkpoint}", "data=file", "data.path=-")
        output, errors = capfd.readouterr()
        return pd.read_csv(io.StringIO(output)), errors

    return run_on_text


@pytest.mark.parametrize(("task", "table_name"), [("track", "track.csv"), ("filter", "estimates.csv")])
def test_piped_rows_equal_file_across_sigterm(run, live_checkpoint, pipe_text, tmp_path, monkeypatch, task, table_name):
    log = create_log(120, 1).drop(range(30, 33))
    log.loc[50:54, "y"], log.loc[70:, "y"] = None, log["y"] + 3
    log.to_csv(tmp_path / "log.csv", index=False)
    expected = run(f"task={task}", f"ckpt_path={live_checkpoint}", "data=file", f"data.path={tmp_path}/log.csv")
    header, *lines = (tmp_path / "log.csv").read_text().splitlines(keepends=True)

    def read_and_terminate(file_descriptor, size):
        signal.raise_signal(signal.SIGTERM)
        return read_bytes(file_descriptor, 2_500)

    read_bytes = os.read
    with monkeypatch.context() as patch:
        patch.setattr(live, "os", type("os", (), {"read": read_and_terminate}))
        first_table, _ = pipe_text(task, header + "".join(lines))
    assert 0 < len(first_table) < len(lines)

    # The second input repeats a row, and has lines with too few cells, a word, no valid time and an open quote.
    bad_lines = ["1,2\n", "0,oops,2024-03-02 05:00:00\n", "0,1,never\n", '"0,1,2\n']
    rest = lines[len(first_table) - 1 :]
    monkeypatch.setattr(live, "_READ_SIZE", 500)
    second_table, errors = pipe_text(task, "".join([header, *rest[:5], *bad_lines, *rest[5:]]))
    assert errors.count("Skipped line ") == 5
    actual = pd.concat([first_table, second_table], ignore_index=True).convert_dtypes()
    pd.testing.assert_frame_equal(
        actual.astype(object).fillna(""), expected.table(table_name).convert_dtypes().astype(object).fillna("")
    )


def test_live_rows_have_same_text_as_table_file(tmp_path):
    series = ld.Series.from_arrays(np.zeros(3))
    columns = [
        ("a", np.array([1.0, np.nan, 1.25e-9])),
        ("=name", np.array(["=x", "", "y; z"], object)),
        ("flag", np.array([True, False, True])),
        ("omitted", None),
        ("b", np.array([0.1, -3e22, 1 / 3], np.float32)),
        ("c", np.array([0.1, -3e22, 1 / 3])),
    ]
    write_csv(build_row_table(series, columns), tmp_path / "table.csv")
    assert format_csv_rows(series, columns, include_header=True) == (tmp_path / "table.csv").read_bytes()


def test_lines_are_yielded_before_input_ends():
    read_descriptor, write_descriptor = os.pipe()
    batches = live.read_lines(read_descriptor, None, lambda: False)
    os.write(write_descriptor, b"a\nb")
    assert next(batches) == ["a"]
    os.write(write_descriptor, b"c\nd")
    assert next(batches) == ["bc"]
    os.close(write_descriptor)
    assert list(batches) == [["d"]]
    os.close(read_descriptor)


def test_missing_column_ends_job(pipe_text, capfd):
    with pytest.raises(SystemExit, match="1"):
        pipe_text("track", "time,u,z\n2024-03-01 23:00:00,0,1\n")
    assert "standard input" in capfd.readouterr().err
