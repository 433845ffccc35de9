"""Run every `bash` and `python` block of the README and the docs, on a small model and short chunks."""

import re
import shlex
import shutil
import sys
import textwrap
from dataclasses import fields

import matplotlib
import model_factory
import pytest
from helpers import ROOT, quote_override, save_model

from igl.config import schema as config
from igl.results.columns import FIXED

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = ("data.ctx=32", "data.n_eval_chunks=4", "data.n_fit=300")


def list_code_blocks(page):
    found = re.findall(r"^ *```(\w+)\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.M | re.S)
    return [(kind, textwrap.dedent(code)) for kind, code in found if kind in ("bash", "python", "yaml")]


@pytest.fixture(scope="module")
def small_model(tmp_path_factory, corpus):
    model = model_factory.build("gpt2", n_embd=256, n_inner=32, n_positions=512)
    return save_model(model, tmp_path_factory.mktemp("docs"), corpus)


def shrink_command(words, model):
    if words[0] != "sweep":
        return words
    words = [*words, quote_override("model.name", model), *SMALL]
    if any(re.match("arm=.*(chart|autoencoder)", word) for word in words):
        words += ["arm.steps=5", "arm.n_fit=300"]
    needs_slurm = any(word.startswith("hydra/launcher=") for word in words)
    return [*words, "dry_run=true"] if needs_slurm else words


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_code_blocks(page)], ids=lambda page: page.name
)
def test_examples_run(page, small_model, cli, corpus, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("my.txt", "wiki.test.raw"):
        shutil.copy(corpus, name)
    names = {}
    for kind, code in list_code_blocks(page):
        if file := re.match(r"# (\S+\.(py|yaml))\n", code):
            (tmp_path / file[1]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file[1]).write_text(code, encoding="utf-8")
        elif kind == "python":
            exec(code.replace('"distilbert/distilgpt2"', repr(str(small_model))), names)
        else:
            for line in code.replace("\\\n", "").splitlines():
                program, *words = shlex.split(line, comments=True)
                result = cli.invoke(*shrink_command(words, small_model))
                assert (program, result.status) == ("igl", 0), f"{line}\n{result.text}"


def test_links_resolve():
    for page in PAGES:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], page.name


def test_every_setting_and_column_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    schemas = ("Model", "Data", "Grid", "Sweep", "Chart", "Autoencoder", "Local", "Slurm")
    names = {field.name for name in schemas for field in fields(getattr(config, f"{name}Config"))}
    names |= {name for name in FIXED if not name.endswith(("_low", "_high", "_id", "_version"))}
    assert [name for name in names - {"kind", "_target_"} if not re.search(rf"[`.]{name}[`=.]", text)] == []
