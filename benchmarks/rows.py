"""Rows of unequal length against the same tokens in equal chunks, at layer 2 of distilgpt2.

python benchmarks/rows.py wiki.test.raw
"""

import sys
import time
from pathlib import Path

import numpy as np
from common import header, row
from transformers import AutoModelForCausalLM, AutoTokenizer

import igl

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
ids = np.array(
    AutoTokenizer.from_pretrained(model.name_or_path)(Path(sys.argv[1]).read_text("utf-8")).input_ids
)
settings = {"layers": 2, "grid": {"ks": [128, 256]}, "data": {"n_eval_chunks": 10, "n_fit": 10_000}}
igl.measure(model, ids, layers=5, grid={"ks": [8]}, data={"n_eval_chunks": 1, "n_fit": 1000})  # warm-up
header("row lengths", "whole call", "against equal chunks", "evaluations, per token", "against equal chunks")
for name, low, high in (("chunks of 512", 0, 0), ("8 to 512", 8, 512), ("8 to 64", 8, 64)):
    ends = np.cumsum(np.random.RandomState(0).randint(low, high + 1, 1000))
    text = (
        [{"input_ids": part.tolist()} for part in np.split(ids, ends[ends < len(ids)])[:-1]] if high else ids
    )
    start_time = time.perf_counter()
    table = igl.measure(model, text, **settings)
    seconds = np.array([time.perf_counter() - start_time, (table["seconds"] / table["n_tokens"]).mean()])
    if not high:
        baseline = seconds
    ratios = seconds / baseline
    row(name, f"{seconds[0]:.1f} s", f"{ratios[0]:.2f}×", f"{seconds[1] * 1e3:.2f} ms", f"{ratios[1]:.2f}×")
