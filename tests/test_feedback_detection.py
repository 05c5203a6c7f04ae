"""Feedback must be told from feedthrough and from periodic inputs, on simulated logs whose wiring is known."""

import numpy as np
import pytest
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.ops.causality import Signals, detect_feedback


def has_feedback(outputs, inputs):
    return detect_feedback(Signals.build_from_series(ld.Series.from_arrays(outputs, inputs))).is_controlled[0]


@pytest.mark.parametrize("seed", range(4))
def test_quantised_controller_with_a_smooth_set_point_is_detected(seed):
    random, state, measured, integral, rows = np.random.default_rng(seed), 0.0, 0.0, 0.0, []
    for set_point in np.sin(np.arange(1000) / 40):
        y = state + random.normal(0, 0.04)
        measured += 0.3 * (y - measured)
        integral += 0.05 * (set_point - measured)
        u = 0.02 * round((set_point - measured + integral) / 0.02)
        rows.append((y, u))
        state += 0.05 * (u - state) + random.normal(0, 0.005)
    assert has_feedback(*np.transpose(rows))


@pytest.mark.parametrize("seed", range(8))
def test_rounded_sines_in_open_loop_are_not_feedback(seed):
    random, rows = np.random.default_rng(seed), np.arange(1200)
    inputs = np.round(25 * np.sin(rows / random.uniform(50, 100)) + 25 * np.sin(rows / random.uniform(12, 25)))
    outputs = lfilter([0, 0.015], [1, -0.985], inputs) + random.normal(0, 0.1, len(rows))
    assert not has_feedback(outputs, inputs)


@pytest.mark.parametrize("feedthrough", [-0.3, 0.3])
def test_feedthrough_of_a_smooth_input_is_not_feedback(feedthrough):
    random = np.random.default_rng(0)
    inputs = lfilter([0.2], [1, -0.98], random.normal(size=1500))
    outputs = lfilter([0, 0.1], [1, -0.9], inputs) + feedthrough * inputs + random.normal(0, 0.02, len(inputs))
    assert not has_feedback(outputs, inputs)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mode", ["thermostat", "periodic", "random"])
def test_on_off_input_is_feedback_only_under_a_thermostat(mode, seed):
    random = np.random.default_rng(seed)
    dwell_times = random.integers(20, 45, 100) if mode == "random" else np.full(100, 30)
    inputs, outputs = (np.arange(100) % 2).repeat(dwell_times)[:2000].astype(float), np.zeros(2000)
    loads, state = lfilter([0.1], [1, -0.995], random.normal(size=2000)), 0.0
    for row in range(1, 2000):
        state += (10 * inputs[row - 1] - 5 + loads[row] - state) / 100
        outputs[row] = state + random.normal(0, 0.03)
        if mode == "thermostat":
            inputs[row] = inputs[row - 1] if abs(outputs[row]) < 0.7 else outputs[row] < 0
    feedback = detect_feedback(Signals.build_from_series(ld.Series.from_arrays(outputs, inputs)))
    assert feedback.is_controlled[0] == (mode == "thermostat")
    assert not feedback.is_unexcited[0]
