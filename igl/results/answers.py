"""The required k of each cell of a table, with its interval."""

import json
import math
from typing import Any

import numpy as np
import pandas as pd

from igl.curves import LossBudget
from igl.curves.answers import compute_answers
from igl.curves.statistics import Columns
from igl.errors import IGLConfigError
from igl.results.columns import IDENTITY, LIST_FIRST, POINT, REAL, is_derived
from igl.validation import validate_positive, validate_tolerances

DEFAULT_TOLERANCE = 1.10
_ANSWER_TYPES = dict.fromkeys(("required", "required_low", "required_high"), "Int64") | {"reached": "boolean"}
_ANSWER_TYPES |= {"crossings": "Int64", "confirmed": "boolean", "largest_failing": "Int64"}
_ANSWER_TYPES |= dict.fromkeys(("interpolated", "ratio_at_required", "kl_at_required"), "float64")


def select_budget(tolerance: float | None, kl: float | None) -> LossBudget:
    """The budget that a function's `tolerance` and `kl` arguments give."""
    if kl is None:
        return LossBudget(validate_tolerances([DEFAULT_TOLERANCE if tolerance is None else tolerance])[0])
    if tolerance is not None:
        raise IGLConfigError("give a tolerance or a KL budget, not both")
    return LossBudget(validate_positive("kl", kl), True)


def to_floats(table: pd.DataFrame, column: str) -> np.ndarray:
    """A column as floats, with NaN for null."""
    return table[column].to_numpy(float, na_value=math.nan)


def validate_table(table: pd.DataFrame) -> pd.DataFrame:
    """Require rows of a results table."""
    if not isinstance(table, pd.DataFrame):
        raise IGLConfigError(f"give the table that `load` returns, not a {type(table).__name__}")
    if missing := [name for name in (*IDENTITY, "status", "k", "ratio") if name not in table.columns]:
        raise IGLConfigError(f"the table has no {missing}: give rows of the one that `load` returns")
    return table


class TableCurves:
    """The points of a table as flat arrays, by cell in order of appearance and then by k."""

    def __init__(self, table: pd.DataFrame) -> None:
        cell_indices = pd.factorize(table["cell"])[0]
        self.order = np.lexsort((to_floats(table, "k"), cell_indices))
        self.starts = np.flatnonzero(np.diff(cell_indices[self.order], prepend=-1))
        names = ["k", "width", *(name for name in POINT if POINT[name] == REAL and name in table)]
        self.columns = {name: to_floats(table, name)[self.order] for name in names}
        cells = table.reindex(columns=["status", "search_step", "budget_steps"]).iloc[self.order[self.starts]]
        self.is_done = (cells["status"] == "done").to_numpy(bool)
        self.default_steps = to_floats(cells, "search_step")
        self.step_indices, texts = pd.factorize(cells["budget_steps"])
        self.budget_steps: list[dict[str, int]] = [*map(json.loads, texts), {}]  # a null has the index -1

    def _get_steps(self, name: str) -> np.ndarray:
        return np.array([steps.get(name, math.nan) for steps in self.budget_steps])[self.step_indices]

    def compute_answers(self, budget: LossBudget) -> Columns:
        """The arrays of `igl.curves.answers.compute_answers`, and the `search_step` of `budget`."""
        steps = np.where(np.isnan(steps := self._get_steps(budget.name)), self.default_steps, steps)
        return compute_answers(self.columns, self.starts, budget, steps) | {"search_step": steps}

    def get_answer_columns(self, budget: LossBudget) -> dict[str, Any]:
        """The table's columns for `budget`, per cell. No further point removes an answer."""
        answers = self.compute_answers(budget)
        was_requested = ~np.isnan(np.fmax(self._get_steps(budget.name), self._get_steps(LIST_FIRST)))
        frame = _to_frame(answers, self.is_done & (was_requested | answers["was_confirmed"]))
        columns = {f"required_{budget.name}{s}": frame[f"required{s}"].array for s in ("", "_low", "_high")}
        return columns | {f"{name}_{budget.name}": frame[name].array for name in ("reached", "crossings")}


def _to_frame(answers: Columns, is_valid: np.ndarray) -> pd.DataFrame:
    columns = {name: np.where(is_valid, answers[name], np.nan) for name in _ANSWER_TYPES}
    return pd.DataFrame(columns).astype(_ANSWER_TYPES)


def required(table: pd.DataFrame, tolerance: float | None = None, *, kl: float | None = None) -> pd.DataFrame:
    """A row for each cell of `table`: the smallest evaluated k within a `tolerance` (default 1.10) or a `kl`.

    `required_low` and `required_high` are its 95% interval, null where the evaluated k leave that end open.
    `largest_failing` is the evaluated k below it, and `interpolated` an estimate between them. `confirmed`
    is false where a search left more than its step between them. An unfinished cell has no answer.

    Raises:
        IGLConfigError: `table` is not a results table, the budget is invalid, or both budgets are given.
    """
    budget, curves = select_budget(tolerance, kl), TableCurves(validate_table(table))
    answers = curves.compute_answers(budget)
    names = [n for n in table.columns if n == "intact_perplexity" or not (n in POINT or is_derived(n))]
    cells = table[names].iloc[curves.order[answers["index"]]].reset_index(drop=True)
    cells["search_step"] = pd.array(answers["search_step"], "Int64")
    frame = _to_frame(answers, curves.is_done).assign(max_k=pd.array(answers["max_k"], "Int64"))
    frame.insert(0, "kl_budget" if budget.is_kl else "tolerance", budget.limit)
    return pd.concat([cells[list(IDENTITY)], frame, cells.drop(columns=list(IDENTITY))], axis=1)
