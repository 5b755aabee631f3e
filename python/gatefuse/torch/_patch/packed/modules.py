"""Modules that run on packed weights by themselves, for a library that has no kernels for them."""

import copyreg
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, strided
from torch.autograd import forward_ad

from gatefuse import _spec
from gatefuse._activation import Activation
from gatefuse.torch._linear.mlp import Recipe, apply, mlp_mode
from gatefuse.torch._patch.packed.formats import Format
from gatefuse.torch._quantize import Quantized
from gatefuse.torch._tensors import DTYPES

# Every GEMM of the library ends in an activation.
_IDENTITY = Recipe(
    _spec.ungated(Activation("fatrelu", threshold=-torch.inf)),
    mlp_mode("preact", None, False, "auto"),
)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Packing(NamedTuple):
    formats: Mapping[str, Format]  # by the name that each weight has when it is not quantized
    quantizes_tokens: bool  # the checkpoint asks for that, and we do not do it


def _sparing_codes(module: Any, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`model.half()` would cast FP8 codes as if they were weights, and could overflow a scale."""
    formats, own = module._gatefuse_packing.formats.values(), module._parameters
    scales = [own.get(name) for each in formats for name in (each.scale, each.divisor)]

    def spare(x: Tensor) -> Tensor:
        if x.is_floating_point() and (x.itemsize == 1 or any(x is each for each in scales)):
            return convert(x.view(_INTEGERS[x.itemsize])).view(x.dtype)
        return convert(x)

    return spare


def _read(module: nn.Module, known: Format) -> list[Quantized]:
    if (found := known.read(module._parameters)) is None:
        raise RuntimeError(
            f"{known.data} and {known.scale} of this {type(module).__name__} are no longer the "
            f"plain tensors of a {known.label} weight. Put them back, or replace the whole module."
        )
    return found


class PackedLinear(nn.Linear):
    """An nn.Linear becomes one in place, and keeps its parameters."""

    _gatefuse_packing: Packing

    def forward(self, input: Tensor) -> Tensor:
        own, x = self._parameters, input
        if (weight := own.get("weight")) is not None and weight.itemsize > 1:  # unpacked since
            return super().forward(x)
        (packed,) = _read(self, self._gatefuse_packing.formats["weight"])
        if (
            isinstance(x, Tensor)
            and x.layout is strided
            and not x.is_nested
            and x.dtype in DTYPES
            and forward_ad._current_level < 0
        ):
            y: Tensor = apply(_IDENTITY, (x, packed, None, None, self.bias, *[None] * 7))
            return y
        return nn.functional.linear(x, packed.dequantize().to(x.dtype), self.bias)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and name not in self._parameters:
            raise AttributeError(
                "this projection has no `weight`, since gatefuse keeps it packed. For code that "
                "needs one, as PEFT does, load the model without keep_packed and call it once "
                "before patch."
            )
        return super().__getattr__(name)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        return nn.Linear._apply(self, _sparing_codes(self, fn), recurse)


class PackedStacks(type):
    """The class of what `with_packed_stacks` returns, by which a pickle makes that again."""

    unpacked: type[nn.Module]


@functools.cache
def with_packed_stacks(original: Any) -> Any:
    """A class of experts that unpacks its weights for each call. `patch` spares it that."""

    @functools.wraps(original.forward)
    def forward(self: Any, *inputs: Any, **keywords: Any) -> Any:
        given = (x for x in (*inputs, *keywords.values()) if isinstance(x, Tensor))
        dtype = next(given).dtype
        weights = {}
        for name, known in self._gatefuse_packing.formats.items():
            weight = torch.cat([half.dequantize().to(dtype) for half in _read(self, known)], 1)
            weights[name] = weight.mT.contiguous() if known.transposed else weight
        return original.forward(with_weights(self, original, weights), *inputs, **keywords)

    def convert(self: Any, fn: Any, recurse: bool = True) -> Any:
        return original._apply(self, _sparing_codes(self, fn), recurse)

    members = dict(
        forward=forward, _apply=convert, unpacked=original, __module__=original.__module__
    )
    return PackedStacks(original.__name__, (original,), members)


copyreg.pickle(PackedStacks, lambda kind: (with_packed_stacks, (kind.unpacked,)))


def with_weights(module: nn.Module, kind: type[nn.Module], weights: Mapping[str, Any]) -> nn.Module:
    """A shallow copy of that class, which has these weights and is not dispatched."""
    view = object.__new__(kind)
    state = vars(view)
    state.update(vars(module), _parameters={**module._parameters, **weights})
    for name in ("forward", "_old_forward", "_hf_hook"):
        state.pop(name, None)
    return view
