"""How much of the evaluation text has its own article in the fit, over 100 seeds of the default split.

python benchmarks/split.py wiki.test.raw
"""

import re
import sys
from pathlib import Path

import numpy as np
from common import header, row
from transformers import AutoTokenizer

from igl.config.schema import DataConfig
from igl.data.chunks import split_chunks
from igl.data.tokens import TokenStream

text = Path(sys.argv[1]).read_text("utf-8")
encoding = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, return_offsets_mapping=True)
titles = [match.start() for match in re.finditer(r"\n \n = [^=].* = \n \n", "\n" + text)]
articles = np.searchsorted(titles, np.array(encoding.offset_mapping)[:, 0], "right")
positions = TokenStream(np.arange(len(articles)), None, [], "")
header(f"{len(titles)} articles; fit states", "seed 42", "mean", "largest")
for n_fit in (20_000, 200_000):
    shares = []
    for seed in range(100):
        split = split_chunks(data := DataConfig("file", seed=seed), positions)
        parts = split.evaluation, split.select_fit_examples(data, n_fit)
        shares.append(np.isin(*(articles[np.concatenate(part)] for part in parts)).mean())
    row(f"{n_fit:,}", *(f"{share:.0%}" for share in (shares[42], np.mean(shares), max(shares))))
