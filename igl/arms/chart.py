"""The IGL chart: a decoder that is linear in Green's-function features of the code."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from igl.arms.base import FitData, validate_fit_data
from igl.arms.learned import BATCH_ROWS, LearnedArm, LearnedMap, TrainingRun, repeat_k
from igl.arms.network import KERNELS
from igl.config.arms import ChartSettings
from igl.kernels import matmul
from igl.validation import validate_choice, validate_integer

_RIDGES = (1e-4, 0.05, 0.5)  # multiples of the design's mean squared column; held-out states select one
_MAX_CACHED_READOUTS = 4  # each is as large as the decoder


@dataclass(frozen=True, eq=False)
class ChartMap(LearnedMap, stored_module="igl.arms.chart"):
    """Training gives one readout for all k. Ridge regression adapts it to a k when that k is first used."""

    states: Tensor  # in the basis's coordinates
    held_out: Tensor
    _readouts: dict[int, Tensor | None] = field(default_factory=dict, init=False, repr=False)

    def _compute_design(self, z: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Φ(z), which is the kernel to each anchor and the operator's null space; and the shared readout."""
        features = self.network.compute_features(z, ks := repeat_k(z, k))
        design = torch.cat([features, z[:, :k] * self.scales["input"][:k], torch.ones_like(z[:, :1])], 1)
        return design, self.network.decode(z, ks, features)

    def _compute_residuals(self, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        design, shared = self._compute_design(self.network.encode(rows.float(), repeat_k(rows, k)), k)
        return design, rows.float() - shared

    @torch.no_grad()
    def _solve_readout(self, k: int) -> Tensor | None:
        """The change to the shared readout, or None if none lowers the held-out error."""
        batches, width = self.states.split(BATCH_ROWS), self.states.shape[1]
        moments = matmul.compute_gram(torch.cat(self._compute_residuals(rows, k), 1) for rows in batches)
        gram, cross = moments[:-width].tensor_split([-width], 1)
        design, residual = self._compute_residuals(self.held_out, k)
        best, best_error = None, residual.square().sum()
        for ridge in _RIDGES:
            damped = gram.clone()
            damped.diagonal().add_(ridge * gram.diagonal().mean())
            factor, has_failed = torch.linalg.cholesky_ex(damped)
            if not has_failed:
                readout = torch.cholesky_solve(cross, factor).T.contiguous()
                if (error := (residual - matmul.linear(design, readout)).square().sum()) < best_error:
                    best, best_error = readout, error
        return best

    def _decode_coordinates(self, z: Tensor, k: int) -> Tensor:
        if k not in self._readouts:
            if len(self._readouts) >= _MAX_CACHED_READOUTS:
                del self._readouts[next(iter(self._readouts))]
            self._readouts[k] = self._solve_readout(k)
        (design, shared), readout = self._compute_design(z, k), self._readouts[k]
        return shared if readout is None else shared + matmul.linear(design, readout)


@dataclass(kw_only=True)
class Chart(ChartSettings, LearnedArm):
    """Intrinsic Green's Learning: ordered coordinates, decoded by multi-scale kernels at learned anchors.

    The arguments are the fields of `igl.config.arms.ChartSettings`; an invalid one is an `IGLConfigError`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("kernel", self.kernel, KERNELS)
        validate_integer("anchors", self.anchors, 0)
        validate_integer("readout_states", self.readout_states, 1)

    def _count_units(self, width: int) -> int:
        return self.anchors or min(max(1024, 4 * width), 8192)

    @torch.inference_mode(False)
    def fit(self, data: FitData) -> ChartMap:
        training = TrainingRun(
            self, validate_fit_data(data), self._count_units(data.states.shape[1]), self.kernel
        )
        fields = training.run().get_fields()
        rows = torch.randperm(len(training.states), generator=training.generator)[: self.readout_states]
        return ChartMap(**fields, states=training.states[rows], held_out=training.held_out)

    def estimate_bytes(self, width: int, state_count: int) -> int:
        row_count = min(state_count, self.readout_states + state_count // 25)
        return 8 * width * (width + self._count_units(width) + 2 * self.encoder_hidden + row_count // 2)
