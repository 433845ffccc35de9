"""What the learned arms share, and the autoencoder."""

import math
import time
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from igl.arms.base import KL, Arm, FitData, FittedArm, find_sinks, validate_fit_data
from igl.arms.linear import LinearMap, fit_fisher_basis
from igl.arms.network import Network, initialize_network
from igl.arms.trainer import Tensors, TrainingStage, add_prefix, select_prefix, train_network
from igl.config.arms import AutoencoderSettings, LearnedSettings
from igl.errors import IGLConfigError
from igl.kernels import matmul
from igl.validation import validate_integer, validate_k, validate_positive

BATCH_ROWS = 2048  # outside training
_TARGET_KL = 0.1  # nats per token at `target_k`: about a perplexity ratio of 1.1, where answers lie
_TARGET_UNEXPLAINED = 0.1  # the fraction of variance that defines `target_k` without a model
_TARGET_RESOLUTION = 12  # `target_k` only shapes a distribution, so a twelfth of it is precise enough
_MIN_K_FRACTION, _MIN_FINETUNE_K_FRACTION = 0.2, 0.4  # of `target_k`: learned arms' answers lie above these
_OTHER_K_PROBABILITY = 0.07  # for the smaller k and for the larger k, so that those stay usable
_IMPORTANCE_FLOOR = 0.1  # of the typical residual, so that k near the width do not dominate the loss
_HELD_OUT_DIVISOR, _MAX_HELD_OUT_ROWS = 20, 8192  # where `FitData` has no held-out states
_MIN_BF16_WIDTH = 256  # below it, casting costs more than bf16 saves
_FINETUNE_RATE_FACTOR = 0.06  # one chunk's KL is a much noisier gradient than a batch of states
_FINETUNE_METRIC_WEIGHT = 0.5  # of the first stage's loss, which preserves the other k
_FINETUNE_HELD_OUT_CHUNKS = 6  # each costs a forward pass through the model
_MAX_ERROR_RATIO = 0.99  # of the linear error, so that noise alone does not enable the correction
# Adam moves every weight by about the rate, so a layer above the wide width needs a smaller one. A layer
# below the narrow width tolerates a larger rate, and has too few weights to need much decay.
_WIDE_WIDTH, _NARROW_WIDTH, _MAX_RATE_BOOST = 768, 160, 6
_CHECKPOINT_TIME_DIVISOR = 10  # a GPU trains faster than a disk saves, so slow saves get a tenth of the time


def repeat_k(rows: Tensor, k: int) -> Tensor:
    """The `ks` [N] that give each of `rows` the same k."""
    return torch.full((len(rows),), k, device=rows.device)


@dataclass(frozen=True, eq=False)
class LearnedMap(FittedArm, stored_module="igl.arms.learned"):
    """`basis`, plus the correction of a `Network` at the k where it helps. The field names are stored."""

    basis: LinearMap
    weights: Tensors
    scales: Tensors
    kernel: str | None
    learned_ks: list[bool]  # by k - 1: where the correction beat `basis` on held-out states
    min_k = 0

    @cached_property
    def network(self) -> Network:
        return Network(self.weights, self.scales, self.kernel)

    def _is_learned(self, k: int) -> bool:
        return validate_k(k, len(self.learned_ks), 0) > 0 and self.learned_ks[int(k) - 1]

    def encode(self, states: Tensor, k: int) -> Tensor:
        if not self._is_learned(k):
            return self.basis.encode(states, k)
        u = self.basis.encode(states.to(self.basis.mean.device), len(self.learned_ks))
        return self.network.encode(u, repeat_k(u, k))[:, :k].to(states.device)

    def _decode_coordinates(self, z: Tensor, k: int) -> Tensor:
        return self.network.decode(z, repeat_k(z, k))

    def decode(self, z: Tensor) -> Tensor:
        if not self._is_learned(k := z.shape[1]):
            return self.basis.decode(z)
        batches = functional.pad(z.to(self.basis.mean), (0, len(self.learned_ks) - k)).split(BATCH_ROWS)
        coordinates = torch.cat([self._decode_coordinates(rows, k) for rows in batches])
        return self.basis.decode(coordinates).to(z.device)


def _get_residuals(variances: Tensor) -> Tensor:
    """The variance that is left out at each k, from 1."""
    return functional.pad(variances.cpu().flip(0).cumsum(0).flip(0)[1:], (0, 1))


def _get_row_weights(states: Tensor) -> Tensor:
    """1, but a sink's error counts relative to its norm, so that it is learned and swamps no other row."""
    norms = states.norm(dim=1).float()
    return torch.where(find_sinks(norms), (norms.median() / norms).square(), 1)


@torch.no_grad()
def _find_target_k(basis: LinearMap, states: Tensor, kl: KL | None) -> int:
    """About the smallest k at which the linear arm loses no more than `_TARGET_KL`."""
    if kl is None:
        states = states[:: math.ceil(len(states) / _MAX_HELD_OUT_ROWS)]
        variances = basis.encode(states[~find_sinks(states.norm(dim=1))], len(basis.mean)).var(
            0, correction=0
        )
        return int((_get_residuals(variances) > _TARGET_UNEXPLAINED * float(variances.sum())).sum()) + 1
    low, high = 1, len(basis.mean)
    while high - low > high / _TARGET_RESOLUTION:
        middle = (low + high) // 2
        losses = [float(kl(index, partial(basis, k=middle))) for index in range(min(2, len(kl)))]
        low, high = (low, middle) if sum(losses) <= _TARGET_KL * len(losses) else (middle + 1, high)
    return high


def _get_k_probabilities(width: int, target_k: int) -> Tensor:
    """How often training keeps each k, from 1."""
    ks = torch.arange(1, width + 1)
    components = (ks >= _MIN_K_FRACTION * target_k) & (ks <= target_k), (ks <= target_k) / ks, ks >= target_k
    main, smaller, larger = (weights / weights.sum() for weights in components)
    return (1 - 2 * _OTHER_K_PROBABILITY) * main + _OTHER_K_PROBABILITY * (smaller + larger)


class TrainingRun:
    """One fit: the states in the coordinates of `fisher`, and the losses on them."""

    def __init__(self, settings: LearnedSettings, data: FitData, units: int, kernel: str | None) -> None:
        self.settings, self.data, self.generator = settings, data, torch.Generator().manual_seed(data.seed)
        states, held_out = data.states, data.held_out
        if held_out is None:
            if len(states) < 2:
                raise IGLConfigError("a learned arm needs at least two states, to hold some out")
            count = math.ceil(min(len(states) / _HELD_OUT_DIVISOR, _MAX_HELD_OUT_ROWS))
            states, held_out = states.tensor_split([len(states) - count])
        self.saved, self.next_save_time = dict((data.checkpoint and data.checkpoint.load()) or {}), -math.inf
        # A checkpoint keeps the basis, since on other hardware its axes can flip.
        self.initial = select_prefix("initial", self.saved)
        if not self.initial:
            basis, variances = fit_fisher_basis(states, data.metric, settings.damping)
            target_k = torch.tensor(_find_target_k(basis, states, data.kl))
            self.initial = basis.get_fields() | {"variances": variances, "target_k": target_k}
        self.width, self.device, self.target_k = states.shape[1], states.device, int(self.initial["target_k"])
        self.basis = LinearMap(*(self.initial[n] for n in ("mean", "encoder", "decoder"))).to(self.device)
        variances = self.initial["variances"].to(self.device)
        self.k_probabilities = _get_k_probabilities(self.width, self.target_k)
        residuals = _get_residuals(variances)
        typical_k = int((self.k_probabilities.cumsum(0) < 0.5).sum()) + 1
        # Each k counts by its error relative to the linear one, or the smallest k would dominate.
        floor = _IMPORTANCE_FLOOR * residuals[typical_k - 1]
        self.importance = (residuals + floor + 1e-30).reciprocal().to(self.device)
        sizes = min(self.width, math.ceil(self.target_k / 16) * 16), settings.encoder_hidden, units
        self.network = initialize_network(variances, typical_k, sizes, kernel, self.generator)
        if self.width >= _MIN_BF16_WIDTH and matmul.has_fast_bf16(self.device):
            self.network.compute_dtype = torch.bfloat16
        self.states, self.held_out = self._to_coordinates(states), self._to_coordinates(held_out)
        self.row_weights, self.held_out_weights = _get_row_weights(states), _get_row_weights(held_out)
        self.held_out_ks = self._sample_ks(len(self.held_out), self.generator)

    def _to_coordinates(self, states: Tensor) -> Tensor:
        result = states.new_empty(states.shape, dtype=self.network.compute_dtype)
        for rows, destination in zip(states.split(BATCH_ROWS), result.split(BATCH_ROWS), strict=True):
            destination.copy_(self.basis.encode(rows, self.width))
        return result

    def _sample_ks(self, count: int, generator: torch.Generator) -> Tensor:
        return 1 + torch.multinomial(self.k_probabilities, count, True, generator=generator).to(self.device)

    def _compute_errors(self, u: Tensor, ks: Tensor) -> Tensor:
        difference = self.network(u, ks) - u
        return (difference * difference).sum(1, dtype=torch.float32)

    def compute_batch_loss(self, generator: torch.Generator) -> Tensor:
        """The weighted squared error of a random batch, with a random k for each row."""
        rows = torch.randint(len(self.states), (self.settings.batch_size,), generator=generator)
        rows, ks = rows.to(self.device), self._sample_ks(len(rows), generator)
        weights = self.importance[ks - 1] * self.row_weights[rows]
        return (self._compute_errors(self.states[rows], ks) * weights).mean()

    @torch.no_grad()
    def _compute_held_out_errors(self, ks: Tensor) -> Tensor:
        batches = self.held_out.split(BATCH_ROWS), ks.split(BATCH_ROWS)
        return torch.cat(list(map(self._compute_errors, *batches))) * self.held_out_weights

    def _compute_held_out_loss(self) -> float:
        errors = self._compute_held_out_errors(self.held_out_ks)
        return float((errors * self.importance[self.held_out_ks - 1]).mean())

    def _reconstruct(self, k: int, states: Tensor) -> Tensor:
        u = self.basis.encode(states.to(self.device), self.width)
        return self.basis.decode(self.network(u, repeat_k(u, k))).to(states.device)

    def _create_finetuning_stage(self, kl: KL, held_out_kl: KL) -> TrainingStage:
        high = max(1, min(self.target_k, self.width - 1))
        low = max(1, round(_MIN_FINETUNE_K_FRACTION * high))

        def compute_loss(generator: torch.Generator) -> Tensor:
            index = int(torch.randint(len(kl), (), generator=generator))
            k = int(torch.randint(low, high + 1, (), generator=generator))
            value = kl(index, partial(self._reconstruct, k))
            metric_loss = _FINETUNE_METRIC_WEIGHT * self.compute_batch_loss(generator)
            return value / (value.detach() + 1e-4) + metric_loss

        @torch.no_grad()
        def compute_held_out_loss() -> float:
            ks = torch.linspace(low, high, min(len(held_out_kl), _FINETUNE_HELD_OUT_CHUNKS) + 2)[1:-1].round()
            losses = (held_out_kl(index, partial(self._reconstruct, int(k))) for index, k in enumerate(ks))
            return sum(math.log(max(float(loss), 1e-6)) for loss in losses)

        rate = _FINETUNE_RATE_FACTOR * self.settings.learning_rate
        losses = compute_loss, compute_held_out_loss
        return TrainingStage(self.settings.finetune_steps, rate, 0.0, *losses, self.settings.patience, 2)

    def _select_learned_ks(self) -> list[bool]:
        """Enable the correction between adjacent `validation_ks` only if it helps at both."""
        grid = torch.cat([torch.linspace(1, self.width, 13), torch.logspace(0, math.log10(self.target_k), 7)])
        ks = grid.round().int().tolist() if self.width > 64 else range(1, self.width + 1)
        validation_ks, is_learned = sorted(set(ks)), [False] * self.width
        for k in validation_ks:
            error = self._compute_held_out_errors(repeat_k(self.held_out, k)).sum()
            linear_error = (self.held_out[:, k:].float().square().sum(1) * self.held_out_weights).sum()
            is_learned[k - 1] = bool(error < _MAX_ERROR_RATIO * linear_error)
        for low, high in pairwise(validation_ks):
            is_learned[low : high - 1] = [is_learned[low - 1] and is_learned[high - 1]] * (high - 1 - low)
        return is_learned

    def _save_checkpoint(self, tensors: Tensors) -> None:
        if self.data.checkpoint and (start_time := time.monotonic()) >= self.next_save_time:
            self.data.checkpoint.save(tensors | add_prefix("initial", self.initial))
            if (seconds := time.monotonic() - start_time) > 1:
                self.next_save_time = start_time + _CHECKPOINT_TIME_DIVISOR * seconds

    def run(self) -> LearnedMap:
        """Train the network, from the checkpoint if there is one."""
        settings, data, network = self.settings, self.data, self.network
        boost = min(max(1, _NARROW_WIDTH / self.width), _MAX_RATE_BOOST)
        rate = settings.learning_rate * min(boost, _WIDE_WIDTH / self.width)
        decay = settings.weight_decay / boost**2
        losses = self.compute_batch_loss, self._compute_held_out_loss
        stages = [TrainingStage(settings.steps, rate, decay, *losses, settings.patience)]
        if settings.finetune_steps:
            if data.kl is None or data.held_out_kl is None:
                raise IGLConfigError("finetune_steps needs FitData.kl and FitData.held_out_kl")
            stages.append(self._create_finetuning_stage(data.kl, data.held_out_kl))
        train_network(network, stages, data.seed, self.saved, self._save_checkpoint)
        weights = dict(network.weights.state_dict())
        return LearnedMap(self.basis, weights, network.scales, network.kernel, self._select_learned_ks())


@dataclass(kw_only=True)
class LearnedArm(LearnedSettings, Arm):
    """The base class of the arms that train a `Network`."""

    needs = ("metric", "held_out", "kl")

    def __post_init__(self) -> None:
        for name in ("steps", "finetune_steps", "batch_size", "encoder_hidden", "patience"):
            validate_integer(name, getattr(self, name), 0 if name.endswith("steps") else 1)
        validate_positive("damping", self.damping)
        validate_positive("learning_rate", self.learning_rate)
        if not 0 <= self.weight_decay < math.inf:
            raise IGLConfigError(f"weight_decay must be at least 0, not {self.weight_decay!r}")


@dataclass(kw_only=True)
class Autoencoder(AutoencoderSettings, LearnedArm):
    """`Fisher` plus a small encoder of ordered coordinates, and an MLP that decodes any prefix of them.

    Takes the fields of `igl.config.arms.AutoencoderSettings`, and raises `IGLConfigError` for an invalid one.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("hidden", self.hidden, 0)

    def _count_units(self, width: int) -> int:
        return self.hidden or max(1024, 4 * width)

    @torch.inference_mode(False)
    def fit(self, data: FitData) -> LearnedMap:
        return TrainingRun(self, validate_fit_data(data), self._count_units(data.states.shape[1]), None).run()

    def estimate_bytes(self, width: int, state_count: int) -> int:
        return 8 * width * (width + self._count_units(width) + 2 * self.encoder_hidden)
