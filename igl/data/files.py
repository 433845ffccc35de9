"""Find the files of a corpus: a path or a glob, a saved data set, or a split of a Hub data set."""

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from igl.config.schema import DataConfig
from igl.errors import IGLConfigError
from igl.hub import translate_hub_error
from igl.store.files import UnreadableError, read_json, write_json
from igl.store.filesystem import glob_files, is_directory, is_file, path_exists, walk_files
from igl.store.hashing import hash_json

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_SYSTEM_NAME = re.compile(r"(\.|~\$|__MACOSX).*|thumbs\.db|desktop\.ini|_success|lost\+found", re.IGNORECASE)
_AUXILIARY_NAME = re.compile(
    r"(readme|licen[sc]e|copying|notice|changelog|citation|dataset_infos?)([._-](md|txt|rst|cff|json))?"
    r"|.*(~|\.(bak|orig|old|swp|tmp|lock|crc|md5|sha256|png|jpe?g|gif|webp|svg|ico|mp[34]|wav|pyc))|#.*#",
    re.IGNORECASE,
)
logger = logging.getLogger(__name__)


class DataFile(NamedTuple):
    """A local file, or one at the URL `path` of an fsspec `filesystem`."""

    path: str
    filesystem: Any = None

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(Path(self.path).suffix.lower())

    @property
    def suffix(self) -> str:
        """The format's suffix, before any compression suffix."""
        name = Path(self.path.lower())
        return (name.with_suffix("") if self.compression else name).suffix

    def get_size(self) -> int:
        """The stored size in bytes."""
        return self.filesystem.size(self.path) if self.filesystem else Path(self.path).stat().st_size

    def open(self) -> IO[bytes]:
        """The decompressed content."""
        from fsspec.implementations.local import LocalFileSystem

        return (self.filesystem or LocalFileSystem()).open(self.path, "rb", compression=self.compression)


def list_directory(directory: Path) -> list[Path]:
    """The sorted files under `directory`, without those that an operating system or an editor hides there."""
    return sorted(walk_files(directory, lambda name: _SYSTEM_NAME.fullmatch(name) is not None))


def _select_split(splits: Any, data: DataConfig, name: object) -> str:
    if data.split not in splits:
        raise IGLConfigError(f"{name} has no split {data.split!r}: set data.split to one of {list(splits)}")
    return data.split


def _find_saved_dataset(directory: Path, data: DataConfig) -> list[Path]:
    """The files that `save_to_disk` listed. `map` and `filter` leave others beside them."""
    if is_file(index := directory / "dataset_dict.json"):
        directory /= _select_split(json.loads(index.read_bytes())["splits"], data, directory)
    state = json.loads((directory / "state.json").read_bytes()) if is_file(directory / "state.json") else {}
    return [directory / entry["filename"] for entry in (state.get("_data_files", ()) if state else ())]


def find_local_files(pattern: str, data: DataConfig) -> list[Path]:
    """The files of a path, a directory or a glob, in order. Raises `IGLConfigError` if there are none."""
    path = Path(pattern).expanduser().absolute()
    if is_file(path):
        return [path]
    if is_directory(path) and (saved := _find_saved_dataset(path, data)):
        return saved
    if path_exists(path) and not is_directory(path):
        raise IGLConfigError(f"{pattern} is not a regular file: save the text to one")
    files = list_directory(path) if is_directory(path) else glob_files(Path(pattern).expanduser())
    is_unfiltered = is_directory(path) or not path.name.strip("*.")
    if skipped := {file for file in files if is_unfiltered and _AUXILIARY_NAME.fullmatch(file.name)}:
        names = sorted({file.name for file in skipped})
        logger.warning(f"Left out of {pattern}: {', '.join(names[:10])}{', …' * (len(names) > 10)}")
    if not (files := sorted(file.absolute() for file in files if file not in skipped)):
        raise IGLConfigError(f"no file matches {pattern!r} (looked from {Path.cwd()})")
    return files


def resolve_hub_commit(name: str, revision: str | None, cache: Path) -> str:
    """A Hub data set's commit. Without a network, the last one seen, whose tokens the cache may hold."""
    from huggingface_hub import HfApi

    commit_path = cache / "tokens" / f"commit-{hash_json(name, revision)}.json"
    try:
        commit = str(HfApi().dataset_info(name, revision=revision, timeout=30).sha)
    except Exception as error:
        try:
            return read_json(commit_path)["commit"]
        except UnreadableError:
            raise translate_hub_error("data set", name, revision, error) from error
    write_json(commit_path, {"commit": commit})
    return commit


def find_split_files(name: str, commit: str | None, data: DataConfig) -> list[DataFile]:
    """The files that `datasets` assigns to `data.split` of a Hub data set at `commit`, or of a directory."""
    import datasets
    from huggingface_hub import HfFileSystem

    def list_paths(source: str) -> list[str]:
        splits = datasets.load_dataset_builder(source, data.config, revision=commit).config.data_files
        return list(splits[_select_split(splits, data, f"data set {name}")])

    datasets.disable_progress_bars()
    if commit:
        return [DataFile(path, HfFileSystem()) for path in list_paths(name)]
    if saved := _find_saved_dataset(directory := Path(name).expanduser().resolve(), data):
        return [DataFile(str(path)) for path in saved]
    with tempfile.TemporaryDirectory() as temporary:  # `datasets` reads [ and :: in a path as syntax
        root = Path(temporary).resolve()
        for entry in directory.iterdir():
            (root / entry.name).symlink_to(entry)
        return [DataFile(str(directory / Path(path).relative_to(root))) for path in list_paths(str(root))]
