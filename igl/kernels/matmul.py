"""Select the kernel of a linear layer. `IGL_ONEDNN=0` or `1` overrides the choice on a CPU."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from igl.kernels import tensor_cores

PackedWeight = Tensor | tensor_cores.SplitWeight

_MIN_ONEDNN_WEIGHTS = 1 << 16  # below this, oneDNN's overhead per call exceeds its gain
_MIN_PANEL_WIDTH = 256  # narrower products fall below the peak rate


@contextmanager
def enforce_fp32() -> Iterator[None]:
    """Suspend the caller's autocast and TF32, which reduce fp32 products to three digits."""
    backends: Any = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if any(backend.fp32_precision in ("tf32", "bf16") for backend in backends):
            for backend in backends:
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            with suppress(RuntimeError):  # torch's older setting is unreadable once the newer one is used
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


@cache
def is_onednn_enabled() -> bool:
    """Whether fp32 products use oneDNN: on AMD CPUs with AVX-512, where MKL can run at half the rate."""
    cpu = torch.cpu.get_capabilities()
    default = "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))
    is_requested = {"0": False, "1": True}.get(os.environ.get("IGL_ONEDNN", ""), default)
    return is_requested and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def has_fast_bf16(device: torch.device) -> bool:
    """Whether `device` multiplies bf16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _uses_onednn(weight: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    is_large = weight.numel() >= _MIN_ONEDNN_WEIGHTS
    return weight.dtype == dtype and weight.is_cpu and is_large and is_onednn_enabled()


def _call_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _DifferentiableOneDNN(torch.autograd.Function):
    """oneDNN's linear has no backward, and autograd would only warn and drop the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _call_onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        x_grad = linear(grad, weight.T) if needs_x else None
        return x_grad, linear(grad.T, x.T) if needs_weight else None, grad.sum(0) if needs_bias else None


def pack_weight(weight: Tensor) -> PackedWeight:
    """`weight` in the form that `linear` is fastest on, for inference only. An fp32 weight is not copied."""
    if _uses_onednn(weight, torch.bfloat16) and has_fast_bf16(weight.device):
        return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 1024)
    return tensor_cores.split_into_bf16(weight) or weight


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, on the selected kernel."""
    if not isinstance(weight, Tensor) or weight.is_mkldnn:
        if x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("a packed weight cannot propagate a gradient")
        return _call_onednn(x, weight, bias) if isinstance(weight, Tensor) else weight.linear(x, bias)
    if not _uses_onednn(weight) or x.numel() == 0 or torch.is_autocast_enabled("cpu"):
        return functional.linear(x, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN's kernel for other strides is very slow
    # Reshaped here, since a view made inside the autograd function could not be modified in place.
    rows = x.reshape(-1, x.shape[-1])
    result = _DifferentiableOneDNN.apply(rows, weight, None if bias is None else bias.contiguous())
    return result.view(*x.shape[:-1], len(weight))


def compute_gram(batches: Iterable[Tensor]) -> Tensor:
    """The sum of `rows.T @ rows` over one or more batches [N, C]. Only the lower triangle is multiplied."""
    total: Any = None
    for rows in batches:
        width = rows.shape[1]
        total = rows.new_zeros(width, width) if total is None else total
        columns = rows.T.contiguous() if _uses_onednn(rows) else rows.T
        step = max(_MIN_PANEL_WIDTH, width // 8)
        for start in range(0, width, step):
            stop = start + step
            total[start:stop, :stop] += linear(columns[start:stop], columns[:stop])
    return total.tril_().add_(total.tril(-1).T)
