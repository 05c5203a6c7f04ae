"""Map the fitted entries of a model's tensors to unconstrained coordinates, in which a unit step is a large one."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from latentdrift.errors import LatentDriftError, require
from latentdrift.fitting.correlations import compute_correlations, set_correlations
from latentdrift.models.base import StateSpaceModel, check_model

type Bounds = Mapping[str, Sequence[float | None]]  # by name: the lower and the upper bound, or None for neither
type Index = tuple[int, ...]

_NAME_PATTERN = re.compile(r"(?P<tensor>[^\[\]]+)(\[(?P<index>\d+(,\d+)*)\])?")
_BOUND_MARGIN = 0.01  # a start that is not strictly between its bounds moves this fraction inside them
_MAX_ENTRY_COUNT = 200
_SYMMETRY_TOLERANCE = 1e-5  # of a correlation, as in `require_covariance`


class Entry(NamedTuple):
    """One fitted number."""

    tensor_name: str
    position: Index
    start: float
    lower: float = -math.inf
    upper: float = math.inf
    is_correlation: bool = False  # it stands for an off-diagonal entry of a covariance; see `correlations`

    @property
    def name(self) -> str:
        return format_name(self.tensor_name, self.position)

    @property
    def batch_index(self) -> tuple[Any, ...]:
        """Selects the entry from the values [K, …] of its tensor."""
        return slice(None), *self.position

    @property
    def is_signed(self) -> bool:
        """Whether it starts on one side of zero, and has no bounds."""
        return self.start != 0 and math.isinf(self.lower) and math.isinf(self.upper)

    @property
    def scale(self) -> float:
        return abs(self.start) or 1.0

    def restrict_sign(self) -> Entry:
        return self._replace(lower=0.0) if self.start > 0 else self._replace(upper=0.0)

    def convert_to_value(self, coordinates: np.ndarray) -> np.ndarray:
        match math.isfinite(self.lower), math.isfinite(self.upper):
            case True, True:
                return self.lower + (self.upper - self.lower) * expit(coordinates)
            case True, False:
                return self.lower + np.exp(coordinates)
            case False, True:
                return self.upper - np.exp(coordinates)
        return self.scale * np.sinh(coordinates)  # linear up to the start's magnitude, and logarithmic beyond it

    def compute_start_coordinate(self) -> float:
        match math.isfinite(self.lower), math.isfinite(self.upper):
            case True, True:
                fraction = (self.start - self.lower) / (self.upper - self.lower)
                return logit(fraction if 0 < fraction < 1 else np.clip(fraction, _BOUND_MARGIN, 1 - _BOUND_MARGIN))
            case True, False:
                distance, bound = self.start - self.lower, self.lower
            case False, True:
                distance, bound = self.upper - self.start, self.upper
            case _:
                return math.asinh(self.start / self.scale)
        return math.log(distance if distance > 0 else _BOUND_MARGIN * (abs(bound) or 1.0))


class Coordinates:
    """A point is an array [P], with one coordinate for each of the `entries`."""

    def __init__(self, model: StateSpaceModel, names: Sequence[str], bounds: Bounds) -> None:
        require(names and not isinstance(names, str), f"list the parameters to fit; {describe_tensors(model)}")
        probe, selections = _ModelProbe(model), [_parse_name(model, name) for name in names]
        self.tensors = {name: get_tensors(model)[name].numpy(force=True).astype(float) for name, _ in selections}
        count = sum(self.tensors[name].size if index is None else 1 for name, index in selections)
        require(count <= _MAX_ENTRY_COUNT**2, f"the parameters have {count:,} entries, which is too many to fit")
        entries = {entry.name: entry for selection in selections for entry in probe.list_entries(*selection)}
        require(
            0 < len(entries) <= _MAX_ENTRY_COUNT,
            f"the parameters have {len(entries)} entries to fit; there must be 1 to {_MAX_ENTRY_COUNT}",
        )
        bounds = {name.replace(" ", ""): interval for name, interval in bounds.items()}
        for name in bounds.keys() - entries.keys() - self.tensors.keys():
            raise LatentDriftError(f"the bounds name {name!r}, which is not among the parameters to fit")
        self.entries = [_apply_bounds(entry, bounds) for entry in entries.values()]
        for index, entry in enumerate(self.entries):
            if entry.is_correlation:
                positions = [
                    e.position for e in self.entries if e.is_correlation and e.tensor_name == entry.tensor_name
                ]
                start = compute_correlations(self.tensors[entry.tensor_name], len(positions))[entry.position]
                self.entries[index] = entry._replace(start=start)
        self.start = np.array([entry.compute_start_coordinate() for entry in self.entries])

    def build_tensors(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Return the values [K, …] of each tensor, for `points` [K, P]."""
        tensors = {name: np.repeat(values[None], len(points), 0) for name, values in self.tensors.items()}
        with np.errstate(over="ignore", invalid="ignore"):  # such a point has no likelihood
            correlations: dict[str, dict[Index, np.ndarray]] = defaultdict(dict)
            for entry, coordinates in zip(self.entries, points.T, strict=True):
                if entry.is_correlation:
                    correlations[entry.tensor_name][entry.position] = entry.convert_to_value(coordinates)
                else:
                    tensors[entry.tensor_name][entry.batch_index] = entry.convert_to_value(coordinates)
            for name, values in correlations.items():
                set_correlations(tensors[name], values)
        return tensors

    def restrict_signs(self) -> Coordinates:
        """Return coordinates in which each entry without bounds keeps the sign of its start."""
        restricted = copy.copy(self)
        restricted.entries = [entry.restrict_sign() if entry.is_signed else entry for entry in self.entries]
        restricted.start = np.array([entry.compute_start_coordinate() for entry in restricted.entries])
        return restricted

    def release_signs(self, restricted_point: np.ndarray) -> np.ndarray:
        """Convert a point of `restrict_signs()` to these coordinates."""
        pairs = zip(self.entries, restricted_point, strict=True)
        return np.array([np.arcsinh(np.exp(value) / e.start) if e.is_signed else value for e, value in pairs])

    def compute_values(self, points: np.ndarray) -> np.ndarray:
        """Return the entries' values [K, P]."""
        tensors = self.build_tensors(points)
        return np.stack([tensors[entry.tensor_name][entry.batch_index] for entry in self.entries], 1)


def get_tensors(model: StateSpaceModel) -> dict[str, Tensor]:
    """Return the parameters and buffers that can be fitted."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: t for name, t in tensors.items() if name != "input_moments" and t.is_floating_point() and t.numel()}


def describe_tensors(model: StateSpaceModel) -> str:
    names = ", ".join(get_tensors(model)) or "none; store each value with register_buffer"
    return f"the parameters and buffers of {type(model).__name__} are {names}"


def format_name(tensor_name: str, position: Index) -> str:
    return f"{tensor_name}[{','.join(map(str, position))}]" if position else tensor_name


def _parse_name(model: StateSpaceModel, name: str) -> tuple[str, Index | None]:
    match, tensors = _NAME_PATTERN.fullmatch(name.replace(" ", "")), get_tensors(model)
    if match is None or match["tensor"] not in tensors:
        stored = dict(model.named_buffers()).get(name)
        require(
            stored is None or stored.is_floating_point(),
            f"{name!r} cannot be fitted, since it holds integers; write its value as a float, such as 1.0",
        )
        raise LatentDriftError(f"{name!r} cannot be fitted; {describe_tensors(model)}")
    if match["index"] is None:
        return match["tensor"], None
    position, shape = tuple(map(int, match["index"].split(","))), list(tensors[match["tensor"]].shape)
    require(
        len(position) == len(shape) and np.less(position, shape).all(),
        f"{name!r} is not an entry of {match['tensor']}, which has shape {shape}",
    )
    return match["tensor"], position


def _apply_bounds(entry: Entry, bounds: Bounds) -> Entry:
    """Intersect the entry's own range with the user's. The bounds of a covariance apply to its variances."""
    if entry.is_correlation:
        require(entry.name not in bounds, f"{entry.name} is a covariance, which takes no bounds")
        return entry
    name = entry.name if entry.name in bounds else entry.tensor_name
    try:
        lower, upper = (None if bound is None else float(bound) for bound in bounds.get(name, (None, None)))
    except TypeError, ValueError:
        raise LatentDriftError(f"the bounds of {name!r} are {bounds[name]}; expected [lower, upper]") from None
    lower, upper = entry.lower if lower is None else max(lower, entry.lower), entry.upper if upper is None else upper
    require(lower < upper, f"the bounds of {name!r} leave no values: {lower:g} is not below {upper:g}")
    return entry._replace(lower=lower, upper=upper)


class _ModelProbe:
    """Finds the noise levels among a model's entries, by changing one entry at a time in a copy of the model."""

    def __init__(self, model: StateSpaceModel) -> None:
        self.model = copy.deepcopy(model)
        self.tensors = get_tensors(self.model)
        self.state = self.model.prior().mean[None, None].clone()

    def list_entries(self, name: str, position: Index | None) -> list[Entry]:
        """Return the entry at `position`, or all entries of the tensor except the zeros of a covariance matrix."""
        values = self.tensors[name].numpy(force=True).astype(float)
        positions = list(np.ndindex(values.shape)) if position is None else [position]
        if not self._is_covariance(name):
            lower_bounds = (0.0 if self._is_noise_level(name, p) else -math.inf for p in positions)
            return [Entry(name, p, values[p], lower) for p, lower in zip(positions, lower_bounds, strict=True)]
        entries = []
        for row, column in (sorted(p) for p in positions if position is not None or values[p]):
            if row == column:
                entries.append(Entry(name, (row, row), values[row, row], 0.0))
            else:
                entries.append(Entry(name, (row, column), 0.0, -1.0, 1.0, is_correlation=True))
        return entries

    def _is_covariance(self, name: str) -> bool:
        """Whether the tensor is a symmetric matrix that the model requires to stay symmetric."""
        matrix = self.tensors[name]
        if matrix.shape != (matrix.shape[:1] * 2) or matrix.numel() < 2 or (matrix.diagonal() < 0).any():
            return False
        stds = matrix.diagonal().sqrt()
        if ((matrix - matrix.T).abs() > _SYMMETRY_TOLERANCE * stds * stds[:, None]).any():
            return False
        return self._evaluate_with(name, (0, 1), float(matrix[0, 1] + (matrix.abs().max() or 1.0))) is None

    def _is_noise_level(self, name: str, position: Index) -> bool:
        """Whether the entry sets a variance, and a negative value is either invalid or equivalent."""
        value = float(self.tensors[name][position])
        if value < 0:
            return False
        value = value or 1.0
        own, halved, negated = (self._evaluate_with(name, position, factor * value) for factor in (1, 0.5, -1))
        if own is None or halved is None or torch.equal(own.variances, halved.variances):
            return False
        return negated is None or all(map(torch.equal, own, negated, strict=True))

    def _evaluate_with(self, name: str, position: Index, value: float) -> _ModelValues | None:
        """Return None if the model is not valid with this value."""
        model, tensor = self.model, self.tensors[name]
        original = tensor[position].clone()
        tensor[position] = value
        try:
            check_model(model)
            x, u = self.state + 1, model.input_moments[None, :1].to(self.state) + 1
            prior, transition = model.prior(), model.transition(x.clone(), u.clone(), x.new_full((1, 1, 1), model.dt))
            means = prior.mean, transition.mean, model.decode(x, u)
            variances = prior.batched_covariance, transition.batched_covariance, model.sensor_noise()
            return _ModelValues(*(torch.cat([t.flatten() for t in part]).nan_to_num() for part in (means, variances)))
        except ValueError, torch.linalg.LinAlgError:
            return None
        finally:
            tensor[position] = original


class _ModelValues(NamedTuple):
    means: Tensor
    variances: Tensor
