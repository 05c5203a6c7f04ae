"""The JSON format of `job.json` and `attempt.json`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latentdrift.errors import LatentDriftError, require
from latentdrift.storage.formats import FileFormat, Payload, write_atomically


@dataclass
class JobRecord:
    task: str
    overrides: list[str]
    start_time: float  # seconds since the epoch
    status: str = "running"  # or `finished`, `failed`, `interrupted`
    error: str = ""
    fingerprint: str | None = None
    dependency_digests: dict[str, str] = field(default_factory=dict)  # of the input files and the source code
    objective: str | None = None
    direction: str | None = None  # the sweeper's `minimize` or `maximize`
    # The job's result files. A digest is None where format version 1 did not store it.
    file_digests: dict[str, str | None] = field(default_factory=dict)
    # Files of earlier jobs that remain in the directory, and their tasks. None where version 1 did not store them.
    retained_files: dict[str, str] | None = field(default_factory=dict)


def _encode_record(record: JobRecord) -> Payload:
    return {
        "task": record.task,
        "overrides": record.overrides,
        "started": record.start_time,
        "status": record.status,
        "error": record.error,
        "fingerprint": record.fingerprint,
        "dependencies": record.dependency_digests,
        "objective": record.objective,
        "direction": record.direction,
        "files": record.file_digests,
        "retained_files": record.retained_files,
    }


def _decode_record(payload: Payload) -> JobRecord:
    return JobRecord(
        task=payload["task"],
        overrides=payload["overrides"],
        start_time=payload["started"],
        status=payload["status"],
        error=payload["error"],
        fingerprint=payload["fingerprint"],
        dependency_digests=payload["dependencies"],
        objective=payload["objective"],
        direction=payload["direction"],
        file_digests=payload["files"],
        retained_files=payload["retained_files"],
    )


def _migrate_record_v1(payload: Payload) -> Payload:
    optional_keys = {"status": "finished", "error": "", "fingerprint": None, "objective": None}
    new_keys = {
        "dependencies": {"package latentdrift": "0.1.0"},  # the only release that wrote version 1
        "direction": None,
        "files": dict.fromkeys(payload.get("files", [])),
        "retained_files": None,
    }
    return optional_keys | payload | new_keys


RECORD_FORMAT = FileFormat("job record", 2, _encode_record, _decode_record, {1: _migrate_record_v1})


def save_record(path: Path, record: JobRecord) -> None:
    write_json(path, {"format_version": RECORD_FORMAT.version} | RECORD_FORMAT.encode_payload(record))


def load_record(path: Path) -> JobRecord | None:
    """Return None if `path` does not exist. Migrate an earlier format version, and reject a later one."""
    try:
        payload = json.loads(path.read_text(encoding="utf-8"))
        version = payload["format_version"]
        require(
            version in range(1, RECORD_FORMAT.version + 1),
            f"{path} has format version {version}, but this latentdrift reads versions up to {RECORD_FORMAT.version}",
        )
        for source_version in range(version, RECORD_FORMAT.version):
            payload = RECORD_FORMAT.migrations[source_version](payload)
        return RECORD_FORMAT.decode_payload(payload)
    except FileNotFoundError:
        return None
    except LatentDriftError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise LatentDriftError(f"{path} is damaged, or is not a latentdrift {RECORD_FORMAT.name}") from error


def write_json(path: Path, contents: Any) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(contents, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise LatentDriftError(f"{path} is damaged: {error}") from error
