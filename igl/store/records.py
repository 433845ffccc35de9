"""A cell's record: a set of entries that only grows.

Each file in the cell's directory holds some entries, and is named by the hash of its content. A writer adds a
file, so it needs no lock. Compaction writes the union to a new file, then removes the files that it read.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from igl.curves import ChunkLosses, CurveRequest, LossCurve
from igl.errors import IGLConfigError
from igl.store import files, migrations
from igl.store.filesystem import is_directory
from igl.store.hashing import hash_bytes
from igl.store.json_codec import encode_json

Entry = dict[str, Any]
ERROR_LOG = "error.log"
_SUFFIX = ".record.json"


class CellRecord:
    """The entries of the cell in `directory`, by kind and key. Reading raises nothing: see `errors`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.key = directory, directory.name
        self.descriptions: dict[str, Entry] = {}  # model label -> table columns
        self.attempts: dict[str, Entry] = {}  # id -> request, command, submission, sequence
        self.results: dict[str, Entry] = {}  # attempt id -> request, fit_hash, sequence: it finished
        self.failures: dict[str, Entry] = {}  # submission id -> cause, log
        self.fits: dict[str, Entry] = {}  # hash -> table columns
        self.points: dict[str, Entry] = {}  # fit hash/k/is_full -> table columns
        self.errors: dict[str, files.UnreadableError] = {}  # by file name
        self.file_names: list[str] = []

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read all files of `directory`, which may be absent."""
        record = cls(directory)
        try:
            names = sorted(os.listdir(directory))  # noqa: PTH208 (thousands of directories are read)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                record.errors[""] = files.to_unreadable_error(directory, error)
            return record
        record._merge(migrations.read_format_1_record(directory, names, record.errors))
        for name in (name for name in names if name.endswith(_SUFFIX) and not name.startswith(".")):
            try:
                record._merge(files.read_json(f"{directory}/{name}", name[: -len(_SUFFIX)])["entries"])
                record.file_names.append(name)
            except files.UnreadableError as error:
                if isinstance(error.__cause__, FileNotFoundError) and not (directory / name).is_symlink():
                    return cls.read(directory)  # compacted meanwhile
                record.errors[name] = error
        return record

    def _merge(self, entries: dict[str, dict[str, Entry]]) -> None:
        for kind, added in entries.items():
            setattr(self, kind, added | getattr(self, kind))

    def _write_file(self, entries: dict[str, dict[str, Entry]], *, sync: bool) -> None:
        # Without the nonce, two compactions could each remove the file that the other has just rewritten.
        content = encode_json({"format": files.FORMAT, "nonce": uuid.uuid4().hex, "entries": entries})
        with files.open_atomic(self.directory / (name := hash_bytes(content) + _SUFFIX), sync=sync) as file:
            file.write(content)
        self.file_names.append(name)

    def write_entries(self, **entries: dict[str, Entry]) -> None:
        """Add entries by kind, atomically. Keys that the record already has are skipped."""
        added = {kind: {k: new[k] for k in new if k not in vars(self)[kind]} for kind, new in entries.items()}
        if any(added.values()):
            self._write_file(added, sync=False)  # the hash detects a write that a crash truncated
            self._merge(added)

    def write_point(self, fit_hash: str, k: int, is_full: bool, columns: Entry) -> None:
        """Add one evaluation, whose `columns` include the fields of `ChunkLosses`."""
        point = {"fit_hash": fit_hash, "k": k, "is_full": is_full, **columns}
        self.write_entries(points={f"{fit_hash}/{k}/{is_full}": point})

    def write_result(self, attempt_id: str, attempt: Entry, fit_hash: str) -> None:
        """Record that the curve of `fit_hash` satisfies the request of `attempt`."""
        result = {"request": attempt["request"], "fit_hash": fit_hash, "sequence": len(self.results)}
        self.write_entries(attempts={attempt_id: attempt}, results={attempt_id: result})

    def has_result(self, request: CurveRequest, fit_hash: str) -> bool:
        """Whether `request` has finished on the curve of `fit_hash`."""
        return any((r["request"], r["fit_hash"]) == (vars(request), fit_hash) for r in self.results.values())

    def write_failure(self, submission_id: str, cause: str, log: Path | str | None) -> None:
        """Record why a submission did not finish the cell. Its first cause is kept."""
        self.write_entries(failures={submission_id: {"cause": cause, "log": log and str(log)}})

    def compact(self) -> None:
        """Replace the files of a finished cell with one, and remove those that are corrupt."""
        record = self.read(self.directory)
        obsolete = [name for name, error in record.errors.items() if isinstance(error, files.CorruptError)]
        with suppress(OSError):  # the entries are stored either way
            if len(record.file_names) > 1:
                kinds = ("descriptions", "attempts", "results", "failures", "fits", "points")
                self._write_file({kind: getattr(record, kind) for kind in kinds}, sync=True)
                obsolete += record.file_names
            for name in obsolete if record.failure else [*obsolete, ERROR_LOG]:
                (self.directory / name).unlink(missing_ok=True)

    def get_curve(self, fit_hash: str) -> LossCurve:
        """The points that were evaluated with one fit."""
        curve = LossCurve(self.fits[fit_hash]["width"])
        for point in (point for point in self.points.values() if point["fit_hash"] == fit_hash):
            losses = ChunkLosses(*(point[name] for name in ChunkLosses._fields))
            (curve.points if point["is_full"] else curve.subset_points)[point["k"]] = losses
        return curve

    def raise_if_unreadable(self, *error_types: type[files.UnreadableError]) -> None:
        """Raise the first of `errors` that has one of `error_types`."""
        for error in self.errors.values():
            if isinstance(error, error_types):
                raise error

    @property
    def pending_attempts(self) -> list[Entry]:
        """The attempts whose request neither they nor a later attempt finished, newest first."""
        finished, pending = [], []
        for attempt_id, attempt in sorted(self.attempts.items(), key=lambda item: -item[1]["sequence"]):
            if attempt_id in self.results:
                finished.append(attempt["request"])
            elif attempt["request"] not in finished:
                pending.append(attempt)
        return pending

    @property
    def failure(self) -> Entry | None:
        """The `cause` and `log` of the newest pending attempt's failure, or of unreadable files."""
        failure = next((self.failures.get(attempt["submission"]) for attempt in self.pending_attempts), None)
        if failure or not self.errors:
            return failure
        return {"cause": "; ".join(map(str, self.errors.values())), "log": None}

    @property
    def status(self) -> str:
        """`done` once any request has finished; otherwise `failed` or `missing`."""
        return "done" if self.results and self.descriptions else "failed" if self.failure else "missing"

    @property
    def title(self) -> str:
        return next(map(format_title, self.descriptions.values()), self.key)


def format_title(description: Entry) -> str:
    """A cell's name in messages."""
    return "{model} on {data}, layer {layer}, {arm}, seed {seed}".format_map(description)


def read_records(out: Path) -> Iterator[CellRecord]:
    """Every record of an output directory. Raises `IGLConfigError` if `out` is not one."""
    if not is_directory(out / "cells"):
        raise IGLConfigError(f"{out} is not a sweep's directory: it has no cells/. Give the sweep's `out`")
    for name in sorted(entry.name for entry in os.scandir(out / "cells") if entry.is_dir()):
        record = CellRecord.read(out / "cells" / name)
        if not record.descriptions and record.fits and not record.errors:
            record.errors[""] = files.UnreadableError(f"the description of {record.directory} is missing")
        if record.descriptions or record.errors:  # otherwise a sweep is creating the directory
            yield record
