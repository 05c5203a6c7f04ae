"""Calibrate a stream's supervisor on the normal rows of a training log."""

import numpy as np

from latentdrift.recursive.calibration import ScoreSample
from latentdrift.recursive.design import TrackerConfig
from latentdrift.recursive.monitors import cause
from latentdrift.recursive.monitors.runs import count_blanks
from latentdrift.recursive.predictors.mixture import MixtureState
from latentdrift.recursive.supervisor import Calibration, apply_mixture
from latentdrift.training.recursive.initialisation import TrackedSegment, TrainingLog
from latentdrift.training.recursive.reference import Segments, fit_reference
from latentdrift.training.recursive.regression import build_regression, fit_own_model


def calibrate_supervisor(
    log: TrainingLog, design: TrackerConfig, tracked_segments: list[TrackedSegment], relative_alarm_scores: np.ndarray
) -> Calibration:
    """`relative_alarm_scores` [blocks, 2 M + 1] are the tracker's scores on normal rows, over its thresholds."""
    segments, output_count = log.list_recent_segments(), log.output_count
    reference, anomaly_sample = fit_reference(segments, log.min_variance)

    score_groups = np.split(relative_alarm_scores, [output_count, 2 * output_count], axis=1)
    highest_scores = np.column_stack([scores.max(1) for scores in score_groups])
    independent_count = len(highest_scores) * design.estimator.interval / design.alarm.hold_rows

    mixture = MixtureState.create_initial(output_count)
    for segment in tracked_segments:
        mixture.start_trajectory()
        apply_mixture(mixture, design, segment.outputs, segment.predicted, segment.variance)
    return Calibration(
        reference=reference,
        anomaly_sample=anomaly_sample,
        alarm_sample=ScoreSample.build_from_scores(highest_scores, independent_count),
        cause_model=_fit_cause_model(segments, log.min_variance),
        mixture=mixture,
        max_repeat_count=log.max_repeat_count,
        max_blank_count=count_blanks(log.observations, np.zeros(output_count)).max(0),
    )


def _fit_cause_model(segments: Segments, min_variance: np.ndarray) -> cause.CauseModel:
    output_count, channel_count = len(min_variance), segments[0].shape[1]
    regression = build_regression(segments, output_count, cause.INPUT_LAG_COUNT)
    coefficients = np.array([fit_own_model(regression, sensor, 1).coefficients for sensor in range(output_count)])
    lag_coefficients = coefficients[:, :-1].reshape(output_count, -1, channel_count)

    residuals = regression.targets - regression.regressors @ coefficients.T
    is_observed, residuals = np.isfinite(residuals).astype(float), np.nan_to_num(residuals)
    residual_std = np.sqrt(np.square(residuals).sum(0) / np.maximum(is_observed.sum(0), 1) + min_variance)
    residuals = np.clip(residuals / residual_std, -cause.MAX_RESIDUAL, cause.MAX_RESIDUAL)
    products = residuals.T @ residuals / np.maximum(is_observed.T @ is_observed, 1)
    lag_pair_counts = np.maximum((is_observed[1:] * is_observed[:-1]).sum(0), 1)
    return cause.CauseModel(
        pole=lag_coefficients[:, 1].diagonal().copy(),
        input_coefficients=lag_coefficients[:, :, output_count:].reshape(output_count, -1).copy(),
        intercept=coefficients[:, -1].copy(),
        residual_std=residual_std,
        products=np.column_stack([products, (residuals[1:] * residuals[:-1]).sum(0) / lag_pair_counts]),
    )
