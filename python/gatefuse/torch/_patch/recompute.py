"""Honours `save` where no layer call does."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from gatefuse.torch._dispatch import PLAIN
from gatefuse.torch._linear.mlp import Save
from gatefuse.torch._patch.watch import is_hooked


def _as_it_is_now(value: Any) -> Any:
    """A copy that shares the tensors' memory, and that later changes of a module do not reach."""
    if type(value) in PLAIN:
        # Switching adapters freezes the last one, and what autograd saves depends on that.
        return value.detach().requires_grad_(value.requires_grad)
    if not isinstance(value, nn.Module):
        return value
    twin = object.__new__(type(value))
    state = vars(twin)
    for name, each in vars(value).items():
        state[name] = copy.copy(each) if isinstance(each, (dict, list, set)) else each
    state["_modules"] = {name: _part(child) for name, child in value._modules.items()}
    state["_parameters"] = {name: _as_it_is_now(x) for name, x in value._parameters.items()}
    return twin


def _part(module: Any) -> Any:
    """Hooks, such as those that gather shards, act on the module itself."""
    is_shared = module is None or "forward" in vars(module) or is_hooked([vars(module)])
    return module if is_shared else _as_it_is_now(module)


def _checkpoint(function: Callable[..., Any], *arguments: Any) -> Any:
    """The second run must see the adapters, modes and parameters that the first one saw."""
    if is_compiling():  # which has them in its graph
        return checkpoint(function, *arguments, use_reentrant=False)
    runs = 0
    later = [_part(x) if isinstance(x, nn.Module) else None for x in arguments]

    def run(*given: Any) -> Any:
        nonlocal runs
        runs += 1
        if runs == 1:
            return function(*given)
        return function(*(x if old is None else old for x, old in zip(given, later, strict=True)))

    return checkpoint(run, *arguments, use_reentrant=False)


def has_buffers(*values: Any) -> bool:
    """Running such a module again could update them twice, and give other results."""
    return any(isinstance(x, nn.Module) and len(list(x.buffers())) > 0 for x in values)


def save_less(save: Save, obstacle: str, function: Callable[..., Any], *arguments: Any) -> Any:
    if save == "preact" or not torch.is_grad_enabled():
        return function(*arguments)
    if save == "input":
        keeps = has_buffers(*arguments)
        return function(*arguments) if keeps else _checkpoint(function, *arguments)
    if not is_compiling():  # where a warning would break the graph
        warnings.warn(f"save='fp8' keeps full precision here, since {obstacle}.", stacklevel=2)
    return function(*arguments)
