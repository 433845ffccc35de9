"""What a sweep reports instead of running, or after it has run."""

import logging
from typing import TYPE_CHECKING

from igl.errors import IGLError
from igl.jobs.status import format_failures
from igl.store.paths import RESULTS_FILE
from igl.store.records import format_title
from igl.sweep.planning.disk import estimate_disk_usage, format_bytes
from igl.sweep.planning.plan import Plan

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)


def log_dry_run(plan: Plan) -> None:
    """List the cells, and the disk space that the unfinished ones need."""
    unfinished = plan.list_unfinished_cells()
    keys = {cell.key for cell in unfinished}
    lines = [
        f"{'to do' if c.key in keys else 'done':5}  {format_title(c.descriptions[0])}" for c in plan.cells
    ]
    lines.append(f"{len(plan.cells)} cells: {len(plan.cells) - len(keys)} done, {len(keys)} to do")
    for path, size in estimate_disk_usage(unfinished).items():
        lines.append(f"They will write about {format_bytes(size)} to {path}")
    logger.info("\n".join(lines))


def select_plan_rows(table: "pd.DataFrame", plan: Plan) -> "pd.DataFrame":
    """The rows of the plan's cells."""
    keys = table["cell"].str.replace("#.*", "", regex=True)
    names = [description["model.name"] for cell in plan.cells for description in cell.descriptions]
    # Checkpoints with identical weights share a key, and one checkpoint may be stored under another path.
    is_named = table.reindex(columns=["model.name"])["model.name"].isin(names)
    is_selected = keys.isin(list(plan.records)) & (is_named | ~is_named.groupby(keys).transform("any"))
    return table[is_selected].reset_index(drop=True)


def finish_sweep(plan: Plan, errors: dict[str, IGLError]) -> "tuple[pd.DataFrame, int]":
    """Log the answers and update the parquet file. Returns the directory's table, and the failed cell count.

    `errors` are those that the runner saw, by cell key, which a full disk may have kept out of the records.
    """
    from igl.results.collect import collect, is_table_current, load
    from igl.results.columns import sort_budgets
    from igl.results.summary import format_summary

    plan.read_records()
    keys = {cell.key for cell in plan.list_unfinished_cells()}
    keys |= {key for key in errors if plan.records[key].pending_attempts}  # only the result's write failed
    failed, write_error = [record for key, record in plan.records.items() if key in keys], None
    for record in (record for record in failed if record.key in errors and record.failure is None):
        failure = {"cause": str(errors[record.key]), "log": None}
        record.failures |= {attempt["submission"]: failure for attempt in record.pending_attempts}
    try:
        table = load(plan.out) if is_table_current(plan.out) else collect(plan.out, plan.out / RESULTS_FILE)
    except OSError as error:
        table, write_error = load(plan.out), error
    budgets = sort_budgets(b for cell in plan.cells for request, _ in cell.requests for b in request.budgets)
    lines = [format_summary(select_plan_rows(table, plan), budgets), *format_failures(failed)]
    if failed:
        lines.append(f"{len(failed)} of {len(plan.cells)} cells failed; the same command runs them again")
    logger.info("\n".join([*lines, *([] if write_error else [f"Results: {plan.out / RESULTS_FILE}"])]))
    if write_error and any(cell.attempts for cell in plan.cells):
        raise write_error
    if write_error:
        logger.warning(f"Nothing was computed, and {RESULTS_FILE} cannot be updated: {write_error}")
    return table, len(failed)


def raise_cell_errors(errors: dict[str, IGLError]) -> None:
    """If there are `errors`, raise one of the first one's type, with every distinct cause."""
    for error in errors.values():
        raise type(error)("; ".join(dict.fromkeys(map(str, errors.values()))))
