"""Learn `model=recursive_ssm` and its baselines.

Linear features with several window lengths are compared by tracking the validation rows. The best initialise a pair
of perceptrons, which replace them if the validation loss improves.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from latentdrift.data.scaling import Scaling
from latentdrift.errors import require
from latentdrift.filters.steps import require_integer_steps
from latentdrift.ops.threads import limit_to_one_thread
from latentdrift.recursive.autoencoder import Autoencoder
from latentdrift.recursive.design import encode_design
from latentdrift.recursive.estimator import DEFAULT_GAMMA
from latentdrift.recursive.model import RecursiveModel
from latentdrift.recursive.predictors.base import project_features, reconstruct_features
from latentdrift.recursive.supervisor import encode_calibration
from latentdrift.series import Series, concatenate
from latentdrift.settings.recursive import EstimatorSettings, RecursiveSettings
from latentdrift.training.learner import Learner
from latentdrift.training.recursive import designs
from latentdrift.training.recursive.calibration import calibrate_supervisor
from latentdrift.training.recursive.callbacks import EstimatorUpdateCallback
from latentdrift.training.recursive.feature_stage import FeatureStage
from latentdrift.training.recursive.initialisation import Candidate, TrainingLog
from latentdrift.training.recursive.sequences import Sequences, iterate_segments, sample_sequences
from latentdrift.training.recursive.steady_state import compute_input_correction
from latentdrift.training.stages import StageRunner
from latentdrift.training.windows import Grid

_MIN_IMPROVEMENT = 0.02  # in the log of the squared error, for a more complex candidate to be selected
_MAX_VALIDATION_ROWS = 2_000
_MAX_SQUARED_ERROR = 100.0  # of one standardised observation in the validation loss
_MEMORY_MINIBATCHES = 4  # of the estimator during feature training, since the encoder changes
_FIXING_RIDGE = 1e9  # holds the transition at its prior


class Evaluation(NamedTuple):
    """The result of tracking the validation rows with a candidate."""

    candidate: Candidate
    loss: float
    alarm_scores: np.ndarray  # [blocks, 2 M + 1]
    sensor_variances: np.ndarray  # [M], as estimated on the training rows


class RecursiveLearner(Learner):
    Settings = RecursiveSettings
    recursive = True
    settings: RecursiveSettings

    def __init__(
        self, session: StageRunner | None = None, estimator: EstimatorSettings | None = None, **settings: Any
    ) -> None:
        super().__init__(session, **settings)
        self.estimator = estimator or EstimatorSettings()

    def fit(self, train: Series, validation: Series) -> RecursiveModel:
        require(train.output_periods is None, "the recursive models do not support data.periods; unwrap the output")
        require(train.output_std is None, "the recursive models estimate each sensor's noise; unset data.output_std")
        self.dt = train.typical_dt or 1.0
        self._fit_scalings(train)
        for series in (train, validation):
            require_integer_steps(series, self.dt)
        self.log = TrainingLog(train, self.dt, self.output_scaling, self.input_scaling)
        self.validation_grid = Grid.build_from_series(validation, self.dt, self.output_scaling, self.input_scaling)
        segment_length = min(self.log.grid.typical_length, self.validation_grid.typical_length)
        with limit_to_one_thread():
            shapes = designs.list_encoder_shapes(self.log, self.settings, segment_length)
            linear = _select_best(self._evaluate_candidate(self._build_linear_candidate(shape)) for shape in shapes)
            nonlinear = self._evaluate_candidate(self._train_networks(linear))
            self.selected = _select_best(
                [linear, nonlinear] if self.settings.transition == "regression" else [nonlinear]
            )
            if self.settings.rank_rule == "calibrated" and self.estimator.threshold is None:
                candidates = self._generate_threshold_candidates(self.selected.candidate)
                self.selected = _select_best(map(self._evaluate_candidate, candidates))
            normal_log = TrainingLog(concatenate([train, validation]), self.dt, self.output_scaling, self.input_scaling)
            return self._build_model(self.selected.candidate, train, normal_log)

    def refit(self, series: Series) -> RecursiveModel:
        candidate = self.selected.candidate
        autoencoder = candidate.autoencoder
        # Linear features are cheap to recompute, but a calibrated threshold is valid only for the original ones.
        recomputes_features = autoencoder.is_linear and candidate.design.estimator.threshold == self.estimator.threshold
        if recomputes_features:
            self._fit_scalings(series)
        with limit_to_one_thread():
            self.log = TrainingLog(series, self.dt, self.output_scaling, self.input_scaling)
            if recomputes_features:
                shape = designs.EncoderShape(autoencoder.lag_count, autoencoder.feature_count)
                candidate = self._build_linear_candidate(shape)
            return self._build_model(candidate, series, self.log)

    def _fit_scalings(self, series: Series) -> None:
        self.output_scaling = Scaling.build_from_columns(series.outputs, series.columns.outputs)
        self.input_scaling = Scaling.build_from_columns(series.inputs, series.columns.inputs)

    def _build_linear_candidate(self, shape: designs.EncoderShape) -> Candidate:
        return designs.build_linear_candidate(self.log, shape, self.settings, self.estimator)

    def _train_networks(self, linear: Evaluation) -> Candidate:
        """Add a hidden layer to the autoencoder of `linear`, and train it."""
        settings, generator = self.settings, self.session.create_generator()
        linear_autoencoder, design, _ = linear.candidate
        arguments: dict[str, Any] = linear_autoencoder.arguments | {"hidden_sizes": [settings.hidden]}
        autoencoder = Autoencoder(**arguments)
        autoencoder.load_state_dict(linear_autoencoder.state_dict(), strict=False)
        autoencoder.encoder.initialise_weights(generator)
        autoencoder.decoder.initialise_weights(generator)

        train_set = sample_sequences(autoencoder, self.log.grid, settings.horizon + 1)
        windows, inputs = sample_sequences(autoencoder, self.validation_grid, settings.horizon + 1)
        stride = len(windows) // _MAX_VALIDATION_ROWS + 1
        validation_set = Sequences(windows[::stride], inputs[::stride])
        memory_rows = _MEMORY_MINIBATCHES * self.session.settings.batch_size * settings.horizon
        estimator = linear.candidate.create_estimator(gamma=1 - 1 / memory_rows)
        stage = FeatureStage(autoencoder, estimator, linear.sensor_variances, train_set, validation_set, settings)
        has_callback = any(isinstance(callback, EstimatorUpdateCallback) for callback in self.session.callbacks)
        self.session.fit("features", stage, [] if has_callback else [EstimatorUpdateCallback()])
        if settings.transition == "regression":
            return Candidate(autoencoder, design)
        candidate = Candidate(autoencoder, design, stage.transition.numpy(force=True))
        return candidate.replace_estimator_settings(ridge=_FIXING_RIDGE)

    def _generate_threshold_candidates(self, candidate: Candidate) -> Iterator[Candidate]:
        """Yield a candidate with a threshold in each gap between the eigenvalues, by ascending rank."""
        spectrum = self.log.initialise_tracker(candidate).tracker.estimator.compute_spectrum()
        eigenvalues = np.maximum(spectrum.eigenvalues, 1e-9)
        next_eigenvalues = np.append(eigenvalues[1:], eigenvalues[-1] / 100)
        for threshold in np.sqrt(eigenvalues * next_eigenvalues):
            yield candidate.replace_estimator_settings(threshold=float(threshold))

    def _evaluate_candidate(self, candidate: Candidate) -> Evaluation:
        tracker = self.log.initialise_tracker(candidate).tracker
        sensor_variances = tracker.correction_variance.copy()
        errors, alarm_scores = [], []
        for outputs, inputs in iterate_segments(self.validation_grid, _MAX_VALIDATION_ROWS):
            tracker.start_trajectory()
            predicted = []
            for block in tracker.process_blocks(outputs, inputs):
                predicted.append(block.predicted)
                alarm_scores.append(tracker.last_scores)
            warmup_rows = min(max(designs.LAG_COUNTS), len(outputs) // 4)
            errors.append((np.concatenate(predicted) - outputs)[warmup_rows:])
        mean_squared_error = np.nanmean(np.minimum(np.concatenate(errors) ** 2, _MAX_SQUARED_ERROR), 0)
        loss = float(np.log(mean_squared_error + self.log.min_variance).mean())
        return Evaluation(candidate, loss if np.isfinite(loss) else np.inf, np.array(alarm_scores), sensor_variances)

    def _build_model(self, candidate: Candidate, series: Series, normal_log: TrainingLog) -> RecursiveModel:
        """`series` holds the training rows, and `normal_log` the validation rows too."""
        autoencoder, design, _ = candidate
        tracker, record = self.log.initialise_tracker(candidate)
        tracker.alarms.calibrate_on_scores(self.selected.alarm_scores)  # training rows score lower than new ones
        alarm_scores = np.concatenate([record.scores, self.selected.alarm_scores]) / tracker.alarms.thresholds
        calibration = calibrate_supervisor(normal_log, design, record.segments, alarm_scores)
        fit = tracker.fit
        reconstruction_variance = np.zeros(autoencoder.output_count)
        if design.predict_from == "encoder":
            windows = sample_sequences(autoencoder, self.log.grid, 1).windows[:, 0].numpy()
            features = reconstruct_features(fit, project_features(fit, tracker.feature_map.encode_windows(windows)))
            errors = tracker.feature_map.decode_windows(features) - windows
            reconstruction_variance = np.square(errors).mean(0)[: autoencoder.output_count]
        scaling = self.output_scaling.concatenate_columns(self.input_scaling)
        model = RecursiveModel(
            dt=self.dt,
            autoencoder=autoencoder.arguments,
            design=encode_design(design),
            channel_mean=scaling.mean,
            channel_scale=scaling.scale,
            reconstruction_variance=reconstruction_variance,
            tracker_state=tracker.encode_state(),
            calibration=encode_calibration(calibration),
            input_correction=compute_input_correction(tracker.feature_map, fit),
        )
        model.autoencoder.load_state_dict(autoencoder.state_dict())
        model.set_input_moments(series)
        self.summary = _describe_candidate(candidate, fit.rank)
        return model.requires_grad_(False)


def _select_best(evaluations: Iterable[Evaluation]) -> Evaluation:
    """Return the first of `evaluations` whose loss is within `_MIN_IMPROVEMENT` of the minimum."""
    evaluations = list(evaluations)
    min_loss = min(evaluation.loss for evaluation in evaluations)
    require(np.isfinite(min_loss), "training diverged: no model could track the validation rows")
    return next(evaluation for evaluation in evaluations if evaluation.loss <= min_loss + _MIN_IMPROVEMENT)


def _describe_candidate(candidate: Candidate, rank: int) -> str:
    autoencoder, design, _ = candidate
    feature_type = "linear" if autoencoder.is_linear else "nonlinear"
    window = "1 row" if autoencoder.lag_count == 1 else f"{autoencoder.lag_count} rows"
    memory_rows = 1 / max(1 - (design.estimator.gamma or DEFAULT_GAMMA), 1e-9)
    return (
        f"{autoencoder.feature_count} {feature_type} features of {window}, of rank {rank}. "
        f"The memory is {memory_rows:,.0f} rows. "
        f"The sensors {'can' if design.spare_sensor_count else 'cannot'} check one another for offsets and gains."
    )
