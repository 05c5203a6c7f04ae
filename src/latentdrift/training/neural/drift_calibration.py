"""Remove the drift of an integrating plant's long free run.

An error in the drift's bias that the training horizon cannot resolve accumulates without bound. A long run holds few
independent errors, so only that bias is fitted to it. Slow disturbances limit the estimate, so a refit repeats it on
all rows.
"""

from typing import override

from latentdrift.training.neural.fitter import ObserverFitter
from latentdrift.training.neural.objective import Objective
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.prediction_error import LevenbergMarquardtStage, is_gauss_newton_feasible

_MAX_HORIZON, _MAX_BATCH_ROW_COUNT = 5_000, 84_000
_HORIZON_DIVISOR = 16  # the rows within one horizon of either end of the log have less weight
_FROZEN_DAMPING_FACTOR = 1e20


class _BiasStage(LevenbergMarquardtStage):
    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        observer = self.observer
        self.damping_weights *= observer.build_parameter_vector({observer.drift.bias: 1.0}, _FROZEN_DAMPING_FACTOR)


def build_drift_objective(fitter: ObserverFitter, observer: Observer) -> Objective | None:
    """Return None if the trajectories are too short, or `observer` too large, for longer free runs."""
    grid, objective = fitter.data.grid, fitter.objective
    horizon = min(max(len(grid) // _HORIZON_DIVISOR, 2 * objective.horizon), grid.typical_length // 4, _MAX_HORIZON)
    longer = objective._replace(horizon=horizon, max_batch_row_count=_MAX_BATCH_ROW_COUNT)
    return longer if horizon > objective.horizon and is_gauss_newton_feasible(observer, longer) else None


def calibrate_drift(fitter: ObserverFitter, observer: Observer, objective: Objective) -> None:
    """Fit the bias in place."""
    fitter.runner.fit("drift calibration", _BiasStage(observer, objective, fitter.data.grid, None, [0.0]))
