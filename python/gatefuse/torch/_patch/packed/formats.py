"""How a module's parameters hold a quantized weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gatefuse._quant import Quant, ceil_div
from gatefuse.torch._dispatch import PLAIN
from gatefuse.torch._quantize import Quantized

BLOCK = 128, 128
_SCALE_DTYPES = torch.float32, torch.float16, torch.bfloat16
_BYTES: dict[torch.dtype, Any] = {
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "int8",
}


class Unreadable(ValueError):
    """gatefuse has no kernel for a weight, for this reason."""


@dataclass(frozen=True)
class Format:
    """It has the parameters' names, so that each call reads those that the module has then."""

    label: str
    quant: Quant
    dtype: torch.dtype  # of the data
    data: str
    scale: str
    zero_point: str | None = None
    divisor: str | None = None  # the reciprocal of NVFP4's global scale
    is_split: bool = False  # gate and up were quantized apart, and no one grid of scales fits both
    transposed: bool = False  # the unquantized module has its weight so; the data never is

    def read(self, own: Mapping[str, Any]) -> list[Quantized] | None:
        """The weight or its two halves, without a copy. None if it is no longer in this format."""
        data: Any = own.get(self.data)
        scale: Any = own.get(self.scale)
        if type(data) not in PLAIN or type(scale) not in PLAIN or data.dtype is not self.dtype:
            return None
        if data.ndim == 4:  # gpt-oss has an axis for each block's bytes
            data = data.flatten(-2)
        if scale.dtype is torch.float8_e8m0fnu and self.quant.recipe != "mx":
            scale = scale.float()
        zero_point = None if self.zero_point is None else own[self.zero_point]
        factor = None if self.divisor is None else own[self.divisor].float().reciprocal()
        if not self.is_split:
            return [self._wrap(data, scale, zero_point, factor)]
        tensors = data, scale, zero_point, factor
        halves: list[Any] = [(x, x) if x is None else x.chunk(2, 1) for x in tensors]
        return [self._wrap(*(each[half] for each in halves)) for half in range(2)]

    def _wrap(self, data: Tensor, scale: Tensor, zero_point: Any, factor: Any) -> Quantized:
        if self.quant.recipe == "tensor":
            scale = scale.flatten().contiguous()
        if factor is not None:
            factor = factor.flatten().contiguous()
        return Quantized(data, scale, self.quant, global_scale=factor, zero_point=zero_point)


def format_of(
    own: Mapping[str, Any],
    name: str,
    shape: Sequence[int],
    block: Sequence[int] | None,
    parts: int = 1,
) -> Format:
    """For the weight `name` of this unquantized shape, by the names that transformers gives.

    `block` is the checkpoint's block of scales, if it has any. The weight's rows were quantized in
    so many `parts`.
    """

    def find(*suffixes: str) -> str | None:
        return next((name + x for x in suffixes if own.get(name + x) is not None), None)

    data, scale = find("_blocks", "_packed", ""), find("_scales", "_scale_inv", "_scale")
    if data is None or scale is None:
        raise Unreadable(f"{name} has no scales")
    if type(own[data]) not in PLAIN:
        raise Unreadable(f"{data} is sharded")
    if find("_g_idx"):
        raise Unreadable(f"{name}_g_idx reorders the groups")
    if block is not None and tuple(block) != BLOCK:
        raise Unreadable(f"{scale} is for blocks of {list(block)}, and not of {list(BLOCK)}")

    transposed = data.endswith("_blocks")
    *experts, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    values = own[data].flatten(-2) if transposed else own[data]
    grid = tuple(own[scale].shape[len(experts) :])
    zero_point, divisor = find("_zero_point"), find("_global_scale")
    found = None
    if values.shape[:-1] == (*experts, rows) and own[scale].shape[: len(experts)] == (*experts,):
        width, dtype, scale_dtype = values.shape[-1], values.dtype, own[scale].dtype
        if dtype is torch.int32 and 8 * width == columns and scale_dtype in _SCALE_DTYPES:
            found = _int4(rows, columns, grid)
        elif dtype is torch.uint8 and 2 * width == columns and zero_point is None:
            found = _fp4(rows, columns, grid, scale_dtype, divisor is not None)
        elif dtype in _BYTES and width == columns and zero_point is None:  # noqa: SIM102
            if scale_dtype in (*_SCALE_DTYPES, torch.float8_e8m0fnu):
                found = _bytes(rows, columns, grid, _BYTES[dtype], block is not None, parts)
    if found is None or (divisor is not None and found[1].recipe != "nvfp4"):
        named = (x for x in (data, scale, zero_point, divisor) if x is not None)
        given = ", ".join(f"{x} ({own[x].dtype}, {list(own[x].shape)})" for x in named)
        raise Unreadable(f"no format of gatefuse holds a {list(shape)} weight as {given}")

    label, quant = found
    height = BLOCK[0] if quant.block == BLOCK else 8 if zero_point else 1
    is_split = parts == 2 and (quant.recipe in ("tensor", "nvfp4") or rows // 2 % height != 0)
    names = data, scale, zero_point, divisor
    return Format(label, quant, values.dtype, *names, is_split, transposed)


def _int4(rows: int, columns: int, grid: tuple[int, ...]) -> tuple[str, Quant] | None:
    if grid == (rows, 1):
        return "int4", Quant("token", dtype="int4")
    group = columns // grid[-1] if grid else 0
    if group >= 32 and group.bit_count() == 1 and grid == (rows, columns / group):
        return "int4", Quant("block", dtype="int4", block=group)
    return None


def _fp4(
    rows: int, columns: int, grid: tuple[int, ...], dtype: torch.dtype, has_divisor: bool
) -> tuple[str, Quant] | None:
    if grid == (rows, columns / 16) and dtype is torch.float8_e4m3fn and has_divisor:
        return "NVFP4", Quant("nvfp4")
    if grid == (rows, columns / 32) and dtype is torch.uint8:
        return "MXFP4", Quant("mx", dtype="e2m1")
    return None


def _bytes(
    rows: int, columns: int, grid: tuple[int, ...], dtype: Any, has_blocks: bool, parts: int
) -> tuple[str, Quant] | None:
    label = "int8" if dtype == "int8" else "FP8"
    if has_blocks:
        blocks = parts * ceil_div(rows // parts, BLOCK[0]), ceil_div(columns, BLOCK[1])
        if grid == blocks:
            return f"block {label}", Quant("block", dtype=dtype, block=BLOCK)
    if grid == (rows, 1):
        return label, Quant("token", dtype=dtype)
    if grid in ((), (parts,), (parts, 1)) and (grid or parts == 1):
        return label, Quant("tensor", dtype=dtype)
    return None
