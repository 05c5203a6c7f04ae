"""Distil an ensemble into one observer, which is fitted to the members' median response to synthetic inputs.

Some of those inputs are held at or beyond the edges of their training range, where no validation row would reveal an
instability. Members that diverge there are excluded, and the linear model replaces them if all do.
"""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from latentdrift.training.neural.fitter import ObserverFitter
from latentdrift.training.neural.objective import Objective
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.prediction_error import build_stage
from latentdrift.training.windows import Grid, Windows

_WINDOW_COUNT = 200
_HELD_WINDOW_STRIDE = 4  # one of this many windows has held inputs
_HORIZON_FACTOR = 1.5  # times the training horizon, so that the response to a held input settles
_INPUT_MARGIN = 0.25  # of an input's training range, by which a held input may exceed it
_MAX_RANGE_FACTOR = 4  # times an output's training range; larger responses are not fitted
_INPUT_BLEND_ROW_COUNT = 12  # the time constant of the transition to the resampled inputs
_HIDDEN, _PENALTIES = [24], np.geomspace(1e-3, 1e-5, 10).tolist()


def distil_members(fitter: ObserverFitter, members: Sequence[Observer], linear: Observer) -> Observer:
    """Widen the member of the highest order that is nearest to the median response, and fit it to that response."""
    objective = fitter.objective._replace(horizon=round(_HORIZON_FACTOR * fitter.objective.horizon))
    random = np.random.default_rng(fitter.runner.seed)
    data = sample_distillation_data(members, linear, objective, fitter.data.grid, random)
    compute_error = partial(compute_distillation_error, data)
    candidates = sorted([*members, fitter.add_perceptrons(linear)], key=compute_error)
    observer = _widen_perceptron(fitter, max(candidates, key=attrgetter("state_count")))
    fitter.runner.fit("merging", build_stage(observer, objective, data, None, _PENALTIES))
    return min(observer, candidates[0], key=compute_error)


@torch.no_grad()
def sample_distillation_data(
    members: Sequence[Observer], linear: Observer, objective: Objective, grid: Grid, random: np.random.Generator
) -> Grid:
    """Return windows that start with rows of `grid`, and continue with synthetic inputs and the median prediction."""
    prefix_length, continuation_length = objective.lag_count + 1, objective.horizon - 1
    prefixes = grid.extract_windows(
        random.choice(grid.find_window_starts(prefix_length, 1), _WINDOW_COUNT), prefix_length
    )
    inputs = _resample_inputs(grid, prefixes.inputs[-1], continuation_length, random)
    inputs[:, ::_HELD_WINDOW_STRIDE] = _hold_inputs(grid, inputs[:, ::_HELD_WINDOW_STRIDE], random)
    zeros = prefixes.outputs.new_zeros(continuation_length, _WINDOW_COUNT, prefixes.outputs.shape[-1])
    continuations = Windows(
        outputs=zeros, observation_mask=zeros, inputs=inputs, step_ratios=torch.ones_like(zeros[..., :1])
    )
    windows = Windows(*(torch.cat(parts) for parts in zip(prefixes, continuations, strict=True)))

    def predict_outputs(observer: Observer) -> np.ndarray:
        return observer.decode_points(observer(windows).points[prefix_length:]).clamp(*linear.saturation_levels).numpy()

    # The training range includes ±1 standard deviation, so that it is not empty for a constant output.
    low, high = grid.interpolated_outputs.min(0, initial=-1), grid.interpolated_outputs.max(0, initial=1)
    predictions = np.stack([predict_outputs(member) for member in members])
    median = _compute_stable_median(predictions, predict_outputs(linear), low, high)
    # An integrating plant's outputs grow far beyond their training range, and would dominate the squared error.
    is_near_range = np.abs(median - (low + high) / 2) <= _MAX_RANGE_FACTOR * (high - low) / 2
    windows.outputs[prefix_length:] = torch.from_numpy(median)
    windows.observation_mask[prefix_length:] = torch.from_numpy(is_near_range)
    return Grid.build_from_windows(windows)


@torch.no_grad()
def compute_distillation_error(data: Grid, observer: Observer) -> float:
    """Return the mean squared difference between the observer's predictions and the median ones in `data`."""
    errors = observer(data.extract_windows(data.segment_starts, len(data))).errors[observer.lag_count + 1 :]
    return errors.square().mean().nan_to_num(torch.inf).item()


def _compute_stable_median(
    predictions: np.ndarray, linear_prediction: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Return the median of `predictions` [members, length, windows, M] over the members that are stable in a window.

    A member diverges if it leaves an output's training range, from `low` to `high`, and differs from
    `linear_prediction` by more than the width of that range.
    """
    width = high - low
    minimum, maximum = np.minimum(low, linear_prediction - width), np.maximum(high, linear_prediction + width)
    is_stable = ((minimum <= predictions) & (predictions <= maximum)).all((1, 3))
    medians = linear_prediction.copy()
    for window in np.flatnonzero(is_stable.any(0)):
        medians[:, window] = np.median(predictions[is_stable[:, window], :, window], 0)
    return medians


@torch.no_grad()
def _widen_perceptron(fitter: ObserverFitter, member: Observer) -> Observer:
    """Return an observer with the predictions of `member`. The outputs of its added hidden units are still zero."""
    settings = fitter.settings
    hidden = max(_HIDDEN, member.drift.hidden) if settings.hidden is None else settings.hidden
    observer = fitter.build_observer(member.state_count, hidden, member.decoder.hidden)
    observer.drift.initialise_weights(fitter.runner.create_generator(), 0.5)
    observer.embed_observer(member)
    return observer


def _resample_inputs(grid: Grid, previous_inputs: Tensor, length: int, random: np.random.Generator) -> Tensor:
    """Return inputs [length, windows, U] from random parts of `grid`, which continue `previous_inputs` smoothly."""
    # Read forwards or backwards from a random row, and reflect at both ends of the grid.
    rows = random.integers(2 * len(grid), size=_WINDOW_COUNT) + np.arange(length)[:, None]
    rows = np.abs(rows % (2 * len(grid) - 1) - len(grid) + 1)
    inputs = torch.from_numpy(grid.inputs[rows])
    decay = torch.exp(-torch.arange(1, length + 1) / _INPUT_BLEND_ROW_COUNT)[:, None, None]
    low, high = torch.from_numpy(grid.inputs.min(0)), torch.from_numpy(grid.inputs.max(0))
    return (inputs + decay * (previous_inputs - inputs[:1])).clamp(low, high)


def _hold_inputs(grid: Grid, inputs: Tensor, random: np.random.Generator) -> Tensor:
    """Replace at least the first half of `inputs` [length, windows, U] by constant levels, mostly extreme ones."""
    length, window_count, input_count = inputs.shape
    fractions = (1 + 2 * _INPUT_MARGIN) * random.beta(0.5, 0.5, (window_count, input_count)) - _INPUT_MARGIN
    levels = grid.inputs.min(0) + fractions * np.ptp(grid.inputs, axis=0)
    is_held = np.arange(length)[:, None, None] < length * random.uniform(0.5, 1.5, (window_count, 1))
    return torch.from_numpy(np.where(is_held, levels, inputs)).to(inputs)
