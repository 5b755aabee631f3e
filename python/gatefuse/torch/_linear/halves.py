"""Finds the gate's and the up's weights in the tensors that a model holds, without a copy."""

from typing import NamedTuple

from torch import Tensor

from gatefuse._spec import HALVES, PAIRS, SPLIT, SWAPPED, UNGATED, Spec


class Part(NamedTuple):
    """Rows of weights that one product can take."""

    tensor: int  # 0 for w_gate, and 1 for w_up
    rows: slice  # of that tensor, and of its bias
    columns: slice  # of a preact

    def of(self, weights: tuple[Tensor, Tensor | None]) -> Tensor:
        tensor = weights[self.tensor]
        assert tensor is not None
        return tensor if self.rows is _ALL else tensor[..., self.rows, :]

    def of_bias(self, biases: tuple[Tensor | None, Tensor | None]) -> Tensor | None:
        bias = biases[self.tensor]
        return None if bias is None else bias[..., self.rows]


_ALL = slice(None)
WHOLE = [Part(0, _ALL, _ALL)]


def width_of(spec: Spec, w_gate: Tensor) -> int:
    return w_gate.shape[-2] if spec.layout in (SPLIT, UNGATED) else w_gate.shape[-2] // 2


def preact_spec(spec: Spec) -> Spec:
    """Whatever the weights' layout, a preact has its gates and then its ups."""
    return Spec(spec.act, spec.params, UNGATED if spec.layout == UNGATED else HALVES, 0)


def preact_width(spec: Spec, w_gate: Tensor) -> int:
    return w_gate.shape[-2] * (2 if spec.layout == SPLIT else 1)


def parts(spec: Spec, width: int) -> list[Part]:
    first, second = slice(width), slice(width, None)
    if spec.layout == SPLIT:
        return [Part(0, _ALL, first), Part(1, _ALL, second)]
    if spec.layout == SWAPPED:
        return [Part(0, second, first), Part(0, first, second)]
    if spec.layout == PAIRS:
        return [Part(0, slice(0, None, 2), first), Part(0, slice(1, None, 2), second)]
    return WHOLE
