"""`igl sweep` on one machine."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import model_factory
import numpy as np
import pandas as pd
import peft
import pytest
import torch
from helpers import FAULTY_ARM, IGL, assert_same_results, quote_override, save_model, wait_until
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import igl.arms
import igl.sweep
from igl.models import loading
from igl.nlp import ContinueFrom, extract_activations, patched, requirement_dimension
from igl.store.records import read_records
from igl.sweep.planning.compose import resolve_settings
from igl.sweep.planning.planner import create_plan
from igl.sweep.runners.progress import Progress

IN_ORDER = ("data.shuffle=false", "data.keep_first=0", "data.max_chunks=all")


def read_chunks(out, row):
    return torch.from_numpy(np.load(out / "chunks" / f"{row.eval_hash}.npy")).long()


def read_computed_state(cli):
    """Values that change if a point or a fit is computed again."""
    points = {
        (r.key, key): point["seconds"] for r in read_records(cli.out) for key, point in r.points.items()
    }
    return points | cli.get_mtimes("*.safetensors")


def test_a_sweep_equals_the_library_with_an_svd(cli, model_directory, corpus):
    table = cli.run(*IN_ORDER, "layer=all", "grid.ks=[8,32,64]").set_index(["layer", "k"])
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    ids = AutoTokenizer.from_pretrained(model_directory)(corpus.read_text(encoding="utf-8")).input_ids
    for layer in range(4):
        acts = extract_activations(model, ids, layer=layer, ctx=128, n_eval_chunks=4, n_fit=600)
        arms = {"pca": model_factory.fit_svd_projector(acts.fit)}
        report = requirement_dimension(arms, ContinueFrom(model, layer), acts.eval_batches, grid=[8, 32, 64])
        assert table.loc[layer, "perplexity"].to_dict() == pytest.approx(report.curves["pca"], rel=1e-5)
        assert table.loc[(layer, 64), "required_1.05"] == report.required["pca"][1.05]
        assert table.loc[(layer, 64), "ratio"] == pytest.approx(1, abs=1e-5)
    assert list(table["site"].groupby("layer").first()) == ["residual"] * 3 + ["head_input"]


@pytest.mark.parametrize("name", model_factory.EXACT)
def test_every_family_and_column_against_full_logits(cli, corpus, name):
    directory = save_model(model_factory.build(name), cli.directory / name, corpus)
    model = AutoModelForCausalLM.from_pretrained(directory)
    for row in cli.run(
        quote_override("model.name", directory), "layer=all", "grid.ks=[24]", "data.n_eval_chunks=2"
    ).itertuples():
        arm, chunks = igl.arms.load(row), read_chunks(cli.out, row)
        states, intact = map(
            torch.stack,
            zip(*(model_factory.run_hooked_forward(model, ids, row.layer) for ids in chunks), strict=True),
        )
        logits = torch.stack(
            [
                model_factory.run_hooked_forward(
                    model, ids, row.layer, lambda s, a=arm: torch.cat([s[:1], a(s[1:], 24)])
                )[1]
                for ids in chunks
            ]
        )
        log_p, log_q = (x[:, :-1].double().log_softmax(-1) for x in (intact, logits))
        nll = -log_q.gather(2, chunks[:, 1:, None])[..., 0]
        rows = states[:, 1:-1].flatten(0, 1)
        assert row.perplexity == pytest.approx(nll.mean().exp().item(), rel=1e-5)
        assert row.chunk_nll == pytest.approx(nll.sum(1).numpy(), rel=1e-5)
        assert row.intact_perplexity == pytest.approx(
            model_factory.compute_hooked_perplexity(model, chunks, 0), rel=1e-5
        )
        assert row.kl == pytest.approx((log_p.exp() * (log_p - log_q)).sum(-1).mean().item(), abs=2e-5)
        assert row.top1_agreement == pytest.approx(
            (log_p.argmax(-1) == log_q.argmax(-1)).double().mean().item()
        )
        lost = (arm(rows, 24) - rows).square().sum() / (rows - rows.mean(0)).square().sum()
        assert row.explained_variance == pytest.approx(1 - lost.item(), abs=1e-4)


def test_patched_reproduces_the_table(cli, model_directory):
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    for _, row in cli.run("layer=0,-1", "arm=pca,random,fisher").iterrows():
        chunks = read_chunks(cli.out, row)
        with patched(model, row.layer, igl.arms.load(row), row.k, keep_first=1):
            assert model(chunks, labels=chunks).loss.exp().item() == pytest.approx(row.perplexity, rel=1e-5)


def test_the_model_loads_once_and_only_new_k_are_computed(cli, monkeypatch):
    loads, load = [], loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda *args: loads.append(1) or load(*args))
    cli.run("layer=all", "arm=pca,random")
    first = read_computed_state(cli)
    table = cli.run("layer=all", "arm=pca,random", "tolerances=[1.005,3]")
    assert len(loads) == 1 and {"required_1.005", "required_1.10", "required_3.00"} <= set(table)
    shutil.rmtree(cli.out / "cache")
    assert len(cli.run("layer=all", "arm=pca,random", "grid.ks=[8,16,32]")) == 24
    assert first.items() < read_computed_state(cli).items()
    assert not cli.get_mtimes("fit-*.npy")  # saved arms need no fit states


def test_search_is_the_default_and_confirms_each_answer(cli):
    extra = ("data.n_eval_chunks=20", "data.seed=0", "tolerances=[1.0]", "kl_budgets=[0.1]")
    table = cli.run(*extra, "grid=search", "grid.step=2")
    assert all(len(sums) == 20 for sums in table["chunk_nll"]) and len(table) < 16
    for passes in (table["ratio"] <= 1, table["kl"] <= 0.1):
        k = table.loc[passes, "k"].min()
        assert k == 0 or k - 2 in set(table.loc[~passes, "k"])
    assert "kind: search" in cli.invoke("sweep", "--cfg", "job").text


def test_the_default_list_suits_the_width(cli):
    assert list(cli.run("grid=list")["k"]) == [4, 8, 16, 24, 32, 40, 48, 64]


def test_evaluation_chunks_depend_on_no_fit_setting(cli, corpus):
    table = cli.run("data.n_fit=200,900", "data.max_chunks=null,9,all", "seed=1,2", "grid.ks=[8]")
    assert table["eval_hash"].nunique() == 1 and table.groupby(["data", "seed"])["cell"].nunique().max() == 1
    scored = set(map(bytes, read_chunks(cli.out, table.iloc[0]).int().numpy()))
    cli.run(quote_override("data.fit_path", corpus), "data.max_chunks=all")
    for path in (cli.out / "chunks").iterdir():
        assert path.stem == table["eval_hash"][0] or not scored & set(map(bytes, np.load(path)))


def test_changed_text_or_weights_make_new_cells_with_new_names(cli, model_directory, corpus):
    cli.corpus, cli.model = (
        shutil.copy(corpus, cli.directory),
        shutil.copytree(model_directory, cli.directory / "m"),
    )
    assert cli.run()["cell"].nunique() == 1
    text = Path(cli.corpus)
    before = text.stat()
    text.write_text(corpus.read_text(encoding="utf-8")[::-1], encoding="utf-8")
    os.utime(cli.corpus, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cli.run()[["cell", "data", "model"]].nunique().tolist() == [2, 2, 1]
    model_factory.randomise(model_factory.build("llama")).save_pretrained(cli.model)
    assert cli.run()[["cell", "data", "model"]].nunique().tolist() == [3, 2, 2]


def test_paths_and_placement_are_in_no_key(cli, model_directory, corpus):
    first = cli.run()
    cli.corpus, cli.model = (
        shutil.copy(corpus, cli.directory),
        shutil.copytree(model_directory, cli.directory / "m"),
    )
    table = cli.run("model.device=cpu", "layer=-3", quote_override("cache", cli.directory / "c"))
    assert len(list(read_records(cli.out))) == 1 and not list((cli.directory / "c").rglob("eval-*"))
    for _, rows in table.groupby("model"):
        assert_same_results(first, rows.assign(cell=first["cell"][0]))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raises", "ZeroDivisionError"),
        ("wide", "only k real numbers"),
        ("peek", "each row on its own"),
        ("stash", "share only the code"),
        ("undefined", "NaN"),
    ],
)
def test_a_failing_cell_stops_no_other(cli, fault, cause):
    assert cause in cli.expect_error(*FAULTY_ARM, f"arm.fault={fault},none")
    table = cli.read_table().set_index("status")
    assert cause in table.loc["failed", "error"] and pd.isna(table.loc["failed", "k"])
    assert pd.isna(table.loc["failed", "reached_1.10"]) and list(table.loc["done", "k"]) == [8, 32]
    status = cli.invoke("status", cli.out).text
    assert "1 done" in status and "1 failed" in status and cause in status and "error.log" in status


def test_kill_9_loses_only_the_current_k(cli, fault_directory):
    (fault_directory / "block-32").touch()
    process = cli.start(*FAULTY_ARM, "grid.ks=[8,16,32]")
    wait_until(lambda: list(fault_directory.glob("blocked-*")))
    assert "1 running" in cli.invoke("status", cli.out).text
    process.kill()
    process.communicate()
    assert "1 missing" in cli.invoke("collect", cli.out).text
    assert list(cli.read_table()["k"]) == [8, 16] and cli.read_table()["required_1.10"].isna().all()
    (fault_directory / "block-32").unlink()
    (fault_directory / "calls").unlink()
    assert list(cli.run(*FAULTY_ARM, "grid.ks=[8,16,32]")["k"]) == [8, 16, 32]
    assert {line.split()[1] for line in (fault_directory / "calls").read_text().splitlines()} == {"32"}


def test_an_interrupted_search_ends_as_an_uninterrupted_one(cli, fault_directory):
    search = (*FAULTY_ARM, "grid=search", "grid.step=2", "data.n_eval_chunks=20", "kl_budgets=[0.1]")
    uninterrupted = cli.run(*search, quote_override("out", cli.directory / "whole"))
    fault = fault_directory / f"raise-{(fault_directory / 'calls').read_text().split()[-2]}"
    fault.touch()
    cli.expect_error(*search)
    fault.unlink()
    assert_same_results(uninterrupted, cli.run(*search))


def test_workers_survive_a_crash_and_agree_with_one_process(cli, fault_directory):
    (fault_directory / "crash-32").touch()
    arms = (*FAULTY_ARM[:2], "arm=faulty,pca", "layer=0,1")
    assert "killed or crashed" in cli.expect_error(*arms, "hydra.launcher.workers=2")
    assert cli.read_table().groupby("arm")["status"].first().to_dict() == {"faulty": "failed", "pca": "done"}
    (fault_directory / "crash-32").unlink()
    assert_same_results(cli.run(*arms), cli.run(*arms, quote_override("out", cli.directory / "one")))


def test_two_sweeps_share_a_directory(cli):
    processes = [cli.start("layer=all", f"grid.ks={ks}") for ks in ("[8,16]", "[16,32]")]
    for process in processes:
        text = process.communicate()[0]
        assert process.returncode == 0, text
    everything = ("layer=all", "grid.ks=[8,16,32]")
    before = read_computed_state(cli)
    assert_same_results(
        cli.run(*everything), cli.run(*everything, quote_override("out", cli.directory / "one"))
    )
    assert read_computed_state(cli) == before


@pytest.mark.parametrize("pattern", ["cache/**/*.*", "fits/*", "chunks/*", "cells/*/*"])
def test_truncated_files_are_rebuilt(cli, pattern):
    expected = cli.run("grid.ks=[8,16,32]", quote_override("out", cli.directory / "clean"))
    cli.run()
    damaged = list(cli.out.glob(pattern))
    for path in damaged:
        os.truncate(path, path.stat().st_size * 3 // 4)
    assert damaged
    assert_same_results(expected, cli.run("grid.ks=[8,16,32]"))


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
@pytest.mark.parametrize("size", ["60k", "130k"])
def test_a_full_disk_leaves_nothing_damaged(cli, size, monkeypatch):
    arguments = ("layer=all", quote_override("cache", cli.directory / "cache"))
    expected = cli.run(*arguments, quote_override("out", cli.directory / "clean"))
    cli.out.mkdir()
    usage = shutil.disk_usage(cli.directory)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)  # as if the disk filled after the check
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", cli.out], check=True)
    try:
        assert "No space left" in cli.expect_error(*arguments)
        subprocess.run(["mount", "-o", "remount,size=20m", cli.out], check=True)
        assert_same_results(expected, cli.run(*arguments))
        assert not list(cli.out.rglob("*.tmp"))
    finally:
        subprocess.run(["umount", "--lazy", cli.out], check=True)


def test_too_little_disk_is_refused_first(cli, monkeypatch):
    usage = shutil.disk_usage(cli.directory)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    assert "this sweep needs" in cli.expect_error() and not (cli.out / "cells").exists()


def test_dry_run_lists_cells_and_runs_none(cli):
    cli.run()
    text = cli.sweep("layer=all", "dry_run=true").text
    assert "4 cells: 1 done, 3 to do" in text and "0.9 MB" in text
    assert len(list((cli.out / "cells").iterdir())) == 1


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("data.ctxx=3", "data.ctxx"),
        ("data.ctx=many", "data.ctx"),
        ("data.ctx=64,many", "data.ctx"),
        ("data.nope=1,2", "data.nope"),
        ("data.ctx=300", "256 positions"),
        ("data.n_eval_chunks=9999", "Lower data.n_eval_chunks"),
        ("data.max_chunks=4", "data.max_chunks"),
        ("data.name=wikitext", "data=hub"),
        ("data.path=~/é.txt", "twice"),
        ("data.path=nowhere.txt", "no file matches"),
        ("layer=4", "4 blocks"),
        ("layer=last", "layer"),
        ("grid.ks=[8,65]", "width is 64"),
        ("grid.ks=[8,4]", "increasing"),
        ("tolerances=[0.05]", "tolerance"),
        ("precision=quick", "precision"),
        ("model.dtype=half", "model.dtype"),
        ("model.name=./nowhere", "not found"),
        ("arm=pcaa", "pcaa"),
        ("arm=pca,random arm.damping=1", "no arm"),
        ("arm=fisher arm.damping=-1", "damping"),
        ("hydra/launcher=basic", "launchers"),
        ("hydra.launcher.workers=0", "workers"),
    ],
)
def test_bad_settings_fail_before_a_model_loads(cli, monkeypatch, override, cause):
    monkeypatch.delattr(loading, "load_model")
    assert cause in cli.expect_error(*override.split())
    assert not (cli.out / "cells").exists()


def test_an_arm_key_reaches_the_arms_that_have_it(cli):
    table = cli.run("arm=pca,fisher", "arm.damping=0.5", "-m")
    assert set(table["arm"]) == {"pca", "fisher[damping=0.5]"}
    assert "5 cells" in cli.sweep("arm=glob(*)", "dry_run=true").text


def test_fast_precision_is_its_own_cell_with_its_error(cli, bf16):
    table = cli.run("precision=exact,fast").set_index("precision")
    assert table["model"].nunique() == 2 and table.loc["exact", "precision_error"].isna().all()
    assert table.loc["fast", "precision_error"].between(1e-7, 0.01).all()
    assert list(table.loc["fast", "perplexity"]) == pytest.approx(
        list(table.loc["exact", "perplexity"]), rel=0.01
    )


def test_a_model_offloaded_to_disk(cli):
    offloaded = cli.run("layer=all", "model.device_map=auto", "model.max_memory=[cpu:300KB]")
    assert_same_results(
        offloaded, cli.run("layer=all", "model.device=cpu", quote_override("out", cli.directory / "plain"))
    )


def test_an_adapter_directory(cli, model_directory, corpus):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_directory), config)
    model.save_pretrained(cli.directory / "lora")
    merged = save_model(model.merge_and_unload(), cli.directory / "merged", corpus)
    cli.run(quote_override("model.name", cli.directory / "lora"))
    by_model = cli.run(quote_override("model.name", merged)).pivot(
        index="k", columns="model", values="perplexity"
    )
    np.testing.assert_allclose(*by_model.to_numpy().T, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: model_factory.build("gemma4_kvshare"), "bypass this layer"),
        (lambda: model_factory.build("gemma3n"), "4-D"),
        (lambda: model_factory.build("llama").model, "no weights for lm_head"),
        (
            lambda: AutoModelForMaskedLM.from_config(AutoConfig.for_model("bert", **model_factory.PLAIN)),
            "not causal",
        ),
    ],
)
def test_models_that_a_sweep_refuses(cli, corpus, make, cause):
    assert cause in cli.expect_error(
        quote_override("model.name", save_model(make(), cli.directory / "m", corpus))
    )
    assert cli.read_table()["k"].isna().all()


def test_remote_code_runs_only_when_asked(cli, model_directory):
    directory, marker = shutil.copytree(model_directory, cli.directory / "m"), cli.directory / "ran"
    (directory / "own.py").write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((directory / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (directory / "config.json").write_text(json.dumps(config))
    assert (
        "model.trust_remote_code=true" in cli.expect_error(quote_override("model.name", directory))
        and not marker.exists()
    )
    environment = os.environ | {"HF_MODULES_CACHE": str(cli.directory / "modules")}
    process = cli.start(
        quote_override("model.name", directory), "model.trust_remote_code=true", env=environment
    )
    text = process.communicate()[0]
    assert process.returncode == 0 and marker.exists(), text


def test_a_sweep_from_python(cli, model_directory, corpus):
    data = {"kind": "file", "path": str(corpus), "ctx": 128, "n_eval_chunks": 4, "n_fit": 600}
    config = {"model": {"name": str(model_directory)}, "data": data, "layer": 1, "grid": {"ks": [8, 32]}}
    assert_same_results(igl.sweep.run(config, cli.directory / "direct"), cli.run())


def test_reading_a_directory_imports_no_torch(cli):
    cli.run()
    for command in (["--help"], *([name, cli.out] for name in ("status", "cancel", "collect", "report"))):
        done = subprocess.run(
            [IGL, *command], capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0 and "igl.cli" in imported and not imported & {"torch", "transformers"}


def test_a_failing_fisher_pass_stops_no_other_arm(cli, monkeypatch):
    monkeypatch.setattr("igl.scoring.gradients.GradientModel.compute_fisher", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in cli.expect_error("arm=pca,fisher")
    assert cli.read_table().groupby("arm")["status"].first().to_dict() == {"fisher": "failed", "pca": "done"}


def test_a_built_in_arm_named_by_its_class_is_the_same_cell(cli, model_directory, corpus):
    data = {"kind": "file", "path": str(corpus), "ctx": 128, "n_eval_chunks": 4, "n_fit": 600}
    config = {"model": {"name": str(model_directory)}, "data": data, "layer": 1, "grid": {"ks": [8, 32]}}
    igl.sweep.run(config | {"arm": {"_target_": "igl.arms.Fisher"}}, cli.out)
    assert cli.run("arm=fisher")["cell"].nunique() == 1


def test_an_n_fit_without_effect_logs_a_warning(cli):
    assert "data.n_fit=600 has no effect on chart" in cli.sweep("arm=chart", "dry_run=true").text
    assert "no effect" not in cli.sweep("arm=chart", "arm.n_fit=600", "dry_run=true").text


def test_a_text_too_small_for_the_fit_logs_a_warning(cli):
    assert "of the 200,000 states requested" in cli.sweep("arm=chart", "dry_run=true").text
    assert "states requested" not in cli.sweep("dry_run=true").text


def test_abandoned_temporary_files_are_removed(cli):
    directory = cli.out / "cache" / "states" / "any"
    directory.mkdir(parents=True)
    old, live = directory / ".fit-0.npy.a.tmp", directory / ".fit-0.npy.b.tmp"
    old.touch()
    live.touch()
    os.utime(old, (0, 0))
    cli.run()
    assert live.exists() and not old.exists()


def test_run_without_heartbeat_is_not_active(cli, fault_directory):
    (fault_directory / "raise-8").touch()
    cli.expect_error(*FAULTY_ARM)
    for path in cli.out.glob("cells/*/*.json"):
        if '"failures"' in path.read_text():
            path.unlink()
    (record,) = (cli.out / "jobs").iterdir()
    for changes, state in (({"host": "far", "is_closed": False}, "1 queued"), ({"saved": 0}, "1 missing")):
        record.write_text(json.dumps(json.loads(record.read_text()) | changes))
        assert state in cli.invoke("status", cli.out).text


def test_weights_beside_other_tensors_are_fingerprinted(cli, model_directory):
    cli.model = shutil.copytree(model_directory, cli.directory / "snapshots" / "latest")
    (cli.model / "model.safetensors").rename(cli.model / "value_head.safetensors")
    for count, model in enumerate(
        (model_factory.build("llama"), model_factory.randomise(model_factory.build("llama"))), 1
    ):
        torch.save(model.state_dict(), cli.model / "pytorch_model.bin")
        assert cli.run()["cell"].nunique() == count


def test_a_notebooks_autocast_does_not_reach_a_sweep(cli):
    expected = cli.run(quote_override("out", cli.directory / "plain"))
    with torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16):
        assert_same_results(cli.run(), expected)


def test_the_time_left_leaves_out_the_preparation(monkeypatch, capsys, model_directory, tmp_path):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.now)
    config = {"model.name": str(model_directory), "layer": 1, "data.ctx": 32, "data.n_fit": 100}
    configs = [resolve_settings(config, {"seed": seed, "out": str(tmp_path)}) for seed in range(4)]
    cells = create_plan(configs).cells
    progress = Progress(cells)
    clock.now = 600
    progress.start_cell(cells[0])
    clock.now = 660
    progress.end_cell(cells[0], False)
    progress.close()
    assert "11:00 elapsed, 03:00 left" in capsys.readouterr().err.split("\r")[-1]
