"""The prepare stage: verify the model, then stream the states that a group of cells needs to the cache."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from igl.config.site import Site
from igl.data.dataset import TokenizedDataset
from igl.errors import IGLConfigError, IGLError
from igl.models.loading import explain_non_finite_weights
from igl.scoring.gradients import GradientModel
from igl.store.files import open_array_writer, read_array
from igl.store.hashing import hash_token_ids
from igl.store.paths import get_chunks_path
from igl.sweep.planning.cell import Cell
from igl.sweep.planning.disk import find_missing_cache_files, select_unfitted
from igl.sweep.stages.model_cache import LoadedModel, ModelCache

Paths = dict[Any, Path]  # by site, or by field of `IntactScores`


def read_dataset(cell: Cell, key: str) -> TokenizedDataset:
    """The chunks that planning stored under `key`."""
    ids = read_array(path := get_chunks_path(Path(cell.config.out), key))
    if ids is None or hash_token_ids(ids) != key:
        raise IGLError(f"{path} is missing or corrupt: run the sweep again")
    return TokenizedDataset.from_chunks(ids, cell.sample.keep_first)


def read_fit_sample(cell: Cell) -> tuple[TokenizedDataset, Tensor]:
    """The fit chunks, and the sampled positions in the order in which the cache holds their states."""
    dataset = read_dataset(cell, cell.sample.chunks)
    positions = dataset.sample_positions(cell.sample.n_states, cell.sample.seed)
    return dataset, torch.from_numpy(np.sort(positions))


def _write_batches(model: LoadedModel, paths: Paths, counts: dict[Any, int], batches: Iterable[Any]) -> None:
    with ExitStack() as stack:
        writers: dict[Any, Callable[[np.ndarray], Any]] = {}
        for batch in batches:
            for name, path in paths.items():
                if not np.isfinite(rows := batch[name].cpu().numpy()).all():
                    raise IGLConfigError("the model's states overflow or are NaN: set model.dtype=float32")
                if name not in writers:
                    shape = (counts[name], *rows.shape[1:])
                    writers[name] = stack.enter_context(open_array_writer(path, shape, rows.dtype))
                writers[name](rows)
        model.raise_if_changed()


@torch.no_grad()
def _write_evaluation_states(
    model: LoadedModel, dataset: TokenizedDataset, paths: Paths, intact_paths: Paths
) -> None:
    """Write the states of every position that has a next token, and the intact scores of the scored ones."""
    scoring_model = model.get_scoring_model()

    def compute_batch(rows: slice) -> dict[Any, Tensor]:
        result, batch, head = dict[Any, Tensor](), dataset[rows], scoring_model.head
        ids, is_scored = torch.from_numpy(batch.input_ids), torch.from_numpy(batch.loss_mask[:, 1:])

        def store_states(site: Site, states: Tensor) -> None:
            result[site] = states[torch.from_numpy(batch.get_source_mask())].float()

        inputs = scoring_model.model.run(ids, {site: partial(store_states, site) for site in paths})
        if intact_paths:
            inputs = inputs[:, :-1][is_scored].to(head.device, torch.float32)
            result |= head.score_intact(inputs, ids[:, 1:][is_scored].to(head.device))._asdict()
        return result

    counts = dict.fromkeys(paths, int(dataset.get_source_mask().sum()))
    counts |= dict.fromkeys(intact_paths, int(dataset.loss_mask.sum()))
    batches = scoring_model.model.map_batches(compute_batch, dataset.lengths.tolist())
    _write_batches(model, paths | intact_paths, counts, batches)


def _group_missing(cells: list[Cell], get_path: Callable[[Cell], Path]) -> Iterator[tuple[Cell, Paths]]:
    """The missing files, grouped by the pass over the text that writes them, each with one of its cells."""
    passes: dict[Path, tuple[Cell, dict[Site, Path]]] = {}
    for path, cell in {get_path(cell): cell for cell in cells}.items():
        if read_array(path) is None:
            passes.setdefault(path.parent, (cell, {}))[1][cell.site] = path
    return iter(passes.values())


def prepare_samples(cells: list[Cell], model: LoadedModel) -> None:
    """Write the missing fit states of `cells`."""
    for cell, paths in _group_missing(cells, lambda cell: cell.sample_path):
        dataset, positions = read_fit_sample(cell)
        ids, lengths = map(torch.from_numpy, (dataset.input_ids, dataset.lengths))
        batches = model.get_scoring_model().model.stream_states(ids, lengths, list(paths), positions)
        _write_batches(model, paths, dict.fromkeys(paths, len(positions)), batches)


def prepare_metrics(cells: list[Cell], model: LoadedModel) -> None:
    """Write the missing Fisher metrics of `cells`."""
    for cell, paths in _group_missing([c for c in cells if c.metric_chunks], lambda cell: cell.metric_path):
        dataset = read_dataset(cell, cell.metric_chunks or "")
        metrics = GradientModel(model.structure).compute_fisher(dataset, list(paths), cell.sample.seed)
        for site, metric in metrics.items():
            _write_batches(model, {site: paths[site]}, {site: len(metric)}, [{site: metric}])


@torch.inference_mode(False)
def prepare_cells(cells: list[Cell], models: ModelCache) -> None:
    """Write the cache files that one group of cells lacks. Loads no model if none is missing.

    An error that concerns only some cells is left for them: each repeats this stage alone.
    """
    if missing := find_missing_cache_files(cells):
        with explain_non_finite_weights((model := models.get_model(cells[0])).structure.model):
            _write_cache_files(cells, model, missing)


def _write_cache_files(cells: list[Cell], model: LoadedModel, missing: dict[Path, int]) -> None:
    dataset = read_dataset(cells[0], cells[0].evaluation.chunks)
    ids = torch.from_numpy(dataset[:1].input_ids)
    paths = {cell.site: cell.eval_path for cell in cells if cell.eval_path in missing}
    intact_paths = {name: path for name, path in cells[0].intact_paths.items() if path in missing}
    if paths or intact_paths:
        model.get_scoring_model().verify_loss_parity(ids)
        for site in list(paths):
            try:
                model.get_scoring_model().model.verify_resumed_forward(site, ids)
            except IGLConfigError:
                if len(cells) == 1:
                    raise
                del paths[site]
        _write_evaluation_states(model, dataset, paths, intact_paths)
    unfitted = select_unfitted([cell for cell in cells if read_array(cell.eval_path) is not None])
    prepare_samples(unfitted, model)
    try:
        prepare_metrics(unfitted, model)
    except Exception:
        if all(cell.metric_chunks for cell in cells):
            raise
