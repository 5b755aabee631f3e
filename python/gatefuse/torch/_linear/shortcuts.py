"""What the short cuts for the usual layers share.

At a few hundred tokens, a layer's time is that of its Python. A short cut runs the kernels that
`steps` would, in the same order, for calls with no bias and the default options. It refuses
nothing: what it does not take goes the general way.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gatefuse import _native
from gatefuse._framework import options_of
from gatefuse._spec import Spec
from gatefuse.torch._linear import operators
from gatefuse.torch._linear.named import Settings
from gatefuse.torch._linear.operands import PREACT, Mode, Operands
from gatefuse.torch._linear.path import AUTO
from gatefuse.torch._tensors import TORCH

MODE = Mode(PREACT, AUTO, 0, 0)

_SETTINGS = Settings(*MODE.route)[1:]


def is_dense(tensor: Tensor, dtype: torch.dtype, device: int) -> bool:
    return (
        tensor.dtype is dtype
        and tensor.get_device() == device
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.is_contiguous()
    )


def fuse(backward: bool, spec: Spec, like: Tensor, **tensors: Tensor | None) -> str:
    """Runs our kernel if there is one that is faster, or else returns the reason."""
    describe = TORCH.describe
    views = {name: describe(x, name, False, True) for name, x in tensors.items() if x is not None}
    arguments: Any = {}, options_of(spec), _SETTINGS, TORCH.context(like.get_device()), True, False
    ran, _, _, workspace_bytes, reason = _native.linear(backward, views, *arguments)
    if not ran and not reason:
        workspace = like.new_empty(workspace_bytes, dtype=torch.uint8)
        views["workspace"] = describe(workspace, "workspace", True, True)
        _native.linear(backward, views, *arguments)
    return reason


def general_gradients(
    spec: Spec, operands: Operands, dy: Tensor, preact: Tensor, needs: Mapping[str, bool]
) -> list[Tensor | None]:
    """In the order of `needs`. This is for a pass that is traced, as by compiled autograd."""
    wanted = [needs.get(name, False) for name in Operands._fields]
    found = iter(operators.backward(dy, [preact], list(operands), wanted, list(MODE), *spec))
    gradients = {name: next(found) for name in Operands._fields if needs.get(name)}
    return [gradients.get(name) for name in needs]
