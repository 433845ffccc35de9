"""`igl.measure` on a loaded distilgpt2 against `igl sweep`, both cold and in a new process, at layer 5.

python benchmarks/notebook.py wiki.test.raw
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from common import IGL

MEASURE = """
import sys, pathlib, igl, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
igl.measure(model, pathlib.Path(sys.argv[1]), layers=5, tolerances=[1.1], out=sys.argv[2])
"""

with tempfile.TemporaryDirectory() as directory:
    text, seconds, tables = sys.argv[1], [], []
    sweep = [IGL, "sweep", "data=file", f"data.path={text}", "layer=5", "tolerances=[1.1]"]
    commands = {"sweep": [*sweep, f"out={directory}/sweep"]}
    commands["measure"] = [sys.executable, "-c", MEASURE, text, f"{directory}/measure"]
    for name, command in commands.items():
        start_time = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds.append(time.perf_counter() - start_time)
        table = pd.read_parquet(Path(directory, name, "results.parquet"))
        tables.append(table[["k", "perplexity", "kl", "ratio_low", "ratio_high"]].astype(float))
print(f"sweep {seconds[0]:.0f} s, measure {seconds[1]:.0f} s: {seconds[1] / seconds[0]:.2f}× the time")
print(f"largest relative difference: {(tables[1] / tables[0] - 1).abs().max().max():.1e}")
