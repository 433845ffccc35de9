"""Faster kernels for a replica's fp32 layers. Half-precision layers keep the model's own rounding."""

from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from igl.kernels import matmul


class _Linear:
    """Converts its weight on first use, so that skipped blocks cost nothing."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, packed: bool) -> None:
        self.source, self.dtype, self.packed = weight.detach(), dtype, packed
        self.bias = None if bias is None else bias.detach().to(dtype)

    @cached_property
    def weight(self) -> matmul.PackedWeight:
        return matmul.pack_weight(self.source.to(self.dtype)) if self.packed else self.source.to(self.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return matmul.linear(x.to(self.dtype), self.weight, self.bias).to(x.dtype)


def _fused_gelu(module: nn.Module, x: Tensor) -> Tensor:
    is_fp32 = x.dtype == torch.float32
    return functional.gelu(x, approximate="tanh") if is_fp32 else NewGELUActivation.forward(module, x)


def replace_kernels(replica: nn.Module, *, bf16: bool = False, packed: bool = False) -> nn.Module:
    """Replace linear layers and GELUs in place. `packed` weights propagate no gradient."""
    for module in replica.modules():
        # accelerate wraps `forward`, and keeps the original as `_old_forward`.
        attribute = "_old_forward" if "_old_forward" in vars(module) else "forward"
        function = getattr(getattr(module, attribute), "__func__", None)
        weight = module._parameters.get("weight")
        is_linear = type(module) in (nn.Linear, Conv1D) and function in (nn.Linear.forward, Conv1D.forward)
        weight = weight if is_linear and type(weight) is nn.Parameter else None
        if function is NewGELUActivation.forward:
            vars(module)[attribute] = partial(_fused_gelu, module)
        elif weight is not None and weight.dtype == torch.float32 and not weight.is_meta:
            matrix = weight.T if isinstance(module, Conv1D) else weight
            dtype = torch.bfloat16 if bf16 else weight.dtype
            vars(module)[attribute] = _Linear(matrix, module._parameters.get("bias"), dtype, packed)
    return replica
