"""Tokenise a corpus once, in bounded memory, and cache the ids."""

import copy
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from igl.config.schema import DataConfig
from igl.data.chats import encode_rows
from igl.data.corpus import Content, Corpus
from igl.data.dataset import get_token_ids, mark_unscored
from igl.errors import IGLConfigError
from igl.store.files import UnreadableError, read_array, read_json, write_array, write_json
from igl.store.hashing import hash_bytes, hash_json, hash_token_ids
from igl.validation import validate_token_ids

_WINDOWS_PER_CALL = 8
_KEYS_EXCLUDED_FROM_CACHE_KEY = (
    "path",
    "fit_path",
    "ctx",
    "n_eval_chunks",
    "n_fit",
    "seed",
    "max_chunks",
    "keep_first",
)  # change no token
_MIN_END_RUN = 3  # of end-of-text tokens that is padding; two may end one document and begin the next
_MIN_UNKNOWN_RUN, _MAX_UNKNOWN_SHARE = 8, 0.05  # of any other token, which may or may not be padding
logger = logging.getLogger(__name__)


class TokenStream(NamedTuple):
    ids: np.ndarray  # in their stored form
    lengths: list[int] | None  # of the examples in `ids`; None for running text
    prefix: list[int]  # the tokens that the model expects before a text
    content_hash: str  # of the corpus, whatever the tokenizer


class TokenizerSource(NamedTuple):
    load: Callable[[], Any]  # returns None for a model without a tokenizer
    fingerprint: object  # changes when the tokenizer may have; None if that is unknown, so nothing is cached
    vocab_size: int  # the model's


def _encode_windows(tokenizer: Any, text: str, window: int, margin: int) -> np.ndarray | None:
    """Tokenise overlapping windows. Returns None if two of them disagree around their boundary."""
    parts, previous, boundaries = [], None, range(0, len(text), window)
    for first in range(0, len(boundaries), _WINDOWS_PER_CALL):
        batch = boundaries[first : first + _WINDOWS_PER_CALL]
        pieces = [text[max(0, start - margin) : start + window + margin] for start in batch]
        encoded = tokenizer(pieces, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for start, ids, offsets in zip(batch, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            positions = np.array([offset for offset, _ in offsets], np.int64) + max(0, start - margin)
            table = np.stack([np.array(ids, np.int64), positions])
            overlap = table[:, abs(positions - start) < margin // 2]
            if previous is not None and not (overlap.size and np.array_equal(overlap, previous)):
                return None
            previous = table[:, abs(positions - start - window) < margin // 2]
            is_last = start + window >= len(text)
            parts.append(table[0, (positions >= start) & (is_last | (positions < start + window))])
    return np.concatenate(parts)


def encode_text(tokenizer: Any, text: str, window: int = 1 << 16, margin: int = 1 << 10) -> np.ndarray:
    """The ids of `text` as one string, which in one call would take some 200 bytes a character."""
    while tokenizer.is_fast and window < len(text):
        if (ids := _encode_windows(tokenizer, text, window, margin)) is not None:
            return ids
        window, margin = window * 7 + 1, margin * 7  # a boundary fell in a very long word
    return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int64)


def _find_prefix(tokenizer: Any, setting: str | None) -> list[int]:
    if tokenizer is None or setting is not None:
        return tokenizer(setting, add_special_tokens=False)["input_ids"] if setting else []
    text_ids, all_ids = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
    prefix = all_ids[
        : next((i for i in range(len(all_ids)) if all_ids[i : i + len(text_ids)] == text_ids), 0)
    ]
    if not prefix and tokenizer.bos_token and "bos_token" in str(tokenizer.chat_template):
        with suppress(Exception):  # a template may reject this chat
            chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
            return [tokenizer.bos_token_id] if chat.startswith(tokenizer.bos_token) else []
    return prefix


def _disable_dropout(tokenizer: Any) -> Any:
    if getattr(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None), "dropout", None):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.backend_tokenizer.model.dropout = None
    return tokenizer


def _get_run_lengths(ids: np.ndarray) -> np.ndarray:
    counts = np.diff(np.flatnonzero(np.diff(ids, prepend=ids[:1] - 1)), append=len(ids))
    return np.repeat(counts, counts)


def _get_special_ids(tokenizer: Any) -> tuple[Any, ...]:
    return tuple(getattr(tokenizer, f"{name}_token_id", None) for name in ("pad", "eos", "bos"))


def _raise_if_unknown_padding(ids: np.ndarray) -> None:
    repeated_ids = ids[(_get_run_lengths(ids) >= _MIN_UNKNOWN_RUN) & (ids >= 0)]
    if (share := len(repeated_ids) / max(1, len(ids))) > _MAX_UNKNOWN_SHARE:
        raise IGLConfigError(
            f"{share:.0%} of the token ids are long runs of one id, such as {repeated_ids[0]}, which is not "
            "the tokenizer's padding. If it is padding, remove it, or give rows with an attention_mask"
        )


def _remove_padding(ids: np.ndarray, tokenizer: Any) -> np.ndarray:
    pad, *others = special_ids = _get_special_ids(tokenizer)
    is_padding = np.isin(ids, [token for token in special_ids if token is not None])
    is_padding &= (_get_run_lengths(ids) >= _MIN_END_RUN) | ((ids == pad) & (pad not in others))
    _raise_if_unknown_padding(ids[~is_padding])
    if is_padding.any():
        logger.warning(f"Removed {is_padding.sum():,} padding tokens of {len(ids):,}")
    return ids[~is_padding]


def _strip_row_padding(row: np.ndarray, special_ids: tuple[Any, ...]) -> np.ndarray:
    """A stored example without the padding at either end. One BOS and one EOS are kept."""
    (pad, eos, bos), ids = special_ids, get_token_ids(row)
    if len(ids) < 2:
        return row
    leading, trailing = _get_run_lengths(ids)[[0, -1]]
    start = leading - (ids[0] != pad or pad == bos) if ids[0] in special_ids else 0
    is_padded = ids[-1] in special_ids or (trailing > 1 and (row[-trailing:] < 0).all())
    return row[start : len(row) - trailing + (ids[-1] != pad or pad == eos) if is_padded else None]


def _encode_content(content: Content, tokenizer: Any, data: DataConfig, vocab_size: int) -> TokenStream:
    is_tokenized = isinstance(content, np.ndarray) or (
        isinstance(content, list) and "input_ids" in content[0]
    )
    if tokenizer is None and (data.prefix or not is_tokenized):
        raise IGLConfigError("the model has no tokenizer: add one, pass `tokenizer=`, or give token ids")
    prefix = _find_prefix(tokenizer := _disable_dropout(tokenizer), data.prefix)
    if isinstance(content, str):
        ids = validate_token_ids(encode_text(tokenizer, content), vocab_size)
        return TokenStream(ids, None, prefix, hash_bytes(content.encode()))
    if isinstance(content, np.ndarray):
        ids = _remove_padding(validate_token_ids(content, vocab_size), tokenizer)
        return TokenStream(ids, None, prefix, hash_token_ids(content))
    examples, special_ids = [], _get_special_ids(tokenizer)
    for row, is_scored in encode_rows(tokenizer, content, prefix, data.score):
        ids = validate_token_ids(np.array(row, np.int64), vocab_size)
        example = mark_unscored(ids, np.array(is_scored, bool))
        example = _strip_row_padding(example, special_ids) if is_tokenized else example
        example[:1] = get_token_ids(example[:1])  # it is never a target, so all forms store it alike
        examples.append(example)
    ids, lengths = np.concatenate(examples), list(map(len, examples))
    if is_tokenized:
        _raise_if_unknown_padding(ids)
    return TokenStream(ids, lengths, prefix, hash_json(content, data.score))


def tokenize_corpus(corpus: Corpus, data: DataConfig, source: TokenizerSource, cache: Path) -> TokenStream:
    """The tokens of `corpus`, cached in `cache`. Raises `IGLConfigError` for ids that the model lacks."""
    options = {key: value for key, value in vars(data).items() if key not in _KEYS_EXCLUDED_FROM_CACHE_KEY}
    path = cache / "tokens" / f"{hash_json(corpus.fingerprint, options, source.fingerprint)}.npy"
    ids, metadata = read_array(path), None
    with suppress(UnreadableError):
        metadata = read_json(path.with_suffix(".json"))
    if ids is None or metadata is None:
        content, is_partial = corpus.read()
        ids, *fields = _encode_content(content, source.load(), data, source.vocab_size)
        first_line = content.lstrip().partition("\n")[0][:100] if isinstance(content, str) else None
        metadata = {"fields": fields, "is_partial": is_partial, "first_line": first_line}
        if source.fingerprint is not None:
            write_array(path, ids.astype(np.int32))
            write_json(path.with_suffix(".json"), metadata)
    if metadata["is_partial"]:
        part = "an even sample" if data.shuffle else "the start"
        logger.warning(f"Using {part} of {corpus.name}: it is longer than data.max_chars={data.max_chars}")
    if metadata["first_line"] and data.kind != "pydoc":
        logger.info(f"The text of {corpus.name} begins: {metadata['first_line']!r}")
    validate_token_ids(get_token_ids(ids), source.vocab_size)
    return TokenStream(ids, *metadata["fields"])
