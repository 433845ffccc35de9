"""Build the command line that reproduces a cell from its resolved settings."""

import re
import shlex
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from igl.config.presets import DEFAULT_PRESETS, PRIMARY_KEYS, select_preset
from igl.config.schema import SweepConfig
from igl.sweep.planning.compose import ResolvedConfig

_TOP_LEVEL_KEYS = ("site", "tolerances", "kl_budgets", "precision")  # named only if not the default
_BARE_STRING = re.compile(r"(?!(null|true|false|inf|nan)$)([a-z/]|\.+/)[\w./-]*", re.ASCII | re.IGNORECASE)


def _format_value(value: Any) -> str:
    """`value` in Hydra's override grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, str) and not _BARE_STRING.fullmatch(value):
        return QuotedString(value.replace("${", r"\${"), Quote.double).with_quotes()
    return value if isinstance(value, str) else "null" if value is None else str(value).lower()


def format_command(resolved: ResolvedConfig, config_directories: list[str]) -> str:
    """The `igl sweep` command for `resolved`, without its `layer` and `out`."""
    values, defaults = resolved.values, SweepConfig()
    arguments = ["igl", "sweep", *(word for path in config_directories for word in ("--config-dir", path))]
    for group, default_name in DEFAULT_PRESETS.items():
        preset = select_preset(group, values[group], resolved.presets.get(group))
        is_default_grid = group == "grid" and preset.name == default_name
        arguments += [preset.override] if preset.override and not is_default_grid else []
        for key, value in values[group].items():
            if preset.values.get(key, ...) != value or (key == PRIMARY_KEYS[group] and not preset.override):
                prefix = "" if key in preset.values else "++"
                arguments.append(f"{prefix}{group}.{key}={_format_value(value)}")
    keys = [key for key in _TOP_LEVEL_KEYS if values[key] != getattr(defaults, key)]
    return shlex.join(arguments + [f"{key}={_format_value(values[key])}" for key in (*keys, "seed")])


def append_overrides(command: str | None, overrides: dict[str, Any]) -> str | None:
    """`command`, if there is one, with further settings."""
    return command and f"{command} {shlex.join(f'{key}={_format_value(v)}' for key, v in overrides.items())}"
