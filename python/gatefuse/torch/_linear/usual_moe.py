"""The short cut for a layer of BF16 experts on Hopper."""

from typing import Any

import torch
from torch import Tensor

from gatefuse._spec import HALVES, Spec
from gatefuse.torch._autograd import bare_apply, refuse_second_derivative
from gatefuse.torch._dispatch import is_direct, needs_gradient
from gatefuse.torch._linear import layer, routing, shortcuts
from gatefuse.torch._linear.matmul import MOST_GROUPS, capability
from gatefuse.torch._linear.operands import Operands
from gatefuse.torch._tensors import DTYPES


def _are_aligned(w: Tensor, w_down: Tensor) -> bool:
    """Asked again in the backward pass, since a hook may give the weights back in another form."""
    dense = w.is_contiguous() and w_down.is_contiguous()
    return dense and (w.data_ptr() | w_down.data_ptr()) % 16 == 0


def takes(spec: Spec, *tensors: Any) -> bool:
    """Whether our kernels and PyTorch's grouped product are both sure to apply."""
    for each in tensors:
        if each is None:
            return False
    if spec.layout != HALVES or not is_direct(*tensors):
        return False
    x, w, w_down, index, weights = tensors
    device = x.get_device()
    dtypes = (torch.bfloat16,) * 3 + (torch.int64, weights.dtype)
    for each, dtype in zip(tensors, dtypes, strict=True):
        if not shortcuts.is_dense(each, dtype, device):
            return False
    if (x.ndim, w_down.ndim, index.ndim) != (2, 3, 2) or weights.dtype not in DTYPES:
        return False
    (tokens, depth), (experts, outputs, width) = x.shape, w_down.shape
    return (
        w.shape == (experts, 2 * width, depth)
        and weights.shape == index.shape == (tokens, index.shape[1])
        and min(index.numel(), depth, outputs, width) > 0
        and 0 < experts <= MOST_GROUPS
        and (depth | outputs | width) % 8 == 0
        and _are_aligned(w, w_down)
        and capability(x) == 9
    )


def _fuse(backward: bool, spec: Spec, like: Tensor, **tensors: Tensor | None) -> None:
    if reason := shortcuts.fuse(backward, spec, like, **tensors):
        raise ValueError(f"the experts' product cannot run: {reason}")


def _forward(
    spec: Spec, x: Tensor, w: Tensor, w_down: Tensor, index: Tensor, weights: Tensor, keep: bool
) -> tuple[Any, ...]:
    """Returns y, and then what the backward pass needs beside the inputs."""
    experts, _, width = w_down.shape
    offsets, choices, order, places = routing.route(index, experts)
    scale, count = weights.take(choices), order.shape[0]
    hidden = x.new_empty(count, width)
    preact = x.new_empty(count, 2 * width) if keep else None
    tensors = dict(row_scale=scale, row_offsets=offsets, y=hidden, preact=preact)
    _fuse(False, spec, x, x=x.index_select(0, order), w_gate=w, **tensors)
    y = routing.combine(torch._grouped_mm(hidden, w_down.mT, offsets[1:]), places)
    return y, scale, offsets, order, places, preact


def _backward(ctx: Any, dy: Tensor, saved: tuple[Any, ...]) -> list[Tensor | None]:
    """Each tensor of rows is let go as soon as it can be."""
    x, w, w_down, scale, offsets, order, places, preact = saved
    needs_x, needs_w, needs_down, _, needs_weights, _ = ctx.needs_input_grad
    overwrite = layer.is_last_reader(ctx._raw_saved_tensors[-1])
    dpreact = preact if overwrite else torch.empty_like(preact)
    hidden = x.new_empty(order.shape[0], w_down.shape[2]) if needs_down else None
    dscale = torch.empty_like(scale) if needs_weights else None
    dy = dy.index_select(0, order)
    tensors = dict(row_scale=scale, row_offsets=offsets, dgate=dpreact, y=hidden, drow_scale=dscale)
    _fuse(True, ctx.spec, x, dy=dy, w=w_down, gate=preact, **tensors)
    if overwrite:
        torch.autograd.graph.increment_version(preact)

    # The first group is the rows before the first expert's.
    dw_down = None if hidden is None else torch._grouped_mm(dy.t(), hidden, offsets)[1:]
    del tensors, hidden, dy
    dx = routing.combine(torch._grouped_mm(dpreact, w, offsets[1:]), places) if needs_x else None
    dw = torch._grouped_mm(dpreact.t(), x.index_select(0, order), offsets)[1:] if needs_w else None
    return [dx, dw, dw_down, dscale]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        x, w, w_down, index, weights, ctx.spec = arguments
        y, *kept = _forward(ctx.spec, x, w, w_down, index, weights, True)
        ctx.save_for_backward(x, w, w_down, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if torch.is_grad_enabled():  # create_graph
            refuse_second_derivative(ctx)
        saved = ctx.saved_tensors
        x, w, w_down, scale, offsets, order, places, preact = saved
        needs = ctx.needs_input_grad
        wants_more_than_w_down = needs[0] or needs[1] or needs[4]
        if wants_more_than_w_down and is_direct(dy, *saved) and _are_aligned(w, w_down):
            with torch._C._DisableAutocast():
                *gradients, dscale = _backward(ctx, dy, saved)
        else:
            rows = dict(row_scale=scale, row_offsets=offsets, order=order, places=places)
            wanted = dict(x=needs[0], w_gate=needs[1], w_down=needs[2], row_scale=needs[4])
            *gradients, dscale = shortcuts.general_gradients(
                ctx.spec, Operands(x, w, w_down=w_down, **rows), dy, preact, wanted
            )
        return *gradients, None, None if dscale is None else dscale.take(places), None


_apply = bare_apply(_Differentiable)


def run(spec: Spec, x: Tensor, w: Tensor, w_down: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    with torch._C._DisableAutocast():
        if needs_gradient(x, w, w_down, weights):
            return _apply(x, w, w_down, index, weights, spec)
        y: Tensor = _forward(spec, x, w, w_down, index, weights, False)[0]
    return y
