"""What a call computes, apart from its tensors."""

import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from gatefuse._activation import Activation, resolve

Layout: TypeAlias = Literal["halves", "swapped", "pairs"] | int

# The values of gf_layout.
SPLIT, HALVES, SWAPPED, PAIRS, BLOCKS, UNGATED = range(6)
_PACKED = {None: HALVES, "halves": HALVES, "swapped": SWAPPED, "pairs": PAIRS}


class Spec(NamedTuple):
    act: str
    params: Sequence[float]
    layout: int
    block_size: int

    def output_shape(self, shape: Sequence[int]) -> Sequence[int]:
        """A shape that cannot be halved is left for the library to refuse."""
        if self.layout in (SPLIT, UNGATED) or not shape:
            return shape
        return (*shape[:-1], shape[-1] // 2)


def ungated(act: str | Activation) -> Spec:
    return Spec(*resolve(act), UNGATED, 0)


def gated(act: str | Activation, layout: Layout | None, has_up: bool) -> Spec:
    name, params = resolve(act)
    if has_up:
        if layout is not None:
            raise ValueError(
                f"layout is {layout!r}, but gate and up are two tensors. "
                "A layout says how one tensor holds both, so leave it out."
            )
        return Spec(name, params, SPLIT, 0)
    if layout is None or isinstance(layout, str):
        if layout in _PACKED:
            return Spec(name, params, _PACKED[layout], 0)
    elif hasattr(layout, "__index__") and not isinstance(layout, bool) and 0 < layout < 2**48:
        return Spec(name, params, BLOCKS, operator.index(layout))
    raise ValueError(
        f"layout is {layout!r}; it must be 'halves', 'swapped', 'pairs' or a positive block size."
    )
