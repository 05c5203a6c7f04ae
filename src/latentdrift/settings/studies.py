"""Settings of the perturbation experiment and of the two studies, with the rules for their verdicts."""

from dataclasses import dataclass, field

from latentdrift.errors import require, require_between, require_choice, require_positive

PERTURBATION_KINDS = ("none", "constant", "normal", "tangent", "state", "parameter", "step", "ramp")


@dataclass
class PerturbSettings:
    filters: list[str] = field(
        default_factory=lambda: ["bootstrap", "projected", "consistent", "adaptive", "ekf", "enkf"]
    )
    kinds: list[str] = field(default_factory=lambda: ["none", "constant"])
    perturbations: int = 64  # of each kind
    repeats: int = 4  # trajectories for each perturbation
    min_size: float = 0.0  # sizes are uniform between these, in units of the drift
    max_size: float = 6.0
    onset: float = 0.5  # the fraction of the trajectory after which `step` starts and `ramp` is at full size
    warmup: int = 50  # rows that the metrics exclude
    lost_mse: float = 1.0  # a trajectory with a larger mean squared error counts as lost

    def __post_init__(self) -> None:
        require(self.filters and self.kinds, "task.filters and task.kinds must not be empty")
        for kind in self.kinds:
            require_choice("an entry of task.kinds", kind, PERTURBATION_KINDS)
        for name in ("perturbations", "repeats", "lost_mse"):
            require_positive(f"task.{name}", getattr(self, name))
        require_between("task.min_size", self.min_size, 0, self.max_size)
        require_between("task.onset", self.onset, 0, 1)
        require_between("task.warmup", self.warmup, 0)


@dataclass
class PerturbationStudySettings(PerturbSettings):
    filters: list[str] = field(
        default_factory=lambda: ["bootstrap", "projected", "as_specified", "consistent", "adaptive", "ekf", "enkf"]
    )
    perturbations: int = 192
    confidence: float = 0.95  # of every interval
    paired_size: float = 4.0  # of the normal and tangent perturbations
    suppression: float = 0.5  # normal perturbations must add less than this fraction of tangent ones' squared error
    margin: float = 0.1  # posterior standard deviations within which two means count as equal
    agreement_particles: int = 8192
    agreement_inflation: float = 1.5
    particle_counts: list[int] = field(default_factory=lambda: [8, 16, 32, 64, 256, 1024])

    def __post_init__(self) -> None:
        super().__post_init__()
        require("consistent" in self.filters, "the claims are about `consistent`, so task.filters must include it")
        require("constant" in self.kinds, "the claims need `constant` in task.kinds")
        require_between("task.perturbations", self.perturbations, 8)
        require_between("task.confidence", self.confidence, 0.5, 0.999)


@dataclass
class SwitchingStudySettings:
    systems: list[str] = field(default_factory=lambda: ["switched_linear", "switched_lorenz63"])
    models: list[str] = field(default_factory=lambda: ["recursive_ssm", "pca_ssm", "neural_ssm"])
    seeds: int = 5  # each seed draws a different plant
    settling: int = 1500  # rows after a change that the metrics exclude
    confidence: float = 0.95
    rank_share: float = 0.9  # the minimum fraction of settled rows with the correct rank
    gammas: list[float] = field(default_factory=lambda: [0.99, 0.995, 0.998])
    adaptation_runs: int = 200
    adaptation_tolerance: float = 0.2
    radii: list[float] = field(default_factory=lambda: [0.9, 0.95, 0.98, 0.99, 1.0, 1.005, 1.01, 1.02])
    stability_runs: int = 25
    stability_share: float = 0.99  # the minimum fraction of fits that behave as predicted

    def __post_init__(self) -> None:
        require(
            self.systems[:1] == ["switched_linear"], "task.systems must start with switched_linear, whose rank is known"
        )
        require(
            self.models[:2] == ["recursive_ssm", "pca_ssm"], "task.models must start with recursive_ssm and pca_ssm"
        )
        for name in ("seeds", "adaptation_runs", "stability_runs"):
            require_between(f"task.{name}", getattr(self, name), 2)
        require(self.gammas and self.radii, "task.gammas and task.radii must not be empty")
        for gamma in self.gammas:
            require_between("an entry of task.gammas", gamma, 0.9, 0.99999)
        require_between("task.confidence", self.confidence, 0.5, 0.999)
