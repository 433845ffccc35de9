"""A record only grows: under concurrent writers, and under any sequence of commands and interruptions."""

import random
import threading

import pandas as pd
import pytest
from helpers import quote_override

from igl.results import load
from igl.results.columns import list_budgets
from igl.store import files
from igl.store.records import CellRecord


def test_concurrent_writers_and_compactions_lose_no_entry(tmp_path):
    missing = []

    def write_entries(writer):
        for index in range(60):
            CellRecord(tmp_path).write_entries(points={f"{writer}/{index}": {"k": index}})
            CellRecord(tmp_path).compact()
            missing.extend(
                {f"{writer}/{i}" for i in range(index + 1)} - CellRecord.read(tmp_path).points.keys()
            )

    threads = [threading.Thread(target=write_entries, args=(writer,)) for writer in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    CellRecord(tmp_path).compact()
    assert not missing and len(CellRecord.read(tmp_path).points) == 240 and len(list(tmp_path.iterdir())) == 1


def test_edited_value_is_detected(tmp_path):
    CellRecord(tmp_path).write_entries(points={"a": {"k": 1}})
    (path,) = tmp_path.iterdir()
    path.write_text(path.read_text().replace('"k":1', '"k":2'))
    assert not (record := CellRecord.read(tmp_path)).points and "hash" in record.failure["cause"]


def draw_command(rng):
    tolerances = rng.sample([1.0, 1.02, 1.05, 1.1, 1.3, 2.0], rng.randint(1, 3))
    ks = sorted(rng.sample(range(1, 65), rng.randint(1, 3)))
    grid = rng.choice([["grid=search", f"grid.step={rng.choice([1, 3, 8, 24])}"]] * 2 + [[f"grid.ks={ks}"]])
    options = [f"tolerances={tolerances}", f"kl_budgets={rng.sample([0.1, 0.5, 2.0], rng.randint(0, 2))}"]
    return [*grid, *options, f"layer={rng.choice(['1', '2', '1,2'])}", "data.ctx=32", "data.n_eval_chunks=10"]


def read_answers(table):
    """(layer, budget) -> the answer, which is infinite where no k is enough."""
    cells = table.drop_duplicates("cell").set_index("layer")
    assert cells.index.is_unique
    return {
        (layer, budget): cells.loc[layer, f"required_{budget.name}"] if is_reached else float("inf")
        for budget in list_budgets(table)
        for layer, is_reached in cells[f"reached_{budget.name}"].dropna().items()
    }


@pytest.mark.parametrize("seed", range(8))
def test_no_reported_answer_is_lost_or_loosened(cli, monkeypatch, seed):
    """The random model's curves are far from monotone. A random write is interrupted."""
    rng, reported, points, history, open_atomic = random.Random(seed), {}, set(), [], files.open_atomic
    countdown = [-1]

    def open_or_interrupt(path, **options):
        countdown[0] -= 1
        if countdown[0] == 0:
            raise rng.choice([KeyboardInterrupt(), OSError(28, "No space left on device")])
        return open_atomic(path, **options)

    cli.run(*draw_command(rng))
    monkeypatch.setattr(files, "open_atomic", open_or_interrupt)
    for _ in range(12):
        history.append(rng.choice(history) if history and rng.random() < 0.3 else draw_command(rng))
        countdown[0] = rng.choice([-1, rng.randint(1, 12)])
        result = cli.sweep(*history[-1])
        assert result.status == 0 or countdown[0] <= 0, result.text
        countdown[0] = -1
        answers = read_answers(table := load(cli.out))
        assert all(key in answers and answers[key] <= k for key, k in reported.items()), history
        rows = set(table.dropna(subset="k")[["layer", "k", "perplexity"]].itertuples(index=False))
        assert rows >= points
        reported, points = answers, rows
        if result.status == 0:
            pd.testing.assert_frame_equal(cli.read_table(), table)
            assert "missing" not in result.text and "failed" not in result.text
    other = cli.run(*draw_command(rng), quote_override("out", cli.directory / "other"))
    merged = read_answers(load(cli.directory / "other", cli.out))
    assert all(merged[key] <= k for key, k in [*reported.items(), *read_answers(other).items()])
