"""Time and peak memory of a cold sweep at ten times the usual corpus, n_fit and n_eval_chunks.

python benchmarks/scaling.py wiki.test.raw
"""

import shutil
import sys
import tempfile
from pathlib import Path

from common import header, row, sweep, text_file

text = Path(sys.argv[1])
with tempfile.TemporaryDirectory(prefix="igl-benchmark-") as directory:
    longer, out = Path(directory, "longer.txt"), Path(directory, "out")
    longer.write_bytes(text.read_bytes() * 10)
    header("pythia-70m, one k", "time", "ratio", "peak memory", "ratio")
    usual = None
    for name, path, overrides in (
        ("last layer, the defaults", text, ["layer=-1"]),
        ("corpus × 10", longer, ["layer=-1"]),
        ("`n_eval_chunks` × 10", text, ["layer=-1", "data.n_eval_chunks=200"]),
        ("`n_fit` × 10", text, ["layer=-1", "data.n_fit=200000"]),
        ("`n_fit` × 10, all six layers", text, ["layer=all", "data.n_fit=200000"]),
    ):
        run = sweep(out, "model=pythia-70m", "grid.ks=[128]", *text_file(path), *overrides)
        shutil.rmtree(out)
        usual = usual or run
        time, memory = run.seconds / usual.seconds, run.gigabytes / usual.gigabytes
        row(name, f"{run.seconds:.0f} s", f"{time:.1f}×", f"{run.gigabytes:.2f} GB", f"{memory:.2f}×")
