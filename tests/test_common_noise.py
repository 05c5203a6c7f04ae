"""The Box–Jenkins estimator on two loops with a common disturbance, against the plant's equations."""

import numpy as np
from numpy.testing import assert_allclose
from plants import compute_step_response
from scipy.signal import lfilter
from test_box_jenkins import fit_series

import latentdrift as ld

GAINS, POLE, ROW_COUNT = np.array([[1, 0.5], [-0.5, 1]]), 0.8, 1200


def simulate_loops():
    """Only the second loop has a precise sensor, so its input reveals the disturbance of the first output."""
    random = np.random.default_rng(0)
    errors = lfilter([0.05], [1, -0.95], random.normal(size=(ROW_COUNT, 1)), axis=0)
    errors = errors + random.normal(0, [0.1, 0.01], (ROW_COUNT, 2))
    set_points = random.uniform(-0.15, 0.15, (ROW_COUNT // 40, 2)).repeat(40, 0)
    outputs, inputs, state = np.zeros((ROW_COUNT, 2)), np.zeros((ROW_COUNT, 2)), np.zeros(2)
    for row in range(ROW_COUNT):
        outputs[row] = state + errors[row]
        inputs[row] = 1.5 * (set_points[row] - outputs[row])
        state = POLE * state + (1 - POLE) * GAINS @ inputs[row]
    return ld.Series.from_arrays(outputs, inputs)


def test_common_disturbance_is_not_learned_as_the_effect_of_another_loop():
    model, _ = fit_series(simulate_loops()).assemble_model()
    first_output_gains = [compute_step_response(model, 60, index)[-1, 0] for index in range(2)]
    assert_allclose(first_output_gains, GAINS[0], atol=0.2)
