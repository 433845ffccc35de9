"""A sweep's cells, and which of their requests the stored records already satisfy."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from igl.curves import CurveRequest
from igl.store.files import AccessDeniedError, NewerFormatError, read_array, write_array
from igl.store.filesystem import is_file
from igl.store.paths import get_chunks_path
from igl.store.records import CellRecord, Entry
from igl.sweep.planning.cell import Cell

logger = logging.getLogger(__name__)


def find_satisfying_fit(record: CellRecord, request: CurveRequest) -> str | None:
    """The hash of a saved fit whose curve needs no more points for `request`. A stored result is final."""
    out = record.directory.parent.parent
    for fit_hash in (fit_hash for fit_hash, fit in record.fits.items() if is_file(out / fit["arm_file"])):
        if record.has_result(request, fit_hash) or not request.choose_evaluation(record.get_curve(fit_hash)):
            return fit_hash
    return None


def _get_model_location(description: Entry) -> tuple[str, str | None]:
    location = os.path.abspath(Path(description["model.name"]).expanduser())  # noqa: PTH100 (keeps symlinks)
    return location, description["model.revision"]


def select_new_descriptions(known: list[Entry], descriptions: list[Entry]) -> list[Entry]:
    """The `descriptions` of one cell that name another checkpoint than `known` and each other do."""
    result = list(known)
    for new in descriptions:
        is_renamed = all(new["model"] != old["model"] for old in result)
        if is_renamed and _get_model_location(new) not in map(_get_model_location, result):
            result.append(new)
    return result[len(known) :]


@dataclass
class Plan:
    """The cells of one sweep into the directory `out`."""

    out: Path
    dry_run: bool
    cells: list[Cell]
    chunks: dict[str, np.ndarray]  # token ids, by their hash

    def read_records(self) -> None:
        """Read `records`, by cell key. Raises for a file that is unreadable but not corrupt."""
        self.records = {cell.key: CellRecord.read(cell.directory) for cell in self.cells}
        for record in self.records.values():
            record.raise_if_unreadable(NewerFormatError, AccessDeniedError)

    def list_unsatisfied_requests(self, cell: Cell) -> list[CurveRequest]:
        """The requests of `cell` that need computation."""
        return [r for r, _ in cell.requests if not find_satisfying_fit(self.records[cell.key], r)]

    def list_unfinished_cells(self) -> list[Cell]:
        """The cells that need computation."""
        return list(filter(self.list_unsatisfied_requests, self.cells))

    def write_attempts(self, cells: list[Cell], submission_id: str) -> None:
        """Record that a submission computes `cells`, and each request that stored points already satisfy."""
        for key, ids in self.chunks.items() if cells else ():
            stored = read_array(get_chunks_path(self.out, key))
            if stored is None or not np.array_equal(stored, ids):
                write_array(get_chunks_path(self.out, key), ids.astype(np.int32))
        keys, notices = {cell.key for cell in cells}, set()
        for cell in self.cells:
            record = self.records[cell.key]
            known = list(record.descriptions.values())
            if (added := select_new_descriptions(known, cell.descriptions)) and len(known + added) > 1:
                notices.add(" and ".join(description["model"] for description in known + added))
            is_writable = os.access(cell.directory, os.W_OK)  # a read-only directory still gives its answers
            sequence = 1 + max((attempt["sequence"] for attempt in record.attempts.values()), default=0)
            for index, (request, command) in enumerate(cell.requests):
                attempt = Entry(request=vars(request), command=command, submission=submission_id)
                attempt["sequence"] = sequence
                is_pending = any(other["request"] == vars(request) for other in record.pending_attempts)
                if (fit_hash := find_satisfying_fit(record, request)) is None:
                    cell.attempts |= {f"{submission_id}/{index}": attempt} if cell.key in keys else {}
                elif is_writable and (is_pending or not record.has_result(request, fit_hash)):
                    record.write_result(f"{submission_id}/{index}", attempt, fit_hash)
            record.write_entries(descriptions={d["model"]: d for d in added}, attempts=cell.attempts)
            if not cell.attempts and (len(record.file_names) > 1 or record.errors):
                record.compact()
        for notice in sorted(notices):
            logger.warning(f"{notice} have identical weights: each cell is computed once")
