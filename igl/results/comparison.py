"""Compare two arms on the same evaluation chunks."""

import math
from typing import Any

import numpy as np
import pandas as pd

from igl.curves import LossBudget
from igl.curves.statistics import compute_mean_interval, linearize_mean, rescale_loss
from igl.errors import IGLConfigError
from igl.results.answers import required, select_budget, to_floats

_PAIRED_ON = ["model", "layer", "seed", "eval_hash", "data.keep_first"]


def _get_chunk_losses(points: pd.DataFrame, is_kl: bool) -> np.ndarray:
    """[points, chunks] nats per token above the intact run."""
    sums = points["chunk_kl"] if is_kl else points["chunk_nll"] - points["intact_chunk_nll"]
    losses = np.stack(list(sums))
    if isinstance(counts := points["chunk_tokens"].iloc[0], np.ndarray):
        return linearize_mean(losses, np.broadcast_to(counts, losses.shape))
    return losses / (to_floats(points, "n_tokens")[:, None] / losses.shape[1])


def _linearize_log_k(points: pd.DataFrame, crossing: float, budget: LossBudget) -> np.ndarray:
    """log k per chunk, to first order: its mean is the estimate, and its variance the estimate's."""
    ks, losses = to_floats(points, "k"), _get_chunk_losses(points, budget.is_kl)
    if not ks[0] < crossing <= ks[-1]:
        return np.full(losses.shape[1], math.nan)
    at_crossing = np.array([np.interp(crossing, ks, chunk) for chunk in losses.T])
    # Over a span, since two neighbouring points can be equal or even increasing.
    span = np.clip([0.9 * crossing, 1.1 * crossing], ks[0], ks[-1])
    scaled_excess = np.interp(span, ks, rescale_loss(losses.mean(1), budget.nats))
    per_nat = float(rescale_loss(budget.nats + 1e-6, budget.nats)) / 1e-6
    slope = float(np.diff(scaled_excess)[0] / np.diff(np.log(span))[0]) / per_nat
    return math.log(crossing) - (at_crossing - at_crossing.mean()) / (slope if slope < 0 else math.nan)


def _summarize_ratios(name: str, log_ratios: np.ndarray) -> dict[str, Any]:
    low, high = compute_mean_interval(log_ratios)
    return {name: np.exp(log_ratios.mean(1)), f"{name}_low": np.exp(low), f"{name}_high": np.exp(high)}


def compare(
    table: pd.DataFrame,
    a: str,
    b: str,
    tolerance: float | None = None,
    *,
    kl: float | None = None,
    per_k: bool = False,
) -> pd.DataFrame:
    """Arm `a` over arm `b`, with 95% intervals that pair the chunks. Above 1, `b` is the better.

    Returns a row per pair of cells in `table`, whose `factor` is the ratio of their interpolated required k
    at `tolerance` or `kl`. With `per_k`, returns a row per k that both evaluated, whose `ratio` is that of
    their perplexities. Raises `IGLConfigError` if an arm is absent, or the two have nothing in common.
    """
    budget, cells = select_budget(tolerance, kl), required(table, tolerance, kl=kl)
    for arm in (a, b):
        if not (cells["arm"] == arm).any():
            raise IGLConfigError(f"the table has no arm {arm!r}, only {sorted(set(cells['arm'].dropna()))}")
    columns = [*_PAIRED_ON, "cell", "data", "arm", "required", "interpolated"]
    first, second = (cells.loc[cells["arm"] == arm, columns] for arm in (a, b))
    pairs = first.merge(second, on=_PAIRED_ON, suffixes=("_a", "_b"))
    # Where a cell has a partner with the same data settings, the others are not paired with it.
    has_same_data = pairs["data_a"] == pairs["data_b"]
    is_matched = np.all(
        [has_same_data.groupby(pairs[name]).transform("any") for name in ("cell_a", "cell_b")], 0
    )
    pairs = pairs[has_same_data | ~is_matched].reset_index(drop=True)
    if pairs.empty:
        raise IGLConfigError(f"{a!r} and {b!r} share no model, layer, seed and chunks: sweep them together")
    sums = table[["cell", "k", "chunk_nll", "intact_chunk_nll", "chunk_kl", "chunk_tokens", "n_tokens"]]
    points = dict(list(sums.dropna(subset="k").sort_values("k").groupby("cell")))
    rows = []
    for pair in pairs.to_dict("records"):
        points_a, points_b = points.get(pair["cell_a"]), points.get(pair["cell_b"])
        if points_a is None or points_b is None:
            rows += [] if per_k else [pd.DataFrame([pair])]
        elif not per_k:
            logs = _linearize_log_k(points_a, pair["interpolated_a"], budget)
            logs -= _linearize_log_k(points_b, pair["interpolated_b"], budget)
            rows.append(pd.DataFrame(pair | _summarize_ratios("factor", logs[None])))
        elif shared := sorted(set(points_a["k"]) & set(points_b["k"])):
            losses = [_get_chunk_losses(side[side["k"].isin(shared)], False) for side in (points_a, points_b)]
            rows.append(pd.DataFrame(pair | {"k": shared} | _summarize_ratios("ratio", np.subtract(*losses))))
    if not rows:
        raise IGLConfigError(f"{a!r} and {b!r} have no k in common: sweep both with the same grid.ks")
    statistic = "ratio" if per_k else "factor"
    order = [*pairs.columns, *(["k"] if per_k else []), statistic, f"{statistic}_low", f"{statistic}_high"]
    return pd.concat(rows, ignore_index=True).reindex(columns=order).astype(pairs.dtypes.to_dict())
