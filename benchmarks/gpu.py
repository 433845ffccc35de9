"""igl against the published package on a GPU, with a random model of Llama-3-8B's shape.

    python benchmarks/gpu.py DIR WORK

DIR is as for `versus_published.py`. Needs an 80 GB GPU, and 25 GB in WORK.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch
from common import header, row, text_file
from sides import compared, curves, library_side, worst
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import igl.cli
import igl.results
from igl.arms import PCA, FitData, LinearMap
from igl.nlp import ContinueFrom, extract_activations, fisher_metric, requirement_dimension

KS = [128, 256, 512, 1024, 1536, 2048, 3072, 3584]
SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "eos_token_id": None,
}


def write_inputs() -> None:
    """A checkpoint in bf16, as Llama's is, and text that it wrote: on other text no k would be worse."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = LlamaConfig(**SHAPE, num_hidden_layers=arguments.layers)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        starts = torch.randint(config.vocab_size, (60, 1))
    ids = model.generate(starts, max_new_tokens=511, do_sample=True, top_k=0).flatten()
    model.save_pretrained(job["model"])
    words = Tokenizer(models.WordLevel({str(index): index for index in range(config.vocab_size)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(job["model"])
    job["text"].write_text(" ".join(map(str, ids.tolist())))
    pca = PCA().fit(FitData(extract_activations(model, ids, layer=LAYER).fit.cuda()))
    torch.save((pca.mean, pca.encoder), job["pca"])


def library() -> None:
    """The package runs in fp32 only: it raises an error on this model in bf16."""
    theirs = library_side(arguments.package, None, **job)[1]
    for name, environment, dtype in (
        ("fp32", {}, "float32"),
        ("fp32, IGL_TENSOR_CORES=0", {"IGL_TENSOR_CORES": "0"}, "float32"),
        ("bf16", {}, "bfloat16"),
    ):
        ours = library_side(None, environment, **job, dtype=dtype, more=name == "fp32")[1]
        a, b = theirs[LAYER], ours[LAYER]
        compared(f"{name}: extract_activations, 60 chunks", a["extract"], b["extract"])
        note = f"{b['peak']:.1f} GB against {a['peak']:.1f} GB; {worst(curves(ours), theirs)}"
        compared(f"{name}: requirement_dimension, 8 k", a["score"], b["score"], note)
        if "search" in b:
            compared(
                "the same with precision=fast",
                a["score"],
                b["fast"],
                worst(curves(ours, "fast_curve"), theirs),
            )
            dense = a["score"] * (SHAPE["hidden_size"] / 8 + 1) / (len(KS) + 1)
            compared("search against every eighth k (scaled)", dense, b["search"], f"k = {b['required']}")


@torch.no_grad()
def accuracy() -> None:
    """Against the model's own forward in fp64, which takes 64 GB."""
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, device_map="cuda")
    ids = torch.tensor(list(map(int, job["text"].read_text().split()[: 21 * 512])), device="cuda")
    mean, axes = torch.load(job["pca"])
    acts, pca, found = extract_activations(model, ids, layer=LAYER), LinearMap(mean, axes, axes), {}
    batches = [(states.cuda(), targets) for states, targets in acts.eval_batches]
    for setting in "01":
        os.environ["IGL_TENSOR_CORES"] = setting
        report = requirement_dimension({"pca": pca}, ContinueFrom(model, LAYER), batches, grid=[1024])
        found[setting] = report.intact_perplexity, report.curves["pca"][1024]
    del os.environ["IGL_TENSOR_CORES"]

    def own_perplexity() -> float:
        losses = [cross_entropy(model(row[None]).logits[0, :-1], row[1:]) for row in acts.eval_ids.cuda()]
        return float(torch.stack(losses).mean().exp())

    model.double()
    intact, axes, mean = own_perplexity(), axes[:1024].double(), mean.double()
    model.model.layers[LAYER].register_forward_hook(
        lambda _, __, states: (states - mean) @ axes.T @ axes + mean
    )
    expected = intact, own_perplexity()
    for setting, values in found.items():
        errors = (
            f"{abs(value / expected - 1):.1e}" for value, expected in zip(values, expected, strict=True)
        )
        row(f"IGL_TENSOR_CORES={setting} against fp64, intact and at k = 1024", "", "", "", ", ".join(errors))


def alone(work: str, function, *args: object, **kwargs: object) -> None:
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    function(*args, **kwargs)
    seconds = time.perf_counter() - started
    row(work, "", f"{seconds:.1f} s", "", f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


def fisher() -> None:
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, device_map="cuda")
    chunks = torch.randint(SHAPE["vocab_size"], (10, 512))
    alone("fisher_metric at layer 0, 10 chunks", fisher_metric, model, chunks, layer=0)


def sweep() -> None:
    out = tempfile.mkdtemp(prefix="sweep-", dir=work)
    settings = [f'model.name="{job["model"]}"', *text_file(job["text"]), f'out="{out}"', f"layer={LAYER}"]

    def quietly() -> None:
        with redirect_stdout(sys.stderr):
            if igl.cli.main(["sweep", *settings, "arm=pca,fisher,chart,autoencoder"]):
                sys.exit("the sweep failed")

    alone("cold sweep of four arms, each fitted on 40 chunks", quietly)
    for arm, rows in igl.results.load(out).groupby("arm"):
        note = f"fit {rows['fit_seconds'].iloc[0]:.1f} s; {len(rows)} k"
        row(f"its {arm} cell: full evaluations", "", f"{rows['seconds'].sum():.1f} s", "", note)


PARTS = {"library": library, "accuracy": accuracy, "fisher": fisher, "sweep": sweep}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("package", help="the directory that the package was installed in")
parser.add_argument("work", type=Path, help="a directory for the model, which later runs reuse")
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
arguments = parser.parse_args()
LAYER = arguments.layers // 2 - 1
work = arguments.work.absolute()
job = {"model": work / "model", "text": work / "text.txt", "pca": work / "pca.pt"}
job |= {"layers": [LAYER], "ks": KS, "device": "cuda"}
if not job["pca"].exists():
    write_inputs()
print(torch.cuda.get_device_name())
header("work", "package", "igl", "ratio", "notes")
for part in arguments.only:
    gc.collect()
    torch.cuda.empty_cache()
    PARTS[part]()
