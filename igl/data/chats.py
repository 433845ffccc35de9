"""Tokenise chats and completions, and find the tokens that the model would generate."""

from collections.abc import Iterator
from itertools import batched
from typing import Any

import numpy as np

from igl.errors import IGLConfigError, format_error

_ROWS_PER_CALL = 256
Spans = list[tuple[int, int]]  # of characters


def _render_chat(tokenizer: Any, row: dict[str, Any], needs_spans: bool) -> tuple[str, Spans]:
    """Many templates have no generation markers, so the spans come from rendering each prefix."""

    def render_prefix(count: int, has_prompt: bool = False) -> str:
        options = {"tools": row["tools"], "add_generation_prompt": has_prompt, "tokenize": False}
        return tokenizer.apply_chat_template(row["messages"][:count], **options)

    text, spans = render_prefix(len(row["messages"])), []
    for index, message in enumerate(row["messages"] if needs_spans else ()):
        if message["role"] == "assistant" and index >= max(1, row["context_count"]):
            prompt, turn = render_prefix(index, True), render_prefix(index + 1)
            # Some templates end every conversation with the end-of-text token.
            turn = turn if text.startswith(turn) else turn.removesuffix(tokenizer.eos_token or "")
            if not (turn.startswith(prompt) and text.startswith(turn)):
                raise IGLConfigError(
                    f"the chat template renders message {index + 1} differently as the chat grows, so the "
                    "assistant's tokens cannot be found: give input_ids and labels, or set data.score=all"
                )
            spans.append((len(prompt), len(turn)))
    return text, spans


def _render_row(tokenizer: Any, row: dict[str, Any], row_number: int, needs_spans: bool) -> tuple[str, Spans]:
    if "messages" not in row:
        return (text := row["prompt"] + row["completion"]), [(len(row["prompt"]), len(text))]
    if not tokenizer.chat_template:
        remedy = "use an instruction-tuned model, or give rows with prompt and completion as strings"
        raise IGLConfigError(f"the text has chats, and the model's tokenizer has no chat template: {remedy}")
    try:
        return _render_chat(tokenizer, row, needs_spans)
    except Exception as error:
        raise IGLConfigError(f"chat {row_number}: {format_error(error)[:400]}") from error


def _find_turn_end(tokens: list[tuple[int, str]], added_tokens: dict[int, Any]) -> int | None:
    """The index after the end-of-turn token in a turn's (id, text) pairs; the rest is the template's."""
    end = None
    for index, (token_id, text) in reversed(list(enumerate(tokens))):
        if token_id in added_tokens and (end is None or added_tokens[token_id].special):
            end = index + 1
        elif text.strip():
            break
    return end


def encode_rows(
    tokenizer: Any, rows: list[dict[str, Any]], prefix: list[int], score: str
) -> Iterator[tuple[Any, Any]]:
    """The token ids of each row, and a mask of the scored ones. A chat's template gives its own prefix."""
    if "input_ids" in rows[0]:
        yield from ((row["input_ids"], np.array(row["is_scored"], bool) | (score == "all")) for row in rows)
        return
    if not tokenizer.is_fast:
        raise IGLConfigError(
            "chats and completions need a fast tokenizer: give rows with input_ids and labels"
        )
    added_tokens = {i: token for i, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    for batch in batched(enumerate(rows, 1), _ROWS_PER_CALL):
        texts, spans = zip(*(_render_row(tokenizer, row, n, score != "all") for n, row in batch), strict=True)
        encoded = tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for index, (_, row) in enumerate(batch):
            ids, offsets = encoded["input_ids"][index], np.reshape(encoded["offset_mapping"][index], (-1, 2))
            is_scored, is_chat = np.full(len(ids), score == "all"), "messages" in row
            for start, stop in spans[index]:
                positions = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < stop))
                tokens = [(ids[p], texts[index][slice(*offsets[p])]) for p in positions] if is_chat else []
                is_scored[positions[: _find_turn_end(tokens, added_tokens)]] = True
            prefix_ids = [] if is_chat or ids[: len(prefix)] == prefix else prefix
            yield [*prefix_ids, *ids], [*[False] * len(prefix_ids), *is_scored]
