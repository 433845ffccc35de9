"""Merge tables so that a curve counts once, no answer is lost, and one label means one thing."""

import json
import logging
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from igl.config.labels import LABEL_GROUPS
from igl.curves import LossBudget
from igl.results import columns
from igl.results.answers import TableCurves
from igl.results.columns import FIXED, POINT, PROVENANCE
from igl.results.migrations import migrate_curves

_ROW_COLUMNS = [*POINT, "command"]  # the others are constant on a curve
_LABEL_SUFFIX = "(#([0-9a-f]{6}|head_input|shuffled))+$"
_STATUS_RANKS = {"done": 0, "failed": 1, "missing": 2}
logger = logging.getLogger(__name__)


def _concatenate_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    parts = [table[[name for name in table.columns if not columns.is_derived(name)]] for table in tables]
    table = pd.concat([part.assign(_source=index) for index, part in enumerate(parts)], ignore_index=True)
    for name in table.columns:
        if name not in FIXED and table[name].dtype == object:  # its type differs between the sources
            values = columns.to_setting_array(list(table[name].where(table[name].notna(), None)))
            table[name] = columns.to_pandas(pa.table({name: values}))[name]
    return table


def _unify_labels(curves: pd.DataFrame) -> None:
    """Give one model or text its shortest name. Checkpoints with identical weights keep their own names."""
    settings = curves.reindex(columns=["model.name", "model.revision"]).astype("str").fillna("")
    basenames = settings["model.name"].str.replace(r"^.*/(?=[^/])|/+$", "", regex=True)
    models = curves["model_id"] + "/" + basenames + "/" + settings["model.revision"]
    has_two_names = curves[["_source", "cell", "fit_hash"]].assign(model=models).duplicated()
    models = models.where(~models.isin(models[has_two_names]), models + curves["model"])
    for name, identities in (("model", models), ("data", curves["data_id"])):
        labels = curves[name].sort_values().sort_values(key=lambda labels: labels.str.len(), kind="stable")
        curves[name] = labels.groupby(identities).transform("first").fillna(labels)


def _merge_steps(texts: pd.Series) -> str | None:
    steps = sorted((item for text in texts.dropna() for item in json.loads(text).items()), reverse=True)
    return json.dumps(dict(steps)) if texts.notna().any() else None  # a budget's last step is its smallest


def deduplicate_cells(curves: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """The distinct curves, best first, and for each row of `curves` the index of the one that it joins."""
    curves = curves.iloc[np.argsort(curves["status"].map(_STATUS_RANKS).to_numpy(), kind="stable")]
    groups = curves.groupby(["cell", "model", "fit_hash"], dropna=False).ngroup()
    targets = curves.index.to_series().groupby(groups).transform("first")
    if (has_several := curves["budget_steps"].groupby(groups).transform("nunique") > 1).any():
        merged_steps = curves["budget_steps"][has_several].groupby(groups).transform(_merge_steps)
        curves.loc[has_several, "budget_steps"] = merged_steps
    steps = curves["search_step"].where(curves["status"] == "done").groupby(groups).transform("max")
    curves["search_step"] = steps.fillna(curves["search_step"])
    curves["_has_k"] = curves["_has_k"].groupby(groups).transform("any")
    is_unnamed_duplicate = curves["model"].isna() & curves.duplicated("cell")
    is_superseded = curves.duplicated(["cell", "model"]) | is_unnamed_duplicate
    return curves[(targets == targets.index) & (curves["_has_k"] | ~is_superseded)], targets


def disambiguate_labels(curves: pd.DataFrame) -> None:
    """Append a suffix to each label and cell key that would otherwise stand for two things."""

    def add_suffix(name: str, mask: pd.Series, suffixes: pd.Series) -> None:
        if mask.any():
            curves[name] = curves[name].where(~mask, curves[name] + "#" + suffixes)

    is_shuffled = curves["split"] == columns.SHUFFLED_SPLIT
    add_suffix(
        "data",
        is_shuffled & ~is_shuffled.groupby(curves["data"]).transform("all").fillna(True).astype(bool),
        curves["split"],
    )
    for name in LABEL_GROUPS:
        ids = curves[f"{name}_id"]
        add_suffix(name, ids.groupby(curves[name]).transform("nunique") > 1, ids.str[:6])
    if (is_other_fit := curves.duplicated(["cell", "model"])).any():
        labels = ", ".join((curves["arm"] + "#" + curves["fit_hash"].str[:6])[is_other_fit].iloc[:3])
        logger.warning(f"Cells that were fitted twice have a second fit's curve, under an arm like {labels}")
    add_suffix("arm", is_other_fit, curves["fit_hash"].str[:6])
    identity = [*LABEL_GROUPS, "layer", "seed"]
    has_both_sites = curves.groupby(identity)["site"].transform("nunique") > 1
    add_suffix("arm", has_both_sites & (curves["site"] == "head_input"), curves["site"])
    add_suffix("arm", curves.duplicated(identity, keep=False), curves["cell"].str[:6])
    add_suffix("cell", curves.duplicated("cell"), curves.groupby("cell").cumcount().astype("str"))


def merge_tables(tables: list[pd.DataFrame], budgets: list[LossBudget]) -> pd.DataFrame:
    """One table with the answer columns of `budgets`. Each `cell` value in it is one curve."""
    table = _concatenate_tables(tables)
    table = table.iloc[np.lexsort((table["cell"].str.len(), table["_source"]))]  # a cell's own curve is first
    row_curves = table.groupby(["_source", "cell"], sort=False).ngroup().to_numpy()
    has_k = table["k"].notna().to_numpy()
    first_rows = np.unique(row_curves, return_index=True)[1]
    curves = table.iloc[first_rows].drop(columns=_ROW_COLUMNS).reset_index(drop=True)
    curves["_has_k"] = np.bincount(row_curves, has_k) > 0
    for name in ("cell", *LABEL_GROUPS):
        curves[name] = curves[name].str.replace("#.*" if name == "cell" else _LABEL_SUFFIX, "", regex=True)
    _unify_labels(curves := migrate_curves(curves))
    rows = table[_ROW_COLUMNS].assign(_curve=row_curves)
    if curves["cell"].duplicated().any():
        curves, targets = deduplicate_cells(curves)
        rows["_curve"] = targets.sort_index().to_numpy()[row_curves]
        is_needed = has_k | rows["_curve"].isin(curves.index[~curves["_has_k"]])
        rows = rows[is_needed & rows["_curve"].isin(curves.index)].drop_duplicates(["_curve", "k"])
    disambiguate_labels(curves)
    curves = curves.sort_values(["model", "data", "layer", "arm", "seed", "cell"])
    rows["_curve"] = curves.index.get_indexer(pd.Index(rows["_curve"]))
    indices = (rows := rows.sort_values(["_curve", "k"], ignore_index=True)).pop("_curve").to_numpy()
    table = pd.concat([curves.iloc[indices].reset_index(drop=True), rows], axis=1)
    table_curves, answers = TableCurves(table), dict[str, Any]()
    for budget in columns.sort_budgets(budgets):
        answers |= table_curves.get_answer_columns(budget)
    answers["max_k"] = table["k"].groupby(indices).max().array
    front = [name for name in FIXED if name not in PROVENANCE]
    back = [*PROVENANCE, *sorted(set(table.columns) - {*FIXED, "_source", "_has_k"})]
    middle = pd.DataFrame({name: values.take(indices) for name, values in answers.items()})
    return pd.concat([table[front], middle, table[back]], axis=1)
