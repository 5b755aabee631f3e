"""A product's tensors, by the C ABI's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gatefuse._call import LiveRows
from gatefuse._framework import DTYPE_CODES
from gatefuse._spec import Spec
from gatefuse.torch._linear import halves
from gatefuse.torch._tensors import TORCH

_DTYPES = {code: getattr(torch, name) for name, code in DTYPE_CODES.items()}
_ROUND_TO = 7  # among a quant's fields
_FIELDS = 9
ROWS = ("row_counts", "row_offsets")
_GLOBALS = ("given_scale", "amax", "columnwise_offsets")  # of a quantized y


class Settings(NamedTuple):
    mode: int
    kernel: int
    depth_slices: int
    alpha: float = 1.0
    beta: float = 0.0
    zero_dead_rows: bool = False

    def fields(self) -> list[float]:
        """They cross the operator beside the quants, and so in that form."""
        return [float(value) for value in self] + [0.0] * (_FIELDS - len(self))

    @classmethod
    def from_fields(cls, fields: Sequence[float]) -> Self:
        mode, kernel, slices, alpha, beta, zero, *_ = fields
        return cls(int(mode), int(kernel), int(slices), alpha, beta, bool(zero))


def pick(tensors: Mapping[str, Tensor], *names: str) -> dict[str, Tensor]:
    """Those that are there, each with its scales."""
    return {key: x for key, x in tensors.items() if key.partition(".")[0] in names}


def _renamed(tensors: Mapping[str, Tensor], old: str, new: str) -> dict[str, Tensor]:
    return {new + key.removeprefix(old): x for key, x in pick(tensors, old).items()}


@dataclass
class Named:
    backward: bool
    spec: Spec
    settings: Settings
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    quants: Mapping[str, Sequence[float]]

    @property
    def rows(self) -> LiveRows:
        return LiveRows(*(self.inputs.get(name) for name in ROWS))

    @property
    def dtype(self) -> torch.dtype:
        """Of gate and up."""
        if "y" in self.quants:
            dtype: torch.dtype = _DTYPES[int(self.quants["y"][_ROUND_TO])]
            return dtype
        return self.outputs["dgate" if self.backward else "y"].dtype

    def new(self, name: str) -> Tensor:
        """A plain y or preact of a forward product."""
        x, w_gate = self.inputs["x"], self.inputs["w_gate"]
        width = (halves.width_of if name == "y" else halves.preact_width)(self.spec, w_gate)
        return x.new_empty((*x.shape[:-1], width), dtype=self.dtype)

    def with_plain_outputs(self, names: Sequence[str]) -> Self:
        def without(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            dropped = pick(tensors, *names, *_GLOBALS)
            return {key: x for key, x in tensors.items() if key not in dropped}

        return replace(
            self,
            inputs=without(self.inputs),
            outputs=without(self.outputs) | {name: self.new(name) for name in names},
            quants={key: fields for key, fields in self.quants.items() if key not in names},
        )

    def stream(
        self, function: str, spec: Spec | None, inputs: Mapping[str, Tensor], name: str
    ) -> None:
        """A streaming call whose y is this call's output `name`."""
        extras = _GLOBALS if name == "y" else ()
        TORCH.run(
            function,
            spec,
            {**inputs, **pick(self.inputs, *ROWS, *extras)},
            _renamed(self.outputs, name, "y") | pick(self.outputs, *extras),
            {"y": self.quants[name]} if name in self.quants else {},
        )

    def quantize(self, values: Tensor, name: str) -> None:
        self.stream("quantize", None, {"gate": values}, name)

    def values(self, name: str, dtype: torch.dtype) -> Tensor:
        """An operand, dequantized if it has to be."""
        data = self.inputs[name]
        if name not in self.quants:
            return data.to(dtype)
        result = data.new_empty(data.shape, dtype=dtype)
        rows = pick(self.inputs, *ROWS) if name in ("x", "dy") else {}
        inputs = _renamed(self.inputs, name, "gate") | rows
        TORCH.run("dequantize", None, inputs, {"y": result}, {"gate": self.quants[name]})
        return result
