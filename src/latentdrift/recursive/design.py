"""The configuration of a tracker, and its stored form."""

from dataclasses import dataclass

from latentdrift.settings.gating import GateSettings
from latentdrift.settings.recursive import AlarmSettings, EstimatorSettings
from latentdrift.storage.formats import Payload


@dataclass(frozen=True)
class TrackerConfig:
    """The tracker design that training selected."""

    estimator: EstimatorSettings
    alarm: AlarmSettings
    gate: GateSettings
    noise: str  # as in `RecursiveSettings`
    predict_from: str  # as in `RecursiveSettings`
    shared_direction_count: int  # the dimension of the signal that the sensors have in common
    spare_sensor_count: int  # the number that may fail while the others still check one another; 0 if they never can
    is_adaptive: bool = True  # whether the transition is refitted during tracking
    skips_unsettled_rows: bool = True  # whether learning and monitoring wait for a full window after a start or a gap

    @property
    def regresses_on_filtered_states(self) -> bool:
        """Without spare sensors the noise estimate is inaccurate, and subtracting it would bias A."""
        return self.noise == "likelihood" and not self.spare_sensor_count and self.estimator.unshrink


def encode_design(design: TrackerConfig) -> Payload:
    return {
        "estimator": encode_estimator_settings(design.estimator),
        "alarm": _encode_alarm_settings(design.alarm),
        "gate": _encode_gate_settings(design.gate),
        "noise": design.noise,
        "predict_from": design.predict_from,
        "shared_direction_count": design.shared_direction_count,
        "spare_sensor_count": design.spare_sensor_count,
        "is_adaptive": design.is_adaptive,
        "skips_unsettled_rows": design.skips_unsettled_rows,
    }


def decode_design(payload: Payload) -> TrackerConfig:
    return TrackerConfig(
        estimator=EstimatorSettings(**payload["estimator"]),
        alarm=AlarmSettings(**payload["alarm"]),
        gate=GateSettings(**payload["gate"]),
        noise=payload["noise"],
        predict_from=payload["predict_from"],
        shared_direction_count=payload["shared_direction_count"],
        spare_sensor_count=payload["spare_sensor_count"],
        is_adaptive=payload["is_adaptive"],
        skips_unsettled_rows=payload["skips_unsettled_rows"],
    )


def encode_estimator_settings(settings: EstimatorSettings) -> Payload:
    return {
        "gamma": settings.gamma,
        "interval": settings.interval,
        "c": settings.c,
        "threshold": settings.threshold,
        "keep": settings.keep,
        "ridge": settings.ridge,
        "epsilon": settings.epsilon,
        "unshrink": settings.unshrink,
    }


def _encode_alarm_settings(settings: AlarmSettings) -> Payload:
    return {
        "hold_rows": settings.hold_rows,
        "calibration_quantile": settings.calibration_quantile,
        "calibration_margin": settings.calibration_margin,
        "noise_ratio": settings.noise_ratio,
        "noise_window_rows": settings.noise_window_rows,
        "noise_baseline_rows": settings.noise_baseline_rows,
        "bias_window_rows": settings.bias_window_rows,
        "bias_min_rows": settings.bias_min_rows,
        "bias_significance": settings.bias_significance,
        "bias_noise_fraction": settings.bias_noise_fraction,
        "bias_signal_fraction": settings.bias_signal_fraction,
        "bias_clear_score": settings.bias_clear_score,
        "bias_clear_rows": settings.bias_clear_rows,
        "stuck_factor": settings.stuck_factor,
        "stuck_margin_rows": settings.stuck_margin_rows,
        "dynamics_window_rows": settings.dynamics_window_rows,
        "dynamics_min_rows": settings.dynamics_min_rows,
        "dynamics_significance": settings.dynamics_significance,
        "dynamics_error_ratio": settings.dynamics_error_ratio,
    }


def _encode_gate_settings(settings: GateSettings) -> Payload:
    return {
        "threshold": settings.threshold,
        "extreme_factor": settings.extreme_factor,
        "max_rejection_count": settings.max_rejection_count,
        "innovation_cap": settings.innovation_cap,
    }
