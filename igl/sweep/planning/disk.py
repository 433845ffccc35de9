"""The disk space that unfinished cells need."""

import shutil
from collections import Counter
from pathlib import Path

from igl.errors import IGLConfigError
from igl.store.files import read_array, remove_abandoned_files
from igl.store.filesystem import path_exists
from igl.store.paths import list_saved_arms
from igl.sweep.planning.cell import Cell

_BYTES_PER_CELL = 8192  # its directory, and the last block of its record
_BYTES_PER_POINT, _BYTES_PER_CHUNK = 1024, 100  # in the record and in the parquet file


def count_expected_points(cell: Cell) -> int:
    """About how many k the cell's requests evaluate."""
    searched = sum(3 * len(request.budgets) + 2 for request, _ in cell.requests if request.step)
    return searched + sum(len(request.list_ks(cell.snapshot.width)) for request, _ in cell.requests)


def select_unfitted(cells: list[Cell]) -> list[Cell]:
    """The cells that have no saved arm."""
    saved_arms = list_saved_arms(Path(cells[0].config.out)) if cells else {}
    return [cell for cell in cells if cell.fit_key not in saved_arms]


def find_missing_cache_files(cells: list[Cell]) -> dict[Path, int]:
    """The files that the prepare stage has to write for `cells`, with an upper bound on each size."""
    sizes = {}
    for cell in {(cell.model_key, cell.evaluation.chunks, cell.site): cell for cell in cells}.values():
        token_count = cell.evaluation.token_count
        row_bytes = 4 * cell.snapshot.width
        for name, path in {**cell.intact_paths, "states": cell.eval_path}.items():
            sizes[path] = token_count * (8 if name in ("nll", "top", "log_z") else row_bytes)
    for cell in select_unfitted(cells):
        sizes[cell.sample_path] = 4 * cell.snapshot.width * cell.sample.n_states
        sizes |= {cell.metric_path: 4 * cell.snapshot.width**2} if cell.metric_chunks else {}
    return {path: size for path, size in sizes.items() if read_array(path) is None}


def estimate_disk_usage(cells: list[Cell]) -> Counter[Path]:
    """The further bytes that `cells` write to their `cache` and to their `out`."""
    size = sum({cell.fit_key: cell.fit_bytes for cell in select_unfitted(cells)}.values())
    size += sum({c.sample.chunks: 4 * c.sample.n_chunks * c.config.data.ctx for c in cells}.values())
    for cell in cells:
        point_bytes = _BYTES_PER_POINT + _BYTES_PER_CHUNK * cell.evaluation.example_count
        size += _BYTES_PER_CELL + count_expected_points(cell) * point_bytes
    usage = Counter({Path(c.config.cache): sum(find_missing_cache_files(cells).values()) for c in cells[:1]})
    return usage + Counter({Path(cell.config.out): size for cell in cells[:1]})


def format_bytes(size: int) -> str:
    """A size in MB or GB."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def raise_if_disk_too_small(cells: list[Cell]) -> None:
    """Raise `IGLConfigError` if a file system has less free space than `cells` need on it."""
    totals: Counter[int] = Counter()
    for directory, size in estimate_disk_usage(cells).items():
        remove_abandoned_files(directory / "states")
        ancestor = next(filter(path_exists, (directory, *directory.parents)))
        totals[device := ancestor.stat().st_dev] += size
        if totals[device] > (free := shutil.disk_usage(ancestor).free):
            raise IGLConfigError(
                f"this sweep needs {format_bytes(totals[device])} on the disk of {directory}, which has "
                f"{format_bytes(free)} free: set `out` or `cache` to a larger disk, or request fewer cells"
            )
