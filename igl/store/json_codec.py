"""The strict, compact JSON of format 1."""

import json
from typing import Any, NoReturn


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


# Shared, because `json.dumps` and `json.loads` with options build a new one for each call.
_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False)
_DECODER = json.JSONDecoder(parse_constant=_reject_constant)


def encode_json(value: Any) -> bytes:
    """Serialise `value` as UTF-8 JSON.

    Raises:
        TypeError: `value` contains a type that JSON lacks.
        ValueError: `value` contains NaN, an infinity or a lone surrogate.
    """
    return _ENCODER.encode(value).encode()


def decode_json(content: bytes) -> Any:
    """Parse `content` as UTF-8 JSON.

    Raises:
        ValueError: `content` is malformed, or contains `NaN` or `Infinity`.
    """
    return _DECODER.decode(content.decode())
