"""Settings of the filters: `filter.*`."""

from dataclasses import dataclass

from latentdrift import limits
from latentdrift.errors import require_between, require_choice, require_positive
from latentdrift.settings.gating import GateSettings

RECOVERY_THRESHOLD = 3.5


@dataclass
class FilterSettings:
    """The first four are those of `GateSettings`."""

    gate: float | None = GateSettings.threshold  # None accepts every observation
    gate_extreme_factor: float = GateSettings.extreme_factor
    gate_max_rejection_count: int = GateSettings.max_rejection_count
    innovation_cap: float = GateSettings.innovation_cap
    recovery: float | None = None  # the threshold on the mean normalised squared innovation; jitter enables it
    recovery_inflation: float = 36.0  # multiplies the process noise's covariance above that threshold
    particles: int = 256  # members, for enkf; ekf has none

    def __post_init__(self) -> None:
        require_positive("filter.gate", self.gate)
        require_positive("filter.innovation_cap", self.innovation_cap)
        for name in ("gate_extreme_factor", "gate_max_rejection_count", "recovery", "recovery_inflation"):
            require_between(f"filter.{name}", getattr(self, name), 1)
        require_between("filter.particles", self.particles, 2, limits.PARTICLES)


@dataclass
class EnsembleSettings(FilterSettings):
    inflation: float = 1.0  # multiplies the members' deviations after each update

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("filter.inflation", self.inflation)


@dataclass
class ParticleSettings(FilterSettings):
    resample_below: float = 0.5  # ESS / N
    jitter: float | None = None  # bandwidth for duplicates; None is 0.9 without process noise and 0 with it
    smoothing: float | None = 0.0  # the minimum h² of kernel shrinkage; None is the model's own, and 0 disables it

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("filter.resample_below", self.resample_below, 0, 1)
        require_between("filter.jitter", self.jitter, 0)
        require_between("filter.smoothing", self.smoothing, 0, 1)


@dataclass
class ProjectionSettings(ParticleSettings):
    rate: str = "innovation"
    jacobian_at: str = "prediction"
    tau: float | None = None  # None is 1/dt

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("filter.rate", self.rate, ("innovation", "difference", "zero"))
        require_choice("filter.jacobian_at", self.jacobian_at, ("prediction", "state"))
        require_positive("filter.tau", self.tau)


@dataclass
class ConsistentSettings(ProjectionSettings):
    recovery: float | None = RECOVERY_THRESHOLD
    smoothing: float | None = None
    covariance: str = "posterior"
    inflation: float = 1.0  # multiplies the proposal's covariance

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("filter.covariance", self.covariance, ("posterior", "transition"))
        require_positive("filter.inflation", self.inflation)


@dataclass
class AdaptiveSettings(ConsistentSettings):
    """Variances of the offset are in units of Q/dt, so they need no change with the plant's units."""

    offset_variance: float = 0.05  # at the first row
    forgetting: float = 0.99  # per model step

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("filter.offset_variance", self.offset_variance)
        require_between("filter.forgetting", self.forgetting, 0.5, 1)
