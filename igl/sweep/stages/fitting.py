"""Give a cell its fitted arm: a saved one, or a new one fitted on the cached states."""

import platform
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

import igl
from igl.arms import FitData, FittedArm
from igl.arms.saving import deserialize_arm, serialize_arm
from igl.errors import IGLConfigError
from igl.scoring.gradients import DatasetKL
from igl.store.files import write_bytes
from igl.store.hashing import hash_bytes
from igl.store.paths import get_arm_path, list_saved_arms
from igl.store.records import CellRecord, Entry
from igl.sweep.planning.arm_code import find_source_files, hash_arm_code, instantiate_arm
from igl.sweep.planning.cell import Cell
from igl.sweep.stages.model_cache import LoadedModel
from igl.sweep.stages.prepare import prepare_metrics, prepare_samples, read_fit_sample


class _FileCheckpoint(NamedTuple):
    path: Path
    model: LoadedModel

    def load(self) -> dict[str, Tensor] | None:
        with suppress(FileNotFoundError, safetensors.SafetensorError):
            return safetensors.torch.load(self.path.read_bytes())
        return None

    def save(self, tensors: dict[str, Tensor]) -> None:
        self.model.raise_if_changed()
        write_bytes(self.path, safetensors.torch.save({n: t.data.contiguous() for n, t in tensors.items()}))


def read_tensor(path: Path, device: torch.device) -> Tensor:
    """A cache file, memory-mapped if `device` is the CPU."""
    return torch.from_numpy(np.load(path, mmap_mode="c")).to(device)


def _load_fit_data(cell: Cell, model: LoadedModel, checkpoint: _FileCheckpoint) -> FitData:
    prepare_samples([cell], model)
    prepare_metrics([cell], model)
    (dataset, positions), needs, device = read_fit_sample(cell), cell.arm.needs, model.device
    states = read_tensor(cell.sample_path, device)
    fields: dict[str, Any] = {"metric": read_tensor(cell.metric_path, device)} if "metric" in needs else {}
    datasets = {"kl": dataset}
    if "held_out" in needs:
        chunk_indices = positions // dataset.input_ids.shape[1]
        if len(sampled := chunk_indices.unique_consecutive()) < 2:
            raise IGLConfigError("too few fit states to hold some out: raise data.n_fit")
        boundary = int(sampled[-min(cell.sample.held_out_chunk_count, len(sampled) - 1)])
        states, fields["held_out"] = states.tensor_split([int((chunk_indices < boundary).sum())])
        datasets = {"kl": dataset[:boundary], "held_out_kl": dataset[boundary:]}
    if "kl" in needs:
        fields |= {name: DatasetKL(model.training_model, part, cell.site) for name, part in datasets.items()}
    return FitData(states, seed=cell.config.seed, checkpoint=checkpoint, **fields)


def _read_saved_arm(out: Path, fit_key: str, preferred_hashes: list[str]) -> tuple[str, bytes] | None:
    """The relative path and the content of an intact file of this fit."""
    paths = list_saved_arms(out)[fit_key]
    for content_hash in [*preferred_hashes, *sorted(paths)]:
        content = (out / paths[content_hash]).read_bytes() if content_hash in paths else b""
        if hash_bytes(content) == content_hash:
            return paths[content_hash], content
    return None


@torch.no_grad()
def _verify_round_trip(fitted: FittedArm, loaded: FittedArm, states: Tensor) -> None:
    expected, actual = (arm(states.clone(), max(1, states.shape[1] // 2)) for arm in (fitted, loaded))
    if not torch.allclose(expected, actual, 1e-3, atol=float(states.abs().mean()) / 1e3, equal_nan=True):
        raise IGLConfigError(
            f"{type(fitted).__name__} gives other results once it is saved and loaded: keep all that it has "
            "learned in the fields that its constructor takes, and draw no random numbers when it is called"
        )


def load_or_fit_arm(cell: Cell, model: LoadedModel, record: CellRecord) -> tuple[FittedArm, Entry]:
    """The arm as it is saved, so that what is measured is what users load; and the table's columns for it."""
    if cell.arm.import_root and str(cell.arm.import_root) not in sys.path:
        sys.path.append(str(cell.arm.import_root))
    arm, out = cell.arm.instance or instantiate_arm(cell.config.arm), Path(cell.config.out)
    if cell.arm.instance is None and hash_arm_code(arm) != cell.arm.code_hash:
        raise IGLConfigError(f"the code of {type(arm).__name__} changed during the sweep: run it again")
    preferred_hashes = sorted(record.fits, key=lambda fit_hash: -len(record.get_curve(fit_hash).points))
    start_time = time.perf_counter()
    if (saved := _read_saved_arm(out, cell.fit_key, preferred_hashes)) is None:
        checkpoint = _FileCheckpoint(get_arm_path(out, cell.fit_key, "checkpoint"), model)
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(cell.config.seed)
            fitted = arm.fit(data := _load_fit_data(cell, model, checkpoint))
        if not isinstance(fitted, FittedArm):
            raise IGLConfigError(f"{type(arm).__name__}.fit must return an igl.arms.FittedArm")
        # If another sweep has finished this fit meanwhile, both continue with that one.
        if (saved := _read_saved_arm(out, cell.fit_key, [])) is None:
            if hash_bytes(content := serialize_arm(fitted)) not in record.fits:  # as format 1 saved it
                vars(fitted)["fitted_layer"] = cell.site.layer
                content = serialize_arm(fitted)
            known = record.fits.get(fit_hash := hash_bytes(content))
            path = out / known["arm_file"] if known else get_arm_path(out, cell.fit_key, fit_hash)
            if cell.arm.import_root or cell.arm.instance:
                _verify_round_trip(fitted, deserialize_arm(content).to(model.device), data.states[:16])
            model.raise_if_changed()
            write_bytes(path, content)
            saved = path.relative_to(out).as_posix(), content
        checkpoint.path.unlink(missing_ok=True)
    hook_point = model.structure.resolve_site(cell.site)
    columns = Entry(fit_hash=hash_bytes(saved[1]), arm_file=saved[0])
    columns["fit_seconds"] = time.perf_counter() - start_time
    columns |= {"width": hook_point.width, "site": hook_point.name, "n_fit": cell.sample.n_states}
    columns |= {"igl_version": igl.__version__, "python_version": platform.python_version()}
    columns |= {f"{package}_version": version(package) for package in ("torch", "transformers")}
    trusted_modules = find_source_files(type(arm).__module__) if cell.arm.import_root else {}
    return deserialize_arm(saved[1], trusted_modules).to(model.device), columns
