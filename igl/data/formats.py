"""Parse one file into records, for both `data=file` and `data=hub`."""

import codecs
import csv
import io
import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

import numpy as np

from igl.config.schema import DataConfig
from igl.data.files import DataFile
from igl.data.rows import WHOLE_TEXT, Records, is_content_column, is_used_column

_FORMATS = dict.fromkeys((".jsonl", ".ndjson", ".jl", ".jsonlines"), "jsonl") | {".csv": "csv", ".tsv": "csv"}
_FORMATS |= {".json": "json", ".parquet": "parquet", ".pq": "parquet", ".npy": "npy"}
_FORMATS |= {".arrow": "arrow", ".feather": "arrow"}
_RAW_IDS = "may hold raw token ids: np.save('ids.npy', np.fromfile(PATH, np.uint16)), with their dtype"
_UNSUPPORTED = {
    **dict.fromkeys((".pt", ".pth", ".pkl", ".npz"), "is a pickle or an archive: save its ids with np.save"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "is a spreadsheet: save it as CSV"),
    **dict.fromkeys((".pdf", ".docx", ".doc", ".odt", ".epub"), "is a formatted document: export it as .txt"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z"), "is an archive: extract it, and give the directory"),
    ".bin": _RAW_IDS,
}
_MAX_JSON_CHARS = 256 << 20  # a JSON document is parsed whole
_MAX_LINE_CHARS = 64 << 20
_MAX_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"


def get_format(file: DataFile) -> str:
    """The format that the file's suffix names, or `text`. Raises `ValueError` for a known binary one."""
    if file.suffix in _UNSUPPORTED:
        raise ValueError(f"a {file.suffix} file {_UNSUPPORTED[file.suffix]}")
    return _FORMATS.get(file.suffix, "text")


def count_seek_points(file: DataFile, data: DataConfig) -> int:
    """At how many offsets `read_file` can start without reading what precedes them."""
    if (kind := get_format(file)) == "parquet":
        import pyarrow.parquet as pq

        with file.open() as stream:
            return pq.ParquetFile(stream).num_row_groups
    is_utf8 = codecs.lookup(data.encoding).name.startswith("utf-8")
    is_seekable = kind == "npy" or (kind in ("text", "jsonl") and is_utf8 and not file.compression)
    return file.get_size() if is_seekable and not _has_tab_header(file, data) else 1


def _read_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE_CHARS), ""), 1):
        if len(line) == _MAX_LINE_CHARS:
            raise ValueError(f"line {number} is above the limit of {_MAX_LINE_CHARS:,} characters")
        yield line


def _parse_json_lines(lines: Iterator[str], byte_count: float = np.inf) -> Records:
    for number, line in enumerate(lines, 1):
        if byte_count <= 0:
            return
        byte_count -= len(line.encode())
        if line := line.strip("\ufeff \t\r\n"):
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not one JSON value: {line[:60]!r}") from error


def _find_json_records(value: Any, data: DataConfig) -> list[Any]:
    """The rows of a JSON document, in any layout that `DataFrame.to_json` writes with column names."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    columns = {name: column for name, column in value.items() if is_used_column(name, data)}
    if columns and all(isinstance(column, dict) for column in columns.values()):
        return [{name: columns[name].get(key) for name in columns} for key in next(iter(columns.values()))]
    if any(is_content_column(name, data) for name in columns):
        content = next(column for name, column in columns.items() if is_content_column(name, data))
        is_columnar = isinstance(content, list) and not isinstance([*content, 0][0], dict | int)
        rows = zip(*columns.values(), strict=True) if is_columnar else [columns.values()]
        return [dict(zip(columns, row, strict=True)) for row in rows]
    lists = [
        name for name, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)
    ]
    if len(lists) > 1:
        raise ValueError(f"it has several lists of records, {lists}: save one of them as JSON Lines")
    is_indexed = all(isinstance(item, dict) for item in value.values())
    return value[lists[0]] if lists else list(value.values()) if is_indexed else [value]


def _parse_json(text: IO[str], data: DataConfig) -> Records:
    content = text.read(_MAX_JSON_CHARS + 1)
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSON Lines
            yield from _parse_json_lines(chain(io.StringIO(content + text.readline()), _read_lines(text)))
            return
        if len(content) > _MAX_JSON_CHARS:
            raise ValueError(f"it is above {_MAX_JSON_CHARS:,} characters: save it as JSON Lines") from None
        raise
    yield from ((f"row {number}", row) for number, row in enumerate(_find_json_records(value, data), 1))


def _find_csv_header(
    lines: list[str], delimiters: str, data: DataConfig
) -> tuple[int, str, list[str]] | None:
    """The index, delimiter and fields of the first line that names a content column, after any title."""
    for index, line in enumerate(lines):
        splits = [(next(csv.reader([line], delimiter=d, skipinitialspace=True), []), d) for d in delimiters]
        for fields, delimiter in sorted(splits, key=lambda split: -len(split[0])):
            widths = [len(list(filter(None, row))) for row in csv.reader(lines[:index], delimiter=delimiter)]
            follows_title = all(width < len(fields) for width in widths) or widths[-1] == 0
            if follows_title and any(is_content_column(field, data) for field in fields):
                return index, delimiter, fields
    return None


def _has_tab_header(file: DataFile, data: DataConfig) -> bool:
    """Spreadsheets export tab-separated rows as `.txt`."""
    if get_format(file) != "text":
        return False
    with io.TextIOWrapper(file.open(), data.encoding) as text:
        fields = text.readline(4096).split("\t")
    return len(fields) > 1 and any(is_content_column(field.strip('"\n'), data) for field in fields)


def _parse_csv(lines: Iterator[str], delimiters: str, data: DataConfig) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE_CHARS))
    if not (first_lines := list(islice(lines, _MAX_TITLE_ROWS))):
        return
    if first_lines[0].strip('"\r\n').lower().startswith("sep=") and not data.delimiter:
        delimiters = first_lines[0].strip('"\r\n')[4:5] or delimiters
    if (found := _find_csv_header(first_lines, data.delimiter or delimiters, data)) is None:
        names = max(
            (next(csv.reader(first_lines, delimiter=d)) for d in data.delimiter or delimiters), key=len
        )
        raise ValueError(f"it has no column {data.column!r}, only {names}: set data.column or data.delimiter")
    offset, delimiter, header = found
    if len(used := [name for name in header if is_used_column(name, data)]) > len(set(used)):
        raise ValueError(f"its header names a column twice: {header}")
    options: Any = {"delimiter": delimiter, "quoting": csv.QUOTE_MINIMAL if data.quoted else csv.QUOTE_NONE}
    has_spaces = f"{delimiter} " in first_lines[offset].rstrip()
    reader = csv.reader(
        chain(first_lines[offset + 1 :], lines), strict=True, skipinitialspace=has_spaces, **options
    )
    try:
        for fields in reader:
            location = f"line {offset + 1 + reader.line_num}"
            names = [field.strip('\ufeff" ') for field in fields]
            if sorted(names) == sorted(name.strip() for name in header):  # of a file that was appended
                header = names
            elif len(header) <= len(fields) and not any(fields[len(header) :]):
                yield location, dict(zip(header, fields, strict=False))
            elif "".join(fields).strip():
                problem = f"{location} has {'fewer' if len(fields) < len(header) else 'more'} fields than"
                remedy = f"quote texts that contain {delimiter!r} or a line break, or set data.delimiter"
                raise ValueError(f"{problem} {header}: {remedy}")
    except csv.Error as error:
        hint = "If quotation marks are just text, set data.quoted=false"
        raise ValueError(f"line {offset + 1 + reader.line_num}: {error}. {hint}") from error


def _parse_columnar(stream: IO[bytes], kind: str, data: DataConfig, start: float, stop: float) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if kind == "parquet":
        names, count = (file := pq.ParquetFile(stream)).schema_arrow.names, file.num_row_groups
        groups, used = (
            range(round(start * count), round(stop * count)),
            [n for n in names if is_used_column(n, data)],
        )
        batches = file.iter_batches(256, list(groups), used or names[:1]) if groups else []
    else:
        is_file_format, _ = stream.read(6) == b"ARROW1", stream.seek(0)
        reader = pa.ipc.open_file(stream) if is_file_format else pa.ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader
        names = reader.schema.names
        used = [name for name in names if is_used_column(name, data)]
    null_record = dict.fromkeys(names)  # for error messages
    rows = (row for batch in batches for row in (batch.select(used).to_pylist() if used else [{}]))
    yield from ((f"row {number}", null_record | row) for number, row in enumerate(rows, 1))


def read_file(file: DataFile, data: DataConfig, start: float, stop: float, block_size: int) -> Records:
    """The records between the fractions `start` and `stop` of `file`; see `count_seek_points`.

    Running text and token ids come in pieces of `block_size`. Raises `ValueError` for malformed content.
    """
    kind, size = get_format(file), file.get_size()
    if kind == "npy":
        with file.open() as stream:
            if stream.read(6) != np.lib.format.MAGIC_PREFIX:
                raise ValueError(f"it has no .npy header, and {_RAW_IDS}")
        is_mappable = not (file.filesystem or file.compression)
        yield from split_sequence(
            np.load(file.path, "r") if is_mappable else np.load(file.open()), start, stop, block_size
        )
        return
    with file.open() as stream:
        if kind in ("parquet", "arrow"):
            yield from _parse_columnar(stream, kind, data, start, stop)
            return
        if first_byte := int(start * size):
            stream.seek(first_byte - 1)
            first_byte += len(stream.readline(_MAX_LINE_CHARS)) - 1 if kind == "jsonl" else 0
        byte_count = np.inf if stop == 1 else int(stop * size) - first_byte
        if kind == "text" and (start, stop) != (0, 1):  # a range may cut a character
            content = stream.read(min(int(stop * size) - first_byte, 4 * block_size))
            yield WHOLE_TEXT, content.decode(data.encoding, "ignore")[:block_size]
            return
        text = io.TextIOWrapper(stream, data.encoding)
        if kind == "jsonl":
            yield from _parse_json_lines(_read_lines(text), byte_count)
        elif kind == "json":
            yield from _parse_json(text, data)
        elif kind == "csv" or _has_tab_header(file, data):
            yield from _parse_csv(_read_lines(text), _DELIMITERS if file.suffix == ".csv" else "\t,;", data)
        else:
            for piece in iter(lambda: text.read(block_size), ""):
                if "\0" in piece:
                    raise UnicodeError("it has NUL bytes, as UTF-16 and binary files do")
                yield WHOLE_TEXT, piece


def split_sequence(values: Any, start: float, stop: float, block_size: int) -> Records:
    """The pieces of a string, or of an array of token ids, between the fractions `start` and `stop`."""
    if not isinstance(values, str) and (
        (values := values.squeeze()).ndim != 1 or values.dtype.kind not in "iu"
    ):
        raise ValueError(
            f"token ids must be integers of shape [T] or [1, T], not {values.dtype} {list(values.shape)}"
        )
    end = int(stop * len(values))
    for offset in range(int(start * len(values)), end, block_size):
        yield WHOLE_TEXT, values[offset : min(end, offset + block_size)]
