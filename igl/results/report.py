"""One self-contained HTML page, and its figures as PNG and PDF."""

import base64
import io
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from igl.curves import LossBudget
from igl.results import summary
from igl.results.answers import DEFAULT_TOLERANCE, required, select_budget
from igl.results.collect import load
from igl.results.columns import SERIES_COLUMNS, SHUFFLED_SPLIT, list_budgets
from igl.results.fonts import add_fallback_fonts
from igl.results.plots import escape_label, plot_curves, plot_depth, plot_heatmap
from igl.store.files import write_bytes
from igl.store.filesystem import is_directory
from igl.store.hashing import hash_json

_MAX_FIGURES = 60


def _list_figures(table: pd.DataFrame, budget: LossBudget) -> Iterator[tuple[str, str, Callable[..., Any]]]:
    """Each figure's kind, title and plotting function, the overviews first."""
    groups, plot_answers = list(table.groupby(["model", "data"])), partial(plot_depth, tolerance=budget.limit)
    for (model, data), rows in groups:
        yield f"depth-{budget.name}", f"{model} on {data}", partial(plot_answers, rows)
    for arm, rows in table.groupby("arm") if len(groups) > 1 else ():
        yield f"relative-{budget.name}", f"{arm} by depth", partial(plot_answers, rows, relative=True)
    for (model, data), rows in groups:
        if len(layers := rows.dropna(subset="k")["layer"].unique()) == 1:
            yield "curves", f"{model} on {data}, layer {layers[0]}", partial(plot_curves, rows)
            continue
        for (name, seed), series in rows.groupby(["arm", "seed"]):
            title = f"{model} on {data}: {name}" + (f", seed {seed}" if rows["seed"].nunique() > 1 else "")
            if series["k"].notna().any():
                yield "curves", title, partial(plot_curves, series)
                yield "heatmap", title, partial(plot_heatmap, series)


def _render_figure(kind: str, title: str, plot: Callable[..., Any], directory: Path) -> dict[str, str]:
    plot((figure := Figure(figsize=(7, 4.4), layout="constrained")).subplots())
    short_title = title if len(title) < 240 else f"{title[:120]} … {title[-110:]}"
    add_fallback_fonts([figure.suptitle(escape_label(short_title, 80), fontsize=10)])
    stem = f"{kind}-{re.sub(r'[^A-Za-z0-9]+', '-', title).strip('-')[:60]}-{hash_json(title)[:6]}"
    buffers = {"png": io.BytesIO(), "pdf": io.BytesIO()}
    for suffix, buffer in buffers.items():
        with matplotlib.rc_context({"pdf.fonttype": 42}):  # journals reject Type 3 fonts
            figure.savefig(buffer, format=suffix, dpi=160)
        figure.set_layout_engine("none")  # the first format computed the layout
        write_bytes(directory / f"{stem}.{suffix}", buffer.getvalue())
    return {"title": f"{kind}: {title}", "png": base64.b64encode(buffers["png"].getvalue()).decode()}


def _list_headlines(cells: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Every arm gives an upper bound, so a layer's answer is its best arm's."""
    for (model, data), rows in cells.groupby(["model", "data"]):
        answers = list(map(summary.format_answer, rows.to_dict("records")))
        rows = rows.assign(arm=summary.get_arm_names(rows), answer=answers)
        best = rows.dropna(subset="required").sort_values(["required", "layer"]).drop_duplicates("layer")
        others, records = rows[~rows["layer"].isin(best["layer"])], best.to_dict("records") or [{}]
        unreached = set(others.loc[others["status"] == "done", "layer"])
        yield {
            **{"title": f"{model} on {data}", "intact": summary.format_intact_perplexity(rows)},
            **{"min_answer": records[0], "max_answer": records[-1], "unreached_layers": sorted(unreached)},
            "unfinished": sorted(set(others["layer"]) - unreached),
            "is_shuffled": (rows["split"] == SHUFFLED_SPLIT).any(),
            "post_norm_layers": sorted(set(rows.loc[rows["site"] == "head_input", "layer"])),
        }


def merge_commands(commands: Iterable[str]) -> list[str]:
    """Join the commands that differ only in their k, layers or seeds. Searches come first, as they ran."""
    argument_lists = [shlex.split(command) for command in dict.fromkeys(commands) if command]
    for key, template in (("grid.ks=", "[{}]"), ("layer=", "{}"), ("seed=", "{}")):
        groups: dict[tuple[str | None, ...], set[int]] = {}
        for arguments in argument_lists:
            matches = [re.fullmatch(rf"{key}\[?([\d,]+)\]?", argument) for argument in arguments]
            match = next(filter(None, reversed(matches)), None)
            pattern = tuple(None if match and argument == match[0] else argument for argument in arguments)
            groups.setdefault(pattern, set()).update(map(int, re.findall(r"\d+", match[1]) if match else ()))
        merged = {p: key + template.format(",".join(map(str, sorted(v)))) for p, v in groups.items()}
        argument_lists = [[text if a is None else a for a in pattern] for pattern, text in merged.items()]
    return sorted(map(shlex.join, argument_lists), key=lambda command: "grid.ks=" in command)


def write_report(sources: Sequence[Path], target: Path | None = None, tolerance: float | None = None) -> Path:
    """Write the report of `sources` at `tolerance`, and return its path. Raises as `load` does."""
    table = load(sources)
    target = target or (sources[0] if is_directory(sources[0]) else sources[0].parent) / "report.html"
    swept = [budget.limit for budget in list_budgets(table) if not budget.is_kl] or [DEFAULT_TOLERANCE]
    default = DEFAULT_TOLERANCE if DEFAULT_TOLERANCE in swept else swept[len(swept) // 2]
    main_budget = select_budget(default if tolerance is None else tolerance, None)
    budgets = list(dict.fromkeys([main_budget, *list_budgets(table)]))
    cells, tables = required(table, budgets[0].limit), summary.create_answer_tables(table, budgets)
    figures, packages = list(_list_figures(table, budgets[0])), ("igl", "python", "torch", "transformers")
    failures = cells.loc[(cells["status"] != "done") | cells["error"].notna()]
    failures = failures[[*SERIES_COLUMNS, "layer", "status", "error", "log"]]
    template = files("igl.results").joinpath("report.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        budgets=budgets,
        headlines=list(_list_headlines(cells)),
        tables=tables,
        legend=summary.get_legend(tables),
        figures=[_render_figure(*figure, target.parent / "figures") for figure in figures[:_MAX_FIGURES]],
        omitted_figure_count=max(0, len(figures) - _MAX_FIGURES),
        n_cells=len(cells),
        failures=failures.astype(object).where(failures.notna(), "").to_dict("records"),
        commands=merge_commands(table["command"].dropna()),
        versions={name: sorted(cells[f"{name}_version"].dropna().unique()) for name in packages},
    )
    write_bytes(target, page.encode())
    return target
