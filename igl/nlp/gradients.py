"""The Fisher metric and the differentiable KL of a loaded model."""

from typing import Any

import torch
from torch import Tensor, nn

from igl.data.dataset import TokenizedDataset
from igl.errors import IGLConfigError
from igl.models.hooked import HookedModel
from igl.models.structure import ModelStructure, inspect_model
from igl.scoring.backends import uses_bf16
from igl.scoring.gradients import DatasetKL, GradientModel
from igl.validation import PRECISIONS, validate_choice, validate_integer


def _create_dataset(structure: ModelStructure, chunks: Any, keep_first: int) -> TokenizedDataset:
    if (ids := structure.validate_ids(chunks)).ndim != 2 or len(ids) == 0:
        raise IGLConfigError(f"chunks must be token ids of shape [n, ctx], not {list(ids.shape)}")
    ctx = structure.validate_ctx(ids.shape[1])
    return TokenizedDataset.from_chunks(ids, validate_integer("keep_first", keep_first, 0, ctx - 1))


@torch.inference_mode(False)
def fisher_metric(
    model: nn.Module, chunks: Any, *, layer: int, seed: int = 42, keep_first: int = 0
) -> Tensor:
    """E[g gᵀ], [C, C], for the gradient g at `layer` of the NLL of labels from `model` with `seed`.

    `chunks` are token ids [n, ctx], such as `ActivationSet.fit_ids`; the first `keep_first` positions of each
    are left out. Raises `IGLConfigError` for an unsupported model or an invalid argument.
    """
    site = (structure := inspect_model(model)).validate_layer(layer)
    dataset = _create_dataset(structure, chunks, keep_first)
    return GradientModel(structure).compute_fisher(dataset, [site], seed)[site]


class ChunkKL(DatasetKL):
    """`kl(index, rebuild)` is one chunk's KL(intact ‖ rebuilt) in nats per token, with its gradient.

    `chunks` are token ids [n, ctx]. `rebuild` maps the states [N, C] of `model` at `layer`, without the first
    `keep_first`, to their reconstruction. `precision="fast"` uses bf16. Raises as `fisher_metric` does.
    """

    @torch.inference_mode(False)
    def __init__(
        self, model: nn.Module, chunks: Any, *, layer: int, keep_first: int = 0, precision: str = "exact"
    ):
        site = (structure := inspect_model(model)).validate_layer(layer)
        dataset = _create_dataset(structure, chunks, keep_first)
        HookedModel(structure).verify_resumed_forward(site, structure.trace.ids)
        bf16 = uses_bf16(validate_choice("precision", precision, PRECISIONS), structure.trace.ids.device)
        super().__init__(GradientModel(structure, bf16), dataset, site)
