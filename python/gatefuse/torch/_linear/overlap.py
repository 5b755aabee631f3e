"""Refuses an `out` that overlaps an operand, as the fused kernels do, on the other path too."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatefuse.torch._dispatch import is_direct


class _Rows(NamedTuple):
    """Evenly spaced runs of bytes."""

    first: int
    size: int
    pitch: int
    rows: int

    @property
    def end(self) -> int:
        return self.first + (self.rows - 1) * self.pitch + self.size


def _rows_of(x: Tensor) -> _Rows | None:
    """None for other layouts. No kernel takes those, and PyTorch's product reads them first."""
    size, pitch, rows = 1, 0, 1
    for stride, length in sorted(zip(x.stride(), x.shape, strict=True)):
        if length == 1 or stride == 0:
            continue
        if rows == 1 and stride == size:
            size *= length
        elif rows == 1:
            pitch, rows = stride, length
        elif stride == pitch * rows:
            rows *= length
        else:
            return None
    return _Rows(x.data_ptr(), size * x.itemsize, max(pitch, 1) * x.itemsize, rows)


def _overlap(a: _Rows | None, b: _Rows | None) -> bool:
    if a is None or b is None or a.end <= b.first or b.end <= a.first:
        return False
    starts = torch.arange(a.rows, device="cpu") * a.pitch + (a.first - b.first)
    following = ((starts - b.size) // b.pitch + 1).clamp(min=0)  # b's first row to end after each
    return bool(((following < b.rows) & (following * b.pitch < starts + a.size)).any())


def refuse(out: Any, **operands: Any) -> None:
    if not isinstance(out, Tensor) or not is_direct(out) or out.numel() == 0:
        return
    written = _rows_of(out)
    for name, x in operands.items():
        if isinstance(x, Tensor) and is_direct(x) and x.numel() and _overlap(written, _rows_of(x)):
            raise ValueError(
                f"out overlaps {name}, which the product reads while it writes. "
                "Give it a buffer of its own."
            )
