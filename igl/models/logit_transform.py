"""What a model does to its unembedding's output: nothing, a scale, or anything else, such as a soft cap."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from igl.models.hooked import stub_blocks
from igl.models.replica import replicate_module
from igl.models.trace import ForwardTrace, ModuleCall, get_logits, run_forward


@dataclass(frozen=True)
class LogitTransform:
    scale: float = 1.0
    nonlinear: Callable[[Tensor], Tensor] | None = None  # replaces `scale`

    def __call__(self, raw: Tensor) -> Tensor:
        if self.nonlinear is not None:
            return self.nonlinear(raw)
        return raw if self.scale == 1 else raw * self.scale


@torch.no_grad()
def find_logit_transform(model: nn.Module, trace: ForwardTrace, blocks: list[ModuleCall]) -> LogitTransform:
    """Measure the transform by running the model's own forward with its `blocks` and head stubbed."""
    replica = replicate_module(model)
    stub_blocks(replica, blocks, ExitStack())
    head = replica.get_submodule(trace.head_path)
    head._forward_hooks.clear()  # a hook on the head is part of the head

    def apply_own_transform(raw: Tensor) -> Tensor:
        """The logits of the model when its head returns `raw`."""
        head.forward = lambda *_: raw.reshape(1, -1, raw.shape[-1])
        try:
            logits = get_logits(run_forward(replica, trace.ids[:, :2]))  # accelerate moves them
            return logits.to(raw.device).reshape(*raw.shape[:-1], -1)
        finally:
            del head.forward

    raw = next(call.states for call in trace.calls if call.path == trace.head_path)
    # Far beyond ordinary logits, where a soft cap is no longer a straight line.
    levels = torch.tensor([1.0, -3.0, 40.0, -1e4, 1e4], device=raw.device)
    ramp = levels[:, None].repeat(1, raw.shape[-1])
    response = apply_own_transform(ramp.clone()).to(ramp)
    scale = float(response[0, 0])
    if response.shape == ramp.shape and torch.allclose(response, scale * ramp, rtol=1e-6, atol=0):
        return LogitTransform(scale)
    return LogitTransform(nonlinear=apply_own_transform)
