"""Bring the rows that were written in format 1 up to date."""

import json
from typing import Any

import pandas as pd
import pyarrow as pa

from igl.config.labels import LABEL_GROUPS, format_label
from igl.config.presets import PRIMARY_KEYS, load_presets, select_preset
from igl.results.columns import FIXED, LIST_FIRST, SHUFFLED_SPLIT
from igl.store.migrations import KEYS_ADDED_IN_FORMAT_2

_ADDED_COLUMNS = {"python_version", "vocab_size", "format_1_data_id", "split", "sink_share", "chunk_tokens"}


def add_missing_columns(table: pa.Table) -> pa.Table:
    """Add the columns that a parquet file of format 1 lacks."""
    if "budget_steps" not in table.column_names:
        rows = zip(table["status"].to_pylist(), table["search_step"].to_pylist(), strict=True)
        flag = json.dumps({LIST_FIRST: 1})
        values = [flag if status == "done" and not step else None for status, step in rows]
        table = table.append_column("budget_steps", pa.array(values, FIXED["budget_steps"]))
    for name in _ADDED_COLUMNS - set(table.column_names):
        table = table.append_column(name, pa.nulls(len(table), FIXED[name]))
    return table


def _correct_label(group: str, row: dict[Any, Any]) -> str:
    prefix, name = f"{group}.", row[group].partition("[")[0]
    values = {key.removeprefix(prefix): v for key, v in row.items() if key.startswith(prefix) and pd.notna(v)}
    preset = load_presets(group).get(name)
    if PRIMARY_KEYS[group] not in values or not (preset or name == values[PRIMARY_KEYS[group]]):
        return row[group]  # a user's preset, whose values are unknown
    defaults = select_preset(group, values, preset).values
    # A column that mixes types holds text.
    values = {key: v for key, v in values.items() if str(v) != str(defaults.get(key))}
    nulls = {key: None for key in defaults if group != "arm" and pd.isna(row.get(prefix + key, 0))}
    nulls = {key: None for key in nulls if key not in KEYS_ADDED_IN_FORMAT_2}
    return format_label(group, defaults | nulls | values, preset, row.get("precision", "exact"))


def migrate_curves(curves: pd.DataFrame) -> pd.DataFrame:
    """Correct the labels and text ids, and fill in the `split`, of `curves`, which has a row per curve.

    A format 1 label omits the settings that were made in a YAML file, and its `data_id` includes the path.
    """
    old = curves[(curves["format_version"] == 1).fillna(False) & curves["model"].notna()]
    for group in LABEL_GROUPS if len(old) else ():
        columns = [name for name in curves.columns if name.split(".")[0] in (group, "precision")]
        indices = old.groupby(columns, dropna=False, sort=False).ngroup()
        rows = old.loc[~indices.duplicated(), columns].to_dict("records")
        labels = [_correct_label(group, row) for row in rows]
        curves.loc[old.index, group] = [labels[index] for index in indices]
    if (has_no_split := curves["split"].isna() & curves["model"].notna()).any():
        settings = curves.reindex(columns=["data.shuffle", "data.fit_path"])
        splits = settings["data.shuffle"].map({True: SHUFFLED_SPLIT, False: "consecutive"})
        splits = splits.mask(settings["data.fit_path"].notna(), "fit_path")
        curves["split"] = curves["split"].mask(has_no_split, splits.astype("str"))
    new_ids = curves.dropna(subset="format_1_data_id").groupby("format_1_data_id")["data_id"].first()
    curves["data_id"] = curves["data_id"].map(new_ids).astype("str").fillna(curves["data_id"])
    return curves
