"""Run part of a model by calling its own `forward` on a replica, so that masks and positions stay its own."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from igl.config.site import Site
from igl.errors import IGLConfigError, format_error
from igl.models.comparison import exceeds_rounding_error, get_max_abs_difference
from igl.models.kernel_replacement import replace_kernels
from igl.models.memory import Batcher, estimate_batch_tokens
from igl.models.replica import freeze_parameters, replicate_module
from igl.models.structure import ModelStructure
from igl.models.trace import ModuleCall, get_logits, get_states, get_text_config, replace_states, run_forward

ActivationHook = Callable[[Tensor], Tensor | None]  # gets states [B, T, C], and may return a replacement
Hooks = Mapping[Site, ActivationHook]
SiteStates = dict[Site, Tensor]


class _StopForwardError(Exception):
    """Ends a forward pass once the requested values are computed."""


def _pass_through(block: ModuleCall, *args: Any, **kwargs: Any) -> Any:
    states = args[0] if args else kwargs["hidden_states"]
    return states if block.container is None else block.container([states] + [None] * (block.arity - 1))


def stub_blocks(replica: nn.Module, blocks: Iterable[ModuleCall], stack: ExitStack) -> None:
    """Make `blocks` return their input, until `stack` closes."""
    for block in blocks:
        module = replica.get_submodule(block.path)
        stack.callback(setattr, module, "forward", module.forward)
        module.forward = partial(_pass_through, block)


def call_hook(hook: ActivationHook, _module: nn.Module, _args: Any, output: Any) -> Any:
    """Adapt an `ActivationHook` to the signature of a torch forward hook."""
    replacement = hook(get_states(output))
    return None if replacement is None else replace_states(output, replacement)


class HookedModel:
    """A replica of a model. With `packed` it is faster over many calls, but propagates no gradient."""

    def __init__(
        self, structure: ModelStructure, bf16: bool = False, packed: bool = False, plain: bool = False
    ):
        self.structure, self.device = structure, structure.trace.ids.device
        self.replica = freeze_parameters(replicate_module(structure.model))
        if not plain:
            replace_kernels(self.replica, bf16=bf16, packed=packed)
        self.is_offloaded = any(parameter.is_meta for parameter in self.replica.parameters())
        self.batcher = Batcher(estimate_batch_tokens(self.device, structure.blocks[0].states.shape[-1]))
        # Above this length the rotary frequencies depend on a batch's length, so padding would change them.
        config = get_text_config(self.replica)
        rope = getattr(config, "rope_parameters", None) or {}
        self.max_padded_length = math.inf
        if rope.get("rope_type") == "longrope":
            self.max_padded_length = rope.get("original_max_position_embeddings", 0)
        elif rope.get("rope_type") == "dynamic":
            self.max_padded_length = config.max_position_embeddings

    def map_batches[T](self, function: Callable[[slice], T], lengths: Sequence[int]) -> Iterator[T]:
        """Yield `function` of each batch of sequences that can be padded on the right and run together."""
        return self.batcher.map_sequences(function, lengths, self.max_padded_length)

    def run(self, ids: Tensor, hooks: Hooks | None = None, *, skip: int = 0, logits: bool = False) -> Tensor:
        """The head's input for `ids` [B, T], or the `logits`, without the first `skip` blocks."""
        head_inputs: list[Tensor] = []

        def stop_at_head(_module: nn.Module, args: tuple[Tensor, ...]) -> None:
            head_inputs.append(args[0])
            raise _StopForwardError

        for module in self.replica.modules() if ids.shape[1] >= self.max_padded_length else ():
            if hasattr(
                module, "max_seq_len_cached"
            ):  # dynamic scaling would keep a longer batch's frequencies
                module.max_seq_len_cached = ids.shape[1] - 1  # type: ignore[assignment]
        with ExitStack() as stack:
            if self.is_offloaded:  # a backward pass would keep every block's weights on the GPU
                stack.enter_context(torch.autograd.graph.save_on_cpu())
            stub_blocks(self.replica, self.structure.blocks[:skip], stack)
            for site, hook in (hooks or {}).items():
                module = self.replica.get_submodule(self.structure.resolve_site(site).path)
                stack.enter_context(module.register_forward_hook(partial(call_hook, hook)))
            if not logits:
                head = self.replica.get_submodule(self.structure.trace.head_path)
                stack.enter_context(head.register_forward_pre_hook(stop_at_head, prepend=True))
            try:
                return get_logits(run_forward(self.replica, ids.to(self.device)))
            except _StopForwardError:
                if not head_inputs:
                    raise
                return head_inputs[0]

    def resume(
        self, site: Site, states: Tensor, ids: Tensor | None, hooks: Hooks | None = None, logits: bool = False
    ) -> Tensor:
        """`run`, starting from `states` [B, T, C] at `site`. Without `ids`, a placeholder token is used."""
        if ids is None:
            ids = self.structure.trace.ids[:, :1].expand(states.shape[:2]).contiguous()
        # A copy, since some blocks add to their input in place.
        injected = states.to(self.structure.resolve_site(site).traced_states, copy=True)
        return self.run(ids, {site: lambda _: injected, **(hooks or {})}, skip=site.layer + 1, logits=logits)

    def stream_states(
        self, ids: Tensor, example_lengths: Tensor, sites: list[Site], positions: Tensor
    ) -> Iterator[SiteStates]:
        """Batches of fp32 states at the sorted `positions` of the flattened, padded `ids` [N, T].

        Only the examples that have a position are run, and only as far as the last site.
        """
        ctx = ids.shape[1]
        examples, ranks, counts = (positions // ctx).unique(return_inverse=True, return_counts=True)
        lengths, offsets = example_lengths[examples].tolist(), [0, *counts.cumsum(0).tolist()]

        @torch.no_grad()
        def read_batch(batch: slice) -> dict[Site, Tensor]:
            rows, result = slice(offsets[batch.start], offsets[batch.stop]), {}

            def store_states(site: Site, states: Tensor) -> None:
                result[site] = states[ranks[rows] - batch.start, positions[rows] % ctx].float()
                if len(result) == len(sites):
                    raise _StopForwardError

            with suppress(_StopForwardError):
                self.run(
                    ids[examples[batch], : max(lengths[batch])],
                    {site: partial(store_states, site) for site in sites},
                )
            return result

        return self.map_batches(read_batch, lengths)

    @torch.no_grad()
    def verify_resumed_forward(self, site: Site, ids: Tensor) -> None:
        """Raise `IGLConfigError` unless resuming from perturbed states equals a full, perturbed forward."""
        perturbed: list[Tensor] = []

        def perturb_states(states: Tensor) -> Tensor:
            perturbed.append(0.8 * states + 0.2 * states.roll(1, -1))
            return perturbed[0].clone()

        expected = self.run(ids, {site: perturb_states})
        try:
            if not exceeds_rounding_error(actual := self.resume(site, perturbed[0], ids), expected):
                return
            cause = f"it differs from a full forward by {get_max_abs_difference(actual, expected):.1e}"
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            cause = format_error(error)
        raise IGLConfigError(
            f"cannot resume {type(self.replica).__name__} at layer={site.layer}: {cause}. A later block may "
            "bypass this layer, for example through a shared KV cache. Set another `layer`"
        )

    @torch.no_grad()
    def reads_token_ids(self, site: Site) -> bool:
        """Whether the blocks after `site` also depend on the token ids."""
        states, ids = self.structure.resolve_site(site).traced_states, self.structure.trace.ids
        expected, actual = self.resume(site, states, ids), self.resume(site, states, None)
        if torch.equal(actual, expected):
            return False
        # If the model is deterministic, any difference counts.
        is_deterministic = torch.equal(self.resume(site, states, ids), expected)
        return is_deterministic or exceeds_rounding_error(actual, expected)
