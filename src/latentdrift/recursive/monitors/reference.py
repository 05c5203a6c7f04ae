"""The anomaly monitor's reference and state. C is the number of channels, outputs first, and p that of lags."""

from typing import NamedTuple

import numpy as np


class Reference(NamedTuple):
    """Normal behaviour in training, in standardised units. The field names are the keys of the stored form."""

    coefficients: np.ndarray  # [M, (p + 1) C], on the current row and its p predecessors
    intercept: np.ndarray  # [M]
    precision: np.ndarray  # [M, M], of held-out residuals
    residual_variance: np.ndarray  # [M], of held-out residuals
    shift_variance: np.ndarray  # [M], of their smoothed mean, over `residual_variance`
    level_variance: np.ndarray  # [M], of the smoothed level about its drifting mean; infinite with a trend
    drift_rate: np.ndarray  # [M], which is also the steady-state gain of the intercept's Kalman filter
    trend_rate: np.ndarray  # [M], the most that the trend normally changes in one row; 0 for a stationary sensor
    usual_age: np.ndarray  # [C], the age up to which a held value is as in training
    mean_squared_change: np.ndarray  # [C]
    max_input_energy: float  # the highest sum of the squared inputs


class AnomalyState(NamedTuple):
    """Updated in place. The field names are the keys of the stored form."""

    window: np.ndarray  # [p + 1, C], newest row first, detrended, with missing values held
    hold_variance: np.ndarray  # [p + 1, C], the error variance of each entry of `window`
    ages: np.ndarray  # [C], rows since each channel was observed
    trend: np.ndarray  # [M], NaN before the first observation
    intercept_drift: np.ndarray  # [M]
    level: np.ndarray  # [M], the drifting mean
    drift_variance: np.ndarray  # [M], of the drift that flags have left unobserved, over the residual variance
    drift_factor: np.ndarray  # [M], on the variances of the shift and the drift in training
    variance_factor: np.ndarray  # [M], on the residual variances of training
    shift: np.ndarray  # [M], the smoothed normalised residual
    fault_size: np.ndarray  # [M], as `shift`, but not limited by its threshold
    level_shift: np.ndarray  # [M], smoothed. A slow sensor's offset barely shows in its residuals
    sensor_energy: np.ndarray  # [M], smoothed
    total_energy: np.ndarray  # [1], smoothed
    extrapolation_factor: np.ndarray  # [1], on the variances, after inputs beyond those of training
    row_count: np.ndarray  # [1]
    is_flagged: np.ndarray  # [1]

    @classmethod
    def create_initial(cls, reference: Reference) -> AnomalyState:
        output_count, channel_count = len(reference.intercept), len(reference.usual_age)
        window_shape = reference.coefficients.shape[1] // channel_count, channel_count
        return cls(
            window=np.zeros(window_shape),
            hold_variance=np.zeros(window_shape),
            ages=np.full(channel_count, 1e9),
            trend=np.where(reference.trend_rate > 0, np.nan, 0),
            intercept_drift=np.zeros(output_count),
            level=np.zeros(output_count),
            level_shift=np.zeros(output_count),
            drift_variance=np.zeros(output_count),
            drift_factor=np.ones(output_count),
            variance_factor=np.ones(output_count),
            shift=np.zeros(output_count),
            fault_size=np.zeros(output_count),
            sensor_energy=np.ones(output_count),
            total_energy=np.ones(1),
            extrapolation_factor=np.ones(1),
            row_count=np.zeros(1),
            is_flagged=np.zeros(1, bool),
        )
