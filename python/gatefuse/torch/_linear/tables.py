"""Takes a layer's adapters and quantized weights apart, into what its operators can be given.

That is a list of tensors, the tables, and numbers at the end of the settings that describe each
projection. bindings/torch/settings.cpp reads both.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatefuse import _quant
from gatefuse.torch._linear import autocast
from gatefuse.torch._linear.adapter import NAMES, Adapter, checked
from gatefuse.torch._quantize import Quantized

# An adapter has the first four kinds (then a bias and a mask), and a weight at most five others.
A, B = 0, 1
_KINDS = 11
MOST = 3 * 9
_FIELDS = 8


def has_codebook(w: Any) -> bool:
    """Whether it is one of bitsandbytes' Params4bit, and has been quantized."""
    return type(w).__name__ == "Params4bit" and w.quant_state is not None


def _of_quantized(w: Quantized, name: str) -> tuple[Any, list[float], list[Any]]:
    if w._transposed or w._data is None:
        raise ValueError(f"{name} is column-wise. Pass weights that are quantized row-wise.")
    scale: Any = w._scale
    if w._rows.counts is not None and scale is not None and scale.ndim == 2:
        scale = scale.unflatten(0, (w.shape[0], -1))  # each expert has a grid of its own
    if scale is None and w._global_scale is None:
        raise TypeError(f"{name} has no scale. Wrap its data and its scales in the Quantized.")
    return w._data, _quant.fields(w.quant), [scale, w._global_scale, w._zero_point]


def _of_codebook(w: Any, name: str) -> tuple[Any, list[float], list[Any]]:
    state, data = w.quant_state, w.data.view(torch.uint8)
    if getattr(state, "packing_format_for_cpu", False):
        raise ValueError(f"bitsandbytes has repacked {name} for its own CPU kernel. Load it again.")
    if len(state.shape) != 2 or state.shape[1] % 2 or 2 * data.numel() != state.shape.numel():
        raise ValueError(
            f"{name} has {data.numel()} bytes for the shape {list(state.shape)}; it must be a "
            "whole matrix with an even number of inputs."
        )
    own = [state.absmax, None, None, state.code]
    if state.nested:
        if state.state2.blocksize != 256:
            raise ValueError(f"{name} has {state.state2.blocksize} scales in a block, and not 256.")
        own += state.state2.code, state.state2.absmax, state.offset
    return data.view(state.shape[0], -1), _quant.codebook_fields(state.blocksize), own


def split(
    operands: Sequence[Any], adapters: Sequence[Adapter | None]
) -> tuple[list[Any], list[float]]:
    """The operands and then the tables, with bytes for quantized weights; and the numbers."""
    plain = list(operands)
    numbers: list[float] = []
    for slot, name in enumerate(("w_gate", "w_up", "w_down"), 1):
        w, adapter = operands[slot], adapters[slot - 1]
        own: list[Any] = [None] * 4
        scales: list[Any] = []
        options, fields = [1.0, 0.0], [0.0] * 6
        if adapter is not None:
            a, b, bias, mask = checked(adapter, NAMES[slot - 1], operands[0])
            own = [*autocast.cast_adapter(operands[0], a, b, bias), mask]
            options = [float(adapter.scaling), float(adapter.dropout)]
        if isinstance(w, Quantized):
            plain[slot], fields, scales = _of_quantized(w, name)
        elif has_codebook(w):
            plain[slot], fields, scales = _of_codebook(w, name)
        own += [x.detach() if x is not None and x.requires_grad else x for x in scales]
        present = sum([1 << kind for kind, x in enumerate(own) if x is not None])
        numbers += present, *options, *fields[:2], *fields[3:6]  # reading needs no rounding rule
        plain += [x for x in own if x is not None]
    return plain, numbers


def presence(settings: Sequence[float]) -> tuple[float, ...]:
    """For each projection of a layer that has tables, a bit for each kind that it has."""
    return tuple(settings[-3 * _FIELDS :: _FIELDS])


def roles(present: Sequence[float]) -> list[tuple[int, int]]:
    """The projection and the kind of each table."""
    return [
        (projection, kind)
        for projection, bits in enumerate(present)
        for kind in range(_KINDS)
        if int(bits) >> kind & 1
    ]


def suits_single_gemm(w: Any) -> bool:
    """Whether gf_linear_forward reads it as fast as a layer does, or is alone in reading it."""
    if not isinstance(w, Quantized) or w.quant.scale_layout != "compact":
        return True
    scale: Tensor | None = w.scale
    usual = w.quant.recipe != "mx" and w.quant.block in (None, (1, 128), (128, 128))
    if w.quant.dtype != "e4m3" or not usual or scale is None or scale.itemsize != 4:
        return False
    stacked = scale.ndim == 3 and w.quant.block == (128, 128) and w.shape[-2] % 128 != 0
    return not stacked and (w.quant.recipe != "tensor" or scale.numel() == 1)
