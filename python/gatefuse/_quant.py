"""How to quantize. The library decides which combinations work; this only names them."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, get_args

from gatefuse import _native
from gatefuse._framework import DTYPE_CODES, INTEGER_CODES, dense_strides, options_of

T = TypeVar("T")

# The values of the C ABI's enums.
_RECIPES = {"tensor": 1, "token": 2, "block": 3, "mx": 4, "nvfp4": 5}
_FORMATS = {"e4m3": 1, "e5m2": 2, "e2m1": 3, "int8": 4, "int4": 5}
_MX_RULES = {"up": 0, "floor": 2}
_POW2_UP = 1
_CODEBOOK = 6  # a format that no Quant has
ScaleLayout = Literal[
    "compact", "mn_major", "packed_ue8m0", "swizzled", "padded", "grouped_swizzled"
]
_SCALE_LAYOUTS = {name: value for value, name in enumerate(get_args(ScaleLayout))}

# These have two values in a byte, for which the frameworks have no common dtype.
FOUR_BITS = "e2m1", "int4"
DATA_DTYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "int8": "int8"} | dict.fromkeys(
    FOUR_BITS, "uint8"
)


def _choice(name: str, value: T, choices: dict[str, int]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}.")
    return value


def is_number(value: Any) -> bool:
    return isinstance(value, (float, int, numbers.Real))


def _is_side(side: Any) -> bool:
    return isinstance(side, (int, numbers.Integral)) and 0 < int(side) < 2**31


def _block_shape(block: int | Sequence[int] | None) -> tuple[int, int] | None:
    if block is None:
        return None
    shape = tuple(block) if isinstance(block, (tuple, list)) else (1, block)
    if len(shape) != 2 or not all(_is_side(side) for side in shape):
        raise ValueError(f"block is {block!r}; it must be (1, 128), (1, 64) or (128, 128).")
    return int(shape[0]), int(shape[1])


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Quant:
    """A quantization recipe and its options. docs/quantization.md has the rules.

    Args:
        recipe: Which values share a scale: all ("tensor"), a row ("token"), a `block`, 32 ("mx")
            or 16 ("nvfp4").
        dtype: "e4m3" (the default), "e5m2", "e2m1" (for "mx", and always for "nvfp4"), "int8",
            or for weights "int4".
        pow2: Round FP32 scales up to a power of two.
        rowwise, columnwise: The orientations to write.
        scale_layout: "compact", or a GEMM's own: "mn_major", "packed_ue8m0", "swizzled", "padded",
            or for experts with `row_offsets`, "grouped_swizzled".
        scale: For "tensor" and "nvfp4", a float32 tensor of one element or a number, to use as the
            global scale. Without it, the scale is found in a pass of its own.
        amax: A float32 tensor of one element, which is raised to the largest magnitude.
        block: For "block": (1, 128), the default, (1, 64) or (128, 128). Weights may have
            any power of two from 32 up, and a number `n` stands for (1, n).
        min_scale: The floor of FP32 scales; by default 2^-126.
        mx_rule: For "mx": round the scale "up", or follow OCP's "floor" rule.
        zero_point: For "int4": give each group a zero point of its own, in place of 8.
    """

    zero_point = False  # for pickles that are older than this option

    def __init__(
        self,
        recipe: Literal["tensor", "token", "block", "mx", "nvfp4"],
        *,
        dtype: Literal["e4m3", "e5m2", "e2m1", "int8", "int4"] | None = None,
        pow2: bool = False,
        rowwise: bool = True,
        columnwise: bool = False,
        scale_layout: ScaleLayout = "compact",
        scale: Any = None,
        amax: Any = None,
        block: int | Sequence[int] | None = None,
        min_scale: float | None = None,
        mx_rule: Literal["up", "floor"] = "up",
        zero_point: bool = False,
    ) -> None:
        self.recipe = _choice("recipe", recipe, _RECIPES)
        default = "e2m1" if recipe == "nvfp4" else "e4m3"
        self.dtype = _choice("dtype", default if dtype is None else dtype, _FORMATS)
        self.scale_layout = _choice("scale_layout", scale_layout, _SCALE_LAYOUTS)
        self.mx_rule = _choice("mx_rule", mx_rule, _MX_RULES)
        self.block = _block_shape(block) or ((1, 128) if recipe == "block" else None)
        self.pow2, self.rowwise, self.columnwise = bool(pow2), bool(rowwise), bool(columnwise)
        self.scale, self.amax, self.min_scale = scale, amax, min_scale
        self.zero_point = bool(zero_point)
        if zero_point and self.dtype != "int4":
            raise ValueError(f"zero_point is set, but dtype is {self.dtype}; only int4 has one.")
        if self.dtype == "int4" and recipe not in ("token", "block"):
            raise ValueError(f"recipe is {recipe!r}; int4 goes with 'block' or 'token'.")
        if not (rowwise or columnwise):
            raise ValueError(
                "rowwise and columnwise are both false, which leaves nothing to write."
            )
        for name, value, holds, rule in (
            ("min_scale", min_scale, is_number(min_scale), "a number"),
            ("scale", scale, is_number(scale) or hasattr(scale, "shape"), "a number or a tensor"),
            ("amax", amax, hasattr(amax, "shape") and not is_number(amax), "a tensor to write to"),
        ):
            if value is None:
                continue
            if not holds:
                raise TypeError(f"{name} is {value!r}; it must be {rule}.")
            if is_number(value) and not 2.0**-126 <= float(value) <= 2.0**126:
                raise ValueError(f"{name} is {value}; it must be from 2^-126 to 2^126.")

    def check(self, *, row_offsets: bool = False) -> None:
        """Raises the ValueError that a call would, if these options cannot work together.

        `row_offsets` says whether the call will have them.
        """

        # A plan for a matrix of nothing, which every tensor of the call can describe.
        def empty(dtype: str, *shape: int) -> _native.Tensor:
            return 0, shape, dense_strides(shape), (DTYPE_CODES | INTEGER_CODES)[dtype], -1

        tensors = {"gate": empty("float32", 0, 0)}
        if row_offsets:
            tensors["row_offsets"] = empty("int32", 2)
        if row_offsets and self.columnwise:
            tensors["columnwise_offsets"] = empty("int32", 2)
        if has_global_scale(self):
            tensors["y.global_scale"] = empty("float32")
        if self.zero_point:
            tensors["y.zero_point"] = empty("uint8", 0, 0)
        if self.scale is not None:
            tensors["given_scale"] = empty("float32")
        for wanted, data, scale, length in (
            (self.rowwise, "y", "y.scale", 0),
            (self.columnwise, "y.columnwise_data", "y.columnwise_scale", 128 * row_offsets),
        ):
            if wanted:
                tensors[data] = empty("uint8", *data_shape(self, (0, length)))
            if wanted and self.recipe != "tensor":
                tensors[scale] = empty(scale_storage(self, None, 0, 0)[1], 0, 0)
        _native.plan("quantize", tensors, {"y": fields(self)}, options_of(None))

    def __repr__(self) -> str:
        defaults = vars(Quant(self.recipe))
        changed = [(k, v) for k, v in vars(self).items() if repr(v) != repr(defaults[k])]
        return f"Quant({self.recipe!r}{''.join(f', {key}={value!r}' for key, value in changed)})"


def require(quant: Any) -> Quant:
    if not isinstance(quant, Quant):
        raise TypeError(f"quant is {quant!r}; it must be a Quant, such as Quant('block').")
    return quant


def has_global_scale(quant: Quant) -> bool:
    return quant.recipe in ("tensor", "nvfp4")


def fields(quant: Quant, round_to: int = 0, extra: int = 0) -> list[float]:
    """As _native takes them."""
    rounding = _MX_RULES[quant.mx_rule] or (_POW2_UP if quant.pow2 else 0)
    codes = (
        _RECIPES[quant.recipe],
        _FORMATS[quant.dtype],
        rounding,
        _SCALE_LAYOUTS[quant.scale_layout],
    )
    return [
        float(x) for x in (*codes, *(quant.block or (0, 0)), quant.min_scale or 0, round_to, extra)
    ]


def codebook_fields(block: int) -> list[float]:
    """The first of those, for weights whose codes index a table."""
    return [_RECIPES["block"], _CODEBOOK, 0, _SCALE_LAYOUTS["compact"], 1, block]


def for_given_scale(given: Sequence[float]) -> list[float]:
    """Those fields without pow2 and min_scale, which only shape a scale that is found."""
    recipe, dtype, _, layout, block_rows, block_columns, _, *rest = given
    return [recipe, dtype, 0, layout, block_rows, block_columns, 0, *rest]


def data_shape(quant: Quant, shape: Sequence[int]) -> list[int]:
    if quant.dtype in FOUR_BITS and len(shape) > 0:
        return [*shape[:-1], ceil_div(shape[-1], 2)]
    return list(shape)


def group_shape(quant: Quant) -> tuple[int, int]:
    """The lines, and the values along them, that share a scale of a fixed size."""
    return quant.block or (1, 32 if quant.recipe == "mx" else 16)


def grid_shape(quant: Quant, lines: int, length: int) -> tuple[int, int]:
    """The scales that cover `lines` lines of `length` values."""
    if quant.recipe == "token":
        return lines, 1 if length > 0 else 0
    height, width = group_shape(quant)
    return ceil_div(lines, height), ceil_div(length, width)


def scale_storage(
    quant: Quant, experts: int | None, lines: int, length: int
) -> tuple[list[int], str]:
    """The shape and dtype of such scales' storage, with a grid for each of any experts."""
    lines, groups = grid_shape(quant, lines, length)
    dtype = "uint8" if quant.recipe in ("mx", "nvfp4") else "float32"
    if quant.scale_layout == "compact":
        return [lines * (experts or 1), groups], dtype
    if quant.scale_layout == "mn_major":
        shape = [groups, round_up(lines, 4)]
    elif quant.scale_layout == "packed_ue8m0":
        shape, dtype = [ceil_div(groups, 4), round_up(lines, 4)], "int32"
    else:
        shape = [
            round_up(lines, 128 if quant.scale_layout == "swizzled" else 1),
            round_up(groups, 4),
        ]
    return shape if experts is None else [experts, *shape], dtype
