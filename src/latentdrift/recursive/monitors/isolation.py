"""Find the sensor whose offset explains a shift of the reference's residuals.

An offset enters the predictions of the other sensors too, and may shift their residuals more than its own.
"""

import numpy as np

from latentdrift.jit import inner
from latentdrift.recursive.monitors.reference import AnomalyState, Reference

_MIN_EXPLAINED_FRACTION = 0.9  # of the shift's whitened energy


@inner
def compute_offset_signatures(reference: Reference, channel_count: int) -> np.ndarray:
    """Return [M, M]: the product of row j with a shift is its whitened component along an offset of sensor j."""
    output_count = len(reference.precision)
    directions = np.eye(output_count)
    for offset_sensor in range(output_count):
        for column in range(offset_sensor, reference.coefficients.shape[1], channel_count):
            for sensor in range(output_count):
                directions[offset_sensor, sensor] -= reference.coefficients[sensor, column]
    signatures = np.dot(directions, reference.precision)
    for row in range(output_count):
        norm = np.sqrt(max(np.dot(signatures[row], directions[row]), 1e-12))
        for column in range(output_count):
            signatures[row, column] /= norm
    return signatures


@inner
def name_offset_sensor(reference: Reference, state: AnomalyState, signatures: np.ndarray, is_named: np.ndarray) -> None:
    """Set `is_named` [M] for the sensor that explains the shift best, if it explains nearly all of it."""
    shift = np.empty(len(is_named))
    for sensor in range(len(shift)):
        shift[sensor] = state.shift[sensor] * np.sqrt(reference.residual_variance[sensor])
    components, best_sensor = np.dot(signatures, shift), 0
    for sensor in range(len(shift)):
        if abs(components[sensor]) > abs(components[best_sensor]):
            best_sensor = sensor
    if components[best_sensor] ** 2 > _MIN_EXPLAINED_FRACTION * np.dot(shift, np.dot(reference.precision, shift)):
        is_named[best_sensor] = True
