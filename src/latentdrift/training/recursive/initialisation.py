"""Run a new tracker over the training log, to estimate the plant, the noise and the alarm thresholds."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from latentdrift.data.scaling import Scaling
from latentdrift.errors import require
from latentdrift.recursive.autoencoder import Autoencoder
from latentdrift.recursive.design import TrackerConfig
from latentdrift.recursive.estimator import RecursiveEstimator
from latentdrift.recursive.monitors.runs import count_max_repeats
from latentdrift.recursive.tracker import Tracker
from latentdrift.series import Series
from latentdrift.training.dataset import compute_noise_floor
from latentdrift.training.recursive import features
from latentdrift.training.recursive.sequences import MAX_SAMPLE_COUNT, add_sequences, iterate_segments, sample_sequences
from latentdrift.training.windows import Grid

_MAX_TRACKED_ROWS = 6_000
_MAX_REPEAT_SEARCH_ROWS = 100_000


class Candidate(NamedTuple):
    autoencoder: Autoencoder
    design: TrackerConfig
    transition: np.ndarray | None = None  # [F, F + U], if it was trained by gradient

    def replace_estimator_settings(self, **changes: Any) -> Candidate:
        return self._replace(design=replace(self.design, estimator=replace(self.design.estimator, **changes)))

    def create_estimator(self, gamma: float) -> RecursiveEstimator:
        settings = asdict(replace(self.design.estimator, gamma=gamma))
        return RecursiveEstimator(self.autoencoder.feature_count, self.autoencoder.input_count, **settings)


class TrackedSegment(NamedTuple):
    """Each field has shape [rows, M]."""

    outputs: np.ndarray
    predicted: np.ndarray
    variance: np.ndarray


class TrackingRecord(NamedTuple):
    segments: list[TrackedSegment]
    scores: np.ndarray  # [blocks, 2 M + 1]
    residuals: np.ndarray  # [rows, M]


class InitialisedTracker(NamedTuple):
    tracker: Tracker
    record: TrackingRecord  # of its last pass over the training rows


class TrainingLog:
    """The standardised training rows, and the statistics that all candidates share."""

    def __init__(self, series: Series, dt: float, output_scaling: Scaling, input_scaling: Scaling) -> None:
        self.grid = grid = Grid.build_from_series(series, dt, output_scaling, input_scaling)
        require(np.nanstd(grid.outputs, 0).any(), "the outputs never change, so there is nothing to learn")
        self.output_count, self.input_count = grid.outputs.shape[1], grid.inputs.shape[1]
        self.min_variance = compute_noise_floor(series.outputs, output_scaling.scale) / output_scaling.scale**2
        self.sampled_rows = grid.interpolated_outputs[:: len(grid) // MAX_SAMPLE_COUNT + 1].astype(float)
        self.shared_direction_count = features.find_shared_subspace(self.sampled_rows).dimension
        recent_outputs = grid.outputs[-_MAX_REPEAT_SEARCH_ROWS:]
        self.max_repeat_count = np.array([count_max_repeats(values) for values in recent_outputs.T], float)
        self.observations = series.outputs[np.concatenate(series.trajectories)[-_MAX_REPEAT_SEARCH_ROWS:]]

    def list_recent_segments(self) -> list[np.ndarray]:
        """Return the last rows as contiguous segments [rows, M + U]."""
        return [np.hstack(segment) for segment in iterate_segments(self.grid, MAX_SAMPLE_COUNT)]

    @property
    def has_white_residual(self) -> bool:
        return features.has_white_residual(self.grid.interpolated_outputs[-MAX_SAMPLE_COUNT:].astype(float))

    def initialise_tracker(self, candidate: Candidate) -> InitialisedTracker:
        autoencoder, design, transition = candidate
        tracker = Tracker(autoencoder.requires_grad_(False), replace(design, is_adaptive=True))
        pairs = sample_sequences(autoencoder, self.grid, 2)
        tracker.residual_noise.add_windows(tracker.feature_map, pairs.windows[:, 0].numpy())
        tracker.stuck_monitor.max_training_repeat_count = self.max_repeat_count

        consecutive_rows = pairs.windows[..., : self.output_count].flatten(1).numpy()
        unique_variance = features.compute_unique_variance(consecutive_rows)[: self.output_count]
        initial_variance = np.maximum((0.8 if design.spare_sensor_count else 0.5) * unique_variance, self.min_variance)
        tracker.sensor_noise.variance = initial_variance
        tracker.sensor_noise.min_variance = self.min_variance
        subtracts_noise = design.noise == "likelihood" and not design.regresses_on_filtered_states
        correction_variance = initial_variance if subtracts_noise else np.zeros(self.output_count)
        add_sequences(tracker.estimator, autoencoder, pairs, correction_variance)
        reference_estimator = candidate.create_estimator(gamma=1.0)
        if transition is not None:
            tracker.estimator.prior_coefficients = reference_estimator.prior_coefficients = transition

        # The first pass estimates the noise, with which the reference model is fitted to all rows.
        tracker.alarms.thresholds[:] = np.inf
        tracker.set_reference(tracker.estimator)
        self._track_last_rows(tracker)
        add_sequences(reference_estimator, autoencoder, pairs, tracker.correction_variance)
        tracker.set_reference(reference_estimator)
        if transition is None:
            tracker.estimator.prior_coefficients = reference_estimator.fit().compute_feature_coefficients()

        # The second pass calibrates the thresholds.
        record = self._track_last_rows(tracker)
        tracker.alarms.thresholds[:] = 1
        tracker.alarms.calibrate_on_scores(record.scores)
        tracker.alarms.calibrate_on_residuals(record.residuals, design.gate.innovation_cap)
        tracker.design = design
        return InitialisedTracker(tracker, record)

    def _track_last_rows(self, tracker: Tracker) -> TrackingRecord:
        segments, scores, residuals = [], [], []
        for outputs, inputs in iterate_segments(self.grid, _MAX_TRACKED_ROWS):
            tracker.start_trajectory()
            predicted, variance = [], []
            for block in tracker.process_blocks(outputs, inputs):
                predicted.append(block.predicted)
                variance.append(block.variance)
                scores.append(tracker.last_scores)
                residuals.append(tracker.last_residuals)
            segments.append(TrackedSegment(outputs, np.concatenate(predicted), np.concatenate(variance)))
        return TrackingRecord(segments, np.array(scores), np.concatenate(residuals))
