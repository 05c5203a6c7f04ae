"""Fit chosen parameters of a model by maximum likelihood."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from latentdrift.distributions import Gaussian
from latentdrift.errors import require
from latentdrift.filters.base import Filter
from latentdrift.filters.estimate import Estimate
from latentdrift.filters.geometric import ConsistentFilter
from latentdrift.filters.kalman import ExtendedKalmanFilter
from latentdrift.filters.particle import BootstrapFilter
from latentdrift.fitting.coordinates import Bounds, Coordinates, get_tensors
from latentdrift.fitting.likelihood import Likelihood, Optimum
from latentdrift.fitting.scoring import maximise_by_scoring
from latentdrift.fitting.surface import maximise_by_surfaces
from latentdrift.fitting.uncertainty import Uncertainty, estimate_uncertainty
from latentdrift.models.base import StateSpaceModel, check_model
from latentdrift.models.linear import LinearModel
from latentdrift.series import Series
from latentdrift.settings.filters import FilterSettings
from latentdrift.systems.base import System

_MIN_JUMP_GAIN = 0.1  # per observation, for the coarse search that precedes the optimiser
_MAX_JUMP_COUNT = 20
_PLATEAU_DISTANCE = 4.0  # from the start, in the coordinates
_EQUAL_FIT_TOLERANCE = 0.01  # of the log-likelihood
_MIN_PARTICLE_ADVANTAGE, _MIN_PARTICLE_ADVANTAGE_PER_ROW = 3.0, 0.02  # over the EKF's log-likelihood
_SMOOTH_STEP = 1e-5
_FIXED_ANCESTRY_STEP = 1e-9  # so small that resampling selects the same ancestors on both sides
_FIXED_ANCESTRY_PARTICLE_COUNT = 32


class FittedEntry(NamedTuple):
    name: str  # as in `R[0,0]`
    estimate: float
    std_error: float


@dataclass
class Fit:
    model: StateSpaceModel  # a copy that holds the estimates
    estimates: dict[str, np.ndarray]  # by tensor name, in the tensor's shape
    std_errors: dict[str, np.ndarray]  # 0 where not fitted, infinite where unidentifiable, and NaN at a bound
    entries: list[FittedEntry]
    log_likelihood: float
    initial_log_likelihood: float
    filter_class: type[Filter]  # whose likelihood was maximised
    filter_estimate: Estimate  # of that filter, at the estimates
    has_converged: bool
    unidentifiable: list[list[str]]  # groups of entries of which the data determine only a combination, or nothing
    at_bound: list[str]

    @property
    def warnings(self) -> list[str]:
        messages = [] if self.has_converged else ["The fit did not converge; try another start, or bounds."]
        for names in self.unidentifiable:
            verb = "cannot separate" if len(names) > 1 else "do not determine"
            messages.append(f"The data {verb} {', '.join(names)}: these values are not identifiable.")
        return messages + [f"{name} is at its bound, so it has no standard error." for name in self.at_bound]


@torch.no_grad()
def fit_parameters(
    model: StateSpaceModel,
    series: Series,
    names: Sequence[str],
    generator: torch.Generator,
    *,
    bounds: Bounds | None = None,
    filter_class: type[Filter] | None = None,
    particles: int = FilterSettings.particles,
    backend: str = "auto",
    prior: Gaussian | None = None,
    on_progress: Callable[[int], Any] | None = None,
) -> Fit:
    """Fit the parameters or buffers `names`, or entries such as `A[0,1]`, starting from their values in `model`.

    By default the likelihood is the EKF's, or a particle filter's where the EKF's approximation is poor.
    `on_progress` receives the number of likelihood evaluations just finished. `model` is not changed.
    """
    require(not np.isnan(series.outputs).all(), "the data has no observations")
    require(
        filter_class is None or filter_class.has_log_likelihood,
        f"{getattr(filter_class, '__name__', '')} has no log-likelihood to maximise",
    )
    precise_model = copy.deepcopy(model).double()
    if precise_model.prior().mean.dtype != torch.float64:  # it creates tensors of its own in single precision
        precise_model = copy.deepcopy(model)
    coordinates = Coordinates(precise_model, names, bounds or {})
    rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=generator.device)))
    problem = _Problem(precise_model, series, coordinates, particles, backend, prior, on_progress, rng)

    is_automatic = filter_class is None
    particle_class = BootstrapFilter if check_model(precise_model).is_deterministic else ConsistentFilter
    filter_class = filter_class or (particle_class if model.has_observation_distribution else ExtendedKalmanFilter)
    likelihood = problem.create_likelihood(filter_class)
    initial_value = likelihood.evaluate_points(coordinates.start[None])[0]
    optimum = problem.maximise_likelihood(likelihood, coordinates.start)
    if not issubclass(filter_class, BootstrapFilter):
        optimum = problem.retry_with_initial_signs(likelihood, optimum)
        optimum = problem.retry_from_plateau(likelihood, optimum)
    if isinstance(precise_model, System) and coordinates.tensors.keys() & precise_model.constants:
        # The prior is a sample of the attractor, which so far was that of the starting values.
        _assign_tensors(precise_model, coordinates, optimum.point)
        likelihood = problem.create_likelihood(filter_class)
        optimum = problem.maximise_likelihood(likelihood, optimum.point)
    if is_automatic and filter_class is ExtendedKalmanFilter:
        particle_start = problem.find_particle_start(optimum, initial_value)
        if particle_start is not None:
            likelihood = problem.create_likelihood(ConsistentFilter)
            initial_value = likelihood.evaluate_points(coordinates.start[None])[0]
            optimum = problem.maximise_likelihood(likelihood, particle_start)
    uncertainty = problem.estimate_uncertainty(likelihood, optimum)
    return _build_fit(model, likelihood, optimum, uncertainty, initial_value)


@dataclass
class _Problem:
    model: StateSpaceModel
    series: Series
    coordinates: Coordinates
    particles: int
    backend: str
    prior: Gaussian | None
    on_progress: Callable[[int], Any] | None
    rng: np.random.Generator

    def create_likelihood(self, filter_class: type[Filter], particles: int | None = None) -> Likelihood:
        """Gating, recovery, kernel shrinkage and jitter would each change the model, so they are disabled."""
        settings: dict[str, Any] = {"gate": None, "recovery": None, "particles": particles or self.particles}
        if issubclass(filter_class, BootstrapFilter):
            settings |= {"smoothing": 0.0, "jitter": 0.0}
        filter = filter_class(self.model, backend=self.backend, **settings)
        seed = int(self.rng.integers(2**62))
        return Likelihood(filter, self.series, self.coordinates, self.prior, self.on_progress, seed)

    def search_coarsely(self, likelihood: Likelihood, point: np.ndarray) -> tuple[np.ndarray, float]:
        """Jump along the coordinates while that gains much. Return the last point and its log-likelihood."""
        value = likelihood.evaluate_points(point[None])[0]
        min_gain = _MIN_JUMP_GAIN * np.count_nonzero(~np.isnan(self.series.outputs))
        for _ in range(_MAX_JUMP_COUNT):
            previous_value = value
            point, value = likelihood.jump_coordinates(point, value, min_gain)
            if value == previous_value:
                break
        return point, value

    def maximise_likelihood(self, likelihood: Likelihood, point: np.ndarray) -> Optimum:
        point, value = self.search_coarsely(likelihood, point)
        require(
            np.isfinite(value),
            "the filter diverges at the starting values and at all those tried near them; start from other values",
        )
        if not isinstance(likelihood.filter, BootstrapFilter):
            return maximise_by_scoring(likelihood, point, value)
        filter_class = type(likelihood.filter)
        return maximise_by_surfaces(
            lambda factor: self.create_likelihood(filter_class, factor * self.particles), point, self.rng
        )

    def retry_with_initial_signs(self, likelihood: Likelihood, optimum: Optimum) -> Optimum:
        """If an estimate has changed sign, fit again without crossing zero, and return the better of the two.

        A physical constant is often a divisor, and beyond zero its likelihood then has another maximum at infinity.
        """
        is_signed = [entry.is_signed for entry in self.coordinates.entries]
        if not (is_signed & (optimum.point * self.coordinates.start < 0)).any():
            return optimum
        restricted = copy.copy(likelihood)
        restricted.coordinates = self.coordinates.restrict_signs()
        other = self.maximise_likelihood(restricted, restricted.coordinates.start)
        if other.log_likelihood < optimum.log_likelihood - _EQUAL_FIT_TOLERANCE:
            return optimum
        return self.maximise_likelihood(likelihood, self.coordinates.release_signs(other.point))

    def retry_from_plateau(self, likelihood: Likelihood, optimum: Optimum) -> Optimum:
        """Reset the entries that have run far onto a plateau, fit again, and return the better of the two.

        Such an entry was compensating for others, which by now are near their values.
        """
        start = self.coordinates.start
        is_on_plateau = (np.abs(optimum.point - start) > _PLATEAU_DISTANCE) & (optimum.information.diagonal() < 1)
        if not is_on_plateau.any():
            return optimum
        point = np.where(is_on_plateau, start, optimum.point)
        value = likelihood.evaluate_points(point[None])[0]
        if not np.isfinite(value):
            return optimum
        other = maximise_by_scoring(likelihood, point, value)
        return other if other.log_likelihood > optimum.log_likelihood + _EQUAL_FIT_TOLERANCE else optimum

    def find_particle_start(self, kalman_optimum: Optimum, kalman_initial_value: float) -> np.ndarray | None:
        """Return a point that a particle filter scores clearly above the EKF's maximum, if there is one.

        A particle filter's log-likelihood is on average a lower bound, so such a point shows that the EKF is poor.
        """
        if isinstance(self.model, LinearModel) or check_model(self.model).is_deterministic:
            return None
        likelihood, start = self.create_likelihood(ConsistentFilter), self.coordinates.start
        margin = _MIN_PARTICLE_ADVANTAGE + _MIN_PARTICLE_ADVANTAGE_PER_ROW * len(self.series)
        point = kalman_optimum.point
        value, initial_value = likelihood.evaluate_points(np.stack([point, start]))
        if initial_value > kalman_initial_value + margin:  # the EKF may have moved to where the model is linear
            other_point, other_value = self.search_coarsely(likelihood, start)
            if other_value > value:
                point, value = other_point, other_value
        return point if value > kalman_optimum.log_likelihood + margin else None

    def estimate_uncertainty(self, likelihood: Likelihood, optimum: Optimum) -> Uncertainty:
        is_double = likelihood.filter.backend.dtype == torch.float64
        smooth_likelihood, step = likelihood, _SMOOTH_STEP if is_double else 1e-2
        if isinstance(likelihood.filter, BootstrapFilter) and is_double:
            smooth_likelihood = self.create_likelihood(type(likelihood.filter), _FIXED_ANCESTRY_PARTICLE_COUNT)
            step = _FIXED_ANCESTRY_STEP
        sensitivities = smooth_likelihood.compute_sensitivities(optimum.point, np.full(len(optimum.point), step))
        return estimate_uncertainty(likelihood, optimum, sensitivities)


def _assign_tensors(model: StateSpaceModel, coordinates: Coordinates, point: np.ndarray) -> None:
    for name, values in coordinates.build_tensors(point[None]).items():
        get_tensors(model)[name].copy_(torch.as_tensor(values[0]))
    if isinstance(model, System):
        model.update_settings()


def _build_fit(
    model: StateSpaceModel, likelihood: Likelihood, optimum: Optimum, uncertainty: Uncertainty, initial_value: float
) -> Fit:
    coordinates = likelihood.coordinates
    estimates = {name: values[0] for name, values in coordinates.build_tensors(optimum.point[None]).items()}
    std_errors = {name: np.zeros(np.shape(values)) for name, values in estimates.items()}
    entries = []
    for entry, std_error in zip(coordinates.entries, uncertainty.std_errors, strict=True):
        std_errors[entry.tensor_name][entry.position] = std_error
        if entry.is_correlation:
            std_errors[entry.tensor_name][entry.position[::-1]] = std_error
        entries.append(FittedEntry(entry.name, float(estimates[entry.tensor_name][entry.position]), float(std_error)))
    fitted_model = copy.deepcopy(model)
    _assign_tensors(fitted_model, coordinates, optimum.point)
    return Fit(
        model=fitted_model,
        estimates=estimates,
        std_errors={name: values[()] for name, values in std_errors.items()},
        entries=entries,
        log_likelihood=float(optimum.log_likelihood),
        initial_log_likelihood=float(initial_value),
        filter_class=type(likelihood.filter),
        filter_estimate=likelihood.run_filter(optimum.point[None])[0],
        has_converged=optimum.has_converged,
        unidentifiable=uncertainty.unidentifiable,
        at_bound=uncertainty.at_bound,
    )
