"""The layout of an output directory."""

import os
from collections import defaultdict
from pathlib import Path

from igl.store.filesystem import is_directory

RESULTS_FILE = "results.parquet"


def get_cell_directory(out: Path, key: str) -> Path:
    """The directory of a cell's record."""
    return out / "cells" / key


def get_chunks_path(out: Path, key: str) -> Path:
    """The file of the token ids whose hash is `key`."""
    return out / "chunks" / f"{key}.npy"


def get_arm_path(out: Path, fit_key: str, name: str) -> Path:
    """The file of a fitted arm, where `name` is the hash of its content, or `checkpoint` during training."""
    return out / "fits" / f"{fit_key}.{name}.safetensors"


def list_saved_arms(out: Path) -> dict[str, dict[str, str]]:
    """Fit key -> content hash -> path relative to `out`. Format 1 has a subdirectory for each key."""
    arms: dict[str, dict[str, str]] = defaultdict(dict)
    fits = out / "fits"
    for entry in os.listdir(fits) if is_directory(fits) else ():  # noqa: PTH208 (thousands)
        is_subdirectory = "." not in entry and is_directory(fits / entry)
        for name in [f"{entry}/{p.name}" for p in (fits / entry).iterdir()] if is_subdirectory else [entry]:
            match name.replace("/", ".").split("."):
                case [fit_key, content_hash, "safetensors"] if content_hash not in ("checkpoint", "training"):
                    arms[fit_key][content_hash] = f"fits/{name}"
    return arms
