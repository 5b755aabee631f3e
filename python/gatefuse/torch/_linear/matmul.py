"""PyTorch's own products, for one matrix of weights or for one for each expert."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gatefuse._call import LiveRows

DENSE = LiveRows(None, None)
MOST_GROUPS = 1022  # that torch._grouped_mm takes, less one for the rows before the first expert


@functools.cache
def _capability(device: int) -> int:
    return torch.cuda.get_device_capability(device)[0] if device >= 0 else 0


def capability(x: Tensor) -> int:
    """The major version of its GPU, or 0. PyTorch takes microseconds to say."""
    return _capability(x.get_device())


def as_matrix(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def _clamped(offsets: Tensor, rows: int) -> Tensor:
    """As the kernels clamp them."""
    return offsets.clamp(0, rows).cummax(0).values


def is_live(rows: LiveRows, x: Tensor) -> Tensor:
    """A mask that broadcasts against x."""
    if rows.counts is not None:
        live = torch.arange(x.shape[1], device=x.device) < rows.counts[:, None]
    else:
        index = torch.arange(x.shape[:-1].numel(), device=x.device)
        live = (index >= rows.offsets[0]) & (index < rows.offsets.max())
    return torch.reshape(live, (*x.shape[:-1], 1))


def _is_aligned(x: Tensor) -> bool:
    *outer, rows, columns = x.stride()
    dense = (columns == 1 and rows >= x.shape[-1]) or (rows == 1 and columns >= x.shape[-2])
    strides = (*outer, max(rows, columns), x.shape[-1])
    return dense and x.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in strides)


def _has_grouped_kernel(a: Tensor, b: Tensor, experts: int) -> bool:
    """Elsewhere, torch._grouped_mm is a loop as well, and one that takes fewer shapes."""
    return (
        a.dtype == torch.bfloat16
        and capability(a) in (9, 10)
        and experts <= MOST_GROUPS
        and min(a.numel(), b.numel()) > 0
        and _is_aligned(a)
        and _is_aligned(b)
    )


def _spans(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """This waits for the device."""
    ends = offsets.tolist()
    return ((expert, slice(ends[expert], ends[expert + 1])) for expert in range(len(ends) - 1))


def _multiply_dense(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, w, out=out)
    elif bias.dtype == x.dtype:
        torch.addmm(bias, x, w, out=out)
    else:
        out.copy_(wide_product(x, w).add_(bias))


def _multiply_spans(x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    if not _has_grouped_kernel(x, w, len(w)):
        y = x.new_empty(len(x), w.shape[-1])
        for expert, span in _spans(offsets):
            own = bias if bias is None or bias.ndim == 1 else bias[expert]
            _multiply_dense(x[span], w[expert], own, y[span])
        return y
    y = torch._grouped_mm(x, w, offsets[1:])
    if bias is not None and bias.ndim == 2:
        rows = torch.arange(len(x), device=x.device, dtype=torch.int32)
        bias = bias[torch.bucketize(rows, offsets[1:-1], right=True)]
    return y if bias is None else y.add_(bias)


def multiply(
    x: Tensor, w: Tensor, rows: LiveRows = DENSE, bias: Tensor | None = None, out: Any = None
) -> Tensor:
    """x w + bias, where w is [depth, width] for each expert. Dead rows get any value."""
    shape = *x.shape[:-1], w.shape[-1]
    if rows.counts is not None:
        if x.is_cpu:  # with AMX, PyTorch's product lets a NaN spoil the row before it
            x = x.where(is_live(rows, x), 0)
        if bias is None:
            y = torch.bmm(x, w)
        elif bias.dtype == x.dtype:
            y = torch.baddbmm(bias.unsqueeze(-2), x, w)
        else:
            y = torch.baddbmm(bias.float().unsqueeze(-2), x.float(), w.float()).to(x.dtype)
    elif rows.offsets is not None:
        x = as_matrix(x)
        y = _multiply_spans(x, w, _clamped(rows.offsets, len(x)), bias).view(shape)
    else:
        direct = out is not None and out.dtype == x.dtype
        y = out if direct else x.new_empty(shape)
        _multiply_dense(as_matrix(x), w, bias, as_matrix(y))
    return y if out is None or y is out else out.copy_(y)


def multiply_onto(total: Tensor, x: Tensor, w: Tensor, rows: LiveRows) -> Tensor:
    if rows.experts() is not None:
        return total.add_(multiply(x, w, rows))
    as_matrix(total).addmm_(as_matrix(x), w)
    return total


def outer(a: Tensor, b: Tensor, rows: LiveRows = DENSE) -> Tensor:
    """a^T b over the live rows of each expert, which is a gradient of weights."""
    if rows.counts is not None:
        live = is_live(rows, a)
        return torch.bmm(a.where(live, 0).mT, b.where(live, 0))
    a, b = as_matrix(a), as_matrix(b)
    if rows.offsets is None:
        return torch.mm(a.T, b)
    offsets = _clamped(rows.offsets, len(a))
    if _has_grouped_kernel(a, b, len(offsets) - 1):
        return torch._grouped_mm(a.T, b, offsets)[1:]
    result = a.new_empty(len(offsets) - 1, a.shape[1], b.shape[1])
    for expert, span in _spans(offsets):
        torch.mm(a[span].T, b[span], out=result[expert])
    return result


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """The product of two matrices, left in float32."""
    if a.is_cuda and a.dtype != torch.float32 and min(a.numel(), b.numel()) > 0:
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.mm(a.float(), b.float())
