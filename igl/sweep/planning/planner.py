"""From configs to cells: fetch and tokenise what the configs name, and compute the keys."""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from igl.config.labels import LABEL_GROUPS, flatten_settings, format_label
from igl.config.schema import SweepConfig
from igl.config.site import Site
from igl.config.validation import validate_config
from igl.curves import CurveRequest
from igl.data.chunks import ChunkSplit, Examples, count_leading_examples, split_chunks
from igl.data.corpus import open_corpus, open_file_corpus, open_memory_corpus
from igl.data.dataset import stack_examples
from igl.data.tokens import TokenizerSource, tokenize_corpus
from igl.errors import IGLConfigError, require_nlp_extra
from igl.models.snapshot import ModelSnapshot, resolve_snapshot
from igl.store.files import FORMAT
from igl.store.filesystem import is_directory, is_file
from igl.store.hashing import get_stat_fingerprint, hash_json, hash_token_ids
from igl.store.migrations import KEYS_ADDED_IN_FORMAT_2
from igl.store.paths import RESULTS_FILE
from igl.store.records import Entry
from igl.sweep.planning.arm_code import get_import_root, hash_arm_code, instantiate_arm
from igl.sweep.planning.cell import (
    MAX_HELD_OUT_CHUNKS,
    PRECISION_KEYS,
    ArmInfo,
    Cell,
    EvaluationSet,
    FitSample,
)
from igl.sweep.planning.commands import append_overrides, format_command
from igl.sweep.planning.compose import ResolvedConfig
from igl.sweep.planning.plan import Plan
from igl.validation import validate_choice, validate_ctx, validate_grid, validate_integer

# With a third as many tokens, the metric's sampling noise costs `fisher` 2 to 3% more dimensions.
_METRIC_TOKENS_PER_DIMENSION, _MIN_METRIC_WIDTH = 48, 768
_SAMPLING_KEYS = ("ctx", "n_eval_chunks", "n_fit", "shuffle", "seed", "max_chunks", "keep_first", "prefix")
logger = logging.getLogger(__name__)


@dataclass
class SweepInputs:
    """What a sweep takes from its caller, and not from its configs."""

    config_directories: list[str] = field(default_factory=list)
    snapshot: ModelSnapshot | None = None  # of a loaded model
    text: Any = None
    load_tokenizer: Callable[[], Any] | None = None
    is_temporary: bool = False  # `out` is removed at exit


def _create_request(config: SweepConfig, width: int) -> CurveRequest:
    grid, budgets = config.grid, (sorted(set(config.tolerances)), sorted(set(config.kl_budgets)))
    if grid.ks is not None:
        return CurveRequest(validate_grid(grid.ks, width, min_k=0), False, None, *budgets)
    return CurveRequest([], grid.kind == "list", None if grid.kind == "list" else grid.step, *budgets)


def _list_sites(config: SweepConfig, count: int) -> list[Site]:
    name = f"layer ({config.model.name} has {count} blocks)"
    layer = None if config.layer == "all" else validate_integer(name, config.layer, -count, count - 1)
    sites = [*map(Site, range(count - 1)), Site(count - 1, config.site)]  # the names differ only in the last
    return sites if layer is None else [sites[layer]]


class _Planner:
    """Runs each slow step once, however many cells share it."""

    def __init__(self, cache: Path, inputs: SweepInputs) -> None:
        self.cache, self.inputs = cache, inputs
        self.chunks, self._results = dict[str, np.ndarray](), dict[str, Any]()

    def memoize[T](self, compute: Callable[[], T], *key: Any) -> T:
        if (digest := hash_json(key)) not in self._results:
            self._results[digest] = compute()
        return self._results[digest]

    def warn_once(self, message: str) -> None:
        self.memoize(partial(logger.warning, message), message)

    def inspect_arm(self, config: SweepConfig, instance: Any) -> tuple[Any, ArmInfo]:
        def inspect() -> tuple[Any, ArmInfo]:
            from igl.arms import NEEDS

            arm = instantiate_arm(config.arm) if instance is None else instance
            needs = tuple(validate_choice("each of an arm's needs", need, NEEDS) for need in arm.needs)
            if instance is not None:  # its code and state cannot be hashed, so no result is reused
                return arm, ArmInfo(needs, uuid.uuid4().hex, None, instance)
            return arm, ArmInfo(needs, hash_arm_code(arm), get_import_root(type(arm).__module__), None)

        return self.memoize(inspect, "arm", config.arm, id(instance))

    def _store_chunks(self, examples: Examples) -> str:
        ids = stack_examples(examples)
        self.chunks[key := hash_token_ids(ids)] = ids
        return key

    def _split_text(
        self, config: SweepConfig, snapshot: ModelSnapshot
    ) -> tuple[ChunkSplit, EvaluationSet, Entry]:
        data, inputs = config.data, self.inputs
        corpora = [
            open_corpus(data, self.cache) if inputs.text is None else open_memory_corpus(inputs.text, data)
        ]
        corpora += [open_file_corpus(data.fit_path, data)] if data.fit_path else []
        files = get_stat_fingerprint(snapshot.list_tokenizer_files())
        fingerprint = (
            None
            if inputs.load_tokenizer
            else (files, config.model.trust_remote_code, version("transformers"))
        )
        load_tokenizer = inputs.load_tokenizer or partial(snapshot.load_tokenizer, config.model)
        source = TokenizerSource(load_tokenizer, fingerprint, snapshot.vocabulary)
        streams = [tokenize_corpus(corpus, data, source, self.cache) for corpus in corpora]
        split, contents = split_chunks(data, *streams), [stream.content_hash for stream in streams]
        examples = split.evaluation
        evaluation = EvaluationSet(self._store_chunks(examples), len(examples), sum(map(len, examples)))
        columns = Entry(eval_hash=evaluation.chunks, split=split.method)
        columns["data_id"] = hash_json(contents, [getattr(data, key) for key in _SAMPLING_KEYS])
        if not data.shuffle:  # only then are the chunks those of format 1
            settings = {key: value for key, value in vars(data).items() if key not in KEYS_ADDED_IN_FORMAT_2}
            columns["format_1_data_id"] = hash_json(contents, settings)
        if data.n_eval_chunks == "all":
            columns["data.n_eval_chunks"] = len(examples)
        return split, evaluation, columns

    def _sample_states(
        self, config: SweepConfig, split: ChunkSplit, n_fit: int, needs: tuple[str, ...], width: int
    ) -> tuple[FitSample, str | None]:
        examples = split.select_fit_examples(config.data, n_fit)
        if "held_out" in needs and len(examples) < 2:
            problem = f"the arm {config.arm['_target_']} holds out fit chunks, and there is only one"
            raise IGLConfigError(f"{problem}: give more text, or raise data.n_fit or data.max_chunks")
        state_count = min(n_fit, sum(max(0, len(example) - split.keep_first) for example in examples))
        if state_count < n_fit:
            consequence = "An arm that is fitted on fewer may need a larger k"
            self.warn_once(f"The text has {state_count:,} of the {n_fit:,} states requested. {consequence}")
        # By length, so that they batch well; but the last ones, which may be held out, stay a random sample.
        ordered = sorted(examples[:-MAX_HELD_OUT_CHUNKS], key=len) + examples[-MAX_HELD_OUT_CHUNKS:]
        sample = FitSample(
            self._store_chunks(ordered), len(ordered), state_count, config.data.seed, split.keep_first
        )
        training = examples[: -sample.held_out_chunk_count] if "held_out" in needs else examples
        metric_count = count_leading_examples(
            training, _METRIC_TOKENS_PER_DIMENSION * max(width, _MIN_METRIC_WIDTH)
        )
        return sample, self._store_chunks(training[:metric_count]) if "metric" in needs else None

    def create_cells(self, resolved: ResolvedConfig, config: SweepConfig) -> Iterator[Cell]:
        inputs, values, (arm, info) = self.inputs, resolved.values, self.inspect_arm(config, resolved.arm)
        resolve = partial(resolve_snapshot, config.model, self.cache, not config.dry_run)
        model = inputs.snapshot or self.memoize(resolve, "model", config.model)
        validate_ctx(config.data.ctx, model, "data.ctx")
        sites, request = _list_sites(config, model.n_layers), _create_request(config, model.width)
        source, n_fit = (config.model, config.data), max(config.data.n_fit, config.arm.get("n_fit", 0))
        split, evaluation, columns = self.memoize(partial(self._split_text, config, model), "split", source)
        sample_states = partial(self._sample_states, config, split, n_fit, info.needs, model.width)
        sample, metric_chunks = self.memoize(sample_states, "sample", source, n_fit, info.needs)
        if sample.n_states <= model.width and config.arm["_target_"] != "igl.arms.Random":
            problem = f"{sample.n_states} fit states cannot span the model's width of {model.width}"
            raise IGLConfigError(f"{problem}: raise data.n_fit or data.max_chunks, or give more text")
        presets = resolved.presets
        labels = {g: format_label(g, values[g], presets.get(g), config.precision) for g in LABEL_GROUPS}
        for group in ("data", "arm"):
            requested = values[group].get("n_fit", n_fit)
            if requested < n_fit and f"n_fit={requested}" in labels[group]:
                rule = f"an arm takes the larger of data.n_fit and arm.n_fit, here {n_fit}"
                self.warn_once(f"{group}.n_fit={requested} has no effect on {labels['arm']}: {rule}")
        description = flatten_settings(values) | labels | columns
        description |= {"seed": config.seed, "format_version": FORMAT}
        description |= {"width": model.width, "n_layers": model.n_layers, "vocab_size": model.vocabulary}
        description |= {"model_revision": model.commit, "arm_id": hash_json(config.arm, info.code_hash)}
        precision = PRECISION_KEYS[config.precision]
        description["model_id"] = hash_json(model.commit, model.dtype, config.model.attention, precision)
        has_command = inputs.text is None and inputs.load_tokenizer is None and info.instance is None
        prefix = format_command(resolved, inputs.config_directories) if has_command else None
        fit_bytes = arm.estimate_bytes(model.width, sample.n_states)
        for site in sites:
            out = {} if inputs.is_temporary else {"out": values["out"]}
            command = append_overrides(prefix, {"layer": site.layer, **out})
            descriptions = [description | {"layer": site.layer, "command": command}]
            requests = [(request, command)]
            chunks = evaluation, sample, metric_chunks
            yield Cell(config, model, site, *chunks, info, fit_bytes, descriptions, requests)


def create_plan(configs: Iterable[ResolvedConfig], inputs: SweepInputs | None = None) -> Plan:
    """Validate `configs`, and expand them into distinct cells. Raises `IGLConfigError`."""
    require_nlp_extra("transformers", "torch")
    inputs = inputs or SweepInputs()
    pairs = [(r, validate_config(r.values, is_text_in_memory=inputs.text is not None)) for r in configs]
    if len({(config.out, config.cache, config.dry_run) for _, config in pairs}) != 1:
        raise IGLConfigError("a sweep has one out, one cache and one dry_run: they cannot be swept")
    out, cache = (Path(path).expanduser().resolve() for path in (pairs[0][1].out, pairs[0][1].cache))
    if is_file(out / RESULTS_FILE) and not is_directory(out / "cells"):
        raise IGLConfigError(f"{out} has no cells/, so its {RESULTS_FILE} would be lost: set another out")
    planner, cells = _Planner(cache, inputs), dict[str, Cell]()
    for resolved, config in pairs:  # the quick checks, before any download
        config.out, config.cache = str(out), str(cache)
        planner.inspect_arm(config, resolved.arm)
        for pattern in filter(None, (config.data.path, config.data.fit_path)):
            planner.memoize(partial(open_file_corpus, pattern, config.data), "files", pattern)
    for cell in (cell for pair in pairs for cell in planner.create_cells(*pair)):
        if (known := cells.setdefault(cell.key, cell)) is not cell:
            known.descriptions += cell.descriptions
            known.requests += [] if cell.requests[0][0] in [r for r, _ in known.requests] else cell.requests
    plan = Plan(out, pairs[0][1].dry_run, list(cells.values()), planner.chunks)
    plan.read_records()
    return plan
