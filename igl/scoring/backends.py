"""The rest of a model, from a site's states to per-token scores."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from igl.config.site import Site
from igl.errors import IGLConfigError
from igl.kernels import matmul
from igl.models.hooked import HookedModel
from igl.models.logit_transform import find_logit_transform
from igl.models.structure import ModelStructure
from igl.models.trace import get_text_config
from igl.scoring.bottleneck import Bottleneck, Selection
from igl.scoring.heads import IntactScores, compute_nll, concatenate_columns, create_head
from igl.validation import get_max_positions

_PARITY_TOLERANCE = 2e-3  # nats per token: above the rounding of any kernel, and below any structural error
_MAX_PARITY_LOGITS = 1 << 25  # above it, the check takes every n-th position


class Example(NamedTuple):
    states: Tensor  # [N, C]
    targets: Tensor  # [N]
    selection: Selection
    ids: Tensor | None = None  # [N] or [N + 1]
    scored: Selection = slice(None)  # the rows whose targets count; a `Scorer` sets it


class ScoringBackend(Protocol):
    """Scores examples' `scored` rows as `RowHead.score` does. `downstream` has the sites after theirs."""

    def __call__(
        self, examples: list[Example], downstream: Bottleneck, intact: IntactScores | None, /
    ) -> Tensor: ...


def concatenate_targets(examples: list[Example], device: torch.device) -> Tensor:
    """The targets that are scored."""
    return torch.cat([example.targets[example.scored] for example in examples]).to(device)


def pad_states(states: Tensor, length: int) -> Tensor:
    """Extend `states` [T, ...] to `length` by repeating the last row, which no earlier position sees."""
    count = length - len(states)
    return torch.cat([states, states[-1:].expand(count, *states.shape[1:])]) if count else states


def uses_bf16(precision: str, device: torch.device) -> bool:
    """Whether scoring multiplies in bf16. Emulating it would be many times slower than fp32."""
    return precision == "fast" and matmul.has_fast_bf16(device)


class ScoringModel:
    """A model prepared for many forward passes without gradients, from any site."""

    def __init__(self, structure: ModelStructure, precision: str = "exact") -> None:
        trace, bf16 = structure.trace, uses_bf16(precision, structure.trace.ids.device)
        self.structure, self.model = structure, HookedModel(structure, bf16, packed=True)
        transform = find_logit_transform(structure.model, trace, structure.blocks)
        self.head = create_head(structure.head, transform, trace.head_input.shape[-1], bf16)

    @torch.no_grad()
    def verify_loss_parity(self, ids: Tensor) -> None:
        """Raise `IGLConfigError` unless igl's kernels and head give the model's own loss on `ids` [1, T]."""
        plain, trace = HookedModel(self.structure, plain=True), self.structure.trace
        positions = slice(0, -1, math.ceil(ids.shape[1] * trace.vocab_size / _MAX_PARITY_LOGITS))
        targets = ids[0, 1:][:: positions.step].to(self.head.device)

        def score(model: HookedModel) -> Tensor:
            return self.head.score(model.run(ids)[0, positions].to(self.head.device, torch.float32), targets)

        actual = float(score(self.model).mean())
        if trace.head_input.dtype == torch.float32:
            head = plain.replica.get_submodule(trace.head_path)
            with head.register_forward_pre_hook(lambda _, args: (args[0][:, positions], *args[1:])):
                nll = compute_nll(plain.run(ids, logits=True)[0], targets)
        else:  # the logits of a half-precision head are too coarse to compare with
            nll = score(plain)
        if not abs(actual - (expected := float(nll.mean()))) <= _PARITY_TOLERANCE:
            problem = f"igl's loss of {actual:.5f} nats per token differs from the model's {expected:.5f}"
            raise IGLConfigError(f"{problem} at ctx={ids.shape[1]}: set model.dtype=float32, or IGL_ONEDNN=0")


class ModelBackend(NamedTuple):
    """The `ScoringBackend` that resumes a model from `site`."""

    scoring_model: ScoringModel
    site: Site

    def _compute_head_inputs(self, examples: list[Example], bottleneck: Bottleneck) -> Iterator[Tensor]:
        model, head = self.scoring_model.model, self.scoring_model.head
        limit = get_max_positions(get_text_config(model.replica))
        # Targets are next tokens, so a chunk was one token longer than its states. Rotary scalings see that.
        lengths = [
            len(e.states) + (len(e.states) != limit) if e.ids is None else len(e.ids) for e in examples
        ]

        def resume_batch(rows: slice) -> Tensor:
            batch, length = examples[rows], max(lengths[rows])
            states = torch.stack([pad_states(example.states, length) for example in batch])
            ids = [pad_states(example.ids, length) for example in batch if example.ids is not None]
            hooks = bottleneck.create_hooks([example.selection for example in batch])
            inputs = model.resume(self.site, states, torch.stack(ids) if ids else None, hooks)
            scored = [row[: len(e.states)][e.scored] for row, e in zip(inputs, batch, strict=True)]
            return torch.cat(scored).to(head.device, torch.float32)

        return model.map_batches(resume_batch, lengths)

    def __call__(
        self, examples: list[Example], downstream: Bottleneck, intact: IntactScores | None
    ) -> Tensor:
        head, inputs = (
            self.scoring_model.head,
            torch.cat(list(self._compute_head_inputs(examples, downstream))),
        )
        return head.score(inputs, concatenate_targets(examples, head.device), intact)

    @torch.no_grad()
    def score_intact(self, groups: Iterator[list[Example]]) -> IntactScores:
        """The reference scores through this backend's own kernels, so that their rounding cancels."""
        head, batches = self.scoring_model.head, []
        for examples in groups:
            inputs = torch.cat(list(self._compute_head_inputs(examples, Bottleneck({}))))
            batches.append(head.score_intact(inputs, concatenate_targets(examples, head.device)))
        return IntactScores(*concatenate_columns(batches))
