"""Content hashes."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

_HEX_DIGITS = 20


def hash_bytes(content: bytes) -> str:
    """A truncated SHA-256."""
    return hashlib.sha256(content).hexdigest()[:_HEX_DIGITS]


def hash_json(*parts: Any) -> str:
    """A hash of JSON values and dataclasses, the same on every machine."""
    return hash_bytes(json.dumps(parts, sort_keys=True, default=vars).encode())


def hash_token_ids(ids: np.ndarray) -> str:
    """A hash of the shape and values, whatever the integer type."""
    return hash_json(ids.shape, hash_bytes(ids.astype("<i8").tobytes()))


def hash_file(path: Path) -> str:
    """`hash_bytes` of a file of any size."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_HEX_DIGITS]


def get_stat_fingerprint(paths: Iterable[Path]) -> str:
    """A hash that changes whenever one of the files does, without reading them: ctime cannot be set back."""
    stats = [(str(path), path.stat()) for path in paths]
    return hash_json([(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats])
