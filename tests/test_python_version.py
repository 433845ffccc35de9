"""The Python that igl requires, and the one that it records."""

import ast
import os
import platform
import shutil
import subprocess
import sys
import tomllib
import venv
from pydoc_data import topics

import pytest
from helpers import ROOT
from released import PROJECT

from igl.results import load

REQUIRED_VERSION = (ROOT / ".python-version").read_text().strip()


def test_metadata_and_readme_name_the_required_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["requires-python"] == f">={REQUIRED_VERSION}"
    assert f"Python {REQUIRED_VERSION}" in (ROOT / "README.md").read_text("utf-8")


def test_source_parses_as_python_3_12():
    paths = [path for name in ("igl", "launchers", "benchmarks") for path in (ROOT / name).rglob("*.py")]
    assert paths and all(ast.parse(path.read_bytes(), path, feature_version=(3, 12)) for path in paths)


def write_old_python(path):
    """An interpreter that reports version 3.9.2, which sorts after 3.15 as text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"""#!/bin/sh
[ "$1" = --version ] && echo Python 3.9.2 && exit
[ "$1" = -c ] && exec '{sys.executable}' -c "import sys; sys.version_info = (3, 9, 2); $2"
exit 99
""")
    path.chmod(0o755)
    return path


def run_make(directory, *arguments):
    for name in ("Makefile", ".python-version", "pyproject.toml"):
        shutil.copy(ROOT / name, directory)
    # pip stops at this option, so nothing is installed.
    (directory / "requirements-dev.txt").write_text("--stop-here")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    return subprocess.run(
        ["make", *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("target", ["sweep", "test", "lint", "install"])
def test_make_stops_on_an_old_python(target, tmp_path):
    result = run_make(tmp_path, target, f"PYTHON={write_old_python(tmp_path / 'python3')}")
    assert result.returncode != 0 and not (tmp_path / ".venv").exists()
    assert f"needs Python {REQUIRED_VERSION}" in result.stderr and "3.9.2" in result.stderr


def test_make_replaces_an_environment_from_an_old_python(tmp_path):
    python = write_old_python(tmp_path / ".venv" / "bin" / "python")
    assert "stop-here" in run_make(tmp_path, "install", f"PYTHON={sys.executable}").stderr
    assert subprocess.check_output([python, "--version"], text=True).split()[1] == platform.python_version()


def test_make_keeps_a_current_environment_that_lacks_pip(tmp_path):
    venv.create(tmp_path / ".venv", symlinks=True)
    (marker := tmp_path / ".venv" / "marker").touch()
    assert (
        "stop-here"
        in run_make(tmp_path, "install", f"PYTHON={write_old_python(tmp_path / 'python3')}").stderr
    )
    assert marker.exists()


def test_table_and_report_give_the_python_version(cli):
    assert set(cli.run()["python_version"]) == {platform.python_version()}
    assert cli.invoke("report", cli.out).status == 0
    assert f"python {platform.python_version()}" in (cli.out / "report.html").read_text("utf-8")


@pytest.mark.parametrize("source", ["out", "out/results.parquet"])
def test_python_version_is_null_for_released_results(cli, source):
    (new_cell,) = set(cli.run()["cell"])
    for table in (load(PROJECT / source), load(PROJECT / source, cli.out)):
        assert table["python_version"].dtype == table["torch_version"].dtype
        assert table["python_version"].notna().tolist() == (table["cell"] == new_cell).tolist()


def test_pydoc_of_another_python_gives_separate_cells(cli, monkeypatch):
    cli.run("data=pydoc")
    monkeypatch.setattr(topics, "topics", dict(list(topics.topics.items())[::2]))
    cells = cli.run("data=pydoc").drop_duplicates("cell")
    assert cells[["cell", "data", "data_id", "eval_hash"]].nunique().tolist() == [2, 2, 2, 2]
