"""Make a snapshot of a model that is already loaded, keyed by everything that decides its output."""

import hashlib
import json
import uuid
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import nn

from igl.errors import IGLConfigError
from igl.models.replica import replicate_module
from igl.models.snapshot import ModelSnapshot, read_dimensions
from igl.store.hashing import hash_json

_HASH_BLOCK_BYTES = 1 << 26
_LIBRARIES = ("torch", "transformers", "transformers_modules", "peft", "accelerate", "bitsandbytes")


def _is_library_code(value: Any) -> bool:
    """Whether a class or function is from a library, whose code does not change between two calls."""
    return (getattr(value, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def _hash_tensor(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for block in tensor.detach().reshape(-1).view(torch.uint8).split(_HASH_BLOCK_BYTES):
        digest.update(block.cpu().numpy().data)
    return digest.hexdigest()


def _encode_attribute(value: Any) -> Any:
    """A JSON value that changes when `value` does. It is random where that cannot be ensured."""
    match value:
        case torch.Tensor() if not value.is_meta:
            return _hash_tensor(value)
        case set() | frozenset():
            return sorted(map(repr, value))
        case torch.dtype() | torch.device() | Enum():
            return str(value)
        case partial():
            return [value.func, value.args, value.keywords]
        case nn.Module() if _is_library_code(type(value)):
            return [type(value).__name__, _get_attributes(value)]
    if _is_library_code(type(value)) and hasattr(value, "to_dict"):  # a config
        return value.to_dict()
    if _is_library_code(value) and "<locals>" not in (name := getattr(value, "__qualname__", "<locals>")):
        return name
    return uuid.uuid4().hex


def _get_attributes(module: nn.Module) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(module).items() if "_hook" not in name}
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    attributes["hooks"] = [uuid.uuid4().hex for hook in hooks if not _is_library_code(hook)]
    if "_hf_hook" in vars(module):  # accelerate's wrapper only moves tensors
        attributes = {name: value for name, value in attributes.items() if not name.endswith("forward")}
    return attributes


def _hash_model(model: nn.Module) -> str:
    """A hash of the tensors, and of the attributes that also decide the output, such as LoRA's scale."""
    try:
        return hash_json(json.dumps(model, default=_encode_attribute, skipkeys=True))
    except (ValueError, RecursionError):  # a module refers to its parent
        return uuid.uuid4().hex


def snapshot_loaded_model(model: nn.Module) -> tuple[ModelSnapshot, str]:
    """A snapshot that is keyed by the weights and the config of `model`, and the model's name."""
    if not isinstance(model, nn.Module):
        raise IGLConfigError(f"model must be a name, a path or a loaded model, not a {type(model).__name__}")
    replica: Any = replicate_module(model)
    config = getattr(replica, "config", None)
    name = getattr(config, "name_or_path", "") or type(replica).__name__
    fields: Any = read_dimensions(name, config) | {"dtype": str(replica.dtype).removeprefix("torch.")}
    settings = replica.config.to_json_string(), replica.config._attn_implementation
    return ModelSnapshot([], hash_json(_hash_model(replica), settings), **fields), name
