"""What each part of igl may load when it is imported."""

import subprocess
import sys

import pytest

LIGHT_PACKAGES = ["config", "curves", "store", "jobs", "results", "data", "sweep.planning", "sweep.runners"]


@pytest.mark.parametrize(
    "package", [*(f"igl.{name}" for name in LIGHT_PACKAGES), "hydra_plugins.igl_launchers"]
)
def test_package_imports_neither_torch_nor_the_hub(package):
    """A Slurm task is unpickled before HF_HUB_OFFLINE and OMP_NUM_THREADS are set."""
    script = f"""
import importlib, pkgutil, sys
import igl.cli, igl.hub, igl.api
modules = list(pkgutil.iter_modules(importlib.import_module({package!r}).__path__, {package!r} + "."))
assert [importlib.import_module(module.name) for module in modules]
print(*{{"torch", "transformers", "huggingface_hub", "datasets"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
