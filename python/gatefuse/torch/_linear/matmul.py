"""PyTorch's GEMMs, which the library borrows for whatever its own kernels do not multiply.

So PyTorch's settings and workspaces apply. gf_gemm in gatefuse.h has their forms. The binding calls
the plainest itself, and the rest through the operators here.
"""

import functools
import itertools
import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, pad

from gatefuse.torch import _ops

# The values of gf_matmul_feature.
_HALF, _WIDE, _BIAS, _FP8, _ALLOCATES = 1, 2, 4, 8, 16

_MOST_GROUPS = 1022  # that torch._grouped_mm takes, less one for the rows before the first expert


@functools.cache
def _major(device: int) -> int:
    return torch.cuda.get_device_capability(device)[0]


def _features(device: int) -> int:
    if device < 0:
        return _HALF | _BIAS
    # PyTorch takes block scales only on Hopper, and only from cuBLASLt 12.9 on.
    version = tuple(map(int, str(torch.version.cuda).split(".")[:2]))
    fp8 = _major(device) == 9 and version >= (12, 9)
    return _HALF | _WIDE | _BIAS | _ALLOCATES * (_major(device) in (9, 10)) | _FP8 * fp8


def _multiply(
    a: Tensor,
    b: Tensor,
    d: Any,
    accumulate: bool,
    float32: bool,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    from_row_zero: bool = False,
    a_scale: Any = None,
    b_scale: Any = None,
) -> Any:
    """Returns d, which with offsets may be None. With `out`, autocast leaves a GEMM alone."""
    if offsets is not None:
        return _multiply_grouped(a, b, d, accumulate, float32, offsets, from_row_zero)
    if a_scale is not None:
        return _multiply_fp8(a, b, d, a_scale, b_scale)
    wide: Any = {"out_dtype": d.dtype} if float32 and a.dtype is not d.dtype else {}
    term = d if accumulate else bias
    if a.ndim == 2:
        return (
            torch.mm(a, b, out=d, **wide)
            if term is None
            else torch.addmm(term, a, b, out=d, **wide)
        )
    return torch.bmm(a, b, out=d, **wide) if term is None else torch.baddbmm(d, a, b, out=d, **wide)


def _is_aligned(x: Tensor) -> bool:
    *outer, rows, columns = x.stride()
    sizes = (*outer, max(rows, columns), x.shape[-1] if columns == 1 else x.shape[-2])
    return x.data_ptr() % 16 == 0 and functools.reduce(int.__or__, sizes) % 8 == 0


def _multiply_grouped(
    a: Tensor,
    b: Tensor,
    d: Any,
    accumulate: bool,
    float32: bool,
    offsets: Tensor,
    from_row_zero: bool,
) -> Any:
    over_rows, experts = b.ndim == 2, offsets.shape[0] - 1
    # Elsewhere, torch._grouped_mm is a loop as well, and one that takes fewer shapes.
    if (
        a.dtype is torch.bfloat16
        and not float32
        and _major(a.get_device()) in (9, 10)
        and experts <= _MOST_GROUPS
        and b.shape[-1] % 8 == 0
        and _is_aligned(a)
        and _is_aligned(b)
    ):
        if from_row_zero or not over_rows:
            result = torch._grouped_mm(a, b, offsets[1:])
        else:  # its groups start at row 0, so the rows before the first expert's are one too
            result = torch._grouped_mm(a, b, offsets)[1:]
        return result if d is None else d.add_(result) if accumulate else d.copy_(result)

    if d is None:
        shape = [experts] * over_rows + [a.shape[0], b.shape[-1]]
        d = a.new_empty(shape, dtype=torch.float32 if float32 else a.dtype)
    for expert, (first, end) in enumerate(itertools.pairwise(offsets.tolist())):  # this waits
        rows = slice(first, end)
        if over_rows:
            _multiply(a[:, rows], b[rows], d[expert], accumulate, float32)
        elif end > first:
            _multiply(a[rows], b[expert], d[rows], accumulate, float32)
    return d


def _by_column(scale: Tensor) -> Tensor:
    """With exactly the strides that PyTorch asks for, even along an axis of one."""
    return scale.t().contiguous().as_strided(scale.shape, (1, scale.shape[0]))


def _multiply_fp8(a: Tensor, b: Tensor, d: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    lines, squares = ScalingType.BlockWise1x128.value, ScalingType.BlockWise128x128.value
    if b_scale.shape[1] == b.shape[1]:
        b_scale, recipe = _by_column(b_scale.t()), lines
    else:
        # cuBLASLt reads rows of scales that are padded to a multiple of four.
        missing = -b_scale.shape[0] % 4
        padded = pad(b_scale.t(), (0, missing)).t() if missing else b_scale
        b_scale, recipe = _by_column(padded), squares
    a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn)
    return torch._scaled_mm_v2(
        a, b, [_by_column(a_scale)], [lines], [], [b_scale], [recipe], [], None, d.dtype, out=d
    )


# An exception would not cross PyTorch's stable ABI, so each thread's waits here to be fetched.
_failures: dict[int, str] = {}


def _attempt(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        _failures[threading.get_ident()] = str(error) or repr(error)
        return None


def _take_failure() -> str:
    return _failures.pop(threading.get_ident(), "")


def _try_allocating(size: int, device: int) -> str:
    where = "cpu" if device < 0 else f"cuda:{device}"
    _attempt(lambda: torch.empty(size, dtype=torch.uint8, device=where))
    return _take_failure()


_ANYWHERE = ["CompositeExplicitAutograd"]
_ops.define("matmul_features(int device) -> int", _features, None, _ANYWHERE)
_ops.define("try_allocating(int size, int device) -> str", _try_allocating, None, _ANYWHERE)
_ops.define("take_failure() -> str", _take_failure, None, _ANYWHERE)
# One result only: the stable ABI of PyTorch 2.11 mixes up several.
_ops.define(
    "matmul(Tensor a, Tensor b, Tensor? d, bool accumulate, bool float32, Tensor? bias, "
    "Tensor? offsets, bool from_row_zero, Tensor? a_scale, Tensor? b_scale) -> Tensor?",
    functools.partial(_attempt, _multiply),
    None,
)
