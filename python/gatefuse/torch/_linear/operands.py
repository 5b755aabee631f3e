"""What a layer's two operators take."""

from typing import NamedTuple

from torch import Tensor

from gatefuse._call import LiveRows
from gatefuse._spec import Spec
from gatefuse.torch._linear.calls import Projection
from gatefuse.torch._linear.path import Route

# What the forward pass keeps. With INPUT it keeps nothing either, but works in chunks.
NOTHING, PREACT, FP8, INPUT = range(4)
SAVES = {"preact": PREACT, "fp8": FP8, "input": INPUT}


class Mode(NamedTuple):
    keep: int
    path: int
    kernel: int
    depth_slices: int
    chunk_tokens: int = 0
    fp8: int = 0
    returns_preact: int = 0
    own_layout: int = 0  # the kept gate and up lie as the weights do

    @property
    def route(self) -> Route:
        return Route(self.path, self.kernel, self.depth_slices)


class Operands(NamedTuple):
    x: Tensor
    w_gate: Tensor
    w_up: Tensor | None = None
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    row_scale: Tensor | None = None
    row_counts: Tensor | None = None
    row_offsets: Tensor | None = None
    w_down: Tensor | None = None
    down_bias: Tensor | None = None
    # Those of a Routing.
    order: Tensor | None = None
    places: Tensor | None = None

    @property
    def rows(self) -> LiveRows:
        return LiveRows(self.row_counts, self.row_offsets)

    def projection(self, spec: Spec, x: Tensor) -> Projection:
        return Projection(
            spec, x, self.w_gate, self.w_up, self.gate_bias, self.up_bias, self.row_scale, self.rows
        )
