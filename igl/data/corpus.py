"""Read a corpus, or an even sample of a long one, as a string, as token ids or as a list of examples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from igl.config.schema import DataConfig
from igl.data import files, formats
from igl.data.rows import Records, Row, convert_records
from igl.errors import IGLConfigError, format_error
from igl.store.filesystem import is_directory
from igl.store.hashing import get_stat_fingerprint, hash_json, hash_token_ids

Content = str | np.ndarray | list[dict[str, Any]]
_BLOCK_COUNT = 64  # of a sample. Each is long enough for several segments of the split


class Corpus(NamedTuple):
    name: str
    fingerprint: str  # changes when the content may have
    read: Callable[[], tuple[Content, bool]]  # at most about `max_chars`, and whether there was more


class _Source(NamedTuple):
    """A file, or an object in memory."""

    name: str
    read: Callable[[float, float, int], Records]  # as `formats.read_file`
    get_size: Callable[[], int] = lambda: 1
    count_seek_points: Callable[[], int] = lambda: 1 << 62


@contextmanager
def _translate_errors(name: str, data: DataConfig) -> Iterator[None]:
    try:
        yield
    except IGLConfigError:
        raise
    except UnicodeError as error:
        remedy = "set data.encoding, for example to utf-16 or cp1252"
        raise IGLConfigError(f"{name} is not {data.encoding} text ({error}): {remedy}") from error
    except Exception as error:
        cause = str(error) if type(error) is ValueError else format_error(error)
        raise IGLConfigError(f"{name} cannot be read: {cause[:500]}") from error


def _get_length(row: Row, data: DataConfig) -> int:
    if isinstance(row, dict):
        texts = [message["content"] for message in row.get("messages", ())] or [
            row.get("prompt", ""),
            row.get("completion", ""),
        ]
        return 1 + len(row.get("input_ids", ())) + sum(map(len, texts))
    return len(row) + (len(data.separator) if isinstance(row, str) else 0)


def _read_rows(
    source: _Source, data: DataConfig, block_size: int, start: float = 0, stop: float = 1
) -> Iterator[Row]:
    with _translate_errors(source.name, data):
        rows = convert_records(source.read(start, stop, block_size), data)
        yield from (row for row in rows if not (data.skip_empty and isinstance(row, str) and not row.strip()))


def _take_rows(rows: Iterator[Row], limit: float, data: DataConfig) -> list[Row]:
    """The next rows, until their length exceeds `limit`."""
    taken = []
    for row in rows:
        taken.append(row)
        if (limit := limit - _get_length(row, data)) < 0:
            break
    return taken


def _take_block(rows: Iterator[Row], size: int, data: DataConfig) -> list[Row]:
    """The next rows. A text is cut at `size`, so that long ones leave room for the later blocks."""
    block = _take_rows(rows, size - 1, data)
    if block and isinstance(block[-1], str) and len(block[-1]) > size // 10:
        block[-1] = block[-1][: size - sum(_get_length(row, data) for row in block[:-1])]
    return block


def _sample_source(source: _Source, quota: float, data: DataConfig) -> list[Row]:
    """Evenly spaced blocks of rows, of about `quota` characters in all."""
    count = max(1, round(quota * _BLOCK_COUNT / data.max_chars))
    size = max(1, int(quota / count))
    with _translate_errors(source.name, data):
        is_seekable = count == 1 or source.count_seek_points() >= count
    if is_seekable:
        ranges = (_read_rows(source, data, size, i / count, (i + 1) / count) for i in range(count))
        return [row for rows in ranges for row in _take_block(rows, size, data)]
    # The length is unknown until the end, so keep every block, then every second one, and so on.
    rows, blocks, stride = _read_rows(source, data, size), list[list[Row]](), 1
    for index, block in enumerate(iter(lambda: _take_block(rows, size, data), [])):
        blocks += [block] if index % stride == 0 else []
        if len(blocks) == 4 * count:
            blocks, stride = blocks[::2], 2 * stride
    return [
        row for index in sorted({i * len(blocks) // count for i in range(count)}) for row in blocks[index]
    ]


def _read_sources(name: str, sources: list[_Source], data: DataConfig) -> tuple[Content, bool]:
    separator_length = len(data.separator)  # the last row has none
    stream = chain.from_iterable(_read_rows(source, data, data.max_chars + 1) for source in sources)
    rows = _take_rows(stream, data.max_chars + separator_length, data)
    length = sum(_get_length(row, data) for row in rows) - (
        separator_length if rows and isinstance(rows[0], str) else 0
    )
    if (is_partial := length > data.max_chars) and data.shuffle:
        rows, quota, total = [], 0.0, sum(sizes := [source.get_size() for source in sources])
        for source, size in zip(sources, sizes, strict=True):
            quota += data.max_chars * size / total
            # A small file is skipped until the accumulated quota covers it.
            if quota >= min(size, data.max_chars / _BLOCK_COUNT):
                rows += (sample := _sample_source(source, quota, data))
                quota -= sum(_get_length(row, data) for row in sample)
    kinds = {
        "tokenised" if isinstance(row, dict) and "input_ids" in row else type(row).__name__ for row in rows
    }
    if len(kinds) > 1:
        raise IGLConfigError(f"{name} mixes plain text, token ids or chats: use one kind, with data.column")
    if kinds <= {"str"}:
        return data.separator.join(rows).removeprefix("\ufeff")[: data.max_chars], is_partial  # type: ignore[arg-type]
    return np.concatenate(rows)[: data.max_chars] if kinds == {"ndarray"} else rows, is_partial  # type: ignore[arg-type, return-value]


def _read_files(name: str, data_files: Sequence[files.DataFile], data: DataConfig) -> tuple[Content, bool]:
    sources = [
        _Source(
            f.path,
            partial(formats.read_file, f, data),
            f.get_size,
            partial(formats.count_seek_points, f, data),
        )
        for f in data_files
    ]
    return _read_sources(name, sources, data)


def open_file_corpus(pattern: str, data: DataConfig) -> Corpus:
    """The content of a file, a directory or a glob. Raises `IGLConfigError` if `pattern` matches nothing."""
    with _translate_errors(pattern, data):
        paths, kinds = files.find_local_files(pattern, data), {}
    for file in (data_files := [files.DataFile(str(path)) for path in paths]):
        with _translate_errors(file.path, data):
            kinds[formats.get_format(file)] = Path(file.path).name
    if len(kinds) > 1 and kinds.keys() & {"npy", "text"}:
        names = ", ".join(kinds.values())
        raise IGLConfigError(f"{pattern} holds files of different kinds ({names}): select one with a glob")
    return Corpus(pattern, get_stat_fingerprint(paths), partial(_read_files, pattern, data_files, data))


def _read_memory(text: Any, start: float, stop: float, block_size: int) -> Records:
    if isinstance(text, str) or (isinstance(text, np.ndarray) and text.dtype.kind in "iuf"):
        yield from formats.split_sequence(text, start, stop, block_size)
    else:
        indices = range(int(start * len(text)), int(stop * len(text))) if hasattr(text, "__len__") else None
        rows = enumerate(text) if indices is None else ((index, text[index]) for index in indices)
        yield from ((f"item {index}", row) for index, row in rows)


def open_memory_corpus(text: Any, data: DataConfig) -> Corpus:
    """A string, token ids [T] or [1, T], or an iterable of strings, chats or records, such as a data set."""
    if isinstance(text, Mapping) and "input_ids" in text:  # a tokenizer's output
        ids = text["input_ids"]
        is_batch = len(ids) > 1 and np.ndim(ids[0].cpu() if hasattr(ids, "cpu") else ids[0]) == 1
        text = (
            [dict(zip(text, row, strict=True)) for row in zip(*text.values(), strict=True)]
            if is_batch
            else ids
        )
    if isinstance(text, Mapping | bytes | set) or not isinstance(text, Iterable):
        expected = "a string, a list of strings or chats, one split of a data set, token ids or a Path"
        raise IGLConfigError(f"text must be {expected}, not a {type(text).__name__}")
    if hasattr(text, "iloc"):  # pandas
        frame: Any = text
        frame = frame.astype(object).where(frame.notna(), None)
        text = frame.to_dict("records") if frame.ndim == 2 else frame.tolist()
    first = text[0] if isinstance(text, list | tuple) and text else None
    if hasattr(text, "cpu") or isinstance(first, int | np.integer):
        text = np.asarray(text.cpu() if hasattr(text, "cpu") else text)
    elif isinstance(first, list) and len(text) == 1 and all(isinstance(item, int) for item in first):
        text = np.asarray(first)
    source = _Source("text", partial(_read_memory, text))
    # An iterator may be endless, and cannot be read twice, so only its start is used.
    data = data if hasattr(text, "__len__") else replace(data, shuffle=False)
    content, is_partial = _read_sources("text", [source], data)
    fingerprint = hash_token_ids(content) if isinstance(content, np.ndarray) else hash_json(content)
    return Corpus("text", fingerprint, lambda: (content, is_partial))


def open_corpus(data: DataConfig, cache: Path) -> Corpus:
    """The corpus that `data` names. Its content is read only by `Corpus.read`."""
    if data.path is not None:
        return open_file_corpus(data.path, data)
    if (name := data.name) is None:
        from pydoc_data.topics import topics

        paragraphs = dict.fromkeys(p for topic in sorted(topics) for p in topics[topic].strip().split("\n\n"))
        return open_memory_corpus(list(paragraphs), data)._replace(name="pydoc")
    with _translate_errors(f"data set {name}", data):
        paths = (
            files.list_directory(path.resolve()) if is_directory(path := Path(name).expanduser()) else None
        )
    commit = files.resolve_hub_commit(name, data.revision, cache) if paths is None else None

    def read_split() -> tuple[Content, bool]:
        with _translate_errors(f"data set {name}", data):
            return _read_files(name, files.find_split_files(name, commit, data), data)

    return Corpus(
        name, hash_json(commit or get_stat_fingerprint(paths or ()), data.config, data.split), read_split
    )
