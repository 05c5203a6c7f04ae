"""Measure the figures in docs/particle-filters.md: check_filters.py [reference] [other_sensors] [safety]."""

import sys
from itertools import combinations

import pandas as pd
from checks import OUTPUTS, SEEDS, compute_table, print_table, run_job, run_parts, run_training

TRUE_MODEL = "model=known", "task.filters=[consistent]", "task.kinds=[none]"


def pool_seeds(runs: pd.DataFrame, group_labels=None) -> pd.DataFrame:
    """Return the root mean square of each RMSE over the seeds, and the mean fraction of lost trajectories."""
    scores = runs[[name for name in runs if name.endswith(("rmse", "lost")) and not name.startswith("val")]].copy()
    rmse_names = [name for name in scores if name.endswith("rmse")]
    scores[rmse_names] **= 2
    means = scores.groupby(group_labels or (lambda _: "all")).mean()
    means[rmse_names] **= 0.5
    return means.T


def run_perturbations(seed: int, name: str, *overrides: str) -> dict:
    return run_job(f"{name}{seed}", "task=perturb", f"seed={seed}", *overrides)


def score_learned_model(seed: int) -> dict:
    run_training(f"reference-model{seed}", f"seed={seed}")
    model = f"ckpt_path={OUTPUTS / f'reference-model{seed}'}"
    metrics = run_perturbations(seed, "reference", model)
    variants = {
        "true model": TRUE_MODEL,
        "32 particles": (model, "task.filters=[consistent]", "task.kinds=[none]", "filter.particles=32"),
        "no recovery": (model, "task.filters=[consistent,adaptive]", "task.kinds=[constant]", "filter.recovery=null"),
        "all with recovery": (model, "task.filters=[bootstrap]", "task.kinds=[constant]", "filter.recovery=3.49"),
    }
    for label, overrides in variants.items():
        metrics |= {f"{label}: {key}": value for key, value in run_perturbations(seed, "variant", *overrides).items()}
    return metrics


def check_reference():
    runs = compute_table(score_learned_model, [(seed,) for seed in SEEDS])
    print_table("The reference setting, with the learned model", pool_seeds(runs))


def score_model_learned_from_file(seed: int, observed: str) -> dict:
    name = f"file{observed[1::2]}-"
    data_name, model_name = f"{name}data{seed}", f"{name}model{seed}"
    system = f"data.observed={observed}", "data.prior_std=null"
    run_job(data_name, "task=simulate", f"seed={seed}", *system)
    run_training(model_name, "data=file", f"data.path={OUTPUTS / data_name / 'data.csv'}", f"seed={seed}")
    filters = "task.filters=[bootstrap,consistent,adaptive,enkf]"
    metrics = run_perturbations(seed, name, f"ckpt_path={OUTPUTS / model_name}", filters, *system)
    true_model_metrics = run_perturbations(seed, f"{name}true", *TRUE_MODEL, *system)
    return metrics | {"observed": observed, "true model: rmse": true_model_metrics["none/consistent/rmse"]}


def check_other_sensors():
    cases = [(seed, observed) for observed in ("[1,3]", "[0,1]") for seed in SEEDS]
    runs = compute_table(score_model_learned_from_file, cases)
    print_table("Trained from a file, with an unknown first state", pool_seeds(runs, runs["observed"].tolist()))


def score_unperturbed_plant(observed: str, scale: float) -> dict:
    task = "model=known", "task.kinds=[none]", "task.filters=[consistent,adaptive]", "task.perturbations=128"
    system = f"data.observed={observed}", f"data.scale={scale}"
    metrics = run_perturbations(0, f"pair{observed[1::2]}-{scale}-", *task, *system)
    rmse_ratio = metrics["none/adaptive/rmse"] / metrics["none/consistent/rmse"]
    lost_fractions = {key: value for key, value in metrics.items() if key.endswith("lost")}
    return {"observed": observed, "scale": scale, "adaptive / consistent": rmse_ratio} | lost_fractions


def check_safety():
    cases = [
        (f"[{first},{second}]", scale) for first, second in combinations(range(4), 2) for scale in (1, 1000, 0.001)
    ]
    print_table("`adaptive` on an unperturbed plant", compute_table(score_unperturbed_plant, cases))


if __name__ == "__main__":
    run_parts([check_reference, check_other_sensors, check_safety], sys.argv[1:])
