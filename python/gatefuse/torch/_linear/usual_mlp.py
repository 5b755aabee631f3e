"""The MLP of most models, in as little Python as it takes.

At a few hundred tokens, a layer's time is that of its Python. This runs the kernels that `steps`
would, in the same order, for calls with no bias and the default options. It refuses nothing: what
it does not take goes the general way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gatefuse import _native
from gatefuse._framework import options_of
from gatefuse._spec import HALVES, SPLIT, Spec
from gatefuse.torch._autograd import refuse_second_derivative
from gatefuse.torch._dispatch import is_direct, needs_gradient
from gatefuse.torch._linear import layer, operators
from gatefuse.torch._linear.named import Settings
from gatefuse.torch._linear.operands import PREACT, Mode, Operands
from gatefuse.torch._linear.path import AUTO
from gatefuse.torch._tensors import TORCH

MODE = Mode(PREACT, AUTO, 0, 0)

_DTYPES = torch.bfloat16, torch.float16, torch.float32
_SETTINGS = Settings(*MODE.route)[1:]


def takes(spec: Spec, x: Any, w_gate: Any, w_up: Any, w_down: Any) -> bool:
    if x is None or w_gate is None or w_down is None or not is_direct(x, w_gate, w_up, w_down):
        return False
    if spec.layout not in (SPLIT, HALVES) or x.is_nested or x.ndim < 2 or w_down.ndim != 2:
        return False
    dtype, device = x.dtype, x.get_device()
    first_shape = w_down.shape[1] * (1 if spec.layout == SPLIT else 2), x.shape[-1]
    for w, shape in ((w_gate, first_shape), (w_up, first_shape), (w_down, w_down.shape)):
        if w is not None and not (
            w.dtype is dtype
            and w.get_device() == device
            and w.layout is torch.strided
            and w.is_contiguous()
            and w.shape == shape
        ):
            return False
    return dtype in _DTYPES and x.layout is torch.strided


def _fuse(backward: bool, spec: Spec, like: Tensor, tensors: dict[str, Tensor | None]) -> bool:
    """Runs our kernel, if there is one that is faster."""
    if not like.is_cuda:
        return False
    views = {name: TORCH.describe(x, name) for name, x in tensors.items() if x is not None}
    context = TORCH.context(like.get_device())
    arguments: Any = {}, options_of(spec), _SETTINGS, context, True, False
    ran, _, _, workspace_bytes, reason = _native.linear(backward, views, *arguments)
    if not ran and not reason:
        workspace = like.new_empty(workspace_bytes, dtype=torch.uint8)
        views["workspace"] = TORCH.describe(workspace, "workspace", True, True)
        _native.linear(backward, views, *arguments)
    return not reason


def _packed(spec: Spec) -> Spec:
    return Spec(spec.act, spec.params, HALVES, 0)


def _forward(
    spec: Spec, x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """Products with `out` are outside autocast, and y is then no view."""
    tokens, (outputs, width) = x.flatten(0, -2), w_down.shape
    count = tokens.shape[0]
    hidden = x.new_empty(count, width)
    preact = x.new_empty(count, 2 * width) if keep else None
    tensors = dict(x=tokens, w_gate=w_gate, w_up=w_up, y=hidden, preact=preact)
    if not _fuse(False, spec, x, tensors):
        both = x.new_empty(count, 2 * width) if preact is None else preact
        if w_up is None:
            torch.mm(tokens, w_gate.t(), out=both)
        else:
            gate, up = both.tensor_split(2, 1)
            torch.mm(tokens, w_gate.t(), out=gate)
            torch.mm(tokens, w_up.t(), out=up)
        TORCH.forward(_packed(spec), both, None, hidden, None)
    y = x.new_empty(*x.shape[:-1], outputs)
    torch.mm(hidden, w_down.t(), out=y.view(count, outputs))
    return y, preact


def _through_activation(
    spec: Spec, dy: Tensor, w_down: Tensor, preact: Tensor, dpreact: Tensor, hidden: Tensor | None
) -> None:
    if _fuse(True, spec, dy, dict(dy=dy, w=w_down, gate=preact, dgate=dpreact, y=hidden)):
        return
    inputs = dict(dy=torch.mm(dy, w_down), gate=preact)
    if hidden is None:
        TORCH.backward(spec, inputs["dy"], preact, None, dpreact, None)
    else:
        TORCH.run("backward", spec, inputs, dict(dgate=dpreact, y=hidden), {})


def _backward(ctx: Any, dy: Tensor, saved: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    x, w_gate, w_up, w_down, preact = saved
    needs_x, needs_gate, needs_up, needs_down, _ = ctx.needs_input_grad
    spec, dy = _packed(ctx.spec), dy.contiguous().flatten(0, -2)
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
        # Something traces this pass, as compiled autograd does.
        x, w_gate, w_up, w_down, preact = saved
        needs = dict(zip(("x", "w_gate", "w_up", "w_down"), ctx.needs_input_grad, strict=False))
        operands = Operands(x, w_gate, w_up, w_down=w_down)
        kept = [preact.view(*x.shape[:-1], preact.shape[1])]
        wanted = [needs.get(name, False) for name in Operands._fields]
        found = iter(operators.backward(dy, kept, list(operands), wanted, list(MODE), *ctx.spec))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


# Function.apply first spends microseconds on functorch's transforms, which is_direct has ruled out.
_apply: Callable[..., Tensor] = super(torch.autograd.Function, _Differentiable).apply


def run(spec: Spec, x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor) -> Tensor:
    if needs_gradient(x, w_gate, w_up, w_down):
        return _apply(x, w_gate, w_up, w_down, spec)
    return _forward(spec, x, w_gate, w_up, w_down, False)[0]
