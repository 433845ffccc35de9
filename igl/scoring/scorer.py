"""The one scoring path: project each example, call a backend, and sum the scores per example."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from igl.config.site import Site
from igl.curves import LossBudget
from igl.data.dataset import IGNORE_INDEX
from igl.errors import IGLConfigError
from igl.scoring.backends import Example, ScoringBackend
from igl.scoring.bottleneck import Bottleneck, to_selection
from igl.scoring.heads import IntactScores

_IDENTITY_TOLERANCE = 1e-4  # the relative error of an fp32 basis change and its inverse
_MAX_FAST_ERROR = 0.01
_MAX_FAST_BUDGET_FRACTION = 0.1  # a larger error could move an answer by more than a step


class Scores(NamedTuple):
    """Sums per example. `kl` and `agreement` are zero unless the scorer has `IntactScores`."""

    nll: list[float]
    kl: list[float]
    agreement: list[float]
    squared_errors: Tensor  # of each projected row


@dataclass
class Scorer:
    """Scores `examples`, whose states are at `site`."""

    backend: ScoringBackend
    site: Site
    examples: list[Example]
    group_tokens: int = 1 << 15  # bounds the projected states that are in memory at once
    intact: IntactScores | None = None

    def __post_init__(self) -> None:
        masks = [(example.targets != IGNORE_INDEX).cpu().numpy() for example in self.examples]
        self.token_counts = [int(mask.sum()) for mask in masks]
        self.examples = [
            e._replace(scored=to_selection(m)) for e, m in zip(self.examples, masks, strict=True)
        ]

    def group_examples(self, count: int | None = None) -> Iterator[list[Example]]:
        """Those of the first `count` examples that have a target, in groups of about `group_tokens`."""
        group, size = list[Example](), 0
        for example in compress(self.examples[:count], self.token_counts):
            if size >= self.group_tokens:
                yield group
                group, size = [], 0
            group.append(example)
            size += len(example.states)
        yield group

    @torch.no_grad()
    def score(self, bottleneck: Bottleneck, example_count: int | None = None) -> Scores:
        """Score the first `example_count` examples, or all. Raises `IGLConfigError` for NaN."""
        projection = bottleneck.projections.get(self.site)
        downstream = Bottleneck({site: p for site, p in bottleneck.projections.items() if site != self.site})
        scores, errors, finite_flags, offset = [], [], [], 0
        for group in self.group_examples(example_count):
            for index, (states, _, selection, *_) in enumerate(group):
                projected = projection.apply(states[None], [selection])[0] if projection else states
                if projection and projection.k == states.shape[1]:  # bf16 would amplify mere rounding
                    is_changed = (projected - states).norm(dim=1) > _IDENTITY_TOLERANCE * states.norm(dim=1)
                    projected = projected.where(is_changed[:, None] | projected.isnan(), states)
                finite_flags.append(projected[selection].isfinite().all())
                errors.append((projected - states)[selection].float().square_().sum(1))
                group[index] = group[index]._replace(states=projected)
            rows = slice(offset, offset := offset + sum(len(e.targets[e.scored]) for e in group))
            intact = None if self.intact is None else IntactScores(*(tensor[rows] for tensor in self.intact))
            scores.append(self.backend(group, downstream, intact))
        parts = torch.cat(scores).cpu().double().split(self.token_counts[:example_count])
        table = torch.stack([part.sum(0) for part in parts])
        if projection:
            projection.raise_if_not_finite(torch.stack(finite_flags).all())
        if table.isnan().any():
            raise IGLConfigError(f"the model returns NaN on {bottleneck}: load it in float32")
        nll, kl, agreement = torch.nn.functional.pad(table, (0, 3 - table.shape[1])).T.tolist()
        # Rounding can make a KL of zero negative.
        return Scores(nll, [max(value, 0.0) for value in kl], agreement, torch.cat(errors))


def verify_fast_precision(nll_difference: float, token_counts: list[int], budgets: list[LossBudget]) -> float:
    """The relative error in perplexity, from the fast minus the exact NLL. Raises if it is too large."""
    error = abs(math.expm1(min(nll_difference / sum(token_counts), 700)))
    limit = min([_MAX_FAST_ERROR, *(_MAX_FAST_BUDGET_FRACTION * budget.nats for budget in budgets)])
    if not error <= limit:
        problem = f"precision=fast changes this model's perplexity by {error:.2%}"
        raise IGLConfigError(f"{problem}, above the {limit:.2%} that the budgets allow: use precision=exact")
    return error
