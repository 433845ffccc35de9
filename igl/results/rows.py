"""Convert cell records to table rows."""

import json
import math
from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa

from igl.curves import ChunkLosses, CurveRequest
from igl.curves.statistics import summarize_losses
from igl.results.columns import FIXED, LIST_FIRST, POINT, to_pandas, to_setting_array
from igl.store.records import CellRecord, Entry


def _get_search_steps(requests: list[Entry]) -> Entry:
    """The step at which each budget was searched, given the finished `requests` in order."""
    steps: Entry = {} if requests[0]["step"] else {LIST_FIRST: 1}
    for request in (request for request in requests if request["step"]):
        for budget in CurveRequest(**request).budgets:
            steps[budget.name] = min(request["step"], steps.get(budget.name, math.inf))
    first_step = next((request["step"] for request in requests if request["step"]), None)
    return {"search_step": first_step, "budget_steps": json.dumps(steps)}


def _list_curves(record: CellRecord) -> Iterator[tuple[Entry, list[Entry]]]:
    """The columns and the points of each finished curve, newest first; or of the longest unfinished one."""
    results, failure = (
        sorted(record.results.values(), key=lambda result: result["sequence"]),
        record.failure or {},
    )
    points: dict[str | None, list[Entry]] = {fit_hash: [] for fit_hash in record.fits or [None]}
    for point in (point for point in record.points.values() if point["is_full"]):
        points.get(point["fit_hash"], []).append(point)
    finished = dict.fromkeys(r["fit_hash"] for r in reversed(results) if r["fit_hash"] in points)
    for fit_hash in finished or [max(points, key=lambda fit_hash: len(points[fit_hash]))]:
        columns = {"status": record.status, "error": failure.get("cause"), "log": failure.get("log")}
        if fit := record.fits.get(fit_hash or ""):
            columns |= fit | {"arm_file": f"{record.directory.parent.parent}/{fit['arm_file']}"}
        if finished:
            columns |= _get_search_steps([r["request"] for r in results if r["fit_hash"] == fit_hash])
        elif record.pending_attempts:
            columns["search_step"] = record.pending_attempts[0]["request"]["step"]
        for description in record.descriptions.values() or [{"format_version": 2}]:
            yield description | columns, points[fit_hash]


def create_table(records: list[CellRecord]) -> pd.DataFrame:
    """A row per curve and k, and one with a null k for a curve that has none."""
    curves, points = list[Entry](), list[Entry]()
    curve_indices, point_indices = list[int](), list[int | None]()
    for record in records:
        for index, (columns, curve_points) in enumerate(_list_curves(record)):
            point_indices += range(len(points), len(points) + len(curve_points)) or [None]
            curve_indices += [len(curves)] * max(1, len(curve_points))
            points += curve_points
            curves.append(columns | {"cell": f"{record.key}#{index}" if index else record.key})
    statistics: Entry = summarize_losses(*([point[name] for point in points] for name in ChunkLosses._fields))
    counts = (point["chunk_tokens"] for point in points)
    statistics["chunk_tokens"] = [tokens if min(tokens) < max(tokens) else None for tokens in counts]
    curve_rows, point_rows = pa.array(curve_indices, pa.int64()), pa.array(point_indices, pa.int64())

    def get_point_column(name: str) -> Any:
        values = statistics[name] if name in statistics else [point.get(name) for point in points]
        return pa.array(values, FIXED[name], from_pandas=True).take(point_rows)

    def get_curve_column(name: str) -> Any:
        values = [curve.get(name) for curve in curves]
        return (pa.array(values, FIXED[name]) if name in FIXED else to_setting_array(values)).take(curve_rows)

    names = [*FIXED, *sorted(set().union(*curves) - FIXED.keys())]
    arrays = {name: get_point_column(name) if name in POINT else get_curve_column(name) for name in names}
    arrays["command"] = get_point_column("command").fill_null(arrays["command"])
    return to_pandas(pa.table(arrays))
