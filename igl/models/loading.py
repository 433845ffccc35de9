"""Load the weights of a snapshot, and refuse a model that is not what its files hold."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn

from igl.config.schema import ModelConfig
from igl.errors import IGLConfigError, IGLDependencyError
from igl.models.snapshot import ModelSnapshot, load_pretrained
from igl.models.weights import OBSOLETE_KEY, read_adapter_vocab_size

logger = logging.getLogger(__name__)


def _select_device(setting: str, assigned_device: str | None) -> torch.device:
    if setting in ("auto", "cuda") and assigned_device:
        return torch.device(assigned_device)
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if setting == "auto" else setting)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise IGLConfigError(f"model.device={setting}, but this machine has {torch.cuda.device_count()} GPUs")
    return device


def _format_keys(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def _load_adapter(model: Any, directory: Path) -> Any:
    try:
        from peft import PeftModel
    except ImportError as error:
        raise IGLDependencyError(f"the adapter {directory} needs peft: run `pip install peft`") from error
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        warnings.filterwarnings("ignore", "Found unexpected adapter keys")
        model = PeftModel.from_pretrained(model, str(directory))
        result = model.load_adapter(str(directory), model.active_adapter)  # only this call returns the keys
    if unused := sorted(result.unexpected_keys):
        problem = f"the adapter {directory} has tensors that its config does not use, {_format_keys(unused)}"
        raise IGLConfigError(f"{problem}: correct adapter_config.json")
    return model


def _resize_embeddings(model: Any, vocab_size: int) -> None:
    """New rows are NaN, so that one that the adapter does not replace is detected."""
    if (old_size := len(model.get_input_embeddings().weight)) != vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            module.weight.data[old_size:] = torch.nan


def _verify_keys(name: str, model: Any, info: dict[str, Any]) -> None:
    """Raise unless the checkpoint's tensors and the model's are the same, apart from whole extra modules."""
    unused = sorted(key for key in info["unexpected_keys"] if not OBSOLETE_KEY.search(key))
    for key, stored, expected in sorted(info["mismatched_keys"]):
        problem = f"model {name!r} stores {key} as {list(stored)}, but its config gives {list(expected)}"
        raise IGLConfigError(f"{problem}: correct config.json. Per-block sizes are not supported")
    if missing := sorted(info["missing_keys"]):
        problem = f"model {name!r} has no weights for {_format_keys(missing)}, which would be random"
        for prefix in (key.removesuffix(missing[0]) for key in unused if key.endswith(f".{missing[0]}")):
            raise IGLConfigError(f"{problem}: remove the prefix {prefix!r} from its keys")
        raise IGLConfigError(f"{problem}: use the checkpoint of a causal language model, with its head")
    parents = [
        p
        for p, m in model.named_modules()
        if isinstance(m, nn.ModuleList) or any(True for _ in m.parameters(False))
    ]
    prefixes = tuple(
        f"{p}." for path in parents for p in (path, path.removeprefix(f"{model.base_model_prefix}."))
    )
    if dropped := [key for key in unused if key.startswith(prefixes)]:
        problem = f"model {name!r} has tensors that its config does not use, {_format_keys(dropped)}"
        raise IGLConfigError(
            f"{problem}: correct config.json, or dequantise a format that transformers lacks"
        )
    if getattr(model.config, "quantization_config", None) and not getattr(model, "is_quantized", False):
        raise IGLConfigError(
            f"transformers does not apply the quantization_config of {name!r}: dequantise it"
        )
    if unused:
        logger.warning(
            f"Not using these tensors of {name!r}, which are outside the model: {_format_keys(unused)}"
        )


@contextmanager
def explain_non_finite_weights(model: nn.Module) -> Iterator[None]:
    """Replace an `IGLConfigError` in the block with its likely cause, if a weight is NaN or infinite."""
    try:
        yield
    except IGLConfigError as error:
        for name, weight in model.named_parameters():
            if (
                weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
                and not weight.is_meta
                and not weight.isfinite().all()
            ):
                raise IGLConfigError(
                    f"the weight {name} has NaN or infinite values: repair the checkpoint"
                ) from error
        raise


@contextmanager
def _block_hub_kernels(name: str) -> Iterator[None]:
    """transformers downloads and runs kernels for flash attention, some quantisers and some architectures."""

    def refuse_kernel(repository: str, *_: Any, **__: Any) -> None:
        problem = f"model {name!r} would run the kernel {repository} from the Hub"
        raise IGLConfigError(f"{problem}: set model.attention=sdpa, or model.trust_remote_code=true")

    # It has no argument for this, and the variable alone does not cover attention.
    with (
        mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"),
        mock.patch("transformers.integrations.hub_kernels.get_kernel", refuse_kernel),
    ):
        yield


def load_model(config: ModelConfig, snapshot: ModelSnapshot, gpu: str | None, offload: Path) -> nn.Module:
    """Load a model and its adapters, on a worker's `gpu` if given. accelerate may write to `offload`."""
    device = _select_device(config.device, gpu)
    options: dict[str, Any] = {"device_map": device} if device.type != "cpu" else {}
    if config.device_map:
        pairs = (entry.split(":") for entry in config.max_memory or ())
        max_memory = {int(name) if name.isdigit() else name: size for name, size in pairs} or None
        options = {"device_map": config.device_map, "max_memory": max_memory, "offload_folder": offload}
    options |= {"dtype": getattr(torch, snapshot.dtype), "attn_implementation": config.attention}
    options |= {"use_kernels": False, "output_loading_info": True, "ignore_mismatched_sizes": True}
    transformers.logging.disable_progress_bar()
    base, *adapters = snapshot.directories
    with nullcontext() if config.trust_remote_code else _block_hub_kernels(config.name):
        model, info = load_pretrained("AutoModelForCausalLM", base, config, **options)
    _verify_keys(config.name, model, info)
    if any(map(read_adapter_vocab_size, adapters)):
        _resize_embeddings(model, snapshot.vocabulary)
    for directory in adapters:
        model = _load_adapter(model, directory)
    return model
