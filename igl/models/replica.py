"""A copy of a module tree that shares the weights, so that hooks and stubs never touch the user's model."""

import copy
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

from torch import nn

_REGISTRY_PREFIXES = ("_parameters", "_buffers", "_non_persistent", "_forward_hooks", "_forward_pre_hooks")
_PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrap_module(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and data-parallel wrappers."""
    inner = module.module if isinstance(module, _PARALLEL_WRAPPERS) else module._modules.get("_orig_mod")
    return module if inner is None else unwrap_module(inner)


def get_original_module(model: nn.Module, path: str) -> nn.Module:
    """The user's own module at a `path` of the replica."""
    module = unwrap_module(model)
    for name in filter(None, path.split(".")):
        module = unwrap_module(module.get_submodule(name))
    return module


def replicate_module(module: nn.Module, ancestors: dict[int, nn.Module] | None = None) -> nn.Module:
    """An uncompiled copy of `module` in eval mode. `ancestors` resolves cycles during the recursion."""
    module, ancestors = unwrap_module(module), ancestors or {}
    if id(module) in ancestors:
        return ancestors[id(module)]
    replica = object.__new__(type(module))
    attributes, ancestors = vars(replica), {**ancestors, id(module): replica}
    attributes.update(vars(module), training=False, _compiled_call_impl=None)
    for name, value in vars(module).items():
        if name.startswith(_REGISTRY_PREFIXES):
            attributes[name] = copy.copy(value)
        elif name in ("forward", "_old_forward"):
            attributes[name] = _rebind_forward(value, module, replica)
    children = module._modules.items()
    attributes["_modules"] = {k: None if m is None else replicate_module(m, ancestors) for k, m in children}
    return replica


def _rebind_forward(function: Any, module: nn.Module, replica: nn.Module) -> Any:
    """accelerate and `torch.compile` set a `forward` that is bound to the original module."""
    if isinstance(function, MethodType):
        return MethodType(function.__func__, replica) if function.__self__ is module else function
    if isinstance(function, partial) and function.args and function.args[0] is module:
        rebound = partial(function.func, replica, *function.args[1:], **function.keywords)
        return update_wrapper(rebound, function)
    if hasattr(function, "_torchdynamo_orig_callable"):
        return _rebind_forward(function._torchdynamo_orig_callable, module, replica)
    return function


def freeze_parameters(replica: nn.Module, *, to_fp32: bool = False) -> nn.Module:
    """Detach a replica's parameters, so that autograd saves nothing for their gradients."""
    for module in replica.modules():
        for name, parameter in module._parameters.items():
            if type(parameter) is nn.Parameter:
                weight = parameter.float() if to_fp32 and parameter.is_floating_point() else parameter
                module._parameters[name] = nn.Parameter(weight.detach(), requires_grad=False)
    return replica
