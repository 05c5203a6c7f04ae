"""Create ready-made Weights & Biases workspaces. Requires the `dashboards` extra."""

import argparse

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from latentdrift.settings.logger import DEFAULT_PROJECT
from latentdrift.settings.planning import PlanningStudySettings
from latentdrift.settings.studies import PerturbationStudySettings, SwitchingStudySettings


def create_line_plot(x: str, *curve_names: str):
    return panels.LinePlot(title=", ".join(curve_names), x=x, y=list(curve_names))


def create_bar_plot(*metrics: str):
    return panels.BarPlot(title=metrics[0].rpartition("/")[2], metrics=list(metrics))


def create_figure_panels(*keys: str):
    return [panels.MediaBrowser(media_keys=[f"figures/{key}"]) for key in keys]


def create_score_panels(split: str):
    """The fit has no unit, so it can be averaged over the outputs. Each one stands beside the baseline's."""
    names = "free_run_fit", "one_step_fit"
    fit_panels = [create_bar_plot(f"{split}/{name}", f"{split}/linear_{name}") for name in names]
    return [*fit_panels, create_bar_plot(f"{split}/free_run_coverage", f"{split}/coverage")]


def build_layouts() -> dict[str, dict[str, list]]:
    """Return the panels of each section, for each job type."""
    filter_names, switching_settings = PerturbationStudySettings().filters, SwitchingStudySettings()
    return {
        "train": {
            "Learning": [create_line_plot("epoch", "train/loss", "val/loss"), *create_figure_panels("training_curve")],
            "Validation": create_score_panels("val"),
            "Test": create_score_panels("test"),
        },
        "perturbation_study": {
            "Scores": [
                create_bar_plot(*(f"constant/{name}/{score}" for name in filter_names))
                for score in ("rmse", "lost", "crps")
            ],
            "Claims": create_figure_panels(
                "error_and_ess_under_constant_perturbations", "normal_against_tangent", "error_against_particle_count"
            ),
        },
        "switching_study": {
            "Scores": [
                create_bar_plot(*(f"{system}/{model}/error_after_both" for model in switching_settings.models))
                for system in switching_settings.systems
            ],
            "Claims": create_figure_panels("one_run_of_switched_linear", "adaptation_time", "the_stability_boundary"),
        },
        "planning_study": {
            "Scores": [
                *(
                    create_bar_plot(*(f"{name}/{score}" for name in PlanningStudySettings().filters))
                    for score in ("nominal_return", "drifted_return")
                ),
                create_bar_plot(*(f"{case}/crossing_fraction" for case in ("no_bound", "bound", "bound_and_leak"))),
            ],
            "Claims": create_figure_panels("return_against_drift", "crossings_of_a_bound"),
        },
        "track": {
            "Stream": [
                create_line_plot("row", "curves/rank"),
                create_line_plot("row", "curves/rho_raw", "curves/rho"),
                create_line_plot("row", "curves/alarm"),
            ],
            "Scores": [create_bar_plot("one_step_rmse", "persistence_rmse"), create_bar_plot("coverage")],
        },
    }


def build_workspaces(entity: str, project: str) -> list:
    return [
        workspaces.Workspace(
            entity=entity,
            project=project,
            name=f"latentdrift {job_type}",
            sections=[
                workspaces.Section(name=name, panels=section_panels, is_open=True)
                for name, section_panels in sections.items()
            ],
            runset_settings=workspaces.RunsetSettings(filters=workspaces.And(workspaces.Metric("JobType") == job_type)),
        )
        for job_type, sections in build_layouts().items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entity")
    parser.add_argument("project", nargs="?", default=DEFAULT_PROJECT)
    arguments = parser.parse_args()
    for workspace in build_workspaces(arguments.entity, arguments.project):
        print(workspace.save().url)
