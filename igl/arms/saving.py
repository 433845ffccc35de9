"""Fitted arms as safetensors: the tensors by name, and their structure as JSON metadata."""

from collections.abc import Collection
from contextlib import suppress
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from igl.arms.base import FITTED_ARM_CLASSES, FittedArm
from igl.errors import IGLConfigError, format_error
from igl.store.json_codec import decode_json, encode_json

_FORMAT = 1


def serialize_arm(arm: FittedArm) -> bytes:
    """The content of the file that `save` writes."""
    tensors: dict[str, Tensor] = {}

    def to_node(value: Any, name: str) -> dict[str, Any]:
        if isinstance(value, Tensor):
            tensors[name] = value.detach().cpu().contiguous().clone()
            return {"tensor": name}
        if isinstance(value, FittedArm):
            return {"arm": vars(type(value))["_stored_name"], **to_node(value.get_fields(), name)}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {"parts": {key: to_node(item, f"{name}/{key}".lstrip("/")) for key, item in value.items()}}
        with suppress(TypeError, ValueError):
            if decode_json(encode_json(value)) == (list(value) if type(value) is tuple else value):
                return {"value": value}
        expected = "tensors, dicts of tensors such as a state_dict, and finite JSON values"
        raise IGLConfigError(f"cannot save the field {name}, a {type(value).__name__}: use {expected}")

    site = {} if getattr(arm, "fitted_layer", None) is None else {"layer": arm.fitted_layer}
    metadata = encode_json({"format": _FORMAT, **site, **to_node(arm, "")}).decode()
    return safetensors.torch.save(tensors, {"igl": metadata})


def deserialize_arm(content: bytes, trusted_modules: Collection[str] = ()) -> FittedArm:
    """The inverse of `serialize_arm`. It imports no module except `trusted_modules`."""

    def from_node(node: dict[str, Any]) -> Any:
        if "parts" not in node:
            return tensors[node["tensor"]] if "tensor" in node else node["value"]
        fields = {key: from_node(item) for key, item in node["parts"].items()}
        if "arm" not in node:
            return fields
        module, name = node["arm"]
        if module in trusted_modules:
            import_module(module)
        if (module, name) not in FITTED_ARM_CLASSES:
            problem = f"this arm needs the class {name!r} of the module {module!r}, which is not imported"
            raise IGLConfigError(f"{problem}: if you trust that module, import it first")
        return FITTED_ARM_CLASSES[module, name](**fields)

    try:
        tensors, header_size = safetensors.torch.load(content), int.from_bytes(content[:8], "little")
        root = decode_json(decode_json(content[8 : 8 + header_size])["__metadata__"]["igl"].encode())
        if root["format"] > _FORMAT:
            raise IGLConfigError(f"this arm has format {root['format']}, newer than {_FORMAT}: upgrade igl")
        arm = from_node(root | {"arm": root["arm"], "parts": root["parts"]})
        vars(arm)["fitted_layer"] = root.get("layer")
        return arm
    except IGLConfigError:
        raise
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, AttributeError) as error:
        problem = f"not a saved arm, or a corrupt one ({format_error(error)})"
        raise IGLConfigError(f"{problem}: if a sweep wrote it, delete it and run the sweep again") from error


def save(arm: FittedArm, path: str | PathLike[str]) -> None:
    """Write `arm` to `path` as safetensors. Raises `IGLConfigError` for an unsupported field."""
    Path(path).write_bytes(serialize_arm(arm))


def load(source: Any) -> FittedArm:
    """The fitted arm, on the CPU, of one row of the results table or of the file at the path `source`.

    A file never causes an import, so import the module of a custom arm first. Raises `IGLConfigError` if the
    file is absent or corrupt, or names a class that is not imported.
    """
    layer = None
    if not isinstance(row := source, str | PathLike):
        source, layer = (
            row.get(n) if hasattr(row, "get") else getattr(row, n, None) for n in ("arm_file", "layer")
        )
        if not isinstance(source, str):
            raise IGLConfigError("give a path, or one row of a fitted cell, such as table.iloc[0]")
    try:
        arm = deserialize_arm(Path(source).read_bytes())
    except FileNotFoundError as error:
        remedy = "if its directory has moved, load the table from there; otherwise rerun its sweep"
        raise IGLConfigError(f"{source} does not exist: {remedy}") from error
    if arm.fitted_layer is None and layer is not None:  # format 1 has it only in the table
        vars(arm)["fitted_layer"] = int(layer)
    return arm
