"""Run a stage, and store the cause of its failure. torch is imported only when a stage runs."""

import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from igl.errors import IGLConfigError, IGLError, format_error
from igl.store.files import write_bytes
from igl.store.records import ERROR_LOG, CellRecord
from igl.sweep.planning.cell import Cell


def write_failures(cells: list[Cell], cause: str, log: Path | None) -> None:
    """Store `cause` for those of `cells` that this run has not finished."""
    for cell in cells:
        record = CellRecord.read(cell.directory)
        for attempt in (attempt for key, attempt in cell.attempts.items() if key not in record.results):
            with suppress(OSError):  # the failure may be a full disk
                record.write_failure(attempt["submission"], cause, log)


@dataclass
class StageExecutor:
    """Runs stages in this process, on one cached model."""

    device: str | None = None
    thread_count: int | None = None
    log: Path | None = None  # where this process's stderr goes
    model: Any = None  # the caller's loaded model
    _models: Any = None

    def run_stage(self, stage: str, cells: list[Cell], on_point: Any = lambda: None) -> IGLError | None:
        """Run `prepare` on a group of cells, or `measure` on one. Returns the error if it fails."""
        try:
            import torch

            from igl.kernels.matmul import enforce_fp32
            from igl.sweep.stages import measure, model_cache, prepare

            if self.thread_count:
                torch.set_num_threads(self.thread_count)
            self._models = self._models or model_cache.ModelCache(self.device, self.model)
            with enforce_fp32():
                if stage == "prepare":
                    prepare.prepare_cells(cells, self._models)
                else:
                    measure.measure_cell(cells[0], self._models, on_point)
        except (Exception, SystemExit) as error:
            cause, log = ("prepare failed: " if stage == "prepare" else "") + format_error(error), self.log
            if log:
                traceback.print_exc()
            else:
                with suppress(OSError):
                    content = traceback.format_exc().encode(errors="replace")
                    write_bytes(cells[0].directory / ERROR_LOG, content)
                    log = cells[0].directory / ERROR_LOG
            write_failures(cells, cause, log)
            return (IGLConfigError if isinstance(error, IGLConfigError) else IGLError)(cause)
        return None
