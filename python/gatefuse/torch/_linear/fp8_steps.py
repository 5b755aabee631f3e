"""A dense MLP whose six products all take FP8: 1 x 128 blocks of activations, 128 x 128 of weights.

Scales come from the data in the same pass, so there is no state, and checkpointing is safe. The
backward pass quantizes the transposes that it needs, so the forward pass keeps only gate and up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gatefuse import _fused
from gatefuse._quant import Quant
from gatefuse._spec import SPLIT, Spec
from gatefuse.torch._fused import Quantized
from gatefuse.torch._linear import calls, halves, matmul
from gatefuse.torch._linear.gradients import (
    AFTER_ACTIVATION,
    Gradients,
    bias_gradients,
    further_results,
    weight_gradients,
)
from gatefuse.torch._linear.operands import FP8, Mode, Operands

BLOCK = 128


def _lines(rowwise: bool, columnwise: bool) -> Quant:
    return Quant("block", scale_layout="mn_major", rowwise=rowwise, columnwise=columnwise)


def _squares(transposed: bool) -> Quant:
    return Quant("block", block=(BLOCK, BLOCK), rowwise=not transposed, columnwise=transposed)


def _quantize(x: Any, quant: Quant) -> Any:
    return _fused.forward(Quantized, None, x, None, None, None, {"quant": quant})


class _Matrix(NamedTuple):
    """E4M3, with the depth along its rows."""

    data: Tensor
    scale: Tensor

    def values(self) -> Tensor:
        rows = len(self.data) // max(len(self.scale), 1)
        scale = self.scale.repeat_interleave(rows, 0).repeat_interleave(BLOCK, 1)
        return self.data.float() * scale


def _matrix(q: Any, rows: slice = slice(None)) -> _Matrix:
    return _Matrix(q.data[rows], q.scale[rows])


def _by_column(scale: Tensor) -> Tensor:
    """With exactly the strides that PyTorch asks for, even along an axis of one."""
    return scale.T.contiguous().view(-1).as_strided(scale.shape, (1, len(scale)))


def _product(a: _Matrix, b: _Matrix, dtype: torch.dtype) -> Tensor:
    """a b^T. PyTorch takes block scales only on Hopper; elsewhere this gives the same numbers."""
    on_hopper = a.data.is_cuda and torch.cuda.get_device_capability(a.data.device) == (9, 0)
    if not on_hopper or a.data.numel() == 0:
        return (a.values() @ b.values().T).to(dtype)
    lines = F.ScalingType.BlockWise1x128
    if len(b.scale) == len(b.data):
        b_scale, recipe = _by_column(b.scale), lines
    else:
        # cuBLASLt reads rows of scales that are padded to a multiple of four.
        groups, recipe = b.scale.shape[1], F.ScalingType.BlockWise128x128
        b_scale = (F.pad(b.scale, (0, -groups % 4)) if groups % 4 else b.scale).T
    return F.scaled_mm(
        a.data, b.data.T, _by_column(a.scale), lines, b_scale, recipe, output_dtype=dtype
    )


def _padded(x: Tensor) -> Tensor:
    """Tokens are the depth of the weights' gradients, which has to be whole blocks."""
    x = matmul.as_matrix(x)
    return F.pad(x, (0, 0, 0, -len(x) % BLOCK)) if len(x) % BLOCK else x


def _weights(spec: Spec, operands: Operands, transposed: bool) -> list[Any]:
    """One for each part."""
    parts = halves.parts(spec, halves.width_of(spec, operands.w_gate))
    weights = operands.w_gate, operands.w_up
    return [_quantize(part.of(weights), _squares(transposed)) for part in parts]


def forward(spec: Spec, operands: Operands, mode: Mode) -> list[Tensor]:
    assert operands.w_down is not None
    x, dtype = operands.x, operands.x.dtype
    tokens = x.shape[:-1].numel()
    weights = _weights(spec, operands, False)
    parts = halves.parts(spec, halves.width_of(spec, operands.w_gate))
    biases = [part.of_bias((operands.gate_bias, operands.up_bias)) for part in parts]
    layout = SPLIT if len(parts) == 2 else spec.layout
    first = calls.Projection(
        Spec(spec.act, spec.params, layout, 0),
        _quantize(_padded(x), _lines(True, False)),
        weights[0],
        weights[1] if layout == SPLIT else None,
        biases[0],
        biases[1] if layout == SPLIT else None,
        None,
        matmul.DENSE,
    )
    product = calls.forward(
        first, mode.route, keep="fp8" if mode.keep == FP8 else None, quant=_lines(True, False)
    )
    product.run()
    hidden, *kept = product.returned
    y = _product(_matrix(hidden), _matrix(_quantize(operands.w_down, _squares(False))), dtype)[
        :tokens
    ]
    if operands.down_bias is not None:
        y += operands.down_bias
    return [
        y.view(*x.shape[:-1], y.shape[-1]),
        *(each for q in kept for each in (q._data, q._scale)),
    ]


def _side_by_side(matrices: Sequence[_Matrix]) -> _Matrix:
    if len(matrices) == 1:
        return matrices[0]
    data = torch.cat([each.data.view(torch.int64) for each in matrices], 1)
    return _Matrix(
        data.view(matrices[0].data.dtype), torch.cat([each.scale for each in matrices], 1)
    )


def backward(
    spec: Spec, operands: Operands, mode: Mode, dy: Tensor, kept: Sequence[Tensor], wanted: set[str]
) -> Gradients:
    dtype, saved_spec = dy.dtype, halves.preact_spec(spec)
    parts = halves.parts(spec, halves.width_of(spec, operands.w_gate))
    preact = Quantized(kept[0], kept[1], calls.PREACT_QUANT, dtype=dtype)
    gradients = {}
    if "down_bias" in wanted:
        gradients["down_bias"] = matmul.as_matrix(dy).sum(0, dtype=torch.float32)
    dy8 = _quantize(_padded(dy), _lines(True, "w_down" in wanted))
    if "w_down" in wanted:
        hidden = _fused.forward(
            Quantized, saved_spec, preact, None, None, None, {"quant": _lines(False, True)}
        )
        gradients["w_down"] = _product(_matrix(dy8.columnwise), _matrix(hidden.columnwise), dtype)
        del hidden
    if wanted <= AFTER_ACTIVATION:
        return gradients

    trains = bool(wanted & {"w_gate", "w_up"})
    dhidden = _product(
        _matrix(dy8), _matrix(_quantize(operands.w_down, _squares(True)).columnwise), dtype
    )
    also = further_results(operands, wanted - {"w_down"})
    quant = _lines("x" in wanted or not trains, trains)
    results = _fused.backward(
        Quantized, saved_spec, dhidden, preact, None, None, None, also, {"quant": quant}
    )
    dpreact, dbias = results if also else (results, None)
    del dhidden, dy8, results
    gradients |= bias_gradients(operands, parts, dbias)
    if "x" in wanted:
        weights = _side_by_side([_matrix(w.columnwise) for w in _weights(spec, operands, True)])
        tokens = operands.x.shape[:-1].numel()
        gradients["x"] = _product(_matrix(dpreact), weights, dtype)[:tokens].view(operands.x.shape)
        del weights
    if trains:
        x = _matrix(_quantize(_padded(operands.x), _lines(False, True)).columnwise)
        gradients |= weight_gradients(
            parts,
            wanted,
            lambda part: _product(_matrix(dpreact.columnwise, part.columns), x, dtype),
        )
    return gradients
