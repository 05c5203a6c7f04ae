"""The optimisers that fit an observer to an `Objective`."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from latentdrift.training.callbacks import TRAINING_LOSS_KEY
from latentdrift.training.neural.objective import BatchLoss, Objective
from latentdrift.training.neural.observer import Observer, Rollout
from latentdrift.training.stages import AdamStage, Stage
from latentdrift.training.windows import Grid, Windows

# The limits of one Levenberg–Marquardt step.
_MAX_FLOP_COUNT = 2e10
_MAX_JACOBIAN_SIZE = 3e7
_MAX_WINDOWS_PER_ROW = 6  # more overlap adds almost no information
MIN_WINDOW_COUNT = 16
_MAX_DAMPING_ATTEMPT_COUNT = 8
_MAX_CHORD_STEP_COUNT = 2

_INITIAL_DAMPING, _MAX_DAMPING = 0.1, 1e8
# For the decrease of the training loss in one epoch. With validation data, more epochs cannot overfit.
_CONVERGENCE_TOLERANCE, _VALIDATED_CONVERGENCE_TOLERANCE = 0.02, 0.002


class PredictionErrorStage(Stage):
    """Epoch k penalises the perceptrons' squared weights by `penalties[k]`.

    Without `validation`, the stage runs until the training loss converges at the last penalty.
    """

    penalty_mask: Tensor
    has_fixed_batch = False  # if so, the training loss decreases monotonically

    def __init__(
        self, observer: Observer, objective: Objective, train: Grid, validation: Grid | None, penalties: Sequence[float]
    ) -> None:
        super().__init__()
        self.observer, self.objective, self.grid, self.penalties = observer, objective, train, penalties
        self.max_epoch_count = len(penalties)
        self.window_starts = objective.find_window_starts(train)
        self.has_validation_data = validation is not None
        if validation is not None:
            self.validation_windows = objective.extract_validation_windows(validation)
        self.register_buffer("penalty_mask", build_penalty_mask(observer), persistent=False)

    @override
    def has_converged(self) -> bool:
        losses = [epoch.get(TRAINING_LOSS_KEY, np.inf) for epoch in self.progress["history"]]
        is_at_last_penalty = len(losses) >= 2 and self.penalties[len(losses) - 2] == self.penalties[-1]
        decrease = losses[-2] - losses[-1] if is_at_last_penalty else np.inf
        if self.has_validation_data:
            return super().has_converged() or (self.has_fixed_batch and decrease < _VALIDATED_CONVERGENCE_TOLERANCE)
        return decrease < _CONVERGENCE_TOLERANCE

    @override
    def compute_validation_loss(self) -> float:
        return self.objective.evaluate_observer(self.observer, self.validation_windows.to(self.device))

    @override
    def verify_weights(self, weights: dict[str, Tensor], stored_loss: float) -> bool:
        """Without a stored validation loss, the weights must fit the training rows better than the initial ones."""
        if self.has_validation_data:
            return super().verify_weights(weights, stored_loss)
        windows = self.objective.extract_validation_windows(self.grid)
        compute_loss = partial(self.objective.evaluate_observer, self.observer, windows)
        return self.evaluate_weights(weights, compute_loss) <= compute_loss()

    def compute_penalty_weights(self) -> Tensor:
        return self.penalties[self.progress["steps"] // self.steps_per_epoch] * self.penalty_mask

    def sample_batch(self, random: np.random.Generator, window_count: int) -> Windows:
        start_rows = self.window_starts
        if window_count < len(start_rows):
            start_rows = random.choice(start_rows, window_count, replace=False)
        return self.grid.extract_windows(start_rows, self.objective.lag_count + self.objective.horizon).to(self.device)


class _Batch(NamedTuple):
    windows: Windows
    loss: BatchLoss
    rollout: Rollout  # with the current parameters


class _Trial(NamedTuple):
    vector: Tensor  # the parameters
    rollout: Rollout
    loss: float  # with the penalty


class LevenbergMarquardtStage(PredictionErrorStage):
    """Damped Gauss–Newton steps. Dozens of them reach the loss for which Adam needs thousands.

    Each is corrected by chord steps, which reuse its Jacobian. They follow the curvature of the loss's narrow valleys,
    and so allow a much lower damping.
    """

    steps_per_epoch = 4
    _batch: _Batch | None = None  # of the last step

    @override
    def on_train_start(self) -> None:
        grid, length = self.grid, self.objective.lag_count + self.objective.horizon
        max_window_count = max(MIN_WINDOW_COUNT, _MAX_WINDOWS_PER_ROW * len(grid) // length)
        self._window_count = min(compute_max_window_count(self.observer, self.objective), max_window_count)
        self.has_fixed_batch = self._window_count >= min(len(grid) / length, len(self.window_starts))
        if self.has_fixed_batch:
            self.window_starts = self.objective.find_window_starts(grid, self._window_count)
        jacobian_size = self._window_count * length * self.observer.output_count * len(self.penalty_mask)
        self._jacobian_buffer = np.empty(jacobian_size, np.float32)
        self.damping_weights = compute_inverse_square_units(self.observer)

    @override
    @torch.no_grad()
    def run_optimisation_step(self, random: np.random.Generator) -> float:
        if self._batch is None or not self.has_fixed_batch:
            windows = self.sample_batch(random, self._window_count)
            rollout = self.observer(windows, self.objective.count_corrected_rows(windows))
            self._batch = _Batch(windows, self.objective.build_batch_loss(windows), rollout)
        with np.errstate(all="ignore"):
            loss = self._update_parameters(self._batch)
        self.optimizer.step()  # Lightning's placeholder optimiser, which only advances `trainer.global_step`
        return loss

    def compute_penalty(self, vector: Tensor) -> float:
        """Return the penalty of the flattened parameters `vector`. An infinite one rejects the step."""
        return (self.compute_penalty_weights() * vector).dot(vector).item()

    def linearise_penalty(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        """Return half of the penalty's gradient [P] and half of its Gauss–Newton Hessian [P, P]."""
        weights = self.compute_penalty_weights()
        return weights * vector, weights.diag()

    def compute_gram_matrix(self, jacobian: Tensor) -> Tensor:
        """Return `JᵀJ` in float64, with a jitter on the diagonal that exceeds the product's rounding errors."""
        # NumPy computes only one triangle of the symmetric product, which halves the time.
        gram = torch.from_numpy(jacobian.numpy().T @ jacobian.numpy()) if jacobian.is_cpu else jacobian.T @ jacobian
        return gram.double() + (torch.finfo(gram.dtype).eps * gram.diagonal()).diag()

    def _update_parameters(self, batch: _Batch) -> float:
        """Increase the damping until a step lowers the loss, and return the loss after that step."""
        observer, windows = self.observer, batch.windows
        root_weights = batch.loss.compute_error_weights(batch.rollout.errors).sqrt()
        corrected_row_count = self.objective.count_corrected_rows(windows)
        jacobian = observer.compute_jacobian(
            windows, batch.rollout, corrected_row_count, root_weights, self._jacobian_buffer
        ).flatten(0, 2)

        def build_trial(vector: Tensor, rollout: Rollout) -> _Trial:
            return _Trial(
                vector, rollout, batch.loss.compute_loss(rollout.errors).item() + self.compute_penalty(vector)
            )

        def compute_descent_direction(trial: _Trial) -> Tensor:
            gradient = penalty_gradient + penalty_hessian @ (trial.vector - start.vector)
            return (trial.rollout.errors * root_weights).flatten() @ jacobian - gradient

        def take_step(trial: _Trial, factor: Tensor, damping_weights: Tensor) -> _Trial:
            direction = start_direction
            if trial.vector is not start.vector:
                direction = compute_descent_direction(trial) - damping_weights * (trial.vector - start.vector)
            vector = trial.vector + torch.cholesky_solve(direction[:, None], factor)[:, 0]
            return build_trial(vector, observer.run_compiled(vector, windows, corrected_row_count))

        best = start = build_trial(observer.flatten_parameters().double(), batch.rollout)
        penalty_gradient, penalty_hessian = self.linearise_penalty(start.vector)
        hessian = self.compute_gram_matrix(jacobian) + penalty_hessian
        damping, start_direction = self.progress.get("damping", _INITIAL_DAMPING), compute_descent_direction(start)
        for _ in range(_MAX_DAMPING_ATTEMPT_COUNT):
            damping_weights = damping * self.damping_weights
            factor, error_code = torch.linalg.cholesky_ex(hessian + damping_weights.diag())
            trial = start._replace(loss=np.inf)
            for _ in range(0 if error_code else 1 + _MAX_CHORD_STEP_COUNT):
                next_trial = take_step(trial, factor, damping_weights)
                if not next_trial.loss < trial.loss:
                    break
                trial = next_trial
            if trial.loss < start.loss:
                damping, best = damping / 3, trial
                break
            damping *= 4
        observer.load_parameter_vector(best.vector)
        self.progress["damping"], self._batch = min(damping, _MAX_DAMPING), batch._replace(rollout=best.rollout)
        return best.loss


class GradientDescentStage(PredictionErrorStage, AdamStage):
    """For models that are too large for the normal equations."""

    steps_per_epoch = 20
    learning_rate_factor = 0.1

    @override
    def compute_loss(self, random: np.random.Generator) -> Tensor:
        windows = self.sample_batch(random, max(1, self.settings.batch_size // 4))
        penalty = (self.compute_penalty_weights() * self.observer.flatten_parameters().square()).sum()
        return self.objective.compute_loss(self.observer, windows) + penalty


def compute_inverse_square_units(observer: Observer) -> Tensor:
    """Return 1 / unit² for each of the flattened parameters. Those that scale the drift have the increments' unit."""
    drift = observer.drift
    units = dict.fromkeys((drift.matrix, drift.bias, *drift.weights[-1:]), observer.increment_scale)
    return observer.build_parameter_vector(units, 1.0).double() ** -2


def build_penalty_mask(observer: Observer) -> Tensor:
    """Return the relative penalty on each of the flattened parameters, which is 0 outside the perceptrons."""
    networks = observer.drift, observer.decoder
    masks = {parameter: 1.0 for network in networks for parameter in (*network.weights, *network.biases)}
    return observer.build_parameter_vector(masks, 0.0) * compute_inverse_square_units(observer)


def is_gauss_newton_feasible(observer: Observer, objective: Objective) -> bool:
    return compute_max_window_count(observer, objective) >= MIN_WINDOW_COUNT


def build_stage(
    observer: Observer, objective: Objective, train: Grid, validation: Grid | None, penalties: Sequence[float]
) -> PredictionErrorStage:
    stage_class = LevenbergMarquardtStage if is_gauss_newton_feasible(observer, objective) else GradientDescentStage
    return stage_class(observer, objective, train, validation, penalties)


def compute_max_window_count(observer: Observer, objective: Objective) -> int:
    """Return the largest batch whose Gauss–Newton step stays within the limits on time and memory."""
    parameter_count = sum(parameter.numel() for parameter in observer.parameters())
    row_size = parameter_count * observer.output_count
    row_count = min(
        objective.max_batch_row_count, _MAX_JACOBIAN_SIZE / row_size, _MAX_FLOP_COUNT / (parameter_count * row_size)
    )
    return int(row_count // (objective.lag_count + objective.horizon))
