"""Recognizes a forward that Hugging Face's `kernels` package has put in place of a class's own.

transformers does that to activations on a GPU, on loading and again in `train()`. Such a kernel
computes what the class does, and cannot run in a probe, so the class's forward stands for it.
"""

import sys
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from gatefuse.torch._patch.cards import while_tracing


@while_tracing
def _is_from_a_kernel(function: Callable[..., Any]) -> bool:
    packages = [f"{each.module.__name__}." for each in sys.modules["kernels"].get_loaded_kernels()]
    return f"{function.__module__}.".startswith(tuple(packages))


def has_hub_forward(state: Mapping[str, Any]) -> bool:
    """It takes a module's `__dict__`, whose mark stays if something replaces the forward again."""
    if "_kernel_repo" not in state:
        return False
    forward = state.get("forward")
    return isinstance(forward, MethodType) and _is_from_a_kernel(forward.__func__)
