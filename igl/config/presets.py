"""The built-in presets, read without Hydra."""

from dataclasses import asdict
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import yaml

from igl.config.schema import ARM_SCHEMAS, SECTION_SCHEMAS, ArmConfig

DEFAULT_PRESETS = {"model": "distilgpt2", "data": "pydoc", "arm": "pca", "grid": "search"}
PRIMARY_KEYS = {"model": "name", "data": "kind", "arm": "_target_", "grid": "kind"}  # what a preset denotes


class Preset(NamedTuple):
    name: str
    values: dict[str, Any]  # defaults included
    override: str  # the command-line argument that selects it; empty if `values` must be spelt out


def get_defaults(group: str, primary_value: str) -> dict[str, Any]:
    """The default values of a config group, for one value of its primary key."""
    schema = SECTION_SCHEMAS.get(group) or ARM_SCHEMAS.get(primary_value, ArmConfig)
    return asdict(schema()) | {PRIMARY_KEYS[group]: primary_value}


@cache
def load_presets(group: str) -> dict[str, Preset]:
    """The built-in presets of a config group, by name."""
    presets = {}
    for path in sorted(files("igl.conf").joinpath(group).iterdir(), key=str):
        name, values = path.name.removesuffix(".yaml"), yaml.safe_load(path.read_bytes())
        values.pop("defaults", None)
        values = get_defaults(group, values[PRIMARY_KEYS[group]]) | values
        presets[name] = Preset(name, values, f"{group}={name}")
    return presets


def select_preset(group: str, values: dict[str, Any], chosen: Preset | None) -> Preset:
    """The preset that `values` derive from: `chosen`, unless its primary key was overridden."""
    primary_value = values[PRIMARY_KEYS[group]]
    if chosen and chosen.values.get(PRIMARY_KEYS[group]) == primary_value:
        return chosen
    name = primary_value.rpartition(".")[2].lower() if group == "arm" else primary_value
    defaults, built_in = get_defaults(group, primary_value), load_presets(group).get(name)
    return built_in if built_in and built_in.values == defaults else Preset(name, defaults, "")
