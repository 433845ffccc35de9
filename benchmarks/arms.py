"""PCA's required k over each arm's, with PCA given as many states. Run it again to go on after a stop.

python benchmarks/arms.py OUT wiki.test.raw [model=pythia-70m layer=0,3 data.fit_path=wiki.valid.raw ...]
"""

import json
import sys
from pathlib import Path

import numpy as np
from common import header, row, sweep, text_file

from igl.results import load, required

out, text, overrides = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
settings = {
    "arm": "pca,fisher,chart,autoencoder",
    "data.n_fit": 200_000,
    "tolerances": [1.1],
    "kl_budgets": [0.1],
}
settings |= dict(override.split("=", 1) for override in overrides)
sweep(out, *text_file(text), *(f"{key}={value}" for key, value in settings.items()))
table = load(out)
seconds = table.groupby("cell").agg(arm=("arm", "first"), fit=("fit_seconds", "first"), ks=("seconds", "sum"))
budgets = [(f"ratio {value:.2f}", {"tolerance": value}) for value in json.loads(str(settings["tolerances"]))]
budgets += [(f"KL {value}", {"kl": value}) for value in json.loads(str(settings["kl_budgets"]))]
for budget, options in budgets:
    cells = required(table, **options)
    ks = cells.pivot(index="arm", columns="layer", values="required").astype(float)
    header(f"required k at {budget}", *(f"layer {layer}" for layer in ks), "PCA's over it", "fit", "search")
    for arm, own in ks.iterrows():
        factor = np.exp(np.log(ks.loc["pca"] / own).mean(skipna=False))
        spent = seconds.loc[seconds["arm"] == arm, ["fit", "ks"]].mean()
        row(arm, *(f"{k:.0f}" for k in own), f"{factor:.2f}×", *(f"{value:.0f} s" for value in spent))
