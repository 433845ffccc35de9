"""The evaluated points of a curve, and the budgets that they are compared with."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from igl.curves.statistics import Columns, linearize_mean, summarize_losses
from igl.validation import MAX_TOLERANCE

# In nats per token. At k = width a projection is the identity up to rounding, which must not fail a budget.
_FULL_WIDTH_SLACK = 1e-4


class ChunkLosses(NamedTuple):
    """The sums over each chunk's tokens at one k. The field names are stored, and are table columns."""

    chunk_nll: Sequence[float]
    intact_chunk_nll: Sequence[float]
    chunk_kl: Sequence[float]
    chunk_tokens: Sequence[int]


class LossBudget(NamedTuple):
    """An upper limit on the perplexity ratio, or on the KL in nats per token."""

    limit: float
    is_kl: bool = False

    @property
    def nats(self) -> float:
        return self.limit if self.is_kl else math.log(self.limit)

    @property
    def name(self) -> str:
        """The suffix of its columns: `1.10` or `kl_0.1`."""
        if self.is_kl:
            return f"kl_{self.limit!r}"
        is_short = self.limit <= MAX_TOLERANCE and round(self.limit, 2) == self.limit
        return f"{self.limit:.2f}" if is_short else repr(self.limit)

    def __str__(self) -> str:
        return f"KL {self.limit:g}" if self.is_kl else f"ratio {self.name}"

    def is_met(self, columns: Columns) -> np.ndarray:
        """Whether each point is within the budget."""
        # Comparing the ratio instead could round the other way.
        bound = self.limit if self.is_kl else self.limit * columns["intact_perplexity"]
        is_within = columns["kl" if self.is_kl else "perplexity"] <= bound
        return is_within | ((columns["k"] == columns["width"]) & (self.get_excess(columns) <= self.nats))

    def get_excess(self, columns: Columns, suffix: str = "") -> np.ndarray:
        """Each point's loss above the intact model's in nats, or its interval's `_low` or `_high` end."""
        with np.errstate(divide="ignore"):
            excess = columns[f"kl{suffix}"] if self.is_kl else np.log(columns[f"ratio{suffix}"])
        return excess - _FULL_WIDTH_SLACK * (columns["k"] == columns["width"])

    def estimate_excess(self, losses: ChunkLosses, chunk_count: int | None = None) -> tuple[float, float]:
        """The excess loss on the first `chunk_count` chunks, and its standard error."""
        nll, intact_nll, kl, token_counts = (np.array(sums[:chunk_count]) for sums in losses)
        values = linearize_mean(kl if self.is_kl else nll - intact_nll, token_counts)
        has_error = len(values) > 1 and np.isfinite(values[0])
        return float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values)) if has_error else 0.0


def create_budgets(tolerances: Iterable[float], kl_budgets: Iterable[float] = ()) -> list[LossBudget]:
    """The budgets for perplexity ratios and KL limits."""
    return [*map(LossBudget, tolerances), *(LossBudget(limit, True) for limit in kl_budgets)]


@dataclass
class LossCurve:
    """The losses of one fitted arm, by k from `min_k` to `width`."""

    width: int
    min_k: int = 0  # at k = 0 every state is replaced by the mean
    subset_size: int = 0  # how many leading examples a search tries a k on first
    points: dict[int, ChunkLosses] = field(default_factory=dict)
    subset_points: dict[int, ChunkLosses] = field(default_factory=dict)

    def summarize(self) -> Columns:
        """`k`, `width` and the columns of `summarize_losses`, in order of k."""
        ks = sorted(self.points)
        sums = ([self.points[k][index] for k in ks] for index in range(len(ChunkLosses._fields)))
        return {"k": np.array(ks, int), "width": np.full(len(ks), self.width), **summarize_losses(*sums)}


def find_required_k(columns: Columns, budget: LossBudget) -> int | None:
    """The smallest k within `budget`, given one curve's `LossCurve.summarize()`."""
    return next(iter(columns["k"][budget.is_met(columns)].tolist()), None)
