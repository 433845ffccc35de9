"""Locate a model's files and read what planning needs, without importing torch or loading a weight."""

import errno
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from igl.config.schema import DTYPES, ModelConfig
from igl.errors import IGLConfigError, IGLDependencyError, format_error
from igl.hub import translate_hub_error, translate_loading_error
from igl.models.weights import (
    is_lfs_pointer,
    list_loaded_weights,
    list_weight_sets,
    raise_if_lfs_pointer,
    read_adapter_vocab_size,
    verify_equal_weights,
)
from igl.store.files import load_or_compute_json
from igl.store.filesystem import is_directory, is_file, list_files, path_exists
from igl.store.hashing import get_stat_fingerprint, hash_file, hash_json
from igl.validation import get_max_positions

CHANGED_FILES_MESSAGE = "the files in {} changed during the sweep: run it again"
_TEXT_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.py", "*.jinja"]
_SAFETENSORS_FILES = ["model*.safetensors", "adapter_model.safetensors"]
_PICKLE_FILES = ["pytorch_model*.bin", "adapter_model.bin"]
_TOKENIZER_FILES = ["tokenizer*", "vocab*", "merges.txt", "*tokens*.json", "*.model", "*.tiktoken"]


@dataclass
class ModelSnapshot:
    """One version of a model. The fields from `dtype` on are stored in the cache."""

    directories: list[Path]  # the model, then any adapter on top of it; empty for a loaded model
    commit: str  # of each directory, joined by +: a Hub commit, or a hash of the weights
    dtype: str
    n_layers: int
    width: int
    vocabulary: int
    max_position_embeddings: int | None

    def list_tokenizer_files(self) -> list[Path]:
        """The files of the last directory that has a tokenizer."""
        directories = [path for path in self.directories if list_files(path, *_TOKENIZER_FILES)]
        return (
            list_files(directories[-1], *_TOKENIZER_FILES, "config.json", "*.py", "chat_template*")
            if directories
            else []
        )

    def load_tokenizer(self, config: ModelConfig) -> Any:
        """The model's tokenizer, or None if it has none."""
        if not (files := self.list_tokenizer_files()):
            return None
        tokenizer = load_pretrained("AutoTokenizer", files[0].parent, config)
        if (
            len(tokenizer) <= len(tokenizer.get_added_vocab()) + 2
        ):  # transformers falls back to an empty vocabulary
            raise IGLConfigError(
                f"the tokenizer in {files[0].parent} has no vocabulary: add its tokenizer.json"
            )
        return tokenizer

    def raise_if_changed(self, cache: Path) -> None:
        """Raise `IGLConfigError` unless the directories still have the content of `commit`."""
        if self.directories and _get_commit(self.directories, cache) != self.commit:
            raise IGLConfigError(CHANGED_FILES_MESSAGE.format(self.directories[-1]))

    def get_fingerprint(self) -> str:
        """A value that changes whenever a local model file is written, even if it is then restored."""
        return get_stat_fingerprint(file for path in self.directories for file in _list_mutable_files(path))


def load_pretrained(auto_class: str, location: Path | str, config: ModelConfig, **options: Any) -> Any:
    """`from_pretrained` of a transformers class. Raises `IGLConfigError`."""
    import transformers

    try:
        loader = getattr(transformers, auto_class)
        return loader.from_pretrained(location, trust_remote_code=config.trust_remote_code, **options)
    except ImportError as error:
        raise IGLDependencyError(
            f"model {config.name!r} needs a package: {format_error(error)[:400]}"
        ) from error
    except (OSError, ValueError) as error:
        raise translate_loading_error(config.name, error) from error


def _list_mutable_files(directory: Path) -> list[Path]:
    if directory.match("models--*/snapshots/*"):  # the Hub's cache
        return []
    weights = sorted({*list_files(directory, "*.safetensors"), *list_loaded_weights(directory)})
    return weights + list_files(directory, "config.json", "adapter_config.json", "*.index.json", "*.py")


def _hash_files(files: list[Path], cache: Path) -> str:
    path = cache / "models" / f"files-{get_stat_fingerprint(files)}.json"
    record = load_or_compute_json(path, lambda: {"key": hash_json([(f.name, hash_file(f)) for f in files])})
    return record["key"]


def _get_commit(directories: list[Path], cache: Path) -> str:
    return "+".join(_hash_files(f, cache) if (f := _list_mutable_files(d)) else d.name for d in directories)


def _download_files(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
        )
    except Exception as error:
        if isinstance(error, errors.LocalEntryNotFoundError) and hasattr(error, "snapshot_path"):
            return Path(error.snapshot_path)  # offline; the files that it lacks may not be needed
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.ENOSPC, errno.EDQUOT):
            raise
        raise translate_hub_error("model", name, revision, error) from error


def _download_model(name: str, revision: str | None, needs_weights: bool) -> Path:
    path = _download_files(name, revision, _TEXT_FILES + (_SAFETENSORS_FILES if needs_weights else []))
    if needs_weights and not (shards := next(iter(list_weight_sets(path)), [])):
        return _download_files(name, revision, _PICKLE_FILES)
    if needs_weights and not all(map(is_file, shards)):
        return _download_files(name, revision, [shard.name for shard in shards])
    return path


def _verify_weights(name: str, directory: Path, cache: Path) -> None:
    if not (sets := list_weight_sets(directory)):
        raise IGLConfigError(f"model {name!r} has no weights (safetensors or .bin) in {directory}")
    for path in (path for path in sets[0] if not is_file(path)):
        raise IGLConfigError(f"model {name!r} lacks the shard {path.name} in {directory}")
    raise_if_lfs_pointer(directory)
    for other in sets[1:] if _list_mutable_files(directory) else ():
        if all(is_file(path) and not is_lfs_pointer(path) for path in other):
            marker = cache / "models" / f"equal-{get_stat_fingerprint(sets[0] + other)}.json"
            load_or_compute_json(marker, lambda: verify_equal_weights(sets[0], other) or {})  # type: ignore[func-returns-value]  # noqa: B023


def _find_directories(name: str, revision: str | None, needs_weights: bool, cache: Path) -> list[Path]:
    is_local = is_directory(directory := Path(name).expanduser())
    if is_local and revision is not None:
        raise IGLConfigError(f"model.revision is for Hub models, but {name} is a directory")
    directory = directory.resolve() if is_local else _download_model(name, revision, needs_weights)
    if needs_weights:
        _verify_weights(name, directory, cache)
    has_config = path_exists(directory / "config.json")
    if path_exists(directory / "adapter_config.json"):
        adapter = json.loads((directory / "adapter_config.json").read_bytes())
        base = adapter.get("base_model_name_or_path")
        if not base or Path(base).resolve() == directory or has_config:
            expected = "its own directory, with no config.json, and a base_model_name_or_path"
            raise IGLConfigError(f"the adapter {name!r} needs {expected} in adapter_config.json")
        return [*_find_directories(base, adapter.get("revision"), needs_weights, cache), directory]
    if not has_config:
        raise IGLConfigError(f"model {name!r} has no config.json in {directory}")
    return [directory]


def read_dimensions(name: str, config: Any) -> dict[str, Any]:
    """The fields of `ModelSnapshot` that the transformers `config` of the model `name` gives."""
    if getattr(config, "is_encoder_decoder", False):
        raise IGLConfigError(f"model {name!r} is an encoder-decoder: use a causal language model")
    try:
        text = config.get_text_config(decoder=True)
        return {
            "dtype": str(config.dtype or "float32").removeprefix("torch."),
            "n_layers": getattr(text, "decoder_layers", None) or text.num_hidden_layers,
            "width": text.hidden_size,
            "vocabulary": text.vocab_size,
            "max_position_embeddings": get_max_positions(text),
        }
    except AttributeError as error:
        raise translate_loading_error(name, error) from error


def resolve_snapshot(config: ModelConfig, cache: Path, needs_weights: bool) -> ModelSnapshot:
    """Find or download the model that `config` names. Raises `IGLConfigError` if there is none."""
    directories = _find_directories(config.name, config.revision, needs_weights, cache)
    commit = _get_commit(directories, cache)
    fields = load_or_compute_json(
        cache / "models" / f"dimensions-{hash_json(commit, config.trust_remote_code)}.json",
        lambda: read_dimensions(config.name, load_pretrained("AutoConfig", directories[0], config)),
    )
    if config.dtype == "auto" and fields["dtype"] not in DTYPES:
        raise IGLConfigError(f"model {config.name!r} is stored as {fields['dtype']}: set model.dtype=float32")
    fields["dtype"] = fields["dtype"] if config.dtype == "auto" else config.dtype
    for adapter in directories[1:]:
        fields["vocabulary"] = read_adapter_vocab_size(adapter) or fields["vocabulary"]
    return ModelSnapshot(directories, commit, **fields)
