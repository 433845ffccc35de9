"""Statistics over evaluation chunks, as array functions that `LossCurve` and the results table share."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

Columns = dict[str, np.ndarray]  # one value for each point
Sums = Sequence[Sequence[float]]  # [points][chunks]

MIN_INTERVAL_CHUNKS = 4  # with fewer, too many resamples repeat one chunk and have no variance
_RESAMPLE_COUNT = 1999  # so that each 2.5% quantile is an order statistic
# In standard deviations of one chunk. A resample of near-equal chunks has an unbounded pivot, and with four
# chunks those can exceed 2.5% of all. Student's t would give 1.84 there, and less for more chunks.
_MAX_PIVOT = 4
_BOOTSTRAP_ROWS = 32  # a batch whose pivots fit the CPU cache


def compute_perplexity(chunk_nll: Sequence[float], token_count: float) -> float:
    """`exp(total NLL / token_count)`, or infinity on overflow."""
    mean = math.fsum(chunk_nll) / token_count
    return math.exp(mean) if mean < 709 else math.inf


@cache
def _get_resample_weights(chunk_count: int) -> np.ndarray:
    """The same resamples for every curve, so that intervals are reproducible and smooth in k."""
    uniform = np.full(chunk_count, 1 / chunk_count)
    counts = np.random.RandomState(0).multinomial(chunk_count, uniform, _RESAMPLE_COUNT)
    return (counts.T / chunk_count).astype(np.float32)


def compute_mean_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The studentised-bootstrap 95% interval of each row's mean, for `values` [rows, chunks]; or NaN."""
    low, high = np.full((2, len(values)), np.nan)
    if values.shape[1] < MIN_INTERVAL_CHUNKS:
        return low, high
    weights, tail = _get_resample_weights(values.shape[1]), (_RESAMPLE_COUNT + 1) // 40
    with np.errstate(invalid="ignore", divide="ignore"):
        mean, deviation = values.mean(1), values.std(1)
        scaled = np.nan_to_num((values - mean[:, None]) / deviation[:, None]).astype(np.float32)
    for start in range(0, len(values), _BOOTSTRAP_ROWS):
        rows = slice(start, start + _BOOTSTRAP_ROWS)
        pivots, variances = scaled[rows] @ weights, np.square(scaled[rows]) @ weights
        variances -= np.square(pivots)
        pivots /= np.sqrt(np.maximum(variances, 1e-12, out=variances), out=variances)
        pivots.sort(axis=1)
        quantiles = pivots[:, [-tail, tail - 1]].T.clip(-_MAX_PIVOT, _MAX_PIVOT)
        low[rows], high[rows] = mean[rows] - deviation[rows] * quantiles
    return low, high


def linearize_mean(sums: np.ndarray, token_counts: np.ndarray) -> np.ndarray:
    """Per-chunk values whose mean is `sums` per token, and whose variance is that ratio's (delta method)."""
    mean = sums.sum(-1, keepdims=True) / token_counts.sum(-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        residuals = (sums - mean * token_counts) / token_counts.mean(-1, keepdims=True)
    return mean + np.where(np.isfinite(mean), residuals, 0)


def summarize_losses(nll: Sums, intact_nll: Sums, kl: Sums, token_counts: Sums) -> Columns:
    """Each point's `n_tokens`, perplexities, `ratio` and `kl`; the last two with `_low` and `_high`."""
    columns = {name + end: np.empty(len(nll)) for name in ("ratio", "kl") for end in ("", "_low", "_high")}
    columns["n_tokens"] = np.array(totals := list(map(sum, token_counts)), int)
    for name, sums in (("perplexity", nll), ("intact_perplexity", intact_nll)):
        columns[name] = np.array(list(map(compute_perplexity, sums, totals)))
    rows_by_length = defaultdict(list)
    for row, counts in enumerate(token_counts):
        rows_by_length[len(counts)].append(row)
    with np.errstate(over="ignore", invalid="ignore"):
        columns["ratio"] = columns["perplexity"] / columns["intact_perplexity"]
        for rows in rows_by_length.values():
            arrays = [np.array([sums[row] for row in rows]) for sums in (nll, intact_nll, kl, token_counts)]
            excess, kls = (linearize_mean(x, arrays[3]) for x in (arrays[0] - arrays[1], arrays[2]))
            columns["ratio_low"][rows], columns["ratio_high"][rows] = np.exp(compute_mean_interval(excess))
            columns["kl"][rows] = kls.mean(1)
            columns["kl_low"][rows], columns["kl_high"][rows] = np.maximum(compute_mean_interval(kls), 0)
    return columns


def rescale_loss(excess: np.ndarray | float, budget: float) -> np.ndarray:
    """Excess loss in nats on a scale that is nearly linear in k, and zero at `budget`.

    The loss falls about exponentially with k but may be negative, so this is asinh and not log.
    """
    unit = max(budget / 2, 1e-4)
    return np.arcsinh(np.clip(excess, -1e6, 1e6) / unit) - np.arcsinh(budget / unit)
