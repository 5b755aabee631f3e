"""A dense MLP whose six products all take FP8: 1 x 128 blocks of activations, 128 x 128 of weights.

Scales come from the data in the same pass, so there is no state, and checkpointing is safe. The
backward pass quantizes the transposes that it needs, so the forward pass keeps only gate and up.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gatefuse._spec import SPLIT, Spec
from gatefuse.torch._linear import halves, matmul
from gatefuse.torch._linear.fp8_matrix import (
    BLOCK,
    LINES,
    SAVED,
    SQUARES,
    Matrix,
    Step,
    product,
    quantize,
    side_by_side,
)
from gatefuse.torch._linear.gradients import (
    AFTER_ACTIVATION,
    Gradients,
    bias_gradients,
    weight_gradients,
)
from gatefuse.torch._linear.operands import FP8, Mode, Operands


def _padded(x: Tensor) -> Tensor:
    """Tokens are the depth of the weights' gradients, which has to be whole blocks."""
    x = matmul.as_matrix(x)
    missing = -x.shape[0] % BLOCK
    return F.pad(x, (0, 0, 0, missing)) if missing else x


def _unpadded(y: Tensor, x: Tensor) -> Tensor:
    return y[: x.shape[:-1].numel()].view(*x.shape[:-1], y.shape[1])


def _weights(parts: Sequence[halves.Part], operands: Operands, transposed: bool) -> list[Matrix]:
    weights = operands.w_gate, operands.w_up
    return [quantize(part.of(weights), SQUARES, transposed) for part in parts]


def forward(spec: Spec, operands: Operands, mode: Mode) -> list[Tensor]:
    assert operands.w_down is not None
    x, width = _padded(operands.x), halves.width_of(spec, operands.w_gate)
    parts = halves.parts(spec, width)
    if len(parts) == 2:
        spec = Spec(spec.act, spec.params, SPLIT, 0)
    biases = [part.of_bias((operands.gate_bias, operands.up_bias)) for part in parts]
    step = Step(
        x.dtype,
        x=quantize(x, LINES),
        **dict(zip(("w_gate", "w_up"), _weights(parts, operands, False), strict=False)),
        **dict(zip(("gate_bias", "up_bias"), biases, strict=False)),
    )
    hidden, kept = step.result("y", x.shape[0], width, LINES), []
    if mode.keep == FP8:
        saved_width = halves.preact_width(spec, step.inputs["w_gate"])
        kept = list(step.result("preact", x.shape[0], saved_width, SAVED)[:2])
    step.project(spec, mode.route)
    del step
    y = _unpadded(product(hidden, quantize(operands.w_down, SQUARES), x.dtype), operands.x)
    if operands.down_bias is not None:
        y += operands.down_bias
    return [y, *kept]


def _through_down(
    spec: Spec, w_down: Tensor, dy: Tensor, preact: Matrix, wanted: set[str], gradients: Gradients
) -> Matrix:
    """Adds the gradient of w_down, if that is wanted. Returns dy in FP8."""
    if "w_down" not in wanted:
        return quantize(dy, LINES)
    (rows, outputs), step = dy.shape, Step(dy.dtype, gate=dy)
    dy8, by_token = (
        step.result("y", rows, outputs, LINES),
        step.transpose("y", rows, outputs, LINES),
    )
    step.stream("quantize")
    step = Step(dy.dtype, gate=preact)
    hidden = step.transpose("y", rows, w_down.shape[1], LINES)
    step.stream("forward", spec)
    gradients["w_down"] = product(by_token, hidden, dy.dtype)
    return dy8


def backward(
    spec: Spec, operands: Operands, mode: Mode, dy: Tensor, kept: Sequence[Tensor], wanted: set[str]
) -> Gradients:
    assert operands.w_down is not None
    dtype, saved_spec, preact = dy.dtype, halves.preact_spec(spec), Matrix(kept[0], kept[1], SAVED)
    gradients = {}
    if "down_bias" in wanted:
        gradients["down_bias"] = matmul.as_matrix(dy).sum(0, dtype=torch.float32)
    dy8 = _through_down(saved_spec, operands.w_down, _padded(dy), preact, wanted, gradients)
    if wanted <= AFTER_ACTIVATION:
        return gradients

    step = Step(
        dtype, gate=preact, dy=product(dy8, quantize(operands.w_down, SQUARES, True), dtype)
    )
    (rows, width), trains = preact.data.shape, bool(wanted & {"w_gate", "w_up"})
    dpreact = step.result("dgate", rows, width, LINES) if "x" in wanted or not trains else None
    by_token = step.transpose("dgate", rows, width, LINES) if trains else None
    dbias = None
    if wanted & {"gate_bias", "up_bias"}:
        dbias = step.outputs["dgate_bias"] = dy.new_empty(width, dtype=torch.float32)
    step.stream("backward", saved_spec)
    del step, dy8

    parts = halves.parts(spec, halves.width_of(spec, operands.w_gate))
    gradients |= bias_gradients(operands, parts, dbias)
    if dpreact is not None and "x" in wanted:
        dx = product(dpreact, side_by_side(_weights(parts, operands, True)), dtype)
        gradients["x"] = _unpadded(dx, operands.x)
    del dpreact
    if by_token is not None:
        x = quantize(_padded(operands.x), LINES, True)
        gradients |= weight_gradients(
            parts, wanted, lambda part: product(by_token.rows(part.columns), x, dtype)
        )
    return gradients
