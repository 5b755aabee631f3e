"""Decides whether a call may skip PyTorch's dispatcher, which costs more than a kernel launch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function
from torch.utils._device import DeviceContext

T = TypeVar("T")

PLAIN = Tensor, torch.nn.Parameter  # any other subclass has a meaning of its own


def without_default_device(function: Callable[..., T]) -> Callable[..., T]:
    """For a function that names the device of each tensor it makes, and runs nobody else's code.

    A default device is a function mode, under which even reading a dtype is a Python call.
    """

    @functools.wraps(function)
    def run(*arguments: Any) -> T:
        if (
            torch._C._len_torch_function_stack() != 1
            or is_compiling()
            or type(torch._C._get_function_stack_at(0)) is not DeviceContext
        ):
            return function(*arguments)
        mode = torch._C._pop_torch_function_stack()
        try:
            return function(*arguments)
        finally:
            torch._C._push_on_torch_function_stack(mode)

    return run


def check_tensors(**tensors: Tensor | None) -> None:
    """Names the argument at fault, which the dispatcher's own errors do not."""
    first = None
    for name, tensor in tensors.items():
        if tensor is None or isinstance(tensor, torch.fx.Proxy):
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor.")
        if not is_compiling() and (tensor.layout != torch.strided or tensor.is_nested):
            raise TypeError(f"{name} is sparse or nested; it must be an ordinary strided tensor.")
        # One meta tensor would send the call to the fake kernel, which computes nothing.
        first = first or (name, tensor.device)
        if tensor.device != first[1]:
            raise ValueError(
                f"{name} is on the device {tensor.device} but {first[0]} is on {first[1]}; "
                "a call runs on one device. Move one of them."
            )
        if not is_compiling() and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(
                f"{name} carries a tangent, but gatefuse has no forward-mode derivative."
            )


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether these are plain tensors in memory, and nothing traces or transforms the call."""
    if is_compiling():
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN or not (tensor.is_cuda or tensor.is_cpu) or tensor.is_neg()
        ):
            return False
    return not (
        has_torch_function(tensors)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def has_dtensor(*values: object) -> bool:
    """By the name, since importing the class takes a second."""
    for value in values:  # noqa: SIM110 (a generator costs more than this loop)
        if value is not None and type(value).__name__ == "DTensor":
            return True
    return False


def refuse_dtensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if has_dtensor(tensor):
            raise TypeError(
                f"{name} is a DTensor, which this call does not take. Pass its to_local()."
            )


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def refuse_gradient(call: str, *tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise RuntimeError(
            f"a tensor requires a gradient, but a call with {call} is not differentiable. "
            "Detach it, or call under torch.no_grad()."
        )
