"""The required dimension of one layer, over a grid or by search."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from igl import validation
from igl.config.site import Site
from igl.curves import ChunkLosses, CurveRequest, LossCurve, evaluate_curve
from igl.curves.losses import find_required_k
from igl.curves.search import get_subset_size
from igl.curves.statistics import compute_perplexity
from igl.data.dataset import IGNORE_INDEX
from igl.errors import IGLConfigError
from igl.kernels.matmul import enforce_fp32
from igl.models.trace import get_execution_device
from igl.nlp.closures import ContinueFrom, HeadClosure
from igl.scoring.backends import Example, ModelBackend, ScoringModel, concatenate_targets, uses_bf16
from igl.scoring.bottleneck import Bottleneck, Projection, Projector, warn_if_other_layer
from igl.scoring.heads import compute_nll, create_head
from igl.scoring.scorer import Scorer, verify_fast_precision
from igl.validation import DEFAULT_TOLERANCES, validate_grid, validate_integer, validate_tolerances

Batches = Iterable[tuple[Tensor, Any]]


@dataclass
class RequirementReport:
    """The result of `requirement_dimension` or `search_dimension`."""

    intact_perplexity: float
    curves: dict[str, dict[int, float]]  # arm -> k -> perplexity
    required: dict[str, dict[float, int | None]]  # arm -> tolerance -> the smallest k within it
    precision_error: float | None = field(default=None, kw_only=True)  # of `precision="fast"`


def _read_batches(batches: Batches, keep_first: int, head: Any) -> list[Example]:
    examples, selection = list[Example](), slice(validate_integer("keep_first", keep_first, 0), None)
    for index, batch in enumerate(batches if isinstance(batches, Iterable) else [batches]):
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            expected = "pairs of states and targets, such as ActivationSet.eval_batches"
            raise IGLConfigError(f"batches must be {expected}, but item {index} is a {type(batch).__name__}")
        states, targets = batch
        if (
            isinstance(head, ContinueFrom)
            and (layer := getattr(states, "igl_layer", head.layer)) != head.layer
        ):
            raise IGLConfigError(f"the states are from layer {layer}, but head continues from {head.layer}")
        states, targets = torch.as_tensor(states).detach(), torch.as_tensor(targets)
        if states.ndim != 2 or targets.shape != states.shape[:1] or targets.is_floating_point():
            actual = f"{list(states.shape)} and {targets.dtype} {list(targets.shape)}"
            raise IGLConfigError(f"batch {index} must be (states [N, C], integer targets [N]), not {actual}")
        if examples and states.shape[1] != examples[0].states.shape[1]:
            raise IGLConfigError(f"batch {index} is not as wide as the first: use the states of one layer")
        if len(states):  # a generator may yield the same buffer again
            states = states if isinstance(batches, Sequence) else states.clone()
            examples.append(Example(states, targets.long().clone(), selection))
    if not any((example.targets != IGNORE_INDEX).any() for example in examples):
        raise IGLConfigError("batches is empty, or has no target to score: give at least one batch")
    validate_integer("keep_first", keep_first, 0, max(len(example.states) for example in examples) - 1)
    return examples


def _validate_targets(examples: list[Example], vocab_size: int) -> None:
    targets = torch.cat([example.targets for example in examples])
    for target in targets[(targets >= vocab_size) | ((targets < 0) & (targets != IGNORE_INDEX))][:1].tolist():
        raise IGLConfigError(f"target {target} is outside the vocabulary of {vocab_size}")


def _score_with_callable(head: Callable[[Tensor], Tensor], examples: list[Example], *_: Any) -> Tensor:
    states, targets = examples[0].states, examples[0].targets
    if not isinstance(logits := head(states.clone()), Tensor) or logits.shape[:-1] != targets.shape:
        raise IGLConfigError(f"the head must return logits [{len(states)}, V], one row per state")
    _validate_targets(examples, logits.shape[1])
    return compute_nll(logits[examples[0].scored], targets[examples[0].scored])[:, None]


def _create_scorer(head: Any, examples: list[Example], precision: str, input_ids: Any) -> Scorer:
    """Dispatches on the exact type of `head`, since a subclass may compute something else."""
    if type(head) is ContinueFrom:
        if len(rows := [None] * len(examples) if input_ids is None else input_ids) != len(examples):
            raise IGLConfigError(f"input_ids has {len(rows)} rows for {len(examples)} batches: give one each")
        _validate_targets(examples, head.structure.trace.logits.shape[-1])
        for index, (example, ids) in enumerate(zip(examples, rows, strict=True)):
            has_next_token = bool(example.targets[-1] != IGNORE_INDEX)
            examples[index] = example._replace(ids=head.validate_chunk(example.states, ids, has_next_token))
        return Scorer(ModelBackend(ScoringModel(head.structure, precision), head.site), head.site, examples)
    if type(head) is not HeadClosure:
        if precision == "fast" or input_ids is not None:
            raise IGLConfigError("precision='fast' and input_ids need a ContinueFrom or a HeadClosure")
        return Scorer(partial(_score_with_callable, head), Site(-1), examples, group_tokens=1)
    sample, bf16 = examples[0].states[:1], uses_bf16(precision, get_execution_device(head.lm_head))
    _validate_targets(examples, head(sample).shape[-1])
    scoring_head = create_head(head.lm_head, head.transform, head.normalize_states(sample).shape[-1], bf16)
    device, dtype = scoring_head.device, next(head.lm_head.parameters()).dtype

    def score_with_closure(examples: list[Example], *_: Any) -> Tensor:
        # Rounded as the model's blocks would round them, so that `ContinueFrom` gives the same result.
        inputs = head.normalize_states(torch.cat([e.states[e.scored] for e in examples])).to(dtype)
        return scoring_head.score(inputs.to(device, torch.float32), concatenate_targets(examples, device))

    return Scorer(score_with_closure, Site(-1), examples)


@torch.no_grad()
def _measure_curves(
    projectors: Mapping[str, Projector],
    head: Any,
    examples: list[Example],
    request: CurveRequest,
    precision: str,
    input_ids: Any,
) -> RequirementReport:
    if not isinstance(projectors, Mapping) or not all(map(callable, projectors.values())):
        raise IGLConfigError(
            "projectors must be a dict of fitted arms or functions: {'pca': PCA().fit(data)}"
        )
    if not callable(head) or hasattr(head, "get_input_embeddings"):
        raise IGLConfigError(f"head must be a ContinueFrom(model, layer) or a function, not {type(head)}")
    for projector in projectors.values() if isinstance(head, ContinueFrom) else ():
        warn_if_other_layer(projector, head.layer)
    validation.validate_choice("precision", precision, validation.PRECISIONS)
    # A user's own head may rely on their autocast.
    with enforce_fp32() if type(head) in (ContinueFrom, HeadClosure) else nullcontext():
        scorer, error = _create_scorer(head, examples, precision, input_ids), None
        intact_nll, token_counts = scorer.score(Bottleneck({})).nll, scorer.token_counts
        if precision == "fast":
            exact_nll = _create_scorer(head, examples, "exact", input_ids).score(Bottleneck({})).nll
            error = verify_fast_precision(sum(intact_nll) - sum(exact_nll), token_counts, request.budgets)

        def evaluate(name: str, k: int, count: int | None) -> ChunkLosses:
            scores = scorer.score(Bottleneck({scorer.site: Projection(projectors[name], k, name)}), count)
            return ChunkLosses(scores.nll, intact_nll[:count], scores.kl, token_counts[:count])

        intact_perplexity = compute_perplexity(intact_nll, sum(token_counts))
        report = RequirementReport(intact_perplexity, {}, {}, precision_error=error)
        for name in projectors:
            curve = LossCurve(examples[0].states.shape[1], min_k=1, subset_size=get_subset_size(token_counts))
            columns = evaluate_curve(request, partial(evaluate, name), curve=curve).summarize()
            report.curves[name] = dict(zip(sorted(curve.points), columns["perplexity"].tolist(), strict=True))
            report.required[name] = {b.limit: find_required_k(columns, b) for b in request.budgets}
    return report


def requirement_dimension(
    projectors: Mapping[str, Projector],
    head: Callable[[Tensor], Tensor],
    batches: Batches,
    *,
    grid: Iterable[int],
    tolerances: Iterable[float] = DEFAULT_TOLERANCES,
    keep_first: int = 0,
    precision: str = "exact",
    input_ids: Any = None,
) -> RequirementReport:
    """Each arm's perplexity at every k of `grid`, and the smallest k within each of `tolerances`.

    Args:
        projectors: Arm name -> function from (states [N, C], k) to a reconstruction [N, C].
        head: A function from states [N, C] to logits [N, V], usually a `ContinueFrom` or a `HeadClosure`.
        batches: Pairs of states [N, C] and targets [N], read once. A target of -100 is not scored.
        grid: Strictly increasing k, from 1 to C.
        tolerances: Limits on the ratio to the intact perplexity.
        keep_first: How many leading states of each batch are not projected.
        precision: `exact`, or `fast` for bf16 products.
        input_ids: One row of token ids per batch, for a head with `needs_ids`.

    Raises:
        IGLConfigError: An argument is invalid, or a projector returns NaN or another shape.
    """
    tolerances, examples = validate_tolerances(tolerances), _read_batches(batches, keep_first, head)
    request = CurveRequest(validate_grid(grid, examples[0].states.shape[1]), tolerances=tolerances)
    return _measure_curves(projectors, head, examples, request, precision, input_ids)


def search_dimension(
    projectors: Mapping[str, Projector],
    head: Callable[[Tensor], Tensor],
    batches: Batches,
    *,
    step: int = 8,
    tolerances: Iterable[float] = DEFAULT_TOLERANCES,
    keep_first: int = 0,
    precision: str = "exact",
    input_ids: Any = None,
) -> RequirementReport:
    """As `requirement_dimension`, with the same arguments and errors, but searching the multiples of `step`.

    Each answer passes on all the batches, and the step below it fails.
    """
    request = CurveRequest(step=validate_integer("step", step, 1), tolerances=validate_tolerances(tolerances))
    examples = _read_batches(batches, keep_first, head)
    return _measure_curves(projectors, head, examples, request, precision, input_ids)
