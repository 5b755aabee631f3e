"""Checks a product's arguments, so that every path refuses the same calls in the same words."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatefuse import _spec
from gatefuse._activation import DEFINITIONS, Activation
from gatefuse._call import LiveRows
from gatefuse._spec import BLOCKS, SPLIT, UNGATED, Layout, Spec
from gatefuse.torch._dispatch import check_tensors
from gatefuse.torch._fused import Quantized
from gatefuse.torch._linear import halves
from gatefuse.torch._tensors import DTYPES, TORCH

_OR_AUTOCAST = "Convert it, or use torch.autocast."


def gated_weights(act: str | Activation, layout: Layout | None, has_up: bool) -> Spec:
    spec = _spec.gated(act, layout, has_up)
    if spec.layout == BLOCKS:
        raise ValueError(
            f"layout is {layout}; that of weights must be 'halves', 'swapped' or 'pairs'."
        )
    return spec


def ungated(act: str | Activation) -> Spec:
    spec = _spec.ungated(act)
    if DEFINITIONS[spec.act].up_formula:
        raise ValueError(
            f"{spec.act} has no ungated form, since it also transforms up. Use it gated."
        )
    return spec


def autocast(x: Any, *others: Any) -> list[Any]:
    """Casts as torch.nn.functional.linear would."""
    if not isinstance(x, Tensor) or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return [x, *others]
    dtype = torch.get_autocast_dtype(x.device.type)
    return [t.to(dtype) if isinstance(t, Tensor) and t.dtype in DTYPES else t for t in (x, *others)]


def tensors(required: Sequence[str], **given: Any) -> None:
    """All are floats on one device. The `required` ones are the operands."""
    for name in required:
        if given[name] is None:
            raise TypeError(f"{name} is None; it must be a torch.Tensor.")
        # Its shape is that of the values, but its bytes are the transpose, which only w can use.
        if name != "w" and isinstance(given[name], Quantized) and given[name]._transposed:
            raise ValueError(f"{name} is the columnwise of a Quantized. Pass the row-wise one.")
    plain = {
        name: x for name, x in given.items() if not (name in required and isinstance(x, Quantized))
    }
    check_tensors(**plain)
    for name, x in plain.items():
        if x is not None and name not in ("row_counts", "row_offsets"):
            TORCH.dtype(x.dtype, name)


def same_dtype(dtype: torch.dtype, reference: str, remedy: str, **given: Any) -> None:
    for name, x in given.items():
        if isinstance(x, Tensor) and x.dtype != dtype:
            raise TypeError(
                f"{name} has the dtype {x.dtype} but {reference} has {dtype}; a product takes one. "
                + remedy
            )


def shape(x: Any, name: str, rule: str, *allowed: Sequence[int]) -> None:
    if x is not None and not any(list(x.shape) == list(each) for each in allowed):
        choices = " or ".join(str(list(each)) for each in allowed)
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be {choices}: {rule}.")


def stack_of(x: Any, name: str, rows: LiveRows) -> list[int]:
    """Checks x against the live rows. Returns the axes that weights have before their matrix."""
    if len(x.shape) == 0:
        raise ValueError(f"{name} has no axis; its last one must be the product's depth.")
    if rows.counts is not None and rows.offsets is not None:
        raise ValueError("row_counts and row_offsets are both given; pass one.")
    experts = rows.experts()
    if experts is None:
        return []
    label, given = (
        ("row_offsets", rows.offsets) if rows.counts is None else ("row_counts", rows.counts)
    )
    if given.dtype != torch.int32 or given.ndim != 1 or experts < 1:
        raise ValueError(
            f"{label} is {given.dtype} of shape {list(given.shape)}; it must be int32, with an "
            "entry for each expert, and for row_offsets one more."
        )
    if rows.counts is not None and (len(x.shape) != 3 or x.shape[0] != experts):
        raise ValueError(
            f"{name} has shape {list(x.shape)}; with {experts} row_counts it must be "
            f"[{experts}, capacity, depth]. For rows that follow each other, pass row_offsets."
        )
    return [experts]


def matrix(w: Any, name: str, stack: list[int], form: str) -> None:
    if len(w.shape) != len(stack) + 2 or list(w.shape[:-2]) != stack:
        experts = "".join(f"{count}, " for count in stack)
        raise ValueError(
            f"{name} has shape {list(w.shape)}; it must be [{experts}{form}]. "
            "A matrix for each expert goes with row_counts or row_offsets."
        )


def row_scale(scale: Tensor | None, x: Any) -> None:
    shape(scale, "row_scale", "one value for each row", x.shape[:-1], [*x.shape[:-1], 1])


def projection(
    spec: Spec,
    x: Any,
    w_gate: Any,
    w_up: Any,
    biases: Sequence[Any],
    stack: list[int],
    name: str = "w_gate",
) -> int:
    """The first layer's weights and biases. Returns the width."""
    name = "w" if spec.layout == UNGATED else name
    same_dtype(x.dtype, "x", _OR_AUTOCAST, **{name: w_gate, "w_up": w_up})
    matrix(w_gate, name, stack, "width, depth")
    rows = w_gate.shape[-2]
    shape(w_gate, name, "its last axis is that of x", [*stack, rows, x.shape[-1]])
    shape(w_up, "w_up", "that of w_gate", w_gate.shape)
    if spec.layout not in (SPLIT, UNGATED) and rows % 2 != 0:
        raise ValueError(
            f"{name} has shape {list(w_gate.shape)}; its rows hold both gate and up, "
            "so their number must be even."
        )
    for bias in biases:
        shape(bias, "bias", "one value for each row of its weights", [rows], [*stack, rows])
    return halves.width_of(spec, w_gate)


def down_projection(
    x: Tensor, w_down: Tensor, bias: Tensor | None, width: int, stack: list[int]
) -> None:
    same_dtype(x.dtype, "x", _OR_AUTOCAST, w_down=w_down)
    matrix(w_down, "w_down", stack, "outputs, width")
    shape(w_down, "w_down", "a column for each gate", [*w_down.shape[:-1], width])
    shape(bias, "down_bias", "one value for each row of w_down", w_down.shape[:-1])
