"""The dead times of inputs that move together."""

import numpy as np
import pytest
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.models.delay import Tap
from latentdrift.ops.causality import Signals
from latentdrift.training.neural.dead_times import find_first_lags
from latentdrift.training.neural.structure import InputStructure


@pytest.mark.parametrize("seed", range(6))
def test_correlated_inputs_keep_their_own_dead_times(seed):
    random, input_count = np.random.default_rng(seed), 2 + seed % 3
    common = random.normal(size=(100, 1)).repeat(30, 0)
    inputs = common + 0.3 * random.normal(size=(60, input_count)).repeat(50, 0)
    delays, outputs = random.permutation([12, 35, 55, 70])[:input_count], random.normal(0, 0.02, 3000)
    for column, delay in zip(inputs.T, delays, strict=True):
        pole, gain = random.uniform(0.7, 0.95), random.choice([-1, 1]) * random.uniform(0.5, 1.5)
        outputs += lfilter([0] * (delay + 1) + [gain * (1 - pole)], [1, -pole], column)
    signals = Signals.build_from_series(ld.Series.from_arrays(outputs, inputs))
    assert find_first_lags(signals, np.zeros(input_count, int), 128) == [{delay + 1} for delay in delays]


def test_summary_has_one_sentence_for_the_dead_times_of_an_input():
    taps = [Tap(0, 2), Tap(0, 3), Tap(0, 9), Tap(1, 0), Tap(2, 5)]
    structure = InputStructure(taps, np.array([False, False, False, True, False]), False, [])
    assert structure.describe_inputs(["a", "b", "c"]) == (
        "'a' acts on different outputs after dead times of [2, 9] rows. 'b' has feedthrough. "
        "'c' acts after a 5-row dead time."
    )
