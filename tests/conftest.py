import os
import random
import sys

import model_factory
import pytest
from helpers import CliRunner, save_model

if os.environ.get("PYTEST_XDIST_WORKER"):  # the workers share the cores
    import torch

    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghiklmnoprstué", k=rng.randint(1, 7))) for _ in range(300)]
    lines = [" ".join(rng.choices(words, k=rng.randint(3, 12))) + "." for _ in range(600)]
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory, corpus):
    return save_model(model_factory.build("llama"), tmp_path_factory.mktemp("tiny"), corpus)


@pytest.fixture
def cli(tmp_path, model_directory, corpus, capsys):
    return CliRunner(tmp_path, model_directory, corpus, capsys)


@pytest.fixture
def write_user_arm(tmp_path, monkeypatch):
    """Writes a preset and a module called `name`, and returns the overrides that select them."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write_arm(name, preset, source):
        monkeypatch.delitem(sys.modules, name, raising=False)
        config_directory = tmp_path / "lab"
        (config_directory / "arm").mkdir(parents=True)
        (config_directory / "arm" / f"{name}.yaml").write_text(preset)
        (config_directory / f"{name}.py").write_text(source)
        return "--config-dir", str(config_directory), f"arm={name}"

    return write_arm


@pytest.fixture
def bf16(monkeypatch):
    """Take the bf16 paths, emulated if need be."""
    monkeypatch.setattr("igl.kernels.matmul.has_fast_bf16", lambda device: True)
    monkeypatch.setattr("igl.kernels.matmul.is_onednn_enabled", lambda: False)


@pytest.fixture
def fault_directory(tmp_path, monkeypatch):
    """The directory through which a test controls and observes the `faulty` arm."""
    directory = tmp_path / "faulty"
    directory.mkdir()
    monkeypatch.setenv("FAULT_DIRECTORY", str(directory))
    return directory
