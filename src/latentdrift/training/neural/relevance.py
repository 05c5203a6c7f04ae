"""Automatic relevance determination: learn which states and inputs the drift's perceptron depends on.

In a log under feedback, the input and the position are almost functions of the velocity. A perceptron that reads all
three fits that log as well as the true one does, and fails on any other.
"""

from collections.abc import Sequence
from functools import reduce
from typing import override

import numpy as np
import torch
from torch import Tensor

from latentdrift.training.neural.objective import DEFAULT_BATCH_ROW_COUNT, Objective
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.prediction_error import (
    LevenbergMarquardtStage,
    PredictionErrorStage,
    build_stage,
    compute_inverse_square_units,
    is_gauss_newton_feasible,
)
from latentdrift.training.windows import Grid, Windows

MAX_SMALL_ORDER = 4  # up to it, several nonlinear models are affordable
_COSTLY_MIN_LOSS_DECREASE = 0.02  # 1% of the RMSE, where the steps are slow
_MIN_PRIOR_VARIANCE = 1e-4  # of a weight, so that a pruned direction can return
_IRRELEVANT_WEIGHT_SCALE = 0.05  # of the initial weights on a direction that is expected to be irrelevant
_MIN_SHARPNESS, _MAX_SHARPNESS = 0.5, 20
_GRAM_BLOCK_ROW_COUNT = 2048  # so that the conversion to float64 stays in the cache
_MAX_CORRELATED_ROW_COUNT = 64
_MAX_OVERSAMPLED_INCREMENT = 0.05  # of a state's standard deviation, in one step


@torch.no_grad()
def isolate_integrators(observer: Observer, windows: Windows, integrator_count: int) -> None:
    """Rotate the whitened states onto the principal axes of their increments, the slowest first.

    Each integrator is then one state. The dynamics seldom depend on an integrator's value, so the new perceptron's
    weights on those states start small.
    """
    drift, state_count = observer.drift, observer.state_count
    points = observer(windows, len(windows.outputs)).points[min(observer.lag_count, len(windows.outputs) - 1) :]
    increments = drift.forward_standardised(points.flatten(0, 1)).double().nan_to_num(0, 0, 0)
    observer.rotate_states(torch.linalg.eigh(increments.T @ increments).eigenvectors)
    drift.weights[0][:, : min(integrator_count, state_count - 1)] *= _IRRELEVANT_WEIGHT_SCALE


@torch.no_grad()
def smooth_perceptron(observer: Observer) -> None:
    """Make the units of a new perceptron curve over more than the training range, so that their sum extrapolates."""
    observer.drift.weights[0].mul_(_MIN_SHARPNESS)


@torch.no_grad()
def sharpen_perceptron(observer: Observer, *, includes_inputs: bool = False) -> None:
    """Prepare a new perceptron for a discontinuity in the states, such as dry friction, and for linear inputs.

    With `includes_inputs`, every second unit is instead sharp in the inputs, as for an actuator's dead zone or
    saturation. A smooth unit would take many steps to become that sharp.
    """
    weight, bias = observer.drift.weights[0], observer.drift.biases[0]
    sharpness = torch.logspace(0, np.log10(_MAX_SHARPNESS), len(bias))
    is_input_unit = (torch.arange(len(bias)) % 2 == 1) & includes_inputs
    is_input_column = torch.arange(weight.shape[1]) >= observer.state_count
    weight *= torch.where(is_input_unit[:, None] == is_input_column, sharpness[:, None], _IRRELEVANT_WEIGHT_SCALE)
    bias *= sharpness.sqrt()


def count_independent_rows(observer: Observer, grid: Grid) -> float:
    """Rows are correlated until the state has moved by its standard deviation."""
    return len(grid) / min(1 / observer.increment_scale, _MAX_CORRELATED_ROW_COUNT)


class RelevanceStage(LevenbergMarquardtStage):
    """The weights that read one state or input share a prior variance, which each step sets to their mean square.

    That minimises the logarithm of their norm, which prunes a weak dependence but does not resist a sharp one. The
    damping has the same scale, so that the weights of a relevant direction can grow geometrically.
    """

    @property
    def _is_oversampled(self) -> bool:
        return self.observer.increment_scale < _MAX_OVERSAMPLED_INCREMENT

    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        self.patience = max(1, self.settings.patience // 3)  # an epoch gains far more than one of Adam
        has_large_batch = self.objective.max_batch_row_count > DEFAULT_BATCH_ROW_COUNT
        if has_large_batch or self._is_oversampled or self.observer.state_count > MAX_SMALL_ORDER:
            self.min_loss_decrease = _COSTLY_MIN_LOSS_DECREASE

    @override
    @torch.no_grad()
    def run_optimisation_step(self, random: np.random.Generator) -> float:
        observer, weight = self.observer, self.observer.drift.weights[0]
        variances = weight.square().mean(0) + _MIN_PRIOR_VARIANCE
        # Every direction but the strongest is also penalised by the inverse of the number of independent rows.
        pruning_penalties = (1 - variances / variances.max()) / count_independent_rows(observer, self.grid)
        pruning_weights = observer.build_parameter_vector({weight: pruning_penalties}, 0.0)
        precisions = observer.build_parameter_vector({weight: 1 / variances}, 1.0)
        self._penalty_weights = precisions * (super().compute_penalty_weights() + pruning_weights)
        self.damping_weights = precisions * compute_inverse_square_units(observer)
        return super().run_optimisation_step(random)

    @override
    def compute_penalty_weights(self) -> Tensor:
        return self._penalty_weights

    @override
    def compute_gram_matrix(self, jacobian: Tensor) -> Tensor:
        """Accumulate in float64. The jitter that float32 needs would exceed the curvature in weak directions."""
        blocks = map(Tensor.double, jacobian.split(_GRAM_BLOCK_ROW_COUNT))
        return reduce(torch.add, map(super().compute_gram_matrix, blocks))


def build_relevance_stage(
    observer: Observer, objective: Objective, train: Grid, validation: Grid | None, penalties: Sequence[float]
) -> PredictionErrorStage:
    is_applicable = observer.drift.hidden and is_gauss_newton_feasible(observer, objective)
    return (RelevanceStage if is_applicable else build_stage)(observer, objective, train, validation, penalties)
