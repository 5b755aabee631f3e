"""The FP8 matrices of a training step. Their sizes are whole blocks, and already checked, so they
do without the Python of a Quantized, on which a small layer would wait.
"""

import functools
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gatefuse import _quant
from gatefuse._quant import Quant
from gatefuse._spec import Spec
from gatefuse.torch._linear import products
from gatefuse.torch._linear.calls import PREACT_QUANT
from gatefuse.torch._linear.matmul import capability
from gatefuse.torch._linear.named import Settings
from gatefuse.torch._linear.path import Route
from gatefuse.torch._tensors import TORCH

BLOCK = 128

# For activations and gradients, for weights, and for the saved gate and up.
LINES = Quant("block", scale_layout="mn_major")
SQUARES = Quant("block", block=(BLOCK, BLOCK))
SAVED = PREACT_QUANT


class Matrix(NamedTuple):
    """The bytes of E4M3 values, with the depth along its rows, and its scales as stored."""

    data: Tensor
    scale: Tensor
    quant: Quant

    @classmethod
    def empty(cls, like: Tensor, rows: int, depth: int, quant: Quant) -> Self:
        grid = rows // BLOCK if quant is SQUARES else rows, depth // BLOCK
        scale = like.new_empty(grid[::-1] if quant is LINES else grid, dtype=torch.float32)
        return cls(like.new_empty((rows, depth), dtype=torch.uint8), scale, quant)

    def rows(self, rows: slice) -> "Matrix":
        """Of LINES."""
        return Matrix(self.data[rows], self.scale[:, rows], self.quant)

    def values(self) -> Tensor:
        scale = self.scale.t() if self.quant is LINES else self.scale.repeat_interleave(BLOCK, 0)
        return self.data.view(torch.float8_e4m3fn).float() * scale.repeat_interleave(BLOCK, 1)


class Step:
    """One call of the library, whose quantized results are first rounded to `dtype`."""

    def __init__(self, dtype: torch.dtype, **operands: Tensor | Matrix | None) -> None:
        self.round_to = TORCH.code(dtype)
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.quants: dict[str, list[float]] = {}
        for name, x in operands.items():
            if isinstance(x, Matrix):
                self.inputs[name], self.inputs[f"{name}.scale"], quant = x
                self.quants[name] = _fields(quant, 0)
            elif x is not None:
                self.inputs[name] = x

    def result(self, name: str, rows: int, width: int, quant: Quant) -> Matrix:
        return self._add(name, name, f"{name}.scale", rows, width, quant)

    def transpose(self, name: str, rows: int, width: int, quant: Quant) -> Matrix:
        """Of a result that has this many rows and this width."""
        keys = f"{name}.columnwise_data", f"{name}.columnwise_scale"
        return self._add(name, *keys, width, rows, quant)

    def _add(self, name: str, data: str, scale: str, rows: int, depth: int, quant: Quant) -> Matrix:
        matrix = Matrix.empty(next(iter(self.inputs.values())), rows, depth, quant)
        self.outputs[data], self.outputs[scale], _ = matrix
        self.quants[name] = _fields(quant, self.round_to)
        return matrix

    def stream(self, function: str, spec: Spec | None = None) -> None:
        TORCH.run(function, spec, self.inputs, self.outputs, self.quants)

    def project(self, spec: Spec, route: Route) -> None:
        quants = {**self.quants, "settings": Settings(*route).fields()}
        products.run("linear_forward", spec, self.inputs, self.outputs, quants)


_fields = functools.cache(_quant.fields)


def quantize(x: Tensor, quant: Quant, transposed: bool = False) -> Matrix:
    step = Step(x.dtype, gate=x)
    rows, width = x.shape
    matrix = (step.transpose if transposed else step.result)("y", rows, width, quant)
    step.stream("quantize")
    return matrix


def side_by_side(matrices: list[Matrix]) -> Matrix:
    """Of SQUARES."""
    if len(matrices) == 1:
        return matrices[0]
    data = torch.cat([each.data.view(torch.int64) for each in matrices], 1)
    return Matrix(data.view(torch.uint8), torch.cat([each.scale for each in matrices], 1), SQUARES)


def _by_column(scale: Tensor) -> Tensor:
    """With exactly the strides that PyTorch asks for, even along an axis of one."""
    groups, rows = scale.shape
    return scale.contiguous().as_strided((rows, groups), (1, rows))


def product(a: Matrix, b: Matrix, dtype: torch.dtype) -> Tensor:
    """a b^T. PyTorch takes block scales only on Hopper; elsewhere this gives the same numbers."""
    if capability(a.data) != 9 or a.data.numel() == 0:
        return (a.values() @ b.values().T).to(dtype)
    lines = F.ScalingType.BlockWise1x128
    if b.quant is LINES:
        b_scale, recipe = _by_column(b.scale), lines
    else:
        # cuBLASLt reads rows of scales that are padded to a multiple of four.
        groups, recipe = b.scale.shape[1], F.ScalingType.BlockWise128x128
        b_scale = (F.pad(b.scale, (0, -groups % 4)) if groups % 4 else b.scale).t()
    left, right = a.data.view(torch.float8_e4m3fn), b.data.view(torch.float8_e4m3fn).t()
    return F.scaled_mm(left, right, _by_column(a.scale), lines, b_scale, recipe, output_dtype=dtype)
