"""Settings of the recursive estimator, `estimator.*`, and of the models built on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from latentdrift import limits
from latentdrift.errors import require, require_between, require_choice, require_positive
from latentdrift.settings.gating import GateSettings

DEFAULT_FALSE_ALARM_RATE = 0.01


def validate_false_alarm_rate(name: str, value: float) -> None:
    require(1e-9 <= value <= 0.5, f"{name} is {value}; it must be a fraction between 1e-9 and 0.5")


@dataclass
class EstimatorSettings:
    gamma: float | None = None  # the forgetting factor per sample; None is 0.998, or higher for stacked windows
    interval: int = 25  # the number of rows between refits
    c: float = 1.0  # a direction counts towards the rank if its variance exceeds c times its noise variance
    threshold: float | None = None  # an absolute variance that replaces the rule with `c`
    keep: float | None = None  # the c for the directions used in prediction; None keeps all significant ones
    ridge: float = 1e-4
    epsilon: float | None = 1e-4  # the spectral radius is limited to 1 − ε; None sets no limit
    unshrink: bool = True  # subtract the noise from the covariance before the regression

    def __post_init__(self) -> None:
        require(self.gamma is None or 0 < self.gamma <= 1, f"estimator.gamma is {self.gamma}; it must lie in (0, 1]")
        require_between("estimator.interval", self.interval, 1, 10_000)
        require_between("estimator.c", self.c, 0)
        require_between("estimator.ridge", self.ridge, 0)
        require_between("estimator.epsilon", self.epsilon, 0, 1)


@dataclass
class AlarmSettings:
    """`model.alarm.*`. A window is the time constant of an exponentially weighted mean."""

    hold_rows: int = 100  # an alarm lasts this long after its score falls below the threshold
    calibration_quantile: float = 0.99  # of the scores on the training and validation rows
    calibration_margin: float = 1.2  # a threshold is at least this multiple of that quantile
    noise_ratio: float = 1.8  # the factor by which a noise variance and the residual power must both change
    noise_window_rows: int = 100  # of the residual power
    noise_baseline_rows: int = 200  # the window of the variance's baseline; the power's is twice as long
    bias_window_rows: int = 150
    bias_min_rows: int = 20  # observations before a bias is scored
    bias_significance: float = 40.0  # a squared bias must exceed this multiple of its sampling variance,
    bias_noise_fraction: float = 0.1  # plus this fraction of the noise variance,
    bias_signal_fraction: float = 4e-4  # plus this fraction of the signal's mean square
    bias_clear_score: float = 0.3  # a bias fault ends below this fraction of the threshold,
    bias_clear_rows: int = 50  # once the window holds this many observations
    stuck_factor: float = 5.0  # a sensor is stuck or blank after this multiple of its longest run in training,
    stuck_margin_rows: int = 8  # plus this many
    dynamics_window_rows: int = 150
    dynamics_min_rows: int = 50  # effective samples before the dynamics are scored
    dynamics_significance: float = 4.0  # standard deviations of the χ² statistic of errors against regressors
    dynamics_error_ratio: float = 1.8  # the factor by which the variance of the prediction errors must grow

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_between(f"model.alarm.{name}", value, 0, 1e9)
        for name in ("hold_rows", "noise_baseline_rows", "bias_significance", "dynamics_min_rows"):
            require_positive(f"model.alarm.{name}", getattr(self, name))
        for name in ("noise_ratio", "dynamics_error_ratio", "noise_window_rows", "dynamics_window_rows"):
            require(getattr(self, name) > 1, f"model.alarm.{name} is {getattr(self, name)}; it must exceed 1")
        for name in ("calibration_quantile", "bias_clear_score"):
            require_between(f"model.alarm.{name}", getattr(self, name), 0, 1)
        # A window never holds more samples than this, so a higher minimum would disable the alarm.
        require_between("model.alarm.bias_min_rows", self.bias_min_rows, 1, self.bias_window_rows)
        require_between("model.alarm.bias_clear_rows", self.bias_clear_rows, 0, self.bias_window_rows)
        require_between("model.alarm.dynamics_min_rows", self.dynamics_min_rows, 1, self.dynamics_window_rows)


@dataclass
class TrackerGateSettings(GateSettings):
    """`model.gate.*`. A tracker learns from what it accepts, so it rejects extreme outliers for longer."""

    threshold: float = 8.0
    extreme_factor: float = 100.0
    max_rejection_count: int = 100


@dataclass
class RecursiveSettings:
    """A value of None is selected on validation data. `alarm` and `gate` also take a dictionary of changes."""

    features: int | None = None
    lags: int | None = None  # the number of rows in the encoder's window
    hidden: int = 32  # the width of the encoder and the decoder
    horizon: int = 5  # the number of steps in the multistep loss
    noise: str = "likelihood"  # or `corrected` or `residual`, from the autoencoder's residual; or `none`
    rank_rule: str = "c"  # or `calibrated`: a threshold selected on validation data
    predict_from: str = "filter"  # or `encoder`
    transition: str = "regression"  # `gradient` trains from the regression's (A, B); `scratch` trains from zero
    update_every: int = 1  # the number of minibatches between updates of the estimator in training
    alarm: AlarmSettings = field(default_factory=AlarmSettings)
    gate: TrackerGateSettings = field(default_factory=TrackerGateSettings)

    def __post_init__(self) -> None:
        if isinstance(self.alarm, Mapping):
            self.alarm = AlarmSettings(**self.alarm)
        if isinstance(self.gate, Mapping):
            self.gate = TrackerGateSettings(**self.gate)
        require_between("model.features", self.features, 1, limits.LATENT_SIZE)
        require_between("model.lags", self.lags, 1, limits.WINDOW)
        require_between("model.hidden", self.hidden, 1, limits.WIDTH)
        require_between("model.horizon", self.horizon, 1, limits.WINDOW)
        require_positive("model.update_every", self.update_every)
        require_choice("model.noise", self.noise, ("likelihood", "corrected", "residual", "none"))
        require_choice("model.rank_rule", self.rank_rule, ("c", "calibrated"))
        require_choice("model.predict_from", self.predict_from, ("filter", "encoder"))
        require_choice("model.transition", self.transition, ("regression", "gradient", "scratch"))


@dataclass
class TrackSettings:
    state_path: str | None = None  # the run directory or stream.state of a stream to continue
    warmup: int = 0  # the number of initial rows that the metrics exclude
    encoder_rate: float = 0.0  # the learning rate of the encoder and the decoder during tracking
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE  # the fraction of normal rows that may be flagged
    label_column: str | None = None  # a column that is nonzero on faulty rows, against which the flags are scored

    def __post_init__(self) -> None:
        validate_false_alarm_rate("task.false_alarm_rate", self.false_alarm_rate)
        require_between("task.warmup", self.warmup, 0)
        require_between("task.encoder_rate", self.encoder_rate, 0, 1)
