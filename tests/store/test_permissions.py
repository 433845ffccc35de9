"""An inaccessible path is reported, and never treated as an absent one."""

import ast
import ctypes
import glob
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_results, quote_override
from released import copy_project

from igl import IGLConfigError
from igl.config.schema import DataConfig
from igl.data.corpus import open_corpus, open_file_corpus
from igl.results import load
from igl.store.filesystem import glob_files

# What modes 744 and 700 allow another user to do with a directory.
LIST_ONLY, NO_ACCESS = 0o444, 0o000
CAPABILITY_VERSION_3, DAC_OVERRIDE_AND_READ_SEARCH = 0x20080522, 0b110


@contextmanager
def enforce_permissions():
    """Root bypasses permission bits through two Linux capabilities. Drop them from this thread."""
    if os.geteuid() != 0:
        yield
        return
    libc = ctypes.CDLL(None)
    header, capabilities = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, capabilities) == 0
    restricted = (ctypes.c_uint32 * 6)(capabilities[0] & ~DAC_OVERRIDE_AND_READ_SEARCH, *capabilities[1:])
    assert libc.capset(header, restricted) == 0
    try:
        yield
    finally:
        assert libc.capset(header, capabilities) == 0


@contextmanager
def restrict_access(path, mode):
    original_mode = path.stat().st_mode
    path.chmod(mode)
    try:
        with enforce_permissions():
            yield
    finally:
        path.chmod(original_mode)


@pytest.fixture
def corpus_tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a.txt": "A", "open/b.txt": "B", "sub/b.txt": "C", "sub/deep/b.txt": "D"}.items():
        (path := tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "d"


def read_corpus(pattern):
    return open_file_corpus(pattern, DataConfig("file")).read()[0]


PATTERNS = ["d/**", "d/**/*.txt", "**/b.txt", "d/*/b.txt", "d/*/*.txt", "d/*/deep/*", "d/[os]*/?.txt"]


@pytest.mark.parametrize("mode", [LIST_ONLY, NO_ACCESS])
@pytest.mark.parametrize("pattern", ["d", "d/sub", "d/sub/b.txt", *PATTERNS])
def test_inaccessible_corpus_directory_is_reported(corpus_tree, pattern, mode):
    with (
        restrict_access(corpus_tree / "sub", mode),
        pytest.raises(IGLConfigError, match=r"Permission denied: '.*d/sub"),
    ):
        read_corpus(pattern)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_glob_files_matches_the_standard_glob(corpus_tree, pattern):
    for text in (pattern, str(corpus_tree.parent / pattern)):
        expected = [Path(name) for name in glob.glob(text, recursive=True) if Path(name).is_file()]  # noqa: PTH207
        assert sorted(glob_files(Path(text))) == sorted(expected) != []


@pytest.mark.parametrize(("pattern", "expected"), [("d/*.txt", "A"), ("d/o*/*.txt", "B"), ("d/open", "B")])
def test_inaccessible_directory_outside_the_pattern_is_ignored(corpus_tree, pattern, expected):
    with restrict_access(corpus_tree / "sub", NO_ACCESS):
        assert read_corpus(pattern) == expected


@pytest.mark.parametrize("name", [".Trash-1000", "lost+found"])
def test_inaccessible_system_directory_is_ignored(corpus_tree, name):
    (corpus_tree / name).mkdir()
    with restrict_access(corpus_tree / name, NO_ACCESS):
        assert read_corpus("d") == "A\n\nB\n\nC\n\nD"


def test_unreadable_corpus_file_is_reported(corpus_tree):
    with restrict_access(corpus_tree / "a.txt", NO_ACCESS), pytest.raises(IGLConfigError, match="denied"):
        read_corpus("d")


@pytest.mark.parametrize("name", ["d", "d/sub/deep"])
def test_inaccessible_data_set_directory_is_reported(corpus_tree, name):
    with restrict_access(corpus_tree / "sub", LIST_ONLY), pytest.raises(IGLConfigError, match="denied"):
        open_corpus(DataConfig("hub", name=name), corpus_tree.parent)


@pytest.mark.parametrize("mode", [LIST_ONLY, NO_ACCESS])
@pytest.mark.parametrize("restricted", ["models", "models/tiny"])
def test_inaccessible_model_is_reported(cli, restricted, mode):
    cli.model = shutil.copytree(cli.model, cli.directory / "models" / "tiny")
    with restrict_access(cli.directory / restricted, mode):
        assert "Permission denied" in cli.expect_error()


@pytest.mark.parametrize("mode", [LIST_ONLY, NO_ACCESS])
@pytest.mark.parametrize("restricted", ["project", "project/out", "project/out/cells"])
def test_inaccessible_output_directory_is_reported(cli, restricted, mode):
    out = copy_project(cli.directory / "project") / "out"
    with restrict_access(cli.directory / restricted, mode):
        for command in ("status", "collect", "report"):
            assert "Permission denied" in cli.invoke(command, out).text
        assert "Permission denied" in cli.expect_error(quote_override("out", out))
        if restricted != "project/out/cells":  # there, the table lists each cell as unreadable
            with pytest.raises(PermissionError):
                load(out)


def test_inaccessible_fit_is_reported_before_any_computation(cli):
    cli.run()
    with restrict_access(cli.out / "fits", NO_ACCESS):
        text = cli.expect_error("grid.ks=[16]")
    assert "Permission denied" in text and "elapsed" not in text


@pytest.mark.parametrize("restricted", ["jobs", "jobs/*.json"])
def test_inaccessible_job_record_is_not_treated_as_an_empty_queue(cli, restricted):
    out = copy_project(cli.directory / "project") / "queued"
    with restrict_access(next(out.glob(restricted)), NO_ACCESS):
        cancellation = cli.invoke("cancel", out)
        assert cancellation.status == 1 and "Permission denied" in cancellation.text
        for command in ("status", "collect"):
            assert "Permission denied" in cli.invoke(command, out).text
        assert load(out)["status"].tolist() == ["missing", "missing"]


@pytest.mark.parametrize("restricted", ["cells/*", "cells/*/*.json"])
def test_inaccessible_result_is_neither_recomputed_nor_cached_as_failed(cli, restricted):
    expected = cli.run()
    with restrict_access(next(cli.out.glob(restricted)), NO_ACCESS):
        for overrides in ((), ("dry_run=true",)):
            assert "Permission denied" in cli.expect_error(*overrides)
        assert "Permission denied" in cli.invoke("collect", cli.out).text
    assert_same_results(expected, load(cli.out))


@pytest.mark.parametrize("mode", [LIST_ONLY, NO_ACCESS])
def test_inaccessible_config_group_is_reported(cli, mode):
    lab = copy_project(cli.directory / "project") / "lab"
    with restrict_access(lab / "arm", mode):
        assert "Permission denied" in cli.expect_error(
            "--config-dir", str(lab), "arm=glob(*)", "dry_run=true"
        )


def test_source_avoids_path_methods_that_suppress_errors():
    calls = {
        (path.relative_to(ROOT).as_posix(), node.func.attr)
        for directory in ("igl", "launchers")
        for path in (ROOT / directory).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        if node.func.attr in ("exists", "is_file", "is_dir", "glob", "rglob")
    }
    assert calls == {
        ("igl/store/filesystem.py", "glob"),  # after its own access check
        ("igl/store/files.py", "glob"),  # best-effort removal of temporary files
        ("igl/store/records.py", "is_dir"),  # `os.DirEntry`'s, which raises
    }, "use igl.store.filesystem"
