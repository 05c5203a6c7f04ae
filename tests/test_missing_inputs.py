"""The training grid of a log whose inputs have missing values and gaps."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import latentdrift as ld
from latentdrift.data.scaling import Scaling
from latentdrift.models.delay import Tap
from latentdrift.training.windows import Grid

IDENTITY_SCALING = Scaling(np.zeros(1), np.ones(1))


def test_missing_input_has_a_variance_only_if_it_changed():
    inputs = np.array([1, np.nan, 1, np.nan, 3, np.nan, np.nan, 2, 2])
    grid = Grid.build_from_series(ld.Series.from_arrays(np.zeros(9), inputs), 1, IDENTITY_SCALING, IDENTITY_SCALING)
    expected = [0, 0, 0, 2, 0, 1, 1, 0, 0]
    assert_allclose(grid.input_variances[:, 0], expected)
    assert_allclose(grid.delay_inputs([Tap(0, 2)], 2).input_variances[:, 0], expected[:-2])


@pytest.mark.parametrize(("hold_length", "expected_starts"), [(5, [0, 200]), (100, [0])])
def test_gap_starts_a_segment_if_the_input_changes_faster(hold_length, expected_starts):
    inputs = np.where(np.arange(400) // hold_length % 2, 1.0, -1.0)
    series = replace(ld.Series.from_arrays(np.zeros(400), inputs), dt=np.where(np.arange(400) == 200, 30.0, 1.0))
    assert (
        Grid.build_from_series(series, 1, IDENTITY_SCALING, IDENTITY_SCALING).segment_starts.tolist() == expected_starts
    )
