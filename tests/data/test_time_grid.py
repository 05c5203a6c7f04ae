"""Seeded property tests against row-by-row reference implementations."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from latentdrift.data.time_grid import count_steps, expand_gaps, fill_forward
from latentdrift.series import Series, apply_forward_fill


@pytest.fixture(params=range(10))
def rng(request):
    return np.random.default_rng(request.param)


def draw_sparse_values(rng, row_count):
    values = rng.normal(size=(row_count, 3))
    return np.where(rng.random(values.shape) < rng.random(3), np.nan, values)


def test_fill_forward_equals_a_loop_however_the_rows_are_split(rng):
    values = draw_sparse_values(rng, rng.integers(2, 40))
    latest_values, ages = draw_sparse_values(rng, 1)[0], rng.integers(5, size=3)
    split_index = rng.integers(1, len(values))
    head = fill_forward(values[:split_index], latest_values, ages)
    tail = fill_forward(values[split_index:], head.values[-1], head.ages[-1])
    filled_values, filled_ages = np.vstack([head.values, tail.values]), np.vstack([head.ages, tail.ages])
    for index, row in enumerate(values):
        latest_values = np.where(np.isnan(row), latest_values, row)
        ages = np.where(np.isnan(row), ages + 1, 0)
        assert_array_equal(filled_values[index], latest_values)
        assert_array_equal(filled_ages[index], ages)


def test_forward_fill_stays_within_each_trajectory(rng):
    values, trajectory_ids, fallback = draw_sparse_values(rng, 40), rng.integers(4, size=40), rng.normal(size=3)
    filled_values = apply_forward_fill(values, Series.from_arrays(values, trajectory=trajectory_ids), fallback)
    latest_values = np.tile(fallback, (4, 1))
    for row, filled_row, trajectory_id in zip(values, filled_values, trajectory_ids, strict=True):
        latest_values[trajectory_id] = np.where(np.isnan(row), latest_values[trajectory_id], row)
        assert_array_equal(filled_row, latest_values[trajectory_id])


def test_count_steps_removes_jitter_and_is_at_least_one(rng):
    step_counts = rng.integers(0, 50, size=200)
    step_ratios = np.abs(step_counts + rng.uniform(-0.45, 0.45, size=200))
    assert count_steps(step_ratios).tolist() == [max(step_count, 1) for step_count in step_counts]


def test_expand_gaps_equals_a_loop(rng):
    step_counts = rng.integers(1, 6, size=rng.integers(1, 30))
    values = rng.normal(size=(len(step_counts), 2))
    expected_values, expected_row_indices = [], []
    for index, step_count in enumerate(step_counts):
        expected_values += [[-1, -1]] * (step_count - 1) + [values[index]]
        expected_row_indices += [index] * step_count
    expansion = expand_gaps(step_counts)
    assert_array_equal(expansion.scatter_rows(values, fill_value=-1), expected_values)
    assert_array_equal(expansion.row_indices, expected_row_indices)
