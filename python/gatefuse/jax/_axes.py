"""Names the axes of a call's tensors, and finds where the call can be cut without changing it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gatefuse import _quant, _spec
from gatefuse._call import Call, rows_and_width
from gatefuse._quant import Quant
from gatefuse._spec import Spec
from gatefuse.jax._task import COLUMNS, INNER_ROWS, Axes, Limit, Operand, even_shards, row_axes

_ADVICE = "Reshard the input, or call this inside shard_map to quantize each shard by itself."


def is_by_row(quant: Quant) -> bool:
    """Whether each row has scales of its own, in the order of the rows."""
    return quant.scale_layout == "compact" and (quant.block or (1,))[0] == 1


def _whole_units(quant: Quant) -> tuple[int, int | None]:
    """The lines and the values along them whose scales are stored together. None is all."""
    if quant.recipe in ("tensor", "token"):
        return 1, 1 if quant.recipe == "tensor" else None
    height, width = _quant.group_shape(quant)
    return {
        "mn_major": (4, width),
        "packed_ue8m0": (4, 4 * width),
        "swizzled": (128, None),
        "padded": (height, 4 * width),
    }.get(quant.scale_layout, (height, width))


def _pieces(size: int, unit: int | None) -> int:
    return size // unit if unit is not None and size % unit == 0 else 1


class _Labels:
    def __init__(self, call: Call) -> None:
        self._tensors = tensors = call.inputs | call.outputs
        self._live = call.rows
        shape = call.quantized.get("gate", tensors["gate"]).shape
        self.row_shape = tuple(shape[:-1])
        self._rows = row_axes(len(self.row_shape))
        self._values = (*self._rows, COLUMNS)[: len(shape)]
        self.limits = [even_shards(*each) for each in zip(self._values, shape, strict=True)]
        self.operands: dict[str, Operand] = {}

        self._limit_layout(call.spec, rows_and_width(shape)[1])
        if self._live.offsets is not None:
            self._limit_inner_rows(1, INNER_ROWS)
        for name, q in call.quantized.items():
            if name in tensors:
                self._add_quantized(name, f"{name}.scale", q, q._transposed)
            if f"{name}.columnwise_data" in tensors:
                self._add_quantized(f"{name}.columnwise_data", f"{name}.columnwise_scale", q, True)
        for name in tensors:
            if name not in self.operands:
                self._add_plain(name)

    def _add(
        self, name: str, axes: Axes = (), by_row: bool = False, shape: Sequence[int] | None = None
    ) -> None:
        tensor = self._tensors[name]
        shape = tuple(tensor.shape if shape is None else shape)
        axes = (*axes, *[None] * (len(shape) - len(axes)))
        self.operands[name] = Operand(shape, tensor.dtype.name, axes, by_row)

    def _add_plain(self, name: str) -> None:
        experts = None if self._live.counts is None else self._rows[0]
        if name in ("gate", "up", "dy", "y", "dgate", "dup"):
            self._add(name, self._values, by_row=True)
        elif name.endswith("row_scale"):
            self._add(name, self._rows, by_row=True)
        elif name.endswith("_bias"):
            self._add(name, (experts, COLUMNS)[-len(self._tensors[name].shape) :])
        else:
            self._add(name, (experts,) if name == "row_counts" else ())

    def _limit_layout(self, spec: Spec | None, width: int) -> None:
        if spec is None or spec.layout in (_spec.SPLIT, _spec.UNGATED):
            return
        block = {_spec.PAIRS: 1, _spec.BLOCKS: spec.block_size}.get(spec.layout)
        reason = (
            "that parts gates from their ups in this layout. Pass gate and up as two arrays, or "
            "pack them in 'pairs' or in blocks that each shard holds whole."
        )
        self.limits.append(Limit(COLUMNS, _pieces(width // 2, block), reason))

    def _limit_inner_rows(self, first: int, reason: str) -> None:
        self.limits += [Limit(axis, 1, reason) for axis in self._rows[first:]]

    def _add_quantized(self, data: str, scale: str, q: Any, transposed: bool) -> None:
        quant, stacked = q.quant, self._live.counts is not None
        rows, width = rows_and_width(q.shape)
        # A transpose or a grid has one axis for all rows, so only the outermost can be cut.
        outer = self._rows[0] if self._rows else None
        experts: Axes = (outer,) if stacked else ()
        flat_rows = None if stacked else outer
        lines, along = (COLUMNS, flat_rows) if transposed else (flat_rows, COLUMNS)
        by_row = not transposed and is_by_row(quant)
        if transposed:
            self._add(data, (*experts, lines, along))
        else:
            self._add(data, self._values, by_row=True)

        row_unit, column_unit = _whole_units(quant)[:: -1 if transposed else 1]
        reason = f"that cuts through values whose scales belong together in {quant}. {_ADVICE}"
        if transposed and self._live.offsets is not None:
            row_unit = None  # each expert's place in the transpose depends on all before it
            column_unit = None if quant.recipe == "token" else column_unit
        if quant.scale_layout == "grouped_swizzled":  # so does the place of each expert's scales
            row_unit = column_unit = None
        self.limits.append(Limit(COLUMNS, _pieces(width, column_unit), reason))
        if not by_row:
            self._limit_inner_rows(1, reason)
            if flat_rows is not None:
                self.limits.append(Limit(flat_rows, _pieces(rows, row_unit), reason))

        if scale not in self._tensors:
            return
        count, *extent = self._live.extent(quant, q.shape, transposed)
        shape, _ = self._live.scale_storage(quant, q.shape, transposed)
        # Axes that the compact layout merges are kept apart, so that each can be sharded.
        if by_row:
            self._add(scale, (*self._rows, COLUMNS), True, (*self.row_shape, shape[-1]))
        elif quant.scale_layout == "compact":
            grid = _quant.grid_shape(quant, *extent)
            lines = lines if stacked or count is None else None
            shape = [count, *grid] if stacked and count is not None else shape
            self._add(scale, (*experts, lines, along), shape=shape)
        else:
            by_group = quant.scale_layout in ("mn_major", "packed_ue8m0")
            grid_axes = (along, lines) if by_group else (lines, along)
            self._add(scale, (*experts, *grid_axes), shape=shape)


def label(call: Call) -> tuple[dict[str, Operand], tuple[Limit, ...], tuple[int, ...]]:
    """The operands, limits and row shape of a call that the library has accepted."""
    if call.function != "update_scale":
        labels = _Labels(call)
        return labels.operands, tuple(labels.limits), labels.row_shape
    # Each scale depends only on its own amax and history.
    shape = call.outputs["history"].shape
    rows = row_axes(len(shape[:-1]))
    operands = dict.fromkeys(("scale", "amax"), Operand(shape[:-1], "float32", rows, True))
    operands["history"] = Operand(shape, "float32", (*rows, None)[: len(shape)], True)
    return operands, tuple(map(even_shards, rows, shape)), shape[:-1]
