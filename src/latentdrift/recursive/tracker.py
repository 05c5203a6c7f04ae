"""Process blocks of standardised rows: predict each row from the earlier ones, then learn from the block."""

import copy
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch

from latentdrift.recursive.alarms import Alarms
from latentdrift.recursive.autoencoder import Autoencoder, ResidualNoiseEstimator
from latentdrift.recursive.design import TrackerConfig
from latentdrift.recursive.estimator import DEFAULT_GAMMA, Fit, RecursiveEstimator
from latentdrift.recursive.inputs import InputHold
from latentdrift.recursive.kalman import BlockEstimate, BlockModel, NoiseAdaptiveFilter
from latentdrift.recursive.monitors.dynamics import DynamicsMonitor
from latentdrift.recursive.monitors.runs import StuckMonitor
from latentdrift.recursive.monitors.sensors import BiasMonitor, NoiseMonitor
from latentdrift.recursive.monitors.settling import SettlingMonitor
from latentdrift.recursive.output import TrackingOutput, build_block_output
from latentdrift.recursive.predictors.base import BlockPrediction, linearise_decoder
from latentdrift.recursive.predictors.encoder import EncoderPredictor
from latentdrift.recursive.predictors.filter import FilterPredictor
from latentdrift.storage.formats import Payload

_RESET_ROWS_PER_REGRESSOR = 20  # the estimator's memory after a change of the dynamics
_DIFFUSE_VARIANCE_FACTOR = 100.0  # on the states' variances, for an uninformative prior


class _BlockRecord(NamedTuple):
    """What the prediction of a block leaves for learning and monitoring."""

    outputs: np.ndarray  # [L, M], without stuck values
    prediction: BlockPrediction
    cross_check: BlockEstimate | None


class Tracker:
    fit: Fit
    reference_fit: Fit
    _cross_check_model: BlockModel | None  # constant for a linear decoder

    def __init__(self, autoencoder: Autoencoder, design: TrackerConfig) -> None:
        output_count, input_count = autoencoder.output_count, autoencoder.input_count
        feature_count, gamma = autoencoder.feature_count, design.estimator.gamma or DEFAULT_GAMMA
        self.design = design
        self.encoder_rate = 0.0
        self.autoencoder = autoencoder
        self.estimator = RecursiveEstimator(feature_count, input_count, **asdict(design.estimator))
        self.is_memory_reset_pending = False
        # The reference model stays as trained, so that it does not adapt to a sensor's fault.
        self.reference_feature_map = self.feature_map = autoencoder.create_feature_map()
        self.reference_estimator = copy.deepcopy(self.estimator)

        self.input_hold = InputHold(autoencoder.lag_count, input_count)
        self.predictor = (
            FilterPredictor(autoencoder, gamma)
            if design.predict_from == "filter"
            else EncoderPredictor(autoencoder, gamma, design.gate)
        )
        max_memory_factor = 1.5 if design.spare_sensor_count else 8.0  # the noise is less observable without spares
        self.sensor_noise = NoiseAdaptiveFilter(output_count, gamma, design.gate, max_memory_factor)
        self.residual_noise = ResidualNoiseEstimator(autoencoder)
        self.correction_variance = np.zeros(output_count)  # the sensor variances that the estimator subtracts

        self.noise_monitor = NoiseMonitor(output_count, design.alarm, design.gate.innovation_cap)
        self.bias_monitor = BiasMonitor(output_count, design.alarm)
        self.stuck_monitor = StuckMonitor(output_count, design.alarm)
        self.settling_monitor = SettlingMonitor(autoencoder.lag_count)
        regressor_count = feature_count + input_count
        self.dynamics_monitor = DynamicsMonitor(self.predictor.error_size, regressor_count, gamma, design.alarm)
        self.alarms = Alarms(output_count, design.alarm)
        # Training calibrates the thresholds on these.
        self.last_scores = np.zeros(2 * output_count + 1)
        self.last_residuals = np.empty((0, output_count))

    def set_reference(self, estimator: RecursiveEstimator) -> None:
        """Copy the state of `estimator` to the reference model."""
        self.reference_estimator.restore_state(copy.deepcopy(estimator.encode_state()))
        self._refit_models()

    def start_trajectory(self) -> None:
        """Reset the state estimate, and keep the learned parameters."""
        self.predictor.start_trajectory(self.fit)
        self.estimator.previous_regressors[:] = np.nan
        self.input_hold.reset_history()
        self.stuck_monitor.start_trajectory()
        self.settling_monitor.start_trajectory()

    def enable_encoder_learning(self, learning_rate: float) -> None:
        self.autoencoder = copy.deepcopy(self.autoencoder)
        self.encoder_rate = learning_rate

    def load_encoder_weights(self, weights: Payload) -> None:
        """Continue from the weights that encoder learning had reached."""
        self.autoencoder.load_state_dict(weights)
        self.feature_map = self.autoencoder.create_feature_map()

    @property
    def noise_variance(self) -> np.ndarray:
        """The best available estimate of each sensor's variance."""
        if self._has_likelihood_noise:
            return self.sensor_noise.variance
        return np.maximum(self._corrected_residual_variance, self.sensor_noise.min_variance)

    @property
    def _has_likelihood_noise(self) -> bool:
        return self.design.spare_sensor_count > 0 or self.design.predict_from == "filter"

    @property
    def _corrected_residual_variance(self) -> np.ndarray:
        """A residual also contains unmodelled signal, but the noise cannot exceed the prediction error."""
        if isinstance(self.predictor, EncoderPredictor):
            return np.minimum(self.residual_noise.corrected_variance, self.predictor.error_noise.variance)
        return self.residual_noise.corrected_variance

    def process_blocks(self, outputs: np.ndarray, inputs: np.ndarray) -> Iterator[TrackingOutput]:
        """Process any number of rows. An incomplete last block is padded with missing values."""
        block_length = self.design.estimator.interval
        for start in range(0, len(outputs), block_length):
            rows, row_count = slice(start, start + block_length), min(block_length, len(outputs) - start)
            block_outputs, block_inputs = self._pad_block(outputs[rows]), self._pad_block(inputs[rows])
            output, record = self._predict_block(block_outputs, block_inputs, slice(block_length))
            self._learn_from_block(record, block_inputs)
            yield output if row_count == block_length else output.select_rows(slice(row_count))

    def preview_block(self, outputs: np.ndarray, inputs: np.ndarray, first_row: int) -> TrackingOutput:
        """Return what `process_blocks` will give for an incomplete block from `first_row` on, and keep the state."""
        # These components replace their arrays and never write to them, so their encoded state is a snapshot.
        components: tuple[Any, ...] = self.stuck_monitor, self.sensor_noise, self.input_hold, self.predictor
        states = [component.encode_state() for component in components]
        try:
            rows = slice(first_row, len(outputs))
            return self._predict_block(self._pad_block(outputs), self._pad_block(inputs, 0), rows)[0]
        finally:
            for component, state in zip(components, states, strict=True):
                component.restore_state(state)

    def _pad_block(self, rows: np.ndarray, fill_value: float = np.nan) -> np.ndarray:
        """All blocks have one shape, because the rounding of a matrix product can depend on its number of rows."""
        if len(rows) == self.design.estimator.interval:
            return rows.copy()
        block = np.empty((self.design.estimator.interval, rows.shape[1]))
        block[: len(rows)], block[len(rows) :] = rows, fill_value
        return block

    def _predict_block(
        self, outputs: np.ndarray, inputs: np.ndarray, rows: slice
    ) -> tuple[TrackingOutput, _BlockRecord]:
        """Return the output for `rows`. It may use only the state before the block, and recursions over its rows."""
        noise = self.noise_variance if self.design.noise in ("likelihood", "none") else self.correction_variance
        stuck_values, outputs = self.stuck_monitor.detect_stuck_values(outputs)
        sensor_noise, cross_check, observations = self.sensor_noise, None, outputs
        if self.design.spare_sensor_count:
            # The cross-check advances `self.sensor_noise` to the end of the block before the predictor starts.
            sensor_noise = self.sensor_noise.create_frozen_copy()
            cross_check = self._cross_check_sensors(outputs, rows.stop)
            if np.count_nonzero(cross_check.is_used) < rows.stop * outputs.shape[1]:
                observations = np.where(cross_check.is_used, outputs, np.nan)
        block_inputs = self.input_hold.fill_block(inputs)
        prediction = self.predictor.predict_block(
            self.feature_map, self.fit, observations, block_inputs, sensor_noise, rows.stop
        )
        output = build_block_output(
            prediction, self.fit, noise, sensor_noise.min_variance, stuck_values, self.bias_monitor, self.alarms, rows
        )
        return output, _BlockRecord(outputs, prediction, cross_check)

    def _cross_check_sensors(self, outputs: np.ndarray, row_count: int) -> BlockEstimate:
        """Compare each sensor with the others in the same row, by the reference model without its dynamics."""
        if self._cross_check_model is None or not self.reference_feature_map.is_linear:
            fit, feature_map = self.reference_fit, self.reference_feature_map
            self._cross_check_model = BlockModel(
                np.zeros(fit.A.shape),
                np.zeros((len(outputs), len(fit.A))),
                np.diag(_DIFFUSE_VARIANCE_FACTOR * fit.variances)[None],
                *linearise_decoder(feature_map.encoder, feature_map.row_decoder, fit, outputs),
            )
        model, is_excluded = self._cross_check_model, self.bias_monitor.is_faulty
        return self.sensor_noise.filter_block(model.forcing[0], model.Q[0], model, outputs, is_excluded, row_count)

    def _learn_from_block(self, record: _BlockRecord, inputs: np.ndarray) -> None:
        (outputs, prediction, cross_check), predicting_fit = record, self.fit
        is_unsettled = self.settling_monitor.find_unsettled_rows(outputs)
        if self.design.skips_unsettled_rows and np.count_nonzero(is_unsettled):
            prediction.errors[is_unsettled], prediction.is_informative[is_unsettled] = np.nan, False
            if cross_check is None:  # a cross-check uses no earlier row
                outputs = np.where(is_unsettled[:, None], np.nan, outputs)
        if self.design.is_adaptive:
            self._update_model(prediction, inputs)
        self._update_alarms(outputs, prediction, cross_check, predicting_fit)

    def _update_model(self, prediction: BlockPrediction, inputs: np.ndarray) -> None:
        design = self.design
        windows, features = prediction.windows, prediction.features
        if np.count_nonzero(prediction.is_informative) < len(windows):
            windows = windows[prediction.is_informative]
            features = np.where(prediction.is_informative[:, None], features, np.nan)
        if len(windows):
            if design.noise in ("corrected", "residual") or not self._has_likelihood_noise:
                self.residual_noise.add_windows(self.feature_map, windows)
            # The reset waits for a refit, so that `fit` can always be recomputed from the stored moments.
            if self.is_memory_reset_pending:
                regressor_count = self.estimator.feature_count + self.estimator.control_count
                self.estimator.moments.limit_weight(_RESET_ROWS_PER_REGRESSOR * regressor_count)
                self.is_memory_reset_pending = False
        match design.noise:
            case "likelihood":
                self.correction_variance = self.sensor_noise.variance
            case "corrected":
                self.correction_variance = self._corrected_residual_variance.copy()
            case "residual":
                self.correction_variance = self.residual_noise.raw_variance
        self.estimator.update(
            features,
            inputs,
            self.feature_map.compute_feature_noise(prediction.windows, self.correction_variance),
            prediction.filtered if design.regresses_on_filtered_states else None,
        )
        if len(windows):
            self.fit = self.estimator.fit()
            if self.encoder_rate:
                self.autoencoder.run_gradient_step(torch.from_numpy(windows), self.encoder_rate)
                self.feature_map = self.autoencoder.create_feature_map()

    def _update_alarms(
        self, outputs: np.ndarray, prediction: BlockPrediction, cross_check: BlockEstimate | None, fit: Fit
    ) -> None:
        alarms, was_faulty, has_fault_changed = self.alarms, self.bias_monitor.is_faulty, False
        if cross_check is None:
            error_variance = prediction.signal_variance[-1] + prediction.noise_variance[-1]
            residuals = self.noise_monitor.remove_shared_errors(outputs - prediction.signal, error_variance)
            masking_variance, bias_scores = prediction.masking_variance, np.zeros(len(was_faulty))
        else:
            residuals = cross_check.residual
            if np.count_nonzero(was_faulty):
                residuals = np.where(was_faulty, np.nan, residuals)
            masking_variance = cross_check.estimate_variance[-1]
            self.bias_monitor.add_block(outputs, cross_check)
            bias_scores = self.bias_monitor.fit.score
            has_fault_changed = self.bias_monitor.update_faults(alarms.bias_thresholds, self.design.spare_sensor_count)
        noise_scores = self.noise_monitor.score_block(self.noise_variance, masking_variance, residuals)
        dynamics_score = self.dynamics_monitor.score_block(
            prediction.errors, prediction.regressors, prediction.error_basis, fit
        )
        self.last_scores = np.concatenate([noise_scores, bias_scores, [dynamics_score]])
        self.last_residuals = residuals

        had_dynamics_alarm = alarms.has_dynamics_alarm
        has_noise_changed = alarms.add_scores(self.last_scores, len(outputs))
        if has_noise_changed or has_fault_changed:
            # While the sensor weights are wrong, the prediction errors are no evidence about the dynamics.
            self.dynamics_monitor.reset_moments()
            alarms.clear_dynamics_alarm()
        elif alarms.has_dynamics_alarm and not had_dynamics_alarm and self.design.predict_from == "filter":
            self.is_memory_reset_pending = True

    def _refit_models(self) -> None:
        self.fit = self.estimator.fit()
        self.reference_fit = self.reference_estimator.fit(self.design.shared_direction_count)
        self._cross_check_model = None

    def encode_state(self) -> Payload:
        return {
            "estimator": self.estimator.encode_state(),
            "reference_estimator": self.reference_estimator.encode_state(),
            "is_memory_reset_pending": self.is_memory_reset_pending,
            "input_hold": self.input_hold.encode_state(),
            "predictor": self.predictor.encode_state(),
            "sensor_noise": self.sensor_noise.encode_state(),
            "residual_noise": self.residual_noise.encode_state(),
            "correction_variance": self.correction_variance,
            "noise_monitor": self.noise_monitor.encode_state(),
            "bias_monitor": self.bias_monitor.encode_state(),
            "stuck_monitor": self.stuck_monitor.encode_state(),
            "settling_monitor": self.settling_monitor.encode_state(),
            "dynamics_monitor": self.dynamics_monitor.encode_state(),
            "alarms": self.alarms.encode_state(),
        }

    def restore_state(self, state: Payload) -> None:
        self.estimator.restore_state(state["estimator"])
        self.reference_estimator.restore_state(state["reference_estimator"])
        self.is_memory_reset_pending = state["is_memory_reset_pending"]
        self.input_hold.restore_state(state["input_hold"])
        self.predictor.restore_state(state["predictor"])
        self.sensor_noise.restore_state(state["sensor_noise"])
        self.residual_noise.restore_state(state["residual_noise"])
        self.correction_variance = state["correction_variance"]
        self.noise_monitor.restore_state(state["noise_monitor"])
        self.bias_monitor.restore_state(state["bias_monitor"])
        self.stuck_monitor.restore_state(state["stuck_monitor"])
        self.settling_monitor.restore_state(state["settling_monitor"])
        self.dynamics_monitor.restore_state(state["dynamics_monitor"])
        self.alarms.restore_state(state["alarms"])
        self._refit_models()
