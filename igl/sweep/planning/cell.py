"""One unit of work, frozen when it is planned: its keys, and the cache files that follow from them."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from igl.config.schema import SweepConfig
from igl.config.site import Site
from igl.curves import CurveRequest
from igl.models.snapshot import ModelSnapshot
from igl.store.hashing import hash_json
from igl.store.paths import get_cell_directory
from igl.store.records import Entry

METHOD_VERSION = 1  # increment it when a change to measuring changes results
PRECISION_KEYS = {"exact": "exact", "fast": "fast-2"}  # the same, for one precision
MAX_HELD_OUT_CHUNKS = 16
INTACT_FIELDS = ("inputs", "nll", "top", "log_z", "mean_row")  # of `IntactScores`


class FitSample(NamedTuple):
    """Which states an arm is fitted on. The field names are hashed into keys."""

    chunks: str  # the hash of their ids
    n_chunks: int
    n_states: int
    seed: int
    keep_first: int

    @property
    def held_out_chunk_count(self) -> int:
        return min(max(1, self.n_chunks // 25), MAX_HELD_OUT_CHUNKS)


class EvaluationSet(NamedTuple):
    chunks: str  # the hash of their ids
    example_count: int
    token_count: int


class ArmInfo(NamedTuple):
    needs: tuple[str, ...]
    code_hash: str
    import_root: Path | None  # of a user's arm
    instance: Any  # an `Arm` that the config cannot rebuild, in a run in this process


@dataclass
class Cell:
    """One model, text, site, arm and seed, and what this sweep requests of it."""

    config: SweepConfig
    snapshot: ModelSnapshot
    site: Site
    evaluation: EvaluationSet
    sample: FitSample
    metric_chunks: str | None  # the hash of their ids
    arm: ArmInfo
    fit_bytes: int
    descriptions: list[Entry]  # the table's columns, for each name of the model
    requests: list[tuple[CurveRequest, str | None]]  # each with its command
    attempts: dict[str, Entry] = field(default_factory=dict)  # those that this run has to compute

    @cached_property
    def model_key(self) -> str:
        model, files = self.config.model, self.snapshot
        return hash_json(METHOD_VERSION, files.commit, files.dtype, model.attention, model.trust_remote_code)

    @property
    def _site_key(self) -> int | str:
        return self.site.layer if self.site == Site(self.site.layer) else "{}.{}".format(*self.site)

    @cached_property
    def fit_key(self) -> str:
        states = (self.model_key, self.sample._asdict(), self.metric_chunks, self._site_key)
        settings = {name: value for name, value in self.config.arm.items() if name != "n_fit"}
        return hash_json(states, settings, self.arm.code_hash, self.config.seed)

    @cached_property
    def key(self) -> str:
        precision = PRECISION_KEYS[self.config.precision]
        return hash_json(self.fit_key, self.evaluation.chunks, self.sample.keep_first, precision)

    @property
    def directory(self) -> Path:
        return get_cell_directory(Path(self.config.out), self.key)

    def _get_cache_directory(self, *source: object) -> Path:
        return Path(self.config.cache, "states", hash_json(self.model_key, source))

    @property
    def eval_path(self) -> Path:
        return self._get_cache_directory(self.evaluation.chunks) / f"eval-{self._site_key}.npy"

    @property
    def intact_paths(self) -> dict[str, Path]:
        directory = self._get_cache_directory(self.evaluation.chunks)
        return {name: directory / f"intact-{name}.npy" for name in INTACT_FIELDS}

    @property
    def sample_path(self) -> Path:
        return self._get_cache_directory(self.sample._asdict()) / f"fit-{self._site_key}.npy"

    @property
    def metric_path(self) -> Path:
        directory = self._get_cache_directory(self.metric_chunks, self.sample.seed, self.sample.keep_first)
        return directory / f"metric-{self._site_key}.npy"


def group_cells(cells: list[Cell]) -> list[list[Cell]]:
    """The cells that share each prepare stage, with a model's groups adjacent."""
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(hash_json(cell.model_key, cell.config.model, cell.evaluation.chunks), []).append(
            cell
        )
    return sorted(groups.values(), key=lambda group: group[0].model_key)
