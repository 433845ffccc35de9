"""Find the examples that repeat evaluation text."""

from collections.abc import Sequence

import numpy as np

from igl.data.dataset import get_token_ids

_BASE = 0x9E3779B97F4A7C15  # odd, and so invertible modulo 2⁶⁴
_BATCH_SIZE = 1024
_MIN_TEMPLATE_ROWS, _MIN_TEMPLATE_SHARE = 8, 0.02  # a run in more rows is a template, such as a system prompt


def _hash_runs(examples: Sequence[np.ndarray], run_length: int) -> tuple[np.ndarray, np.ndarray]:
    """The hash of each run, and the index of its example. A shorter example is one run."""
    lengths, ids = np.array(list(map(len, examples))), get_token_ids(np.concatenate(examples))
    indices, ends = np.repeat(np.arange(len(lengths)), lengths), np.arange(1, len(ids) + 1)
    example_ends = np.cumsum(lengths)[indices]
    example_starts = example_ends - lengths[indices]
    is_run = (ends - example_starts >= run_length) | (ends == example_ends)
    starts, ends = np.maximum(ends - run_length, example_starts)[is_run], ends[is_run]
    powers, inverses = (np.full(len(ids), x, np.uint64).cumprod() for x in (_BASE, pow(_BASE, -1, 1 << 64)))
    sums = np.append(np.uint64(0), np.cumsum((ids + 1).astype(np.uint64) * powers))
    return (sums[ends] - sums[starts]) * inverses[starts], indices[is_run]


def find_repeats(
    examples: Sequence[np.ndarray], evaluation: Sequence[np.ndarray], run_length: int, has_templates: bool
) -> set[int]:
    """The indices of the `examples` that share a run of `run_length` tokens with `evaluation`.

    With `has_templates`, a run that many examples share does not count, unless the whole example is equal.
    """
    evaluation_hashes = np.unique(_hash_runs(evaluation, run_length)[0])
    matches = [np.empty(0, np.int64)]  # each encodes an example and a run
    for start in range(0, len(examples), _BATCH_SIZE):
        hashes, indices = _hash_runs(examples[start : start + _BATCH_SIZE], run_length)
        runs = np.searchsorted(evaluation_hashes, hashes).clip(max=len(evaluation_hashes) - 1)
        pairs = (start + indices) * len(evaluation_hashes) + runs
        matches.append(np.unique(pairs[evaluation_hashes[runs] == hashes]))
    indices, runs = np.divmod(np.concatenate(matches), len(evaluation_hashes))
    if not has_templates:
        return set(indices.tolist())
    is_rare = np.bincount(runs)[runs] <= max(_MIN_TEMPLATE_ROWS, _MIN_TEMPLATE_SHARE * len(examples))
    contents = {tuple(example.tolist()) for example in evaluation}
    copies = {index for index in set(indices.tolist()) if tuple(examples[index].tolist()) in contents}
    # Next to a template, each token that is equal by chance makes one rare run.
    rare_counts = np.bincount(indices[is_rare], minlength=len(examples))
    min_counts = np.where(np.bincount(indices[~is_rare], minlength=len(examples)), run_length, 1)
    return copies | set(np.flatnonzero(rare_counts >= min_counts).tolist())
