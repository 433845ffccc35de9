"""Run the user's own code through a bottleneck."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from igl.errors import IGLConfigError
from igl.models.hooked import call_hook
from igl.models.replica import get_original_module
from igl.nlp.closures import ContinueFrom
from igl.scoring.bottleneck import Projection, Projector, warn_if_other_layer
from igl.validation import validate_integer, validate_k

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_UNKNOWN_LENGTH = -1  # of a recurrent state
_is_suspended = ContextVar("is_suspended", default=False)


class _PositionTracker:
    """Infers each token's position in its sequence from the arguments of the modules around the site."""

    def __init__(self, keep_first: int) -> None:
        self.keep_first = keep_first
        self.reset_arguments()
        # After the previous forward: each row's token count, and the length with padding.
        self.token_counts, self.length = torch.zeros(0), -1

    def reset_arguments(self, *_: Any) -> None:
        self.mask: Tensor | None = None
        self.position_ids: Tensor | None = None
        self.cache_length: int | None = None

    def read_arguments(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The outermost module that has an argument takes precedence."""
        arguments = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        mask, position_ids = arguments.get("attention_mask"), arguments.get("position_ids")
        if self.mask is None and isinstance(mask, Tensor) and mask.ndim == 2:
            self.mask = mask
        if self.position_ids is None and isinstance(position_ids, Tensor):
            self.position_ids = position_ids if position_ids.ndim <= 2 else position_ids[0]
        cache = next((arguments[name] for name in _CACHE_ARGUMENTS if arguments.get(name) is not None), None)
        if self.cache_length is None and cache is not None:
            try:
                self.cache_length = int(cache.get_seq_length())
            except (AttributeError, ValueError, IndexError):
                self.cache_length = _UNKNOWN_LENGTH if cache.has_previous_state() else 0

    def get_projection_mask(self, states: Tensor) -> Tensor:
        """A [B, T] mask of the tokens that are neither padding nor among the first `keep_first`."""
        (row_count, length), offset = states.shape[:2], self.cache_length or 0
        positions = torch.arange(length, device=states.device).expand(row_count, length)
        is_token, is_recurrent = torch.ones_like(positions, dtype=torch.bool), offset == _UNKNOWN_LENGTH
        if self.mask is not None and self.mask.shape[1] >= length + max(offset, is_recurrent):
            mask = self.mask.to(states.device) != 0
            start = self.mask.shape[1] - length if is_recurrent else offset
            is_token, positions = (x[:, start : start + length] for x in (mask, mask.cumsum(1) - 1))
        elif self.position_ids is not None:
            positions = self.position_ids.to(states.device).expand(row_count, length)
        elif len(self.token_counts) == row_count and self.cache_length in (_UNKNOWN_LENGTH, self.length):
            positions = positions + self.token_counts  # state-space models get no mask after the prompt
        elif is_recurrent and self.keep_first > 1:
            raise IGLConfigError("the length of this cache is unknown: fill it inside `patched`")
        else:
            positions = positions + (1 if is_recurrent else offset)
        self.token_counts, self.length = positions[:, -1:] + 1, offset + length
        return is_token & (positions >= self.keep_first) if self.keep_first else is_token


@contextmanager
def patched(
    model: nn.Module, layer: int, projector: Projector, k: int, keep_first: int = 0
) -> Iterator[nn.Module]:
    """Within the block, every forward of `model` passes the states at `layer` through `projector` at `k`.

    The projector gets fp32 states [N, C] on the model's device, one sequence per call. Padding, and the first
    `keep_first` tokens of each sequence, are not projected. Raises `IGLConfigError` as `ContinueFrom` does,
    for a `k` outside the width, and for a projector that returns another shape or NaN.
    """
    token = _is_suspended.set(True)  # the checks must not run through an enclosing block's projection
    try:
        head = ContinueFrom(model, layer)
    finally:
        _is_suspended.reset(token)
    warn_if_other_layer(projector, head.layer)
    name = getattr(projector, "__name__", type(projector).__name__)
    hook_point = head.structure.resolve_site(head.site)
    k = validate_k(k, hook_point.width, getattr(projector, "min_k", 1))
    projection = Projection(lambda states, k: projector(states.float(), k), k, name)
    tracker = _PositionTracker(validate_integer("keep_first", keep_first, 0))
    path = hook_point.path.split(".")

    def project_states(states: Tensor) -> Tensor:
        if _is_suspended.get():
            return states
        result = projection.apply(states, list(mask := tracker.get_projection_mask(states)))
        projection.raise_if_not_finite(result[mask].isfinite().all())
        return result

    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):  # compiled code would ignore hooks
        for depth in range(len(path)):
            parent = get_original_module(model, ".".join(path[:depth]))
            stack.enter_context(parent.register_forward_pre_hook(tracker.read_arguments, with_kwargs=True))
            stack.enter_context(parent.register_forward_hook(tracker.reset_arguments, always_call=True))
        module = get_original_module(model, hook_point.path)
        # Before other hooks, so that `hidden_states` has the reconstruction.
        stack.enter_context(module.register_forward_hook(partial(call_hook, project_states), prepend=True))
        yield model
