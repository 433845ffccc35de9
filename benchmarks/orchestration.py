"""Planning, submitting, status, collecting and loading, at many cells. Needs a Slurm cluster.

The submitted jobs are held and then cancelled, so none of them runs.

    python benchmarks/orchestration.py [hydra.launcher.partition=NAME ...]
"""

import random
import sys
import tempfile
from pathlib import Path

from common import IGL, header, row, sweep, timed

from igl.store.hashing import hash_json
from igl.store.paths import get_cell_directory
from igl.store.records import CellRecord, read_records

SLURM = ("hydra/launcher=slurm", *sys.argv[1:])
TINY = ("data.ctx=16", "data.n_fit=100", "grid.ks=[8]", "arm=random", "layer=range(1,6)", "seed=range(20)")
KS = [32, 64, 128, 192, 256, 384, 512, 768]
LOAD = "import sys, igl.results as r; assert len(r.required(r.load(sys.argv[1]))) == 10_000"


def clone_cell(original: CellRecord, out: Path, count: int) -> None:
    """Finished cells with a real one's settings and chunks, and synthetic losses."""
    (point,), (attempt,) = original.points.values(), original.attempts.values()
    attempt = attempt | {"request": attempt["request"] | {"ks": KS}}
    for seed in range(count):
        record, points = CellRecord(get_cell_directory(out, hash_json(seed))), {}
        for k in KS:
            excess = [tokens * random.lognormvariate(1 - k / 80, 0.3) for tokens in point["chunk_tokens"]]
            nll = [a + b for a, b in zip(point["intact_chunk_nll"], excess, strict=True)]
            points[str(k)] = point | {"k": k, "chunk_nll": nll, "chunk_kl": excess}
        descriptions = {name: columns | {"seed": seed} for name, columns in original.descriptions.items()}
        record.write_entries(descriptions=descriptions, fits=original.fits, points=points)
        record.write_result("0", attempt, point["fit_hash"])
        record.compact()


def show(work: str, seconds: float, floor: float) -> None:
    row(work, f"{seconds:.2f} s", f"{seconds / floor:.1f}×")


with tempfile.TemporaryDirectory(prefix="igl-benchmark-", dir=".") as directory:
    queued, done, many = (Path(directory, name).resolve() for name in ("queued", "done", "many"))
    sweep(done, *TINY)
    floor = timed(sys.executable, "-c", "import pandas").seconds
    header("work", "time", "against `import pandas`")
    held = (*SLURM, "hydra.launcher.detach=true", "+hydra.launcher.additional_parameters.hold=true")
    try:
        show(
            "plan and submit 2,004 cells",
            sweep(queued, *held, "arm=pca,random", "seed=range(167)").seconds,
            floor,
        )
        status = timed(IGL, "status", queued)
        assert "2004 queued" in status.output, status.output
        show("`igl status` on them", status.seconds, floor)
    finally:
        timed(IGL, "cancel", queued)
    show("rerun of 100 finished cells, local", sweep(done, *TINY).seconds, floor)
    show("rerun of 100 finished cells, Slurm", sweep(done, *TINY, *SLURM).seconds, floor)
    clone_cell(next(read_records(done)), many, 10_000)
    show("`igl collect` on 10,000 cells of 8 k", timed(IGL, "collect", many).seconds, floor)
    show(
        "`load` and `required` on them, with imports", timed(sys.executable, "-c", LOAD, many).seconds, floor
    )
