"""Experiments on the recursive estimator, and the three claims about it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.stats import zscore

from latentdrift.evaluation.metrics import Metrics, compute_rmse
from latentdrift.recursive import alarms
from latentdrift.recursive.estimator import RecursiveEstimator
from latentdrift.recursive.output import TrackingOutput
from latentdrift.studies.claims import (
    INCONCLUSIVE,
    Claim,
    IntervalEstimate,
    apply_conditions,
    build_claim,
    compute_bootstrap_interval,
)
from latentdrift.systems.switched import GroundTruth

type ProgressCallback = Callable[[int], object]  # receives the number of runs just finished


class AdaptationCase(NamedTuple):
    """A scalar autoregression whose coefficient jumps."""

    coefficient_before: float
    coefficient_after: float
    has_equal_variance: bool  # of the state before and after the jump; otherwise the process noise is equal


ADAPTATION_CASES = tuple(
    AdaptationCase(before, after, has_equal_variance)
    for has_equal_variance in (True, False)
    for before, after in ((0.9, 0.5), (0.5, 0.9))
)

_PHASES = ("before", "after_noise", "after_both")
_CURVE_TIME_CONSTANT_COUNT = 5  # the length of an adaptation curve
_CURVE_POINT_COUNT = 25
_CANDIDATE_TIME_CONSTANTS = np.geomspace(0.01, 100, 4001)
_MIN_ROLLOUT_LENGTH = 2_000


def score_tracking(output: TrackingOutput, truth: GroundTruth, settling_row_count: int) -> Metrics:
    """Score a test run of three phases, excluding the first `settling_row_count` rows of each."""
    true_rank = truth.system.size
    phase, rows_since_change = np.divmod(np.arange(len(truth.noise_free_outputs)), truth.system.settings.change_at)
    is_settled = rows_since_change >= settling_row_count
    is_settled_after_change = is_settled & (phase > 0)
    errors = output.predicted - truth.noise_free_outputs

    metrics = {
        f"error_{name}": compute_rmse(errors[is_settled & (phase == index)]) for index, name in enumerate(_PHASES)
    }
    for phase_index, alarm_code in ((1, alarms.SENSOR), (2, alarms.DYNAMICS)):
        delays = rows_since_change[(phase == phase_index) & (output.alarm == alarm_code)]
        metrics[f"{alarms.NAMES[alarm_code]}_alarm_delay"] = delays[0] if len(delays) else np.nan
    kalman_rmse = (
        np.nan
        if truth.kalman_predictions is None
        else compute_rmse((truth.kalman_predictions - truth.noise_free_outputs)[is_settled_after_change])
    )
    relative_noise_errors = np.abs(np.sqrt(output.noise) / truth.noise_std - 1)
    return metrics | {
        "error_over_kalman": compute_rmse(errors[is_settled_after_change]) / kalman_rmse,
        "rank_right_before": np.mean(output.rank[is_settled & (phase == 0)] == true_rank),
        "rank_right_after": np.mean(output.rank[is_settled_after_change] == true_rank),
        "rank_high_after": np.mean(output.rank[is_settled_after_change] > true_rank),
        "noise_within_15_percent": np.mean(relative_noise_errors[is_settled] <= 0.15),
        "false_alarms": np.mean(output.alarm[is_settled] != alarms.NONE),
    }


def evaluate_rank_claim(
    corrected_right_after: np.ndarray,
    uncorrected_right_before: np.ndarray,
    uncorrected_high_after: np.ndarray,
    min_fraction: float,
    confidence: float,
) -> Claim:
    """Test whether only the noise-corrected rank survives the jump. Each array has a fraction of rows for each seed."""

    def evaluate_fraction(fractions: np.ndarray, condition: str) -> Claim:
        rule = (
            f"the fraction of settled rows on which {condition}: "
            f"the {confidence:.0%} interval lies above {min_fraction}"
        )
        return build_claim(compute_bootstrap_interval(np.mean, confidence, fractions), rule, above=min_fraction)

    before_claim = evaluate_fraction(uncorrected_right_before, "the uncorrected rank is right before")
    rise_claim = evaluate_fraction(uncorrected_high_after, "the uncorrected rank has risen")
    claim = evaluate_fraction(corrected_right_after, "the corrected rank is right after the jump")
    claim |= {
        "rule": f"{claim['rule']}; likewise the uncorrected rank is right before it and higher after",
        "baseline_right_before": before_claim,
        "baseline_rises": rise_claim,
    }
    return apply_conditions(claim, before_claim, rise_claim)


def _simulate_adaptation_curve(case: AdaptationCase, gamma: float, rng: np.random.Generator) -> np.ndarray:
    """Return the error of the estimated coefficient at each refit after the jump, as a fraction of the jump."""
    before, after = case.coefficient_before, case.coefficient_after
    std_before, std_after = (np.sqrt(1 - value**2) if case.has_equal_variance else 1.0 for value in (before, after))
    refit_interval = _get_refit_interval(gamma)
    memory_length = 1 / (1 - gamma)
    states_before = lfilter([std_before], [1, -before], rng.normal(size=round(8 * memory_length)))
    noise_after = rng.normal(size=refit_interval * _CURVE_POINT_COUNT)
    states_after, _ = lfilter([std_after], [1, -after], noise_after, zi=[after * states_before[-1]])

    estimator = RecursiveEstimator(1, gamma=gamma, ridge=0)
    estimator.update(states_before[:, None])
    coefficients = np.empty(_CURVE_POINT_COUNT)
    for index, states in enumerate(states_after.reshape(_CURVE_POINT_COUNT, refit_interval, 1)):
        estimator.update(states)
        coefficients[index] = estimator.fit().A[0, 0]
    return (coefficients - after) / (before - after)


def fit_time_constant(curves: np.ndarray, gamma: float) -> float:
    """Fit an exponential to the mean of `curves`, and return its time constant as a multiple of 1 / (1 − γ).

    The initial and final levels are fitted too, because a short memory biases the estimate at both ends.
    """
    return float(_CANDIDATE_TIME_CONSTANTS[(_build_exponentials(gamma) @ curves.mean(0)).argmax()])


@cache
def _build_exponentials(gamma: float) -> np.ndarray:
    """Return a centred unit vector for each candidate, so that the best fit has the largest inner product."""
    times = np.arange(1, _CURVE_POINT_COUNT + 1) * _get_refit_interval(gamma) * (1 - gamma)
    exponentials = np.exp(-(times - times[0]) / _CANDIDATE_TIME_CONSTANTS[:, None])
    return zscore(exponentials, axis=1) / _CURVE_POINT_COUNT**0.5


def _get_refit_interval(gamma: float) -> int:
    return max(1, round(_CURVE_TIME_CONSTANT_COUNT / (1 - gamma) / _CURVE_POINT_COUNT))


def measure_adaptation(
    gammas: Sequence[float],
    run_count: int,
    confidence: float,
    rng: np.random.Generator,
    on_progress: ProgressCallback = lambda _: None,
) -> pd.DataFrame:
    """Return the predicted and the measured time constant for each of `ADAPTATION_CASES` and `gammas`."""
    rows = []
    for case, gamma in product(ADAPTATION_CASES, gammas):
        curves = []
        for _ in range(run_count):
            curves.append(_simulate_adaptation_curve(case, gamma, rng))
            on_progress(1)
        ratio = compute_bootstrap_interval(partial(fit_time_constant, gamma=gamma), confidence, np.array(curves))
        equal_quantity = "state variance" if case.has_equal_variance else "process noise"
        rows.append(
            {
                "case": f"{case.coefficient_before} → {case.coefficient_after}, equal {equal_quantity}",
                "equal_variance": case.has_equal_variance,
                "gamma": gamma,
                "predicted": 1 / (1 - gamma),
                "measured": ratio.value / (1 - gamma),
                "ratio": ratio.value,
                "low": ratio.low,
                "high": ratio.high,
            }
        )
    return pd.DataFrame(rows)


def evaluate_adaptation_claim(table: pd.DataFrame, tolerance: float, confidence: float) -> Claim:
    """Test every row of `table`, from `measure_adaptation`. The statistic is the ratio furthest from 1."""
    rule = (
        f"the time constant of A over 1/(1 − γ): for each γ and direction, the {confidence:.0%} interval "
        f"lies within {tolerance:.0%} of 1"
    )
    claims = [
        build_claim(IntervalEstimate(row.ratio, row.low, row.high), rule, above=1 - tolerance, below=1 + tolerance)
        for row in table.itertuples()
    ]
    return apply_conditions(max(claims, key=lambda claim: abs(claim["statistic"] - 1)), *claims)


def measure_stability(
    radii: Sequence[float],
    run_count: int,
    epsilon: float | None,
    rng: np.random.Generator,
    on_progress: ProgressCallback = lambda _: None,
) -> pd.DataFrame:
    """Fit a plant with strong transients at each spectral radius, and roll it out with and without projection."""
    rows = []
    for radius in np.repeat(radii, run_count):
        transition_matrix = np.array([[radius, 2.0], [0.0, 0.8]])
        states = rng.normal(size=(300, 2))
        for row in range(1, len(states)):
            states[row] += transition_matrix @ states[row - 1]
        fits = []
        for stability_margin in (None, epsilon):
            estimator = RecursiveEstimator(2, epsilon=stability_margin, ridge=0, threshold=0.0)
            estimator.update(states)
            fits.append(estimator.fit())
        free_fit, projected_fit = fits
        free_norms, projected_norms = _compute_power_norms(free_fit.A), _compute_power_norms(projected_fit.A)
        rows.append(
            {
                "radius": radius,
                "rho_raw": free_fit.rho_raw,
                "free_growth": free_norms[-1],
                "projected_growth": projected_norms[-1],
                "transient": projected_norms.max(),
                "free_diverges": _is_diverging(free_norms),
                "projected_diverges": _is_diverging(projected_norms),
            }
        )
        on_progress(1)
    return pd.DataFrame(rows)


def _compute_power_norms(matrix: np.ndarray) -> np.ndarray:
    """Return ‖Aᵏ‖ for k = 1, 2, 4, …, up to the first k of at least `_MIN_ROLLOUT_LENGTH`."""
    powers = [matrix]
    while 2 ** (len(powers) - 1) < _MIN_ROLLOUT_LENGTH:
        powers.append(powers[-1] @ powers[-1])
    return np.linalg.norm(np.array(powers), 2, axis=(1, 2))


def _is_diverging(power_norms: np.ndarray) -> bool:
    """Return whether the norm still grows at the end of the rollout, after any transient has peaked."""
    return bool(power_norms[-1] > power_norms[-2])


def evaluate_stability_claim(table: pd.DataFrame, min_fraction: float, confidence: float) -> Claim:
    """Test whether a fit in `table`, from `measure_stability`, diverges exactly if ρ(A) > 1 and it is not projected."""
    is_unstable = table["rho_raw"] > 1
    is_as_predicted = (table["free_diverges"] == is_unstable) & ~table["projected_diverges"]
    claim = build_claim(
        compute_bootstrap_interval(np.mean, confidence, is_as_predicted.to_numpy(float)),
        "the fraction of fits whose rollout diverges exactly if ρ(A) > 1, and never once projected: "
        f"the {confidence:.0%} interval lies above {min_fraction}, with fits on both sides of 1",
        above=min_fraction,
        largest_transient=float(table["transient"].max()),
    )
    return claim if 0 < is_unstable.mean() < 1 else apply_conditions(claim, INCONCLUSIVE)
