"""Fit and evaluation share no document and no repeated text, and chunks hold only what should be scored."""

import model_factory
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import quote_override, save_model
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer

import igl.arms
import igl.nlp
from igl.config.schema import DataConfig
from igl.data.chunks import select_segments, split_chunks
from igl.data.tokens import TokenStream


def split_ids(ids, fit_ids=None, **settings):
    streams = [TokenStream(x, None, [], "") for x in (ids, fit_ids) if x is not None]
    return split_chunks(DataConfig("file", **settings), *streams)


def test_evaluation_documents_are_rarely_in_the_fit():
    """Documents have about the lengths of Wikipedia's featured articles."""
    shares = []
    for seed in range(20):
        lengths = np.random.default_rng(seed).lognormal(8.2, 0.65, 62).astype(int)
        documents = np.repeat(np.arange(62), lengths)
        split = split_ids(np.arange(len(documents)), seed=seed)
        evaluation, fit = (documents[np.concatenate(part)] for part in (split.evaluation, split.fit_pool))
        shares.append(np.isin(evaluation, fit).mean())
    assert np.mean(shares) < 0.25


@pytest.mark.parametrize(("chunk_count", "eval_count"), [(2, 1), (21, 20), (50, 20), (560, 20), (9000, 20)])
def test_segments_are_disjoint_and_every_chunk_is_equally_likely(chunk_count, eval_count):
    counts = np.zeros(chunk_count)
    for seed in range(500):
        evaluation, pool = select_segments(chunk_count, eval_count, 512, seed)
        assert len(set(evaluation)) == eval_count and len(pool) and not set(evaluation) & set(pool)
        counts[evaluation] += 1
    assert all(abs(part.mean() / counts.mean() - 1) < 0.2 for part in np.array_split(counts, 2))


@pytest.mark.parametrize("shift", [0, 1, 77])
def test_shifted_copy_of_evaluation_text_is_left_out_of_the_fit(shift, caplog):
    ids = np.arange(128 * 4)
    fit_ids = np.concatenate([np.arange(1000, 2000 + shift), ids, np.arange(3000, 4000)])
    split = split_ids(ids, fit_ids, ctx=128, n_eval_chunks="all")
    assert all(np.isin(chunk, ids).sum() < 50 for chunk in split.fit_pool)
    assert len(split.fit_pool) >= 14 and "repeat evaluation text" in caplog.text


def split_rows(rows, **settings):
    stream = TokenStream(np.concatenate(rows), list(map(len, rows)), [], "")
    return split_chunks(DataConfig("file", **settings), stream)


def test_packed_rows_are_split_as_running_text():
    ids = np.arange(512 * 300)
    actual, expected = split_rows(np.split(ids, 300)), split_ids(ids)
    assert np.array_equal(actual.evaluation + actual.fit_pool, expected.evaluation + expected.fit_pool)


def test_evaluated_prompt_is_left_out_of_the_fit_but_a_system_prompt_is_not():
    rng = np.random.default_rng(0)
    system, prompts = rng.integers(999, size=60), rng.integers(999, size=(100, 80))
    rows = [np.r_[~system, ~prompt, rng.integers(999, size=5)] for prompt in prompts for _ in range(4)]
    split = split_rows(rows, n_eval_chunks=4)
    evaluated, fitted = ({row[:140].tobytes() for row in part} for part in (split.evaluation, split.fit_pool))
    assert evaluated.isdisjoint(fitted) and len(evaluated | fitted) == 100


def test_padding_of_rows_is_removed_or_refused(model_directory):
    rng, data = np.random.default_rng(0), {"ctx": 64, "n_eval_chunks": 2, "n_fit": 200}
    rows = [rng.integers(3, 70, rng.integers(5, 30)).tolist() for _ in range(50)]

    def measure_cell(left, right):
        text = [{"input_ids": left + row + right} for row in rows]
        return igl.measure(model_directory, text, layers=1, data=data, grid={"ks": [8]})["cell"][0]

    assert measure_cell([], []) == measure_cell([0] * 3, [0] * 12)
    with pytest.raises(igl.IGLConfigError, match="padding"):
        measure_cell([], [77] * 12)


def test_text_that_only_repeats_itself_is_refused():
    with pytest.raises(igl.IGLConfigError, match="repeat"):
        split_ids(np.tile(np.arange(128), 30), ctx=32, n_eval_chunks=8)


def test_padding_is_removed_or_refused(cli):
    ids, path = np.random.default_rng(0).integers(3, 200, (300, 8)), cli.directory / "ids.npy"
    np.save(path, ids.ravel())
    expected = cli.run(quote_override("data.path", path))
    np.save(path, np.pad(ids, [(0, 0), (0, 24)]).ravel())
    assert list(cli.run(quote_override("data.path", path))["cell"]) == list(expected["cell"])
    np.save(path, np.pad(ids, [(0, 0), (0, 24)], constant_values=77).ravel())
    assert "padding" in cli.expect_error(quote_override("data.path", path))


def test_fewer_states_than_the_width_are_refused(cli):
    assert "cannot span" in cli.expect_error("data.n_fit=16")


@pytest.mark.parametrize("source", ["template", "post_processor", "setting"])
def test_chunks_begin_with_the_whole_prefix(cli, corpus, source):
    directory = save_model(model_factory.build("llama"), cli.directory / "m", corpus)
    tokenizer, prefix = AutoTokenizer.from_pretrained(directory), [1] if source == "template" else [1, 2]
    if source == "template":
        tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    elif source == "post_processor":
        special_tokens = [("<s>", 1), ("<unk>", 2)]
        processor = processors.TemplateProcessing(single="<s> <unk> $A", special_tokens=special_tokens)
        tokenizer.backend_tokenizer.post_processor = processor
    tokenizer.save_pretrained(directory)
    settings = ['data.prefix="<s><unk>"'] if source == "setting" else []
    row = cli.run(quote_override("model.name", directory), "grid.ks=[8]", *settings).iloc[0]
    stored = cli.read_chunks(row.eval_hash)
    ids = torch.tensor(np.where(stored < 0, ~stored, stored))
    assert (ids[:, : len(prefix)] == torch.tensor(prefix)).all()
    model, labels = AutoModelForCausalLM.from_pretrained(directory), ids.clone()
    labels[:, : len(prefix)] = -100
    with igl.nlp.patched(model, 1, igl.arms.load(row), 8, keep_first=len(prefix)), torch.no_grad():
        assert row.perplexity == pytest.approx(float(model(ids, labels=labels).loss.exp()), rel=1e-4)


def test_bpe_dropout_changes_no_token(model_directory, corpus):
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    settings = {"layers": 1, "data": {"ctx": 128, "n_eval_chunks": 4, "n_fit": 600}, "grid": {"ks": [8]}}
    expected = igl.measure(model_directory, corpus, **settings)
    tokenizer.backend_tokenizer.model.dropout = 0.3
    actual = igl.measure(model_directory, corpus, tokenizer=tokenizer, **settings)
    pd.testing.assert_series_equal(actual["eval_hash"], expected["eval_hash"])


def test_sinks_do_not_decide_the_explained_variance(model_directory):
    model, ids = (
        AutoModelForCausalLM.from_pretrained(model_directory),
        np.random.default_rng(0).integers(9, 200, 4096),
    )
    model.get_input_embeddings().weight.data[5] *= 1e4
    ids[8::16] = 5
    data = {"ctx": 128, "n_eval_chunks": 4, "n_fit": 2000, "shuffle": False}
    row = igl.measure(model, ids, layers=1, data=data, grid={"ks": [4]}).iloc[0]
    with torch.no_grad():
        chunks = torch.tensor(ids[:512]).view(4, 128)
        states = model(chunks, output_hidden_states=True).hidden_states[2][:, 1:-1][chunks[:, 1:-1] != 5]
    error = (igl.arms.load(row)(states, 4) - states).square().sum()
    expected = 1 - float(error / (states - states.mean(0)).square().sum())
    assert row.explained_variance == pytest.approx(expected, abs=1e-4)
    assert row.explained_variance < 0.6 and row.sink_share == pytest.approx(8 / 126)
