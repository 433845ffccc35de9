"""The one way in which states are projected, for scoring, for gradients and in `patched`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from igl.config.site import Site
from igl.errors import IGLConfigError
from igl.models.hooked import Hooks

Projector = Callable[[Tensor, int], Tensor]  # (states [N, C], k) -> reconstruction [N, C]
Selection = slice | Tensor  # the positions of one sequence that are projected


def to_selection(mask: np.ndarray) -> Selection:
    """The positions in a 1-D `mask`, as a slice if they are contiguous: that needs no GPU synchronisation."""
    positions = np.flatnonzero(mask)
    start, stop = (int(positions[0]), int(positions[-1]) + 1) if len(positions) else (0, 0)
    return slice(start, stop) if stop - start == len(positions) else torch.from_numpy(positions)


def warn_if_other_layer(projector: Projector, layer: int) -> None:
    """Warn if a sweep fitted `projector` at another layer. A transfer may be intended, so it is allowed."""
    if (fitted_layer := getattr(projector, "fitted_layer", None)) not in (None, layer):
        warnings.warn(f"this arm was fitted at layer {fitted_layer}, and is used at {layer}", stacklevel=4)


class Projection(NamedTuple):
    """A projector at one k. `name` is for error messages."""

    projector: Projector
    k: int
    name: str

    def apply(self, states: Tensor, selections: Sequence[Selection]) -> Tensor:
        """A copy of `states` [B, T, C] with the selected rows projected, in one call for each sequence."""
        result = states.clone()
        for index, selection in enumerate(selections):
            rows = states[index, selection].clone()  # which the projector may overwrite
            output, shape = self.projector(rows, self.k) if len(rows) else rows, list(rows.shape)
            if not isinstance(output, Tensor) or list(output.shape) != shape:
                actual = f"shape {list(output.shape)}" if isinstance(output, Tensor) else str(type(output))
                raise IGLConfigError(f"{self} returned {actual}, expected a tensor of shape {shape}")
            result[index, selection] = output.to(result)
        return result

    def raise_if_not_finite(self, is_finite: Tensor) -> None:
        """Separate from `apply`, so that a GPU is synchronised once for many calls."""
        if not is_finite:
            raise IGLConfigError(f"{self} returned NaN or infinite values: check its fit")

    def __str__(self) -> str:
        return f"arm {self.name!r} at k={self.k}"


@dataclass(frozen=True)
class Bottleneck:
    """The projection at each site. With none, the model is intact."""

    projections: Mapping[Site, Projection]

    def create_hooks(self, selections: Sequence[Selection]) -> Hooks:
        """The hooks that project one batch, given a selection for each of its sequences."""
        return {site: partial(p.apply, selections=selections) for site, p in self.projections.items()}

    def __str__(self) -> str:
        return ", ".join(map(str, self.projections.values())) or "the intact states"
