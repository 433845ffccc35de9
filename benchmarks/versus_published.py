"""igl against the published intrinsic-green-learning package, side by side, with the numbers compared.

pip install --no-deps --ignore-requires-python --target DIR intrinsic-green-learning==0.14.1
python benchmarks/versus_published.py DIR wiki.test.raw
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import IGL, Run, header, row, sweep, text_file, timed
from sides import compared, curves, library_side, worst

KS = [16, 32, 64, 128, 192, 256, 384, 512]
DISTILGPT2 = "distilbert/distilgpt2"
IN_ORDER = ("data.shuffle=false", "data.keep_first=0", "data.max_chunks=60")
ONE_LAYER = 2  # what is repeated with the other kernel runs on this layer alone


def library(
    package: str | None, environment: dict | None = None, **job: object
) -> tuple[Run, dict[int, dict]]:
    return library_side(
        package, environment, **{"model": DISTILGPT2, "text": arguments.text, "ks": KS, **job}
    )


def table_of(name: str, *overrides: str, **environment: str) -> tuple[Run, pd.DataFrame]:
    run = sweep(work / name, *text_file(arguments.text), *IN_ORDER, *overrides, **environment)
    return run, pd.read_parquet(work / name / "results.parquet")


def fixed_grid(theirs: dict[int, dict], seconds: dict[str, float]) -> None:
    variants = [
        ("exact", "all", (), {}),
        (f"layer {ONE_LAYER}, {OTHER_NAME}", "one", (f"layer={ONE_LAYER}",), OTHER),
    ]
    if HAS_BF16:  # elsewhere the fast path is the exact one
        variants.append(("fast", "all", ("precision=fast",), {}))
    for index, (name, layers, overrides, environment) in enumerate(variants):
        run, table = table_of(f"grid-{index}", f"grid.ks={KS}", *overrides, **environment)
        error = worst(table.set_index(["layer", "k"])["perplexity"].to_dict(), theirs)
        compared(
            f"fixed grid, cold sweep, {name}",
            seconds[layers],
            run.seconds,
            f"{run.gigabytes:.2f} GB; {error}",
        )
    row("the same sweep again", "", f"{table_of('grid-0', f'grid.ks={KS}')[0].seconds:.1f} s", "", "")
    run, results = library(None, layers=list(theirs))
    note = f"{run.gigabytes:.2f} GB; {worst(curves(results), theirs)}"
    compared("fixed grid through igl.nlp", seconds["all"], run.seconds, note)
    compared(
        "of which requirement_dimension",
        *(sum(r["score"] for r in side.values()) for side in (theirs, results)),
    )


def search(theirs: dict[int, dict], seconds: dict[str, float]) -> None:
    # The package's scoring time is scaled from 8 k and the intact run to 96 k and the intact run.
    further = {layer: result["score"] * (97 / 9 - 1) for layer, result in theirs.items()}
    for name, layers, baseline, environment in (
        (f"layer {ONE_LAYER}, {OTHER_NAME}", ONE_LAYER, seconds["one"] + further[ONE_LAYER], OTHER),
        ("all layers", "all", seconds["all"] + sum(further.values()), {}),
    ):
        run, table = table_of(f"search-{layers}", f"layer={layers}", **environment)
        costs = [
            sum(len(json.loads(path.read_text())["chunk_nll"]) for path in cell.glob("*-*.json")) / 20
            for cell in (work / f"search-{layers}" / "cells").iterdir()
        ]
        note = f"{min(costs):.1f} to {max(costs):.1f} evaluations a cell"
        compared(f"search against 96 k (scaled), {name}", baseline, run.seconds, note)
    cell = table[table["layer"] == ONE_LAYER].iloc[0]
    found = {tolerance: int(cell[f"required_{tolerance:.2f}"]) for tolerance in (1.05, 1.1, 1.2)}
    around = sorted({k - below for k in found.values() for below in (0, 8)})
    result = library(arguments.package, layers=[ONE_LAYER], ks=around)[1][ONE_LAYER]
    confirmed = [
        next((k for k in around if result["curve"][str(k)] <= t * result["intact"]), None) for t in found
    ]
    row(
        f"required k at layer {ONE_LAYER}",
        confirmed,
        list(found.values()),
        "",
        "the package, at each k and below",
    )


def sweeps() -> None:
    peer, theirs = library(arguments.package, layers=list(range(6)))
    (work / "published.json").write_text(json.dumps(theirs))
    row("fixed grid, the package", f"{peer.seconds:.0f} s", "", "", f"{peer.gigabytes:.2f} GB")
    spent = {
        layer: sum(r[part] for part in ("extract", "fit", "construct", "score"))
        for layer, r in theirs.items()
    }
    seconds = {"all": peer.seconds, "one": peer.seconds - sum(spent.values()) + spent[ONE_LAYER]}
    fixed_grid(theirs, seconds)
    search(theirs, seconds)


def calls() -> None:
    for model, layer in ((DISTILGPT2, 2), ("EleutherAI/pythia-160m", 5), ("HuggingFaceTB/SmolLM2-135M", 14)):
        job = {
            "model": model,
            "layers": [layer],
            "tokens": 8 * 512,
            "n_eval": 5,
            "ks": [100, 300, 500],
            "plain": True,
        }
        theirs, ours, other = (
            library(*side, **job)[1] for side in ((arguments.package,), (None,), (None, OTHER))
        )
        for part, name in (
            ("extract", "extract_activations, 8 chunks"),
            ("score", "requirement_dimension, 5 chunks, 3 k"),
            ("plain", "the same with a plain callable, 2 chunks, 1 k"),
            ("call", "ContinueFrom, 2 calls"),
        ):
            note = f"{theirs[layer][part] / other[layer][part]:.1f}× {OTHER_NAME}"
            note += f"; {worst(curves(ours), theirs)}" if part == "score" else ""
            compared(f"{model.partition('/')[2]}: {name}", theirs[layer][part], ours[layer][part], note)


def extraction() -> None:
    job = {"layers": [2], "tokens": None, "ks": []}
    sides = {"theirs": (arguments.package,), "ours": (None,), "other": (None, OTHER)}
    runs = {name: library(*side, **job, save=str(work / f"{name}.npy")) for name, side in sides.items()}
    theirs, ours = (np.load(work / f"{name}.npy") for name in ("theirs", "ours"))
    seconds = {name: results[2]["extract"] for name, (_, results) in runs.items()}
    note = (
        f"{runs['ours'][0].gigabytes:.2f} GB against {runs['theirs'][0].gigabytes:.2f} GB; "
        f"{seconds['theirs'] / seconds['other']:.1f}× {OTHER_NAME}; "
        f"states within {(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max():.1e}"
    )
    compared("extract_activations, layer 2, all the text", seconds["theirs"], seconds["ours"], note)


PARTS = {"sweeps": sweeps, "calls": calls, "extraction": extraction}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("package", help="the directory that the package was installed in")
parser.add_argument("text", type=Path, help="WikiText-2's wiki.test.raw")
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
arguments = parser.parse_args()
ASK = "from igl.kernels.matmul import *; print(is_onednn_enabled(), has_fast_bf16(torch.device('cpu')))"
USES_ONEDNN, HAS_BF16 = (word == "True" for word in timed(sys.executable, "-c", ASK).output.split())
OTHER, OTHER_NAME = {"IGL_ONEDNN": str(int(not USES_ONEDNN))}, f"with oneDNN {'off' if USES_ONEDNN else 'on'}"
work = Path(tempfile.mkdtemp(prefix="igl-benchmark-"))
print(f"Sweeps are kept in {work}")
header("work", "package", "igl", "ratio", "notes")
row("igl --help", "", f"{timed(IGL, '--help').seconds:.2f} s", "", "")
for part in arguments.only:
    PARTS[part]()
