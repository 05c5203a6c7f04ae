"""A tracker's output for a row depends only on the earlier rows, however they are divided among calls."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import latentdrift as ld

TRACKER_DIRECTORY = Path(__file__).parent / "stored" / "version-1" / "trackers"
TRACKER_NAMES = sorted(path.stem for path in TRACKER_DIRECTORY.glob("*.ckpt"))
BLOCK_LENGTH = 25


def load_tracker_case(name):
    """Return a model of one tracker design, with outputs and inputs of its plant."""
    data = np.load(TRACKER_DIRECTORY / f"{name}.npz")
    return ld.Checkpoint.load(TRACKER_DIRECTORY / f"{name}.ckpt").model, data["outputs"], data["inputs"]


def corrupt_rows(outputs, inputs, rng):
    """Return copies with missing values, sparse rows, and outliers of many sizes."""
    outputs, inputs = outputs.copy(), inputs.copy()
    row_count, output_count = outputs.shape
    is_sparse_row = rng.random((row_count, 1)) < 0.2
    is_retained = np.arange(output_count) == rng.integers(output_count, size=(row_count, 1))
    outputs[is_sparse_row & ~is_retained] = np.nan
    outputs[rng.random(outputs.shape) < 0.05] = np.nan
    inputs[rng.random(inputs.shape) < 0.1] = np.nan
    is_outlier = rng.random(outputs.shape) < np.where(is_sparse_row, 0.5, 0.05)
    return outputs + is_outlier * 10 ** rng.uniform(0, 3, outputs.shape), inputs


def assert_equal_rows(actual, expected, actual_rows=slice(None), expected_rows=slice(None)):
    for name, actual_column, expected_column in zip(actual._fields, actual, expected, strict=True):
        assert_array_equal(actual_column[actual_rows], expected_column[expected_rows], err_msg=name)


def test_outlier_in_last_row_of_block_does_not_change_earlier_prediction():
    model, outputs, inputs = load_tracker_case("filter_gradient")
    outputs, inputs = outputs[42:117].copy(), inputs[42:117]
    outputs[60, 1:] = np.nan
    outputs[60, 0] += 10
    expected = ld.Stream(model).track(outputs, inputs)
    outputs[74, 0] += 50
    assert_equal_rows(ld.Stream(model).track(outputs, inputs), expected)


@pytest.mark.parametrize("name", TRACKER_NAMES)
def test_later_rows_do_not_change_earlier_outputs(name):
    model, outputs, inputs = load_tracker_case(name)
    outputs, inputs = outputs[: 3 * BLOCK_LENGTH], inputs[: 3 * BLOCK_LENGTH]
    # A row near the end of a block has the most earlier rows that are processed together with it.
    for seed, first_changed_row in enumerate([0, 1, 12, 22, 23, 24, 25, 47, 48, 49]):
        rng = np.random.default_rng(seed)
        encoder_rate = 0.01 * (seed % 2)
        original = corrupt_rows(outputs, inputs, rng)
        replacement = corrupt_rows(outputs + 30 * rng.normal(size=outputs.shape), -inputs, rng)
        is_changed = np.arange(len(outputs))[:, None] >= first_changed_row
        changed = (np.where(is_changed, new, old) for new, old in zip(replacement, original, strict=True))
        expected, actual = (ld.Stream(model, encoder_rate).track(*rows) for rows in (original, changed))
        unaffected_rows = slice(first_changed_row + 1)
        assert_equal_rows(actual, expected, unaffected_rows, unaffected_rows)
        assert not np.array_equal(actual.variance, expected.variance)


@pytest.mark.parametrize("name", TRACKER_NAMES)
def test_row_by_row_equals_one_call(name):
    model, outputs, inputs = load_tracker_case(name)
    rng = np.random.default_rng(0)
    outputs, inputs = corrupt_rows(outputs[:50], inputs[:50], rng)
    steps = rng.choice([1, 3], len(outputs), p=[0.9, 0.1])
    expected, stream = ld.Stream(model).track(outputs, inputs, steps), ld.Stream(model)
    for row in range(len(outputs)):
        rows = slice(row, row + 1)
        assert_equal_rows(stream.track(outputs[rows], inputs[rows], steps[rows]), expected, expected_rows=rows)


@pytest.mark.parametrize("encoder_rate", [0, 0.01])
@pytest.mark.parametrize("name", TRACKER_NAMES)
def test_saved_stream_continues_exactly(name, encoder_rate, tmp_path):
    model, outputs, inputs = load_tracker_case(name)
    outputs, inputs = corrupt_rows(outputs[:90], inputs[:90], np.random.default_rng(1))
    stream = ld.Stream(model, encoder_rate)
    stream.track(outputs[:37], inputs[:37])
    stream.save(tmp_path / "stream.state")
    actual = ld.Stream.load(tmp_path, model).track(outputs[37:], inputs[37:])
    assert_equal_rows(actual, stream.track(outputs[37:], inputs[37:]))


def test_stream_saved_as_dynamics_alarm_starts_continues_exactly(tmp_path):
    """The alarm shortens the estimator's memory, which must not change the fit that a loaded stream recomputes."""
    model, outputs, inputs = load_tracker_case("filter_without_spares")
    steps = np.load(TRACKER_DIRECTORY / "filter_without_spares.npz")["steps"]
    expected, stream = ld.Stream(model).track(outputs, inputs, steps), ld.Stream(model)
    stop = np.flatnonzero(expected.alarm == 2)[3]
    stream.track(outputs[:stop], inputs[:stop], steps[:stop])
    stream.save(tmp_path / "stream.state")
    actual = ld.Stream.load(tmp_path, model).track(outputs[stop:], inputs[stop:], steps[stop:])
    assert_equal_rows(actual, expected, expected_rows=slice(stop, None))
