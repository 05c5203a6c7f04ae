"""Give the fixed model of a window's features the steady-state gain of the tracker's own predictions.

The tracker encodes each window afresh. A fixed model propagates the features instead, and they omit an input that has
not yet reached the outputs. With a dead time, its gain is therefore biased.
"""

import numpy as np

from latentdrift.recursive.estimator import Fit
from latentdrift.recursive.feature_map import FeatureMap, compute_jacobian

_MAX_CORRECTION = 0.5  # a fraction of an input's gain


def compute_input_correction(feature_map: FeatureMap, fit: Fit) -> np.ndarray:
    """Return the change [r, U] of `fit.B`, linearised at the mean."""
    output_count, lag_count, (state_count, input_count) = feature_map.output_count, feature_map.lag_count, fit.B.shape
    if lag_count == 1 or not input_count:
        return np.zeros(fit.B.shape)
    # In a steady state, all rows of a window are equal.
    output_directions = np.pad(np.tile(np.eye(output_count), lag_count), ((0, 0), (0, (lag_count - 1) * input_count)))
    input_directions = np.pad(np.tile(np.eye(input_count), lag_count - 1), ((0, 0), (lag_count * output_count, 0)))
    mean_window = feature_map.decode_windows(fit.mean[None])
    states_by_output, states_by_input = (
        fit.projection @ compute_jacobian(feature_map.encoder, mean_window, directions)[0].T
        for directions in (output_directions, input_directions)
    )
    C = compute_jacobian(feature_map.row_decoder, fit.mean[None], fit.basis.T.copy())[0].T
    output_loop = np.eye(output_count) - C @ fit.A @ states_by_output
    output_gain = np.linalg.lstsq(output_loop, C @ (fit.A @ states_by_input + fit.B))[0]
    state_gain, state_loop = states_by_output @ output_gain + states_by_input, np.eye(state_count) - fit.A

    # A plant that integrates has no steady state, so the two gains are arbitrary, and unrelated.
    fixed_gain = C @ np.linalg.lstsq(state_loop, fit.B)[0]
    corrections = np.linalg.norm(output_gain - fixed_gain, axis=0)
    is_consistent = corrections < _MAX_CORRECTION * np.linalg.norm(fixed_gain, axis=0)
    return np.where(is_consistent, state_loop @ state_gain - fit.B, 0)
