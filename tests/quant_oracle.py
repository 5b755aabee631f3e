"""An independent quantizer for one matrix, written in NumPy from the recipes' definitions."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

F32 = np.float32
FORMATS = {
    "e4m3": (ml_dtypes.float8_e4m3fn, 448),
    "e5m2": (ml_dtypes.float8_e5m2, 57344),
    "e2m1": (ml_dtypes.float4_e2m1fn, 6),
    "int8": (np.int8, 127),
}


@dataclass
class Reference:
    codes: np.ndarray  # one uint8 for each value
    scales: np.ndarray | None  # [lines, groups]: float32, or bytes
    values: np.ndarray  # dequantized


def cast(values, name):
    """Saturating. Formats without a NaN give zero for one."""
    dtype, largest = FORMATS[name]
    values = np.clip(values, -largest, largest)
    if name in ("e2m1", "int8"):
        values = np.where(np.isnan(values), F32(0), values)
    result = (np.rint(values) if name == "int8" else values).astype(dtype)
    return np.where(np.isnan(values), np.uint8(0x7F), result.view(np.uint8)).view(dtype)


def next_power_of_two(x):
    return np.exp2(np.ceil(np.log2(x.astype(np.float64))))


def fp32_scale(amax, quant):
    largest = 448 * 6 if quant.recipe == "nvfp4" else FORMATS[quant.dtype][1]
    scale = np.maximum(amax / F32(largest), F32(quant.min_scale or 2.0**-126))
    return next_power_of_two(scale).astype(F32) if quant.pow2 else scale


@np.errstate(all="ignore")
def global_scale(live_values, quant):
    if quant.scale is not None:
        return F32(quant.scale)
    return fp32_scale(np.max(np.abs(live_values.astype(F32)), initial=F32(0)), quant)


def e8m0_exponent(amax, quant):
    largest = FORMATS[quant.dtype][1]
    if quant.mx_rule == "floor":
        exponent = np.floor(np.log2(amax.astype(np.float64))) - np.floor(np.log2(largest))
    else:
        exponent = np.log2(next_power_of_two(amax * (F32(1) / F32(largest))))
    return np.clip(exponent, -127, 127)


@np.errstate(all="ignore")
def quantize(matrix, quant, whole=None):
    """Along the rows. `whole` is the global scale, for the recipes that have one."""
    matrix = matrix.astype(F32)
    lines, length = matrix.shape
    sides = {"mx": (1, 32), "nvfp4": (1, 16), "block": quant.block}
    height, width = sides.get(quant.recipe, (1, max(length, 1)))
    padded = np.pad(np.abs(matrix), ((0, -lines % height), (0, -length % width)))
    blocks = padded.reshape(len(padded) // height, height, padded.shape[1] // width, width)
    amax = blocks.max(axis=(1, 3))

    if quant.recipe == "tensor":
        stored, scale = None, np.full_like(amax, whole)
        multiplier = F32(1) / scale
    elif quant.recipe == "mx":
        exponent = e8m0_exponent(amax, quant)
        stored = np.nan_to_num(exponent + 127, nan=255).astype(np.uint8)
        scale, multiplier = np.exp2(exponent).astype(F32), np.exp2(-exponent).astype(F32)
    elif quant.recipe == "nvfp4":
        local = cast(np.maximum(amax / F32(6) / whole, F32(2**-9)), "e4m3")
        stored, scale = local.view(np.uint8), local.astype(F32) * whole
        multiplier = np.minimum(F32(1) / whole / local.astype(F32), np.finfo(F32).max)
    else:
        stored = scale = fp32_scale(amax, quant)
        multiplier = F32(1) / scale

    def spread(each):
        return each.repeat(height, 0).repeat(width, 1)[:lines, :length]

    data = cast(matrix * spread(multiplier), quant.dtype)
    return Reference(data.view(np.uint8), stored, data.astype(F32) * spread(scale))


def pack_codes(codes, quant):
    if quant.dtype != "e2m1":
        return codes
    codes = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def lay_out(scales, layout):
    """One grid's storage, padding included."""

    def padded(line_multiple, group_multiple):
        lines, groups = scales.shape
        return np.pad(scales, ((0, -lines % line_multiple), (0, -groups % group_multiple)))

    if layout == "mn_major":
        return padded(4, 1).T
    if layout == "padded":
        return padded(1, 4)
    if layout == "packed_ue8m0":
        if scales.dtype == F32:
            scales = (scales.view(np.uint32) >> 23).astype(np.uint8)
        return np.ascontiguousarray(padded(4, 4)).view(np.int32).T
    if layout == "swizzled":
        grid = padded(128, 4)
        i, j = np.indices(grid.shape)
        tile = i // 128 * (grid.shape[1] // 4) + j // 4
        result = np.empty(grid.size, np.uint8)
        result[512 * tile + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4] = grid
        return result.reshape(grid.shape)
    return scales


def lay_out_grouped(scales, ranges, axis):
    """Each expert has a range of the grid's lines (axis 0) or of its groups (axis 1)."""
    parts = [lay_out(scales.take(list(each), axis), "swizzled").ravel() for each in ranges]
    (lines, groups), experts = scales.shape, len(ranges)
    shape = (
        (lines + -lines % 128, groups + 4 * experts)
        if axis
        else (lines + 128 * experts, groups + -groups % 4)
    )
    used = np.concatenate(parts)
    return np.pad(used, (0, shape[0] * shape[1] - used.size)).reshape(shape)
