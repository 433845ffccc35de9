"""Gradients with respect to hidden states: the Fisher metric, and a differentiable KL."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from igl.config.site import Site
from igl.data.dataset import TokenizedDataset
from igl.errors import IGLConfigError
from igl.kernels import matmul
from igl.models.hooked import HookedModel
from igl.models.logit_transform import find_logit_transform
from igl.models.structure import ModelStructure
from igl.scoring.bottleneck import Projection, to_selection
from igl.scoring.heads import create_row_head


class GradientModel:
    """A model that propagates gradients to its states, and none to its weights."""

    def __init__(self, structure: ModelStructure, bf16: bool = False) -> None:
        if any(parameter.is_inference() for parameter in structure.model.parameters()):
            raise IGLConfigError("gradients need a model that was created outside torch.inference_mode()")
        self.model = HookedModel(structure, bf16)
        transform = find_logit_transform(structure.model, structure.trace, structure.blocks)
        self.head = create_row_head(structure.head, transform, structure.trace.head_input.shape[-1], bf16)

    def backpropagate_head(self, inputs: Tensor, get_gradient: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """The gradient at the head's `inputs` [N, C], given `get_gradient(logits, rows)` for each batch."""

        def backpropagate_batch(rows: slice) -> Tensor:
            with torch.set_grad_enabled(inputs.requires_grad):
                leaf = inputs[rows].detach().to(self.head.device, torch.float32).requires_grad_()
                logits = self.head.compute_logits(leaf)
            gradient = get_gradient(logits.detach(), rows)
            return torch.autograd.grad(logits, leaf, gradient)[0] if logits.grad_fn else 0 * leaf.detach()

        return torch.cat(list(self.head.batcher.map(backpropagate_batch, len(inputs)))).to(inputs)

    @torch.enable_grad()
    def compute_fisher(self, dataset: TokenizedDataset, sites: list[Site], seed: int) -> dict[Site, Tensor]:
        """E[g gᵀ] at the projected positions of each site, [C, C], from one backward pass per example."""
        ids, states = torch.from_numpy(dataset.input_ids), dict[Site, Tensor]()
        draws = torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)).to(self.head.device)
        sums: dict[Site, Any] = dict.fromkeys(sites, 0)

        def track_states(site: Site, output: Tensor) -> Tensor:
            states[site] = output if output.requires_grad else output.detach().requires_grad_()
            return states[site].clone()

        def get_sampled_label_gradient(uniform: Tensor, logits: Tensor, rows: slice) -> Tensor:
            p = logits.softmax(-1)
            labels = torch.searchsorted(p.cumsum(-1), uniform[rows, None]).clamp_max(p.shape[1] - 1)
            return p.scatter_add_(1, labels, -torch.ones_like(labels, dtype=p.dtype))

        for index, length in enumerate(dataset.lengths):
            scored, mask = to_selection(dataset.get_prediction_mask(index)), dataset.projection_mask[index]
            hooks, uniform = {site: partial(track_states, site) for site in sites}, draws[index][scored]
            inputs = self.model.run(ids[index, None, :length], hooks)[0][scored]
            head_gradient = self.backpropagate_head(inputs, partial(get_sampled_label_gradient, uniform))
            gradients = torch.autograd.grad(inputs, [states[site] for site in sites], head_gradient)
            for site, gradient in zip(sites, gradients, strict=True):
                sums[site] += matmul.compute_gram([gradient[0, to_selection(mask)].float()])
        return {site: total.cpu() / int(dataset.projection_mask.sum()) for site, total in sums.items()}


@dataclass(eq=False)
class DatasetKL:
    """The differentiable KL of each example of `dataset`, with the states at `site` reconstructed."""

    gradient_model: GradientModel
    dataset: TokenizedDataset
    site: Site

    def __len__(self) -> int:
        return len(self.dataset)

    def __call__(self, index: int, rebuild: Callable[[Tensor], Tensor]) -> Tensor:
        """The scalar KL(intact ‖ rebuilt) per token of example `index`. `rebuild` maps [N, C] to [N, C]."""
        model, head = self.gradient_model.model, self.gradient_model.head
        ids = torch.from_numpy(self.dataset.input_ids[index, None, : self.dataset.lengths[index]])
        scored, states, totals = to_selection(self.dataset.get_prediction_mask(index)), [], {}
        with torch.no_grad():
            intact = model.run(ids, {self.site: lambda x: states.append(x.to(torch.float32, copy=True))})
            intact = intact[0][scored].to(head.device, torch.float32)
        projection = Projection(lambda rows, _: rebuild(rows), states[0].shape[-1], "rebuild")
        projected = projection.apply(states[0], [to_selection(self.dataset.projection_mask[index])])
        inputs = model.resume(self.site, projected, ids)[0][scored]

        @torch.no_grad()
        def get_kl_gradient(logits: Tensor, rows: slice) -> Tensor:
            gradient, totals[rows.start] = head.compute_logits(intact[rows]), logits.new_zeros(())
            size = max(1, (1 << 19 if logits.is_cpu else 1 << 28) // logits.shape[1])  # fits the CPU cache
            for p_logits, q_logits in zip(gradient.split(size), logits.split(size), strict=True):
                p = p_logits.softmax(-1)
                totals[rows.start] += (p * (p_logits.log_softmax(-1) - q_logits.log_softmax(-1))).nansum()
                torch.sub(q_logits.softmax(-1), p, out=p_logits)
            return gradient

        # A linear surrogate carries the gradient, so that no [T, V] logits stay in the graph.
        gradient = self.gradient_model.backpropagate_head(inputs, get_kl_gradient)
        surrogate, total = (inputs.float() * gradient.float()).sum(), torch.stack(list(totals.values())).sum()
        return (total.to(surrogate) + (surrogate - surrogate.detach())) / len(inputs)
