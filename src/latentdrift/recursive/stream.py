"""Track a stream in the user's units, any number of rows at a time, and save and continue it."""

import hashlib
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentdrift import limits
from latentdrift.data.time_grid import expand_gaps
from latentdrift.errors import LatentDriftError, require, require_between
from latentdrift.ops.threads import limit_to_one_thread
from latentdrift.recursive.design import decode_design, encode_design
from latentdrift.recursive.model import RecursiveModel
from latentdrift.recursive.output import TrackingOutput
from latentdrift.recursive.supervisor import Supervisor
from latentdrift.settings.recursive import DEFAULT_FALSE_ALARM_RATE, validate_false_alarm_rate
from latentdrift.storage import formats, migrations

FILE_NAME = "stream.state"

_CHUNK_STEP_COUNT = 1_000  # keeps the intermediate results in the processor's cache
_MAX_STANDARDISED_VALUE = 1e30  # products of such values do not overflow


class Stream:
    """The results are independent of the division of the rows among calls.

    The model is refitted after every `estimator.interval` rows. The rows of an incomplete block are predicted without
    a change of state, and are processed again when the block is complete.
    """

    def __init__(
        self, model: RecursiveModel, encoder_rate: float = 0.0, false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE
    ) -> None:
        require_between("encoder_rate", encoder_rate, 0, 1)
        self.model = model
        self.tracker = model.create_tracker()
        self.tracker.start_trajectory()
        if encoder_rate:
            self.tracker.enable_encoder_learning(encoder_rate)
        self.pending_rows = np.empty((0, len(model.channel_mean)))  # standardised rows of the incomplete block
        self.notes: dict[str, Any] = {}  # the caller's values, which are saved with the state
        self.spectra: list[np.ndarray] | None = None  # if a list, each refit appends its spectrum [2, F]
        self.supervisor = None if model.calibration is None else Supervisor(model.calibration, model.design)
        self.set_false_alarm_rate(false_alarm_rate)

    def set_false_alarm_rate(self, false_alarm_rate: float) -> None:
        """Set the fraction of normal rows that may have an `anomaly`, and that may have an `alarm`."""
        validate_false_alarm_rate("false_alarm_rate", false_alarm_rate)
        self.false_alarm_rate = false_alarm_rate
        if self.supervisor is not None:
            self.supervisor.set_false_alarm_rate(false_alarm_rate)
            alarm_sample = self.supervisor.calibration.alarm_sample
            self.tracker.alarms.set_rate_factors(alarm_sample.compute_thresholds(false_alarm_rate))

    def track(self, outputs: ArrayLike, inputs: ArrayLike | None = None, steps: ArrayLike = 1) -> TrackingOutput:
        """Predict each row of `outputs` [n, M] from the earlier rows and `inputs` [n, U], and then learn from it.

        `steps` is the number of model steps from each row's predecessor.
        """
        outputs = np.asarray(outputs, float)
        row_count = len(outputs)
        inputs = np.empty((row_count, 0)) if inputs is None else np.asarray(inputs, float)
        output_shape, input_shape = (row_count, self.tracker.feature_map.output_count), (row_count, self.model.inputs)
        if not row_count or outputs.shape != output_shape or inputs.shape != input_shape:
            raise LatentDriftError(
                f"expected outputs {list(output_shape)} and inputs {list(input_shape)}, "
                f"not {list(outputs.shape)} and {list(inputs.shape)}"
            )
        has_infinite_value = np.count_nonzero(np.isinf(outputs)) or np.count_nonzero(np.isinf(inputs))
        require(not has_infinite_value, "outputs or inputs contain an infinite value")
        step_counts = np.ones(row_count, int)
        if not isinstance(steps, int) or steps != 1:
            require(not np.count_nonzero(np.isnan(steps)), "steps contains NaN")
            step_counts[:] = np.minimum(np.maximum(steps, 1), limits.GAP_STEPS)

        with limit_to_one_thread(includes_torch=self.tracker.encoder_rate > 0):
            if row_count == 1:
                return self._track_chunk(outputs, inputs, step_counts)
            chunk_starts = np.flatnonzero(np.diff(np.cumsum(step_counts) // _CHUNK_STEP_COUNT)) + 1
            columns: list[np.ndarray] = []
            for start, stop in pairwise([0, *chunk_starts, row_count]):
                chunk = self._track_chunk(outputs[start:stop], inputs[start:stop], step_counts[start:stop])
                columns = columns or [np.empty((row_count, *column.shape[1:]), column.dtype) for column in chunk]
                for column, chunk_column in zip(columns, chunk, strict=True):
                    column[start:stop] = chunk_column
        return TrackingOutput(*columns)

    def _track_chunk(self, outputs: np.ndarray, inputs: np.ndarray, step_counts: np.ndarray) -> TrackingOutput:
        mean, scale = self.model.channel_mean, self.model.channel_scale
        rows = np.divide(np.concatenate([outputs, inputs], 1) - mean, scale, order="C")
        rows = np.minimum(np.maximum(rows, -_MAX_STANDARDISED_VALUE), _MAX_STANDARDISED_VALUE)
        step_indices = None
        if np.count_nonzero(step_counts > 1):
            grid = expand_gaps(step_counts)
            rows, step_indices = grid.scatter_rows(rows), grid.step_indices

        result = self._run_tracker(rows)
        if self.supervisor is not None:
            self.supervisor.complete_output(rows, slice(None) if step_indices is None else step_indices, result)
        if step_indices is not None:
            result = result.select_rows(step_indices)
        predicted, variance, noise, bias, *other_columns = result
        output_mean, output_scale = mean[: outputs.shape[1]], scale[: outputs.shape[1]]
        squared_scale = output_scale * output_scale
        return TrackingOutput(
            predicted * output_scale + output_mean,
            variance * squared_scale,
            noise * squared_scale,
            bias * output_scale,
            *other_columns,
        )

    def _run_tracker(self, new_rows: np.ndarray) -> TrackingOutput:
        tracker, output_count = self.tracker, self.tracker.feature_map.output_count
        answered_count, rows = len(self.pending_rows), np.concatenate([self.pending_rows, new_rows])
        complete_count = len(rows) - len(rows) % tracker.design.estimator.interval
        complete_rows, self.pending_rows = rows[:complete_count], rows[complete_count:]

        blocks = []
        for block in tracker.process_blocks(complete_rows[:, :output_count], complete_rows[:, output_count:]):
            blocks.append(block.select_rows(slice(answered_count, None)) if answered_count else block)
            answered_count = 0
            if self.spectra is not None:
                self.spectra.append(np.stack(tracker.estimator.compute_spectrum()))
        if len(rows := self.pending_rows):
            blocks.append(tracker.preview_block(rows[:, :output_count], rows[:, output_count:], answered_count))
        return blocks[0] if len(blocks) == 1 else TrackingOutput(*map(np.concatenate, zip(*blocks, strict=True)))

    def save(self, path: Path | str) -> None:
        formats.save_file(path, _create_format(self.model), self)

    @staticmethod
    def load(path: Path | str, model: RecursiveModel) -> Stream:
        """Continue a stream of `model` from a state file, or from the run directory that holds one."""
        path = Path(path).expanduser()
        return formats.load_file(path / FILE_NAME if path.is_dir() else path, _create_format(model))


def _create_format(model: RecursiveModel) -> formats.FileFormat[Stream]:
    decode_payload = partial(_decode_stream, model=model)
    return formats.FileFormat("stream state", 2, _encode_stream, decode_payload, {1: migrations.migrate_stream_v1})


def _encode_stream(stream: Stream) -> formats.Payload:
    return {
        "model_digest": _compute_model_digest(stream.model),
        "design": encode_design(stream.tracker.design),
        "tracker_state": stream.tracker.encode_state(),
        "autoencoder": stream.tracker.autoencoder.state_dict(),
        "encoder_rate": stream.tracker.encoder_rate,
        "pending_rows": stream.pending_rows,
        "false_alarm_rate": stream.false_alarm_rate,
        "supervisor_state": None if stream.supervisor is None else stream.supervisor.encode_state(),
        "notes": stream.notes,
    }


def _decode_stream(payload: formats.Payload, model: RecursiveModel) -> Stream:
    require(payload["model_digest"] == _compute_model_digest(model), "it belongs to another model")
    stored_design, model_design = encode_design(decode_design(payload["design"])), encode_design(model.design)
    for key, stored_value in stored_design.items():
        require(stored_value == model_design[key], f"it was saved with other {key} settings: {stored_value}")
    stream = Stream(model, payload["encoder_rate"], payload["false_alarm_rate"])
    if stream.supervisor is not None:
        stream.supervisor.restore_state(payload["supervisor_state"])
    stream.tracker.restore_state(payload["tracker_state"])
    if payload["encoder_rate"]:
        stream.tracker.load_encoder_weights(payload["autoencoder"])
    stream.pending_rows = payload["pending_rows"]
    stream.notes = payload["notes"]
    return stream


def _compute_model_digest(model: RecursiveModel) -> str:
    """Hash the weights and the standardisation. The order is part of the format, and no name enters the hash."""
    digest = hashlib.sha256()
    for network in (model.autoencoder.encoder, model.autoencoder.decoder):
        for weight in (network.matrix, network.bias, *network.weights, *network.biases):
            digest.update(weight.numpy(force=True).tobytes())
    digest.update(model.channel_mean.tobytes())
    digest.update(model.channel_scale.tobytes())
    return digest.hexdigest()
