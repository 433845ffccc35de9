"""Find a model's blocks, and resolve each `Site` to the module whose output it is."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from igl.config.site import Site
from igl.errors import IGLConfigError
from igl.models.comparison import are_equal
from igl.models.replica import get_original_module, replicate_module
from igl.models.trace import ForwardTrace, ModuleCall, get_text_config, trace_forward
from igl.validation import validate_ctx, validate_integer, validate_token_ids


class HookPoint(NamedTuple):
    """What a `Site` resolves to in one model."""

    path: str  # of the module whose output holds the states
    name: str  # for the table: residual, or head_input after the final norm
    width: int
    traced_states: Tensor  # [1, T, width]


@dataclass(frozen=True)
class ModelStructure:
    """A model, with the trace that found its blocks."""

    model: nn.Module
    trace: ForwardTrace
    blocks: list[ModuleCall]
    last_hidden_call: ModuleCall  # the first module from the last block on that returns `hidden_states[-1]`

    @property
    def head(self) -> nn.Module:
        return get_original_module(self.model, self.trace.head_path)

    def resolve_site(self, site: Site) -> HookPoint:
        """The module at which the states of `site` are read and replaced."""
        block = self.blocks[site.layer]
        call = self.last_hidden_call if site.name == "hidden_states" and block is self.blocks[-1] else block
        name = "residual" if call is block else "head_input"
        return HookPoint(call.path, name, call.states.shape[-1], call.states)

    def validate_layer(self, layer: Any) -> Site:
        """The site of `hidden_states[layer + 1]`."""
        count = len(self.blocks)
        return Site(validate_integer(f"layer (the model has {count} blocks)", layer, 0, count - 1))

    def validate_ctx(self, ctx: Any) -> int:
        """Require a chunk length that the model allows."""
        return validate_ctx(ctx, get_text_config(self.model))

    def validate_ids(self, ids: Any) -> np.ndarray:
        """Token ids of any integer type, as a new int64 array."""
        if isinstance(ids, Tensor):  # numpy has no bf16
            ids = ids.detach().cpu().float() if ids.is_floating_point() else ids.cpu()
        return validate_token_ids(np.asarray(ids), self.trace.vocab_size).astype(np.int64)


def find_blocks(model: nn.Module, trace: ForwardTrace) -> list[ModuleCall]:
    """The entries of the outermost `ModuleList` that a text forward runs, each once and in order."""
    children: dict[str, list[ModuleCall]] = {}
    for call in trace.calls:
        children.setdefault(call.path.rpartition(".")[0], []).append(call)
    modules = replicate_module(model).named_modules()
    lists = [path for path, module in modules if isinstance(module, nn.ModuleList) and path in children]
    stacks = [children[path] for path in lists if not any(path.startswith(outer + ".") for outer in lists)]
    if len(stacks) > 1:
        declared_count = getattr(get_text_config(model), "num_hidden_layers", None)
        stacks = [stack for stack in stacks if len(stack) == declared_count]
    if len(stacks) > 1:  # such as small per-layer norms beside the blocks
        sizes = [sum(call.path.startswith(stack[0].path + ".") for call in trace.calls) for stack in stacks]
        stacks = [stack for stack, size in zip(stacks, sizes, strict=True) if size == max(sizes)]
    if len(stacks) != 1 or max(Counter(call.path for call in stacks[0]).values()) > 1:
        expected = "igl needs one list of blocks, each of which a forward calls once"
        raise IGLConfigError(f"the architecture of {type(model).__name__} is not recognised: {expected}")
    return stacks[0]


def inspect_model(model: nn.Module, token_count: int = 16) -> ModelStructure:
    """Trace `model` and find its blocks. Raises `IGLConfigError` for an unsupported architecture."""
    trace = trace_forward(model, token_count)
    for block in (blocks := find_blocks(model, trace)):
        if block.states.shape[:-1] != trace.ids.shape:
            raise IGLConfigError(
                f"the blocks of {type(model).__name__} turn {trace.ids.shape[1]} tokens into states of shape "
                f"{list(block.states.shape)}. igl needs one residual stream with one vector per token: "
                "models with several streams (4-D states) or with prompt tuning cannot be measured"
            )
    later_calls = trace.calls[[call is blocks[-1] for call in trace.calls].index(True) :]
    states = trace.head_input if trace.last_hidden is None else trace.last_hidden
    last_hidden_call = next((call for call in later_calls if are_equal(call.states, states)), blocks[-1])
    return ModelStructure(model, trace, blocks, last_hidden_call)
