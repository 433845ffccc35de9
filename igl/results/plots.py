"""Plots that take and return matplotlib axes. Each cell is drawn on its cell_style: nothing is averaged."""

import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from igl.errors import IGLConfigError
from igl.results.answers import required, select_budget, to_floats, validate_table
from igl.results.columns import SERIES_COLUMNS, list_budgets
from igl.results.fonts import add_fallback_fonts
from igl.validation import MAX_TOLERANCE, to_list

if TYPE_CHECKING:  # matplotlib takes half a second to import, which would slow the collector
    from matplotlib.axes import Axes

# Okabe and Ito's colours for colour-blind readers. Markers repeat the distinction for print.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
_MARKERS = "osDPXdhp"
_LINES = ("-", "--", ":", "-.")
_ARM_ORDER = ("pca", "fisher", "chart", "autoencoder", "random")
_GREY = "#555555"
_HOLLOW: dict[str, Any] = {"markerfacecolor": "none", "markersize": 7}
_MARKS = {"^": "not reached by this k", "v": "at most this k", "*": "crosses more than once"}
_MARKS |= {"s": "after the final norm", "x": "failed or missing", ":": "open interval"}


def _get_axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        if not hasattr(ax, "plot"):
            raise IGLConfigError(f"a plot's second argument is its axes, not {ax!r}: write tolerance= or kl=")
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(7, 4.5), layout="constrained")[1]


def escape_label(text: str, width: int = 70) -> str:
    """A user's text, wrapped between its settings, and safe from matplotlib's `$math$`."""
    return textwrap.fill(re.sub(r",(?=[\w.]+=)", ", ", text), width).replace("$", r"\$")


def _list_series(table: pd.DataFrame) -> list[tuple[str, dict[str, Any], pd.DataFrame]]:
    """A name, a style and the rows of each series. An arm keeps its colour from plot to plot."""
    varying = [name for name in SERIES_COLUMNS if table[name].nunique() > 1] or ["arm"]
    arms = set(table["arm"].dropna())
    order = [*_ARM_ORDER, *sorted(arms - set(_ARM_ORDER))]
    groups = list(table.groupby(SERIES_COLUMNS))
    others = list(dict.fromkeys((model, data, seed) for (model, data, _, seed), _ in groups))
    series = []
    for key, rows in groups:
        values = dict(zip(SERIES_COLUMNS, key, strict=True))
        arm, other = order.index(values["arm"]), others.index((key[0], key[1], key[3]))
        colour = arm if len(arms) > 1 or len(others) == 1 else other
        style = {"color": _COLOURS[colour % len(_COLOURS)], "linestyle": _LINES[other % len(_LINES)]}
        style["marker"] = _MARKERS[(colour + other // len(_LINES)) % len(_MARKERS)]
        name = ", ".join(f"seed {values[n]}" if n == "seed" else str(values[n]) for n in varying)
        series.append((escape_label(name, 32), style, rows))
    return series


def _add_legend(ax: "Axes") -> None:
    handles = [line for line in ax.get_lines() if not str(line.get_label()).startswith("_child")]
    labels = [str(line.get_label()) for line in handles]
    options: Any = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "ncols": 1 + len(labels) // 20}
    legend = ax.legend(handles, labels, frameon=False, fontsize="small", **options)
    add_fallback_fonts(legend.get_texts())


def _use_integer_ticks(axis: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _select_points(table: pd.DataFrame) -> pd.DataFrame:
    points = validate_table(table).dropna(subset=["k", "layer"]).sort_values("k")
    if points.empty:
        raise IGLConfigError("there is nothing to plot: no cell of this table has an evaluated k")
    return points


def _select_tolerances(table: pd.DataFrame, tolerances: Sequence[float] | None = None) -> list[float]:
    swept = [budget.limit for budget in list_budgets(table) if not budget.is_kl]
    return [
        limit for limit in (swept if tolerances is None else to_list(tolerances)) if limit <= MAX_TOLERANCE
    ]


def _get_ratio_scale(tolerances: Sequence[float]) -> tuple[Any, Any]:
    """Linear around a ratio of 1 and logarithmic in the loss beyond, so that both ends stay readable."""
    unit = max(np.log(min(tolerances, default=1.05)) / 2, 0.002)
    return (
        lambda ratio: np.arcsinh(np.log(np.maximum(ratio, 1e-9)) / unit),
        lambda height: np.exp(np.minimum(np.sinh(np.clip(height, -50, 50)) * unit, 700)),
    )


def _thin_ticks(values: Sequence[float], scale: Any, low: float, high: float) -> list[float]:
    """Those of `values`, earlier ones first, whose labels fit between `low` and `high` without touching."""
    kept: list[float] = []
    for value in values:
        min_gap = (scale(high) - scale(low)) / 18
        if low <= value <= high and all(abs(scale(value) - scale(other)) > min_gap for other in kept):
            kept.append(value)
    return sorted(kept)


def _set_ratio_ticks(axis: Any, tolerances: Sequence[float], low: float, high: float) -> None:
    defaults = (1, 2, 10, 1.5, 100, 1.2, 1.1, 5, 1.05, 1.02, 0.98, 0.95, 0.9, 1e4)
    ticks = _thin_ticks([*tolerances, *defaults], _get_ratio_scale(tolerances)[0], low, high)
    axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
    axis.set_ticks([], minor=True)


def plot_curves(
    table: pd.DataFrame, ax: "Axes | None" = None, *, tolerances: Sequence[float] | None = None
) -> "Axes":
    """Plot the perplexity ratio against k on `ax` or new axes, with 95% bands and a colour for each layer.

    `tolerances` are drawn as lines; by default, those of `table`. Raises `IGLConfigError` if it has no k.
    """
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import ListedColormap, Normalize

    points, limits = _select_points(table), _select_tolerances(table, tolerances)
    ax, layers, series = _get_axes(ax), points["layer"].unique(), _list_series(points)
    colormap = ListedColormap(colormaps["viridis"](range(220)))  # its yellow end is too faint on white
    layer_colours = ScalarMappable(Normalize(min(layers), max(layers)), colormap)
    for index, (name, style, rows) in enumerate(series):
        if len(layers) > 1:
            style = {"color": _GREY, "marker": _MARKERS[index % 8], "linestyle": _LINES[index % 4]}
        ax.plot([], [], label=name, markersize=4, **style)
        for layer, cell in rows.groupby("layer"):
            colour: Any = layer_colours.to_rgba(cast(Any, layer)) if len(layers) > 1 else style["color"]
            k, ratio, low, high = (to_floats(cell, n) for n in ("k", "ratio", "ratio_low", "ratio_high"))
            ax.plot(k, ratio, markersize=3, linewidth=1.2, **style | {"color": colour})
            ax.fill_between(k, low, high, color=colour, alpha=0.2 if len(layers) < 8 else 0.08, linewidth=0)
    for tolerance in limits:
        ax.axhline(tolerance, color=_GREY, linewidth=0.8, linestyle="--", zorder=0)
    ax.set_yscale("function", functions=_get_ratio_scale(limits))
    ratios = to_floats(points, "ratio")
    bottom = min(ratios.min(), 1) * 0.995
    top = min(max([ratios[np.isfinite(ratios)].max(initial=1), *limits]), 1e100) ** 1.3 * 1.01
    ax.set(xlabel="k (dimensions kept)", ylabel="perplexity ÷ intact perplexity", ylim=(bottom, top))
    _set_ratio_ticks(ax.yaxis, limits, bottom, top)
    _use_integer_ticks(ax.xaxis)
    if len(layers) > 1:
        location = "right" if len(series) == 1 else "bottom"
        bar = ax.figure.colorbar(layer_colours, ax=ax, label="layer", location=location)
        _use_integer_ticks(bar.ax.yaxis if len(series) == 1 else bar.ax.xaxis)
    if len(layers) == 1 or len(series) > 1:
        _add_legend(ax)
    return ax


def plot_depth(
    table: pd.DataFrame,
    ax: "Axes | None" = None,
    *,
    tolerance: float | None = None,
    kl: float | None = None,
    relative: bool = False,
) -> "Axes":
    """Plot the required k against the layer on `ax` or new axes, with 95% intervals.

    `table`, `tolerance` and `kl` are as for `required`, with its errors. `relative` divides k by the width,
    and the layer by the layer count.
    """
    cells = required(table, tolerance, kl=kl).dropna(subset="layer").sort_values("layer")
    budget, ax = select_budget(tolerance, kl), _get_axes(ax)
    series, marks = _list_series(cells), set()
    for index, (name, style, rows) in enumerate(series):
        # Side by side within a layer, so that bars and marks do not hide each other.
        x = to_floats(rows, "layer") + 0.4 * ((index + 0.5) / len(series) - 0.5)
        x = (x + 1) / to_floats(rows, "n_layers") if relative else x
        unit = to_floats(rows, "width") if relative else 1
        k, top = (to_floats(rows, name) / unit for name in ("required", "max_k"))
        low, high = (to_floats(rows, name) / unit for name in ("required_low", "required_high"))
        colour, is_done = style["color"], (rows["status"] == "done").to_numpy(bool)
        # A search for other budgets leaves only an upper bound, which must not be drawn as an answer.
        bounds = np.where(to_floats(rows, "confirmed") == 0, k, np.nan)
        k = np.where(np.isnan(bounds), k, np.nan)
        ax.plot(x, k, label=name, markersize=4, linewidth=1.3, **style)
        for end, limit in ((low, 0 * k), (high, to_floats(rows, "width") / unit)):
            ax.vlines(x, k, end, color=colour, linewidth=1)
            is_open = np.isnan(end) & ~np.isnan(k)
            ax.vlines(x[is_open], k[is_open], limit[is_open], color=colour, lw=0.7, ls=":", alpha=0.6)
            marks |= {":"} if is_open.any() else set()
        for marker, heights, transform in (
            ("^", np.where(to_floats(rows, "reached") == 0, top, np.nan), ax.transData),
            ("v", bounds, ax.transData),
            ("*", np.where(to_floats(rows, "crossings") > 1, k, np.nan), ax.transData),
            ("s", np.where(rows["site"].isin(["head_input"]), k, np.nan), ax.transData),
            ("x", np.where(is_done, np.nan, 0.03 + 0.025 * (index % 5)), ax.get_xaxis_transform()),
        ):
            if (shown := ~np.isnan(heights)).any():
                ax.plot(x[shown], heights[shown], marker, color=colour, transform=transform, **_HOLLOW)
                marks.add(marker)
    for marker, label in _MARKS.items():
        if marker in marks:
            ax.plot([], [], marker, color=_GREY, label=label, **_HOLLOW)
    ax.set_xlabel("depth ÷ layers" if relative else "layer")
    ax.set_ylabel(f"required k{' ÷ width' * relative} at {budget}")
    ax.set_ylim(0, 1.05 * (1 if relative else np.nanmax(to_floats(cells, "width"), initial=1)))
    if not relative and len(cells):
        ax.set_xlim(cells["layer"].min() - 0.6, cells["layer"].max() + 0.6)
        _use_integer_ticks(ax.xaxis)
    ax.grid(axis="y", color="#dddddd", linewidth=0.6)
    _add_legend(ax)
    return ax


def plot_heatmap(table: pd.DataFrame, ax: "Axes | None" = None) -> "Axes":
    """Plot the ratio by layer and k on `ax` or new axes, interpolated between dots and grey beyond them.

    Raises `IGLConfigError` unless `table` has evaluated k of exactly one model, text, arm and seed.
    """
    from matplotlib.colors import FuncNorm

    points, limits = _select_points(table), _select_tolerances(table)
    if differing := [name for name in SERIES_COLUMNS if points[name].nunique() > 1]:
        raise IGLConfigError(f"these cells differ in {differing}: select one series for a heat map")
    ax, (forward, inverse) = _get_axes(ax), _get_ratio_scale(limits)
    layers, width = np.arange(table["layer"].min(), table["layer"].max() + 1), int(points["width"].max())
    ks = np.arange(1, width + 1)
    heights = np.full((len(layers), width), np.nan)
    for layer, cell in points.groupby("layer"):
        evaluated_ks = to_floats(cell, "k")
        row = np.interp(ks, evaluated_ks, forward(to_floats(cell, "ratio")))
        is_covered = (ks > evaluated_ks[0] - 1 - width / 100) & (ks < evaluated_ks[-1] + 1 + width / 100)
        heights[layer - layers[0]] = np.where(is_covered, row, np.nan)
    low, high = min(1.0, points["ratio"].min()), max([min(points["ratio"].max(), 1e6), 1.01, *limits])
    extent = (0.5, width + 0.5, layers[0] - 0.5, layers[-1] + 0.5)
    norm = FuncNorm((forward, inverse), low, high)
    options: dict[str, Any] = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    image = ax.imshow(inverse(heights), "cividis", norm, extent=extent, **options)
    dots: dict[str, Any] = {"s": 7, "c": "white", "edgecolors": "black", "linewidths": 0.4, "clip_on": False}
    ax.scatter(to_floats(points, "k"), to_floats(points, "layer"), **dots)
    xlabel = "k (dimensions kept); interpolated between the dots"
    ax.set(xlabel=xlabel, ylabel="layer", facecolor="#eeeeee", xlim=extent[:2], ylim=extent[2:])
    _use_integer_ticks(ax.yaxis)
    _set_ratio_ticks(ax.figure.colorbar(image, ax=ax, label="perplexity ratio").ax.yaxis, limits, low, high)
    return ax
