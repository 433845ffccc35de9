"""Collecting, loading, intervals and comparisons."""

import json
import math
import shutil

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from synthetic import KS, write_cell, write_searched_cell

from igl import IGLConfigError, IGLError
from igl.curves import LossBudget
from igl.results import collect, compare, load, plot_curves, plot_depth, required
from igl.results.summary import format_summary


def test_required_at_budgets_chosen_afterwards(tmp_path):
    write_cell(tmp_path, chunk_difficulty=np.ones(20))
    table = load(tmp_path)
    for options, budget in (
        ({}, math.log(1.1)),
        ({"tolerance": 1.5}, math.log(1.5)),
        ({"kl": 0.1}, 0.1 / 1.2),
    ):
        crossing = 80 * math.log(4 / budget)
        cell = required(table, **options).iloc[0]
        assert cell["required"] == min(k for k in KS if k >= crossing) and cell["largest_failing"] == max(
            k for k in KS if k < crossing
        )
        assert cell["interpolated"] == pytest.approx(crossing, rel=0.04)
    with pytest.raises(IGLConfigError, match="not both"):
        required(table, 1.1, kl=0.1)


def test_statuses_and_answers_are_distinguished(tmp_path):
    write_cell(tmp_path, layer=0)
    write_cell(tmp_path, layer=1, scale=900)
    write_cell(tmp_path, layer=2, ks=(), requested_ks=KS, error="boom")
    write_cell(tmp_path, layer=3, ks=(512,), requested_ks=KS)
    write_cell(tmp_path, layer=4, scale=lambda k: 20 if k == 128 else 80)
    write_cell(tmp_path, layer=5, ks=(512, 768))
    cells = load(tmp_path).drop_duplicates("cell").astype(object).where(lambda t: t.notna(), None)
    assert list(cells["status"]) == ["done", "done", "failed", "missing", "done", "done"]
    assert list(cells["required_1.10"]) == [384, None, None, None, 128, 512]
    assert list(cells["reached_1.10"]) == [True, False, None, None, True, True]
    assert list(cells["crossings_1.10"]) == [1, 0, None, None, 3, 1]
    assert list(cells["max_k"]) == [768, 768, None, 512, 768, 768] and cells["error"].iloc[2] == "boom"
    assert cells["required_1.10_low"].iloc[5] is None and cells["required_1.10_high"].iloc[1] is None


def test_intervals_cover_the_truth_on_skewed_chunks(tmp_path):
    rng, mean = np.random.RandomState(0), math.exp(0.5**2 / 2)
    for seed in range(400):
        chunk_difficulty = rng.lognormal(0, 0.5, 20) / mean
        for arm, scale, own in (("a", 80, 1), ("b", 40, rng.lognormal(-0.02, 0.2, 20))):
            write_cell(
                tmp_path,
                arm=arm,
                seed=seed,
                scale=scale,
                chunk_difficulty=chunk_difficulty * own,
                ks=[round(scale * x) for x in (3, 3.4, 3.7, 4, 4.4, 5)],
            )
    table = load(tmp_path)
    point, cells, pairs = (
        table[table["k"] == 296],
        required(table[table["arm"] == "a"]),
        compare(table, "a", "b"),
    )
    crossing = 80 * math.log(4 / math.log(1.1))
    for rows, name, truth in (
        (point, "ratio", math.exp(4 * math.exp(-3.7))),
        (cells, "required", math.ceil(crossing)),
        (pairs, "factor", 2),
    ):
        assert 0.90 <= ((rows[f"{name}_low"] <= truth) & (truth <= rows[f"{name}_high"])).mean() <= 0.98


def test_comparison_at_each_k_is_paired(tmp_path):
    write_cell(tmp_path, arm="a", scale=80)
    write_cell(tmp_path, arm="b", scale=79, ks=(64, 100, 256))
    table = load(tmp_path)
    pairs, own = (
        compare(table, "a", "b", per_k=True),
        table.pivot(index="k", columns="arm", values="perplexity"),
    )
    assert list(pairs["ratio"]) == pytest.approx(list((own["a"] / own["b"])[[64, 256]]))
    assert (pairs["ratio_low"] > 1).all()  # although the two arms' own bands overlap
    assert compare(table, "a", "b")["factor"].isna().all()  # b never reaches 1.10
    with pytest.raises(IGLConfigError, match="no arm 'c'"):
        compare(table, "a", "c")


def test_merging_counts_a_cell_once(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    write_cell(a, ks=(64,), requested_ks=(64, 512), error="killed")
    write_cell(b, ks=(128, 512))
    write_cell(a, layer=1, ks=(), requested_ks=KS, error="boom", settings={"arm.size": 3})
    write_cell(b, layer=2, ks=(), requested_ks=KS, settings={"arm.size": "large"})
    table = collect([a, b, a], tmp_path / "all.parquet")
    assert list(table["status"]) == ["done"] * 3 + ["failed", "missing"] and list(table["k"][:3]) == [
        64,
        128,
        512,
    ]
    assert list(table["arm.size"][3:]) == ["3", "large"]
    pd.testing.assert_frame_equal(load(tmp_path / "all.parquet", b), table)


def test_one_model_never_has_two_names(tmp_path):
    for layer, name in enumerate(("org/m", "m")):
        for arm in ("pca", "fisher"):
            columns = {"model": name if arm == "pca" else "m", "model.name": "org/m"}
            write_cell(tmp_path, layer=layer, arm=arm, columns=columns)
    write_cell(tmp_path, model="org/other")
    table = load(tmp_path)
    assert set(table["model"]) == {"m", "org/other"} and len(compare(table, "pca", "fisher")) == 2


def test_nothing_is_interpolated_below_the_smallest_k(tmp_path):
    write_cell(tmp_path, ks=(384, 512))
    cell = required(load(tmp_path), 2.0).iloc[0]
    assert cell["required"] == 384 and pd.isna(cell["interpolated"])


def test_invalid_arguments_name_their_cause(tmp_path, cli):
    write_cell(tmp_path)
    table = load(tmp_path)
    for call, cause in (
        (lambda: required(str(tmp_path)), "`load` returns, not a str"),
        (lambda: plot_depth(required(table)), "has no .'k'"),
        (lambda: plot_curves(required(table)), "has no .'k'"),
        (lambda: plot_depth(table, 1.1), "tolerance="),
    ):
        with pytest.raises(IGLConfigError, match=cause):
            call()
    assert "writes parquet" in cli.invoke("collect", tmp_path, "-o", tmp_path / "all.csv").text
    assert "'tolerances=[1.05,1.1]'" in cli.expect_error("tolerances=1.05,1.1")
    assert "model.name=" in cli.expect_error("model=org/name")


def test_two_settings_never_share_a_name(tmp_path):
    for name, code in (("a", 1), ("b", 2)):
        write_cell(tmp_path / name, settings={"arm.code": code})
    assert load(tmp_path / "a")["arm"].unique() == ["pca"]
    assert load(tmp_path / "a", tmp_path / "b")["arm"].nunique() == 2


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"format": 1}', b"\0" * 99])
def test_an_unreadable_record_is_named_and_the_rest_is_kept(tmp_path, cli, content):
    (record := write_cell(tmp_path)).compact()
    (damaged,) = record.directory.iterdir()
    write_cell(tmp_path, layer=1)
    damaged.write_bytes(content)
    assert str(damaged) in cli.invoke("collect", tmp_path).text
    cells = load(tmp_path).drop_duplicates("cell").set_index("status")
    assert str(damaged) in cells.loc["failed", "error"] and cells.loc["done", "layer"] == 1


def test_a_newer_format_is_refused_by_name(tmp_path):
    path = next(write_cell(tmp_path).directory.iterdir())
    load(tmp_path).assign(format_version=3).to_parquet(tmp_path / "new.parquet")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    for source, named in ((tmp_path, path.name), (tmp_path / "new.parquet", "new.parquet")):
        with pytest.raises(IGLError, match=f"{named} has format 3"):
            load(source)


def test_load_sees_a_directory_as_it_is_now(tmp_path):
    write_cell(tmp_path, ks=(64,))
    collect(tmp_path, tmp_path / "results.parquet")
    write_cell(tmp_path, layer=1, ks=(64,))
    assert len(load(tmp_path)) == 2
    shutil.rmtree(tmp_path / "cells")
    assert len(load(tmp_path)) == 1


def test_the_file_has_stable_types_and_opens_anywhere(tmp_path):
    write_cell(tmp_path / "done")
    write_cell(tmp_path / "failed", ks=(), requested_ks=KS, error="boom")
    paths = [tmp_path / name / "results.parquet" for name in ("done", "failed")]
    for path in paths:
        collect(path.parent, path)
    assert pq.read_schema(paths[0]).equals(pq.read_schema(paths[1]))
    first, second = map(pd.read_parquet, paths)
    assert first.dtypes.equals(second.dtypes) and str(first["required_1.10"].dtype) == "Int64"
    assert pl.read_parquet(paths)["k"].to_list() == [*KS, None]
    assert duckdb.execute(
        'select min("required_1.10"), count(*) from read_parquet(?)', [list(map(str, paths))]
    ).fetchone() == (384, 9)


def test_a_search_answers_only_what_it_has_confirmed(tmp_path):
    write_searched_cell(tmp_path)
    write_cell(tmp_path, layer=1, tolerances=[1.01])
    table = load(tmp_path).query("layer == 0")
    assert table["required_1.10"][0] == 304 and table[["required_1.01", "reached_1.01"]].isna().all(axis=None)
    assert required(table, 1.01)[["required", "confirmed"]].iloc[0].tolist() == [768, False]
    assert "≤768" in format_summary(table, [LossBudget(1.01)]) and "≤" not in format_summary(
        table, [LossBudget(1.1)]
    )


def test_a_merge_leaves_the_directorys_own_table_alone(tmp_path, cli):
    for layer, name in enumerate("ab"):
        write_cell(tmp_path / name, layer=layer)
        cli.invoke("collect", tmp_path / name)
    for leaf in ("", "results.parquet"):
        assert cli.invoke("collect", tmp_path / "a" / leaf, tmp_path / "b" / leaf).status == 0
        tables = [pd.read_parquet(tmp_path / "a" / f"{name}.parquet") for name in ("results", "merged")]
        assert [table["cell"].nunique() for table in tables] == [1, 2]
