"""One side of a comparison: the same calls on igl, or on the published package. Prints JSON."""

import json
import sys
import time
import types
from pathlib import Path

job = json.loads(sys.argv[1])
if job["package"]:  # its top-level __init__ needs a later Python, and its igl.nlp does not
    sys.modules["igl"] = types.ModuleType("igl")
    sys.modules["igl"].__path__ = [str(Path(job["package"], "igl"))]

import numpy as np  # noqa: E402
import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from igl.nlp import ContinueFrom, extract_activations, requirement_dimension  # noqa: E402


def clocked(times: dict, name: str, function, *args, **kwargs):
    started = time.perf_counter()
    result = function(*args, **kwargs)
    if loaded.device.type == "cuda":
        torch.cuda.synchronize()
    times[name] = time.perf_counter() - started
    return result


def pca(fit: torch.Tensor):
    if job["pca"]:  # a file, so that both sides project in the same way
        mean, axes = torch.load(job["pca"])
    else:
        mean = fit.mean(0)
        axes = torch.linalg.svd(fit - mean, full_matrices=False).Vh
    return lambda states, k: (states - mean) @ axes[:k].T @ axes[:k] + mean


@torch.no_grad()
def measure(model, ids: torch.Tensor, layer: int) -> dict:
    result: dict = {}
    acts = clocked(
        result, "extract", extract_activations, model, ids, layer=layer, n_eval_chunks=job["n_eval"]
    )
    if job["save"]:
        np.save(job["save"], acts.fit.cpu().numpy())
    if job["ks"]:
        arms = {"pca": clocked(result, "fit", pca, acts.fit)}
        head = clocked(result, "construct", ContinueFrom, model, layer)
        batches = [tuple(part.to(model.device) for part in batch) for batch in acts.eval_batches]
        report = clocked(result, "score", requirement_dimension, arms, head, batches, grid=job["ks"])
        result |= {"intact": report.intact_perplexity, "curve": report.curves["pca"]}
        if model.device.type == "cuda":
            result["peak"] = torch.cuda.max_memory_allocated() / 1e9
        if job["more"]:  # what igl alone has
            from igl.nlp import search_dimension

            fast = clocked(
                result, "fast", requirement_dimension, arms, head, batches, grid=job["ks"], precision="fast"
            )
            found = clocked(result, "search", search_dimension, arms, head, batches)
            result |= {"fast_curve": fast.curves["pca"], "required": list(found.required["pca"].values())}
        if job["plain"]:
            clocked(result, "call", lambda: [head(states).shape for states, _ in acts.eval_batches[:2]])
            clocked(
                result,
                "plain",
                requirement_dimension,
                arms,
                lambda s: head(s),
                acts.eval_batches[:2],
                grid=job["ks"][:1],
            )
    return result


loaded = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"], device_map=job["device"])
if loaded.device.type == "cuda":  # its first forward loads the kernels
    with torch.no_grad():
        loaded(torch.zeros(1, 512, dtype=torch.long, device=loaded.device))
text = Path(job["text"]).read_text(encoding="utf-8")
tokens = torch.tensor(AutoTokenizer.from_pretrained(job["model"])(text).input_ids[: job["tokens"]])
print(json.dumps({layer: measure(loaded, tokens.to(loaded.device), layer) for layer in job["layers"]}))
