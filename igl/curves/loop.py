"""The evaluation loop behind `igl.nlp`, `igl.measure` and every cell of a sweep."""

from collections.abc import Callable
from dataclasses import dataclass, field

from igl.curves.losses import ChunkLosses, LossBudget, LossCurve, create_budgets
from igl.curves.search import EvaluationRequest, Search

_DEFAULT_GRID_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 1)


@dataclass
class CurveRequest:
    """The k to evaluate: a list, a search, or both. The field names are stored."""

    ks: list[int] = field(default_factory=list)
    default_grid: bool = False
    step: int | None = None  # of a search
    tolerances: list[float] = field(default_factory=list)
    kl_budgets: list[float] = field(default_factory=list)

    @property
    def budgets(self) -> list[LossBudget]:
        return create_budgets(self.tolerances, self.kl_budgets)

    def list_ks(self, width: int) -> list[int]:
        """The k that are evaluated without a search."""
        fractions = _DEFAULT_GRID_FRACTIONS if self.default_grid else ()
        return sorted({*self.ks, *(max(1, round(width * fraction)) for fraction in fractions)})

    def choose_evaluation(self, curve: LossCurve) -> EvaluationRequest | None:
        """The next evaluation, or None if `curve` satisfies this request."""
        for k in self.list_ks(curve.width):
            if k not in curve.points:
                return EvaluationRequest(k, True)
        return Search(curve, self.budgets, self.step).choose_evaluation() if self.step else None


def evaluate_curve(
    request: CurveRequest,
    evaluate: Callable[[int, int | None], ChunkLosses],
    on_point: Callable[[EvaluationRequest, ChunkLosses], None] | None = None,
    *,
    curve: LossCurve,
) -> LossCurve:
    """Add points to `curve` until it satisfies `request`, and return it.

    `evaluate(k, example_count)` scores the first `example_count` examples, which is `curve.subset_size`, or
    None for all. `on_point` is called after each evaluation.
    """
    while (evaluation := request.choose_evaluation(curve)) is not None:
        losses = evaluate(evaluation.k, None if evaluation.is_full else curve.subset_size)
        (curve.points if evaluation.is_full else curve.subset_points)[evaluation.k] = losses
        if on_point:
            on_point(evaluation, losses)
    return curve
