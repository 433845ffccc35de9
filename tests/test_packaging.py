"""An installed igl works away from the clone."""

import shutil
import site
import subprocess
import sys
import venv

import pytest
from helpers import ROOT

GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The work tree as a repository of its own, so that building leaves nothing in the real one."""
    directory = tmp_path / "repository"
    for name in ("igl", "launchers"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    for command in (("init",), ("add", "."), ("commit", "-m", "all")):
        run(*GIT, *command, cwd=directory)
    return directory


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_sweep_from_another_directory(source, repository, cli, tmp_path):
    target = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", repository)
        (target,) = (repository / "dist").glob("*.whl")
    environment = tmp_path / "environment"
    venv.create(environment)
    (packages,) = environment.glob("lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-deps", target)
    # The dependencies are borrowed. A path in a .pth file does not bring the editable igl along.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    for name, installed in (
        ("igl", "igl"),
        ("launchers/hydra_plugins", "hydra_plugins"),
    ):
        files = [path for path in (repository / name).rglob("*") if path.is_file()]
        assert [
            p for p in files if not (packages / installed / p.relative_to(repository / name)).exists()
        ] == []
    shutil.rmtree(repository)
    assert str(packages) in run(
        environment / "bin/python", "-c", "import igl; print(igl.__file__)", cwd=tmp_path
    )
    assert "Required k" in run(environment / "bin/igl", *cli.get_arguments(), cwd=tmp_path)
    assert "report.html" in run(environment / "bin/igl", "report", cli.out, cwd=tmp_path)
