"""Corpora as people save them give the tokens of the clean text, or an error that names the cause."""

import csv
import gzip
import io
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pydoc_data.topics import topics

import datasets
import model_factory
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import quote_override, save_model
from transformers import AutoTokenizer

from igl import IGLConfigError
from igl.config.schema import DataConfig
from igl.data import formats
from igl.data.corpus import open_corpus
from igl.data.tokens import encode_text

ROWS = ["NA", 'café, "quoted"; and\na second line', "007", "2020-01-02"]
CLEAN = "\n\n".join(ROWS)
BOM = b"\xef\xbb\xbf"


def to_csv(rows, delimiter=",", end="\n"):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([("id", "text"), *enumerate(rows)])
    return buffer.getvalue().replace("\n", end).encode()


def to_jsonl(rows, end="\n"):
    return "".join(json.dumps({"id": 1, "text": row}, ensure_ascii=False) + end for row in rows).encode()


def read(path, **settings):
    return open_corpus(DataConfig("file", path=str(path), **settings), path.parent).read()[0]


GAPPED = [None, ROWS[0], "", *ROWS[1:], " "]
FRAME = pd.DataFrame({"text": ROWS, "label": [0, None, 1, 10.0**30]})
FILES = {
    "plain.txt": CLEAN.encode(),
    "windows.TXT": BOM + CLEAN.replace("\n", "\r\n").encode(),
    "text.raw.GZ": gzip.compress(CLEAN.encode()),
    "rows.jsonl": to_jsonl(GAPPED),
    "windows.JSONL": BOM + to_jsonl(ROWS, "\r\n\r\n"),
    "rows.JSONL.GZ": gzip.compress(to_jsonl(ROWS)),
    "list.json": json.dumps([{"text": row} for row in ROWS], indent=1).encode(),
    "rows [1].csv": to_csv(GAPPED),
    "excel.CSV": BOM + to_csv(ROWS, end="\r\n"),
    "rows.CSV.GZ": gzip.compress(to_csv(ROWS)),
    "rows.tsv": to_csv(ROWS, "\t"),
    "rows.jl": to_jsonl(ROWS),
    "rows.jsonlines": to_jsonl(ROWS),
    "rows.jsonl.zst": pa.compress(to_jsonl(ROWS), "zstd", asbytes=True),
    "joined.jsonl": BOM + to_jsonl(ROWS[:2]) + BOM + to_jsonl(ROWS[2:]),
    "joined.csv": BOM + to_csv(ROWS[:2]) + BOM + to_csv(ROWS[2:]),
    "reordered.csv": to_csv(ROWS[:2]) + b"text,id\n007,1\n2020-01-02,2\n",
    "columns as lists.json": json.dumps({"text": ROWS, "labels": [0, 1, 0, 1]}).encode(),
    "semicolon.csv": to_csv(ROWS, ";"),
    "tabs.csv": to_csv(ROWS, "\t"),
    "separator.csv": b"sep=;\n" + to_csv(ROWS, ";"),
    "titled.csv": b"Export of May,\n,\n" + to_csv(ROWS),
    "header.csv": to_csv(ROWS).replace(b"id,text", b"Id, Text "),
    "export.txt": to_csv(ROWS, "\t", "\r\n"),
    "pandas.csv": FRAME.to_csv().encode(),
    "period.parquet": FRAME.assign(month=pd.Period("2020-01")).to_parquet(),
    "wrapped.json": json.dumps({"kind": "plain", "records": [{"Text": row} for row in ROWS]}).encode(),
    **{
        f"{name}.json": FRAME.to_json(orient=name).encode() for name in ("columns", "index", "split", "table")
    },
    "rows.PARQUET": pd.DataFrame({"text": GAPPED, "id": 1}).to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_clean_text(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == CLEAN


@pytest.mark.parametrize(("name", "write"), [("a.csv", to_csv), ("a.jsonl", to_jsonl)])
@pytest.mark.parametrize("rows", [["007", "1.50"], ["true", "false"], ['{"a":  1}', "[1,  2]"]])
def test_text_that_looks_like_values_stays_text(tmp_path, name, write, rows):
    (tmp_path / name).write_bytes(write(rows))
    assert read(tmp_path / name) == "\n\n".join(rows)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("latin.txt", CLEAN.encode("cp1252"), "data.encoding"),
        ("wide.txt", CLEAN.encode("utf-16"), "data.encoding"),
        ("bare.txt", "plain".encode("utf-16-le"), "data.encoding"),
        ("latin.csv", to_csv(ROWS).decode().encode("cp1252"), "data.encoding"),
        ("latin.jsonl", to_jsonl(ROWS).decode().encode("cp1252"), "data.encoding"),
        ("other.csv", b"id,body\n1,a\n", r"no column 'text', only \['id', 'body'\]"),
        ("other.jsonl", b'{"body": "a"}\n', r"only \['body'\]"),
        (
            "keys.jsonl",
            b'{"text":"A"}\n{"content":"B"}\n{"text":"C"}',
            r"line 2: 1 rows .* only \['content'\]",
        ),
        ("mixed.json", b'[{"text":"a"},{"text":5}]', "2: its text is not text"),
        ("short.csv", b"id,label,text\n1,0,first\nsecond\n2,1,b\n", "line 3 has fewer fields"),
        ("surrogate.jsonl", b'{"text":"a \\ud83d b"}', "line 1: .*surrogate"),
        ("chat.jsonl", b'{"messages": [{"role": "user", "text": "Hi"}]}', "needs role and content"),
        ("types.csv", b"id,type,content\n1,text,Hello\n2,image,cat\n", "no column 'text'"),
        ("train.bin", np.arange(99, dtype=np.uint16).tobytes(), "np.fromfile"),
        ("raw.npy", np.arange(99, dtype=np.uint16).tobytes(), "np.fromfile"),
        ("book.xlsx", b"PK", "save it as CSV"),
        ("paper.pdf", b"%PDF", "export it"),
        ("ids.pt", b"PK", "np.save"),
        ("twice.csv", b"Text,TEXT \n1,2\n", "several columns"),
        ("lists.json", b'{"a": [{"text": "x"}], "b": [{"text": "y"}]}', "several lists"),
        ("stray.csv", b"text\none, two\nthree, four\n", "more fields"),
        ("broken.jsonl", to_jsonl(["a"] * 300) + b"{,}", "line 301 "),
        ("speech.tsv", b'text\n"Hello," he said.\n', "data.quoted=false"),
        ("open.tsv", b'text\n"Hello\nthere\n', "data.quoted=false"),
        ("numbers.jsonl", b'{"text": 3}\n', "not text"),
        ("cut.txt.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot be read"),
    ],
)
def test_unreadable_file_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(IGLConfigError, match=cause):
        read(tmp_path / name)


def test_quotation_marks_can_be_text(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Hello," he said.\n2\t"Open\n3\tend\n')
    assert read(tmp_path / "a.tsv", quoted=False) == '"Hello," he said.\n\n"Open\n\nend'


def test_long_rows_and_keys_that_come_late(tmp_path):
    rows = ["a" * 1_000_000] * 11
    (tmp_path / "a.jsonl").write_bytes(to_jsonl(rows) + b'{"id": "x", "new": [1], "text": "b"}')
    (tmp_path / "a.csv").write_bytes(to_csv([*rows, "b"]))
    assert read(tmp_path / "a.jsonl") == read(tmp_path / "a.csv") == "\n\n".join([*rows, "b"])


def test_directories_and_globs_are_read_in_order(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, text in {"b.txt": "two", "a.txt": "one", "sub/c.txt": "three", ".DS_Store": "\0"}.items():
        (tmp_path / name).write_text(text)
    assert read(tmp_path, separator="|") == "one|two|three" and read(tmp_path / "*.txt") == "one\n\ntwo"
    (tmp_path / "d.jsonl").write_bytes(to_jsonl(ROWS))
    with pytest.raises(IGLConfigError, match="different kinds"):
        read(tmp_path)


def test_directory_follows_symlinks_and_leaves_out_auxiliary_files(tmp_path, caplog):
    for name in ("d/a.txt", "d/a.txt~", "d/a.txt.bak", "d/README.md", "d/LICENSE", "d/b.png", "other/b.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "d" / "sub").symlink_to(tmp_path / "other")
    (tmp_path / "other" / "loop").symlink_to(tmp_path / "d")
    assert read(tmp_path / "d") == "d/a.txt\n\nother/b.txt" and "README.md" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["plain.txt", "rows.jsonl", "rows.tsv"])
def test_encoding_setting_gives_the_clean_text(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FILES[name].decode().encode(encoding))
    assert read(tmp_path / name, encoding=encoding) == CLEAN


@pytest.mark.parametrize("name", ["rows [1].csv", "semicolon.csv", "rows.jsonl", "period.parquet"])
def test_hub_and_file_read_the_same_text(tmp_path, name):
    (directory := tmp_path / "[v2] a::b").mkdir()
    (path := directory / f"test.{name.rpartition('.')[2]}").write_bytes(FILES[name])
    assert open_corpus(DataConfig("hub", name=str(directory)), tmp_path).read()[0] == read(path) == CLEAN


@pytest.mark.parametrize("has_splits", [True, False])
def test_saved_dataset_is_read_without_its_cache_files(tmp_path, has_splits):
    dataset = datasets.Dataset.from_dict({"text": ROWS})
    (datasets.DatasetDict(test=dataset) if has_splits else dataset).save_to_disk(path := tmp_path / "saved")
    datasets.load_from_disk(path).map(lambda row: row | {"extra": 1})
    assert open_corpus(DataConfig("hub", name=str(path)), tmp_path).read()[0] == read(path) == CLEAN


def test_limits_apply_to_the_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_MAX_JSON_CHARS", 1000)
    monkeypatch.setattr(formats, "_MAX_LINE_CHARS", 1000)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b"\n" + json.dumps([{"text": "a"}] * 999).encode()))
    (tmp_path / "a.jsonl").write_bytes(to_jsonl(["a", "b" * 2000]))
    for name, cause in (("a.json.gz", "JSON Lines"), ("a.jsonl", "line 2 is above the limit")):
        with pytest.raises(IGLConfigError, match=cause):
            read(tmp_path / name)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl", "a.csv", "a.parquet", "many"])
def test_long_corpus_is_sampled_across_its_length(tmp_path, name):
    frame, path = pd.DataFrame({"text": [f"row {index:05}" for index in range(50_000)]}), tmp_path / name
    if name == "many":
        path.mkdir()
        for index in range(500):
            frame[100 * index : 100 * index + 100].to_csv(path / f"{index:03}.txt", index=False)
    elif name == "a.jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif name == "a.parquet":
        frame.to_parquet(path, row_group_size=500)
    else:
        frame.to_csv(path, index=False)
    text = read(path, max_chars=50_000)
    counts = np.bincount([int(number) // 5000 for number in re.findall(r"row (\d{5})", text)], minlength=10)
    assert 45_000 < len(text) <= 50_000 and counts.min() > 0.6 * counts.mean()
    assert read(path, max_chars=50_000, shuffle=False).count("row 0") > 4000


def test_long_rows_are_sampled_across_the_corpus(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(to_jsonl([f"{index:03} " * 2500 for index in range(200)]))
    assert max(read(tmp_path / "a.jsonl", max_chars=160_000).split()) > "190"


def test_only_the_start_of_a_huge_corpus_is_read_without_shuffling(cli, corpus):
    text, huge = corpus.read_text(encoding="utf-8"), cli.directory / "huge.txt"
    huge.write_text(text * 3, encoding="utf-8")
    os.truncate(huge, 50 << 30)  # sparse
    result = cli.sweep(quote_override("data.path", huge), f"data.max_chars={len(text)}", "data.shuffle=false")
    assert "Using the start of" in result.text and text.partition("\n")[0] in result.text
    assert cli.run("data.shuffle=false")["cell"].nunique() == 1


def test_every_source_of_the_same_tokens_is_the_same_cell(cli, corpus, model_directory):
    text, hub = corpus.read_text(encoding="utf-8"), cli.directory / "hub"
    np.save(
        cli.directory / "ids.npy",
        np.array(AutoTokenizer.from_pretrained(model_directory)(text).input_ids, np.uint16),
    )
    (hub / "raw").mkdir(parents=True)
    pd.DataFrame({"body": text.split("\n")}).to_parquet(hub / "raw" / "test-00000-of-00001.parquet")
    card = "---\nconfigs:\n- config_name: raw\n  data_files:\n  - split: test\n    path: raw/test-*\n---\n"
    (hub / "README.md").write_text(card)
    from_hub = (
        "data=hub",
        quote_override("data.name", hub),
        "data.config=raw",
        "data.column=body",
        r'data.separator="\n"',
    )
    for source in ((), (quote_override("data.path", cli.directory / "ids.npy"),), from_hub):
        assert cli.run(*source)["cell"].nunique() == 1
    assert "test" in cli.expect_error(*from_hub, "data.split=train")


def test_the_wikitext_preset_keeps_empty_rows(cli):
    assert "skip_empty: false" in cli.invoke("sweep", "data=wikitext2", "--cfg", "job").text
    (cli.directory / "a.jsonl").write_bytes(to_jsonl(["a", "", "b"]))
    assert read(cli.directory / "a.jsonl", skip_empty=False) == "a\n\n\n\nb"


def test_every_chunk_starts_with_exactly_one_bos(cli, corpus):
    directory = save_model(model_factory.build("llama"), cli.directory / "m", corpus, bos=True)
    marked = cli.directory / "marked.txt"
    marked.write_text("<s>" + corpus.read_text(encoding="utf-8").replace("\n", "<s>"), encoding="utf-8")
    cli.run(
        quote_override("model.name", directory),
        quote_override("data.path", marked),
        "data.ctx=16",
        "data.max_chunks=all",
    )
    chunks = np.concatenate([np.load(path) for path in (cli.out / "chunks").iterdir()])
    assert (chunks[:, 0] == 1).all() and (chunks[:, 1] != 1).all()


def test_pydoc_has_no_repeated_paragraph(tmp_path):
    paragraphs = open_corpus(DataConfig("pydoc"), tmp_path).read()[0].split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M", None]
)
@pytest.mark.parametrize(
    "middle", ["日本語 🙂" * 99, "=" * 3001, " " * 2001], ids=["unicode", "long word", "spaces"]
)
def test_windows_give_the_tokens_of_one_string(name, middle, model_directory):
    tokenizer, text = (
        AutoTokenizer.from_pretrained(name or model_directory),
        topics["types"] + middle + topics["formatstrings"],
    )
    assert encode_text(tokenizer, text, window=701, margin=128).tolist() == tokenizer(text).input_ids


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403 if "gated" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


def test_a_mistyped_gated_or_unreachable_model_gets_one_line(cli):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(cli.directory / "hf")}

        def expect_error(name):
            (line,) = cli.start(f"model.name=org/{name}", env=os.environ | hub).communicate()[0].splitlines()
            return line

        assert "is gated" in expect_error("gated") and "check the spelling" in expect_error("typo")
        server.shutdown()
    assert "unreachable" in expect_error("any")
