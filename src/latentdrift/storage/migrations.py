"""One function for each format and version, from that version's payload to the next version's.

Keys and values here are literals that describe past versions. They must not follow changes to a default.
"""

from typing import Any

lazy import numpy as np
lazy import torch

from latentdrift.storage.formats import Payload
from latentdrift.storage.neural_migrations import migrate_neural_model_v1


def migrate_checkpoint_v1(payload: Payload) -> Payload:
    arguments = payload["arguments"]
    # The keys identify the model type, since a user's subclass has another name and the same arguments.
    if {"decoder_hidden", "diffusion_hidden", "smoothing"} <= arguments.keys():
        migrate_neural_model_v1(payload)
    if {"autoencoder", "design", "units", "state"} <= arguments.keys():
        tracker_state = arguments.pop("state")
        mean, scale = np.array(arguments.pop("units"))
        arguments |= {
            "autoencoder": _rename_keys(
                arguments["autoencoder"],
                outputs="output_count",
                inputs="input_count",
                lags="lag_count",
                features="feature_count",
                hidden="hidden_sizes",
            ),
            "design": _migrate_design_v1(arguments["design"]),
            "channel_mean": mean,
            "channel_scale": scale,
            "reconstruction_variance": tracker_state.pop("unexplained").numpy(),
            "tracker_state": _migrate_tracker_state_v1(tracker_state),
            "calibration": None,
        }
    return payload | {
        "model": {"module": None, "name": payload["model"]},
        "ranges": _convert_tensors(payload["ranges"]),
        "baseline": _convert_tensors(payload["baseline"]),
    }


def migrate_stream_v1(payload: Payload) -> Payload:
    return {
        "model_digest": payload["model"]["weights"],
        "design": _migrate_design_v1(payload["model"]["design"]),
        "tracker_state": _migrate_tracker_state_v1(payload["tracker"]),
        "autoencoder": payload["autoencoder"],
        "encoder_rate": payload["encoder_rate"],
        "pending_rows": payload["pending"].numpy(),
        "false_alarm_rate": 0.01,
        "supervisor_state": None,
        "notes": payload["notes"],
    }


def migrate_estimator_v1(payload: Payload) -> Payload:
    settings = payload["arguments"]
    return {
        "feature_count": settings.pop("features"),
        "control_count": settings.pop("controls"),
        "settings": settings,
        "state": migrate_estimator_state_v1(payload["state"]),
    }


def migrate_estimator_state_v1(state: Payload) -> Payload:
    return _rename_keys(
        _convert_tensors(state),
        noise="noise_covariance",
        doubt="estimate_covariance",
        previous="previous_regressors",
        anchor="prior_coefficients",
    )


def _migrate_design_v1(design: Payload) -> Payload:
    """Add the gate and alarm settings that equal the constants of version 1."""
    # The encoder's gate never rejected an outlier twice in succession; the Kalman filter's did.
    has_kalman_gate = design["predict_from"] == "filter" or design["spare_sensors"] > 0
    return _rename_keys(
        design, shared="shared_direction_count", spare_sensors="spare_sensor_count", adapts="is_adaptive"
    ) | {
        "skips_unsettled_rows": False,
        "gate": {
            "threshold": 8.0,
            "extreme_factor": 100.0,
            "max_rejection_count": 100 if has_kalman_gate else 1,
            "innovation_cap": 16.0,
        },
        "alarm": {
            "hold_rows": 100,
            "calibration_quantile": 0.99,
            "calibration_margin": 1.2,
            "noise_ratio": 1.8,
            "noise_window_rows": 100,
            "noise_baseline_rows": 200,
            "bias_window_rows": 150,
            "bias_min_rows": 20,
            "bias_significance": 40.0,
            "bias_noise_fraction": 0.1,
            "bias_signal_fraction": 4e-4,
            "bias_clear_score": 0.3,
            "bias_clear_rows": 50,
            "stuck_factor": 5.0,
            "stuck_margin_rows": 8,
            "dynamics_window_rows": 150,
            "dynamics_min_rows": 50,
            "dynamics_significance": 4.0,
            "dynamics_error_ratio": 1.8,
        },
    }


def _migrate_tracker_state_v1(state: Payload) -> Payload:
    state = _convert_tensors(state)
    input_count = len(state["input_ages"])
    return {
        "estimator": migrate_estimator_state_v1(state["estimator"]),
        "reference_estimator": migrate_estimator_state_v1(state["trained"]),
        "predictor": _migrate_predictor_state_v1(state["predictor"]),
        "sensor_noise": _migrate_noise_state_v1(state["sensors"]),
        "residual_noise": _rename_keys(
            state["residuals"], squares="mean_squared_residuals", corrected="corrected_variance"
        ),
        "noise_monitor": _rename_keys(
            state["changes"],
            size="residual_power",
            count="sample_count",
            usual="baseline_levels",
            errors="error_moments",
        ),
        "bias_monitor": _rename_keys(state["bias"], faulty="is_faulty"),
        "stuck_monitor": _rename_keys(
            state["stuck"], last="last_value", run="repeat_count", longest="max_training_repeat_count"
        ),
        "dynamics_monitor": _rename_keys(state["dynamics"], recent="recent_moments", usual="baseline_moments"),
        "alarms": _rename_keys(state["alarms"], limits="thresholds", holds="remaining_rows"),
        "input_hold": {
            "history": state["inputs"],
            "ages": state["input_ages"],
            # Version 1 gave a standardised input the variance min(0.1 · age, 2).
            "variance": np.ones(input_count),
            "mean_squared_change": np.full(input_count, 0.1),
        },
        "correction_variance": state["correction"],
        "is_memory_reset_pending": False,
        "settling_monitor": {"blank_count": 0, "settled_count": 0},
    }


def _migrate_predictor_state_v1(state: Payload) -> Payload:
    if "echo" in state:
        autoregression_state = _rename_keys(state.pop("echo"), past="history")
        return state | {"autoregression": autoregression_state}
    return {
        "history": state["history"],
        "observation_ages": state["blind"],
        "outlier_count": state["wild"].astype(np.int64),
        "error_noise": _migrate_noise_state_v1(state["errors"]),
    }


def _migrate_noise_state_v1(state: Payload) -> Payload:
    state["rejection_count"] = state.pop("skipped").astype(np.int64)
    return _rename_keys(state, floor="min_variance", count="sample_count", evidence="change_evidence")


def _rename_keys(payload: Payload, /, **new_keys: str) -> Payload:
    """Rename keys in place, as `old_key="new_key"`, and return `payload`."""
    for old_key, new_key in new_keys.items():
        payload[new_key] = payload.pop(old_key)
    return payload


def _convert_tensors(value: Any) -> Any:
    """Replace the tensors in nested dictionaries by arrays."""
    if isinstance(value, dict):
        return {key: _convert_tensors(item) for key, item in value.items()}
    return value.numpy() if isinstance(value, torch.Tensor) else value
