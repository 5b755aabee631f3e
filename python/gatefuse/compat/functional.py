"""In place of `torch.nn.functional`."""

import torch
from torch import Tensor

import gatefuse.torch as gf

__all__ = ["glu"]


# Each is what PyTorch raises, and also what gatefuse 0.1 did.
class _OddSizeError(RuntimeError, ValueError):
    pass


class _ScalarError(RuntimeError, IndexError):
    pass


class _DtypeError(NotImplementedError, TypeError):
    pass


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second, in input's memory format."""
    if input.ndim == 0:
        raise _ScalarError("input is a scalar; it must have an axis to halve.")
    if input.size(dim) % 2 != 0:
        raise _OddSizeError(
            f"input has shape {list(input.shape)}; its size at dim {dim} must be even."
        )
    if not input.is_floating_point():
        raise _DtypeError(
            f"input has the dtype {input.dtype}; it must be float32, float16 or bfloat16."
        )
    dim %= input.ndim
    is_traced = not torch.compiler.is_compiling() and torch._C._is_tracing()
    if input.is_contiguous() or is_traced:  # where dim_order fails
        return _dense_glu(input, dim)
    order = input.dim_order()
    y = _dense_glu(input.permute(order), order.index(dim))
    return y.permute([order.index(axis) for axis in range(input.ndim)])


def _dense_glu(x: Tensor, dim: int) -> Tensor:
    if dim == x.ndim - 1:  # packed, so that the gradient needs no concatenation
        y: Tensor = gf.glu(x, act="sigmoid", layout="swapped")
    else:
        up, gate = x.chunk(2, dim)
        y = gf.glu(gate, up, act="sigmoid")
    return y
