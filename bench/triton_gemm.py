"""A GEMM that Triton compiles to mma.sync, as it would for a card without wgmma."""

import os
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor

# The tile's rows, columns and depth, and then the stages and the warps.
_TILES = (128, 256, 64, 3, 8), (256, 128, 64, 3, 8), (128, 256, 32, 4, 8), (128, 128, 64, 3, 4)


@triton.autotune(
    [
        triton.Config(dict(ROWS=rows, COLUMNS=columns, STEP=step), warps, stages)
        for rows, columns, step, stages, warps in _TILES
    ],
    key=["WIDTH", "DEPTH", "DOWN"],
)
@triton.jit
def _multiply(
    a,
    b,
    d,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    tile, band = tl.program_id(0), 8 * (WIDTH // COLUMNS)  # bands of 8 rows of tiles stay in L2
    rows = (tile // band * 8 + tile % 8) * ROWS + tl.arange(0, ROWS)
    columns = tile % band // 8 * COLUMNS + tl.arange(0, COLUMNS)
    depths = tl.arange(0, STEP)
    a += rows[:, None] * DEPTH + depths[None, :]
    b += depths[:, None] * DOWN + columns[None, :] * ACROSS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(DEPTH // STEP):
        sums = tl.dot(tl.load(a + step * STEP), tl.load(b + step * STEP * DOWN), sums)
    tl.store(d + rows[:, None] * WIDTH + columns[None, :], sums.to(d.dtype.element_ty))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """For sizes that are multiples of every tile."""
    d = torch.empty(len(a), b.shape[1], dtype=a.dtype, device=a.device)
    grid = lambda tile: [d.numel() // (tile["ROWS"] * tile["COLUMNS"])]  # noqa: E731
    with mock.patch.dict(os.environ, DISABLE_MMA_V3="1"):
        kernel = _multiply[grid](a, b, d, b.shape[1], len(b), *b.stride())
    assert "wgmma" not in kernel.asm["ptx"]
    return d
