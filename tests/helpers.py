"""Run `igl` as a user would, on a tiny model and text."""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import model_factory
import numpy as np
import pandas as pd
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from igl.cli import main

ROOT = Path(__file__).parent.parent
IGL = str(Path(sys.executable).with_name("igl"))
FAULTY_ARM = ("--config-dir", str(ROOT / "tests" / "user_arms"), "arm=faulty")


def save_model(model, directory, corpus, bos=False):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        vocab_size=model_factory.VOCAB, special_tokens=["<pad>", "<s>", "<unk>"], show_progress=False
    )
    tokenizer.train_from_iterator([corpus.read_text(encoding="utf-8"), '\r\ufeff,;"0123456789NA'], trainer)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", pad_token="<pad>").save_pretrained(
        directory
    )
    model.save_pretrained(directory)
    return directory


def quote_override(key, value):
    return f'{key}="' + str(value).replace('"', '\\"') + '"'


@dataclass
class CommandResult:
    status: int
    text: str


class CliRunner:
    def __init__(self, directory, model, corpus, capsys):
        self.directory, self.out, self.capsys = directory, directory / "out", capsys
        self.model, self.corpus = model, corpus

    def get_arguments(self, *extra):
        """Small defaults, less those that `extra` sets."""
        defaults = [
            quote_override("model.name", self.model),
            quote_override("out", self.out),
            "data.ctx=128",
            "data.n_eval_chunks=4",
        ]
        defaults += ["data.n_fit=600", "layer=1", "grid.ks=[8,32]"]
        given = {word.partition("=")[0] for word in extra}
        if "data" not in given:
            defaults += ["data=file", quote_override("data.path", self.corpus)]
        given |= {"grid.ks"} if "grid" in given else set()
        return ["sweep", *(word for word in defaults if word.partition("=")[0] not in given), *extra]

    def invoke(self, *words):
        self.capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return CommandResult(status, "".join(self.capsys.readouterr()))

    def sweep(self, *extra):
        return self.invoke(*self.get_arguments(*extra))

    def run(self, *extra):
        result = self.sweep(*extra)
        assert result.status == 0, result.text
        return pd.read_parquet(result.text.rpartition("Results: ")[2].splitlines()[0])

    def expect_error(self, *extra):
        result = self.sweep(*extra)
        assert result.status == 1 and "Traceback" not in result.text, result.text
        return result.text

    def start(self, *extra, **options):
        """In a process of its own."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([IGL, *self.get_arguments(*extra)], **pipes, **options)

    def read_table(self):
        return pd.read_parquet(self.out / "results.parquet")

    def read_chunks(self, key):
        return np.load(self.out / "chunks" / f"{key}.npy").astype(np.int64)

    def get_mtimes(self, pattern):
        """Each matching file with the time at which it was written."""
        return {path: path.stat().st_mtime_ns for path in self.out.rglob(pattern)}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def assert_same_results(a, b):
    columns = [
        "cell",
        "layer",
        "k",
        "status",
        "perplexity",
        "intact_perplexity",
        "kl",
        "required_1.10",
        "ratio_high",
    ]
    first, second = (table[columns].sort_values(["cell", "k"], ignore_index=True) for table in (a, b))
    pd.testing.assert_frame_equal(first, second, rtol=1e-5, atol=1e-6)
