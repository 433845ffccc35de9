"""How often the 95% intervals from 20 chunks cover the value from the whole text.

    python benchmarks/intervals.py OUT wiki.test.raw wiki.valid.raw model.name=EleutherAI/pythia-14m layer=3

Each draw is the default split at another seed, and runs its own search. Any k that one of them asks for is
evaluated on all the chunks. The arm is fitted once, on the second file.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import header, row, sweep, text_file

from igl.curves import ChunkLosses, CurveRequest, LossBudget, LossCurve, evaluate_curve
from igl.curves.answers import compute_answers
from igl.data.chunks import select_segments
from igl.results import load, required
from igl.store.records import read_records

TRIALS, CHUNKS, STEP, TOLERANCE = 400, 20, 8, 1.1
out = Path(sys.argv[1])
settings = (*text_file(Path(sys.argv[2])), f"tolerances=[{TOLERANCE}]", f'data.fit_path="{sys.argv[3]}"')
settings += ("data.shuffle=false", "data.n_eval_chunks=all", *sys.argv[4:])  # every chunk, in order


def read_curve() -> LossCurve:
    (record,) = read_records(out)
    return record.get_curve(*record.fits)


def subsample(curve: LossCurve, chunks: np.ndarray, k: int, _count: int | None = None) -> ChunkLosses:
    """Raises `KeyError` for a k that `curve` lacks."""
    return ChunkLosses(*([sums[index] for index in chunks] for sums in curve.points[k]))


sweep(out, *settings)
truth, request = required(load(out)).iloc[0], CurveRequest(step=STEP, tolerances=[TOLERANCE])
count = len(read_curve().points[truth["required"]].chunk_nll)
draws = [select_segments(count, CHUNKS, truth["data.ctx"], seed)[0] for seed in range(TRIALS)]
while True:
    full, trials, missing_ks = read_curve(), [], set()
    for chunks in draws:
        try:
            trials.append(
                evaluate_curve(request, partial(subsample, full, chunks), curve=LossCurve(full.width))
            )
        except KeyError as error:
            missing_ks.add(error.args[0])
    if not missing_ks:
        break
    sweep(out, *settings, f"grid.ks={sorted(missing_ks)}")

cells = [
    compute_answers(t.summarize(), np.array([0]), LossBudget(TOLERANCE), np.array([STEP])) for t in trials
]
ratios = [LossCurve(full.width, points={1: subsample(full, c, truth["required"])}).summarize() for c in draws]
true_ratio = truth["ratio_at_required"]
header(f"{TRIALS} draws of {CHUNKS} from {count} chunks", "full value", "covered", "median width", "open")
for name, rows, value in (("ratio", ratios, true_ratio), ("required", cells, truth["required"])):
    low, high = (np.concatenate([trial[f"{name}_{end}"] for trial in rows]) for end in ("low", "high"))
    covered, width = ~(low > value) & ~(high < value), high - low
    row(
        name,
        f"{value:.4g}",
        f"{covered.mean():.1%}",
        f"{np.nanmedian(width):.3g}",
        f"{np.isnan(width).mean():.1%}",
    )
