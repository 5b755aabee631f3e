"""A differentiable layer: the gated projection, and perhaps the down projection after it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatefuse._spec import HALVES, PAIRS, SWAPPED, Spec
from gatefuse.torch import _onnx
from gatefuse.torch._autograd import refuse_second_derivative
from gatefuse.torch._dispatch import has_dtensor, is_direct, needs_gradient
from gatefuse.torch._linear import operators
from gatefuse.torch._linear.operands import FP8, INPUT, NOTHING, PREACT, Mode, Operands
from gatefuse.torch._linear.operators import KEPT, OPERANDS
from gatefuse.torch._linear.path import FUSED


def _run(spec: Spec, operands: Operands, mode: Mode) -> Sequence[Tensor]:
    """Returns y and what is kept."""
    results: Sequence[Tensor]
    if not is_direct(*operands):
        results = operators.forward(*operands, list(mode), *spec)
    elif needs_gradient(*operands):
        results = _DirectLayer.apply(*operands, spec, mode)
    else:
        results = operators.run_forward(spec, operands, mode)
    return results[: 1 + KEPT.get(mode.keep, 0)]


def _save(ctx: Any, spec: Spec, operands: Operands, mode: Mode, kept: Sequence[Tensor]) -> None:
    ctx.spec, ctx.mode = spec, mode
    ctx.save_for_backward(*operands, *kept[: KEPT.get(mode.keep, 0)])
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)  # or autograd would fill a preact with zeros


def _gradients(ctx: Any, dy: Tensor | None, overwrite: bool) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # create_graph
        refuse_second_derivative(ctx)
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    saved, mode = ctx.saved_tensors, ctx.mode
    tensors, kept = saved[:OPERANDS], saved[OPERANDS:]
    if mode.keep == NOTHING:  # exported for inference, and trained after all
        mode = Mode(FP8 if mode.fp8 else PREACT, *mode[1:])
        kept = _run(ctx.spec, Operands(*tensors), mode)[1:]
    needs = list(ctx.needs_input_grad[:OPERANDS])
    arguments: Any = dy, list(kept), list(tensors), needs, list(mode), *ctx.spec
    if is_direct(dy, *saved):
        found = iter(operators.run_backward(*arguments, overwrite=overwrite))
    else:
        found = iter(operators.backward(*arguments))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


torch.library.register_autograd(
    operators.forward,
    lambda ctx, dy, *_: _gradients(ctx, dy, False),
    setup_context=lambda ctx, inputs, output: _save(ctx, *operators.parse(inputs), output[1:]),
)


def is_last_reader(saved: Any) -> bool:
    """Whether nobody will read this one of a node's raw saved tensors after the node has."""
    # A hook may keep the tensor, or give it to another layer too. Checkpointing's does neither.
    hook = saved.unpack_hook
    if hook is not None and getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return False
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def _may_overwrite(ctx: Any) -> bool:
    if ctx.mode.keep != PREACT or ctx.mode.returns_preact or torch.compiler.is_compiling():
        return False
    return is_last_reader(ctx._raw_saved_tensors[OPERANDS])


class _DirectLayer(torch.autograd.Function):
    """For calls that skip the dispatcher. Only these know who holds what they keep."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        operands, (spec, mode) = Operands(*arguments[:OPERANDS]), arguments[OPERANDS:]
        y, *kept = operators.run_forward(spec, operands, mode)
        _save(ctx, spec, operands, mode, kept)
        return y, *kept

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: Any) -> Any:
        return _gradients(ctx, dy, _may_overwrite(ctx))


def _keeps_own_layout(spec: Spec, operands: Operands, mode: Mode) -> bool:
    """Transposed weights fit no fused kernel, and PyTorch would copy their interleaved halves."""
    free = mode.keep == PREACT and mode.path != FUSED and not mode.returns_preact
    return free and spec.layout in (HALVES, SWAPPED, PAIRS) and operands.w_gate.stride(-1) != 1


def apply(spec: Spec, operands: Operands, mode: Mode) -> Any:
    """Returns y, and perhaps the preact."""
    if _onnx.is_exporting():
        _onnx.refuse(fp8=bool(mode.fp8), return_preact=bool(mode.returns_preact))
        return _onnx.layer(spec, operands)
    if has_dtensor(*operands):
        from gatefuse.torch import _sharding_rules

        _sharding_rules.refuse(return_preact=bool(mode.returns_preact))
        return _sharding_rules.layer(lambda shards: apply(spec, shards, mode), spec, operands)
    if mode.keep != INPUT and not mode.returns_preact and not needs_gradient(*operands):
        mode = Mode(NOTHING, *mode[1:])
    elif _keeps_own_layout(spec, operands, mode):
        # Decided only here, since a hook may give the weights back with other strides.
        mode = Mode(PREACT, mode.path, mode.kernel, mode.depth_slices, own_layout=1)
    results = _run(spec, operands, mode)
    return tuple(results) if mode.returns_preact else results[0]
