"""The short cut for a dense MLP."""

from typing import Any

import torch
from torch import Tensor

from gatefuse._spec import HALVES, SPLIT, Spec
from gatefuse.torch._autograd import bare_apply, refuse_second_derivative
from gatefuse.torch._dispatch import is_direct, needs_gradient
from gatefuse.torch._linear import layer
from gatefuse.torch._linear.halves import preact_spec
from gatefuse.torch._linear.operands import Operands
from gatefuse.torch._linear.shortcuts import fuse, general_gradients, is_dense
from gatefuse.torch._tensors import DTYPES, TORCH


def takes(spec: Spec, x: Any, w_gate: Any, w_up: Any, w_down: Any) -> bool:
    if x is None or w_gate is None or w_down is None or not is_direct(x, w_gate, w_up, w_down):
        return False
    dtype, device = x.dtype, x.get_device()
    if dtype not in DTYPES or x.layout is not torch.strided or x.is_nested or x.ndim < 2:
        return False
    if not (
        is_dense(w_gate, dtype, device) and is_dense(w_down, dtype, device) and w_down.ndim == 2
    ):
        return False
    width, depth = w_down.shape[1], x.shape[-1]
    if spec.layout == SPLIT:
        return is_dense(w_up, dtype, device) and w_gate.shape == w_up.shape == (width, depth)
    return spec.layout == HALVES and w_gate.shape == (2 * width, depth)


def _forward(
    spec: Spec, x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """gate and up have the leading axes of x. Autocast finds nothing left to cast."""
    rows, width = x.shape[:-1], w_down.shape[1]
    hidden = x.new_empty(*rows, width)
    preact = x.new_empty(*rows, 2 * width) if keep else None
    if x.is_cpu or fuse(False, spec, x, x=x, w_gate=w_gate, w_up=w_up, y=hidden, preact=preact):
        both = x.new_empty(*rows, 2 * width) if preact is None else preact
        tokens, out = x.flatten(0, -2), both.flatten(0, -2)
        if w_up is None:
            torch.mm(tokens, w_gate.t(), out=out)
        else:
            gate, up = out.tensor_split(2, 1)
            torch.mm(tokens, w_gate.t(), out=gate)
            torch.mm(tokens, w_up.t(), out=up)
        TORCH.forward(preact_spec(spec), both, None, hidden, None)
    y = torch.nn.functional.linear(hidden, w_down)
    # Autograd would refuse `y += residual` on a view that was made in here.
    return y.detach() if keep and y._is_view() else y, preact


def _through_activation(
    spec: Spec, dy: Tensor, w_down: Tensor, preact: Tensor, dpreact: Tensor, hidden: Tensor | None
) -> None:
    if dy.is_cuda and not fuse(
        True, spec, dy, dy=dy, w=w_down, gate=preact, dgate=dpreact, y=hidden
    ):
        return
    inputs = dict(dy=torch.mm(dy, w_down), gate=preact)
    if hidden is None:
        TORCH.backward(spec, inputs["dy"], preact, None, dpreact, None)
    else:
        TORCH.run("backward", spec, inputs, dict(dgate=dpreact, y=hidden), {})


def _backward(ctx: Any, dy: Tensor, saved: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    x, w_gate, w_up, w_down, preact = saved
    needs_x, needs_gate, needs_up, needs_down, _ = ctx.needs_input_grad
    spec, dy, preact = preact_spec(ctx.spec), dy.contiguous().flatten(0, -2), preact.flatten(0, -2)
    if not (needs_x or needs_gate or needs_up):
        return None, None, None, dy.t().mm(TORCH.forward(spec, preact, None, None, None)), None

    overwrite = layer.is_last_reader(ctx._raw_saved_tensors[-1])
    dpreact = preact if overwrite else torch.empty_like(preact)
    hidden = dy.new_empty(dy.shape[0], w_down.shape[1]) if needs_down else None
    _through_activation(spec, dy, w_down, preact, dpreact, hidden)
    if overwrite:
        torch.autograd.graph.increment_version(preact)
    dw_down = None if hidden is None else dy.t().mm(hidden)
    del hidden

    dgate, dup = (dpreact, dpreact) if w_up is None else dpreact.tensor_split(2, 1)
    dx = None
    if needs_x:
        dx = dgate.mm(w_gate)
        dx = (dx if w_up is None else dx.addmm_(dup, w_up)).view(x.shape)
    tokens = x.flatten(0, -2)
    dw_gate = dgate.t().mm(tokens) if needs_gate else None
    return dx, dw_gate, dup.t().mm(tokens) if needs_up else None, dw_down, None


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w_gate: Tensor, w_up: Any, w_down: Tensor, spec: Spec) -> Any:
        y, preact = _forward(spec, x, w_gate, w_up, w_down, True)
        ctx.spec = spec
        ctx.save_for_backward(x, w_gate, w_up, w_down, preact)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if torch.is_grad_enabled():  # create_graph
            refuse_second_derivative(ctx)
        saved = ctx.saved_tensors
        if is_direct(dy, *saved):
            with torch._C._DisableAutocast():
                return _backward(ctx, dy, saved)
        x, w_gate, w_up, w_down, preact = saved
        needs = dict(zip(("x", "w_gate", "w_up", "w_down"), ctx.needs_input_grad, strict=False))
        operands = Operands(x, w_gate, w_up, w_down=w_down)
        return *general_gradients(ctx.spec, operands, dy, preact, needs), None


_apply = bare_apply(_Differentiable)


def run(spec: Spec, x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor) -> Tensor:
    if needs_gradient(x, w_gate, w_up, w_down):
        return _apply(x, w_gate, w_up, w_down, spec)
    return _forward(spec, x, w_gate, w_up, w_down, False)[0]
