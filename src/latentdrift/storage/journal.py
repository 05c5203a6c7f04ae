"""Replace a set of files by renames that can be completed or reverted after a failure at any point."""

import errno
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from latentdrift.errors import require
from latentdrift.storage.job_record import read_json, write_json

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Journal:
    """Two ordered mappings from a source to a destination, both relative to `directory`.

    `removals` move the old files out of the way, and then `insertions` move the new files in. No rename overwrites
    a file. A removal is complete when its destination exists, and an insertion when its source does not, so that
    `apply_renames` and `revert_renames` can both start from any intermediate state.
    """

    directory: Path
    removals: dict[str, str]
    insertions: dict[str, str]

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": _FORMAT_VERSION, "removals": self.removals, "insertions": self.insertions})
        sync_directories([path.parent, self.directory])

    @classmethod
    def load(cls, path: Path, directory: Path) -> Self:
        payload = read_json(path)
        require(payload["format_version"] == _FORMAT_VERSION, f"{path} was written by a later latentdrift")
        return cls(directory, payload["removals"], payload["insertions"])

    def apply_renames(self) -> None:
        self._rename_files((source, target) for source, target in self.removals.items() if not self._exists(target))
        self._rename_files((source, target) for source, target in self.insertions.items() if self._exists(source))

    def revert_renames(self) -> None:
        insertions, removals = reversed(self.insertions.items()), reversed(self.removals.items())
        self._rename_files((target, source) for source, target in insertions if not self._exists(source))
        self._rename_files((target, source) for source, target in removals if self._exists(target))

    def _exists(self, name: str) -> bool:
        return (self.directory / name).exists(follow_symlinks=False)

    def _rename_files(self, renames: Iterable[tuple[str, str]]) -> None:
        changed_directories = {self.directory}
        for source, target in renames:
            source_path, target_path = self.directory / source, self.directory / target
            if not self._exists(source):  # the user deleted it before the recovery
                continue
            if self._exists(target):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target_path))
            target_path.parent.mkdir(exist_ok=True)
            source_path.replace(target_path)
            changed_directories |= {source_path.parent, target_path.parent}
        sync_directories(changed_directories)


def sync_directories(paths: Iterable[Path]) -> None:
    """Flush directory entries to the disk. Windows cannot open a directory, and journals the entries itself."""
    if os.name != "posix":
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
