"""Casts a GEMM's operands as autocast would those of nn.Linear, each weight once in a region."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from gatefuse.torch._dispatch import PLAIN
from gatefuse.torch._tensors import DTYPES


class _Region(threading.local):
    marker: Any = staticmethod(lambda: None)


_region = _Region()


def _casts_of_region(x: Tensor, dtype: torch.dtype) -> dict[int, Any]:
    """Python cannot reach autocast's cache, so ours hangs on a tensor that only that one holds."""
    if (marker := _region.marker()) is None:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            _disable_current_modes(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            marker = torch.empty(0, dtype=torch.float32, device=x.device, requires_grad=True)
            torch.prelu(torch.empty(1, 0, dtype=dtype, device=x.device), marker)
        vars(marker)["casts"] = {}
        _region.marker = weakref.ref(marker)
    casts: dict[int, Any] = marker.casts
    return casts


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    if not isinstance(tensor, Tensor) or tensor.dtype is dtype or tensor.dtype not in DTYPES:
        return tensor
    if torch.compiler.is_compiling() or not (
        type(tensor) in PLAIN
        and tensor.dtype is torch.float32
        and tensor.requires_grad
        and tensor.is_leaf
        and not tensor._is_view()
        and torch.is_autocast_cache_enabled()
    ):
        return tensor.to(dtype)
    casts = _casts_of_region(tensor, dtype)
    state = dtype, tensor._version, torch.is_grad_enabled()
    if (entry := casts.get(id(tensor))) is None or entry[0] != state:
        entry = casts[id(tensor)] = state, tensor.to(dtype), tensor  # which keeps its id its own
    return entry[1]


def is_enabled(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def cast_like(x: Any, *tensors: Any) -> list[Any]:
    """For a GEMM on the device of x."""
    if not is_enabled(x):
        return list(tensors)
    dtype = torch.get_autocast_dtype(x.device.type)
    return [_cast(tensor, dtype) for tensor in tensors]


def cast_adapter(x: Any, *tensors: Any) -> list[Any]:
    """A GPU rounds an adapter to bfloat16 as it reads it. Otherwise the library would widen."""
    if not is_enabled(x) or (x.is_cuda and torch.get_autocast_dtype("cuda") is torch.bfloat16):
        return list(tensors)
    return cast_like(x, *tensors)


def cast(x: Any, *others: Any) -> list[Any]:
    return cast_like(x, x, *others)
