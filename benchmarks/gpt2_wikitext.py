"""GPT-2's published perplexity on WikiText-2, 29.94, through `igl sweep`.

    python benchmarks/gpt2_wikitext.py wiki.test.raw

The text is laid out as the Hub has it, a row for each line, so that this runs without the Hub's data sets.
"""

import math
import sys
import tempfile
from pathlib import Path
from pydoc_data import topics

import pandas as pd
import torch
from common import header, row, sweep
from transformers import AutoModelForCausalLM, AutoTokenizer

CONFIG, CTX, GPT2 = "wikitext-2-raw-v1", 1024, "openai-community/gpt2"
CARD = f"""---
configs:
- config_name: {CONFIG}
  data_files:
  - split: test
    path: {CONFIG}/test-*
---
"""

lines = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines(keepends=True)
rows = [line if line.strip() else "" for line in lines]
ids = AutoTokenizer.from_pretrained(GPT2)("\n\n".join(rows), return_tensors="pt", verbose=False).input_ids
n_chunks = ids.shape[1] // CTX
with tempfile.TemporaryDirectory(prefix="igl-benchmark-") as directory:
    data, out = Path(directory, "wikitext"), Path(directory, "out")
    (data / CONFIG).mkdir(parents=True)
    (data / "README.md").write_text(CARD)
    pd.DataFrame({"text": rows}).to_parquet(data / CONFIG / "test-00000-of-00001.parquet")
    # Every chunk is evaluated, so the arm is fitted on another text. Only the intact run matters here.
    fit = (f'data.fit_path="{topics.__file__}"', "data.n_fit=1000", "layer=-1", "grid.ks=[1]")
    chunks = (f"data.ctx={CTX}", f"data.n_eval_chunks={n_chunks}", "data.shuffle=false")
    sweep(out, "model=gpt2", "data=wikitext2", f'data.name="{data}"', *chunks, *fit)
    result = pd.read_parquet(out / "results.parquet").iloc[0]

# A sweep scores whole chunks only. The published figure also has the partial one at the end.
rest = ids[:, n_chunks * CTX :]
with torch.no_grad():
    rest_nll = float(AutoModelForCausalLM.from_pretrained(GPT2)(rest, labels=rest).loss) * (rest.numel() - 1)
nll = result["intact_chunk_nll"]
header(f"GPT-2 on {ids.numel():,} tokens", "perplexity")
row("the first 20 chunks", f"{math.exp(nll[:20].sum() / (20 * (CTX - 1))):.4f}")
row(f"the {n_chunks} whole chunks", f"{result['intact_perplexity']:.4f}")
row(
    "with the partial chunk",
    f"{math.exp((nll.sum() + rest_nll) / (result['n_tokens'] + rest.numel() - 1)):.4f}",
)
