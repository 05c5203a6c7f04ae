"""Run a filter over a whole series, with its trajectories and any parameter sets in one batch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from latentdrift.backend import Parameters, Schedule, draw_trajectory_keys, map_leaves
from latentdrift.distributions import Gaussian
from latentdrift.errors import LatentDriftError, require
from latentdrift.filters.base import Filter
from latentdrift.filters.collectors import Collector
from latentdrift.filters.estimate import Estimate, FilterDivergedError, PrecisionError, build_estimate
from latentdrift.filters.step import StepOptions, StepOutput
from latentdrift.filters.steps import StepBlock, StepTable
from latentdrift.models.snapshot import Snapshot
from latentdrift.models.support import require_supported_observations
from latentdrift.series import Series


class _BatchLimits(NamedTuple):
    """They bound the memory of one call to the backend, and the time until Ctrl-C is handled."""

    trajectory_count: int
    particle_values: int  # of the batch's particles, or of what a collector receives
    step_count: int  # summed over the batch
    processed_values: int  # particle values, summed over the steps


_CPU_LIMITS = _BatchLimits(128, 1_000_000, 32_768, 200_000_000)
_GPU_LIMITS = _BatchLimits(32_768, 100_000_000, 4_000_000, 50_000_000_000)


@torch.no_grad()
def run_filter(
    filter: Filter,
    series: Series,
    generator: torch.Generator,
    *,
    prior: Gaussian | None = None,
    collector: Collector | None = None,
    on_progress: Callable[[int], Any] | None = None,
    filtered_outputs: bool = False,
) -> Estimate:
    """Return one estimate for each row of `series`, in its order. It equals what `step` returns row by row.

    `prior` has one mean, or one for each trajectory. `on_progress` receives the number of rows just finished.
    `filtered_outputs` adds `filtered` and `filtered_variance`, at the cost of decoding once more.
    """
    run = _BatchRun(filter, series, {}, prior, collector, on_progress, filtered_outputs=filtered_outputs)
    estimate = run.run_batches(generator)
    return build_estimate(map_leaves(lambda values: _download(values[0]), estimate))


@torch.no_grad()
def run_parameter_sets(
    filter: Filter,
    series: Series,
    generator: torch.Generator,
    parameters: Mapping[str, ArrayLike | Tensor],
    *,
    prior: Gaussian | None = None,
    allow_divergence: bool = False,
) -> list[Estimate]:
    """Return the estimate that `run_filter` would return for each of K parameter sets, from one batch.

    `parameters` maps names of the model's parameters or buffers to values [K, …]. The model is not changed.
    With `allow_divergence`, a set that diverges has a NaN `log_likelihood` instead of raising an error.
    """
    run = _BatchRun(filter, series, parameters, prior, allow_divergence=allow_divergence)
    estimate = map_leaves(_download, run.run_batches(generator))
    return [build_estimate(map_leaves(lambda values, k=k: values[k], estimate)) for k in range(len(estimate.mean))]


def compute_log_likelihood(
    filter: Filter,
    series: Series,
    generator: torch.Generator,
    parameters: Mapping[str, ArrayLike | Tensor] | None = None,
    *,
    prior: Gaussian | None = None,
) -> Tensor:
    """Return the log-likelihood of the observations: a scalar, or [K] for K parameter sets.

    If `parameters` or the model's own tensors require gradients, the filter runs eagerly and the result is
    differentiable. Under `torch.no_grad()` it runs compiled.
    """
    require(filter.has_log_likelihood, f"{type(filter).__name__} has no log-likelihood")
    tensors = Snapshot(filter.model, dict(parameters or {}), prior).tensors
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    with torch.set_grad_enabled(needs_gradient):
        totals = _BatchRun(filter, series, parameters or {}, prior).run_batches(generator).log_likelihood.sum((1, 2))
        return totals if parameters else totals[0]


class _BatchRun:
    """Each pair of a parameter set and a segment of the series is one trajectory of a batch."""

    def __init__(
        self,
        filter: Filter,
        series: Series,
        parameters: Mapping[str, ArrayLike | Tensor],
        prior: Gaussian | None,
        collector: Collector | None = None,
        on_progress: Callable[[int], Any] | None = None,
        *,
        allow_divergence: bool = False,
        filtered_outputs: bool = False,
    ) -> None:
        filter.refresh_model()
        for name, expected in (("outputs", filter.shape.outputs), ("inputs", filter.model.inputs)):
            count = getattr(series, name).shape[1]
            require(count == expected, f"the data has {count} {name}, but the model has {expected}")
        self.filter, self.series, self.collector, self.on_progress = filter, series, collector, on_progress
        self.parameters, self.initial_conditions = filter.calls.declare_parameters(parameters)
        self.set_count = max((len(value) for value in self.parameters.values()), default=1)
        require(
            series.output_std is None or not filter.model.has_observation_distribution,
            "the data has output_std, but the model's get_observation_distribution() already sets the noise",
        )
        require_supported_observations(
            filter.observation_support, series.outputs, series.row_numbers, series.columns.outputs
        )
        collect = None if collector is None else collector.collect_values
        self.options = StepOptions(True, filter.get_periods(series), filtered_outputs, collect)
        self.prior, self.allow_divergence = prior, allow_divergence
        self.limits = _CPU_LIMITS if filter.backend.device.type == "cpu" else _GPU_LIMITS
        self.estimate: Any = None  # [sets × rows + 1, …]; the last row receives the steps that reach no row

    def run_batches(self, generator: torch.Generator) -> Any:
        """Return an `Estimate` of tensors [sets, rows, …]."""
        filter, row_count = self.filter, len(self.series)
        try:
            table = StepTable(filter.model, self.series, filter.backend.device)
            segment_count = len(table.segment_lengths)
            require(
                self.prior is None or segment_count == len(self.series.trajectories),
                "a given prior is for a trajectory's first row, but a very long gap restarts the filter",
            )
            keys = draw_trajectory_keys(generator, segment_count)
            segments = np.argsort(-table.segment_lengths, kind="stable").repeat(self.set_count)
            set_indices = np.tile(np.arange(self.set_count), segment_count)
            max_batch_size = min(
                self.limits.particle_values // filter.values_per_trajectory, self.limits.trajectory_count
            )
            if self.collector is not None:
                max_batch_size = min(max_batch_size, self.collector.max_batch_size)
            for batch in np.array_split(np.arange(len(segments)), -(-len(segments) // max(1, max_batch_size))):
                self._run_batch(table, segments[batch], set_indices[batch], keys[segments[batch]])
        except torch.OutOfMemoryError:
            raise LatentDriftError(
                f"{filter.backend.device} has too little free memory for {row_count:,} rows with "
                f"filter.particles={filter.settings.particles}; use fewer particles, fewer rows or device=cpu"
            ) from None
        return map_leaves(lambda values: values[:-1].unflatten(0, (self.set_count, row_count)), self.estimate)

    def _run_batch(self, table: StepTable, segments: np.ndarray, set_indices: np.ndarray, keys: np.ndarray) -> None:
        """`segments` are sorted by decreasing length, so the batch shrinks from its end as they finish."""
        filter, lengths = self.filter, table.segment_lengths[segments]
        initial_conditions = map_leaves(lambda values: _select_rows(values, set_indices), self.initial_conditions)
        initial_conditions = initial_conditions.replace_prior(self.prior, len(table.segment_lengths), segments)
        carry, start = filter.create_carry(initial_conditions, len(segments)), 0
        max_values = self.limits.processed_values if self.collector is None else self.limits.particle_values
        max_step_count = min(self.limits.step_count, max_values // filter.values_per_trajectory)
        while active_count := int(np.count_nonzero(lengths > start)):
            active = slice(active_count)
            stop = min(start + max(1, max_step_count // active_count), lengths[0]) if start else 1
            block = table.get_block(segments[active], start, stop)
            schedule = Schedule(keys[active], block.step_numbers, np.minimum(lengths[active], stop) - start)
            parameters: Parameters = {name: _select_rows(v, set_indices[active]) for name, v in self.parameters.items()}
            carry, output = filter.run_steps(
                parameters, carry.select(active), block.step_input, schedule, self.options._replace(is_first=not start)
            )
            self._store_output(
                map_leaves(lambda values: torch.as_tensor(values, device=filter.backend.device), output),
                block,
                set_indices[active],
            )
            start = stop

    def _detect_failures(self, output: StepOutput, block: StepBlock, set_indices: np.ndarray) -> None:
        has_diverged = ~output.checksum[..., 0, 0].isfinite()
        has_failed = has_diverged if output.is_unresolved is None else has_diverged | output.is_unresolved[..., 0, 0]
        has_failed = has_failed & block.is_output
        if self.allow_divergence and (log_likelihood := output.estimate.log_likelihood) is not None:
            log_likelihood[has_failed.numpy(force=True)] = np.nan
        elif has_failed.any():
            step, trajectory = has_failed.nonzero()[0].tolist()
            row = int(self.series.row_numbers[int(block.row_indices[step, trajectory])])
            if not has_diverged[step, trajectory]:
                raise PrecisionError(row)
            raise FilterDivergedError(row, int(set_indices[trajectory]) if self.set_count > 1 else None)

    def _store_output(self, output: StepOutput, block: StepBlock, set_indices: np.ndarray) -> None:
        row_count, row_indices, is_output = len(self.series), block.row_indices, block.is_output
        self._detect_failures(output, block, set_indices)

        def allocate_field(values: Tensor) -> Tensor:
            dtype = torch.float64 if values.is_floating_point() else values.dtype
            return values.new_empty(self.set_count * row_count + 1, values.shape[-1], dtype=dtype)

        def store_field(field: Tensor, values: Tensor) -> None:
            field.index_copy_(0, targets, values.to(field.dtype).reshape(len(targets), -1))

        self.estimate = self.estimate or map_leaves(allocate_field, output.estimate)
        offsets = torch.as_tensor(set_indices * row_count, device=row_indices.device)
        targets = torch.where(is_output, row_indices + offsets, self.set_count * row_count).flatten()
        map_leaves(store_field, self.estimate, output.estimate)
        if self.collector is not None:
            self.collector.store_block(block, output.collected)
        if self.on_progress is not None:
            self.on_progress(int(is_output.sum()))


def _select_rows(values: Tensor, indices: np.ndarray) -> Tensor:
    return values if len(values) == 1 else values[indices]


def _download(values: Tensor) -> np.ndarray:
    if values.is_cpu:
        return values.numpy()
    return torch.empty_like(values, device="cpu", pin_memory=True).copy_(values).numpy()
