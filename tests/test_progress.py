"""Long tasks show a progress bar with a total and the remaining time."""

import re

import pandas as pd
import pytest

from latentdrift.reporting import progress

SMALL_DATA = "model=known data.trajectories=2 data.steps=60"


@pytest.fixture
def get_finished_bars(monkeypatch, capsys):
    """A function that returns the totals of the bars that reached 100% and ended their line."""
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    return lambda: [int(total) for total in re.findall(r" (\d+)/\1 \[[\d:]+<00:00[^\r]*\n", capsys.readouterr().err)]


@pytest.mark.parametrize(
    ("overrides", "expected_total"),
    [
        (f"task=filter {SMALL_DATA}", 120),
        (f"task=forecast {SMALL_DATA}", 120),
        (f"task=compare task.filters=[ekf,bootstrap] {SMALL_DATA}", 240),
        ("task=perturb model=known data.steps=60 task.filters=[ekf] task.perturbations=3 task.repeats=2", 720),
    ],
)
def test_task_shows_progress(run, get_finished_bars, overrides, expected_total):
    run(*overrides.split())
    assert get_finished_bars() == [expected_total]


def test_tracking_in_chunks_shows_progress_and_changes_no_result(run, get_finished_bars, small_runs, monkeypatch):
    monkeypatch.setattr("latentdrift.tasks.track._CHUNK_ROW_COUNT", 37)
    chunked = run("task=track", f"ckpt_path={small_runs['train']}", "data=switched_linear", "data.steps=200")
    assert get_finished_bars() == [200]
    pd.testing.assert_frame_equal(chunked.table("track.csv"), pd.read_csv(small_runs["track"] / "track.csv"))


def test_short_work_prints_nothing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 60)
    with progress.create_progress_bar("filtering", 10, "rows") as progress_bar:
        progress_bar.update(10)
    assert capsys.readouterr().err == ""
