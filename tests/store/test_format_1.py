"""Golden tests of format 1, through user interfaces only. The files of release 0.1.0 are the oracle."""

import json
import shutil
import sys
from importlib import import_module
from importlib.metadata import version

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from helpers import ROOT
from released import COMMANDS, FAILING_COMMAND, ORIGINAL_DIRECTORY, PROJECT, copy_project, read_record
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import igl.arms
from igl.cli import main
from igl.results import collect, load

RELEASED_OUT = PROJECT / "out"
SHUFFLED_FIT_CHUNKS = "ff843fa44542d3b2ffb9"
PATH_COLUMNS = ["arm_file", "command", "log"]


def enter_project(directory, monkeypatch):
    monkeypatch.chdir(copy_project(directory))
    monkeypatch.setattr(sys, "path", [*sys.path, str(directory / "lab")])
    for name in ("coordinates", "ranking"):
        sys.modules.pop(name, None)  # another test's copy
    return directory.resolve()


@pytest.fixture
def project(tmp_path, monkeypatch):
    return enter_project(tmp_path / "project", monkeypatch)


@pytest.fixture(scope="module")
def recomputed_out(tmp_path_factory):
    """The released commands, run by this igl into an empty directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        directory = enter_project(tmp_path_factory.mktemp("recomputed") / "project", monkeypatch)
        shutil.rmtree("out")
        assert [main(command) for command in COMMANDS] == [0] * len(COMMANDS)
        with pytest.raises(SystemExit, match="1"):
            main(FAILING_COMMAND)
    return directory / "out"


def read_released_table():
    return pd.read_parquet(RELEASED_OUT / "results.parquet")


def assert_equal_up_to_clipped_intervals(actual, expected, rtol):
    """An interval that the release took beyond four standard deviations of its chunks may now end there."""
    points = expected.dropna(subset="k")
    is_clipped = pd.Series(False, expected.index)
    for name, sums in (
        ("ratio", points["chunk_nll"] - points["intact_chunk_nll"]),
        ("kl", points["chunk_kl"]),
    ):
        losses = sums * sums.map(len) / points["n_tokens"].astype(float)
        for end, sign in (("low", -1), ("high", 1)):
            limit = losses.map(np.mean) + 4 * sign * losses.map(np.std)
            limit, column = np.exp(limit) if name == "ratio" else limit.clip(0), f"{name}_{end}"
            rows = points.index[
                (sign * (points[column] - limit) > 0) & (actual[column] != expected[column])[points.index]
            ]
            expected = expected.assign(**{column: limit[rows].combine_first(expected[column])})
            is_clipped[rows] = True
    derived = expected.filter(regex="^required_.*_(low|high)$").columns
    is_exact = ~is_clipped.groupby(expected["cell"]).transform("any")
    pd.testing.assert_frame_equal(actual[is_exact], expected[is_exact], rtol=rtol)
    pd.testing.assert_frame_equal(actual.drop(columns=derived), expected.drop(columns=derived), rtol=rtol)


def assert_equals_released(table, directory):
    expected = read_released_table()
    table = table[expected.columns].copy()
    for name in PATH_COLUMNS:
        table[name] = table[name].str.replace(str(directory), ORIGINAL_DIRECTORY, regex=False)
    assert_equal_up_to_clipped_intervals(table, expected, rtol=1e-9)


def read_results(out):
    """The content and modification time of each file that computing a cell writes."""
    paths = [path for name in ("cells", "fits", "chunks") for path in out.glob(f"{name}/**/*.*")]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def read_shuffled_keys():
    """The keys of the fit and the chunks of the one cell that has the old default split."""
    row = read_released_table().query("`data.shuffle`").iloc[0]
    return {row["arm_file"].split("/")[-2], row["eval_hash"], SHUFFLED_FIT_CHUNKS}


def describe_types(value):
    if isinstance(value, dict):
        return {name: describe_types(item) for name, item in value.items()}
    return "list" if isinstance(value, list) else type(value).__name__


def read_arm_layout(path):
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
        metadata = {name: json.loads(text) for name, text in file.metadata().items()}
    return metadata, {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


@pytest.mark.xdist_group("format_1")
class TestNewSweep:
    """What this igl writes for the released commands."""

    @pytest.mark.parametrize("directory", ["cells", "fits", "chunks"])
    def test_keys_are_unchanged(self, recomputed_out, directory):
        actual, expected = (
            {path.name.partition(".")[0] for path in (out / directory).iterdir()}
            for out in (recomputed_out, RELEASED_OUT)
        )
        rekeyed = set(read_released_table().query("precision == 'fast' or `data.shuffle`")["cell"])
        rekeyed |= read_shuffled_keys()
        assert expected - actual == rekeyed & expected and len(actual) == len(expected)

    def test_job_record_fields_are_unchanged(self, recomputed_out):
        def read_schemas(out):
            records = map(read_record, out.glob("jobs/*.json"))
            return {json.dumps(describe_types(record), sort_keys=True) for record in records}

        assert read_schemas(recomputed_out) == read_schemas(RELEASED_OUT) != set()

    def test_package_versions_are_recorded(self, recomputed_out):
        rows = load(recomputed_out).query("status == 'done'")
        for package in ("igl", "torch", "transformers"):
            assert set(rows[f"{package}_version"]) == {version(package)}

    def test_columns_and_dtypes_are_unchanged(self, recomputed_out):
        paths = [out / "results.parquet" for out in (recomputed_out, RELEASED_OUT)]
        actual, expected = ({field.name: field.type for field in pq.read_schema(path)} for path in paths)
        assert {name: actual.get(name) for name in expected} == expected
        assert pq.read_schema(paths[0]).metadata[b"igl.format"] == b"2"
        expected_dtypes = read_released_table().dtypes
        for table in (pd.read_parquet(paths[0]), load(recomputed_out)):
            pd.testing.assert_series_equal(table.dtypes[expected_dtypes.index], expected_dtypes)

    def test_identities_and_perplexities_are_unchanged(self, recomputed_out):
        tables = [
            table.query("precision == 'exact' and not `data.shuffle`")
            for table in (load(recomputed_out), read_released_table())
        ]
        tables[0] = tables[0].assign(data_id=tables[0]["format_1_data_id"])
        identity = [
            "cell",
            "model",
            "data",
            "arm",
            "layer",
            "seed",
            "site",
            "status",
            "error",
            "n_fit",
            "width",
        ]
        identity += [
            "model_id",
            "data_id",
            "arm_id",
            "eval_hash",
            "model_revision",
            "n_layers",
            "search_step",
        ]
        identity += [
            name for name in tables[1].columns if name.startswith(("model.", "data.", "arm.", "grid."))
        ]
        pd.testing.assert_frame_equal(
            *(table[identity].drop_duplicates(ignore_index=True) for table in tables)
        )
        # Training and bf16 depend on the hardware.
        deterministic = "precision == 'exact' and `arm.steps`.isna() and k.notna()"
        actual, expected = (table.query(deterministic).set_index(["cell", "k"]) for table in tables)
        for name in ("perplexity", "intact_perplexity", "kl"):
            assert actual[name].to_dict() == pytest.approx(expected[name].to_dict(), rel=1e-4, abs=1e-5)

    def test_saved_arm_metadata_is_unchanged(self, recomputed_out):
        for path in RELEASED_OUT.glob("fits/*/*.safetensors"):
            if path.parent.name in read_shuffled_keys():
                continue
            (recomputed_path,) = recomputed_out.glob(f"fits/{path.parent.name}.*")
            actual, expected = read_arm_layout(recomputed_path), read_arm_layout(path)
            assert actual[0]["igl"].pop("layer") in range(3)
            for metadata, _ in (actual, expected):
                if node := metadata["igl"]["parts"].get("learned_ks"):  # depends on the hardware
                    node["value"] = list(map(type, node["value"]))
            assert actual == expected


def test_rerun_into_released_directory_computes_nothing(project, monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("model loaded"))
    before = read_results(project / "out")
    assert {main(command) for command in COMMANDS[1:] if "precision=fast" not in command} == {0}
    assert read_results(project / "out") == before
    assert_equals_released(pd.read_parquet("out/results.parquet"), project)


def test_longer_grid_reuses_released_fit_and_points(project):
    before = read_results(project / "out")
    assert main([*COMMANDS[1], "layer=0", "grid.ks=[2,4,8]"]) == 0
    changed = [path for path, state in read_results(project / "out").items() if before.get(path) != state]
    assert before.keys().isdisjoint(changed)  # a released file is never rewritten
    (cell,) = {path.parent.name for path in changed}
    rows, expected = (table[table["cell"] == cell] for table in (load("out"), read_released_table()))
    assert rows["k"].tolist() == [2, 4, 8] and rows["ratio"].iloc[2] == pytest.approx(1, abs=1e-5)
    for name in ("fit_hash", "perplexity", "seconds"):
        assert rows[name].tolist()[:2] == expected[name].tolist()


def test_new_cells_share_the_text_of_released_ones(project):
    assert main([*COMMANDS[1], "layer=1", "data.path=./text.txt", "arm=random", "seed=1"]) == 0
    assert main([*COMMANDS[1], "layer=1"]) == 0
    rows = load("out").query("`data.n_eval_chunks` == 4 and not `data.shuffle` and `data.kind` == 'file'")
    rows = rows[rows["data.fit_path"].isna()]
    assert set(rows["format_version"]) == {1, 2} and rows[["data", "data_id"]].nunique().tolist() == [1, 1]


def test_shuffled_cell_is_told_apart_from_the_new_default(project):
    assert main(COMMANDS[0]) == main(["report", "out"]) == 0
    labels = load("out").query("`data.shuffle`").groupby("split")["data"].first()
    assert labels.to_dict() == {"segments": labels["segments"], "shuffled": labels["segments"] + "#shuffled"}
    assert (project / "out" / "report.html").read_text("utf-8").count("shared documents") == 1
    assert set(load("out/results.parquet")["data"]) == set(load("out")["data"])


def test_fast_cell_is_recomputed_beside_the_released_one(project):
    (command,) = (command for command in COMMANDS[1:] if "precision=fast" in command)
    assert main(command) == 0
    assert load("out").query("precision == 'fast'")[["cell", "model"]].nunique().tolist() == [2, 2]


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 1}'])
@pytest.mark.parametrize("pattern", ["cell.json", "fit.json", "point-*-2.json"])
def test_corrupt_released_file_is_named_and_then_recomputed(project, capsys, pattern, content):
    cell = read_released_table().query("layer == 0")["cell"].iloc[0]
    (path,) = (project / "out" / "cells" / cell).glob(pattern)
    path.write_bytes(content)
    assert main(["collect", "out"]) == 0 and path.name in capsys.readouterr().err
    assert set(load("out").query("cell == @cell")["status"]) == {"failed"}
    assert main(COMMANDS[1]) == 0
    rows = load("out").query("cell == @cell")
    assert rows["k"].tolist() == [2, 4] and set(rows["status"]) == {"done"} and rows["error"].isna().all()


def test_label_that_omits_yaml_settings_is_corrected(project):
    """The release took an experiment's values for the preset's, so its labels named only the presets."""
    expected = load("out")
    for path in project.glob("out/cells/*/cell.json"):
        record = read_record(path)
        arm = record["labels"]["arm"]
        record["labels"] = {"model": "distilgpt2", "data": "pydoc", "arm": arm.partition("[")[0]}
        record["labels"]["arm"] = arm if "coordinates" in arm else record["labels"]["arm"]
        path.write_text(json.dumps(record))
    read_released_table().assign(model="distilgpt2").to_parquet("mislabelled.parquet")
    for source in ("out", "mislabelled.parquet"):
        names = ["cell", "model", "data", "arm"]
        pd.testing.assert_frame_equal(load(source)[names], expected[names])


def test_absurd_stored_tolerance_still_gets_a_report(project):
    for path in project.glob("out/cells/*/cell.json"):
        path.write_text(json.dumps(read_record(path) | {"tolerances": [1.1, 1e300]}))
    assert main(["report", "out"]) == 0 and "required_1e+300" in load("out")


def test_released_directory_loads_every_row_and_column(project, capsys):
    assert_equals_released(load("out"), project)
    assert_equals_released(collect("out", "collected.parquet"), project)
    assert main(["status", "out"]) == 0
    output = capsys.readouterr().out
    assert "12 done" in output and "1 failed" in output and "power must not be 0" in output


def test_released_parquet_loads_every_row_and_column(project):
    assert_equals_released(load("out/results.parquet"), project)
    assert main(["collect", "out/results.parquet", "--output", "collected.parquet"]) == 0
    assert_equals_released(pd.read_parquet("collected.parquet"), project)
    assert main(["report", "out/results.parquet"]) == 0
    assert "torch 2.13.0" in (project / "out" / "report.html").read_text("utf-8")


def test_released_arms_reconstruct_and_save_as_before(project):
    import_module("coordinates")
    expected = read_record(project / "reconstructions.json")
    rows = load("out").dropna(subset="arm_file").drop_duplicates("cell")
    assert set(rows["cell"]) == set(expected)
    for row in rows.itertuples():
        arm = igl.arms.load(row)
        reconstruction = arm(torch.linspace(-1, 1, 8)[None], 2)[0]
        assert reconstruction.tolist() == pytest.approx(expected[row.cell], abs=1e-3)
        assert arm.fitted_layer == row.layer
        igl.arms.save(igl.arms.load(row.arm_file), "saved.safetensors")
        assert (project / "saved.safetensors").read_bytes() == (project / row.arm_file).read_bytes()


def test_earlier_format_1_sweep_opens():
    directory = ROOT / "tests" / "format_1"
    stored = pd.read_parquet(directory / "table.parquet")
    for table in (load(directory), load(directory / "table.parquet")):
        columns = stored.columns.drop("arm_file")
        assert_equal_up_to_clipped_intervals(table[columns], stored[columns], rtol=1e-5)
    expected = read_record(directory / "reconstructions.json")
    for row in load(directory).drop_duplicates("cell").itertuples():
        reconstruction = igl.arms.load(row)(torch.linspace(-1, 1, row.width)[None], 2)
        assert reconstruction[0].tolist() == pytest.approx(expected[row.cell], abs=1e-3)
