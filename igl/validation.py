"""Argument validation. Each `validate_*` function returns the value, or raises `IGLConfigError`."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from igl.errors import IGLConfigError

if TYPE_CHECKING:
    import numpy as np

DEFAULT_TOLERANCES = (1.05, 1.10, 1.20)
MAX_TOLERANCE = 1e6  # of a sweep: above any vocabulary size, and so above the ratio of a uniform prediction
PRECISIONS = ("exact", "fast")


def _to_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool | str) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def to_list(values: Any) -> list[Any]:
    """The items of an iterable, or a list of one value."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else [values]
    )


def validate_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Require an integer from `minimum` to `maximum`, inclusive."""
    if not _to_float(value).is_integer() or value < minimum or (maximum is not None and value > maximum):
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise IGLConfigError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def validate_positive(name: str, value: Any) -> float:
    """Require a finite number above 0."""
    if not 0 < _to_float(value) < math.inf:
        raise IGLConfigError(f"{name} must be a finite number above 0, not {value!r}")
    return float(value)


def validate_choice(name: str, value: str, choices: Iterable[str]) -> str:
    """Require one of `choices`."""
    if value not in choices:
        raise IGLConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def validate_k(k: Any, width: int, min_k: int = 1) -> int:
    """Require an integer from `min_k` to `width`."""
    return validate_integer(f"k (the states' width is {width})", k, min_k, width)


def validate_grid(grid: Iterable[Any], width: int, min_k: int = 1) -> list[int]:
    """Require a non-empty, strictly increasing list of valid k."""
    ks = [validate_k(k, width, min_k) for k in to_list(grid)]
    if not ks or any(a >= b for a, b in pairwise(ks)):
        raise IGLConfigError(f"the grid must be non-empty and strictly increasing, not {ks}")
    return ks


def validate_tolerances(tolerances: Iterable[Any]) -> list[float]:
    """Require finite perplexity ratios of at least 1."""
    for value in (values := to_list(tolerances)):
        if not 1 <= _to_float(value) < math.inf:
            raise IGLConfigError(f"a tolerance is a finite ratio of at least 1, such as 1.05, not {value!r}")
    return list(map(float, values))


def get_max_positions(config: Any) -> int | None:
    """The longest sequence that a transformers config allows, or None if it sets no limit."""
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    limit = next((n for name in names if isinstance(n := getattr(config, name, None), int) and n > 0), None)
    rope = getattr(config, "rope_parameters", None) or {}
    if limit and rope.get("rope_type") in ("yarn", "dynamic", "linear") and rope.get("factor"):
        return max(limit, int(rope["factor"] * (rope.get("original_max_position_embeddings") or limit)))
    return limit


def validate_ctx(ctx: Any, config: Any, name: str = "ctx") -> int:
    """Require a chunk length of at least 2 that the transformers `config` allows."""
    ctx, limit = validate_integer(name, ctx, 2), get_max_positions(config)
    if limit is not None and ctx > limit:
        raise IGLConfigError(f"{name}={ctx} is above the model's {limit} positions: lower {name}")
    return ctx


def validate_token_ids(ids: "np.ndarray", vocab_size: int) -> "np.ndarray":
    """Require integers in `range(vocab_size)`, of any shape."""
    if ids.size and ids.dtype.kind not in "iu":
        raise IGLConfigError(f"token ids must be integers, not {ids.dtype}: pass the tokenizer's input_ids")
    for extreme in (int(ids.min(initial=0)), int(ids.max(initial=0))):
        if not 0 <= extreme < vocab_size:
            problem = f"token id {extreme} is outside the model's vocabulary of {vocab_size}"
            raise IGLConfigError(f"{problem}: use the model's own tokenizer")
    return ids
