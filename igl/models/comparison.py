"""Compare the outputs of two forward passes."""

import torch
from torch import Tensor


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Whether the shapes and values match, whatever the device and dtype."""
    return a.shape == b.shape and torch.equal(a.to(b), b)


def get_max_abs_difference(a: Tensor, b: Tensor) -> float:
    """The largest difference; infinite for different shapes or a NaN."""
    if a.shape != b.shape:
        return torch.inf
    a, b = a.float().cpu(), b.float().cpu()
    return float(torch.where(a == b, 0, (a - b).abs()).nan_to_num(torch.inf, torch.inf).max())


def exceeds_rounding_error(a: Tensor, b: Tensor) -> bool:
    """Whether the mean difference is more than another order of summation can cause in `b`'s dtype."""
    tolerance = max(2e-5, 2 * torch.finfo(b.dtype).eps)
    return not (a.float() - b.float()).abs().mean() <= tolerance * b.float().abs().mean()
