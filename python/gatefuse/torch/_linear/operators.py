"""Each direction of a layer as one operator.

So torch.compile keeps exactly what `save` says, and never specializes on the number of tokens.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatefuse._quant import ceil_div
from gatefuse._spec import Spec
from gatefuse.torch import _ops
from gatefuse.torch._linear import fp8_steps, halves, steps
from gatefuse.torch._linear.fp8_matrix import BLOCK
from gatefuse.torch._linear.operands import FP8, PREACT, Mode, Operands

OPERANDS = len(Operands._fields)
# How many tensors the forward pass returns beside y.
KEPT = {PREACT: 1, FP8: 2}


def run_forward(spec: Spec, operands: Operands, mode: Mode) -> list[Tensor]:
    """Returns y and what is kept."""
    with torch.no_grad(), torch._C._DisableAutocast():
        y, *kept = (fp8_steps.forward if mode.fp8 else steps.forward)(spec, operands, mode)
    # Autograd would refuse `y += residual` on a view that was made in here.
    return [y.detach() if y._is_view() else y, *kept]


def parse(arguments: Sequence[Any]) -> tuple[Spec, Operands, Mode]:
    """The forward operator's arguments."""
    mode, *spec = arguments[OPERANDS:]
    return Spec(*spec), Operands(*arguments[:OPERANDS]), Mode(*mode)


def _three(results: list[Tensor]) -> tuple[Tensor, ...]:
    return *results, *(results[0].new_empty(0) for _ in range(3 - len(results)))


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    return _three(run_forward(*parse(arguments)))


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    spec, operands, mode = parse(arguments)
    x = operands.x
    width = (
        halves.width_of(spec, operands.w_gate)
        if operands.w_down is None
        else operands.w_down.shape[-2]
    )
    rows = x.shape[:-1] if operands.order is None else operands.order.shape
    results = [x.new_empty((*x.shape[:-1], width))]
    if mode.fp8:
        rows = torch.Size([ceil_div(math.prod(rows), BLOCK) * BLOCK])
    saved = halves.preact_width(spec, operands.w_gate)
    if mode.keep == PREACT:
        results.append(x.new_empty((*rows, saved)))
    elif mode.keep == FP8:
        results.append(x.new_empty((*rows, saved), dtype=torch.uint8))
        results.append(x.new_empty((math.prod(rows), ceil_div(saved, BLOCK)), dtype=torch.float32))
    return _three(results)


def run_backward(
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
    gradients = [x.contiguous() for x in run_backward(*arguments)]
    return [x.clone() if x.storage_offset() or x._is_view() else x for x in gradients]


# No lists of tensors here: autograd does not look into one that holds None.
_TENSORS = ", ".join(f"Tensor? {name}" for name in Operands._fields)
forward = _ops.define(
    f"layer({_TENSORS}, int[] mode, {_ops.SPEC}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
backward = _ops.define(
    "layer_backward(Tensor dy, Tensor[] kept, Tensor?[] tensors, bool[] needs, int[] mode, "
    f"{_ops.SPEC}) -> Tensor[]",
    _dense_backward,
    _fake_backward,
)
