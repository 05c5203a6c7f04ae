"""`data.targets`, `data.output_std` and `data.periods` as overrides of the command."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

RANDOM_WALK = ("task=filter", "filter=ekf", "model=linear", "model.A=[[1]]", "model.C=[[1]]", "model.Q=[[0]]")
RANDOM_WALK += ("model.R=[[100]]", "model.x0_mean=[359]", "model.x0_cov=[[4]]", "data=file")


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize(
    ("name", "key", "std_name"),
    [
        ("heading", "heading", "heading_sigma"),
        ("Cap réel (°)", "capreel", "Écart type (°)"),
        ("CO(GT)", r"CO\(GT\)", "2024_01"),
        ("101", "101", "102"),
    ],
)
def test_noise_and_period_reach_the_filter(run, tmp_path, name, key, std_name, is_long):
    frame = pd.DataFrame({"time": [0, 1, 2], name: [3.0, 357.0, 1.0], std_name: [2.0, 1.0, np.nan]})
    overrides = [f"data.targets=[{name}]", f"data.output_std={{{key}:'{std_name}'}}", f"data.periods={{{key}:360}}"]
    if is_long:
        frame = frame.melt("time", var_name="tag")
        overrides += ["data.tag_column=tag", "data.value_column=value"]
    frame.to_csv(tmp_path / "log.csv", index=False)
    estimates = run(*RANDOM_WALK, f"data.path={tmp_path}/log.csv", *overrides).table("estimates.csv")

    precisions = np.array([1 / 4, 1 / 4, 1, 1 / 100])  # of the prior, and of each observation
    expected_means = np.cumsum(precisions * [359, 363, 357, 361]) / np.cumsum(precisions)
    assert_allclose(estimates["x0"], expected_means[1:])
