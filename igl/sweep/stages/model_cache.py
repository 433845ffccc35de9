"""A worker's loaded model, kept from one cell to the next."""

import gc
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from igl.errors import IGLConfigError
from igl.kernels import matmul
from igl.models import loading
from igl.models.snapshot import CHANGED_FILES_MESSAGE, ModelSnapshot
from igl.models.structure import inspect_model
from igl.scoring.backends import ScoringModel
from igl.scoring.gradients import GradientModel
from igl.sweep.planning.cell import Cell


class LoadedModel:
    """A model that was loaded from `snapshot` while its files had `fingerprint`."""

    def __init__(self, model: nn.Module, snapshot: ModelSnapshot, fingerprint: str) -> None:
        self.structure, self.snapshot, self.fingerprint = inspect_model(model), snapshot, fingerprint
        self.device, self._scoring_models = self.structure.trace.ids.device, dict[str, ScoringModel]()
        device = self.device
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        if len(self.structure.blocks) != snapshot.n_layers:
            raise IGLConfigError(
                f"the architecture of {type(model).__name__} is not recognised: its config declares "
                f"{snapshot.n_layers} layers, and its forward runs {len(self.structure.blocks)} blocks"
            )

    def raise_if_changed(self) -> None:
        """Call this before storing anything: memory-mapped weights change with their files."""
        if self.snapshot.get_fingerprint() != self.fingerprint:
            raise IGLConfigError(CHANGED_FILES_MESSAGE.format(self.snapshot.directories[-1]))

    def get_scoring_model(self, precision: str = "exact") -> ScoringModel:
        """The model prepared for scoring at `precision`."""
        if precision not in self._scoring_models:
            self._scoring_models[precision] = ScoringModel(self.structure, precision)
        return self._scoring_models[precision]

    @cached_property
    def training_model(self) -> GradientModel:
        """These gradients only guide a fit, so they use bf16 where it is fast."""
        return GradientModel(self.structure, bf16=matmul.has_fast_bf16(self.device))


class ModelCache:
    """Holds one model at a time: the caller's `model`, or the last one that it loaded on `device`."""

    def __init__(self, device: str | None = None, model: nn.Module | None = None) -> None:
        self.device, self.model, self._loaded = device, model, dict[str, LoadedModel]()

    def get_model(self, cell: Cell) -> LoadedModel:
        """The model of `cell`. Raises `IGLConfigError` if its files differ from the planned ones."""
        snapshot, cache, fingerprint = cell.snapshot, Path(cell.config.cache), cell.snapshot.get_fingerprint()
        if (key := f"{cell.model_key}{cell.config.model}{fingerprint}") not in self._loaded:
            if self._loaded:
                self._loaded.clear()
                gc.collect()  # free the memory before the next model loads
            snapshot.raise_if_changed(cache)
            model = self.model
            if model is None:
                offload = cache / "offload" / cell.model_key
                model = loading.load_model(cell.config.model, snapshot, self.device, offload)
            with loading.explain_non_finite_weights(model):
                self._loaded[key] = LoadedModel(model, snapshot, fingerprint)
        return self._loaded[key]
