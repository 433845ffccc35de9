"""The optimisation loop of the learned arms: seeded, stopped early on held-out data, and resumable."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]
SaveFunction = Callable[[Tensors], None]

_WARM_UP_STEPS = 10
_CONSTANT_FRACTION = 0.3  # of the steps, before the rate decays. Until then its noise masks any improvement
_ADAM_BETAS = (0.9, 0.95)  # a short second-moment window, for runs of about a thousand steps


class TrainingStage(NamedTuple):
    steps: int
    learning_rate: float
    weight_decay: float
    compute_loss: Callable[[torch.Generator], Tensor]  # of one random batch
    compute_held_out_loss: Callable[[], float]
    patience: int
    validation_count: int = 10


def add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Nest `tensors` in a flat checkpoint."""
    return {f"{prefix}/{name}": tensor.detach() for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `add_prefix`."""
    return {k.removeprefix(f"{prefix}/"): v for k, v in tensors.items() if k.startswith(f"{prefix}/")}


def _train_stage(
    network: nn.Module, stage: TrainingStage, generator: torch.Generator, saved: Tensors, save: SaveFunction
) -> None:
    groups = [[w for w in network.parameters() if (w.ndim == 2) == is_matrix] for is_matrix in (True, False)]
    options: Any = [{"params": group} for group in groups]
    options[0]["weight_decay"], options[1]["weight_decay"] = stage.weight_decay, 0
    optimizer = torch.optim.AdamW(options, stage.learning_rate, _ADAM_BETAS, fused=True)
    counters = saved["progress"].tolist() if saved else (0, 0, stage.compute_held_out_loss())
    step, stale_count, best_loss = counters
    best = select_prefix("best", saved) or {name: w.clone() for name, w in network.state_dict().items()}
    if saved:
        network.load_state_dict(select_prefix("current", saved))
        state = {index: select_prefix(f"optimizer/{index}", saved) for index in range(len(best))}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        generator.set_state(saved["generator"])
        saved.clear()  # it is several times the size of the weights
    first_step = step = int(step)

    def get_rate_factor(offset: int) -> float:
        decay = (1 - (first_step + offset) / stage.steps) / (1 - _CONSTANT_FRACTION)
        return min(1, (first_step + offset + 1) / _WARM_UP_STEPS, decay)

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, get_rate_factor)
    while step < stage.steps and stale_count < stage.patience:
        for _ in range(count := min(stage.steps - step, math.ceil(stage.steps / stage.validation_count))):
            stage.compute_loss(generator).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        step, loss = step + count, stage.compute_held_out_loss()
        stale_count += step > _CONSTANT_FRACTION * stage.steps
        if loss < best_loss:
            stale_count, best_loss = 0, loss
            best = {name: w.clone() for name, w in network.state_dict().items()}
        tensors = add_prefix("current", network.state_dict()) | add_prefix("best", best)
        for index, moments in optimizer.state_dict()["state"].items():
            tensors |= add_prefix(f"optimizer/{index}", moments)
        progress = torch.tensor([step, stale_count, best_loss], dtype=torch.float64)
        save(tensors | {"progress": progress, "generator": generator.get_state()})
    network.load_state_dict(best)


@torch.enable_grad()
def train_network(
    network: nn.Module, stages: list[TrainingStage], seed: int, saved: Tensors, save: SaveFunction
) -> None:
    """Run each stage, keeping the weights with the lowest held-out loss, which may be the initial ones.

    `saved` is what an earlier run last passed to `save`, or empty. A resumed run ends bit for bit as an
    uninterrupted one.
    """
    generator, first_stage = torch.Generator().manual_seed(seed), int(saved.get("stage", 0))
    network.requires_grad_()
    for index, stage in enumerate(stages):
        if stage.steps and index >= first_stage:
            marker = {"stage": torch.tensor(index)}
            _train_stage(network, stage, generator, saved, lambda state: save(state | marker))  # noqa: B023
    network.requires_grad_(False)
