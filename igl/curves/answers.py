"""The required k and its interval, for many curves at once."""

import numpy as np

from igl.curves.losses import LossBudget
from igl.curves.statistics import Columns, rescale_loss

_EPSILON = 1e-9  # keeps `ceil` from raising an exact integer


def compute_answers(columns: Columns, starts: np.ndarray, budget: LossBudget, steps: np.ndarray) -> Columns:
    """Each curve's answer for `budget`, with NaN for null.

    `columns` are the curves' `LossCurve.summarize()`, concatenated, and `starts` their first indices. `steps`
    are the resolutions of their searches, or NaN for a list of k.
    """
    ks, indices = columns["k"], np.arange(len(columns["k"]))

    def find_first(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first index in `mask`, the index before it on the same curve, and its k."""
        first = np.minimum.reduceat(np.where(mask, indices, len(ks)), starts)
        index = np.where(first < len(ks), first, starts)
        return index, np.maximum(index - 1, starts), np.where(first < len(ks), ks[index], np.nan)

    def find_crossing(suffix: str) -> tuple[np.ndarray, np.ndarray]:
        """Where the loss first falls to the budget, and whether that is bracketed from below."""
        scaled_excess = rescale_loss(budget.get_excess(columns, suffix), budget.nats)
        index, previous, k = find_first(scaled_excess <= 0)
        with np.errstate(invalid="ignore", divide="ignore"):
            fraction = np.where(
                index > starts, scaled_excess[previous] / (scaled_excess[previous] - scaled_excess[index]), 0
            )
        return ks[previous] + fraction * (k - ks[previous]), (index > starts) | (k <= 1)

    passes = budget.is_met(columns)
    index, previous, required = find_first(passes)
    reached, max_k, step = ~np.isnan(required), np.fmax.reduceat(ks, starts), np.nan_to_num(steps, nan=1)
    low, is_low_bracketed = find_crossing("_low")
    # The answer is a multiple of the step, so its upper bound is one too.
    high = np.ceil(find_crossing("_high")[0] / step - _EPSILON) * step
    changes, gaps = np.diff(passes, prepend=False), np.diff(ks, prepend=0)
    changes[starts], gaps[starts] = passes[starts], ks[starts]
    is_within_step = passes & changes & (gaps <= np.repeat(steps, np.diff(starts, append=len(ks))))
    is_exhausted = max_k >= columns["width"][starts]
    confirmed = np.isnan(steps) | np.where(reached, is_within_step[index], is_exhausted)
    return {
        "required": required,
        "required_low": np.where(is_low_bracketed, np.fmin(np.ceil(low - _EPSILON), required), np.nan),
        "required_high": np.maximum(np.minimum(high, max_k), required),
        "reached": reached,
        "crossings": np.add.reduceat(changes.astype(int), starts),
        "confirmed": confirmed,
        "largest_failing": np.where(index > starts, ks[previous], np.nan),
        "interpolated": np.where((index > starts) | (required <= 1), find_crossing("")[0], np.nan),
        "ratio_at_required": np.where(reached, columns["ratio"][index], np.nan),
        "kl_at_required": np.where(reached, columns["kl"][index], np.nan),
        "max_k": max_k,
        "index": index,  # of the answer, or of the first point
        # Unlike `confirmed`, this stays true whichever points are added.
        "was_confirmed": confirmed | np.logical_or.reduceat(is_within_step, starts),
    }
