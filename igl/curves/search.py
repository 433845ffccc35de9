"""Choose which k to evaluate next.

The choice depends only on the evaluated points, so an interrupted search resumes on the same path, and a new
search reuses the points of earlier grids.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from igl.curves.losses import ChunkLosses, LossBudget, LossCurve, find_required_k
from igl.curves.statistics import rescale_loss

_BRACKET_ERRORS = 3  # standard errors between the outermost points and the budgets, to close the intervals
_LOWER_MARGIN = 1.25  # the smallest k must lose this multiple of the budget, so that the curve has a slope
_LOWER_TARGET, _UPPER_TARGET = 2.2, 0.45  # multiples of the budget that one evaluation usually brackets at
_MIN_TARGET_NATS = 0.02  # a tolerance of 1 has a budget of 0, whose multiples would not move the target
_RETRY_MARGIN = 1.5  # a largest k below this multiple of the budget was a failed attempt at the upper bracket
_ZERO_K_NATS = 8.0  # about the loss at k = 0, which anchors the interpolation until a k fails
_NEAR_STEPS, _NEAR_FRACTION = 2, 0.06  # within this distance of a known k, a subset adds only noise
_MAX_ONE_SIDED_POINTS = 5  # then interpolation is converging linearly, as at a discontinuity, so bisect
_SUBSET_DIVISOR, _MAX_SUBSET_SIZE = 10, 8  # a larger subset costs more than it saves


class EvaluationRequest(NamedTuple):
    k: int
    is_full: bool  # or on the subset


class _Target(NamedTuple):
    """The k from `low` to `high` at which the excess loss in `budget`'s measure is `nats`."""

    budget: LossBudget
    nats: float
    low: int
    high: int


def get_subset_size(token_counts: list[int]) -> int:
    """How many leading chunks guide the search; 0 where a subset would save too little."""
    size = min(len(token_counts) // _SUBSET_DIVISOR, _MAX_SUBSET_SIZE)
    return size if sum(token_counts[:size]) else 0


class Search:
    """One step of the search on `curve` for `budgets`, over the multiples of `step`."""

    def __init__(self, curve: LossCurve, budgets: list[LossBudget], step: int) -> None:
        self.curve, self.budgets, self.step, self.min_k = curve, budgets, step, curve.min_k
        self.points, self.width, self.columns = curve.points, curve.width, curve.summarize()

    def _step_up(self, k: int) -> int:
        return min(self.width, (k // self.step + 1) * self.step)

    def _step_down(self, k: int) -> int:
        return (k - 1) // self.step * self.step

    def _find_bracket_targets(self, loosest: LossBudget, tightest: LossBudget) -> Iterator[_Target]:
        """The ends of the curve that are not yet clear of the budgets, by either kind of interval."""
        lowest, highest = min(self.points, default=self.width + 1), max(self.points, default=0)
        mean, error = loosest.estimate_excess(self.points[lowest]) if self.points else (0.0, 0.0)
        below = self._step_down(lowest)
        is_clear = below == 0 or mean - _BRACKET_ERRORS * error > _LOWER_MARGIN * loosest.nats
        is_clear = is_clear and not (loosest.get_excess(self.columns, "_low")[:1] <= loosest.nats).any()
        if below >= self.min_k and not is_clear:
            nats = _LOWER_TARGET * max(loosest.nats, mean, _MIN_TARGET_NATS)
            yield _Target(loosest, nats, min(self._step_up(0), below), below)
        mean, error = tightest.estimate_excess(self.points[highest]) if self.points else (math.inf, 0.0)
        is_clear = mean + _BRACKET_ERRORS * error <= tightest.nats
        is_clear = is_clear and not tightest.get_excess(self.columns, "_high")[-1] > tightest.nats
        if highest < self.width and not is_clear:
            nats = _UPPER_TARGET * min(tightest.nats, mean)
            yield _Target(tightest, nats, self._step_up(highest), self.width)

    def _find_targets(self) -> Iterator[_Target]:
        for is_kl in sorted({budget.is_kl for budget in self.budgets}):
            budgets = sorted((budget for budget in self.budgets if budget.is_kl == is_kl), reverse=True)
            # The ends come first: they also calibrate the subset against all the chunks.
            yield from self._find_bracket_targets(budgets[0], budgets[-1])
            for budget in budgets:
                passing = find_required_k(self.columns, budget)
                failing = max((k for k in self.points if passing is None or k < passing), default=0)
                high = self.width if passing is None else self._step_down(passing)
                if high >= self.min_k and high not in self.points:
                    yield _Target(budget, budget.nats, min(self._step_up(failing), high), high)

    def _is_near(self, k: int, known_ks: Iterable[int]) -> bool:
        return any(abs(k - other) <= max(_NEAR_STEPS * self.step, _NEAR_FRACTION * k) for other in known_ks)

    def _interpolate(self, target: _Target, subset_points: dict[int, ChunkLosses]) -> float:
        budget, nats, low, high = target

        def get_scaled_excess(losses: ChunkLosses, chunk_count: int | None = None) -> float:
            return float(rescale_loss(budget.estimate_excess(losses, chunk_count)[0], nats))

        scaled_excess = {k: get_scaled_excess(losses) for k, losses in sorted(self.points.items())}
        if subset_points:
            ks, size = list(scaled_excess), len(next(iter(subset_points.values())).chunk_tokens)
            offsets = [scaled_excess[k] - get_scaled_excess(self.points[k], size) for k in ks]
            for k in (k for k in subset_points if not self._is_near(k, ks)):
                scaled_excess[k] = get_scaled_excess(subset_points[k]) + (
                    float(np.interp(k, ks, offsets)) if ks else 0
                )
        first = max((k for k in scaled_excess if k < low), default=low)
        last = min((k for k in scaled_excess if k > high), default=high)
        knots = sorted((k, height) for k, height in scaled_excess.items() if first <= k <= last)
        if not knots:
            return (low + high) / 2
        if knots[-1][0] < self.width and knots[-1][1] > 0 and high == self.width:
            knots.append((self.width, float(rescale_loss(0.0, nats))))  # the full width loses nothing
        knots.insert(0, (0, max(float(rescale_loss(_ZERO_K_NATS, nats)), 1.0)))
        index = next((index for index, (_, height) in enumerate(knots) if height <= 0), None)
        if index is None:
            return high
        (left, left_height), (right, right_height) = knots[index - 1 : index + 1]
        return left + (right - left) * left_height / (left_height - right_height)

    def choose_evaluation(self) -> EvaluationRequest | None:
        """The next evaluation, or None once each answer has a failing step below it and a closed interval."""
        if (target := next(self._find_targets(), None)) is None:
            return None
        (budget, nats, low, high), ks = target, list(self.points)
        is_retry = nats < budget.nats and bool(ks)  # the subset misled the last attempt, and would again
        is_retry = is_retry and budget.estimate_excess(self.points[max(ks)])[0] < _RETRY_MARGIN * budget.nats
        crossing = self._interpolate(target, {} if is_retry else self.curve.subset_points)
        radius = (high - low) / 2
        one_sided = [k for k in ks if low - radius <= k < low and crossing < low + radius / 2]
        one_sided += [k for k in ks if high < k <= high + radius and crossing > high - radius / 2]
        if len(one_sided) >= _MAX_ONE_SIDED_POINTS:
            crossing = low + radius
        k = min(max(round(crossing / self.step) * self.step, low), high)
        is_full = is_retry or not self.curve.subset_size or self._is_near(k, [*ks, *self.curve.subset_points])
        return EvaluationRequest(k, is_full)
