"""Read a cell directory of format 1 as record entries. Its files are never rewritten."""

from pathlib import Path
from typing import Any

from igl.curves import ChunkLosses, CurveRequest, LossCurve
from igl.curves.losses import LossBudget, find_required_k
from igl.store.files import UnreadableError, read_json, to_unreadable_error

_ATTEMPT_ID = "format-1"
_DESCRIPTION_COLUMNS = ("layer", "seed", "width", "n_layers", "eval_hash", "command")

KEYS_ADDED_IN_FORMAT_2 = ("encoding", "prefix", "score")  # of `DataConfig`


def _convert_description(cell: dict[str, Any]) -> dict[str, Any]:
    columns = cell["settings"] | cell["labels"] | {f"{k}_id": v for k, v in cell["identities"].items()}
    columns |= {name: cell[name] for name in _DESCRIPTION_COLUMNS}
    columns |= {"model_revision": cell["commit"], "format_version": 1}
    attempt = {"request": vars(CurveRequest(**cell["request"])), "submission": cell["submission"]}
    attempt["sequence"] = -1
    return {"columns": columns, "attempt": attempt | {"earlier_tolerances": cell["tolerances"]}}


def _convert_fit(fit: dict[str, Any]) -> dict[str, Any]:
    columns = {"fit_hash": fit["hash"], "arm_file": fit["file"], "fit_seconds": fit["seconds"]}
    columns |= {f"{package}_version": version for package, version in fit["versions"].items()}
    return columns | {name: fit[name] for name in ("width", "site", "n_fit")}


def _convert_point(point: dict[str, Any]) -> dict[str, Any]:
    sums = [list(map(float, point[name])) for name in ChunkLosses._fields[:3]]
    lengths = list(map(len, sums))
    if len(set(lengths)) != 1 or not lengths[0] or point["k"] < 1 or point["chunk_tokens"] < 1:
        expected = "`chunk_nll`, `intact_chunk_nll` and `chunk_kl` must have the same non-zero length"
        raise ValueError(f"invalid point at k={point['k']}: {expected}, got {lengths}")
    return point | {"chunk_tokens": [point["chunk_tokens"]] * lengths[0]}


def _is_finished(request: CurveRequest, curve: LossCurve) -> bool:
    """Format 1 does not store this. The rule is fixed here, so that it is independent of the search."""
    columns = curve.summarize() if request.step else {}

    def is_confirmed(budget: LossBudget, step: int) -> bool:
        k = find_required_k(columns, budget)
        return curve.width in curve.points if k is None else (k - 1) // step * step in (0, *curve.points)

    has_ks = curve.points.keys() >= set(request.list_ks(curve.width))
    return has_ks and all(is_confirmed(budget, request.step) for budget in request.budgets if request.step)


def read_format_1_record(directory: Path, names: list[str], errors: dict[str, UnreadableError]) -> Any:
    """The entries of the files `names` in `directory`. Unreadable files are added to `errors`."""

    def read_file(name: str, convert: Any) -> Any:
        try:
            return convert(read_json(f"{directory}/{name}")) if name in names else None
        except UnreadableError as error:
            errors[name] = error
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            errors[name] = to_unreadable_error(directory / name, error)
        return None

    entries: dict[str, Any] = {}
    cell, fit = read_file("cell.json", _convert_description), read_file("fit.json", _convert_fit)
    if cell:
        entries["descriptions"] = {cell["columns"]["model"]: cell["columns"]}
        entries["attempts"] = {_ATTEMPT_ID: cell["attempt"]}
        if failure := read_file("error.json", lambda error: {"cause": error["cause"], "log": error["log"]}):
            entries["failures"] = {cell["attempt"]["submission"]: failure}
    if fit:
        fit_hash, curve = fit["fit_hash"], LossCurve(fit["width"])
        entries |= {"fits": {fit_hash: fit}, "points": {}}
        for name in (name for name in names if name.startswith((f"point-{fit_hash}-", f"steer-{fit_hash}-"))):
            if point := read_file(name, _convert_point):
                k, is_full = point["k"], name.startswith("point")
                point |= {"fit_hash": fit_hash, "is_full": is_full}
                entries["points"][f"{fit_hash}/{k}/{is_full}"] = point
                curve.points |= {k: ChunkLosses(*(point[n] for n in ChunkLosses._fields))} if is_full else {}
        if cell and _is_finished(CurveRequest(**(request := cell["attempt"]["request"])), curve):
            entries["results"] = {_ATTEMPT_ID: {"request": request, "fit_hash": fit_hash, "sequence": -1}}
    return entries
