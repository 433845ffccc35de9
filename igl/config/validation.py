"""Validate a config before anything is downloaded."""

import re
from typing import Any

from igl.config.presets import get_defaults
from igl.config.schema import DTYPES, SECTION_SCHEMAS, DataConfig, ModelConfig, SweepConfig
from igl.config.site import SITE_NAMES
from igl.errors import IGLConfigError
from igl.validation import MAX_TOLERANCE, PRECISIONS, validate_choice, validate_integer, validate_positive

_SOURCE_KEYS = {"pydoc": (), "file": ("path",), "hub": ("name", "config", "revision")}  # required first


def _validate_model(model: ModelConfig) -> None:
    validate_choice("model.dtype", model.dtype, (*DTYPES, "auto"))
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", model.device):
        raise IGLConfigError(f"model.device must be auto, cpu, cuda or cuda:N, not {model.device!r}")
    for entry in model.max_memory or ():
        if not model.device_map or not re.fullmatch(r"\w+:[\d.]+[KMG]i?B", entry):
            raise IGLConfigError("model.max_memory needs model.device_map, and the form [0:70GiB,cpu:200GiB]")


def _validate_data(data: DataConfig) -> None:
    for kind, keys in _SOURCE_KEYS.items():
        for key in keys:
            if kind == data.kind and getattr(data, keys[0]) is None:
                raise IGLConfigError(f"data={kind} needs data.{keys[0]}")
            if kind != data.kind and getattr(data, key) is not None:
                raise IGLConfigError(f"data.{key} is for data={kind}, not data={data.kind}: add data={kind}")
    validate_integer("data.ctx", data.ctx, 2)
    validate_integer("data.keep_first", data.keep_first, 0, data.ctx - 2)
    validate_integer("data.seed", data.seed, 0, 2**32 - 1)
    validate_choice("data.score", data.score, ("auto", "all"))
    for key in ("n_fit", "max_chars"):
        validate_integer(f"data.{key}", getattr(data, key), 1)
    try:
        "".encode(data.encoding)
    except LookupError:
        raise IGLConfigError(
            f"data.encoding must name a codec, such as cp1252, not {data.encoding!r}"
        ) from None
    if data.n_eval_chunks == "all" and data.fit_path and data.max_chunks in (None, "all"):
        return
    name = "data.n_eval_chunks (unless all, with data.fit_path and no data.max_chunks)"
    eval_count = validate_integer(name, data.n_eval_chunks, 1)
    if data.max_chunks not in (None, "all"):
        name = "data.max_chunks (unless null or all; it includes data.n_eval_chunks)"
        validate_integer(name, data.max_chunks, eval_count + 1)


def _unescape(text: str) -> str:
    """Hydra passes a typed \\n or \\t on as two characters."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


def validate_config(values: dict[str, Any], *, is_text_in_memory: bool = False) -> SweepConfig:
    """Convert resolved `values` to a `SweepConfig`. Raises `IGLConfigError` for an invalid setting."""
    try:
        config = SweepConfig(**values | {key: cls(**values[key]) for key, cls in SECTION_SCHEMAS.items()})
    except TypeError as error:
        raise IGLConfigError(f"unknown setting: {error}") from error
    _validate_model(config.model)
    validate_choice("data.kind", config.data.kind, ["text"] if is_text_in_memory else _SOURCE_KEYS)
    _validate_data(config.data)
    validate_choice("site", config.site, SITE_NAMES)
    validate_choice("precision", config.precision, PRECISIONS)
    validate_choice("grid.kind", config.grid.kind, ("search", "list"))
    validate_integer("grid.step", config.grid.step, 1, 2**31 - 1)
    validate_integer("seed", config.seed, 0, 2**63 - 1)
    if not config.tolerances or not all(1 <= tolerance <= MAX_TOLERANCE for tolerance in config.tolerances):
        expected = f"a non-empty list of perplexity ratios from 1 to {MAX_TOLERANCE:,.0f}, such as [1.05,1.1]"
        raise IGLConfigError(f"tolerances must be {expected}, not {config.tolerances}")
    for budget in config.kl_budgets:
        validate_positive("each of kl_budgets", budget)
    if config.layer != "all" and not isinstance(config.layer, int):
        raise IGLConfigError(f"layer must be a block's index or all, not {config.layer!r}")
    if not isinstance(config.arm, dict) or not isinstance(config.arm.get("_target_"), str):
        raise IGLConfigError("the arm's config needs a _target_ that names its class")
    config.arm = get_defaults("arm", config.arm["_target_"]) | config.arm
    validate_integer("arm.n_fit", config.arm.get("n_fit", 1), 1)
    config.data.separator = _unescape(config.data.separator)
    config.data.delimiter = config.data.delimiter and _unescape(config.data.delimiter)
    if config.data.delimiter and len(config.data.delimiter) > 1:
        raise IGLConfigError(f"data.delimiter must be one character, not {config.data.delimiter!r}")
    return config
