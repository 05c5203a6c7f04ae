"""Settings of the outlier gate, which the filters and the tracker share."""

from dataclasses import dataclass

from latentdrift.errors import require_between, require_positive


@dataclass
class GateSettings:
    threshold: float = 10.0  # an observation this many standard deviations from its prediction is an outlier
    extreme_factor: float = 10.0  # an outlier beyond this multiple of the threshold is extreme
    max_rejection_count: int = 5  # consecutive rejections of extreme outliers; any other outlier is rejected once
    innovation_cap: float = 16.0  # upper bound on one normalised squared innovation in a running statistic

    def __post_init__(self) -> None:
        require_positive("gate.threshold", self.threshold)
        require_between("gate.extreme_factor", self.extreme_factor, 1)
        require_between("gate.max_rejection_count", self.max_rejection_count, 1)
        require_positive("gate.innovation_cap", self.innovation_cap)
