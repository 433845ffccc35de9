"""Run `library_side.py` on igl or on the published package, and compare the two."""

import json
import sys

from common import HERE, Run, row, timed

_DEFAULTS = {"tokens": 60 * 512, "n_eval": 20, "dtype": "float32"} | dict.fromkeys(
    ("device", "save", "pca", "plain", "more")
)


def library_side(package: str | None, environment: dict | None, **job: object) -> tuple[Run, dict[int, dict]]:
    described = json.dumps({**_DEFAULTS, "package": package, **job}, default=str)
    run = timed(sys.executable, HERE / "library_side.py", described, **(environment or {}))
    return run, {int(layer): result for layer, result in json.loads(run.output.splitlines()[-1]).items()}


def compared(work: str, theirs: float, ours: float, note: str = "") -> None:
    row(
        work,
        f"{theirs:.3g} s" if theirs < 100 else f"{theirs:.0f} s",
        f"{ours:.3g} s",
        f"{theirs / ours:.1f}×",
        note,
    )


def worst(ours: dict[tuple[int, int], float], theirs: dict[int, dict]) -> str:
    errors = [abs(value / theirs[layer]["curve"][str(k)] - 1) for (layer, k), value in ours.items()]
    return f"{len(errors)} perplexities within {max(errors):.1e}"


def curves(results: dict[int, dict], name: str = "curve") -> dict[tuple[int, int], float]:
    return {(layer, int(k)): value for layer, result in results.items() for k, value in result[name].items()}
