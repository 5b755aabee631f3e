"""The PyTorch API."""

from typing import Any

import torch
from torch import Tensor

from gatefuse import _spec
from gatefuse._activation import Activation
from gatefuse._framework import gradient_buffers
from gatefuse._spec import Layout, Spec
from gatefuse.torch import _ops
from gatefuse.torch._autograd import direct_glu
from gatefuse.torch._dispatch import check_tensors, is_direct, needs_gradient
from gatefuse.torch._tensors import TORCH


def _check_out(*tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise RuntimeError(
            "out is given and a tensor requires a gradient, but a call with out is not "
            "differentiable. Leave out out, or call under torch.no_grad()."
        )


def _forward(spec: Spec, gate: Tensor, up: Tensor | None, out: Tensor | None, dtype: Any) -> Tensor:
    direct = gate is not None and is_direct(gate, up, out)
    if not direct:
        check_tensors(gate=gate, up=up, out=out)
        dtype = None if dtype is None else TORCH.dtype(dtype, "out_dtype")
    if out is not None:
        _check_out(gate, up, out)
        (_ops.run_forward_out if direct else _ops.forward_out)(out, gate, up, dtype, *spec)
        return out
    if not direct:
        y: Tensor = _ops.forward(gate, up, dtype, *spec)
        return y
    if needs_gradient(gate, up):
        return direct_glu(gate, up, dtype, spec)
    return TORCH.forward(spec, gate, up, None, dtype)


def _backward(spec: Spec, dy: Tensor, gate: Tensor, up: Tensor | None, out: Any, dtype: Any) -> Any:
    dgate, dup = gradient_buffers(out, up is not None)
    tensors = (dgate, dup, dy, gate, up)
    direct = dy is not None and gate is not None and is_direct(*tensors)
    if not direct:
        check_tensors(dy=dy, gate=gate, up=up, dgate=dgate, dup=dup)
        dtype = None if dtype is None else TORCH.dtype(dtype, "out_dtype")
    if out is not None:
        _check_out(*tensors)
        (_ops.run_backward_out if direct else _ops.backward_out)(*tensors, dtype, *spec)
        return dgate if up is None else (dgate, dup)
    run = _ops.run_backward if direct and not needs_gradient(*tensors) else _ops.backward
    gradients = run(dy, gate, up, dtype, *spec)
    return gradients[0] if up is None else tuple(gradients)


def glu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    act: str | Activation,
    layout: Layout | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns y = f(gate) * v(up). Differentiable, unless `out` is given.

    Without `up`, the last axis of `gate` holds both, as `layout` says: "halves" (the default, gate
    first), "swapped", "pairs", or alternating blocks of that many elements.

    y has the inputs' dtype, or float32 if they differ, unless `out` or `out_dtype` gives another.
    `out` may be exactly the memory of gate or of up.
    """
    return _forward(_spec.gated(act, layout, up is not None), gate, up, out, out_dtype)


def glu_backward(
    dy: Tensor,
    gate: Tensor,
    up: Tensor | None = None,
    *,
    act: str | Activation,
    layout: Layout | None = None,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Returns the gradients of `glu`: (dgate, dup), or one tensor in a packed input's layout.

    `out` has the same form, and may be exactly the memory of the inputs.
    """
    return _backward(_spec.gated(act, layout, up is not None), dy, gate, up, out, out_dtype)


def activate(
    x: Tensor,
    *,
    act: str | Activation,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns the ungated y = f(x). Differentiable, unless `out` is given."""
    return _forward(_spec.ungated(act), x, None, out, out_dtype)


def activate_backward(
    dy: Tensor,
    x: Tensor,
    *,
    act: str | Activation,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Returns the gradient of `activate`, dy * f'(x)."""
    return _backward(_spec.ungated(act), dy, x, None, out, out_dtype)
