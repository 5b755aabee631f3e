"""Casts a layer's operands for autocast, runs its operators, and tells autograd.

Eager code, modes and compilers all run `_run`. To a compiler it is one operator, which an exported
program holds whole, and so can still be trained. Here the `operands` end in any tables.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.fx.traceback import get_current_meta
from torch.overrides import has_torch_function

from gatefuse.torch import _ops
from gatefuse.torch._autograd import bare_apply, refuse_second_derivative
from gatefuse.torch._dispatch import check_tensors
from gatefuse.torch._linear import autocast, errors, operators, tables
from gatefuse.torch._linear.operators import COUNT, INPUT, NOTHING, PREACT, TRANSPOSED, Operands

_CAST = Operands._fields.index("row_scale")  # autocast casts the operands before this one
_MOST_DECODED = 384  # tokens; kMostDecodedRows of the library
# Without the Python frame around each.
_forward, _backward = operators.forward._op, operators.backward._op

# Asking the engine whether autograd.grad wants a leaf's gradient takes as long as launching two
# GEMMs. So while a program makes us ask, its leaves go in as views, of which it can tell at once.
_views_leaves = False


@functools.cache
def _slots(needs: tuple[bool, ...], save: int, present: Any) -> tuple[list[int], list[int]]:
    """The operands that need a gradient, and those that none reads, as docs/c-api.md lists them."""
    x, w_gate, w_up, w_down, gate_bias, up_bias, _, row_scale, top_k_weights = needs[:9]
    roles = [role for role, each in zip(tables.roles(present), needs[COUNT:], strict=False) if each]
    passes = x or w_gate or w_up or gate_bias or up_bias or row_scale or top_k_weights
    passes |= any(projection < 2 for projection, _ in roles)
    again = save == INPUT and (passes or w_down or (2, tables.A) in roles or (2, tables.B) in roles)
    reads_x = w_gate or w_up or (0, tables.A) in roles or (1, tables.A) in roles
    read = again or reads_x, again or x, again or x, passes, again, again, top_k_weights
    needed = [slot for slot, each in enumerate(needs) if each]
    return needed, [slot for slot, each in enumerate(read) if not each]


def _wanted_slots(ctx: Any) -> Any:
    global _views_leaves
    if torch.autograd._is_checkpoint_valid():  # a plain backward(), which wants all
        _views_leaves = False
        return ctx.needed
    slots, nodes = [], [node for node, _ in ctx.next_functions if node is not None]
    for slot, node in zip(ctx.needed, nodes, strict=True):
        try:
            if not torch._C._will_engine_execute_node(node):
                continue
        except RuntimeError:  # its answer for a leaf that autograd.grad wants
            _views_leaves = True
        slots.append(slot)
    return slots


def _may_overwrite(ctx: Any, preact: Tensor) -> bool:
    """Whether nobody will read gate and up after this node has, and nothing records the call."""
    if type(preact) is not Tensor or torch._C._len_torch_dispatch_stack():
        return False
    # A hook may keep the tensor, or give it to another layer too. Checkpointing's does neither.
    hook = ctx._raw_saved_tensors[ctx.count].unpack_hook
    if hook is not None and getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return False
    return not torch._C._autograd._get_current_graph_task_keep_graph()


class _Layer(torch.autograd.Function):
    """Returns y, or if the down GEMM is still to come a stand-in for it. It fills `results`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *kept, (save, settings, whole, results, ctx.may_overwrite) = arguments
        results += _forward(*kept[:COUNT], save, settings, kept[COUNT:], whole)
        x, w_down = kept[0], kept[3]
        ctx.options, ctx.unread, ctx.count = (save, settings), [], len(kept)
        present = tables.presence(settings) if len(kept) > COUNT else ()
        ctx.needed, unread = _slots(ctx.needs_input_grad, save, present)
        for slot in unread:
            if (tensor := kept[slot]) is not None and tensor.dtype is not torch.uint8:  # quantized
                ctx.unread.append((slot, tensor.shape, tensor.dtype))
                kept[slot] = None
        kept[9] = None  # the saved routing has what was needed of top_k_index
        ctx.save_for_backward(*kept, *results[1:])
        if whole:
            return results[0]
        shape = *x.shape[:-1], w_down.shape[-1 if settings[TRANSPOSED] else -2]
        return x.new_empty_strided(shape, (0,) * len(shape))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if torch.is_grad_enabled():  # create_graph
            refuse_second_derivative(ctx)
        tensors, eager = list(ctx.saved_tensors), not is_compiling()
        for slot, shape, dtype in ctx.unread:
            tensors[slot] = dy.new_empty_strided(shape, (0,) * len(shape), dtype=dtype)
        slots = _wanted_slots(ctx) if eager else ctx.needed
        count = ctx.count
        saved, wanted = tensors[count:], sum([1 << slot for slot in slots])
        overwrite = eager and ctx.may_overwrite and _may_overwrite(ctx, saved[0])
        try:
            found = _backward(
                *tensors[:COUNT], *ctx.options, tensors[COUNT:count], dy, saved, wanted, overwrite
            )
        except RuntimeError as error:
            raise errors.translate(error, {}) from None
        if overwrite:
            torch._C._increment_version(saved[:1])
        gradients: list[Any] = [None] * (count + 1)
        for slot, gradient in zip(slots, found, strict=True):
            gradients[slot] = gradient
        return tuple(gradients)


class _Down(torch.autograd.Function):
    """Makes y, and hands its gradient to the stand-in."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, arguments: Sequence[Any]) -> Any:
        return operators.down(*arguments)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return dy, None


_apply_layer, _apply_down = bare_apply(_Layer), bare_apply(_Down)


def _train(operands: Sequence[Any], save: int, settings: Any, with_preact: bool) -> list[Tensor]:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("gatefuse does not work under torch.func.grad. Use backward().")
    # Checkpointing recomputes until the last tensor is saved, or when compiled what is used. Both
    # can leave out a down GEMM that comes afterwards, as an operator of its own.
    traced = torch._C._len_torch_dispatch_stack()
    checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(True) or (
        traced and "recompute" in get_current_meta()
    )
    whole = operands[3] is None or not checkpointed
    if _views_leaves and not checkpointed and not traced:
        operands = [
            x[...] if x is not None and x.requires_grad and x.is_leaf else x for x in operands
        ]
    results: list[Tensor] = []
    may_overwrite = save == PREACT and not with_preact
    y = _apply_layer(*operands, (save, settings, whole, results, may_overwrite))
    if not whole:
        y = _apply_down(y, (*operands[:COUNT], save, settings, operands[COUNT:], results))
    return [y, *results[1:]]


def _gains_by_chunks(operands: Sequence[Any], settings: Any) -> bool:
    """With INPUT a dense layer works in chunks, which is of use in inference too. But only a layer
    that saves NOTHING decodes."""
    given = Operands(*operands[:COUNT])
    if settings[operators.CHUNK_TOKENS] or not isinstance(given.x, Tensor):
        return True
    tokens = math.prod(given.x.shape[:-1])
    is_dense = given.top_k_index is None and given.row_offsets is None
    return is_dense and (type(tokens) is not int or tokens > _MOST_DECODED)


def _run(operands: Sequence[Any], save: int, settings: Any, with_preact: bool) -> Any:
    if torch._C._is_any_autocast_enabled():
        operands = *autocast.cast(*operands[:_CAST]), *operands[_CAST:]
    if forward_ad._current_level >= 0:
        check_tensors(**Operands(*operands[:COUNT])._asdict())
        for table in operands[COUNT:]:
            check_tensors(adapter=table)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*operands):
        results = _train(operands, save, settings, with_preact)
    else:
        if not (with_preact or (save == INPUT and _gains_by_chunks(operands, settings))):
            save = NOTHING
        results = _forward(*operands[:COUNT], save, settings, operands[COUNT:], True)
    if with_preact:
        return results[0], results[1].view(*results[0].shape[:-1], results[1].shape[1])
    return results[0]


def _define(name: str, returns: str, with_preact: bool) -> Any:
    def composite(*arguments: Any) -> Any:
        save, settings, *given = arguments[COUNT:]
        operands = *arguments[:COUNT], *[x for x in given if x is not None]
        return _run(operands, save, settings, with_preact)

    # vmap cannot loop over an operator that takes a list.
    optional = "".join(f", Tensor? table{index}=None" for index in range(tables.MOST))
    schema = f"{name}({operators.SCHEMA}{optional}) -> {returns}"
    return _ops.define(schema, composite, None, ["CompositeImplicitAutograd"])


_mlp = _define("mlp", "Tensor", False)
_mlp_with_preact = _define("mlp_with_preact", "(Tensor, Tensor)", True)


def run(operands: Sequence[Any], save: int, settings: Any, with_preact: bool) -> Any:
    """Tracers, vmap and function modes should see one call and no more."""
    if (
        is_compiling()
        or has_torch_function(operands)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        operator = _mlp_with_preact if with_preact else _mlp
        return operator(*operands[:COUNT], save, settings, *operands[COUNT:])
    return _run(operands, save, settings, with_preact)
