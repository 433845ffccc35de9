"""Trace a short forward pass, to learn a model's modules and verify that it is a causal language model."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from igl.errors import IGLConfigError, format_error
from igl.models.comparison import exceeds_rounding_error
from igl.models.replica import replicate_module, unwrap_module
from igl.validation import validate_integer


class ModuleCall(NamedTuple):
    path: str
    states: Tensor
    container: type | None  # tuple or list, where the module returns more than its states
    arity: int


class ForwardTrace(NamedTuple):
    ids: Tensor  # [1, T]
    logits: Tensor
    last_hidden: Tensor | None  # the model's `hidden_states[-1]`
    calls: list[ModuleCall]  # in the order in which they returned
    head_path: str
    head_input: Tensor
    vocab_size: int


def get_states(output: Any) -> Any:
    """The hidden states in a module's output."""
    return output[0] if isinstance(output, tuple | list) and output else output


def replace_states(output: Any, states: Tensor) -> Any:
    """A module's output with other hidden states."""
    return type(output)([states, *output[1:]]) if isinstance(output, tuple | list) else states


def get_logits(output: Any) -> Any:
    """The logits in a model's output, or None."""
    return output[0] if isinstance(output, tuple) else getattr(output, "logits", None)


def get_text_config(model: nn.Module) -> Any:
    """The config of the language model, also inside a multimodal one."""
    config: Any = getattr(unwrap_module(model), "config", None)
    return config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config


def get_execution_device(module: nn.Module) -> torch.device:
    """The device that a module computes on. An offloaded one has no weights there between calls."""
    for submodule in module.modules():
        for parameter in submodule.parameters(recurse=False):
            device = getattr(getattr(submodule, "_hf_hook", None), "execution_device", None)
            device = device if parameter.is_meta else parameter.device
            return torch.device("cpu" if device is None else device)
    return torch.device("cpu")


def run_forward(model: nn.Module, ids: Tensor, **options: Any) -> Any:
    """Call `model` on `ids` [B, T], without a KV cache."""
    parameters = inspect.signature(model.forward).parameters
    if "use_cache" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        options["use_cache"] = False
    if getattr(get_text_config(model), "output_router_logits", False):  # its loss fails where no router ran
        options["output_router_logits"] = False
    return model(input_ids=ids, **options)


def _find_head(model: nn.Module) -> nn.Module:
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    for head in (declared, getattr(model, "lm_head", None), getattr(model, "embed_out", None)):
        if isinstance(head, nn.Module):
            return head
    remedy = "load the model with AutoModelForCausalLM"
    raise IGLConfigError(f"{type(model).__name__} has no unembedding (lm_head or embed_out): {remedy}")


def _find_embedding(model: nn.Module) -> nn.Embedding:
    for module in getattr(model, "get_input_embeddings", lambda: model)().modules():
        if isinstance(module, nn.Embedding):
            return module
    raise IGLConfigError(f"the architecture of {type(model).__name__} is not recognised: no token embedding")


def _sample_token_ids(model: nn.Module, vocab_size: int, count: int) -> Tensor:
    """[3, count] seeded ids, without padding and image placeholders, which models treat specially."""
    settings = {**vars(getattr(model, "config", model)), **vars(get_text_config(model) or model)}
    special_ids = {value for key, value in settings.items() if "_token_i" in key and isinstance(value, int)}
    pool = torch.tensor([index for index in range(min(vocab_size, 4096)) if index not in special_ids])
    return pool[torch.randint(len(pool), (3, count), generator=torch.Generator().manual_seed(0))]


def _compute_own_logits(model: nn.Module, ids: Tensor) -> Tensor:
    """Run the model itself, and not a replica: some finish their initialisation in the first forward."""
    name = type(model).__name__
    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        try:
            logits = get_logits(run_forward(model, ids))
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise IGLConfigError(f"{name} does not run on token ids alone ({format_error(error)})") from error
    if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
        problem = f"{name} does not return one row of logits per token, as with prompt tuning"
        raise IGLConfigError(f"{problem}: use a plain causal language model, or a LoRA adapter")
    if logits.isnan().any():
        raise IGLConfigError(f"{name} returns NaN logits: check its weights, or load it in float32")
    return logits


def _record_call(calls: list[ModuleCall], path: str, _module: nn.Module, _args: Any, output: Any) -> None:
    if isinstance(states := get_states(output), Tensor):
        container = None if states is output else type(output)
        calls.append(ModuleCall(path, states.clone(), container, len(output) if container else 1))


@torch.no_grad()
def trace_forward(model: nn.Module, token_count: int = 16) -> ForwardTrace:
    """Record each module's output. Raises `IGLConfigError` unless `model` is a causal language model."""
    token_count = max(2, validate_integer("probe_tokens", token_count, 1))
    if not isinstance(model, nn.Module):
        raise IGLConfigError(f"the model must be a loaded torch module, not a {type(model).__name__}")
    name = type(model := unwrap_module(model)).__name__
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise IGLConfigError(f"{name} is an encoder-decoder: use a causal (decoder-only) language model")
    _, embedding = _find_head(model), _find_embedding(model)
    samples = _sample_token_ids(model, embedding.num_embeddings, token_count)
    samples = samples.to(get_execution_device(embedding))
    ids, half = samples[:1], token_count // 2
    logits, replica = _compute_own_logits(model, ids), replicate_module(model)
    head, calls, head_inputs = _find_head(replica), list[ModuleCall](), []
    paths = {module: path for path, module in replica.named_modules() if path}
    head.register_forward_pre_hook(lambda _module, args: head_inputs.append(args[0].clone()))
    with ExitStack() as stack:
        for module, path in paths.items():
            stack.enter_context(module.register_forward_hook(partial(_record_call, calls, path)))
        output = run_forward(replica, ids, output_hidden_states=True, return_dict=True)
    if len(head_inputs) != 1 or head_inputs[0].shape[:-1] != ids.shape:
        problem = (
            f"the architecture of {name} is not recognised: its forward does not call its unembedding once"
        )
        raise IGLConfigError(f"{problem}. If you replaced `forward`, pass the unwrapped model")
    samples[1, :half] = ids[0, :half]
    for batch in (torch.cat([ids, ids]), samples[1:]):  # one shape, since a GPU's rounding depends on it
        run_forward(replica, batch)
    if exceeds_rounding_error(head_inputs[2][:1, :half], head_inputs[1][:1, :half]):
        problem = "a later token, or another row of the batch, changes earlier logits"
        raise IGLConfigError(f"{name} is not causal: {problem}. Use a causal model, not a masked one")
    last_hidden = (getattr(output, "hidden_states", None) or [None])[-1]
    vocab_size = min(embedding.num_embeddings, logits.shape[-1])
    return ForwardTrace(ids, logits, last_hidden, calls, paths[head], head_inputs[0], vocab_size)
