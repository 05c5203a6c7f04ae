"""Report sections of the perturbation experiment. Each `table` has a row for each perturbation and filter."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from latentdrift.reporting.figures import COLOURS, add_legend, create_panels
from latentdrift.reporting.result import Section

_FILTER_NAMES = ("consistent", "bootstrap", "adaptive", "projected", "as_specified", "enkf", "ekf")
_SCORE_LABELS = {
    "rmse": "pooled RMSE",
    "lost": "fraction lost",
    "ess": "ESS / N",
    "crps": "CRPS",
    "coverage": "90% coverage",
}


def _get_filter_colour(name: str) -> str:
    return COLOURS[_FILTER_NAMES.index(name) if name in _FILTER_NAMES else -1]


def build_score_sections(
    table: pd.DataFrame, pooled_scores: pd.DataFrame, perturbation_count: int, repeat_count: int
) -> list[Section]:
    """List the pooled scores, and plot the error and the ESS under each kind of perturbation."""
    text = f"{perturbation_count} perturbations of each kind, {repeat_count} trajectories for each, with paired noise."
    sections = [Section("Scores", text, table=pooled_scores.rename(columns=_SCORE_LABELS).reset_index())]
    text = "Each point is a perturbation. P is the projection, which removes the part that the sensors observe."
    for kind, rows in table[table["kind"] != "none"].groupby("kind", sort=False):
        sections.append(Section(f"Error and ESS under {kind} perturbations", text, _plot_scores_against_norms(rows)))
    return sections


def _plot_scores_against_norms(table: pd.DataFrame) -> Figure:
    figure, panels = create_panels(2, 2, height=2.8, sharex="col", sharey="row")
    for name, rows in table.groupby("filter", sort=False):
        coordinates = [
            (x**2, y) for y in (rows["rmse"] ** 2, rows["ess"]) for x in (rows["norm"], rows["projected_norm"])
        ]
        for panel, (x, y) in zip(panels, coordinates, strict=True):
            panel.plot(x, y, ".", color=_get_filter_colour(name), alpha=0.6, markersize=4, label=name)
    panels[0].set(ylabel="mean squared error", yscale="log")
    panels[2].set(ylabel="ESS / N", xlabel="‖δf‖²")
    panels[3].set(xlabel="‖Pδf‖²")
    return add_legend(figure)


def build_norm_section(claims_by_response: Mapping[str, Mapping[str, dict[str, Any]]]) -> Section:
    """Tabulate the projected-norm claims, which are keyed by response and then by filter."""
    table_rows = [
        {
            "explained": response_name,
            "filter": filter_name,
            "R² on ‖Pδf‖²": claim["r2_projected"],
            "R² on ‖δf‖²": claim["r2_plain"],
            "difference from": claim["interval"][0],
            "to": claim["interval"][1],
            "verdict": claim["verdict"],
        }
        for response_name, claim_by_filter in claims_by_response.items()
        for filter_name, claim in claim_by_filter.items()
    ]
    return Section("Which norm explains the harm", "The claims are about `consistent`.", table=pd.DataFrame(table_rows))


def build_direction_section(table: pd.DataFrame, perturbation_size: float) -> Section:
    kinds = ["none", "normal", "tangent"]
    groups = table.groupby("filter", sort=False)
    figure, panels = create_panels(1, len(groups), height=2.6, sharey=True)
    for panel, (name, rows) in zip(panels, groups, strict=True):
        errors = rows.pivot(index="kind", columns="perturbation", values="rmse").loc[kinds]
        panel.plot(kinds, errors, ".-", color=_get_filter_colour(name), alpha=0.2, linewidth=0.6)
        panel.plot(kinds, errors.median(axis=1), "o-", color=_get_filter_colour(name), linewidth=2)
        panel.set_title(name)
    panels[0].set(ylabel="RMSE", yscale="log")
    text = (
        f"Perturbations of size {perturbation_size:g} along the rows of H (normal) and across them (tangent), "
        "with paired noise."
    )
    return Section("Normal against tangent", text, figure)


def build_tau_section(
    taus: np.ndarray, residuals_by_dtype: Mapping[str, np.ndarray], min_tau_by_dtype: Mapping[str, float]
) -> Section:
    figure, (panel,) = create_panels(1, height=2.8)
    for name, residuals in residuals_by_dtype.items():
        (line,) = panel.loglog(taus, residuals.mean(0), ".-", label=name)
        panel.axvline(min_tau_by_dtype[name], color=line.get_color(), linestyle=":")
    panel.set(xlabel="τ", ylabel="‖H f_gc − ẏ‖")
    limits = " and ".join(f"{tau:.0e} in {name}" for name, tau in min_tau_by_dtype.items())
    text = f"On fixed particles. It stops decreasing below τ = {limits}."
    return Section("The mismatch against τ", text, add_legend(figure))


def build_particle_count_section(table: pd.DataFrame) -> Section:
    figure, panels = create_panels(1, 2, height=2.8, sharey=True)
    for panel, (kind, kind_rows) in zip(panels, table.groupby("kind", sort=False), strict=True):
        for name, rows in kind_rows.groupby("filter", sort=False):
            pooled_rmse = (rows["rmse"] ** 2).groupby(rows["particles"]).mean() ** 0.5
            panel.loglog(pooled_rmse, "o-", color=_get_filter_colour(name), label=name)
        panel.set(title="unperturbed" if kind == "none" else "perturbed", xlabel="particles", xticks=pooled_rmse.index)
        panel.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    panels[0].set_ylabel("RMSE")
    return Section("Error against particle count", "Pooled RMSE.", add_legend(figure))
