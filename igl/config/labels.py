"""Format resolved settings as labels and as table columns."""

import json
import math
from typing import Any

from igl.config.presets import PRIMARY_KEYS, Preset, select_preset

LABEL_GROUPS = ("model", "data", "arm")
_PLACEMENT_KEYS = ("device", "device_map", "max_memory")  # where a model runs changes no result


def _format_value(value: Any) -> str:
    is_plain = isinstance(value, str) and value.isprintable()
    return value if is_plain else json.dumps(value, separators=(",", ":"))


def format_label(group: str, values: dict[str, Any], chosen: Preset | None, precision: str) -> str:
    """A preset's name and the `values` that differ from it, such as `fisher[damping=0.5]`."""
    name, defaults, _ = select_preset(group, values, chosen)
    changes = {key: value for key, value in values.items() if defaults.get(key, ...) != value}
    if group == "model":
        changes = {key: value for key, value in changes.items() if key not in _PLACEMENT_KEYS}
        changes |= {"precision": precision} if precision != "exact" else {}
    text = ",".join(f"{key}={_format_value(value)}" for key, value in changes.items())
    return f"{name}[{text}]" if text else name


def _to_scalar(value: Any) -> Any:
    """A value that strict JSON and a parquet column can both hold."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    is_oversized = isinstance(value, int) and not -(2**63) <= value < 2**63
    return _format_value(value) if is_oversized or isinstance(value, list | dict) else value


def flatten_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The settings by dotted name, each as a scalar whose type does not depend on the value."""
    flat = {f"{group}.{key}": value for group in PRIMARY_KEYS for key, value in config[group].items()}
    flat |= {key: config[key] for key in ("precision", "tolerances", "kl_budgets")}
    if flat["grid.ks"] is not None:
        flat["grid.kind"] = "list"
    if flat["data.max_chunks"] is not None:  # an integer or "all"
        flat["data.max_chunks"] = str(flat["data.max_chunks"])
    return {key: _to_scalar(value) for key, value in flat.items()}
