"""The weight files of a model's directory: which ones transformers loads, and whether they can be trusted."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from igl.errors import IGLConfigError
from igl.store.filesystem import is_file, list_files

# In the order in which transformers prefers them.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Buffers that older versions of transformers saved, and that are now computed.
OBSOLETE_KEY = re.compile(r"\b(masked_bias|inv_freq|position_ids|causal_mask|(attn|attention)\.bias)$")
_TIED_KEY = re.compile("head|embed|wte|shared")  # a format may store these once or twice
_LFS_HEADER = b"version https://git-lfs"
_EMBEDDING_KEY = re.compile(r"(?!.*(lora_|pos))(.*\.)?\w*(embed|wte|lm_head)[\w.]*\.weight")


def list_weight_sets(directory: Path) -> list[list[Path]]:
    """The files of each set of weights, the one that is loaded first. A shard in it may be absent."""
    sets = []
    for path in filter(is_file, (directory / name for name in (*_ENTRY_FILES, *_ADAPTER_FILES))):
        try:
            names = (
                json.loads(path.read_bytes())["weight_map"].values()
                if path.suffix == ".json"
                else [path.name]
            )
        except (ValueError, KeyError, TypeError) as error:
            raise IGLConfigError(f"{path} is not an index of shards: {error!r}") from error
        sets.append([directory / name for name in sorted(set(names))])
    return sets


def list_loaded_weights(directory: Path) -> list[Path]:
    """The existing files of the set of weights that transformers loads."""
    return [path for paths in list_weight_sets(directory)[:1] for path in paths if is_file(path)]


def raise_if_lfs_pointer(directory: Path) -> None:
    """Raise `IGLConfigError` if a file that would be loaded is only a Git LFS pointer."""
    weights = list_loaded_weights(directory)
    for path in filter(is_lfs_pointer, weights + list_files(directory, "tokenizer.json", "*.model")):
        raise IGLConfigError(f"{path} is a Git LFS pointer: run `git lfs pull` in {directory}")


def is_lfs_pointer(path: Path) -> bool:
    """Whether the file `path` stands for content that Git LFS has not fetched."""
    with path.open("rb") as file:
        return file.read(len(_LFS_HEADER)) == _LFS_HEADER


def _read_tensors(paths: list[Path]) -> Iterator[tuple[str, Any]]:
    """Memory-mapped where the format allows."""
    import safetensors.torch
    from transformers.modeling_utils import load_state_dict

    for path in paths:
        is_pickle = path.suffix != ".safetensors"
        yield from (load_state_dict(str(path)) if is_pickle else safetensors.torch.load_file(path)).items()


def verify_equal_weights(first: list[Path], other: list[Path]) -> None:
    """Raise `IGLConfigError` if two sets differ by more than a cast, since either may be the stale one."""
    tensors = dict(_read_tensors(first))
    tensors = {name.partition(".")[2]: tensor for name, tensor in tensors.items()} | tensors
    for name, a in _read_tensors(other):
        b = tensors.get(name, tensors.get(name.partition(".")[2]))  # either set may omit the model's prefix
        if b is None and (OBSOLETE_KEY.search(name) or _TIED_KEY.search(name)):
            continue
        if b is None or not (a.to(b.dtype).equal(b) or b.to(a.dtype).equal(a)):
            problem = f"{first[0].parent} has two sets of weights, {first[0].name} and {other[0].name}"
            raise IGLConfigError(f"{problem}, which differ in {name}: remove the stale one")


def read_adapter_vocab_size(directory: Path) -> int | None:
    """The row count of the embeddings that an adapter replaces, or None if it holds none."""
    for paths in list_weight_sets(directory)[:1]:
        if paths[0].suffix == ".safetensors":
            from safetensors import safe_open

            with safe_open(paths[0], "numpy") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        else:
            shapes = {name: tensor.shape for name, tensor in _read_tensors(paths)}
        return max(
            (s[0] for n, s in shapes.items() if len(s) == 2 and _EMBEDDING_KEY.fullmatch(n)), default=None
        )
    return None
