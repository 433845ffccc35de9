"""The rest of a model, as a function from one layer's states to logits."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from igl.errors import IGLConfigError
from igl.models.comparison import are_equal, get_max_abs_difference
from igl.models.hooked import HookedModel
from igl.models.kernel_replacement import replace_kernels
from igl.models.logit_transform import LogitTransform, find_logit_transform
from igl.models.replica import get_original_module, replicate_module
from igl.models.structure import ModelStructure, find_blocks, inspect_model
from igl.models.trace import get_execution_device, get_text_config, trace_forward
from igl.scoring.backends import pad_states


def _call_module(module: nn.Module, states: Tensor) -> Tensor:
    dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), states.dtype)
    return replace_kernels(replicate_module(module))(states.to(get_execution_device(module), dtype))


@dataclass
class HeadClosure:
    """The unembedding `lm_head`, preceded by `norm` unless the states are `post_norm`."""

    post_norm: bool
    lm_head: nn.Module
    norm: nn.Module | None = None
    transform: LogitTransform = field(default_factory=LogitTransform, kw_only=True)

    def normalize_states(self, states: Tensor) -> Tensor:
        """The input of `lm_head` for the last hidden `states` [..., C]."""
        return states if self.post_norm or self.norm is None else _call_module(self.norm, states)

    def __call__(self, states: Tensor) -> Tensor:
        """Map the last hidden `states` [..., C] to fp32 logits [..., V]."""
        states = torch.as_tensor(states)
        with torch.set_grad_enabled(torch.is_grad_enabled() and states.requires_grad):
            return self.transform(_call_module(self.lm_head, self.normalize_states(states))).float()


def _widen_tolerance(atol: float, logits: Tensor) -> float:
    """`atol`, plus the last digits in which two kernels differ on very large fp32 logits."""
    return atol + 4e-6 * float(logits.float().nan_to_num(0, 0, 0).abs().clamp_max(1e4).max())


@torch.no_grad()
def resolve_head(model: nn.Module, *, probe_tokens: int = 8, atol: float = 0.01) -> HeadClosure:
    """The unembedding of `model`, with its final norm if `hidden_states[-1]` has not been through it.

    Raises `IGLConfigError` if there is no unembedding, or if neither convention gives the model's logits to
    within `atol` on a forward pass of `probe_tokens` tokens.
    """
    trace, blocks = trace_forward(model, probe_tokens), []
    with suppress(IGLConfigError):  # the head is usable even where the blocks are not recognised
        blocks = find_blocks(model, trace)
    head, transform = get_original_module(model, trace.head_path), find_logit_transform(model, trace, blocks)
    norms = [get_original_module(model, c.path) for c in trace.calls if are_equal(c.states, trace.head_input)]
    for norm in (None, *norms[:1]):
        closure = HeadClosure(norm is None, head, norm, transform=transform)
        with suppress(RuntimeError, TypeError):  # the shapes do not fit this convention
            logits = trace.logits[:0] if trace.last_hidden is None else closure(trace.last_hidden)
            if get_max_abs_difference(logits, trace.logits) <= _widen_tolerance(atol, trace.logits):
                return closure
    raise IGLConfigError(
        f"neither the last hidden state of {type(model).__name__} nor its final norm gives the model's "
        f"logits through the unembedding, to within atol={atol}: try ContinueFrom at the last layer"
    )


class ContinueFrom:
    """Runs the blocks after `layer`, the final norm and the head, on `model` as it is at each call.

    `needs_ids` says whether those blocks also read the token ids. Raises `IGLConfigError` for an unsupported
    model, a `layer` outside `range(n_blocks)`, or if continuing from the model's own states on `probe_tokens`
    tokens misses its logits by more than `atol`.
    """

    def __init__(self, model: nn.Module, layer: int, *, probe_tokens: int = 16, atol: float = 0.01) -> None:
        self._model, self._probe_tokens, self._atol, self.layer = model, probe_tokens, atol, layer
        self._inspect_model()

    def _get_weights_version(self) -> list[tuple[Any, ...]]:
        """A value that changes when the model is cast, moved or trained."""
        return [(p.dtype, p.device, 0 if p.is_inference() else p._version) for p in self._model.parameters()]

    @property
    def structure(self) -> ModelStructure:
        if self._get_weights_version() != self._weights_version:
            self._inspect_model()
        return self._structure

    @torch.no_grad()
    def _inspect_model(self) -> None:
        structure = inspect_model(self._model, self._probe_tokens)
        site, trace, model = structure.validate_layer(self.layer), structure.trace, HookedModel(structure)
        model.verify_resumed_forward(site, trace.ids)
        logits = model.resume(site, structure.resolve_site(site).traced_states, trace.ids, logits=True)
        error = get_max_abs_difference(logits, trace.logits)
        if not error <= _widen_tolerance(self._atol, trace.logits):
            problem = f"resuming at layer={site.layer} misses the model's logits by {error:.3g}"
            raise IGLConfigError(f"{problem}, above atol={self._atol}: check for hooks or random layers")
        self.site, self.layer, self.n_blocks = site, site.layer, len(structure.blocks)
        self._structure, self._weights_version = structure, self._get_weights_version()
        self.needs_ids = model.reads_token_ids(site)

    def validate_chunk(self, states: Tensor, input_ids: Any, has_next_token: bool = False) -> Tensor | None:
        """Validate one chunk's `states` and `input_ids`, and return the ids as a tensor, if given."""
        structure, count = self._structure, len(states)
        if states.shape[1:] != (width := structure.resolve_site(self.site).width,) or count == 0:
            raise IGLConfigError(f"the states must have the shape [T, {width}], not {list(states.shape)}")
        ids = None if input_ids is None else torch.from_numpy(structure.validate_ids(input_ids))
        if ids is not None and ids.shape not in ((count,), (count + 1,)):
            raise IGLConfigError(f"input_ids must be [{count}] or [{count + 1}] here, not {list(ids.shape)}")
        structure.validate_ctx(max(2, count if ids is None else len(ids)))
        rope = getattr(get_text_config(self._model), "rope_parameters", None) or {}
        switch = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        if ids is None and self.needs_ids:
            problem = f"the blocks after layer={self.layer} also read the token ids"
        elif ids is None and count == switch and not has_next_token and self.layer < self.n_blocks - 1:
            problem = f"the rotary scaling changes above {count} tokens, so the chunk's length is ambiguous"
        else:
            return ids
        raise IGLConfigError(f"{problem}: pass the whole chunk as input_ids (`ActivationSet.eval_ids`)")

    def __call__(self, states: Tensor, input_ids: Any = None) -> Tensor:
        """Map `states` [T, C] to fp32 logits [T, V]. `input_ids` are the chunk's T or T + 1 tokens."""
        model, ids = (
            HookedModel(self.structure),
            self.validate_chunk(states := torch.as_tensor(states), input_ids),
        )
        with torch.set_grad_enabled(torch.is_grad_enabled() and states.requires_grad):
            batch = pad_states(states, len(states if ids is None else ids))[None]
            logits = model.resume(self.site, batch, None if ids is None else ids[None], logits=True)
            return logits[0, : len(states)].float()
