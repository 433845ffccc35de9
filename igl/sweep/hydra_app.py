"""`igl sweep`: pass a command line to Hydra."""

import os
import re
import shlex
import sys
from dataclasses import fields
from itertools import pairwise
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig

from igl.config.presets import DEFAULT_PRESETS
from igl.config.schema import ARM_SCHEMAS, ArmConfig, LocalConfig, SlurmConfig, SweepConfig
from igl.errors import IGLConfigError, format_error
from igl.store.filesystem import is_directory, list_files

_CONFIG_DIRECTORY_FLAGS = ("--config-dir", "-cd")
_FLAGS_WITH_VALUES = ("--config-name", "-cn", "--config-path", "-cp", "--cfg", "-c", "--package", "-p")
_LIST_KEYS = ("tolerances", "kl_budgets", "grid.ks")
_INFO_FLAGS = {"--cfg", "-c", "--info", "-i", "--help", "-h", "--hydra-help", "--shell-completion", "-sc"}


def _register_schemas() -> None:
    store = ConfigStore.instance()
    store.store(name="sweep_schema", node=SweepConfig)
    # Outside the `arm` group, or `arm=glob(*)` and `--help` would list them as presets.
    for target, schema in {"plain": ArmConfig, **ARM_SCHEMAS}.items():
        store.store(group="hydra/igl_arm", name=target.rpartition(".")[2].lower(), node=schema)
    store.store(group="hydra/launcher", name="local", node=LocalConfig, provider="igl")
    store.store(group="hydra/launcher", name="slurm", node=SlurmConfig, provider="igl")
    sweeper = {"_target_": "hydra_plugins.igl_launchers.sweeper.CellSweeper", "params": None}
    store.store(group="hydra/sweeper", name="cells", node=sweeper, provider="igl")


def _separate_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Flags and overrides, which Hydra cannot take in mixed order."""
    flags: list[str] = []
    overrides: list[str] = []
    for argument in arguments:
        previous = flags[-1] if flags else ""
        is_value = previous in _FLAGS_WITH_VALUES + _CONFIG_DIRECTORY_FLAGS
        if argument.startswith("--") and "=" in argument:
            flags += argument.split("=", 1)
        elif argument.startswith("-") or is_value or (previous in ("--info", "-i") and "=" not in argument):
            flags.append(argument)
        else:
            overrides.append(argument)
    return [flag for flag in flags if flag not in ("-m", "--multirun")], overrides


def _validate_overrides(overrides: list[str]) -> list[str]:
    parser, sweeps_arms = OverridesParser.create(), False
    for text in overrides:
        key, _, value = text.partition("=")
        if key in _LIST_KEYS and re.fullmatch(r"[\d., ]+", value):
            raise IGLConfigError(f"{key} takes a list: write '{key}=[{value}]'")
        try:
            sweeps_arms |= parser.parse_overrides([text])[0].is_sweep_override() and key == "arm"
        except OverrideParseException as error:
            quoted = shlex.quote(f'{key}="{value}"')
            advice = f"Quote ~, brackets or accents twice: {quoted}" if value else "Write KEY=VALUE"
            raise IGLConfigError(f"Hydra cannot read {text!r}. {advice}") from error
    # Hydra first composes with the default arm, which may lack a key that the swept arms have.
    return [f"++{text}" if sweeps_arms and text.startswith("arm.") else text for text in overrides]


def _add_config_directory(directory: Path, overrides: list[str]) -> None:
    for group in (*DEFAULT_PRESETS, "hydra/launcher"):
        list_files(directory / group, "*.yaml")  # Hydra would ignore a permission error
    settings = {field.name for field in fields(SweepConfig)} - set(DEFAULT_PRESETS)
    for key in settings & {text.partition("=")[0] for text in overrides}:
        if is_directory(directory / key):
            problem = f"Hydra treats {directory / key} as a config group instead of the setting {key}"
            raise IGLConfigError(f"{problem}: give --config-dir a directory that holds only configs")
    sys.path.append(str(directory))  # so that a user's arm can lie beside its YAML


@hydra.main(config_path="pkg://igl.conf", config_name="config", version_base="1.3")
def _run_hydra(_config: DictConfig) -> None:
    raise IGLConfigError("igl sweep runs only as a multirun: leave out --run and hydra.mode")


def run_command_line(arguments: list[str]) -> None:
    """Run `igl sweep` with `arguments`. Raises `SystemExit(1)` if a cell fails."""
    flags, overrides = _separate_arguments(arguments)
    for flag, value in pairwise(flags):
        if flag in _CONFIG_DIRECTORY_FLAGS:
            _add_config_directory(Path(value).absolute(), overrides)
    _register_schemas()
    flags += [] if _INFO_FLAGS & set(flags) else ["--multirun"]
    sys.argv = ["igl sweep", *_validate_overrides(overrides), *flags]
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints a traceback for igl's own errors
    try:
        _run_hydra()
    except HydraException as error:
        cause = None if "Could not override" in str(error) else error.__cause__
        detail = f" ({format_error(cause)})" if cause else ""
        text = str(error).partition("Config search path")[0].partition("To append to your config")[0]
        if "Could not find 'model/" in text:
            detail += "\nFor any other model, write model.name=ID or model.name=DIRECTORY"
        raise IGLConfigError(text.strip() + detail + "\nSee `igl sweep --help` for the settings") from error
