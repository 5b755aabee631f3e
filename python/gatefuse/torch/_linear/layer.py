"""A differentiable layer: the gated projection, and perhaps the down projection after it.

Each direction is one operator, so that torch.compile keeps exactly what `save` says, and never
specializes on the number of tokens.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatefuse._quant import ceil_div
from gatefuse._spec import Spec
from gatefuse.torch import _ops
from gatefuse.torch._autograd import refuse_second_derivative
from gatefuse.torch._dispatch import is_direct, needs_gradient
from gatefuse.torch._linear import fp8_steps, halves, steps
from gatefuse.torch._linear.operands import FP8, INPUT, NOTHING, PREACT, Mode, Operands


def _forward(tensors: Sequence[Any], mode: Sequence[int], *spec: Any) -> list[Tensor]:
    chosen = Mode(*mode)
    with torch.no_grad(), torch._C._DisableAutocast():
        return (fp8_steps.forward if chosen.fp8 else steps.forward)(
            Spec(*spec), Operands(*tensors), chosen
        )


def _fake_forward(tensors: Sequence[Any], mode: Sequence[int], *given: Any) -> list[Tensor]:
    operands, spec, keep = Operands(*tensors), Spec(*given), Mode(*mode).keep
    x = operands.x
    width = (
        halves.width_of(spec, operands.w_gate)
        if operands.w_down is None
        else operands.w_down.shape[-2]
    )
    rows = x.shape[:-1] if operands.order is None else operands.order.shape
    results = [x.new_empty((*x.shape[:-1], width))]
    if Mode(*mode).fp8:
        rows = torch.Size([ceil_div(math.prod(rows), fp8_steps.BLOCK) * fp8_steps.BLOCK])
    saved = halves.preact_width(spec, operands.w_gate)
    if keep == PREACT:
        results.append(x.new_empty((*rows, saved)))
    elif keep == FP8:
        results.append(x.new_empty((*rows, saved), dtype=torch.uint8))
        results.append(
            x.new_empty((math.prod(rows), ceil_div(saved, fp8_steps.BLOCK)), dtype=torch.float32)
        )
    return results


def _backward(
    dy: Tensor,
    kept: Sequence[Tensor],
    tensors: Sequence[Any],
    needs: Sequence[bool],
    mode: Sequence[int],
    *spec: Any,
    overwrite: bool = False,
) -> list[Tensor]:
    """Returns the gradients that are needed, in order."""
    chosen, operands = Mode(*mode), Operands(*tensors)
    wanted = {name for name, needed in zip(Operands._fields, needs, strict=True) if needed}
    arguments = Spec(*spec), operands, chosen, dy.contiguous(), kept, wanted
    with torch.no_grad(), torch._C._DisableAutocast():
        found = (
            fp8_steps.backward(*arguments) if chosen.fp8 else steps.backward(*arguments, overwrite)
        )
    return [
        found[name].to(getattr(operands, name).dtype) for name in Operands._fields if name in wanted
    ]


def _fake_backward(
    dy: Tensor, kept: Any, tensors: Sequence[Any], needs: Sequence[bool], *_: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, needed in zip(tensors, needs, strict=True) if needed]


def _dense_backward(*arguments: Any) -> list[Tensor]:
    """As the fake rule promises, which an eager call has no need of."""
    gradients = [x.contiguous() for x in _backward(*arguments)]
    return [x.clone() if x.storage_offset() or x._is_view() else x for x in gradients]


_forward_operator = _ops.define(
    f"layer(Tensor?[] tensors, int[] mode, {_ops.SPEC}) -> Tensor[]", _forward, _fake_forward
)
_backward_operator = _ops.define(
    "layer_backward(Tensor dy, Tensor[] kept, Tensor?[] tensors, bool[] needs, int[] mode, "
    f"{_ops.SPEC}) -> Tensor[]",
    _dense_backward,
    _fake_backward,
)


def _run(spec: Spec, mode: Mode, tensors: Sequence[Any]) -> list[Tensor]:
    run = _forward if is_direct(*tensors) else _forward_operator
    results: list[Tensor] = run(list(tensors), list(mode), *spec)
    return results


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, mode: Mode, *tensors: Any) -> Any:
        y, *kept = _run(spec, mode, tensors)
        ctx.spec, ctx.mode = spec, mode
        ctx.owns_kept = is_direct(*tensors) and not mode.returns_preact
        ctx.save_for_backward(*tensors, *kept)
        if not mode.returns_preact:
            return y
        ctx.mark_non_differentiable(kept[0])
        return y, kept[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *_: Any) -> Any:
        if torch.is_grad_enabled():  # create_graph
            refuse_second_derivative(ctx)
        saved, count = ctx.saved_tensors, len(Operands._fields)
        needs = list(ctx.needs_input_grad[2:])
        arguments: Any = (
            dy,
            list(saved[count:]),
            list(saved[:count]),
            needs,
            list(ctx.mode),
            *ctx.spec,
        )
        if is_direct(dy, *saved):
            # Unless the graph will run again, the gradients can take the place of gate and up.
            last_use = not torch._C._autograd._get_current_graph_task_keep_graph()
            found = iter(_backward(*arguments, overwrite=ctx.owns_kept and last_use))
        else:
            found = iter(_backward_operator(*arguments))
        return None, None, *(next(found) if needed else None for needed in needs)


def apply(spec: Spec, operands: Operands, mode: Mode) -> Any:
    """Returns y, and perhaps the preact."""
    if needs_gradient(*operands):
        return _Layer.apply(spec, mode, *operands)
    if mode.keep != INPUT and not mode.returns_preact:
        mode = Mode(NOTHING, *mode[1:])
    results = _run(spec, mode, operands)
    return tuple(results) if mode.returns_preact else results[0]
