"""Versioned files, written atomically and read without executing code."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy import torch

from latentdrift.errors import LatentDriftError, require
from latentdrift.storage.values import decode_value, encode_value

type Payload = dict[str, Any]


@dataclass(frozen=True)
class FileFormat[T]:
    """Encoders use literal keys, so that renaming an attribute cannot change a file."""

    name: str
    version: int
    encode_payload: Callable[[T], Payload]
    decode_payload: Callable[[Payload], T]
    migrations: Mapping[int, Callable[[Payload], Payload]] = field(default_factory=dict)  # version n → n + 1


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block exits without an exception."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def save_file[T](path: Path | str, file_format: FileFormat[T], value: T) -> None:
    """Write `value`, or raise an error and leave `path` unchanged if the new file could not be loaded."""
    header = {"format": f"latentdrift {file_format.name}", "format_version": file_format.version}
    payload = header | file_format.encode_payload(value)
    output_path = Path(path).expanduser()
    require(output_path.parent.is_dir(), f"{path} was not saved: the directory {output_path.parent} does not exist")
    require(not output_path.is_dir(), f"{path} was not saved: it is a directory")
    with write_atomically(output_path) as temporary_path:
        with _prefix_errors(f"{path} was not saved"):
            encoded_payload = {key: encode_value(item, key) for key, item in payload.items()}
        with temporary_path.open("wb") as file:
            torch.save(encoded_payload, file)
        with _prefix_errors(f"{path} was not saved, since it could not be loaded"):
            file_format.decode_payload(_read_payload(temporary_path, file_format)[1])


def load_file[T](path: Path | str, file_format: FileFormat[T]) -> T:
    """Migrate a file of an earlier version, and reject one of a later version."""
    version, payload = _read_payload(Path(path).expanduser(), file_format)
    with _prefix_errors(f"{path} cannot be loaded"):
        for source_version in range(version, file_format.version):
            payload = file_format.migrations[source_version](payload)
        return file_format.decode_payload(payload)


def _read_payload(path: Path, file_format: FileFormat[Any]) -> tuple[int, Payload]:
    """Return the file's version, and its payload without the header."""
    require(path.is_file(), f"{path}: no such file")
    try:
        payload = decode_value(torch.load(path, map_location="cpu", weights_only=True))
    except PermissionError:
        raise
    except Exception as error:  # torch has no single exception type for a damaged or foreign file
        raise LatentDriftError(f"{path} is damaged, or is not a latentdrift {file_format.name}") from error
    require(
        isinstance(payload, dict) and payload.pop("format", None) == f"latentdrift {file_format.name}",
        f"{path} is not a latentdrift {file_format.name}",
    )
    version = payload.pop("format_version", None)
    require(isinstance(version, int) and version >= 1, f"{path} is damaged: its format version is {version!r}")
    require(
        version <= file_format.version,
        f"{path} has format version {version}, but this latentdrift reads versions up to {file_format.version}; "
        "upgrade latentdrift",
    )
    return version, payload


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    """Convert an exception to a one-line `LatentDriftError`. A user's model constructor may raise any type."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, LatentDriftError) else f"{type(error).__name__}: {error}"
        raise LatentDriftError(f"{prefix}: {' '.join(reason.split())}") from error
