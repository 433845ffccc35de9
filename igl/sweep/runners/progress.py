"""The progress bar of a sweep, in a terminal, a log file or a notebook."""

import sys
from typing import Any

from tqdm.auto import tqdm

from igl.store.records import format_title
from igl.sweep.planning.cell import Cell
from igl.sweep.planning.disk import count_expected_points

_BAR_FORMAT = "{percentage:3.0f}%|{bar:24}| {elapsed} elapsed, {remaining} left  {desc}"


class _ProgressBar(tqdm):
    """Leaves the first prepare stage out of its rate, since that can take as long as many cells."""

    prepare_seconds = 0.0

    @property
    def format_dict(self) -> Any:
        seconds = (values := super().format_dict)["elapsed"] - self.prepare_seconds
        return {**values, "rate": values["n"] / seconds if seconds > 0 else None}


def _estimate_point_cost(cell: Cell) -> float:
    """In proportion to one evaluation's FLOPs: a block has about 12 · width² weights."""
    model = cell.snapshot
    block_count = model.n_layers - 1 - cell.site.layer + model.vocabulary / (12 * model.width)
    return block_count * model.width**2 * cell.evaluation.token_count


class Progress:
    """A bar over the estimated cost of `cells`, since an early layer takes longer than a late one."""

    def __init__(self, cells: list[Cell]) -> None:
        self.remaining = {c.key: _estimate_point_cost(c) * count_expected_points(c) for c in cells}
        self.ended_count, self.is_notebook = 0, "ipykernel" in sys.modules
        self.is_interactive = self.is_notebook or sys.stderr.isatty()
        self.total, interval = sum(self.remaining.values()), 0.2 if self.is_interactive else 15
        bar_format = _BAR_FORMAT.replace(":24", "") if self.is_notebook else _BAR_FORMAT
        self.bar = _ProgressBar(total=self.total, bar_format=bar_format, mininterval=interval)

    def set_status(self, text: str) -> None:
        """Show `text` after the count of ended cells."""
        description = f"{self.ended_count}/{len(self.remaining)} cells; {text}"
        self.bar.set_description_str(description, refresh=self.is_interactive)

    def start_cell(self, cell: Cell) -> None:
        """Show that `cell` is running."""
        self.bar.prepare_seconds = self.bar.prepare_seconds or self.bar.format_dict["elapsed"]
        self.set_status(f"layer {cell.site.layer}, {cell.descriptions[0]['arm']}")

    def advance(self, cell: Cell, cost: float | None = None) -> None:
        """Advance by `cost`, or by one point of `cell`."""
        cost = min(self.remaining[cell.key], cost or _estimate_point_cost(cell))
        self.remaining[cell.key] -= cost
        self.bar.update(max(0, min(cost, self.total - self.bar.n)))

    def end_cell(self, cell: Cell, has_failed: bool) -> None:
        """Count `cell` as ended. A notebook gets no line for it, only the bar."""
        self.ended_count += 1
        self.advance(cell, self.remaining[cell.key])
        if not self.is_notebook:
            line = f"{'failed' if has_failed else 'done'}: {format_title(cell.descriptions[0])}"
            self.bar.write(f"[{self.ended_count}/{len(self.remaining)}] {line}", sys.stderr)

    def close(self) -> None:
        """Show the final state."""
        if is_finished := self.ended_count == len(self.remaining):
            self.bar.n = self.total  # the sum of the steps may round below it
        self.set_status("finished" if is_finished else "stopped")
        self.bar.close()
