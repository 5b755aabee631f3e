"""A quantized tensor: its bytes, its scales, and what is needed to read them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Self

from gatefuse import _quant
from gatefuse._call import Call, LiveRows
from gatefuse._framework import Array, Framework
from gatefuse._quant import Quant

_SCALE_DTYPES = {"mx": "float8_e8m0fnu", "nvfp4": "float8_e4m3fn"}
_SWIZZLED = "swizzled", "grouped_swizzled"


class Quantized(Generic[Array]):
    """Values that are about `data * scale`, times `global_scale` for NVFP4.

    Calls return these, and take them as inputs. To wrap row-wise data from elsewhere, pass it with
    its scales, which are in their layout's storage shape. `dtype` is the type that results computed
    from it get by default; `shape` is needed only for four bits of odd width. Weights
    may have the further forms of docs/weights.md, such as int4 with a `zero_point`.

    Attributes:
        quant: How it was quantized.
        shape: The shape of the values. That of a `columnwise` is the same, not the transpose's.
        columnwise: The transpose, quantized along its own rows, if that was asked for.
        offsets: For a `columnwise` with row offsets: where each expert starts along its rows.
    """

    framework: ClassVar[Framework[Any]]
    _zero_point: Array | None = None

    def __init__(
        self,
        data: Array | None,
        scale: Array | None,
        quant: Quant,
        *,
        global_scale: Array | None = None,
        dtype: Any = "float32",
        shape: Sequence[int] | None = None,
        zero_point: Array | None = None,
    ) -> None:
        _quant.require(quant)
        if shape is None:
            self.framework.check_array(data, "data")
        for name, array in (
            ("scale", scale),
            ("global_scale", global_scale),
            ("zero_point", zero_point),
        ):
            if array is not None:
                self.framework.check_array(array, name)
        if quant.recipe == "tensor" and global_scale is None:
            scale, global_scale = None, scale
        if zero_point is not None:
            if quant.dtype != "int4":
                raise ValueError(f"zero_point is given, but {quant} has none; only int4 can.")
            self._zero_point = zero_point
        elif quant.zero_point and data is not None:
            raise ValueError(f"zero_point is None, but {quant} has one. Pass it.")
        self.quant = quant
        self.dtype = self.framework.dtype(dtype, "dtype")
        self.columnwise: Self | None = None
        self.offsets: Array | None = None
        # Narrow floats are kept as bytes, on which every framework's tools work.
        self._data = self._as_bytes(data, "data", _quant.DATA_DTYPES[quant.dtype])
        self._scale = scale
        if quant.recipe in _SCALE_DTYPES and quant.scale_layout != "packed_ue8m0":
            self._scale = self._as_bytes(scale, "scale", _SCALE_DTYPES[quant.recipe])
        self._global_scale = global_scale
        self._rows = LiveRows(None, None)
        self._transposed = False
        if shape is None:
            shape = self._data.shape
            shape = [*shape[:-1], 2 * shape[-1]] if quant.dtype in _quant.FOUR_BITS else shape
        self.shape = tuple(shape)

    def _as_bytes(self, array: Any, name: str, dtype: str) -> Any:
        if array is None:
            return None
        self.framework.check_array(array, name)
        if array.dtype == self.framework.named("uint8"):
            return array
        words = self.quant.dtype == "int4" and array.dtype == self.framework.named("int32")
        if array.dtype != self.framework.named(dtype) and not words:
            raise TypeError(f"{name} has the dtype {array.dtype}, but {self.quant} has {dtype}.")
        return array.view(self.framework.named("uint8"))

    def _view(self, array: Any, dtype: str) -> Any:
        return None if array is None else array.view(self.framework.named(dtype))

    @property
    def data(self) -> Any:
        """FP8, int8, or two four-bit codes in each uint8. None if there is only `columnwise`."""
        return self._view(self._data, _quant.DATA_DTYPES[self.quant.dtype])

    @property
    def scale(self) -> Any:
        """[rows, groups] with the strides of its layout; swizzled, the padded storage."""
        quant, stored = self.quant, self._scale
        if quant.recipe == "tensor":
            return self._global_scale
        if stored is None:
            return None
        scale: Any = stored
        if quant.scale_layout in ("compact", *_SWIZZLED):
            narrow = _SCALE_DTYPES.get(quant.recipe)
            return scale if narrow is None else self._view(scale, narrow)
        _, lines, length = self._rows.extent(quant, self.shape, self._transposed)
        lines, groups = _quant.grid_shape(quant, lines, length)
        if quant.scale_layout == "padded":
            return scale[..., :groups]
        return scale[..., :lines].swapaxes(-1, -2)

    @property
    def global_scale(self) -> Any:
        """NVFP4's float32 scale for the whole tensor; otherwise None."""
        return self._global_scale if self.quant.recipe == "nvfp4" else None

    @property
    def zero_point(self) -> Any:
        """That of each group of int4, or None if all are 8."""
        return self._zero_point

    def dequantize(self, dtype: Any = "float32") -> Array:
        """The values, in `shape`. Rows that were not live are zero."""
        if self._data is None and self.columnwise is not None:
            return self.columnwise.dequantize(dtype)
        call = Call(self.framework, "dequantize", None, self._data, self._rows)
        self._add_as_input(call, "gate")
        y: Array = call.new(
            "y", self.shape, self.framework.dtype(dtype, "dtype"), has_dead_rows=True
        )
        call.run()
        return y

    def __repr__(self) -> str:
        return f"Quantized({list(self.shape)}, {self.quant}{', transposed' * self._transposed})"

    def _add_as_input(self, call: Call, name: str) -> None:
        if self._data is None:
            raise ValueError(f"{name} has only column-wise data. Quantize it with rowwise=True.")
        if self._rows.experts() is not None and call.rows.experts() is None:
            raise ValueError(
                f"{name} was made with row_counts or row_offsets, so its other rows were never "
                "written. Pass them to this call too, or dequantize it first."
            )
        scale: Any = self._scale
        if scale is not None and not self._transposed:
            # A stack of weights has a grid for each expert, and needs no row_counts for that.
            weights = call.function == "dequantize" and self.quant.scale_layout == "compact"
            self._check_scale_grid(scale.shape[-2:] if weights else scale.shape, call.rows, name)
        call.quants[name] = _quant.fields(self.quant, extra=int(self._transposed))
        call.quantized[name] = self
        call.read(name, self._data)
        call.read(f"{name}.scale", self._scale)
        call.read(f"{name}.global_scale", self._global_scale)
        call.read(f"{name}.zero_point", self._zero_point)

    def _check_scale_grid(self, given: Sequence[int], rows: LiveRows, name: str) -> None:
        """The library counts the scales, but cannot see how they are arranged."""
        quant = self.quant
        by_group = quant.scale_layout in ("mn_major", "packed_ue8m0")
        banded = quant.scale_layout == "swizzled" or quant.block == (128, 128)
        # With whole bands of 128 rows, a grid for each expert is the same as one for all.
        whole_bands = len(self.shape) == 3 and self.shape[1] % 128 == 0
        stacked = self._rows.counts is not None or len(given) == 3
        if (by_group or (banded and not whole_bands)) and stacked != (rows.counts is not None):
            raise ValueError(
                f"{name} and this call differ in whether they have row_counts, which give each "
                "expert its own grid of scales. Pass row_counts to both or to neither."
            )
        if len(given) < 2 or quant.scale_layout in _SWIZZLED or quant.recipe in ("tensor", "token"):
            return
        wanted, _ = rows.scale_storage(quant, self.shape, False)
        if given[-1] != wanted[-1]:
            raise ValueError(
                f"{name} has scales of shape {list(given)}, but the {quant.scale_layout} layout "
                f"stores {wanted} for values of shape {list(self.shape)}. If they are the "
                "transpose of that, transpose them back."
            )

    @classmethod
    def _allocate(cls, call: Call, quant: Quant, shape: Sequence[int], dtype: Any) -> Self:
        def empty(size: Sequence[int], name: str) -> Any:
            return cls.framework.empty(call.like, size, cls.framework.named(name))

        global_scale = empty((), "float32") if _quant.has_global_scale(quant) else None

        def orientation(wanted: bool, transposed: bool) -> Any:
            data = scale = None
            if wanted:
                values = call.rows.transpose(shape) if transposed else shape
                data = empty(_quant.data_shape(quant, values), "uint8")
            if wanted and quant.recipe != "tensor":
                scale = empty(*call.rows.scale_storage(quant, shape, transposed))
            zeros = empty(scale.shape, "uint8") if quant.zero_point and scale is not None else None
            result = cls(
                data,
                scale,
                quant,
                global_scale=global_scale,
                dtype=dtype,
                shape=shape,
                zero_point=zeros,
            )
            result._transposed = transposed
            return result

        result: Self = orientation(quant.rowwise, False)
        if quant.columnwise:
            result.columnwise = orientation(True, True)
        return result

    def _add_as_output(self, call: Call, name: str, quant: Quant, dtype: Any) -> None:
        if self._transposed:
            raise ValueError("out is the columnwise of an earlier result. Pass that result itself.")
        has = self._data is not None, self.columnwise is not None, self._zero_point is not None
        if _quant.fields(self.quant) != _quant.fields(quant) or has != (
            quant.rowwise,
            quant.columnwise,
            quant.zero_point,
        ):
            raise ValueError(f"out was made for {self.quant}, but quant is {quant}. Leave out out.")
        call.quants[name] = _quant.fields(quant, self.framework.code(dtype))
        call.quantized[name] = self
        call.write(name, self._data)
        call.write(f"{name}.scale", self._scale)
        call.write(f"{name}.global_scale", self._global_scale)
        call.write(f"{name}.zero_point", self._zero_point)
        if self.columnwise is not None:
            call.write(f"{name}.columnwise_data", self.columnwise._data)
            call.write(f"{name}.columnwise_scale", self.columnwise._scale)

    def _note_call(self, call: Call, shape: Sequence[int], dtype: Any) -> None:
        """Once `call` has written it."""
        self._rows, self.shape, self.dtype = call.rows, tuple(shape), dtype
        if self._transposed:
            self.offsets = call.outputs.get("columnwise_offsets")
        elif self.columnwise is not None:
            self.columnwise._note_call(call, shape, dtype)
