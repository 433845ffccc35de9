"""The table's columns and their types."""

import re
from collections.abc import Iterable
from typing import Any

import pandas as pd
import pyarrow as pa

from igl.curves import LossBudget

TEXT, INTEGER, REAL, SUMS = pa.string(), pa.int64(), pa.float64(), pa.list_(pa.float64())

IDENTITY = {"cell": TEXT, "model": TEXT, "data": TEXT, "layer": INTEGER, "arm": TEXT, "seed": INTEGER}
STATE = {"status": TEXT, "error": TEXT, "width": INTEGER, "n_layers": INTEGER, "site": TEXT, "split": TEXT}
POINT = {
    "k": INTEGER,
    **dict.fromkeys(("perplexity", "intact_perplexity", "ratio", "ratio_low", "ratio_high"), REAL),
    **dict.fromkeys(("kl", "kl_low", "kl_high", "top1_agreement", "explained_variance"), REAL),
    **{"sink_share": REAL, "chunk_tokens": pa.list_(INTEGER)},
    **dict.fromkeys(("chunk_nll", "intact_chunk_nll", "chunk_kl"), SUMS),
    **{"n_tokens": INTEGER, "precision_error": REAL, "device": TEXT, "seconds": REAL},
}
PROVENANCE = {
    **dict.fromkeys(("eval_hash", "model_revision", "model_id", "data_id", "arm_id", "fit_hash"), TEXT),
    **{"arm_file": TEXT, "n_fit": INTEGER, "fit_seconds": REAL, "search_step": INTEGER, "budget_steps": TEXT},
    **dict.fromkeys(("igl_version", "python_version", "torch_version", "transformers_version"), TEXT),
    **{"command": TEXT, "log": TEXT, "vocab_size": INTEGER},
    **{"format_1_data_id": TEXT, "format_version": INTEGER},
}
FIXED = IDENTITY | STATE | POINT | PROVENANCE
SERIES_COLUMNS = ["model", "data", "arm", "seed"]  # equal for cells that differ only in the layer
LIST_FIRST = "list"  # in `budget_steps`: a list of k answered every budget before any search did
SHUFFLED_SPLIT = "shuffled"  # format 1's default, in which fit and evaluation chunks share documents

_ANSWER_COLUMN = re.compile(r"(?:required|reached|crossings)_(kl_)?(\d[\d.e+-]*)(?:_low|_high)?")
_PANDAS_TYPES = {INTEGER: pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}


def is_derived(column: str) -> bool:
    """Whether `column` is recomputed from the points on every load."""
    return column == "max_k" or _ANSWER_COLUMN.fullmatch(column) is not None


def sort_budgets(budgets: Iterable[LossBudget]) -> list[LossBudget]:
    """The distinct tolerances in ascending order, then the KL budgets."""
    return sorted(set(budgets), key=lambda budget: (budget.is_kl, budget.limit))


def list_budgets(table: pd.DataFrame) -> list[LossBudget]:
    """The budgets that `table` has columns for."""
    matches = filter(None, map(_ANSWER_COLUMN.fullmatch, table.columns))
    return sort_budgets(LossBudget(float(match[2]), bool(match[1])) for match in matches)


def to_setting_array(values: list[Any]) -> pa.Array:
    """A setting's column. One that is only ever null, or differs in type between arms, is text."""
    types = {type(value) for value in values if value is not None}
    for allowed, arrow_type in (({bool}, pa.bool_()), ({int}, INTEGER), ({int, float}, REAL)):
        if types and types <= allowed:
            return pa.array(values, arrow_type)
    return pa.array([None if value is None else str(value) for value in values], TEXT)


def to_pandas(table: pa.Table) -> pd.DataFrame:
    """Convert with nullable integers and booleans."""
    return table.to_pandas(types_mapper=_PANDAS_TYPES.get, ignore_metadata=True)


def to_arrow(table: pd.DataFrame) -> pa.Table:
    """Convert with the same types whatever the version of pandas, and whichever columns are empty."""
    inferred = pa.Schema.from_pandas(table.drop(columns=list(FIXED)), preserve_index=False)
    types = {f.name: TEXT if f.type in (pa.large_string(), pa.null()) else f.type for f in inferred} | FIXED
    schema = pa.schema([(name, types[name]) for name in table.columns])
    return pa.Table.from_pandas(table, schema, preserve_index=False)
