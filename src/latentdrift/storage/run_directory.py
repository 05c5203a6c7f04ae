"""A job's output directory: its lock, its records, and the publication of its staged results."""

import hashlib
import itertools
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from latentdrift.errors import LatentDriftError, require
from latentdrift.storage.job_record import JobRecord, load_record, read_json, save_record
from latentdrift.storage.journal import Journal, sync_directories

log = logging.getLogger(__name__)

METRICS_FILE, LOG_FILE = "metrics.json", "run.log"
RECORD_FILE = "job.json"  # describes the published results
ATTEMPT_FILE, ATTEMPT_LOG_FILE = "attempt.json", "attempt.log"  # describe a later job that has not finished

_LOCK_FILE = ".latentdrift.lock"
_STAGING_DIRECTORY = ".latentdrift-staging"
_NEW_FILES = f"{_STAGING_DIRECTORY}/new"
_REPLACED_FILES = f"{_STAGING_DIRECTORY}/replaced"
_STAGED_RECORD = f"{_STAGING_DIRECTORY}/record.json"
_JOURNAL_FILE = f"{_STAGING_DIRECTORY}/journal.json"
_RESUME_DIRECTORY = ".resume"


class DirectoryLockedError(LatentDriftError):
    """Another job holds the directory's lock."""


class RunDirectory:
    """Methods that write require the lock, except `recover_publication`, which acquires it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def load_record(self) -> JobRecord | None:
        return load_record(self.path / RECORD_FILE)

    def load_attempt(self) -> JobRecord | None:
        return load_record(self.path / ATTEMPT_FILE)

    def load_metrics(self) -> dict[str, float]:
        path = self.path / METRICS_FILE
        return read_json(path) if path.is_file() else {}

    def has_results(self, fingerprint: str) -> bool:
        record = self.load_record()
        if record is None or record.fingerprint != fingerprint:
            return False
        return all((self.path / name).is_file() for name in record.file_digests)

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Acquire the lock without waiting, and complete an interrupted publication."""
        lock = FileLock(self.path / _LOCK_FILE)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise DirectoryLockedError(
                f"another job is running in {self.path}; wait for it, or choose another output directory"
            ) from None
        try:
            if (self.path / _JOURNAL_FILE).exists():
                self._apply_journal(Journal.load(self.path / _JOURNAL_FILE, self.path))
            yield
        finally:
            lock.release()

    def recover_publication(self) -> None:
        """Complete an interrupted publication before reading. Nothing is written if there is none."""
        if (self.path / _JOURNAL_FILE).exists():
            with suppress(DirectoryLockedError), self.hold_lock():
                pass

    def reject_collisions(self, output_names: Iterable[str]) -> None:
        """Raise if an output name, or the name of a record, belongs to a file that no job wrote."""
        record = self.load_record()
        names = [ATTEMPT_LOG_FILE] if self.load_attempt() is None else []
        if record is None or record.retained_files is not None:  # otherwise `publish_results` archives unknown files
            names += [name for name in output_names if name not in _get_file_tasks(record)]
        for name in names:
            require(
                not (self.path / name).exists(follow_symlinks=False),
                f"this job writes {name}, but {self.path / name} exists and is not a result of latentdrift; "
                "move it, or choose another output directory",
            )

    def save_attempt(self, record: JobRecord) -> None:
        save_record(self.path / ATTEMPT_FILE, record)

    def clear_attempt(self) -> None:
        for name in (ATTEMPT_LOG_FILE, ATTEMPT_FILE):
            (self.path / name).unlink(missing_ok=True)

    def get_resume_directory(self, task: str, fingerprint: str) -> Path:
        return self.path / _RESUME_DIRECTORY / f"{task}-{fingerprint[:16]}"

    def list_version_1_resume_directories(self) -> list[Path]:
        """Version 1 named a resume directory with the first 16 digits of its fingerprint, and no task."""
        return sorted((self.path / _RESUME_DIRECTORY).glob("[0-9a-f]" * 16))

    @contextmanager
    def stage_results(self) -> Iterator[Path]:
        """Yield an empty directory for the result files. Its log becomes `attempt.log` unless it is published."""
        shutil.rmtree(self.path / _STAGING_DIRECTORY, ignore_errors=True)
        staging_directory = self.path / _NEW_FILES
        staging_directory.mkdir(parents=True)
        try:
            yield staging_directory
        finally:
            if not (self.path / _JOURNAL_FILE).exists():
                with suppress(OSError):
                    (staging_directory / LOG_FILE).replace(self.path / ATTEMPT_LOG_FILE)
                shutil.rmtree(self.path / _STAGING_DIRECTORY, ignore_errors=True)

    def publish_results(self, record: JobRecord, input_files: Collection[Path] = ()) -> None:
        """Move the staged files in. `job.json` and `metrics.json` are absent while old and new files are mixed."""
        staging_directory = self.path / _NEW_FILES
        names = sorted((path.name for path in staging_directory.iterdir()), key=lambda name: name == METRICS_FILE)
        file_digests: dict[str, str | None] = {}
        for name in names:
            with (staging_directory / name).open("rb+") as file:
                os.fsync(file.fileno())
            file_digests[name] = hash_file(staging_directory / name)
        sync_directories([staging_directory])

        previous_record = self.load_record()
        retained_files = {
            name: task
            for name, task in _get_file_tasks(previous_record).items()
            if name not in names and (self.path / name).exists()
        }
        record = replace(record, status="finished", file_digests=file_digests, retained_files=retained_files)
        save_record(self.path / _STAGED_RECORD, record)

        removals = {} if previous_record is None else {RECORD_FILE: f"{_REPLACED_FILES}/{RECORD_FILE}"}
        removals |= self._plan_removals(reversed(names), record.task, previous_record, input_files)
        insertions = {f"{_NEW_FILES}/{name}": name for name in names} | {_STAGED_RECORD: RECORD_FILE}
        journal = Journal(self.path, removals, insertions)
        journal.save(self.path / _JOURNAL_FILE)
        self._apply_journal(journal)
        self._remove_resume_directories(record.task)

    def _remove_resume_directories(self, task: str) -> None:
        for path in (self.path / _RESUME_DIRECTORY).glob("*"):
            if path.name.rpartition("-")[0] == task:
                shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):  # it is not empty while another task can be resumed
            (self.path / _RESUME_DIRECTORY).rmdir()

    def _plan_removals(
        self, names: Iterable[str], task: str, previous_record: JobRecord | None, input_files: Collection[Path]
    ) -> dict[str, str]:
        """Discard only the unmodified results of the same task that the job did not read. Archive other files."""
        file_tasks = _get_file_tasks(previous_record)
        is_same_task = previous_record is not None and previous_record.task == task
        replaceable_digests = previous_record.file_digests if previous_record and is_same_task else {}
        removals = {}
        for name in names:
            path = self.path / name
            if not path.exists(follow_symlinks=False):
                continue
            is_replaceable = (
                name in replaceable_digests
                and path.is_file()
                and replaceable_digests[name] in (None, hash_file(path))
                and not any(input_file.exists() and path.samefile(input_file) for input_file in input_files)
            )
            if is_replaceable:
                removals[name] = f"{_REPLACED_FILES}/{name}"
            else:
                archive_name = self._find_unused_name(f"earlier-{file_tasks.get(name, 'files')}")
                removals[name] = f"{archive_name}/{name}"
        return removals

    def _apply_journal(self, journal: Journal) -> None:
        """If a rename fails, restore the earlier results and keep the new ones in a subdirectory."""
        try:
            journal.apply_renames()
        except OSError as error:
            journal.revert_renames()
            (self.path / _JOURNAL_FILE).unlink()
            sync_directories([self.path / _STAGING_DIRECTORY])
            unpublished_directory = self.path / self._find_unused_name("unpublished")
            (self.path / _NEW_FILES).replace(unpublished_directory)
            raise LatentDriftError(
                f"cannot publish the results ({error}); the earlier results are unchanged, "
                f"and the new ones are in {unpublished_directory}"
            ) from error
        self.clear_attempt()
        (self.path / _JOURNAL_FILE).unlink()
        sync_directories([self.path / _STAGING_DIRECTORY])
        shutil.rmtree(self.path / _STAGING_DIRECTORY, ignore_errors=True)
        for archive_name in sorted({Path(target).parts[0] for target in journal.removals.values()}):
            if archive_name != _STAGING_DIRECTORY:
                log.info("Earlier files were moved to %s", self.path / archive_name)

    def _find_unused_name(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in names if not (self.path / name).exists(follow_symlinks=False))


def find_job_directories(sweep_directory: Path) -> list[RunDirectory]:
    """Return the run directories below `sweep_directory`, with job 2 before job 10."""
    paths = {path.parent for name in (RECORD_FILE, ATTEMPT_FILE) for path in sweep_directory.rglob(name)}
    paths = {path for path in paths if path != sweep_directory and _STAGING_DIRECTORY not in path.parts}
    return [RunDirectory(path) for path in sorted(paths, key=lambda path: (len(str(path)), str(path)))]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_file_tasks(record: JobRecord | None) -> dict[str, str]:
    """Map each file name that `record` lists to the task that wrote the file."""
    if record is None:
        return {}
    return (record.retained_files or {}) | dict.fromkeys(record.file_digests, record.task)
