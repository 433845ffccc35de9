"""What later commands, changed files and other machines do to stored results."""

import os
import shlex
import shutil
import subprocess
import sys

import model_factory
import pandas as pd
import pytest
import safetensors.torch
import torch
from helpers import FAULTY_ARM, assert_same_results, quote_override, save_model
from transformers import AutoModelForCausalLM

import igl.arms
import igl.sweep
from igl import IGLConfigError
from igl.curves import search
from igl.kernels import matmul
from igl.nlp import patched
from igl.results import load, required
from igl.results.report import merge_commands
from igl.store.records import CellRecord
from igl.sweep.stages import model_cache

SEARCH = ("grid=search", "tolerances=[1.0]", "kl_budgets=[0.3,1.0]", "data.ctx=32", "data.n_eval_chunks=10")


def get_answers(table):
    return table.filter(regex=r"^required_(kl_)?[\d.]+$").iloc[0].dropna().to_dict()


def test_each_answer_keeps_its_step(cli):
    before = get_answers(cli.run(*SEARCH))
    table = cli.run(*SEARCH, "grid.step=1", "kl_budgets=[2.0]")
    assert all(get_answers(table)[name] <= k for name, k in before.items()) and len(before) == 3
    assert [required(table, kl=kl)["search_step"].item() for kl in (0.3, 2.0)] == [8, 1]


def test_failed_later_request_leaves_the_cell_done(cli, fault_directory):
    expected = cli.run(*FAULTY_ARM)
    (fault_directory / "raise-16").touch()
    cli.expect_error(*FAULTY_ARM, "grid.ks=[16]")
    assert_same_results(expected, table := load(cli.out))
    status = cli.invoke("status", cli.out).text
    assert "1 done" in status and "unfinished later request" in status and "grid.ks=[16]" in status
    assert "ZeroDivisionError" in table["error"][0]
    (fault_directory / "raise-16").unlink()
    assert cli.run(*FAULTY_ARM, "grid.ks=[16]")["error"].isna().all()


def test_later_list_does_not_confirm_a_bound(cli):
    cli.run(*SEARCH, "tolerances=[9]", "kl_budgets=[]")
    table = cli.run(*SEARCH, "grid.ks=[64]", "kl_budgets=[0.01]")
    assert required(table, kl=0.01)[["required", "confirmed"]].iloc[0].tolist() == [64, False]
    assert table["required_kl_0.01"].isna().all()


def test_change_to_the_search_leaves_stored_answers_alone(cli, monkeypatch):
    expected = cli.run(*SEARCH)
    monkeypatch.setattr(search, "_BRACKET_ERRORS", 1000)
    cli.invoke("collect", cli.out)
    pd.testing.assert_frame_equal(cli.read_table(), expected)
    pd.testing.assert_frame_equal(cli.run(*SEARCH), expected)


@pytest.mark.parametrize(
    "hook", [(model_cache, "inspect_model"), (CellRecord, "compact")], ids=["load", "cell"]
)
def test_weights_that_change_during_a_sweep_store_nothing(cli, monkeypatch, hook):
    cli.model = shutil.copytree(cli.model, cli.directory / "m")
    expected = cli.run("layer=1,2", quote_override("out", cli.directory / "clean"))
    path, original = cli.model / "model.safetensors", getattr(*hook)
    content, stat = path.read_bytes(), path.stat()
    noisy = {name: 1.5 * tensor for name, tensor in safetensors.torch.load(content).items()}

    def overwrite_weights(new_content):
        with path.open("r+b") as file:
            file.write(new_content)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    def call_and_overwrite(*args):
        result = original(*args)
        overwrite_weights(safetensors.torch.save(noisy, {"format": "pt"}))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(*hook, call_and_overwrite)
        assert "changed during the sweep" in cli.expect_error("layer=1,2")
    overwrite_weights(content)
    assert_same_results(expected, cli.run("layer=1,2"))


def test_arm_file_cannot_cause_an_import(tmp_path, monkeypatch):
    (tmp_path / "marker_module.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ('"marker_module", "X"', '"igl", "measure"', '"os", "system"'):
        metadata = {"igl": f'{{"format": 1, "arm": [{name}], "parts": {{}}}}'}
        safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "arm.safetensors", metadata)
        with pytest.raises(IGLConfigError, match="import it first"):
            igl.arms.load(tmp_path / "arm.safetensors")
    assert not (tmp_path / "imported").exists() and "marker_module" not in sys.modules


def run_commands(cli, commands, name):
    for command in commands:
        result = cli.invoke(*shlex.split(command)[1:], quote_override("out", cli.directory / name))
        assert result.status == 0, result.text
    return load(cli.directory / name)


def test_each_row_has_a_command_that_gives_it(cli):
    cli.run(*SEARCH, "layer=1,2")
    table = cli.run(*SEARCH, "layer=1,2", "grid.step=1", "kl_budgets=[2.0]")
    for index, (command, rows) in enumerate(table.query("layer == 1").groupby("command")):
        reproduced = run_commands(cli, [command], f"row-{index}").set_index(["cell", "k"])["perplexity"]
        assert (
            reproduced[list(zip(rows["cell"], rows["k"], strict=True))].tolist()
            == rows["perplexity"].tolist()
        )
    commands = merge_commands(table["command"])
    reproduced = run_commands(cli, commands, "all")
    assert len(commands) <= 3 and get_answers(reproduced) == get_answers(table)
    assert reproduced[["cell", "k"]].equals(table[["cell", "k"]])


def test_commands_have_the_resolved_settings(cli, corpus):
    cli.corpus = shutil.copy(corpus, cli.directory / """it's "1.10" é, [a].txt""")
    table = cli.run("arm=random", "seed=0,1", "data.seed=${seed}", r'data.separator="\t"')
    assert_same_results(table, run_commands(cli, merge_commands(table["command"]), "command-line"))
    config = {"model.name": str(cli.model), "data.n_fit": 600, "data.ctx": 32, "layer": -1, "grid.ks": [8]}
    table = igl.sweep.run(
        config | {"arm": {"_target_": "igl.arms.Fisher", "damping": 1e-5}}, cli.directory / "a"
    )
    assert_same_results(table, run_commands(cli, table["command"], "python"))


@pytest.mark.parametrize("selection", [("+experiment=e",), ("--config-name", "own")])
def test_label_follows_the_resolved_values(cli, selection):
    settings = f"model: {{name: {cli.model}}}\ndata: {{kind: file, path: {cli.corpus}, ctx: 128}}\n"
    (lab := cli.directory / "lab" / "experiment").mkdir(parents=True)
    (lab / "e.yaml").write_text(f"# @package _global_\n{settings}")
    (lab.parent / "own.yaml").write_text(f"defaults: [config, _self_]\n{settings}")
    overrides = [
        word
        for word in cli.get_arguments()
        if not word.startswith(("model", "data=", "data.path", "data.ctx"))
    ]
    assert cli.invoke(*overrides, "--config-dir", lab.parent, *selection).status == 0
    names, table = ["cell", "model", "data", "arm"], cli.read_table()
    assert table[names].equals(cli.run(quote_override("out", cli.directory / "typed"))[names])
    assert run_commands(cli, table["command"].unique(), "again")[names].equals(table[names])


def test_user_preset_names_its_cells(cli):
    (directory := cli.directory / "lab" / "model").mkdir(parents=True)
    (directory / "mine.yaml").write_text(f"name: {cli.model}\nattention: eager")
    overrides = [word for word in cli.get_arguments() if not word.startswith("model")]
    assert cli.invoke(*overrides, "--config-dir", directory.parent, "model=mine").status == 0
    table = run_commands(cli, cli.read_table()["command"].unique(), "again")
    assert set(table["model"]) == {"mine"} and set(table["cell"]) == set(cli.read_table()["cell"])


def negate_eigenvectors(monkeypatch):
    """As other hardware may."""
    eigh = torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda x: (eigh(x)[0], -eigh(x)[1]))


def test_merge_keeps_the_curves_of_two_fits(cli, monkeypatch):
    first = cli.run(*SEARCH, "kl_budgets=[0.3]")
    negate_eigenvectors(monkeypatch)
    second = cli.run(*SEARCH, "kl_budgets=[2.0]", quote_override("out", other := cli.directory / "other"))
    assert "second fit" in cli.invoke("collect", cli.out, other).text
    for table in (load(cli.out, other), load(cli.out / "merged.parquet", other)):
        assert len(table) == len(first) + len(second) and table[["cell", "arm"]].nunique().tolist() == [2, 2]
        for expected in (first, second):
            rows = table[table["fit_hash"] == expected["fit_hash"][0]]
            assert get_answers(rows).items() >= get_answers(expected).items()


def test_deleted_arm_is_fitted_again(cli, monkeypatch):
    expected = cli.run()
    shutil.rmtree(cli.out / "fits")
    with pytest.raises(IGLConfigError, match="rerun its sweep"):
        igl.arms.load(expected.iloc[0])
    pd.testing.assert_frame_equal(cli.run(), expected)
    assert isinstance(igl.arms.load(expected.iloc[0]), igl.arms.LinearMap)
    shutil.rmtree(cli.out / "fits")
    negate_eigenvectors(monkeypatch)
    table = cli.run()
    assert len(table) == 4 and isinstance(
        igl.arms.load(table.query("arm == 'pca'").iloc[0]), igl.arms.LinearMap
    )


def test_directory_with_only_a_table_is_not_overwritten(cli):
    expected = cli.run()
    shutil.rmtree(cli.out / "cells")
    assert "would be lost" in cli.expect_error("layer=2")
    pd.testing.assert_frame_equal(cli.read_table(), expected)


def test_full_width_passes_a_tolerance_of_one(cli):
    table = cli.run(
        "layer=all", "arm=pca,random,fisher", "tolerances=[1.0]", "kl_budgets=[1e-12]", "grid.ks=[64]"
    )
    assert (table[["required_1.00", "required_kl_1e-12"]] == 64).all(axis=None)


def test_kl_budget_has_columns_a_summary_and_a_report_table(cli):
    text, row = cli.sweep(*SEARCH).text, required(cli.read_table(), kl=0.3).iloc[0]
    assert cli.read_table()["required_kl_0.3"][0] == row["required"] and row["kl_at_required"] <= 0.3
    assert cli.invoke("report", cli.out).status == 0
    page, at_one = (cli.out / "report.html").read_text("utf-8"), required(cli.read_table(), 1.0).iloc[0]
    for expected in (f"ratio {row.ratio_at_required:.3f}", f"KL {at_one.kl_at_required:.3f}"):
        assert expected in text and expected in page
    assert all(f"intact perplexity is {row.intact_perplexity:,.2f}" in output for output in (text, page))


@pytest.mark.parametrize(
    "arm", [("arm=pca",), ("arm=autoencoder", "arm.steps=2", "arm.n_fit=600"), FAULTY_ARM]
)
def test_model_at_chance_needs_no_dimension(cli, corpus, arm):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(model_factory.build("gpt2").config).eval()
    cli.model = save_model(model, cli.directory / "untrained", corpus)
    assert "no better than chance" in cli.sweep("grid=search", *arm).text
    row = cli.read_table().iloc[0]
    assert (row["k"], row["required_1.10"], row["required_1.10_low"]) == (0, 0, 0)
    assert cli.invoke("report", cli.out).status == 0 and "than chance" in (cli.out / "report.html").read_text(
        "utf-8"
    )
    fitted, ids = igl.arms.load(row), torch.from_numpy(cli.read_chunks(row.eval_hash))
    with patched(model, 1, getattr(fitted, "inner", fitted), 0, keep_first=1):
        assert model(ids, labels=ids).loss.exp().item() == pytest.approx(row.perplexity, rel=1e-5)


def test_one_text_has_one_id_and_name(cli, corpus, monkeypatch):
    monkeypatch.chdir(corpus.parent)
    for layer, path in enumerate((f"./{corpus.name}", corpus, corpus.name)):
        table = cli.run(f"layer={layer}", quote_override("data.path", path))
    assert table[["cell", "data", "data_id"]].nunique().tolist() == [3, 1, 1]


def test_only_the_refused_layers_fail(cli, corpus):
    cli.model = save_model(model_factory.build("gemma4_kvshare"), cli.directory / "shared-kv", corpus)
    cli.expect_error("layer=all")
    cells = cli.read_table().drop_duplicates("cell")
    assert cells["status"].iloc[[0, 3]].tolist() == ["failed", "done"]
    assert all(f"layer={row.layer}" in row.error for row in cells.query("status == 'failed'").itertuples())


def test_fast_precision_compares_with_its_own_intact_run(cli, bf16):
    table = cli.run("precision=fast,exact", "layer=0,2", "grid.ks=[64]", "tolerances=[1.2]")
    fast, exact = (table[table["precision"] == name] for name in ("fast", "exact"))
    errors = abs(fast["intact_perplexity"].to_numpy() / exact["intact_perplexity"].to_numpy() - 1)
    assert fast["precision_error"].tolist() == pytest.approx(errors, rel=1e-3)
    assert errors.min() > 1e-5 and fast["ratio"].tolist() == [1, 1] and fast["kl"].tolist() == [0, 0]


@pytest.mark.parametrize(
    "commands", [["step1000,step143000"], ["step143000", "step1000"], ["a/final,b/final"]]
)
def test_identical_checkpoints_are_computed_once_and_keep_their_names(cli, monkeypatch, commands):
    monkeypatch.chdir(cli.directory)
    for name in (names := ",".join(commands).split(",")):
        shutil.copytree(cli.model, name)
    assert "identical weights" in "".join(cli.sweep(f"model.name={command}").text for command in commands)
    cli.run(f"model.name=./{names[0]}")
    for table in (cli.read_table(), load(cli.out / "results.parquet", cli.out)):
        assert sorted(table["model"]) == sorted(names * 2) and table["seconds"].nunique() == 2
        assert len(required(table)) == 2 and len(list((cli.out / "cells").iterdir())) == 1


def test_finished_sweep_writes_nothing(cli):
    cli.run(*SEARCH)
    before = cli.get_mtimes("*")
    assert "Required k" in cli.sweep(*SEARCH).text and cli.get_mtimes("*") == before


@pytest.mark.skipif(os.geteuid() != 0, reason="a read-only mount needs root")
@pytest.mark.parametrize("is_table_current", [True, False])
def test_finished_sweep_prints_its_answers_from_a_read_only_directory(cli, is_table_current):
    cli.run()
    if not is_table_current:
        (cli.out / "results.parquet").unlink()
    subprocess.run(["mount", "--bind", "-o", "ro", cli.out, cli.out], check=True)
    try:
        result = cli.sweep("tolerances=[1.3]")
    finally:
        subprocess.run(["umount", "--lazy", cli.out], check=True)
    assert result.status == 0 and "Required k" in result.text


def test_finished_cell_takes_three_inodes_and_the_estimated_space(cli):
    def list_paths():
        return set(cli.out.rglob("*"))

    cli.run(*SEARCH, "arm=random")
    before, seeds = list_paths(), ("arm=random", "seed=range(6)")
    estimate = cli.sweep(*SEARCH, *seeds, "dry_run=true").text.partition("write about ")[2].split()[0]
    cli.run(*SEARCH, *seeds)
    added = list_paths() - before
    assert len(added) == 6 * 3 + 1  # and the run's job record
    assert 0.7 < float(estimate) * 1e6 / sum(path.stat().st_blocks * 512 for path in added) < 1.6


def test_free_space_check_covers_the_disk_of_out(cli, monkeypatch):
    cli.run()
    usage = shutil.disk_usage(cli.directory)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1_000_000))
    assert f"on the disk of {cli.out}," in cli.expect_error("seed=range(100)")


def test_absurd_tolerance_is_refused_before_anything_is_stored(cli):
    assert "1,000,000" in cli.expect_error("tolerances=[1e300]") and not cli.out.exists()


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_f": True}, True),
        ({"cpu_name": "AMD EPYC"}, False),
        ({"avx512_f": True}, False),
    ],
)
def test_kernel_follows_from_the_hardware(monkeypatch, cpu, expected):
    assert {"cpu_name", "architecture"} <= torch.cpu.get_capabilities().keys()
    monkeypatch.delenv("IGL_ONEDNN", raising=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    assert matmul.is_onednn_enabled.__wrapped__() is expected
