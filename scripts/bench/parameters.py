"""Time 64 parameter sets on one trajectory beside one parameter set on 64 trajectories."""

import numpy as np
import pandas as pd
import torch
from breadth import create_generator, create_neural_model
from timing import format_ratio, time_alternatives

import latentdrift as ld

SET_COUNT, ROW_COUNT = 64, 100


def create_linear_model() -> ld.LinearModel:
    rng = np.random.default_rng(0)
    A = 0.9 * np.linalg.qr(rng.normal(size=(4, 4)))[0]
    return ld.LinearModel(A=A, C=rng.normal(size=(2, 4)), Q=[0.1] * 4, R=[0.1] * 2, x0_mean=[0] * 4, x0_cov=[1] * 4)


def compare_batches(label: str, model: ld.StateSpaceModel, names: list[str], filter_class: type) -> dict:
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    scales = torch.linspace(0.9, 1.05, SET_COUNT)
    parameters = {name: torch.stack([scale * tensors[name] for scale in scales]) for name in names}
    series, filter = ld.simulate(model, SET_COUNT, ROW_COUNT, create_generator()), filter_class(model)
    first_trajectory = series.take(series.trajectory == 0)
    _, seconds, _ = time_alternatives(
        {
            "sets": lambda: ld.run_parameter_sets(filter, first_trajectory, create_generator(), parameters),
            "trajectories": lambda: ld.run_filter(filter, series, create_generator()),
        },
        round_count=7,
    )
    ratio = format_ratio(seconds["sets"], seconds["trajectories"])
    return {"case": label, "filter": filter_class.__name__, "ms": 1e3 * np.median(seconds["sets"]), "ratio": ratio}


if __name__ == "__main__":
    neural_model = create_neural_model(4, 2)
    cases = [
        ("linear, A", create_linear_model(), ["A"]),
        ("linear, Q and R", create_linear_model(), ["Q", "R"]),
        ("Lorenz-96, diffusion", ld.Lorenz96().float(), ["diffusion"]),
        ("MLP ensemble, all weights", neural_model, [name for name, _ in neural_model.named_parameters()]),
    ]
    rows = [compare_batches(*case, cls) for case in cases for cls in (ld.ExtendedKalmanFilter, ld.ConsistentFilter)]
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format))
