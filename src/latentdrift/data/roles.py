"""Select the columns of each role: by the settings, by the training data, or else by their contents."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from latentdrift.data.calendar_fields import find_calendar_columns
from latentdrift.data.cells import find_column, normalise_name_without_unit
from latentdrift.data.detection import ColumnProfile
from latentdrift.errors import LatentDriftError, require
from latentdrift.series import Columns
from latentdrift.settings.data import FileSettings

logger = logging.getLogger(__name__)

DEFAULT_GROUP_NAME = "trajectory"
_DEFAULT_TIME_NAMES = (("datetime",), ("timestamp",), ("date", "time"), ("time",), ("date",))
_SIMULATION_PREFIXES = {"outputs": "y", "inputs": "u", "states": "x"}
_VALUE_NAMES = ("value", "val", "reading")
_MAX_LISTED_NAME_COUNT = 30


class TrainingColumns(NamedTuple):
    """The columns that a model was trained with. A file may lack the states and the group."""

    columns: Columns
    time: list[str]
    group: list[str]


class SignalIndices(NamedTuple):
    outputs: list[int]  # empty until `select_default_outputs` fills it, if nothing names the outputs
    inputs: list[int]
    states: list[int]
    output_stds: list[int]  # in the order of data.output_std

    def list_indices(self) -> list[int]:
        return self.outputs + self.inputs + self.states + self.output_stds


def convert_to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def find_required_columns(names: Sequence[str], role: str, keys: Any) -> list[int]:
    indices = []
    for key in convert_to_list(keys):
        index = find_column(names, key)
        if index is None:
            raise LatentDriftError(
                f"no column {key!r} for data.{role}; the columns are {names[:_MAX_LISTED_NAME_COUNT]}"
            )
        indices.append(index)
    return indices


def _find_optional_columns(names: Sequence[str], keys: Sequence[Any], used_indices: Collection[int] = ()) -> list[int]:
    """Return the indices of all `keys`, or none if one is absent or already used."""
    indices = [index for key in keys if (index := find_column(names, key)) is not None and index not in used_indices]
    return indices if len(indices) == len(keys) else []


def select_named_signals(names: list[str], settings: FileSettings, training: TrainingColumns | None) -> SignalIndices:
    """Select the signals that the settings or the training data name, or that `task=simulate` named."""
    is_simulation = training is None and settings.outputs is None and "y0" in names
    indices = {}
    for role, prefix in _SIMULATION_PREFIXES.items():
        training_keys = getattr(training.columns, role) if training else []
        if (keys := getattr(settings, role)) is not None:
            indices[role] = find_required_columns(names, role, keys)
            training_indices = _find_optional_columns(names, training_keys)
            if sorted(indices[role]) == sorted(training_indices):
                indices[role] = training_indices  # the model's own columns keep its order
        elif is_simulation:
            indices[role] = [index for index, name in enumerate(names) if re.fullmatch(rf"{prefix}\d+", name)]
        elif role == "states":
            indices[role] = _find_optional_columns(names, training_keys)
        else:
            indices[role] = find_required_columns(names, role, training_keys)
    require(indices["outputs"] or settings.outputs is None, "data.outputs names no column")
    output_stds = find_required_columns(names, "output_std", list((settings.output_std or {}).values()))
    return SignalIndices(**indices, output_stds=output_stds)


def find_outputs(output_names: list[str], role: str, keys: Any) -> list[int]:
    """Return the index among the outputs of each output that `data.<role>` names."""
    indices = []
    for key in convert_to_list(keys):
        index = find_column(output_names, str(key))
        if index is None:
            raise LatentDriftError(
                f"data.{role} names {key!r}, but the outputs are {output_names[:_MAX_LISTED_NAME_COUNT]}"
            )
        indices.append(index)
    return indices


def validate_signals(names: list[str], signals: SignalIndices) -> None:
    require(signals.outputs, f"no column holds measurements; select data.outputs from {names[:_MAX_LISTED_NAME_COUNT]}")
    indices = signals.outputs + signals.inputs
    require(len(set(indices)) == len(indices), "a column is named twice in data.outputs and data.inputs")
    require(len({names[index] for index in indices}) == len(indices), "two selected columns have the same name")


def select_group(
    names: list[str], settings: FileSettings, training: TrainingColumns | None, used_indices: Collection[int]
) -> list[int]:
    if settings.group is not None:
        return find_required_columns(names, "group", settings.group)
    for keys in (training.group if training else [], [DEFAULT_GROUP_NAME]):
        if indices := _find_optional_columns(names, keys, used_indices):
            logger.info("Using data.group=%s", [names[index] for index in indices])
            return indices
    return []


def select_clock(
    profiles: list[ColumnProfile],
    settings: FileSettings,
    training: TrainingColumns | None,
    used_indices: Collection[int],
) -> list[int]:
    """Return the columns that together give the time of a row. With `data.dt`, they only order the rows."""
    names = [profile.name for profile in profiles]
    if settings.time is not None:
        return find_required_columns(names, "time", settings.time)
    training_keys = training.time if training else []
    unused_profiles = {index: profile for index, profile in enumerate(profiles) if index not in used_indices}
    if indices := _find_optional_columns(names, training_keys, used_indices):
        candidates = [indices]
    else:
        candidates = _find_default_clock(names, unused_profiles, used_indices) or _find_date_clocks(unused_profiles)
        has_dates = any(profiles[indices[0]].time_type for indices in candidates)
        if not candidates and (indices := find_calendar_columns(names, used_indices)):
            candidates, has_dates = [indices], True
        # A numeric clock under another name may have another unit than the training data.
        require(
            has_dates or not training_keys or settings.dt is not None,
            f"no column {training_keys}, the clock of the training data; set data.time to a clock in the same unit, "
            f"or data.dt if the rows are evenly spaced; the columns are {names[:_MAX_LISTED_NAME_COUNT]}",
        )
        candidates = candidates or [[index] for index, profile in unused_profiles.items() if profile.is_numeric_clock]
    if not candidates:
        for profile in _find_possible_clocks(unused_profiles):
            _reject_possible_clock(profile, settings, has_named_outputs=bool(training or settings.outputs is not None))
        return []
    candidate_names = [[names[index] for index in indices] for indices in candidates]
    if settings.dt is None:
        require(len(candidates) == 1, f"the clock may be any of {candidate_names}; select one with data.time")
        logger.info("Using data.time=%s", candidate_names[0])
    return candidates[0]


def _find_default_clock(
    names: list[str], profiles: dict[int, ColumnProfile], used_indices: Collection[int]
) -> list[list[int]]:
    for keys in _DEFAULT_TIME_NAMES:
        indices = _find_optional_columns(names, keys, used_indices)
        if not indices:
            continue
        if profiles[indices[-1]].time_type == "timestamp":
            return [indices[-1:]]
        if len(indices) == 1 and profiles[indices[0]].time_type:  # the other half of the clock may have any name
            return [clock for clock in _find_date_clocks(profiles) if indices[0] in clock] or [indices]
        return [indices]
    return []


def _find_date_clocks(profiles: dict[int, ColumnProfile]) -> list[list[int]]:
    def find_indices(time_type: str) -> list[int]:
        return [index for index, profile in profiles.items() if profile.time_type == time_type]

    def find_varying_clocks(time_type: str) -> list[list[int]]:
        return [[index] for index in find_indices(time_type) if not profiles[index].is_constant]

    time_clocks = find_varying_clocks("time_of_day")
    two_column_clocks = [[date_index, *clock] for date_index in find_indices("date") for clock in time_clocks]
    return find_varying_clocks("timestamp") or two_column_clocks or find_varying_clocks("date") or time_clocks


def _find_possible_clocks(profiles: dict[int, ColumnProfile]) -> list[ColumnProfile]:
    """A clock with an arbitrary name is first, or follows a counter: a ramp elsewhere is a signal."""
    if named_profiles := [profile for profile in profiles.values() if profile.is_possible_clock]:
        return named_profiles
    if 0 not in profiles:
        return []
    if not profiles[0].is_row_counter:
        return [profiles[0]] if profiles[0].is_evenly_spaced else []
    if 1 in profiles and profiles[1].is_evenly_spaced and not profiles[1].is_row_counter:
        return [profiles[1]]
    return [profiles[0]] if profiles[0].is_decreasing else []  # a counter adds nothing but the direction of time


def _reject_possible_clock(profile: ColumnProfile, settings: FileSettings, *, has_named_outputs: bool) -> None:
    """Raise if the column may be a clock or a signal, and the outputs, the row order or the gaps depend on which."""
    has_same_steps = profile.is_uniformly_increasing or (settings.dt is not None and not profile.is_decreasing)
    if has_named_outputs and has_same_steps:
        if settings.dt is None:
            logger.warning("Each row is one step; if the column %r is the clock, set data.time to it", profile.name)
        return
    direction, row_order = (
        ("decreases", " and the rows are newest first") if profile.is_decreasing else ("increases", "")
    )
    clock_advice = f"set data.time={profile.name}"
    if settings.dt is not None:
        clock_advice = "name the other columns in data.outputs"
        if profile.is_decreasing:
            clock_advice = "rename it to time, which with data.dt only orders the rows"
    raise LatentDriftError(
        f"the column {profile.name!r} {direction} in every row, so it may be a clock or a signal; if it is the "
        f"clock{row_order}, {clock_advice}; if it is not, set data.time=[]"
    )


def select_default_outputs(profiles: list[ColumnProfile], used_indices: Collection[int]) -> list[int]:
    """Return every unused column of measurements, and log each other column with the reason for its omission."""
    output_indices, omissions = [], []
    for index, profile in enumerate(profiles):
        is_trailing_separator = not profile.value_count and profile.name == str(index)
        if index in used_indices or is_trailing_separator:
            continue
        if reason := _explain_omission(profile):
            omissions.append((profile.name, reason))
        else:
            output_indices.append(index)
    if not output_indices:  # an error follows, which lists the columns
        return []
    for name, reason in omissions:
        logger.warning("Ignoring the column %r, which %s; data.outputs selects the columns", name, reason)
    logger.info("Using data.outputs=%s", [profiles[index].name for index in output_indices])
    return output_indices


def _explain_omission(profile: ColumnProfile) -> str | None:
    if not profile.value_count:
        return "is empty"
    if profile.time_type or (normalise_name_without_unit(profile.name),) in _DEFAULT_TIME_NAMES:
        return "holds times"
    if not profile.is_measurement:
        return "holds no numbers"
    if profile.is_single_value:
        return "holds a single value"
    if profile.is_row_counter:
        return "counts the rows"
    return "holds times" if profile.is_numeric_clock and profile.is_evenly_spaced else None


def reject_long_format(profiles: list[ColumnProfile], used_indices: Collection[int], label_indices: list[int]) -> None:
    """Reject a file whose one column of values interleaves the channels that an unused column names."""
    tags = [profile for index, profile in enumerate(profiles) if index not in used_indices and profile.is_tag]
    if not tags:
        return
    tag = max(tags, key=lambda profile: profile.has_tag_name)
    measurement_names = [
        profile.name
        for index, profile in enumerate(profiles)
        if index not in label_indices and profile is not tag and profile.is_measurement and not profile.is_row_counter
    ]
    value_names = [name for name in measurement_names if normalise_name_without_unit(name) in _VALUE_NAMES]
    value_names = value_names or measurement_names
    if len(value_names) == 1:
        raise LatentDriftError(
            f"the column {tag.name!r} seems to name the channel of each {value_names[0]!r}; set "
            f"data.tag_column={tag.name} data.value_column={value_names[0]} for a file in long format, "
            "data.group if it names trajectories, or data.tag_column=[] if it names neither"
        )
