"""Score a detector's flags against labels."""

import numpy as np

from latentdrift.evaluation.metrics import Metrics, find_flagged_intervals
from latentdrift.series import Series


def compute_detection_metrics(flags: np.ndarray, labels: np.ndarray, series: Series) -> Metrics:
    """`labels` [rows] is nonzero on a faulty row, and NaN on a row that is not scored. An undefined metric is NaN."""
    is_normal = labels == 0
    is_faulty = ~is_normal & ~np.isnan(labels)
    hit_count, false_count = np.count_nonzero(flags & is_faulty), np.count_nonzero(flags & is_normal)
    faulty_count = np.count_nonzero(is_faulty)
    faults = find_flagged_intervals(is_faulty, series)
    delays = [flags[rows].argmax() for rows in faults if flags[rows].any()]
    return {
        "f1": _divide_counts(2 * hit_count, hit_count + false_count + faulty_count),
        "precision": _divide_counts(hit_count, hit_count + false_count),
        "detection_rate": _divide_counts(hit_count, faulty_count),
        "false_alarm_rate": _divide_counts(false_count, np.count_nonzero(is_normal)),
        "missed_fault_count": len(faults) - len(delays),
        "detection_delay": _divide_counts(sum(delays), len(delays)),
    }


def _divide_counts(numerator: float | np.integer, denominator: float | np.integer) -> float:
    return float(numerator / denominator) if denominator else np.nan
