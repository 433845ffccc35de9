"""fp32 products on a GPU's bf16 units. `IGL_TENSOR_CORES=0` or `1` overrides the choice.

An fp32 number is the sum of three bf16 pieces, the product of two pieces is exact in fp32, and the GPU
accumulates the products in fp32.
"""

import math
import os
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_PIECE_COUNT = 3
_MIN_WIDTH, _MIN_ROWS = 1024, 2048  # below these, splitting the operands costs more than the product saves
_MAX_COLUMNS = 4096  # the bf16 units round sums towards zero, by about 1e-9 a column
_SPLITTING_OVERHEAD = 1.5
_DATA_CENTRE_CAPABILITIES = ((8, 0), (9, 0), (10, 0), (10, 3))  # A100, H100 and H200, B200, B300


def is_available(device: torch.device) -> bool:
    """Whether `device` is an NVIDIA GPU with bf16 units."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device)[0] >= 8


def multiply_half(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` of half-precision matrices, accumulated and returned in fp32."""
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def get_bf16_speedup(device: torch.device) -> float:
    """A lower bound on the card's nominal bf16 rate over its fp32 rate; 0 where bf16 must not be used."""
    setting = os.environ.get("IGL_TENSOR_CORES")
    if setting == "0" or not is_available(device):
        return 0
    is_data_centre = setting != "1" and torch.cuda.get_device_capability(device) in _DATA_CENTRE_CAPABILITIES
    return math.inf if setting == "1" else 14 if is_data_centre else 2


def _concatenate_pieces(matrix: Tensor, pieces: tuple[int, ...]) -> Tensor:
    """The bf16 `pieces` of `matrix` [N, C], as [N, len(pieces) * C]."""
    result = matrix.new_empty(len(matrix), len(pieces), matrix.shape[1], dtype=torch.bfloat16)
    for piece in range(max(pieces) + 1):
        first, *duplicates = (result[:, index] for index, other in enumerate(pieces) if other == piece)
        first.copy_(matrix)
        for duplicate in duplicates:
            duplicate.copy_(first)
        if piece < max(pieces):
            matrix = matrix - first
    return result.flatten(1)


class SplitWeight(NamedTuple):
    """A weight that is split for each product, which costs little and keeps no copy of the model."""

    weight: Tensor
    pairs: list[tuple[int, int]]  # (piece of the input, piece of the weight)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`torch.nn.functional.linear` with this weight."""
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) < _MIN_ROWS:
            return functional.linear(x, self.weight, bias)
        pieces = list(zip(*self.pairs, strict=True))
        panels = zip(rows.split(_MAX_COLUMNS, 1), self.weight.split(_MAX_COLUMNS, 1), strict=True)
        result = reduce(Tensor.add_, (multiply_half(*map(_concatenate_pieces, p, pieces)) for p in panels))
        return (result if bias is None else result.add_(bias)).view(*x.shape[:-1], len(self.weight))


def split_into_bf16(weight: Tensor) -> SplitWeight | None:
    """The split form of an fp32 `weight`, or None where the plain product is as fast."""
    if weight.dtype != torch.float32 or min(weight.shape) < _MIN_WIDTH or not get_bf16_speedup(weight.device):
        return None
    # A checkpoint that was saved in bf16 has one piece, and one in fp16 has two.
    remainder, count = weight.detach(), 0
    while count < _PIECE_COUNT and (count == 0 or remainder.any()):
        remainder, count = remainder - remainder.bfloat16(), count + 1
    # The products that fp32 can resolve, smallest first, since a sum rounds in proportion to its size.
    pairs = [(i, j) for i in range(_PIECE_COUNT) for j in range(count) if i + j < _PIECE_COUNT]
    is_faster = _SPLITTING_OVERHEAD * len(pairs) < get_bf16_speedup(weight.device)
    return SplitWeight(weight.detach(), sorted(pairs, key=sum, reverse=True)) if is_faster else None
