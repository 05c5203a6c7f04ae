"""Read the selected columns of a user's files as one series."""

import glob
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from latentdrift.data.cells import normalise_name
from latentdrift.data.formats import read_table
from latentdrift.data.roles import DEFAULT_GROUP_NAME, TrainingColumns, convert_to_list
from latentdrift.data.samples import SeriesBuilder
from latentdrift.data.table import ColumnRequest
from latentdrift.errors import LatentDriftError, require
from latentdrift.series import Columns, Series, concatenate
from latentdrift.settings.data import FileSettings


def read_files(
    paths: Any, settings: FileSettings, training: TrainingColumns | None = None, *, blank_tail: bool = False
) -> Series:
    """Read a file, a glob or a list of them. Each file holds its own trajectories.

    `training` supplies the columns that `settings` does not name. `blank_tail` keeps the empty rows at the end of a
    file, as the rows of a forecast.
    """
    file_paths = expand_paths(paths)
    parts: list[Series] = []
    for path in file_paths:
        try:
            part = _read_file(path, settings, training, blank_tail)
            if parts:
                part = _match_first_file(part, parts[0], file_paths[0], settings)
        except LatentDriftError as error:
            raise LatentDriftError(f"{path}: {error}") from error
        if len(file_paths) > 1:
            part = replace(part, labels={"file": np.full(len(part), str(path), object), **part.labels})
        if not parts:  # later files must have the first one's signals, in any order
            outputs, inputs = settings.outputs or part.columns.outputs, settings.inputs or part.columns.inputs
            settings = replace(settings, outputs=outputs, inputs=inputs)
        parts.append(part)
    return concatenate(parts)


def expand_paths(paths: Any) -> list[Path]:
    """Return the files of a path, a glob or a list of them."""
    require(paths, "data.path is not set")
    file_paths = []
    for pattern in map(str, convert_to_list(paths)):
        path = Path(pattern).expanduser()
        matches = [path] if path.is_file() else list(map(Path, sorted(glob.glob(str(path), recursive=True))))
        require(matches, f"{pattern}: no such file")
        require(all(map(Path.is_file, matches)), f"{pattern} is a directory; name its files, as in {pattern}/*.csv")
        file_paths += matches
    return file_paths


def _read_file(path: Path, settings: FileSettings, training: TrainingColumns | None, blank_tail: bool) -> Series:
    table = read_table(path, settings, _create_column_request(settings, training))
    builder = SeriesBuilder(table, settings, training)
    if convert_to_list(settings.tag_column):
        return builder.build_from_long_table()
    return builder.build_from_wide_table(keeps_blank_tail=blank_tail)


def _create_column_request(settings: FileSettings, training: TrainingColumns | None) -> ColumnRequest:
    keys = [
        key
        for setting in (settings.time, settings.group, settings.tag_column, settings.value_column)
        for key in convert_to_list(setting)
    ]
    for role in Columns._fields:
        keys += convert_to_list(getattr(settings, role)) or (getattr(training.columns, role) if training else [])
    keys += (settings.output_std or {}).values()
    group_keys = (
        [*(training.group if training else []), DEFAULT_GROUP_NAME] if settings.group is None else settings.group
    )
    return ColumnRequest(
        names=list(map(str, keys)), identifier_keys=convert_to_list(group_keys) + convert_to_list(settings.tag_column)
    )


def _match_first_file(part: Series, first_part: Series, first_path: Path, settings: FileSettings) -> Series:
    """Check that `part` has the states and the clock of the first file, and give its clock the same name."""
    require(part.states.shape[1] == first_part.states.shape[1], f"its state columns differ from those of {first_path}")
    advice = "set data.time, or data.dt if the rows of all files are evenly spaced"
    message = f"its time columns are {part.time_columns}, but those of {first_path} are {first_part.time_columns}"
    require(len(part.time_columns) == len(first_part.time_columns), f"{message}; {advice}")
    for name, first_name in zip(part.time_columns, first_part.time_columns, strict=True):
        # Numeric clocks under different names may have different units.
        is_numeric = part.labels[name].dtype.kind in "iuf" or first_part.labels[first_name].dtype.kind in "iuf"
        is_same_clock = settings.time is not None or normalise_name(name) == normalise_name(first_name)
        require(is_same_clock or not is_numeric, f"{message}; {advice}")
    new_names = dict(zip(part.time_columns, first_part.time_columns, strict=True))
    return replace(part, labels={new_names.get(name, name): values for name, values in part.labels.items()})
