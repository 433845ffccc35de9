"""Output directories with synthetic curves, for testing what reads them."""

import numpy as np

from igl.curves import ChunkLosses, CurveRequest
from igl.store.hashing import hash_json
from igl.store.paths import get_cell_directory
from igl.store.records import CellRecord

KS = (32, 64, 128, 192, 256, 384, 512, 768)


def write_cell(
    out,
    *,
    model="m",
    arm="pca",
    layer=0,
    seed=42,
    ks=KS,
    requested_ks=None,
    scale=80.0,
    error=None,
    chunk_difficulty=None,
    step=None,
    tolerances=(1.05, 1.1, 1.2),
    fit_hash="fit",
    settings=None,
    columns=None,
):
    """A cell whose excess loss is `4 exp(-k / scale)` times each chunk's difficulty."""
    if chunk_difficulty is None:
        chunk_difficulty = np.random.RandomState(0).lognormal(0, 0.25, 20)
    record = CellRecord.read(get_cell_directory(out, hash_json(model, arm, layer, seed, settings)))
    labels = {"model": model, "data": "text", "arm": arm}
    ids = {f"{name}_id": hash_json(label, name == "arm" and settings) for name, label in labels.items()}
    description = {"layer": layer, "seed": seed, "width": 768, "n_layers": 6, "eval_hash": "chunks"}
    description |= {"command": f"igl sweep model={model}", "format_version": 2, "data.keep_first": 1}
    description |= labels | ids | {"data.path": None} | (settings or {}) | (columns or {})
    request = CurveRequest(list(ks if requested_ks is None else requested_ks), False, step, list(tolerances))
    attempt_id = str(len(record.attempts))
    attempt = {"request": vars(request), "submission": attempt_id, "sequence": len(record.attempts)}
    record.write_entries(descriptions={description["model"]: description}, attempts={attempt_id: attempt})
    fit = {"fit_hash": fit_hash, "arm_file": "none", "width": 768, "site": "residual", "igl_version": "0.1.0"}
    record.write_entries(fits={fit_hash: fit} if ks else {})
    intact = 511.0 * (3 + np.arange(len(chunk_difficulty)) % 3)
    for k in ks:
        excess = 511 * 4 * np.exp(-k / (scale(k) if callable(scale) else scale)) * chunk_difficulty
        sums = (intact + excess).tolist(), intact.tolist(), (1.2 * excess).tolist(), [511] * len(intact)
        record.write_point(fit_hash, k, True, ChunkLosses(*sums)._asdict() | {"top1_agreement": 0.9})
    if error:
        record.write_failure(attempt_id, error, None)
    elif ks and set(request.ks) <= set(ks):
        record.write_result(attempt_id, attempt, fit_hash)
    return record


def write_searched_cell(out):
    """A cell with the k that a search at step 8 needs for the default tolerances, and no others."""
    ks = (128, 232, 240, 248, 256, 296, 304, 352, 360, 768)
    return write_cell(out, ks=ks, requested_ks=(), step=8, chunk_difficulty=np.ones(20))
