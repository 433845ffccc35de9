"""Atomic files: written under a unique name and renamed, with no locks."""

import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from igl.errors import IGLError
from igl.store.hashing import hash_bytes
from igl.store.json_codec import decode_json, encode_json

FORMAT = 2  # of cell records and tables. Job records, cache files and saved arms have format 1
_ABANDONED_AFTER_SECONDS = 1800
_temporary_paths: set[Path] = set()  # that this process is writing


class UnreadableError(IGLError):
    """A stored file that cannot be read."""


class CorruptError(UnreadableError):
    """A stored file whose content is invalid."""


class NewerFormatError(UnreadableError):
    """A stored file that a later release wrote."""


class AccessDeniedError(UnreadableError, PermissionError):
    """A stored file that may be intact, but that this process has no permission to read."""


def to_unreadable_error(path: Path | str, error: Exception) -> UnreadableError:
    """Wrap `error`, which reading `path` raised, in the matching subclass."""
    error_type = UnreadableError if isinstance(error, OSError) else CorruptError
    error_type = AccessDeniedError if isinstance(error, PermissionError) else error_type
    return error_type(f"{path} is unreadable: {error}")


@contextmanager
def open_atomic(path: Path, *, sync: bool = True) -> Iterator[IO[bytes]]:
    """A file that replaces `path` when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    _temporary_paths.add(temporary)
    try:
        with temporary.open("wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        _temporary_paths.discard(temporary)
        temporary.unlink(missing_ok=True)


def remove_temporary_files() -> None:
    """Remove this process's partial files, before it exits without unwinding the stack."""
    for path in list(_temporary_paths):
        path.unlink(missing_ok=True)


def remove_abandoned_files(directory: Path) -> None:
    """Remove the partial files that killed processes left in the subdirectories of `directory`."""
    for path in directory.glob("*/.*.tmp"):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                path.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically."""
    with open_atomic(path) as file:
        file.write(content)


def write_json(path: Path, record: dict[str, Any]) -> None:
    """Write a job record or a cache file. Truncated JSON does not parse, so it needs no sync."""
    with open_atomic(path, sync=False) as file:
        file.write(encode_json({"format": 1, **record}))


def validate_format(version: Any, path: Path | str) -> None:
    """Raise `UnreadableError` unless this release reads the format `version`."""
    if not isinstance(version, int):
        raise CorruptError(f"{path} was not written by igl: it has no format version")
    if version > FORMAT:
        raise NewerFormatError(f"{path} has format {version}, newer than this igl's {FORMAT}: upgrade igl")


def read_json(path: Path | str, expected_hash: str | None = None) -> dict[str, Any]:
    """A JSON object without its `format`. Raises `UnreadableError`."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the read)
            record = decode_json(content := file.read())
    except (OSError, ValueError) as error:
        raise to_unreadable_error(path, error) from error
    validate_format(record.pop("format", None) if isinstance(record, dict) else None, path)
    if expected_hash and hash_bytes(content) != expected_hash:
        raise CorruptError(f"{path} is unreadable: its content does not match the hash in its name")
    return record


def load_or_compute_json(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A cached JSON object, computed and stored if it is absent or corrupt."""
    with suppress(UnreadableError):
        return read_json(path)
    write_json(path, record := compute())
    return record


@contextmanager
def open_array_writer(path: Path, shape: tuple[int, ...], dtype: Any) -> Iterator[Callable[..., Any]]:
    """A function that appends rows to a `.npy` file. A memory map would crash the process on a full disk."""
    with open_atomic(path) as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        expected_size = file.tell() + math.prod(shape) * np.dtype(dtype).itemsize
        yield lambda rows: file.write(np.ascontiguousarray(rows, dtype).tobytes())
        if file.tell() != expected_size:
            raise IGLError(f"{path} has {file.tell()} bytes, expected {expected_size}")


def write_array(path: Path, array: np.ndarray) -> None:
    """Write a `.npy` file atomically."""
    with open_array_writer(path, array.shape, array.dtype) as write_rows:
        write_rows(array)


def read_array(path: Path) -> np.ndarray | None:
    """A copy-on-write memory map of a `.npy` file, or None if it is absent or truncated."""
    with suppress(OSError, ValueError, EOFError):
        return np.load(path, mmap_mode="c")
    return None
