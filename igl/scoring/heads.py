"""Reduce the unembedding's output to per-token scores in fp32, a tile at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from igl.kernels import matmul, tensor_cores
from igl.models.comparison import exceeds_rounding_error
from igl.models.kernel_replacement import replace_kernels
from igl.models.logit_transform import LogitTransform
from igl.models.memory import Batcher, get_free_bytes
from igl.models.replica import freeze_parameters, replicate_module
from igl.models.trace import get_execution_device

TensorFunction = Callable[[Tensor], Tensor]
_LN2 = math.log(2)


class IntactScores(NamedTuple):
    """What the KL and top-1 agreement need of the unprojected run, per token. The names are in the cache."""

    inputs: Tensor  # the head's
    nll: Tensor
    top: Tensor
    log_z: Tensor
    mean_row: Tensor  # E_p[W] of an affine head; otherwise empty rows


def concatenate_columns(batches: Iterable[Iterable[Tensor]]) -> list[Tensor]:
    """Concatenate the first tensor of each batch, the second, and so on."""
    return [torch.cat(column) for column in zip(*batches, strict=True)]


def _gather(matrix: Tensor, columns: Tensor) -> Tensor:
    return matrix.gather(1, columns[:, None])[:, 0]


def compute_nll(logits: Tensor, targets: Tensor) -> Tensor:
    """The NLL [N] of `targets` [N] under `logits` [N, V], in batches that fit the CPU cache."""
    size = max(1, (1 << 20 if logits.is_cpu else 1 << 28) // logits.shape[1])
    batches = zip(logits.split(size), targets.to(logits.device).split(size), strict=True)
    return torch.cat([-_gather(rows.float().log_softmax(-1), target_ids) for rows, target_ids in batches])


class RowHead:
    """Scores any head from whole rows of logits. The methods take its `inputs` [N, C] and `targets` [N]."""

    def __init__(self, compute_logits: TensorFunction, device: torch.device, vocab_size: int) -> None:
        self.compute_logits, self.device = compute_logits, device
        self.batcher = Batcher(min(1 << 25, get_free_bytes(device) // 64) // vocab_size)

    def score(self, inputs: Tensor, targets: Tensor, intact: IntactScores | None = None) -> Tensor:
        """[N, 1] NLL; given `intact`, [N, 3] of NLL, KL(intact ‖ this) and top-1 agreement."""

        def score_batch(rows: slice) -> Tensor:
            log_q = self.compute_logits(inputs[rows]).log_softmax(-1)
            columns = [-_gather(log_q, targets[rows])]
            if intact is not None:
                log_p = self.compute_logits(intact.inputs[rows]).log_softmax(-1)
                kl = torch.where(log_p > -math.inf, log_p.exp() * (log_p - log_q), 0).sum(-1)
                columns += [kl, (_gather(log_q, intact.top[rows]) == log_q.amax(-1)).float()]
            return torch.stack(columns, 1)

        return torch.cat(list(self.batcher.map(score_batch, len(inputs))))

    def score_intact(self, inputs: Tensor, targets: Tensor) -> IntactScores:
        """The reference that `score` compares with."""

        def score_batch(rows: slice) -> tuple[Tensor, ...]:
            logits = self.compute_logits(inputs[rows])
            nll = compute_nll(logits, targets[rows])
            return nll, logits.argmax(-1), logits.logsumexp(-1), inputs[rows, :0]

        return IntactScores(inputs, *concatenate_columns(self.batcher.map(score_batch, len(inputs))))


class TiledHead:
    """Scores an affine head as `RowHead` does, a block of tokens against a tile of the vocabulary at a time.

    Logits are in bits, since torch's `exp2` is several times faster than its `exp` on a CPU. The mean row is
    subtracted from each tile, which changes no probability and keeps the logits small.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, scale: float, bf16: bool, tile_size: int = 0):
        self.device, self.weight, self.to_bits = weight.device, weight, scale / _LN2
        self.tile_size = tile_size or (1024 if weight.is_cpu else 16384)
        row_count = 2048 if weight.is_cpu else min(8192, get_free_bytes(self.device) // (32 * self.tile_size))
        self.batcher, self.starts = Batcher(row_count), range(0, len(weight), self.tile_size)
        self.mean_row = weight.mean(0, dtype=torch.float32)
        self.buffer = torch.empty(weight[: self.tile_size].shape, dtype=torch.float32, device=self.device)
        self.bias = None if bias is None else (bias.float() - bias.float().mean()) * self.to_bits
        self.bf16_tiles = [matmul.pack_weight(self._get_tile(i).bfloat16()) for i in self.starts if bf16]

    def _get_tile(self, start: int) -> Tensor:
        """Valid until the next call. Recomputing it costs little, and keeps no copy of the weight."""
        rows = self.weight[start : start + self.tile_size]
        return torch.sub(rows, self.mean_row, out=self.buffer[: len(rows)]).mul_(self.to_bits)

    def _multiply_tiles(self, inputs: Tensor) -> Iterator[Tensor]:
        inputs = inputs.bfloat16() if self.bf16_tiles else inputs
        tiles = self.bf16_tiles or map(matmul.pack_weight, map(self._get_tile, self.starts))
        return (matmul.linear(inputs, tile).float() for tile in tiles)

    def _reduce_rows(self, inputs: Tensor, ids: Tensor, bias: Tensor | None, is_intact: bool) -> list[Tensor]:
        offsets, maxima, masses, selected, tops = ids % self.tile_size, [], [], [], []
        expected_row = inputs.new_zeros(inputs.shape if is_intact else (), dtype=torch.float32)
        running_max = inputs.new_full((len(inputs), 1), -math.inf, dtype=torch.float32)
        for start, logits in zip(self.starts, self._multiply_tiles(inputs), strict=True):
            if bias is not None:
                logits += bias[start : start + self.tile_size]
            selected.append(logits.gather(1, offsets.clamp_max(logits.shape[1] - 1)))
            if is_intact:
                maximum, top = logits.max(1, keepdim=True)
                tops.append(top + start)
            else:
                maximum = logits.amax(1, keepdim=True)
            weights = logits.sub_(maximum).exp2_()
            maxima.append(maximum)
            masses.append(weights.sum(1, keepdim=True))
            if is_intact:
                previous_max, running_max = running_max, torch.maximum(running_max, maximum)
                expected_row.mul_((previous_max - running_max).exp2_())
                weighted_rows = matmul.linear(weights, self._get_tile(start).T)
                expected_row.addcmul_(weighted_rows, (maximum - running_max).exp2_())
        tile_maxima = torch.cat(maxima, 1)
        maximum, best_tile = tile_maxima.max(1, keepdim=True)
        mass = (torch.cat(masses, 1) * (tile_maxima - maximum).exp2_()).sum(1, keepdim=True)
        id_logits = torch.stack(selected, 2).gather(2, (ids // self.tile_size)[..., None])[..., 0]
        extras = [torch.cat(tops, 1).gather(1, best_tile)[:, 0], expected_row / mass] if is_intact else []
        return [(maximum + mass.log2())[:, 0], maximum[:, 0], id_logits, *extras]

    def _reduce(self, inputs: Tensor, ids: Tensor, is_intact: bool) -> list[Tensor]:
        """log2 Z, the largest logit and those of `ids` [N, n]; if `is_intact`, the top token and E_p[W]."""
        bias = self.bias
        if self.bf16_tiles:  # states share a large offset, which would use up bf16's few digits
            inputs = inputs - (origin := inputs.mean(0))
            shift = torch.cat([self._get_tile(start) @ origin for start in self.starts])
            bias = shift if bias is None else shift + bias
        batches = self.batcher.map(lambda s: self._reduce_rows(inputs[s], ids[s], bias, is_intact), len(ids))
        return concatenate_columns(batches)

    def score(self, inputs: Tensor, targets: Tensor, intact: IntactScores | None = None) -> Tensor:
        """See `RowHead.score`."""
        ids = targets[:, None] if intact is None else torch.stack([targets, intact.top], 1)
        log_z, maximum, id_logits = self._reduce(inputs, ids, False)
        columns = [(log_z - id_logits[:, 0]) * _LN2]
        if intact is not None:
            # KL = log Z' − log Z − E_p[W]·(h' − h), so it needs no second set of logits.
            kl = log_z - intact.log_z - (intact.mean_row * (inputs - intact.inputs)).sum(1)
            columns += [kl * _LN2, (id_logits[:, 1] == maximum).float()]
        return torch.stack(columns, 1)

    def score_intact(self, inputs: Tensor, targets: Tensor) -> IntactScores:
        """See `RowHead.score_intact`."""
        log_z, _, id_logits, top, mean_row = self._reduce(inputs, targets[:, None], True)
        return IntactScores(inputs, (log_z - id_logits[:, 0]) * _LN2, top, log_z, mean_row)


class HalfTiledHead(TiledHead):
    """A half-precision head on a GPU. Its products are exact, so they are centred and scaled afterwards."""

    def _multiply_tiles(self, inputs: Tensor) -> Iterator[Tensor]:
        inputs = inputs.to(self.weight.dtype)
        shift = (inputs * self.mean_row).sum(1, keepdim=True) * -self.to_bits
        for tile in self.weight.split(self.tile_size):
            product = tensor_cores.multiply_half(inputs, tile)
            yield torch.add(shift, product, alpha=self.to_bits, out=product)


def _get_affine_parameters(module: nn.Module, width: int) -> tuple[Tensor, Tensor | None] | None:
    """The head's weight and bias, if they alone give its output. An adapter or a hook may add to it."""
    module = replicate_module(module)
    if not isinstance(module, nn.Linear) or module._forward_hooks or module._forward_pre_hooks:
        return None
    weight, bias = module.weight, module.bias
    if weight.is_meta:
        from accelerate.utils import align_module_device

        with align_module_device(module):
            weight, bias = module.weight, module.bias
    if not weight.is_floating_point() or weight.shape[1] != width:
        return None
    sample = torch.randn(2, width, generator=torch.Generator().manual_seed(0)).to(weight)
    is_affine = not exceeds_rounding_error(module(sample).to(weight), functional.linear(sample, weight, bias))
    return (weight.detach(), None if bias is None else bias.detach()) if is_affine else None


@torch.no_grad()
def create_row_head(module: nn.Module, transform: LogitTransform, width: int, bf16: bool = False) -> RowHead:
    """A head for the unembedding `module`, whose `compute_logits` is differentiable."""
    unembed: TensorFunction
    if (parameters := _get_affine_parameters(module, width)) is None:
        device = get_execution_device(module)
        unembed = replace_kernels(freeze_parameters(replicate_module(module), to_fp32=True))
    else:
        (weight, bias), device = parameters, parameters[0].device
        weight = weight if transform.nonlinear else weight - weight.mean(0, dtype=torch.float32)
        weight = weight.to(torch.bfloat16 if bf16 else torch.float32)

        def unembed(inputs: Tensor) -> Tensor:
            return matmul.linear(inputs.to(weight), weight, None if bias is None else bias.to(weight))

    vocab_size = unembed(torch.zeros(1, width, device=device)).shape[-1]
    return RowHead(lambda inputs: transform(unembed(inputs).float()), device, vocab_size)


@torch.no_grad()
def create_head(module: nn.Module, transform: LogitTransform, width: int, bf16: bool) -> RowHead | TiledHead:
    """The fastest head that is exact for the unembedding `module`, whose inputs have `width` dimensions."""
    if transform.nonlinear or (parameters := _get_affine_parameters(module, width)) is None:
        return create_row_head(module, transform, width, bf16)
    weight, bias = parameters
    if weight.dtype in (torch.bfloat16, torch.float16) and tensor_cores.get_bf16_speedup(weight.device):
        return HalfTiledHead(weight, bias, transform.scale, False)
    return TiledHead(weight, bias, transform.scale, bf16)
