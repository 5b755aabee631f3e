"""A call with more than an activation, as tensors by name: what `_native.run` takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gatefuse._framework import Framework
from gatefuse._quant import Quant, grid_shape, round_up, scale_storage
from gatefuse._spec import Spec

_TILE = 128


def rows_and_width(shape: Sequence[int]) -> tuple[int, int]:
    rows = 1
    for size in shape[:-1]:
        rows *= size
    return rows, shape[-1] if len(shape) > 0 else 1


class LiveRows(NamedTuple):
    """The shapes that follow from row counts or offsets. The library refuses wrong ones."""

    counts: Any
    offsets: Any

    def experts(self) -> int | None:
        if self.counts is not None:
            return rows_and_width(self.counts.shape)[1]
        return None if self.offsets is None else max(rows_and_width(self.offsets.shape)[1] - 1, 0)

    def transpose(self, shape: Sequence[int]) -> list[int]:
        rows, width = rows_and_width(shape)
        if self.counts is not None and len(shape) == 3:
            return [shape[0], width, shape[1]]
        if self.offsets is not None:
            rows = (rows // _TILE + (self.experts() or 0)) * _TILE
        return [width, rows]

    def extent(
        self, quant: Quant, shape: Sequence[int], transposed: bool
    ) -> tuple[int | None, int, int]:
        """The experts that have scales of their own, and the lines and the length of each."""
        stacked = self.counts is not None and len(shape) == 3
        experts = self.experts() if stacked or (transposed and quant.recipe == "token") else None
        if transposed:
            *_, lines, length = self.transpose(shape)
            return experts, lines, length
        return experts, *rows_and_width(shape[1:] if stacked else shape)

    def scale_storage(
        self, quant: Quant, shape: Sequence[int], transposed: bool
    ) -> tuple[list[int], str]:
        """The shape and dtype of the scales' storage, for values of that shape."""
        experts, *extent = self.extent(quant, shape, transposed)
        stored, dtype = scale_storage(quant, experts, *extent)
        if quant.scale_layout == "grouped_swizzled":
            (lines, groups), count = grid_shape(quant, *extent), self.experts() or 0
            stored = [lines + _TILE * count, round_up(groups, 4)]
            if transposed:
                stored = [round_up(lines, _TILE), groups + 4 * count]
        return stored, dtype


class Call:
    def __init__(
        self, framework: Framework[Any], function: str, spec: Spec | None, like: Any, rows: LiveRows
    ) -> None:
        self.framework, self.function, self.spec, self.like, self.rows = (
            framework,
            function,
            spec,
            like,
            rows,
        )
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}
        self.quants: dict[str, list[float]] = {}
        self.quantized: dict[str, Any] = {}  # the Quantized that each of those describes
        self.read("row_counts", rows.counts, "int32")
        self.read("row_offsets", rows.offsets, "int32")

    def read(self, name: str, array: Any, dtype: str | None = None) -> None:
        if array is not None:
            self.inputs[name] = self._checked(name, array, dtype)

    def write(self, name: str, array: Any, dtype: str | None = None) -> None:
        if array is not None:
            self.outputs[name] = self._checked(name, array, dtype)

    def _checked(self, name: str, array: Any, dtype: str | None) -> Any:
        """Where only one dtype will do, the framework's own message would offer others."""
        self.framework.check_array(array, name)
        if dtype is not None and array.dtype != self.framework.named(dtype):
            raise ValueError(f"{name} has the type {array.dtype}; it must be {dtype}. Convert it.")
        return array

    def new(self, name: str, shape: Sequence[int], dtype: Any, has_dead_rows: bool = False) -> Any:
        """An output. The library skips dead rows, where garbage could spoil a later GEMM."""
        array = self.framework.empty(self.like, shape, dtype)
        if has_dead_rows and self.rows.experts() is not None:
            array[...] = 0
        self.outputs[name] = array
        return array

    def run(self) -> None:
        self.framework.run_call(self)
