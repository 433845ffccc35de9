"""Read output directories and parquet files into one table."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from igl.curves import CurveRequest, LossBudget
from igl.errors import IGLConfigError
from igl.jobs.status import read_cell_statuses
from igl.results.columns import list_budgets, to_arrow, to_pandas
from igl.results.merge import merge_tables
from igl.results.migrations import add_missing_columns
from igl.results.rows import create_table
from igl.store.files import FORMAT, NewerFormatError, open_atomic, to_unreadable_error, validate_format
from igl.store.filesystem import is_directory, path_exists
from igl.store.hashing import hash_json
from igl.store.paths import RESULTS_FILE

Source = str | os.PathLike[str]
_FORMAT_KEY, _FINGERPRINT_KEY = b"igl.format", b"igl.state"
logger = logging.getLogger(__name__)


class _SourceTable(NamedTuple):
    table: pd.DataFrame
    budgets: list[LossBudget]
    is_cacheable: bool = True  # it depends only on stored records, all of which were readable


def _resolve_paths(sources: Any) -> list[Path]:
    if isinstance(sources, str | os.PathLike):
        return [Path(sources).expanduser().resolve()]
    if isinstance(sources, pd.DataFrame) or not isinstance(sources, Iterable):
        raise IGLConfigError(f"give a sweep's directory or a parquet file, not a {type(sources).__name__}")
    return list(dict.fromkeys(path for source in sources for path in _resolve_paths(source)))


def _get_fingerprint(paths: list[Path]) -> bytes:
    """A value that changes whenever a file is added to one of the directories' cells."""
    directories = [path / "cells" for path in paths if is_directory(path / "cells")]
    cells = sorted((e.path, e.stat().st_mtime_ns) for path in directories for e in os.scandir(path))
    return hash_json(FORMAT, list(map(str, paths)), cells).encode()


def is_table_current(out: Path) -> bool:
    """Whether the parquet file of the directory `out` has all its records."""
    with suppress(pa.ArrowException, OSError), (out / RESULTS_FILE).open("rb") as file:
        return (pq.read_schema(file).metadata or {}).get(_FINGERPRINT_KEY) == _get_fingerprint([out])
    return False


def _read_parquet(path: Path) -> _SourceTable:
    try:
        with path.open("rb") as file:
            table = pq.read_table(file)
    except FileNotFoundError as error:
        raise IGLConfigError(f"{path} does not exist: give a sweep's directory or parquet file") from error
    except (pa.ArrowException, OSError) as error:
        raise to_unreadable_error(path, error) from error
    # The column survives a rewrite by another tool, which the file's metadata does not.
    has_version = "format_version" in table.column_names
    versions = table["format_version"].unique().to_pylist() if has_version else [None]
    for version in [*versions, int((table.schema.metadata or {}).get(_FORMAT_KEY, FORMAT))]:
        validate_format(version, path)
    return _SourceTable(frame := to_pandas(add_missing_columns(table)), list_budgets(frame))


def _read_source(path: Path, *, use_cache: bool) -> _SourceTable:
    if not is_directory(path):
        return _read_parquet(path)
    has_cells = is_directory(path / "cells")
    if (use_cache and is_table_current(path)) if has_cells else path_exists(path / RESULTS_FILE):
        return _read_parquet(path / RESULTS_FILE)
    records, queue, has_diagnoses = read_cell_statuses(path)
    errors: list[Exception] = [queue.error] if isinstance(queue.error, PermissionError) else []
    budgets = set[LossBudget]()
    for record in records:
        record.raise_if_unreadable(NewerFormatError)
        errors += record.errors.values()
        for attempt in record.attempts.values():
            budgets.update(CurveRequest(**attempt["request"]).budgets)
            budgets.update(map(LossBudget, attempt.get("earlier_tolerances", ())))
    for error in errors:
        logger.warning(f"igl: {error}")
    return _SourceTable(create_table(records), list(budgets), not errors and not has_diagnoses)


def _read_sources(paths: list[Path], *, use_cache: bool) -> tuple[pd.DataFrame, bool]:
    parts = [_read_source(path, use_cache=use_cache) for path in paths]
    if not (tables := [part.table for part in parts if len(part.table)]):
        raise IGLConfigError(f"there are no cells in the sources {list(map(str, paths))}")
    return merge_tables(tables, [b for p in parts for b in p.budgets]), all(p.is_cacheable for p in parts)


def load(*sources: Source | Iterable[Source]) -> pd.DataFrame:
    """One table of `sources`, which are sweeps' directories and parquet files. It writes nothing.

    Raises `IGLConfigError` if a source is absent or has no cells, and `IGLError` if its format is newer.
    """
    return _read_sources(_resolve_paths(sources), use_cache=True)[0]


def collect(sources: Source | Iterable[Source], target: Source) -> pd.DataFrame:
    """As `load` of `sources`, with its errors, but rereads every record and writes the parquet `target`."""
    paths = _resolve_paths(sources)
    for _ in range(2):  # another collector may have written a newer table, which this one has just replaced
        fingerprint = _get_fingerprint(paths)
        table, is_cacheable = _read_sources(paths, use_cache=False)
        arrow_table = to_arrow(table)
        metadata = {_FORMAT_KEY: str(FORMAT), _FINGERPRINT_KEY: fingerprint if is_cacheable else b""}
        with open_atomic(Path(target)) as file:
            pq.write_table(arrow_table.replace_schema_metadata(arrow_table.schema.metadata | metadata), file)
        if _get_fingerprint(paths) == fingerprint:
            break
    return table
