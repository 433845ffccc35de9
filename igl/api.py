"""`igl.measure`: a sweep as one call, on a model and a text that may be in memory."""

import atexit
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from igl.config.presets import load_presets
from igl.config.schema import ModelConfig
from igl.errors import IGLConfigError, require_nlp_extra
from igl.models.snapshot import load_pretrained, resolve_snapshot
from igl.store.filesystem import is_directory
from igl.sweep.planning.compose import ResolvedConfig, resolve_settings
from igl.sweep.planning.planner import SweepInputs, create_plan
from igl.sweep.runners.local import run_locally
from igl.sweep.runners.summary import finish_sweep, raise_cell_errors, select_plan_rows
from igl.validation import to_list

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)


def _to_list(name: str, value: Any) -> list[Any]:
    if not (values := to_list(value)):
        raise IGLConfigError(f"{name}s is empty: give at least one value")
    return [int(item) if isinstance(item, Integral) else item for item in values]


def _normalize_settings(value: Any, key: str = "") -> Any:
    """Convert arrays, ranges and single values to the plain lists and numbers that a config holds."""
    if isinstance(value, Mapping):
        return {name: _normalize_settings(item, name) for name, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range):
        return [_normalize_settings(item) for item in value]
    return [value] if isinstance(value, Real) and key in ("tolerances", "kl_budgets", "ks") else value


def _get_arm_settings(arm: Any) -> tuple[Any, Any]:
    """The `arm` setting for an item of `arms`; and the item itself, unless that setting rebuilds it."""
    from igl import arms

    if isinstance(arm, str | Mapping):
        return arm, None
    if not isinstance(arm, arms.Arm):
        raise IGLConfigError(f"each of arms must be a preset's name or an igl.arms.Arm instance, not {arm!r}")
    if type(arm) is getattr(arms, name := type(arm).__name__, None):
        return {"_target_": f"igl.arms.{name}", **vars(arm)}, None
    return {"_target_": f"{type(arm).__module__}.{name}"}, arm


def _load_tokenizer(model: Any, out: Path) -> Any:
    """The tokenizer beside the checkpoint that `model` was loaded from, or None."""
    config = ModelConfig(name := getattr(model, "name_or_path", ""))
    with suppress(IGLConfigError):
        if name and is_directory(Path(name)):  # transformers would fall back to an empty vocabulary
            return resolve_snapshot(config, out / "cache", False).load_tokenizer(config)
        return load_pretrained("AutoTokenizer", name, config) if name else None
    return None


def measure(
    model: Any,
    text: Any,
    *,
    tokenizer: Any = None,
    layers: Any = "all",
    sites: Any = "hidden_states",
    arms: Any = "pca",
    seeds: Any = 42,
    out: str | PathLike[str] | None = None,
    **settings: Any,
) -> "pd.DataFrame":
    """Find the dimension that each layer needs, and return the sweep's table: a row per cell and k.

    Args:
        model: A loaded causal LM, used in place and left unchanged; or a Hub id, a directory, a preset's
            name, or a dict of the `model.*` settings.
        text: A string; a list of strings, chats or records; a `datasets.Dataset`; token ids [T] or [1, T];
            or a `pathlib.Path`.
        tokenizer: A tokenizer or its name. By default, the one of the model's checkpoint.
        layers: Block indices, negative from the end, or `"all"`. Each plural argument is one value or a list.
        sites: `"hidden_states"`, or `"residual"`, which is before the final norm in the last layer.
        arms: Presets' names or `igl.arms.Arm` instances.
        seeds: Seeds of the arms' fits.
        out: A directory to store and resume in. By default a temporary one, which lasts until exit.
        **settings: The other keys of `igl sweep`, such as `data={"ctx": 256}` or `tolerances=[1.1]`.

    Raises:
        IGLConfigError: An argument is invalid, or the model or text cannot be measured.
        IGLError: Every cell failed. If only some did, their rows have a `status` of `failed`.
    """
    require_nlp_extra("transformers", "torch")
    settings = _normalize_settings(settings)
    arm_overrides = settings.pop("arm", {})
    for key in {"layer", "site", "seed"} & settings.keys():
        raise IGLConfigError(f"igl.measure takes {key}s=, not {key}=")
    if not (isinstance(arm_overrides, Mapping) and isinstance(settings.get("data", {}), Mapping)):
        raise IGLConfigError("arm= and data= take dicts of settings: to select them, use arms= and text")
    keys = [*settings, *(f"data.{key}" for key in settings.get("data", ()))]
    for key in {"dry_run", "data.path", "data.name", "data.kind"}.intersection(keys):
        raise IGLConfigError(f"igl.measure takes no {key}; its data is the argument text")
    paths = [text] if isinstance(text, str) and len(text) < 200 else []
    has_paths = isinstance(text, list | tuple) and any(isinstance(item, PathLike) for item in text)
    if text is None or has_paths or any(os.access(path, os.F_OK) for path in paths if "\0" not in path):
        raise IGLConfigError(
            f"text={text!r} is not a text: for files, pass one pathlib.Path, which may be a glob"
        )
    inputs = SweepInputs(is_temporary=out is None)
    if isinstance(tokenizer, str | PathLike):
        tokenizer = load_pretrained("AutoTokenizer", fspath(tokenizer), ModelConfig(fspath(tokenizer)))
    inputs.load_tokenizer = None if tokenizer is None else lambda: tokenizer
    if out is None:
        atexit.register(shutil.rmtree, out := tempfile.mkdtemp(prefix="igl-"), ignore_errors=True)
    literals = {"out": fspath(out), "data.kind": "file" if isinstance(text, PathLike) else "text"}
    loaded_model = None
    if isinstance(text, PathLike):
        literals["data.path"] = fspath(text)
    else:
        inputs.text = text
    is_preset = isinstance(model, str) and model in load_presets("model") and not is_directory(Path(model))
    if is_preset or isinstance(model, Mapping):
        settings["model"] = model
    elif isinstance(model, str | PathLike):
        literals["model.name"] = fspath(model)
    else:
        from igl.models.fingerprint import snapshot_loaded_model

        for key in (key for key in settings if key.startswith("model.")):
            raise IGLConfigError(f"{key} has no effect on a loaded model: pass the model's name instead")
        (inputs.snapshot, name), loaded_model = snapshot_loaded_model(model), model
        literals |= {"model.name": name, "model.dtype": inputs.snapshot.dtype}
        inputs.load_tokenizer = inputs.load_tokenizer or partial(_load_tokenizer, model, Path(out))
    configs, unused_keys = [], set(arm_overrides)
    axes = {"layer": layers, "site": sites, "seed": seeds}
    points = [dict(zip(axes, row, strict=True)) for row in product(*map(_to_list, axes, axes.values()))]
    for arm, instance in map(_get_arm_settings, _to_list("arm", arms)):
        base = resolve_settings(settings | {"arm": arm}, literals)
        applicable = {k: v for k, v in arm_overrides.items() if k in base.values["arm"] or k == "n_fit"}
        base.values["arm"] |= applicable
        unused_keys -= applicable.keys()
        presets = {"model": load_presets("model")["distilgpt2"]} | base.presets
        configs += [ResolvedConfig(base.values | point, presets, instance) for point in points]
    if unused_keys:
        raise IGLConfigError(f"none of arms has the settings {sorted(unused_keys)}")
    try:
        plan = create_plan(configs, inputs)
        table = finish_sweep(plan, errors := run_locally(plan, workers=1, model=loaded_model))[0]
    finally:
        if inputs.is_temporary:
            shutil.rmtree(Path(out, "cache"), ignore_errors=True)
    raise_cell_errors(errors if len(errors) == len(plan.cells) else {})
    for cause in dict.fromkeys(map(str, errors.values())):
        logger.warning(f"A cell failed: {cause}")
    return select_plan_rows(table, plan)
