"""Resolve configs, from Hydra's overrides or from Python dicts."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from igl.config.presets import DEFAULT_PRESETS, Preset, load_presets
from igl.config.schema import SweepConfig
from igl.errors import IGLConfigError
from igl.validation import validate_choice


@dataclass
class ResolvedConfig:
    values: dict[str, Any]  # nested, with every interpolation resolved
    presets: dict[str, Preset]  # by config group, where one was selected
    arm: Any = None  # an `Arm` that `values` cannot rebuild


def _to_dict(config: DictConfig, *, resolve: bool = True) -> Any:
    return OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)


@contextmanager
def _translate_errors(key: str = "") -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise IGLConfigError(f"bad setting {error.full_key or key}: {str(error).splitlines()[0]}") from error


def resolve_settings(settings: Mapping[str, Any], literals: Mapping[str, Any]) -> ResolvedConfig:
    """Apply `settings` to the defaults, then `literals`, which are not interpolated. Keys may be dotted."""
    if not isinstance(settings, Mapping):
        raise IGLConfigError(f"config must be a dict of settings, not a {type(settings).__name__}")
    names = {group: settings[group] for group in DEFAULT_PRESETS if isinstance(settings.get(group), str)}
    presets = {g: load_presets(g)[validate_choice(g, name, load_presets(g))] for g, name in names.items()}
    defaults = {g: load_presets(g)[DEFAULT_PRESETS[g]] for g in ("data", "arm", "grid")} | presets
    config: Any = OmegaConf.merge(SweepConfig, {group: preset.values for group, preset in defaults.items()})
    escaped = {key: v.replace("${", r"\${") if isinstance(v, str) else v for key, v in literals.items()}
    for key, value in [*(item for item in settings.items() if item[0] not in names), *escaped.items()]:
        with _translate_errors(key):
            OmegaConf.update(config, key, value)
    with _translate_errors():
        return ResolvedConfig(_to_dict(config), presets)


def _has_key(config: DictConfig, key: str) -> bool:
    parent, _, name = key.rpartition(".")
    node = OmegaConf.select(config, parent)
    return isinstance(node, DictConfig) and name in node.keys()  # noqa: SIM118 (`in node` skips ???)


def compose_configs(loader: ConfigLoader, config_name: str, jobs: Sequence[Any]) -> Iterator[ResolvedConfig]:
    """A config for each list of overrides in `jobs`. Hydra composes once for each combination of presets."""
    parse_override = cache(OverridesParser.create(config_loader=loader).parse_override)
    groups = loader.list_groups("")
    is_arm_key_used: dict[str, bool] = {}

    def is_setting(text: str) -> bool:
        key = (override := parse_override(text)).key_or_group
        return not (key in groups or "/" in key or override.package or override.is_delete())

    @cache
    def load_preset(group: str, name: str) -> Preset:
        """Composed alone, since the sweep's own config and its experiments may override the values."""
        if name in load_presets(group):
            return load_presets(group)[name]
        config = loader.load_configuration("sweep_schema", [f"+{group}='{name}'"], RunMode.RUN)
        return Preset(name, _to_dict(config[group], resolve=False), f"{group}={name}")

    @cache
    def compose(choices: tuple[str, ...]) -> tuple[DictConfig, dict[str, Preset]]:
        with open_dict(config := loader.load_configuration(config_name, list(choices), RunMode.RUN)):
            names = config.pop("hydra").runtime.choices
        return config, {g: load_preset(g, names[g]) for g in DEFAULT_PRESETS if names.get(g)}

    copies: dict[object, DictConfig] = {}  # jobs that set the same keys overwrite each other's values
    for overrides in jobs:
        choices = tuple(text for text in overrides if not is_setting(text))
        settings = [parse_override(text) for text in overrides if is_setting(text)]
        keys = (
            *choices,
            *(s.input_line if isinstance(s.value(), dict) else s.key_or_group for s in settings),
        )
        config = copies[keys] = copies.get(keys) or copy.deepcopy(compose(choices)[0])
        for setting in settings:
            with _translate_errors(key := setting.key_or_group):
                if is_arm_key := key.startswith("arm.") and not setting.is_add():
                    is_arm_key_used[key] = is_arm_key_used.get(key) or _has_key(config, key)
                if not is_arm_key or _has_key(config, key):
                    OmegaConf.update(config, key, setting.value(), force_add=setting.is_add())
        with _translate_errors():
            values = _to_dict(config)
        yield ResolvedConfig(values, compose(choices)[1])
    for key in (key for key, is_used in is_arm_key_used.items() if not is_used):
        raise IGLConfigError(f"no arm of this sweep has the key {key}: see `igl sweep arm=NAME --cfg job`")
