"""The measure stage: evaluate the k that a cell lacks, and store each as it finishes."""

import math
import time
from collections.abc import Callable

import torch

from igl.arms import FittedArm, LinearMap
from igl.arms.base import find_sinks, verify_row_independence
from igl.arms.linear import compute_mean
from igl.curves import ChunkLosses, CurveRequest, evaluate_curve
from igl.curves.search import EvaluationRequest, get_subset_size
from igl.data.dataset import IGNORE_INDEX
from igl.errors import IGLError
from igl.scoring.backends import Example, ModelBackend, uses_bf16
from igl.scoring.bottleneck import Bottleneck, Projection, to_selection
from igl.scoring.heads import IntactScores
from igl.scoring.scorer import Scorer, verify_fast_precision
from igl.store.records import CellRecord, Entry
from igl.sweep.planning.cell import Cell
from igl.sweep.planning.commands import append_overrides
from igl.sweep.planning.plan import find_satisfying_fit
from igl.sweep.stages.fitting import load_or_fit_arm, read_tensor
from igl.sweep.stages.model_cache import LoadedModel, ModelCache
from igl.sweep.stages.prepare import prepare_cells, prepare_samples, read_dataset
from igl.validation import validate_k


class _Evaluator:
    """Scores one site from its cached states. `columns` has the last evaluation's further table columns."""

    def __init__(self, model: LoadedModel, cell: Cell) -> None:
        dataset, precision, site = (
            read_dataset(cell, cell.evaluation.chunks),
            cell.config.precision,
            cell.site,
        )
        backend, self.columns = ModelBackend(model.get_scoring_model(precision), site), Entry()
        states, head = read_tensor(cell.eval_path, model.device), backend.scoring_model.head
        ids = torch.tensor(dataset.input_ids).to(model.device)
        targets = ids.where(torch.from_numpy(dataset.loss_mask).to(model.device), IGNORE_INDEX)
        examples = []
        for index, part in enumerate(states.split((dataset.lengths - 1).tolist())):
            selection, length = to_selection(dataset.projection_mask[index, : len(part)]), len(part) + 1
            examples.append(Example(part, targets[index, 1:length], selection, ids[index, :length]))
        self.scorer = scorer = Scorer(backend, site, examples)
        exact = IntactScores(
            **{key: read_tensor(path, head.device) for key, path in cell.intact_paths.items()}
        )
        is_fast = uses_bf16(precision, model.device)
        scorer.intact = backend.score_intact(scorer.group_examples()) if is_fast else exact
        token_nll = scorer.intact.nll.cpu().double()
        self.intact_nll = [float(part.sum()) for part in token_nll.split(scorer.token_counts)]
        self.fast_nll_difference = float((token_nll - exact.nll.cpu()).sum())
        rows = [example.states[example.selection] for example in examples]
        self.is_not_sink = ~find_sinks(torch.cat([part.norm(dim=1) for part in rows]))
        masks = list(zip(rows, self.is_not_sink.split(list(map(len, rows))), strict=True))
        mean = torch.stack([part[mask].sum(0) for part, mask in masks]).sum(0) / self.is_not_sink.sum()
        self.total_variance = math.fsum(float((part[mask] - mean).square().sum()) for part, mask in masks)

    def evaluate(self, projection: Projection, count: int | None) -> ChunkLosses:
        scorer, start_time = self.scorer, time.perf_counter()
        longest = max(scorer.examples, key=lambda example: len(example.states))
        if isinstance(arm := projection.projector, FittedArm) and type(arm) is not LinearMap:
            verify_row_independence(arm, longest.states[longest.selection], projection.k, projection.name)
        scores = scorer.score(Bottleneck({scorer.site: projection}), count)
        token_counts = scorer.token_counts[:count]
        if not math.isfinite(sum(scores.nll) + sum(scores.kl)):
            raise IGLError(f"{projection} gives an infinite loss: the model overflowed")
        error = math.nan if count else float(scores.squared_errors[self.is_not_sink].double().sum())
        unexplained = error / (self.total_variance or math.nan)
        self.columns = {"explained_variance": 1 - unexplained if math.isfinite(unexplained) else None}
        self.columns["top1_agreement"] = sum(scores.agreement) / sum(token_counts)
        self.columns["sink_share"] = float((~self.is_not_sink).float().mean())
        self.columns["seconds"] = time.perf_counter() - start_time
        return ChunkLosses(scores.nll, self.intact_nll[:count], scores.kl, token_counts)


def _compute_attempt(cell: Cell, attempt: Entry, models: ModelCache, on_point: Callable[[], None]) -> str:
    """Evaluate the attempt's request, and return the hash of the fit."""
    prepare_cells([cell], models)
    request, model = CurveRequest(**attempt["request"]), models.get_model(cell)
    record = CellRecord.read(cell.directory)
    for k in request.ks:
        validate_k(k, model.structure.resolve_site(cell.site).width, 0)
    evaluator = _Evaluator(model, cell)
    token_counts, columns = evaluator.scorer.token_counts, Entry(device=model.device_name)
    if cell.config.precision == "fast":
        difference = evaluator.fast_nll_difference
        columns["precision_error"] = verify_fast_precision(difference, token_counts, request.budgets)
    arm, fit = load_or_fit_arm(cell, model, record)
    record, fit_hash = CellRecord.read(cell.directory), fit["fit_hash"]  # another sweep may have added points
    record.write_entries(fits={fit_hash: fit})
    (curve := record.get_curve(fit_hash)).subset_size = get_subset_size(token_counts)
    # A search's path depends on the points that it starts from, so after another command each k is named.
    commands = {point.get("command") for point in record.points.values() if point["fit_hash"] == fit_hash}

    def evaluate(k: int, count: int | None) -> ChunkLosses:
        projection = Projection(arm, k, cell.descriptions[0]["arm"])
        if k < arm.min_k:
            prepare_samples([cell], model)
            mean = compute_mean(read_tensor(cell.sample_path, model.device))
            projection = projection._replace(projector=lambda states, _: mean.expand_as(states))
        return evaluator.evaluate(projection, count)

    def write_point(evaluation: EvaluationRequest, losses: ChunkLosses) -> None:
        model.raise_if_changed()
        command = attempt["command"]
        if request.step and commands - {command}:
            command = append_overrides(command, {"grid.ks": [evaluation.k]})
        details = columns | evaluator.columns | {"command": command}
        record.write_point(fit_hash, *evaluation, losses._asdict() | details)
        if evaluation.is_full:
            on_point()

    evaluate_curve(request, evaluate, write_point, curve=curve)
    return fit_hash


@torch.inference_mode(False)
def measure_cell(cell: Cell, models: ModelCache, on_point: Callable[[], None]) -> None:
    """Finish each of the cell's attempts, then compact its record. `on_point` follows each stored k."""
    for attempt_id, attempt in cell.attempts.items():
        fit_hash = find_satisfying_fit(CellRecord.read(cell.directory), CurveRequest(**attempt["request"]))
        fit_hash = fit_hash or _compute_attempt(cell, attempt, models, on_point)
        CellRecord.read(cell.directory).write_result(attempt_id, attempt, fit_hash)
    CellRecord(cell.directory).compact()
