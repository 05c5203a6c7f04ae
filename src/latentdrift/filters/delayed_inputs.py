"""Replace a learned model's delay line by inputs that are delayed in the data.

A filter's cost grows with the square of the number of states, and its compilation with the cube.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from latentdrift.backend import map_leaves
from latentdrift.data.time_grid import GapExpansion, expand_gaps
from latentdrift.filters.base import Filter
from latentdrift.filters.estimate import Estimate
from latentdrift.filters.steps import compute_step_intervals
from latentdrift.filters.variants import get_filter_variant
from latentdrift.models.neural import NeuralModel
from latentdrift.ops.inputs import UNOBSERVED_INPUT_AGE, compute_hold_variance
from latentdrift.series import Series, fill_forward

_MAX_DELAY_ERROR, _MAX_RELATIVE_DELAY_ERROR = 0.25, 0.005  # that the clock's jitter may cause; the first is in steps
_MAX_GAP_FRACTION = 0.1  # of the rows; a forecast treats the inputs in frequent gaps differently from missing ones
_MAX_STEPS_PER_ROW = 4
_FULL_MODEL_OPTIONS = ("prior", "collector", "lag")  # they refer to all states, or to the rows as given


class DelayBypass(NamedTuple):
    """A filter without a delay line and its series, which has one row for each model step."""

    filter: Filter
    series: Series
    grid: GapExpansion

    def estimate_rows(self, run: Callable[..., Estimate], generator: torch.Generator, **options: Any) -> Estimate:
        """Return the result of `run` without the rows that were inserted into gaps."""
        estimate, step_indices = run(self.filter, self.series, generator, **options), self.grid.step_indices
        if len(self.series) == len(step_indices):
            return estimate
        return map_leaves(lambda values: values[step_indices], estimate)


def bypass_delay_line(filter: Filter, series: Series) -> DelayBypass:
    """The predicted outputs do not change, except that the inputs before a trajectory count as missing.

    The result holds the arguments if there is no delay line, or if the rows are not whole model steps apart.
    """
    model = filter.model
    if (expansion := _expand_to_model_steps(filter, series)) is None:
        return DelayBypass(filter, series, expand_gaps(np.ones(len(series), int)))
    assert isinstance(model, NeuralModel)
    (steps, grid), taps = expansion, model.delay_line.taps
    inputs = np.column_stack([_delay_rows(steps.inputs[:, index], steps, delay, np.nan) for index, delay in taps])
    columns = series.columns._replace(inputs=[series.columns.inputs[index] for index, _ in taps])
    bypassed_filter = get_filter_variant(filter, NeuralModel.remove_delay_line)
    return DelayBypass(bypassed_filter, replace(steps, inputs=inputs, columns=columns), grid)


def estimate_outputs(
    run: Callable[..., Estimate], filter: Filter, series: Series, generator: torch.Generator, **options: Any
) -> Estimate:
    """Return the result of `run`, such as `run_filter`, whose states may lack the delay line."""
    return bypass_delay_line(filter, series).estimate_rows(run, generator, **options)


def estimate_states(
    run: Callable[..., Estimate], filter: Filter, series: Series, generator: torch.Generator, **options: Any
) -> Estimate:
    """Return the result of `run_filter` or `run_smoother`, with the delay line's states read from the inputs."""
    model, needs_delay_line = filter.model, any(options.get(name) is not None for name in _FULL_MODEL_OPTIONS)
    if needs_delay_line or (bypass := bypass_delay_line(filter, series)).filter is filter:
        return run(filter, series, generator, **options)
    assert isinstance(model, NeuralModel)
    estimate, grid = bypass.estimate_rows(run, generator, **options), bypass.grid
    steps = replace(bypass.series, inputs=grid.scatter_rows(series.inputs), columns=series.columns)
    delay_means, delay_variances = _compute_delay_moments(model, steps)[:, grid.step_indices]

    def insert_states(values: np.ndarray, delay_values: np.ndarray) -> np.ndarray:
        learned_values, disturbance_values = np.hsplit(values, [model.learned_state_count])
        return np.hstack([learned_values, delay_values, disturbance_values])

    return estimate._replace(
        mean=insert_states(estimate.mean, delay_means),
        variance=insert_states(estimate.variance, delay_variances),
        drift=None if estimate.drift is None else insert_states(estimate.drift, np.zeros_like(delay_means)),
    )


def _expand_to_model_steps(filter: Filter, series: Series) -> tuple[Series, GapExpansion] | None:
    """Insert a missing row at each step of a gap. Return None if the delay line cannot be bypassed."""
    model = filter.model
    if not (isinstance(model, NeuralModel) and model.delay_line.taps and series.inputs.shape[1] == model.inputs):
        return None
    intervals, step_counts = compute_step_intervals(model, series)
    step_counts[series.position == 0] = 1
    clock_errors = (intervals / model.dt - step_counts)[np.concatenate(series.trajectories)]
    max_delay = max(model.delay_line.lengths)
    delay_errors = np.convolve(clock_errors, np.ones(max(max_delay, 1)))
    if (
        np.abs(delay_errors).max() > min(_MAX_DELAY_ERROR, _MAX_RELATIVE_DELAY_ERROR * max_delay)
        or np.mean(step_counts > 1) > _MAX_GAP_FRACTION
        or step_counts.mean() > _MAX_STEPS_PER_ROW
    ):
        return None
    grid = expand_gaps(step_counts)
    steps = replace(series, dt=intervals / step_counts).take(grid.row_indices)
    return replace(steps, outputs=grid.scatter_rows(series.outputs), inputs=grid.scatter_rows(series.inputs)), grid


def _compute_delay_moments(model: NeuralModel, series: Series) -> np.ndarray:
    """Return the mean and the variance [2, rows, delay states] of the inputs, each held while it is missing."""
    mean, variance, mean_squared_change = model.input_moments.numpy(force=True)
    moments = np.empty((2, *series.inputs.shape))
    for rows in series.trajectories:
        moments[0, rows], ages = fill_forward(series.inputs[rows], mean, UNOBSERVED_INPUT_AGE)
        moments[1, rows] = compute_hold_variance(ages, variance, mean_squared_change)
    unobserved_moments = np.stack(
        [mean, compute_hold_variance(np.array(UNOBSERVED_INPUT_AGE), variance, mean_squared_change)]
    )
    states = [
        _delay_rows(moments[..., index].T, series, delay, unobserved_moments[:, index])
        for index, length in enumerate(model.delay_line.lengths)
        for delay in range(1, length + 1)
    ]
    return np.stack(states).T


def _delay_rows(values: np.ndarray, series: Series, delay: int, initial_value: np.ndarray | float) -> np.ndarray:
    """Shift `values` [rows, …] along each trajectory."""
    delayed, row_order = np.full_like(values, initial_value), np.concatenate(series.trajectories)
    indices = np.flatnonzero(series.position[row_order] >= delay)
    delayed[row_order[indices]] = values[row_order[indices - delay]]
    return delayed
