"""The verdict, the headline and the charts of `report.html`."""

import base64
import html
import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import create_generator, simulate_plant_log
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.evaluation.assessment import Assessment
from latentdrift.evaluation.predictions import compute_one_step_metrics
from latentdrift.evaluation.verdict import check_accuracy, check_residuals
from latentdrift.reporting import figures
from latentdrift.reporting.charts import Panel, Trace, plot_record
from latentdrift.reporting.images import encode_data_url
from latentdrift.reporting.page import render_report
from latentdrift.reporting.prediction_sections import add_assessments
from latentdrift.reporting.result import Result, Section
from latentdrift.reporting.sweep_figures import compute_mean_interval


def read_page(run):
    return (run.path / "report.html").read_text("utf-8")


def get_verdict(run):
    return html.unescape(" ".join(re.findall(r'<p class="warning">(.*)</p>', read_page(run))))


def parse_charts(page):
    return [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', page)]


def decode_trace(trace):
    return trace["offset"] + np.frombuffer(base64.b64decode(trace["arrays"][0]), "<f4").astype(float)


def assess_predictions(series, predicted, std):
    is_scored, predicted_std = series.position > 0, np.full_like(predicted, std)
    metrics = compute_one_step_metrics(series, predicted, predicted_std, None, is_scored)
    return Assessment.from_one_step(series, predicted, predicted_std, is_scored, metrics)


def check_linear_model(seed, row_count, **changed_matrices):
    """Return the verdict on the Kalman filter of a first-order plant, with `changed_matrices` in its model."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=row_count // 5).repeat(5)
    states = lfilter([0, 1], [1, -0.8], inputs + 0.1 * rng.normal(size=row_count))
    series = ld.Series.from_arrays(states + 0.1 * rng.normal(size=row_count), inputs)
    matrices = {"A": 0.8, "B": 1, "C": 1, "Q": 0.01, "R": 0.01, "x0_mean": 0, "x0_cov": 0.01} | changed_matrices
    estimate = ld.run_filter(ld.ExtendedKalmanFilter(ld.LinearModel(**matrices)), series, create_generator())
    assessment = assess_predictions(series, estimate.predicted, estimate.predicted_std)
    return " ".join(check_accuracy(assessment) + check_residuals(assessment, estimate.used))


@given(seed=st.integers(0, 1000), row_count=st.sampled_from([30, 200, 3000]))
def test_the_true_model_fails_no_check(seed, row_count):
    assert check_linear_model(seed, row_count) == ""


@pytest.mark.parametrize(
    ("changed_matrices", "failure", "absent_failure"),
    [
        ({"Q": 0.002, "R": 0.002}, "band is too narrow", "not white"),
        ({"Q": 1, "R": 100}, "not white", "too narrow"),
        ({"B": 0.9}, "correlated with an input: y0 with u0", "lost to"),
        ({"B": -1, "Q": 10, "R": 10}, "lost to the last-value baseline", "too narrow"),
    ],
)
def test_each_fault_has_its_own_verdict(changed_matrices, failure, absent_failure):
    verdict = check_linear_model(0, 1000, **changed_matrices)
    assert failure in verdict and absent_failure not in verdict


def test_a_model_with_too_few_states_fails_its_verdict(run, tmp_path):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=100).repeat(6)
    outputs = lfilter([0, 1], [1, -1.6, 0.9], inputs) + 0.01 * rng.normal(size=600)  # a resonance
    pd.DataFrame({"u": inputs, "y": outputs}).to_csv(tmp_path / "log.csv", index=False)
    data_overrides = "data=file", f"data.path={tmp_path}/log.csv", "data.inputs=[u]"
    training = run("task=train", *data_overrides, "model.hidden=[]", "model.latent_size=1", "trainer.max_steps=5")
    assert "lost to the linear baseline" in get_verdict(training) and "not white" in get_verdict(training)


@pytest.mark.parametrize("pauses_in_gaps", [True, False])
def test_the_verdict_suggests_ignoring_the_clock_only_if_the_plant_pauses(run, tmp_path, pauses_in_gaps):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=420), "u": rng.normal(size=420)})
    is_weekday = log["date"].dt.day_of_week < 5
    log["u"] = log["u"].where(is_weekday).ffill()
    log = log[is_weekday] if pauses_in_gaps else log
    log["y"] = lfilter([0, 0.3], [1, -0.7], log["u"]) + 0.02 * rng.normal(size=len(log))
    log.loc[is_weekday].to_csv(tmp_path / "log.csv", index=False)
    data_overrides = "data=file", f"data.path={tmp_path}/log.csv", "data.inputs=[u]"
    training = run("task=train", *data_overrides, "model.hidden=[]", "model.latent_size=1", "trainer.refit=false")
    assert ("data.time=[]" in get_verdict(training)) == pauses_in_gaps


def test_a_good_model_passes_until_its_data_changes(plant, run, tmp_path):
    assert get_verdict(plant) == "" and "passed every check" in read_page(plant)
    assert "Free-run RMSE (y on the validation rows before the refit; fit 9" in read_page(plant)
    assert "was refitted" in read_page(plant)
    log = simulate_plant_log(300, 1)
    log.loc[200:, "u"] *= 3
    log.loc[100, "y"] += 50
    log.to_csv(tmp_path / "changed.csv", index=False)
    verdict = get_verdict(run("task=filter", f"ckpt_path={plant}", "data=file", f"data.path={tmp_path}/changed.csv"))
    assert "outside the training range of u" in verdict and "outliers in these rows were rejected" in verdict


def test_many_sensors_lead_with_the_targets_and_the_worst():
    rng = np.random.default_rng(0)
    signals = rng.normal(size=(500, 20)).cumsum(0)
    errors = 0.01 * rng.normal(size=signals.shape)
    errors[300:340, 17] += 5
    series = replace(ld.Series.from_arrays(signals + errors), target_indices=(12,))
    predicted = signals.copy()
    predicted[0] = 1e6  # a diffuse prior
    assessment, result = assess_predictions(series, predicted, 0.01), Result("Probe", None)
    add_assessments(result, [assessment])
    assert list(result.headline) == ["one_step_rmse/y12"]
    assert assessment.select_objective(has_common_unit=False) == "one_step_nrmse"
    assert result.metrics["one_step_nrmse"] == pytest.approx(0.01 / signals[:, 12].std(), rel=0.1)
    panels = parse_charts(render_report(result, "", ""))[0]["panels"]
    assert [panel["title"] for panel in panels[:3]] == ["y12", "Residual of y12", "y17"]
    assert np.nanmax(decode_trace(panels[0]["traces"][1])) < 1e3
    assert set(range(300, 340)) <= set(assessment.find_worst_stretch(17))


def test_a_long_record_keeps_its_peaks_within_the_size_limit():
    values = 1e9 + np.random.default_rng(0).normal(size=1_000_000)
    values[[123_457, 999_999]] = 1e9 + 50, 1e9 - 70
    name = "</script><b>温度"
    panels = [Panel(name, [Trace(name, values, (values - 1, values + 1))])] * 4
    sections = [Section(name, name, plot_record(ld.Series.from_arrays(values), panels))] * 3
    page = render_report(Result("Probe", None, sections=sections), "", "")
    assert len(page.encode()) < 5e6 and "</script><b>" not in page
    chart = parse_charts(page)[0]
    plotted = decode_trace(chart["panels"][0]["traces"][0])
    positions = np.frombuffer(base64.b64decode(chart["positions"]))
    assert chart["panels"][0]["title"] == name and (positions[0], positions[-1]) == (0, 999_999)
    assert (plotted.min(), plotted.max()) == pytest.approx((1e9 - 70, 1e9 + 50), abs=1e-3)
    assert abs(positions[plotted.argmax()] - 123_457) < chart["bucketSize"]


def test_a_static_figure_leaves_other_scripts_to_the_browser():
    figure, (panel,) = figures.create_panels(1)
    panel.set_title("温度")
    media_type, _, contents = encode_data_url(figure).partition(",")
    assert "svg" in media_type and "温度</text>" in base64.b64decode(contents).decode()


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("test/coverage", (0, 1)), ("val/free_run_rmse/y", (0, 4.512)), ("log_likelihood", (-3.112, 4.512))],
)
def test_an_interval_stays_in_the_range_of_its_metric(metric, expected):
    assert compute_mean_interval(pd.Series([0.4, 1.0]), metric)[1:] == pytest.approx(expected, abs=1e-3)


def test_filtered_outputs_are_those_of_the_kalman_filter(run, tmp_path):
    pd.DataFrame({"y": [4.0, 10.0]}).to_csv(tmp_path / "log.csv", index=False)
    model = (
        "model=linear model.A=[[1]] model.C=[[2]] model.Q=[[0.5]] model.R=[[4]] model.x0_mean=[0] model.x0_cov=[[1]]"
    )
    table = run("task=filter", "filter=ekf", *model.split(), "data=file", f"data.path={tmp_path}/log.csv").table(
        "estimates.csv"
    )
    assert table["y_filtered"].tolist() == pytest.approx([2, 6])  # the Kalman gain of the output is 1/2 at both rows
    assert table["y_filtered_std"].tolist() == pytest.approx([2**0.5] * 2)
