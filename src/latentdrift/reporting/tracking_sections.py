"""Report sections of the switching study."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from latentdrift.recursive.output import TrackingOutput
from latentdrift.reporting.figures import COLOURS, FOREGROUND_COLOUR, add_legend, create_panels
from latentdrift.reporting.result import Section
from latentdrift.systems.switched import GroundTruth

_BIN_COUNT = 400
_ERROR_BIN_COUNT = 60
_SWITCHING_SCORE_NAMES = [
    "error_before",
    "error_after_noise",
    "error_after_both",
    "error_over_kalman",
    "rank_right_after",
    "noise_within_15_percent",
    "false_alarms",
]


def _average_bins(values: np.ndarray, bin_count: int = _BIN_COUNT) -> pd.DataFrame:
    """Return the means of equal bins, indexed by each bin's first row."""
    bin_width = -(-len(values) // bin_count)
    return pd.DataFrame(values).groupby(np.arange(len(values)) // bin_width * bin_width).mean()


def _compute_binned_rmse(errors: np.ndarray, bin_count: int = _BIN_COUNT) -> pd.Series:
    return _average_bins(errors**2, bin_count).mean(axis=1) ** 0.5


def _plot_spectral_radius(panel: Axes, raw_radius: pd.DataFrame, projected_radius: pd.DataFrame) -> None:
    panel.plot(raw_radius, color=FOREGROUND_COLOUR, linestyle=":", label="ρ before projection")
    panel.plot(projected_radius, color=FOREGROUND_COLOUR, linewidth=0.9, label="ρ after")
    panel.set(ylabel="spectral radius", xlabel="row")


def build_switching_score_section(mean_scores: pd.DataFrame, seed_count: int) -> Section:
    table = mean_scores[_SWITCHING_SCORE_NAMES].rename(columns=lambda name: name.replace("_", " ")).reset_index()
    text = (
        f"Means over {seed_count} plants, on settled rows. Errors are one step ahead, against the noise-free outputs."
    )
    return Section("Scores", text, table=table)


def build_switching_run_section(
    system_name: str, output_by_model: Mapping[str, TrackingOutput], spectra: np.ndarray, truth: GroundTruth
) -> Section:
    """Plot one test run. `spectra` [refits, 2, F] holds the first model's eigenvalues and their noise floor."""
    figure, panels = create_panels(5, height=1.6, sharex=True)
    spectrum_panel, rank_panel, noise_panel, error_panel, radius_panel = panels
    main_output = next(iter(output_by_model.values()))

    refit_rows = np.linspace(0, len(truth.noise_free_outputs), len(spectra))
    noise_floor = spectra[:, 1].mean(1)
    spectrum_panel.semilogy(refit_rows, np.maximum(spectra[:, 0], 1e-6), color=COLOURS[0], linewidth=0.8)
    spectrum_panel.plot(refit_rows, noise_floor, "--", color=FOREGROUND_COLOUR, label="noise floor, or true noise")
    spectrum_panel.set(ylabel="eigenvalues of C − R", ylim=(noise_floor.min() / 20 + 1e-9, None))

    noise_panel.semilogy(_average_bins(np.sqrt(main_output.noise)), color=COLOURS[0], linewidth=0.6, alpha=0.6)
    noise_panel.plot(truth.noise_std[:, [0, -1]], "--", color=FOREGROUND_COLOUR)
    noise_panel.set_ylabel("sensors' noise std")

    for colour, (name, output) in zip(COLOURS, output_by_model.items(), strict=False):
        rank_panel.plot(_average_bins(output.rank), color=colour, label=name)
        error_panel.semilogy(
            _compute_binned_rmse(output.predicted - truth.noise_free_outputs, _ERROR_BIN_COUNT), color=colour
        )
    if truth.kalman_predictions is not None:
        kalman_rmse = _compute_binned_rmse(truth.kalman_predictions - truth.noise_free_outputs, _ERROR_BIN_COUNT)
        error_panel.plot(kalman_rmse, "--", color=COLOURS[4], label="Kalman filter with the true model")
    rank_panel.set_ylabel("rank")
    error_panel.set_ylabel("error against\nnoise-free outputs")
    _plot_spectral_radius(radius_panel, _average_bins(main_output.rho_raw), _average_bins(main_output.rho))

    noise_change_row = truth.system.settings.change_at
    transition_change_row = 2 * noise_change_row
    for panel in panels:
        for row in (noise_change_row, transition_change_row):
            panel.axvline(row, color="#999999", linewidth=0.8)
    text = f"The noise rises at row {noise_change_row:,}, and the transition changes at {transition_change_row:,}."
    return Section(f"One run of {system_name}", text, add_legend(figure))


def build_adaptation_section(table: pd.DataFrame, equal_noise_verdict: str) -> Section:
    figure, (panel,) = create_panels(1, height=3)
    for case, rows in table.groupby("case", sort=False):
        panel.loglog(rows["predicted"], rows["measured"], "o-", label=case)
    x_limits = table["predicted"].agg(["min", "max"]).to_numpy()
    panel.fill_between(x_limits, 0.8 * x_limits, 1.2 * x_limits, color="#dddddd", label="within 20%")
    panel.set(xlabel="1 / (1 − γ)", ylabel="measured time constant")
    text = f"With equal process noise in place of equal state variance, the verdict is: {equal_noise_verdict}."
    return Section("Adaptation time", text, add_legend(figure))


def build_stability_section(table: pd.DataFrame) -> Section:
    figure, (panel,) = create_panels(1, height=3)
    labels = {
        "free_growth": "unconstrained",
        "projected_growth": "projected",
        "transient": "largest transient, projected",
    }
    for column, label in labels.items():
        panel.semilogy(table["rho_raw"], table[column].clip(1e-6, 1e12), ".", label=label)
    panel.axvline(1, color="#999999", linewidth=0.8)
    panel.set(xlabel="unconstrained ρ(A)", ylabel="‖Aᵏ‖ after a long rollout")
    text = "The projection prevents divergence, but not transient growth."
    return Section("The stability boundary", text, add_legend(figure))
