"""Read a layer's states: whole chunks to evaluate on, and sampled positions to fit on."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from igl.data.chunks import create_chunks
from igl.data.dataset import TokenizedDataset
from igl.errors import IGLConfigError
from igl.models.hooked import HookedModel
from igl.models.structure import inspect_model
from igl.validation import validate_integer


@dataclass
class ActivationSet:
    """One layer's states, in fp32 on the CPU."""

    fit: Tensor  # [n_fit, C]
    eval_batches: list[tuple[Tensor, Tensor]]  # (states [ctx-1, C], next-token ids [ctx-1]) per chunk
    layer: int
    ctx: int
    eval_ids: Tensor | None = field(default=None, kw_only=True)  # [n_eval_chunks, ctx]
    fit_ids: Tensor | None = field(default=None, kw_only=True)  # the other chunks, [n, ctx]


def extract_activations(
    model: nn.Module,
    input_ids: Any,
    *,
    layer: int,
    ctx: int = 512,
    n_eval_chunks: int = 20,
    n_fit: int = 20000,
    seed: int = 42,
    keep_first: int = 0,
) -> ActivationSet:
    """Read the states of `model` at `hidden_states[layer + 1]`, for `input_ids` [T] in chunks of `ctx`.

    The first `n_eval_chunks` chunks are for evaluation. `n_fit` positions are drawn from the others with
    `seed`, leaving out each chunk's first `keep_first`. Raises `IGLConfigError` for an unsupported model, an
    argument out of range, or fewer than `(n_eval_chunks + 1) * ctx` ids.
    """
    n_eval_chunks = validate_integer("n_eval_chunks", n_eval_chunks, 1)
    n_fit = validate_integer("n_fit", n_fit, 1)
    seed, structure = validate_integer("seed", seed, -(2**63)), inspect_model(model)
    site, ctx = structure.validate_layer(layer), structure.validate_ctx(ctx)
    ids = structure.validate_ids(input_ids)
    if (ids := ids[0] if ids.ndim == 2 and len(ids) == 1 else ids).ndim != 1:
        raise IGLConfigError(f"input_ids must be 1-D, not of shape {list(ids.shape)}: pass one stream of ids")
    keep_first = validate_integer("keep_first", keep_first, 0, ctx - 2)
    dataset = TokenizedDataset.from_chunks(create_chunks(ids, ctx), keep_first)
    if len(dataset) <= n_eval_chunks:
        problem = f"input_ids has {len(ids)} tokens, fewer than (n_eval_chunks + 1) * ctx"
        raise IGLConfigError(f"{problem} = {(n_eval_chunks + 1) * ctx}: give more text, or lower those")
    eval_ids, fit_ids = torch.from_numpy(dataset.input_ids).tensor_split([n_eval_chunks])
    hooked_model = HookedModel(structure, packed=True)

    def read_states(chunks: Tensor, positions: Tensor) -> Tensor:
        (ascending, order), offset = positions.sort(), 0
        states = torch.empty(len(positions), structure.resolve_site(site).width, dtype=torch.float32)
        for batch in hooked_model.stream_states(chunks, torch.full((len(chunks),), ctx), [site], ascending):
            states[order[offset : offset + len(batch[site])]] = batch[site].cpu()
            offset += len(batch[site])
        return states

    eval_states = read_states(eval_ids, torch.arange(eval_ids.numel()).view(-1, ctx)[:, :-1].flatten())
    batches = list(zip(eval_states.split(ctx - 1), eval_ids[:, 1:].clone(), strict=True))
    for states, _ in batches:
        states.igl_layer = site.layer  # checked against the head's
    fit = read_states(fit_ids, torch.from_numpy(dataset[n_eval_chunks:].sample_positions(n_fit, seed)))
    return ActivationSet(fit, batches, site.layer, ctx, eval_ids=eval_ids.clone(), fit_ids=fit_ids)
