"""`igl.measure`, against `igl sweep` on the same model and text."""

import copy
import inspect
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import model_factory
import nbclient
import nbformat
import numpy as np
import pandas as pd
import peft
import pytest
import torch
from helpers import quote_override
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.activations import GELUActivation

import igl
import igl.arms
import igl.nlp
import igl.results
import igl.sweep
from igl.arms import Arm, Fisher, FittedArm
from igl.results.columns import POINT, is_derived

SMALL = {"data": {"ctx": 128, "n_eval_chunks": 4, "n_fit": 600}, "grid": {"ks": [8, 32]}, "layers": 1}


def assert_same_result_columns(actual, expected):
    names = ["layer", "arm", "seed", "site", "status", "width", "n_fit", "eval_hash", *POINT]
    names = [name for name in (*names, *filter(is_derived, expected.columns)) if name != "seconds"]
    pd.testing.assert_frame_equal(actual[names], expected[names], rtol=1e-5, atol=1e-7)


@pytest.fixture
def model(model_directory):
    return AutoModelForCausalLM.from_pretrained(model_directory)


@pytest.fixture
def text(corpus):
    return corpus.read_text("utf-8")


def test_loaded_distilgpt2_equals_the_sweep(cli):
    cli.model, cli.corpus = "distilbert/distilgpt2", cli.directory / "text.txt"
    cli.corpus.write_text(text := topics["specialnames"], "utf-8")
    expected = cli.run("data.ctx=32", "data.n_fit=1000", "layer=4,5", "grid=search", "grid.step=64")
    data = {"ctx": 32, "n_eval_chunks": 4, "n_fit": 1000}
    loaded = AutoModelForCausalLM.from_pretrained(cli.model)
    table = igl.measure(loaded, text, layers=[4, -1], data=data, grid={"step": 64})
    assert_same_result_columns(table, expected)
    assert set(table["model"]) == {"distilgpt2"} and table["required_1.10_low"].notna().all()


def test_every_form_of_model_and_text_gives_the_same_table(cli, model, text):
    tokenizer, lines = AutoTokenizer.from_pretrained(cli.model), text.split("\n")
    expected, encoding = cli.run(), tokenizer(text, return_tensors="pt")
    ids, by_line = encoding.input_ids, SMALL | {"data": SMALL["data"] | {"separator": "\n"}}
    for form in (
        text,
        "\ufeff" + text.replace("\n", "\r\n"),
        cli.corpus,
        encoding,
        ids,
        ids[0],
        ids.tolist(),
    ):
        assert_same_result_columns(igl.measure(model, form, **SMALL), expected)
    frame = pd.DataFrame({"id": 1, "text": lines})
    for rows in (lines, iter(lines), frame, frame["text"], datasets.Dataset.from_pandas(frame)):
        assert_same_result_columns(igl.measure(model, rows, tokenizer=tokenizer, **by_line), expected)
    for name in (str(cli.model), cli.model, {"name": str(cli.model)}):
        assert_same_result_columns(igl.measure(name, ids[0].numpy().astype(np.uint16), **SMALL), expected)


def test_plural_arguments_and_settings_are_swept(cli, model, text):
    overrides = ("arm=pca,fisher", "arm.damping=0.5", "seed=0,1", "layer=0,3", "kl_budgets=[0.5]")
    settings = SMALL | {"layers": np.array([0, 3]), "seeds": range(2), "kl_budgets": [0.5]}
    expected = cli.run(*overrides)
    for arms in (
        {"arms": ["pca", Fisher(damping=0.5)]},
        {"arms": ["pca", "fisher"], "arm": {"damping": 0.5}},
    ):
        assert_same_result_columns(table := igl.measure(model, text, **settings, **arms), expected)
    assert igl.arms.load(table.iloc[0]).encode(torch.zeros(2, 64), 8).shape == (2, 8)


@torch.no_grad()
def test_residual_site_is_before_the_final_norm(model, text, tmp_path):
    settings = SMALL | {"layers": [2, 3], "sites": ["residual", "hidden_states"], "out": tmp_path}
    table = igl.measure(model, text, **settings).query("k == 8")
    assert table[["layer", "site"]].to_numpy().tolist() == [
        [2, "residual"],
        [3, "residual"],
        [3, "head_input"],
    ]
    row = table.iloc[1]
    arm, ids = (
        igl.arms.load(row),
        torch.from_numpy(np.load(tmp_path / "chunks" / f"{row.eval_hash}.npy")).long(),
    )
    model.model.layers[3].register_forward_hook(
        lambda _m, _a, states: torch.stack([torch.cat([s[:1], arm(s[1:], 8)]) for s in states])
    )
    assert row.perplexity == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-5)


def add_adapter(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: m.bfloat16(), add_adapter, lambda m: add_adapter(m.bfloat16())]
)
def test_model_is_measured_as_it_is_and_left_unchanged(model, text, wrap, tmp_path):
    model = wrap(model).train()

    def read_state():
        modules = [(n, m.training, sorted(vars(m)), len(m._forward_hooks)) for n, m in model.named_modules()]
        weights = [(p.data_ptr(), p.dtype, p.requires_grad, p.grad) for p in model.parameters()]
        return modules, weights, model.config.to_json_string(), torch.get_rng_state().tolist()

    before, weights = read_state(), copy.deepcopy(model.state_dict())
    arms = ["pca", "fisher", igl.arms.Autoencoder(steps=2, finetune_steps=1, hidden=8)]
    row = igl.measure(model, text, arms=arms, arm={"n_fit": 600}, out=tmp_path, **SMALL).iloc[0]
    assert read_state() == before
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    ids = torch.from_numpy(np.load(tmp_path / "chunks" / f"{row.eval_hash}.npy")).long()
    with torch.no_grad():
        expected = model.eval()(ids, labels=ids).loss.exp().item()
    assert row.intact_perplexity == pytest.approx(
        expected, rel=1e-5 if model.dtype == torch.float32 else 3e-3
    )


def test_no_weight_is_copied():
    """The peak of the process, against a model whose weights are most of its memory."""
    script = """
import resource, torch, transformers, igl, igl.results, igl.sweep.stages.measure
sizes = dict(hidden_size=512, intermediate_size=16384, num_hidden_layers=4, vocab_size=200000)
config = transformers.LlamaConfig(**sizes)
model = transformers.LlamaForCausalLM(config)
before = resource.getrusage(0).ru_maxrss
data = dict(ctx=16, n_eval_chunks=2, n_fit=600)
igl.measure(model, list(range(3000)), layers=1, data=data, grid={"ks": [8]})
print((resource.getrusage(0).ru_maxrss - before) * 1024 / model.lm_head.weight.nbytes)
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 0.7


def test_out_resumes_and_is_keyed_by_what_decides_the_output(model, text, tmp_path):
    model = add_adapter(model)

    def measure_cell():
        row = igl.measure(model, text, out=tmp_path, **SMALL).iloc[0]
        return row.cell, row.seconds, row.perplexity

    results = [measure_cell()]
    assert measure_cell() == results[0]
    with model.disable_adapter():
        results.append(measure_cell())
    with igl.nlp.patched(model, 0, model_factory.truncate, 32):
        results.append(measure_cell())
    assert measure_cell() == results[0]
    model.base_model.model.model.norm.weight.data *= 2
    results.append(measure_cell())
    assert len({cell for cell, *_ in results}) == len({value for *_, value in results}) == 4
    assert igl.results.load(tmp_path)["model"].nunique() == 4


def test_changed_tensor_or_function_attribute_makes_a_new_cell(model, text, tmp_path):
    mlp, rows = model.model.layers[2].mlp, []
    mlp.act_fn = GELUActivation()
    for function in (torch.relu, torch.tanh, lambda x: x, lambda x: -x):
        mlp.act_fn.act = function
        rows.append(igl.measure(model, text, out=tmp_path, **SMALL).iloc[0])
    mlp.act_fn = torch.nn.PReLU()
    del mlp.act_fn.weight
    for slope in (0.1, 0.9, 0.9):
        mlp.act_fn.weight = torch.tensor([slope])
        rows.append(igl.measure(model, text, out=tmp_path, **SMALL).iloc[0])
    assert len({row.cell for row in rows}) == len({row.intact_perplexity for row in rows}) == 6


def test_identical_model_returns_only_its_own_rows(model, text, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    for name in ("first", "second"):
        model.config.name_or_path = name
        table = igl.measure(model, text, tokenizer=tokenizer, out=tmp_path, **SMALL)
        assert list(table["model"]) == [name] * 2


def test_settings_take_single_values_ranges_and_arrays(model, text):
    expected = igl.measure(model, text, **SMALL, tolerances=[1.1])
    for ks in (range(8, 33, 24), np.array([8, 32])):
        options = SMALL | {"grid": {"ks": ks}, "tolerances": 1.1, "tokenizer": model.name_or_path}
        assert_same_result_columns(igl.measure(model, text, **options), expected)


@dataclass
class Truncation(FittedArm):
    scale: float

    def encode(self, states, k):
        return states[:, :k] * self.scale

    def decode(self, z):
        return torch.nn.functional.pad(z, (0, 64 - z.shape[1]))


class Truncating(Arm):
    def __init__(self, scale):
        self.scale = scale

    def fit(self, data):
        return Truncation(1 / self.scale)


def test_arm_instances_are_used_as_they_are(model, text, tmp_path):
    table = igl.measure(
        model, text, arms=[Truncating(1), Truncating(2), Truncating(0)], out=tmp_path, **SMALL
    )
    assert table["arm"].nunique() == 3 and table.query("k == 8")["perplexity"].nunique() == 2
    assert "ZeroDivisionError" in table.query("status == 'failed'")["error"].item()
    with pytest.raises(igl.IGLError, match="ZeroDivisionError"):
        igl.measure(model, text, arms=Truncating(0), **SMALL)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"text": __file__}, "pathlib.Path"),
        ({"text": None}, "pathlib.Path"),
        ({"text": "short"}, "too little text"),
        ({"text": []}, "too little text"),
        ({"text": b"bytes"}, "not a bytes"),
        ({"text": [1.5, 2.5]}, "float"),
        ({"text": np.zeros((4, 500), int)}, "shape"),
        ({"text": [{"body": "a"}]}, "data.column"),
        ({"text": [9999] * 2000}, "vocabulary"),
        ({"text": Path("nowhere.txt")}, "no file matches"),
        ({"text": [Path("a.txt")]}, "glob"),
        ({"data": {"path": "a.txt"}}, "argument text"),
        ({"model.revision": "step1000"}, "no effect"),
        ({"model": 5}, "loaded"),
        ({"model": torch.nn.Linear(2, 2)}, "causal language model"),
        ({"model": model_factory.build("llama")}, "tokenizer="),
        ({"layer": 1}, "layers="),
        ({"layers": []}, "layers is empty"),
        ({"layers": 9}, "4 blocks"),
        ({"sites": "everywhere"}, "site"),
        ({"arms": "pcaa"}, "pca, random"),
        ({"arms": Fisher}, "instance"),
        ({"arm": "fisher"}, "arms="),
        ({"arm": {"damping": 1}}, "damping"),
        ({"data": {"ctxx": 3}}, "data.ctxx"),
        ({"tolerance": 1.1}, "tolerance"),
    ],
)
def test_invalid_argument_is_refused(model, text, arguments, cause):
    with pytest.raises(igl.IGLConfigError, match=cause):
        igl.measure(**{"model": model, "text": text, **SMALL, **arguments})


def test_progress_bar_is_one_widget_in_jupyter(model_directory, corpus):
    source = f"""
import igl, pathlib
len(igl.measure({str(model_directory)!r}, pathlib.Path({str(corpus)!r}), **{SMALL | {"layers": "all"}}))
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    nbclient.NotebookClient(notebook, kernel_name="python3").execute()
    widget, result = notebook.cells[0].outputs
    assert (
        "application/vnd.jupyter.widget-view+json" in widget["data"] and result["data"]["text/plain"] == "8"
    )
    states = [model["state"] for model in next(iter(notebook.metadata.widgets.values()))["state"].values()]
    assert any(state.get("bar_style") == "success" for state in states) and "4/4" in str(states)


def test_sweep_run_takes_preset_names(cli):
    data = {"data": "file", "data.path": str(cli.corpus), "data.ctx": 128, "data.n_eval_chunks": 4}
    config = data | {
        "model.name": str(cli.model),
        "data.n_fit": 600,
        "arm": "fisher",
        "grid": "list",
        "layer": 1,
    }
    table = igl.sweep.run(config, cli.directory / "python")
    assert_same_result_columns(table, cli.run("arm=fisher", "grid=list", quote_override("out", cli.out)))
    with pytest.raises(igl.IGLConfigError, match="distilgpt2, gpt2"):
        igl.sweep.run({"model": "org/name"}, cli.out)


@pytest.mark.parametrize("module", [igl, igl.nlp, igl.arms, igl.results, igl.sweep], ids=lambda m: m.__name__)
def test_public_docstrings_name_their_arguments(module):
    for name in getattr(module, "__all__", ["run"]):
        if inspect.isfunction(value := getattr(module, name)) or inspect.isclass(value):
            assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name
        if inspect.isfunction(value) and "same arguments" not in value.__doc__:
            assert [p for p in inspect.signature(value).parameters if p not in value.__doc__] == [], name
