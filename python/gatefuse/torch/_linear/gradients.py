"""Turns the gradients of gate and of up into those of the tensors that a model holds."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gatefuse.torch._linear import halves
from gatefuse.torch._linear.operands import Operands

Gradients = dict[str, Tensor]

# Their gradients need none of gate and up.
AFTER_ACTIVATION = {"w_down", "down_bias"}


def _join(parts: Sequence[halves.Part], pieces: Sequence[Tensor], axis: int) -> list[Tensor]:
    """The pieces, as the one or two tensors that the parts were cut from. `axis` is -1 or -2."""
    if len(parts) == 1 or parts[1].tensor == 1:
        return list(pieces)
    shape = list(pieces[0].shape)
    shape[axis] *= 2
    whole = pieces[0].new_empty(shape)
    for part, piece in zip(parts, pieces, strict=True):
        whole.transpose(axis, -1)[..., part.rows] = piece.transpose(axis, -1)
    return [whole]


def weight_gradients(
    parts: Sequence[halves.Part], wanted: set[str], gradient_of: Callable[[halves.Part], Tensor]
) -> Gradients:
    """Those of w_gate and w_up. A frozen one costs nothing."""
    gradients = {}
    for tensor, name in enumerate(("w_gate", "w_up")):
        own = [part for part in parts if part.tensor == tensor]
        if name in wanted:
            (gradients[name],) = _join(own, [gradient_of(part) for part in own], -2)
    return gradients


def further_results(operands: Operands, wanted: set[str]) -> list[Any]:
    """What the activation's backward pass should also give."""
    biases = [getattr(operands, name) for name in ("gate_bias", "up_bias") if name in wanted]
    per_expert = any(bias.ndim == 2 for bias in biases)
    also = ["expert_dbias" if per_expert else "dbias"] * bool(biases)
    return also + ["drow_scale"] * ("row_scale" in wanted) + ["y"] * ("w_down" in wanted)


def bias_gradients(
    operands: Operands, parts: Sequence[halves.Part], sums: Tensor | None
) -> Gradients:
    if sums is None:
        return {}
    joined = _join(parts, [sums[..., part.columns] for part in parts], -1)
    return {
        name: gradient if gradient.ndim == bias.ndim else gradient.sum(0)
        for name, bias, gradient in zip(
            ("gate_bias", "up_bias"), operands[3:5], joined, strict=False
        )
        if bias is not None
    }
