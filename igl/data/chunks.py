"""Cut a corpus into examples, and split them between evaluation and fitting."""

import logging
from typing import NamedTuple

import numpy as np

from igl.config.schema import DataConfig
from igl.data.repeats import find_repeats
from igl.data.tokens import TokenStream
from igl.errors import IGLConfigError

Examples = list[np.ndarray]  # in their stored form

_SEGMENT_TOKENS = 40 * 512  # a few times the length of a long article
_MAX_EVALUATION_SHARE = 0.4  # of a small corpus, margins included; the rest is left to fit on
_MIN_SEGMENTS = 4  # so that a small corpus is not represented by one passage
_REPEAT_TOKENS = 50  # the usual threshold of deduplication
logger = logging.getLogger(__name__)


def create_chunks(ids: np.ndarray, ctx: int, prefix: list[int] | None = None) -> np.ndarray:
    """The complete chunks [N, ctx] of `ids`. Each begins with exactly one `prefix`, which is not scored."""
    if not prefix:
        return ids[: len(ids) // ctx * ctx].reshape(-1, ctx)
    starts, start, size = [], 0, ctx - len(prefix)
    while start + size <= len(ids):
        starts += [] if ids[start] in prefix else [start]
        start += 1 if ids[start] in prefix else size
    chunks = np.empty((len(starts), ctx), ids.dtype)
    chunks[:, : len(prefix)] = [prefix[0], *(~token for token in prefix[1:])]
    for chunk, start in zip(chunks, starts, strict=True):
        chunk[len(prefix) :] = ids[start : start + size]
    return chunks


def _create_examples(tokens: TokenStream, data: DataConfig) -> Examples:
    if tokens.lengths is None:
        return list(create_chunks(np.asarray(tokens.ids), data.ctx, tokens.prefix))
    rows = np.split(np.asarray(tokens.ids), np.cumsum(tokens.lengths)[:-1])
    examples = [row[: data.ctx] for row in rows if (row[1 : data.ctx] >= 0).any()]
    if long_count := sum(len(row) > data.ctx for row in rows):
        logger.warning(
            f"{long_count} of {len(rows)} rows are longer than data.ctx={data.ctx}, and are cut there"
        )
    if len(examples) < len(rows):
        logger.warning(
            f"{len(rows) - len(examples)} of {len(rows)} rows have no token to score, and are left out"
        )
    return examples


def select_segments(chunk_count: int, eval_count: int, ctx: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the evaluation chunks, and of the chunks to fit on, each in random order.

    Documents cannot be detected, so evenly spaced segments go whole to evaluation, and the chunks come from
    their middle halves. A random rotation makes every chunk equally likely.
    """
    random = np.random.RandomState(seed)  # its stream is frozen across numpy releases
    size = max(1, _SEGMENT_TOKENS // ctx)
    reserved = min(eval_count * size, max(eval_count, int(_MAX_EVALUATION_SHARE * chunk_count)))
    segment_count = min(eval_count, max(_MIN_SEGMENTS, round(reserved / size)))
    counts = np.diff(np.arange(segment_count + 1) * eval_count // segment_count)
    margins, gaps = (
        np.diff(np.arange(segment_count + 1) * n // segment_count)
        for n in (reserved - eval_count, chunk_count - reserved)
    )
    evaluation, pool, start = list[int](), list[int](), int(random.randint(chunk_count))
    for count, margin, gap in zip(counts, margins, gaps, strict=True):
        length = count + margin
        span = max(count, length // 2)
        evaluation += list(start + (length - span) // 2 + (2 * np.arange(count) + 1) * span // (2 * count))
        pool += range(start + length, start + length + gap)
        start += int(length + gap)
    return random.permutation(evaluation) % chunk_count, random.permutation(np.array(pool, int)) % chunk_count


def count_leading_examples(examples: Examples, token_count: int, keep_first: int = 0) -> int:
    """How many leading examples hold `token_count` tokens beyond each one's first `keep_first`; or all."""
    totals = np.cumsum([max(0, len(example) - keep_first) for example in examples])
    return min(len(examples), int(np.searchsorted(totals, token_count)) + 1)


class ChunkSplit(NamedTuple):
    evaluation: Examples  # the longest first, so that neighbours batch well
    fit_pool: Examples  # in the order in which a fit takes them
    keep_first: int  # `data.keep_first`, extended over a prefix of several tokens
    method: str  # segments, rows, consecutive or fit_path

    def select_fit_examples(self, data: DataConfig, n_fit: int) -> Examples:
        """The examples to draw `n_fit` states from, as `data.max_chunks` allows."""
        if data.max_chunks is None:
            return self.fit_pool[: count_leading_examples(self.fit_pool, n_fit, self.keep_first)]
        if isinstance(data.max_chunks, str) or isinstance(data.n_eval_chunks, str):
            return self.fit_pool
        return self.fit_pool[
            : count_leading_examples(self.fit_pool, (data.max_chunks - data.n_eval_chunks) * data.ctx)
        ]


def _shuffle_examples(examples: Examples, data: DataConfig) -> Examples:
    order = np.random.RandomState(data.seed).permutation(len(examples))
    return [examples[index] for index in order] if data.shuffle else examples


def _is_packed(examples: Examples) -> bool:
    """Whether rows are consecutive blocks of running text, as pretraining scripts store it."""
    length = max(map(len, examples), default=0)
    return 2 * sum(len(row) == length and row.min() >= 0 for row in examples) > len(examples)


def split_chunks(data: DataConfig, tokens: TokenStream, fit_tokens: TokenStream | None = None) -> ChunkSplit:
    """Split `tokens`, or fit on `fit_tokens` if given. Raises `IGLConfigError` for too little text."""
    extra_prefix_length = max(0, len(tokens.prefix) - 1)
    keep_first = data.keep_first and data.keep_first + extra_prefix_length
    if max(keep_first, extra_prefix_length) > data.ctx - 2:
        raise IGLConfigError(f"data.ctx={data.ctx} leaves no token after the prefix and data.keep_first")
    examples = _create_examples(tokens, data)
    is_text, total = tokens.lengths is None or _is_packed(examples), sum(map(len, examples))
    budget = max(1, total) if isinstance(data.n_eval_chunks, str) else data.n_eval_chunks * data.ctx
    examples = examples if is_text else _shuffle_examples(examples, data)
    count = count_leading_examples(examples, budget)
    if total < budget or (count == len(examples) and fit_tokens is None):
        raise IGLConfigError(
            f"too little text: it has {len(tokens.ids)} tokens, and evaluation takes {budget} before any "
            "is left to fit on. Lower data.n_eval_chunks or data.ctx, or give more text"
        )
    evaluation, pool, method = examples[:count], examples[count:], "consecutive" if is_text else "rows"
    if is_text and data.shuffle:
        indices = select_segments(len(examples), count, max(map(len, examples)), data.seed)
        method, (evaluation, pool) = "segments", ([examples[index] for index in part] for part in indices)
    if fit_tokens is not None:
        pool, method = _shuffle_examples(_create_examples(fit_tokens, data), data), "fit_path"
    # Any copy of a chunk, however it is shifted, puts half of it into one chunk.
    run_length = min(_REPEAT_TOKENS, max(1, (data.ctx - len(tokens.prefix)) // 2))
    if repeats := find_repeats(pool, evaluation, run_length, tokens.lengths is not None):
        action = "data.shuffle=false keeps them in" if method == "consecutive" else "They are left out of"
        logger.warning(f"{len(repeats)} of {len(pool)} fit chunks repeat evaluation text. {action} the fit")
    pool = [example for index, example in enumerate(pool) if method == "consecutive" or index not in repeats]
    if not pool:
        problem = "too little text: no chunk that does not repeat evaluation text is left to fit on"
        raise IGLConfigError(f"{problem}. Lower data.n_eval_chunks, or give more text or a data.fit_path")
    return ChunkSplit(sorted(evaluation, key=len, reverse=True), pool, keep_first, method)
