"""Turn records into rows: a text, token ids, or a dict for a chat, a completion or a tokenised example."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from igl.config.schema import DataConfig

Records = Iterator[tuple[str, Any]]  # each with its location, for error messages
Row = str | np.ndarray | dict[str, Any]

WHOLE_TEXT = "its text"  # the location of a record that is a block of running text or of token ids
_CONTENT_COLUMNS = ("messages", "conversations", "completion", "input_ids")  # in order of precedence
_MASK_COLUMNS = ("attention_mask", "assistant_masks", "completion_mask")
_OTHER_COLUMNS = ("prompt", "labels", "tools", "system", *_MASK_COLUMNS)
_ROLE_ALIASES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_MAX_COUNTED_ROWS = 100_000


def _normalize_name(name: object) -> str:
    return str(name).strip("\ufeff \t\r\n").casefold()


def _list_content_columns(data: DataConfig) -> tuple[str, ...]:
    return (_normalize_name(data.column), *(_CONTENT_COLUMNS if data.column == DataConfig.column else ()))


def is_content_column(name: object, data: DataConfig) -> bool:
    """Whether a column of this name, in any case and padding, can hold a row's content."""
    return _normalize_name(name) in _list_content_columns(data)


def is_used_column(name: object, data: DataConfig) -> bool:
    """Whether a column of this name may be read."""
    return is_content_column(name, data) or _normalize_name(name) in _OTHER_COLUMNS


def _normalize_text(value: Any, name: str = "its text") -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} is not text, but {type(value).__name__} {str(value)[:40]!r}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has the lone surrogate {value[error.start]!r}: remove it") from None
    return value.replace("\r\n", "\n").replace("\r", "\n")


def _to_list(value: Any) -> Any:
    """A list from an array, or from the JSON that a CSV field holds."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _normalize_message(message: Any) -> dict[str, Any]:
    items = message.items() if isinstance(message, Mapping) else ()
    fields = {key: value for key, value in items if value is not None}
    role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", "" if "tool_calls" in fields else None))
    if not isinstance(role, str) or content is None:
        raise ValueError(f"a message needs role and content, or from and value, not {str(message)[:60]!r}")
    if isinstance(content, list | np.ndarray):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        content = "".join(_normalize_text(part, "a part of a message") for part in parts)
    role = _ROLE_ALIASES.get(_normalize_name(role), _normalize_name(role))
    return fields | {"role": role, "content": _normalize_text(content, "a message's content")}


def _normalize_messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages := _to_list(messages), list):
        raise ValueError(f"a chat must be a list of messages (in CSV, as JSON), not {str(messages)[:40]!r}")
    return list(map(_normalize_message, messages))


def _to_tokenized_row(ids: list[int], fields: dict[str, Any]) -> dict[str, Any]:
    def get_column(name: str, default: Any) -> np.ndarray:
        values = np.asarray(default if fields.get(name) is None else _to_list(fields[name]))
        if values.shape != (len(ids),) or values.dtype.kind not in "iub":
            raise ValueError(f"{name} must be {len(ids)} integers, not {values.dtype} {list(values.shape)}")
        return values

    tokens, ones = get_column("", ids), np.ones(len(ids), int)
    labels, is_token = get_column("labels", tokens), get_column("attention_mask", ones) != 0
    is_scored = (labels != -100) & (
        get_column("assistant_masks", ones) * get_column("completion_mask", ones) != 0
    )
    if (labels != tokens)[is_scored & is_token].any():
        raise ValueError(
            "each of its labels must be -100 or the token at the same position, not a shifted one"
        )
    return {"input_ids": tokens[is_token].tolist(), "is_scored": is_scored[is_token].tolist()}


def _to_row(value: Any, name: str, fields: dict[str, Any]) -> Row | None:
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return None
    is_completion = name == "completion" and "prompt" in fields
    if is_completion and isinstance(value, str) and value.startswith("[{") and '"role"' in value:
        value = _to_list(value)  # messages, in a CSV field
    if isinstance(value, str) and is_completion:
        return {
            "prompt": _normalize_text(fields["prompt"] or "", "its prompt"),
            "completion": _normalize_text(value),
        }
    may_be_json = name in _CONTENT_COLUMNS and name != "completion"
    items = _to_list(value) if may_be_json or not isinstance(value, str) else value
    if isinstance(items, list) and (not items or isinstance(items[0], Integral)):
        return _to_tokenized_row(items, fields) if items else None
    has_messages = isinstance(items, list) and isinstance(items[0], Mapping)
    if not has_messages and name not in ("messages", "conversations"):
        return _normalize_text(value)
    context, messages = (
        _normalize_messages(fields["prompt"]) if is_completion else [],
        _normalize_messages(items),
    )
    if fields.get("system") and (context + messages)[0]["role"] != "system":
        context.insert(0, {"role": "system", "content": _normalize_text(fields["system"])})
    tools = _to_list(fields.get("tools")) or None
    return {"messages": context + messages, "context_count": len(context), "tools": tools}


def _find_column(record: Mapping[Any, Any], data: DataConfig) -> Any:
    """The first content column that is not null; otherwise any, or None."""
    if record.get(data.column) is not None:
        return data.column
    columns = []
    for name in _list_content_columns(data):
        matches = [name] if name in record else [key for key in record if _normalize_name(key) == name]
        if len(matches) > 1:
            raise ValueError(f"several columns match {name!r}: set data.column to one of {matches}")
        columns += matches if name != "completion" or "prompt" in map(_normalize_name, record) else []
    return next((column for column in columns if record[column] is not None), next(iter(columns), None))


def convert_records(records: Records, data: DataConfig) -> Iterator[Row]:
    """The rows of `records`, without null ones. Raises `ValueError` with the location of an invalid one."""
    for location, record in records:
        if isinstance(record, np.ndarray) and location == WHOLE_TEXT:
            yield np.array(record, np.int64)
            continue
        record = record if isinstance(record, Mapping) else {data.column: record}
        try:
            if (column := _find_column(record, data)) is None:
                remaining = [
                    other for _, other in islice(records, _MAX_COUNTED_ROWS) if isinstance(other, Mapping)
                ]
                count = 1 + sum(_find_column(other, data) is None for other in remaining)
                problem = f"{count} rows from here on have no column {data.column!r}, only {list(record)}"
                raise ValueError(f"{problem}: set data.column, or remove those rows")
            fields = {_normalize_name(key): value for key, value in record.items()}
            row = _to_row(record[column], _normalize_name(column), fields)
        except ValueError as error:
            raise ValueError(f"{location}: {error}") from error
        if row is not None:
            yield row
