"""Recognising and parsing time columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_files import create_frame, read_contents, read_sample

from latentdrift import FileSettings, LatentDriftError, read_files
from latentdrift.data.files import TrainingColumns
from latentdrift.series import Columns

TRAINING_COLUMNS = TrainingColumns(Columns(["y"], [], []), time=["time"], group=[])
MINUTES = pd.date_range("2024-03-13 23:50", periods=30, freq="min")


@pytest.mark.parametrize(
    ("times", "settings"),
    [
        (["2024-01-31 23:00", "2024-02-01 00:00:00", "2024-02-01T02:00:00.0"], {}),
        (["31.01.2024 23:00", "01.02.2024 00:00", "01.02.2024 02:00"], {}),
        (["31.01.24 23:00:00,5", "01.02.24 00:00:00,5", "01.02.24 02:00:00,5"], {}),
        (["1/31/2024 11:00 PM", "2/1/2024 12:00 AM", "2/1/2024 2:00 AM"], {}),
        (["Wed 31/01/2024, 23:00", "Thu 01/02/2024, 00:00", "Thu 01/02/2024, 02:00"], {}),
        (["01/02/2024 23:00", "02/02/2024 00:00", "02/02/2024 02:00"], {"date_order": "day_first"}),
        (["11-01-02 23:00", "11-01-03 00:00", "11-01-03 02:00"], {"date_order": "year_first"}),
        (["2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00", "2024-03-31T05:00+02:00"], {}),
        (["2024-03-31 01:00 GMT+1", "2024-03-31 03:00 GMT+2", "2024-03-31 05:00 GMT+2"], {}),
        (["2024-03-31 01:00 CET", "2024-03-31 03:00 CEST", "2024-03-31 05:00 CEST"], {}),
        (["2024-11-03 01:00 EDT", "2024-11-03 01:00 EST", "2024-11-03 03:00 EST"], {}),
        (["2024-01-31 01:00 CET", "2024-01-31 02:00 CET", "2024-01-31 04:00 CET"], {}),
        (["2024-10-27 02:00", "2024-10-27 02:00", "2024-10-27 04:00"], {"timezone": "Europe/Berlin"}),
        (["31 Jan 2024 23:00", "1 Feb 2024 00:00", "1 Feb 2024 02:00"], {}),
        (["31-JAN-24 23:00", "01-FEB-24 00:00", "01-FEB-24 02:00"], {}),
        (["Wed Jan 31 23:00:00 2024", "Thu Feb  1 00:00:00 2024", "Thu Feb  1 02:00:00 2024"], {}),
        (["20240131T230000", "20240201T000000", "20240201T020000"], {}),
        (["202401312300", "202402010000", "202402010200"], {}),
        (["09:00:00", "10:00:00", "12:00:00"], {}),
        (["11:00 PM", "12:00 AM", "2:00 AM"], {}),
        (["23:00:00", "24:00:00", "26:00:00"], {}),
        (["0 days 23:00:00", "1 days 00:00:00", "1 days 02:00:00"], {}),
    ],
)
def test_time_formats_under_an_arbitrary_name(times, settings):
    for ordered_times in (times, times[::-1]):
        series = read_contents(create_frame(3, when=ordered_times), **settings)
        assert_array_equal(series.dt[1:], [3600, 7200])


@pytest.mark.parametrize(
    ("name", "settings", "interval"),
    [
        ("t_numeric", {}, 0.1),
        ("yyyymmdd", {}, 86_400),
        ("compact", {}, 60),
        ("yymmdd", {}, 6 * 3600),
        ("minutes_seconds", {}, 1),
        ("midnight", {}, 60),
        ("dst_spring_10min", {"timezone": "Europe/Berlin"}, 600),
        ("dst_autumn_10min", {"timezone": "Europe/Berlin"}, 600),
    ],
)
def test_sample_files_have_even_steps(name, settings, interval):
    series = read_sample(name, **settings)
    assert series.columns.outputs == ["flow", "level"]
    assert_array_equal(series.dt[1:], np.full(39, interval))


@pytest.mark.parametrize(
    ("columns", "interval"),
    [
        ({"Date": MINUTES.strftime("%d/%m/%Y"), "Time": MINUTES.strftime("%H.%M.%S")}, 60),
        ({"Datum": MINUTES.strftime("%d.%m.%Y"), "Uhr": MINUTES.strftime("%H:%M")}, 60),
        ({"date": MINUTES.strftime("%Y-%m-%d"), "Heure": MINUTES.strftime("%H:%M")}, 60),
        ({"date": MINUTES.strftime("%Y%m%d"), "time": MINUTES.strftime("%H%M%S")}, 60),
        ({"day": pd.date_range("2024-03-13", periods=30).strftime("%d/%m/%y")}, 86_400),
        ({"day": pd.date_range("2024-03-13", periods=30).strftime("%d-%b-%Y").str.upper()}, 86_400),
        ({"lap": pd.date_range("2024-03-13 00:59:50", periods=30, freq="s").strftime("%M:%S.0")}, 1),
        ({"lap": pd.date_range("2024-03-13 00:59:50", periods=30, freq="s").strftime("%M:%S")}, 1),
        ({"time": MINUTES.strftime("%H%M%S")}, 60),
        ({"time": 100 * np.arange(30)}, 100),
        ({"when": pd.date_range("2024-03-13", periods=30).strftime("%y%m%d")}, 86_400),
        ({"when": MINUTES.strftime("%Y%m%d%H%M%S.5")}, 60),
        ({"when": MINUTES.strftime("%Y年%m月%d日 %H:%M")}, 60),
        ({"when": MINUTES.strftime("%m/%d  %H:%M:%S")}, 60),
        ({"Sekunden": 0.25 * np.arange(30)}, 0.25),
        ({"record": np.arange(30), "elapsed_ms": 20 * np.arange(30)}, 20),
        ({"logged": 1_700_000_000 - 5 * np.arange(30)}, 5),
        ({"T [s]": 0.5 * np.arange(30)}, 0.5),
    ],
)
def test_clock_is_recognised_by_its_contents(columns, interval):
    series = read_contents(create_frame(**columns))
    assert series.columns.outputs == ["y"]
    assert_allclose(series.dt[1:], interval)


def test_monotonic_signals_are_not_clocks():
    frame = create_frame(T=80 - 60 * 0.9 ** np.arange(30), ramp=0.5 * np.arange(30), time_left=30 - 0.5 * np.arange(30))
    assert read_contents(frame).columns.outputs == ["T", "ramp", "time_left", "y"]


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"start": MINUTES, "end": MINUTES.shift(1)}, {}, "select one with data.time"),
        ({"when": ["24-03-13", "24-03-14"]}, {}, "data.date_order to day_first or year_first"),
        ({"date": [*range(20240210, 20240231)]}, {}, "row 20.* not a date"),
        ({"when": ["13/03/2024", "03/14/2024"]}, {}, "row 1.* day_first order"),
        ({"when": ["2024-03-13 20:00Z", "2024-03-13 21:00"]}, {}, "row 1.* UTC offset"),
        ({"when": ["2024-03-13 20:00 CET", "2024-03-13 21:00 EST"]}, {}, "mixes the time zones"),
        ({"when": ["2024-03-31 01:30", "2024-03-31 02:30"]}, {"timezone": "Europe/Berlin"}, "row 1.* does not exist"),
        ({"when": ["2024-10-27 01:30", "2024-10-27 02:30"]}, {"timezone": "Europe/Berlin"}, "row 1.* occurs twice"),
    ],
)
def test_ambiguous_clocks_are_rejected(columns, settings, message):
    with pytest.raises(LatentDriftError, match=message):
        read_contents(pd.DataFrame(columns).assign(y=1.5), **settings)


def test_repeated_local_hour_advises_only_the_timezone():
    with pytest.raises(LatentDriftError, match=r"row 18.*data\.timezone") as error:
        read_sample("dst_autumn_10min")
    assert "data.dt" not in str(error.value)
    assert "sort" not in str(error.value)


@pytest.mark.parametrize(("times", "advises_dt"), [([0, 0, 1, 1, 2, 2], True), ([0, 1, 2, 0, 1, 2], False)])
def test_fixed_interval_is_advised_only_for_a_coarse_clock(times, advises_dt):
    with pytest.raises(LatentDriftError, match=r"data\.group") as error:
        read_contents(create_frame(6, time=times))
    assert ("data.dt" in str(error.value)) == advises_dt


@pytest.mark.parametrize("columns", [{"t_s": 0.2 * np.arange(30)}, {}])
def test_absent_training_clock_is_rejected(columns):
    frame = create_frame(**columns)
    with pytest.raises(LatentDriftError, match=r"no column \['time'\].*data\.time.*data\.dt"):
        read_contents(frame, TRAINING_COLUMNS)
    assert read_contents(frame, TRAINING_COLUMNS, dt=0.5).typical_dt == 0.5


def test_renamed_clock_is_accepted_if_selected_or_dated():
    assert read_contents(create_frame(t_s=0.2 * np.arange(30)), TRAINING_COLUMNS, time="t_s").typical_dt == 0.2
    assert read_contents(create_frame(when=MINUTES), TRAINING_COLUMNS).typical_dt == 60


@pytest.mark.parametrize("columns", [{"t_min": np.arange(30) / 60}, {}])
def test_files_must_have_the_same_clock(tmp_path, columns):
    create_frame(t_s=np.arange(30)).to_csv(tmp_path / "a.csv", index=False)
    create_frame(**columns).to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(LatentDriftError, match=r"b\.csv: its time columns"):
        read_files(tmp_path / "*.csv", FileSettings())
