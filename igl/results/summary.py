"""The layer × arm table of required k, for the terminal and the report."""

from typing import Any

import pandas as pd

from igl.curves import LossBudget
from igl.results.answers import required

_CHANCE_FRACTION = 0.9  # of the vocabulary size, which is the perplexity of a uniform prediction
_MAX_COLUMNS = 3  # of one table in a terminal
_LEGEND = {
    "[": "[low, high] is the 95% interval over the choice of text; the KL or ratio after it is at that k",
    "?": "?: the evaluated k do not bracket this end, or there are fewer than 4 evaluation chunks",
    ">": ">k: not reached within the grid",
    "≤": "≤k: only an upper bound, since the search was for other budgets",
    "*": "*: the curve crosses the budget more than once",
}


def format_answer(cell: dict[Any, Any]) -> str:
    """A row of `required`, in the notation of the legend."""
    if cell["status"] != "done":
        return cell["status"]
    prefix, suffix = "" if cell["confirmed"] else "≤", "*" if cell["crossings"] > 1 else ""
    return f"{prefix}{cell['required']}{suffix}" if cell["reached"] else f">{cell['max_k']}"


def _format_entry(cell: dict[Any, Any]) -> str:
    low, high = ("?" if pd.isna(cell[end]) else cell[end] for end in ("required_low", "required_high"))
    ratio, kl = cell["ratio_at_required"], cell["kl_at_required"]
    other = f"ratio {ratio:.3f}" if "kl_budget" in cell else f"KL {kl:.3f}"
    return format_answer(cell) + ("" if pd.isna(cell["required"]) else f" [{low}, {high}] {other}")


def format_intact_perplexity(cells: pd.DataFrame) -> str:
    """The intact perplexity of one model and text, and whether it is at chance; empty if it is unknown."""
    if pd.isna(perplexity := cells["intact_perplexity"].median()):
        return ""
    is_at_chance = (perplexity >= _CHANCE_FRACTION * cells["vocab_size"]).any()
    remark = ", which is no better than chance" if is_at_chance else ""
    return f"intact perplexity is {perplexity:,.2f}{remark}"


def get_arm_names(cells: pd.DataFrame) -> pd.Series:
    """The arm labels, with the seed if there are several."""
    return cells["arm"] + (" seed " + cells["seed"].astype(str) if cells["seed"].nunique() > 1 else "")


def create_answer_tables(table: pd.DataFrame, budgets: list[LossBudget]) -> dict[str, pd.DataFrame]:
    """By the title of each model and text, a table of layers by (budget name, arm)."""
    parts, tables = [], {}
    for budget in budgets:
        cells = required(table, kl=budget.limit) if budget.is_kl else required(table, budget.limit)
        entries = list(map(_format_entry, cells.to_dict("records")))
        parts.append(cells.assign(entry=entries, budget=budget.name))
    for (model, data), cells in pd.concat(parts).groupby(["model", "data"]):
        details = "; ".join(filter(None, [f"width {cells['width'].max()}", format_intact_perplexity(cells)]))
        cells = cells.assign(arm=get_arm_names(cells))
        grid = cells.pivot(index="layer", columns=["budget", "arm"], values="entry").sort_index(axis=1)
        tables[f"{model} on {data} ({details})"] = grid[[b.name for b in budgets]].fillna("-")
    return tables


def get_legend(tables: dict[str, pd.DataFrame]) -> list[str]:
    """The lines that explain the signs in `tables`."""
    text = "".join("".join(table.to_numpy().ravel()) for table in tables.values())
    return [line for sign, line in _LEGEND.items() if sign in text]


def format_summary(table: pd.DataFrame, budgets: list[LossBudget]) -> str:
    """The answers of `table` as plain text."""
    tables, lines = create_answer_tables(table, budgets), []
    for title, entries in tables.items():
        parts = [entries[[b.name]] for b in budgets] if len(entries.columns) > _MAX_COLUMNS else [entries]
        lines += [f"Required k: {title}", *(f"{part.to_string()}\n" for part in parts)]
    if table["site"].isin(["head_input"]).any():
        lines.append("The model's last layer is projected after the final norm, unlike the others")
    return "\n".join([*lines, *get_legend(tables)])
