"""Every name that the docs of release 0.1.0 show, called with the parameter names that they show.

The docs change; this file does not, unless the changelog gives the upgrade step.
"""

import inspect
import sys
from dataclasses import dataclass, fields
from importlib import import_module

import matplotlib
import model_factory
import pandas as pd
import pytest
import torch
import yaml
from helpers import quote_override
from matplotlib.figure import Figure
from model_factory import compute_hooked_perplexity, run_hooked_forward, sample_tokens, truncate
from released import PROJECT

import igl
import igl.arms
import igl.sweep
from igl.arms import PCA, Arm, Autoencoder, Chart, Fisher, FitData, FittedArm, Random
from igl.kernels import matmul, tensor_cores
from igl.nlp import (
    ActivationSet,
    ChunkKL,
    ContinueFrom,
    HeadClosure,
    RequirementReport,
    extract_activations,
    fisher_metric,
    patched,
    requirement_dimension,
    resolve_head,
    search_dimension,
)
from igl.results import compare, load, plot_curves, plot_depth, plot_heatmap, required

SCORING = "tolerances=(1.05, 1.10, 1.20), keep_first=0, precision='exact', input_ids=None"
TRAINING = (
    "damping=0.1, finetune_steps=0, batch_size=1024, learning_rate=0.003, weight_decay=0.5, patience=4, "
    "encoder_hidden=128"
)
SIGNATURES = {
    "igl.nlp.extract_activations": (
        "model, input_ids, *, layer, ctx=512, n_eval_chunks=20, n_fit=20000, seed=42, keep_first=0"
    ),
    "igl.nlp.ContinueFrom": "model, layer, *, probe_tokens=16, atol=0.01",
    "igl.nlp.resolve_head": "model, *, probe_tokens=8, atol=0.01",
    "igl.nlp.requirement_dimension": f"projectors, head, batches, *, grid, {SCORING}",
    "igl.nlp.search_dimension": f"projectors, head, batches, *, step=8, {SCORING}",
    "igl.nlp.patched": "model, layer, projector, k, keep_first=0",
    "igl.nlp.fisher_metric": "model, chunks, *, layer, seed=42, keep_first=0",
    "igl.nlp.ChunkKL": "model, chunks, *, layer, keep_first=0",
    "igl.nlp.require_transformers": "",
    "igl.arms.Fisher": "*, damping=0.1",
    "igl.arms.Autoencoder": f"*, {TRAINING}, steps=1500, hidden=0",
    "igl.arms.Chart": f"*, {TRAINING}, steps=1000, kernel='gaussian', anchors=0, readout_states=32768",
    "igl.arms.save": "arm, path",
    "igl.results.plot_curves": "table, ax=None, *, tolerances=None",
    "igl.results.plot_depth": "table, ax=None, *, tolerance=None, kl=None, relative=False",
    "igl.results.plot_heatmap": "table, ax=None",
    "igl.sweep.run": "config, out",
}
RESOURCES = dict.fromkeys(
    ("partition", "account", "qos", "constraint", "exclude", "comment", "cpus_per_task", "mem_gb"),
) | {"gpus_per_node": None, "gres": None, "setup": None, "additional_parameters": {}}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_accepts_documented_parameters(name):
    """Further parameters are allowed if they have defaults."""
    module, _, attribute = name.rpartition(".")
    actual = inspect.signature(getattr(import_module(module), attribute)).parameters
    expected = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    for index, parameter in enumerate(expected.values()):
        assert actual[parameter.name].default == parameter.default
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert (list(actual)[index], actual[parameter.name].kind) == (parameter.name, parameter.kind)
        else:
            assert actual[parameter.name].kind is not parameter.POSITIONAL_ONLY
    assert [
        key for key in actual.keys() - expected.keys() if actual[key].default is inspect.Parameter.empty
    ] == []


@pytest.fixture(scope="module")
def model():
    return model_factory.build("llama")


@pytest.fixture(scope="module")
def activations(model):
    return extract_activations(
        model=model,
        input_ids=sample_tokens(320),
        layer=1,
        ctx=32,
        n_eval_chunks=2,
        n_fit=200,
        seed=0,
        keep_first=1,
    )


def test_errors_share_a_base_class(model, monkeypatch):
    assert issubclass(igl.IGLConfigError, igl.IGLError) and issubclass(igl.IGLDependencyError, igl.IGLError)
    with pytest.raises(igl.IGLConfigError):
        ContinueFrom(model, layer=-1)
    igl.nlp.require_transformers()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(igl.IGLDependencyError):
        igl.nlp.require_transformers()


def test_activation_set_fields(activations):
    assert isinstance(activations, ActivationSet) and (activations.layer, activations.ctx) == (1, 32)
    assert activations.fit.shape == (200, 64)
    assert [(states.shape, targets.shape) for states, targets in activations.eval_batches] == [
        ((31, 64), (31,))
    ] * 2
    assert (activations.eval_ids.shape, activations.fit_ids.shape) == ((2, 32), (8, 32))


def test_heads(model):
    ids = sample_tokens(32)
    states, logits = run_hooked_forward(model, ids, 1)
    head = ContinueFrom(model=model, layer=1, probe_tokens=16, atol=0.01)
    assert (head.layer, head.n_blocks, head.needs_ids) == (1, 4, False)
    for actual in (head(states=states), head(states, ids)):
        torch.testing.assert_close(actual, logits, atol=1e-4, rtol=0)
    closure = resolve_head(model=model, probe_tokens=8, atol=0.01)
    assert isinstance(closure, HeadClosure)
    assert {"post_norm", "lm_head", "norm"} <= {field.name for field in fields(closure)}
    assert closure.post_norm and closure.norm is None
    torch.testing.assert_close(closure(run_hooked_forward(model, ids, 3)[0]), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("function", "grid_option"), [(requirement_dimension, {"grid": [8, 64]}), (search_dimension, {"step": 8})]
)
def test_required_dimension(model, activations, function, grid_option):
    projector: igl.nlp.Projector = truncate
    report = function(
        projectors={"truncate": projector},
        head=ContinueFrom(model, 1),
        batches=activations.eval_batches,
        tolerances=[1.1],
        keep_first=0,
        precision="exact",
        input_ids=activations.eval_ids,
        **grid_option,
    )
    assert isinstance(report, RequirementReport) and report.precision_error is None
    assert report.intact_perplexity == pytest.approx(
        compute_hooked_perplexity(model, activations.eval_ids, 1), 1e-5
    )
    passing = [k for k, value in report.curves["truncate"].items() if value <= 1.1 * report.intact_perplexity]
    assert report.required == {"truncate": {1.1: min(passing)}}


def test_patched(model):
    ids = sample_tokens(32)
    expected = run_hooked_forward(model, ids, 1, lambda states: truncate(states, 8))[1]
    with torch.no_grad(), patched(model=model, layer=1, projector=truncate, k=8, keep_first=0):
        torch.testing.assert_close(model(ids[None]).logits[0], expected, atol=1e-4, rtol=0)


@dataclass
class MemoryCheckpoint:
    tensors: dict | None = None

    def save(self, tensors):
        self.tensors = tensors

    def load(self):
        return self.tensors


@pytest.mark.parametrize(
    "arm",
    [
        *(PCA(), Random(), Fisher(damping=0.5), Autoencoder(steps=4, hidden=8)),
        *(Chart(steps=4, anchors=8, kernel=kernel) for kernel in ("gaussian", "laplacian", "cauchy")),
    ],
    ids=lambda arm: type(arm).__name__,
)
def test_arms(model, activations, arm, tmp_path):
    chunks = activations.fit_ids
    kl = ChunkKL(model=model, chunks=chunks, layer=1, keep_first=0)
    assert float(kl(index=0, rebuild=lambda states: states)) == pytest.approx(0, abs=1e-5)
    data = FitData(
        states=activations.fit[:180],
        metric=fisher_metric(model=model, chunks=chunks, layer=1, seed=42, keep_first=0),
        held_out=activations.fit[180:],
        kl=kl,
        held_out_kl=kl,
        seed=0,
        checkpoint=MemoryCheckpoint(),
    )
    assert FitData(data.states, data.metric).metric is data.metric
    fitted = arm.fit(data=data)
    assert isinstance(arm, Arm) and isinstance(fitted, FittedArm)
    assert set(arm.needs) <= {"metric", "held_out", "kl"}
    igl.arms.save(arm=fitted, path=tmp_path / "arm.safetensors")
    loaded, states = igl.arms.load(tmp_path / "arm.safetensors"), activations.fit[:5]
    code = loaded.encode(states=states, k=8)
    assert code.shape == (5, 8)
    torch.testing.assert_close(loaded.decode(z=code), fitted(states=states, k=8))


def test_user_arm_receives_documented_fit_data(cli, write_user_arm):
    source = """
from igl.arms import PCA, Arm

class Inspecting(Arm):
    needs = ("metric", "held_out", "kl")

    def fit(self, data):
        assert data.seed == 5 and data.metric.shape == (64, 64)
        assert len(data.states) + len(data.held_out) == 700
        assert data.checkpoint.load() is None
        data.checkpoint.save(tensors={"metric": data.metric})
        assert data.checkpoint.load()["metric"].cpu().equal(data.metric.cpu())
        for kl in (data.kl, data.held_out_kl):
            assert kl(index=len(kl) - 1, rebuild=lambda states: states.flip(1)) > 0
        return PCA().fit(data)
"""
    overrides = write_user_arm("inspecting", "_target_: inspecting.Inspecting\nn_fit: 700", source)
    table = cli.run(*overrides, "seed=5")
    assert table["status"].tolist() == ["done", "done"]
    assert igl.arms.load(table.iloc[0]).encode(torch.zeros(5, 64), k=8).shape == (5, 8)


def test_sweep_run(model_directory, corpus, tmp_path):
    config = {
        "model": {"name": str(model_directory)},
        "data": {"kind": "file", "path": str(corpus), "ctx": 32, "n_eval_chunks": 4, "n_fit": 200},
        "arm": {"_target_": "igl.arms.Fisher"},
        "layer": 2,
    }
    table = igl.sweep.run(config=config, out=tmp_path)
    assert table[["layer", "arm", "status"]].drop_duplicates().to_numpy().tolist() == [[2, "fisher", "done"]]
    pd.testing.assert_frame_equal(table, load(tmp_path))


@pytest.fixture(scope="module")
def table():
    return load(PROJECT / "out", PROJECT / "out" / "results.parquet")


def test_required(table):
    cells = required(table=table, tolerance=1.10)
    pd.testing.assert_frame_equal(cells, required(table))
    searched = cells[cells["search_step"] == 1].iloc[0]
    assert searched[["layer", "arm", "required", "largest_failing", "confirmed"]].tolist() == [
        1,
        "pca",
        7,
        6,
        True,
    ]
    assert searched["required_low"] <= searched["interpolated"] <= searched["required_high"]
    assert required(table=table, kl=0.1)["required"].notna().any()


def test_compare(table):
    for budget in ({"tolerance": 1.10}, {"kl": 0.1}):
        factors = compare(table=table, a="random", b="fisher", **budget)
        assert factors[["layer", "factor", "factor_low", "factor_high"]].shape == (1, 4)
    ratios = compare(table, "random", "fisher", 1.10, per_k=True)
    first, second = (table.loc[table["arm"] == arm, "perplexity"].to_numpy() for arm in ("random", "fisher"))
    assert ratios["ratio"].tolist() == pytest.approx(first / second)


@pytest.mark.parametrize(
    ("plot", "options"),
    [
        (plot_curves, {"tolerances": [1.1]}),
        (plot_depth, {"tolerance": 1.1, "relative": True}),
        (plot_depth, {"kl": 0.1}),
        (plot_heatmap, {}),
    ],
)
def test_plots_return_their_axes(table, plot, options):
    matplotlib.use("Agg")
    axes = Figure().subplots()
    assert plot(table=table.query("layer != 1"), ax=axes, **options) is axes and axes.has_data()


def compose_config(cli, *overrides, package="job"):
    result = cli.invoke("sweep", *overrides, "--cfg", package)
    assert result.status == 0, result.text
    return yaml.safe_load(result.text)


def assert_contains(actual, expected):
    assert {key: actual[key] for key in expected} == expected


def test_settings_and_defaults(cli):
    config = compose_config(cli)
    assert_contains(config, {"layer": "all", "tolerances": [1.05, 1.1, 1.2], "kl_budgets": [], "seed": 42})
    assert_contains(
        config, {"precision": "exact", "out": "outputs/default", "cache": "${out}/cache", "dry_run": False}
    )
    assert_contains(config["grid"], {"kind": "search", "step": 8, "ks": None})
    assert_contains(
        config["model"],
        {"name": "distilbert/distilgpt2", "dtype": "float32", "device": "auto", "trust_remote_code": False}
        | dict.fromkeys(("revision", "device_map", "max_memory", "attention")),
    )
    assert_contains(
        config["data"],
        {"kind": "pydoc", "split": "test", "column": "text", "quoted": True, "separator": "\n\n"}
        | {"skip_empty": True, "max_chars": 16_000_000, "ctx": 512, "n_eval_chunks": 20, "n_fit": 20000}
        | {"shuffle": True, "seed": 42, "keep_first": 1}
        | dict.fromkeys(("path", "name", "config", "revision", "fit_path", "delimiter", "max_chunks")),
    )


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model=distilgpt2", {"name": "distilbert/distilgpt2"}),
        ("model=gpt2", {"name": "openai-community/gpt2"}),
        ("model=pythia-70m", {"name": "EleutherAI/pythia-70m"}),
        ("model=pythia-160m", {"name": "EleutherAI/pythia-160m"}),
        ("model=smollm2-135m", {"name": "HuggingFaceTB/SmolLM2-135M"}),
        ("model=llama-3-8b", {"name": "meta-llama/Meta-Llama-3-8B"}),
        *((f"data={kind}", {"kind": kind}) for kind in ("pydoc", "file", "hub")),
        ("data=wikitext2", {"kind": "hub", "config": "wikitext-2-raw-v1", "skip_empty": False}),
        *((f"grid={kind}", {"kind": kind}) for kind in ("search", "list")),
        ("arm=pca", {"_target_": "igl.arms.PCA"}),
        ("arm=random", {"_target_": "igl.arms.Random"}),
        ("arm=fisher", {"_target_": "igl.arms.Fisher", "damping": 0.1}),
        ("arm=autoencoder", {"_target_": "igl.arms.Autoencoder", "n_fit": 200_000, "steps": 1500}),
        ("arm=chart", {"_target_": "igl.arms.Chart", "n_fit": 200_000, "steps": 1000}),
    ],
)
def test_presets(cli, override, expected):
    assert_contains(compose_config(cli, override)[override.partition("=")[0]], expected)


def test_launchers(cli):
    local, slurm, cpu, gpu = (
        compose_config(cli, f"hydra/launcher={name}", package="hydra")["hydra"]["launcher"]
        for name in ("local", "slurm", "slurm_cpu", "slurm_gpu")
    )
    assert local["workers"] is None
    assert_contains(slurm, RESOURCES | {"timeout_min": 60, "array_parallelism": 256, "cells_per_job": 1})
    assert_contains(slurm, {"max_num_timeout": 3, "max_requeues": 20, "name": "igl", "detach": False})
    assert all({*RESOURCES, "timeout_min"} <= slurm[job].keys() for job in ("prepare", "collect"))
    assert_contains(cpu, {"cpus_per_task": 8, "mem_gb": 24, "timeout_min": 240})
    assert_contains(gpu, {"gpus_per_node": 1, "cpus_per_task": 8, "mem_gb": 64, "timeout_min": 120})


@pytest.mark.parametrize("is_enabled", [False, True])
def test_environment_variables_select_kernels(is_enabled, monkeypatch):
    for name in ("IGL_ONEDNN", "IGL_TENSOR_CORES"):
        monkeypatch.setenv(name, str(int(is_enabled)))
    monkeypatch.setattr(tensor_cores, "is_available", lambda device: True)
    has_onednn = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    assert matmul.is_onednn_enabled.__wrapped__() == (is_enabled and has_onednn)
    assert tensor_cores.get_bf16_speedup(torch.device("cpu")) == (torch.inf if is_enabled else 0)


def test_commands(cli):
    cli.run()
    cli.run("layer=2", quote_override("out", other := cli.directory / "other"))
    for command, expected in (
        (("--help",), "sweep"),
        (("sweep", "--help"), "n_eval_chunks"),
        (("status", cli.out), "1 done"),
        (("cancel", cli.out), "Cancelled 0 jobs"),
        (("collect", cli.out, other), "2 done"),
        (("collect", cli.out, other, "--output", cli.directory / "all.parquet"), "2 done"),
        (("report", cli.out, "--tolerance", "1.2"), "report.html"),
    ):
        result = cli.invoke(*command)
        assert result.status == 0 and expected in result.text, result.text
    assert load(cli.out / "merged.parquet")["layer"].tolist() == [1, 1, 2, 2]
    assert load(cli.directory / "all.parquet")["layer"].tolist() == [1, 1, 2, 2]
    assert {path.suffix for path in (cli.out / "figures").iterdir()} == {".png", ".pdf"}
