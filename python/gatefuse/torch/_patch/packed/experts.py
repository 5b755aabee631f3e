"""Runs experts whose stacks are packed, in the roles that a probe found for plain ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gatefuse._spec import HALVES, SPLIT, SWAPPED
from gatefuse.torch._dispatch import PLAIN
from gatefuse.torch._linear.mlp import Recipe, mlp_mode
from gatefuse.torch._patch.experts import Experts
from gatefuse.torch._patch.packed import known
from gatefuse.torch._patch.packed.formats import Unreadable, format_of
from gatefuse.torch._patch.packed.modules import PackedStacks, with_weights
from gatefuse.torch._patch.probe.settings import Mismatch
from gatefuse.torch._patch.probe.twin import own_class
from gatefuse.torch._patch.watch import Watch


class PackedExperts(Experts):
    def __init__(self, plain: Experts, module: nn.Module) -> None:
        spec = plain.recipe.spec
        super().__init__(spec, False, plain.paths, plain.routing, plain.habits, plain.save)
        self.split = Recipe(spec._replace(layout=SPLIT), mlp_mode(plain.save, None, False, "auto"))
        self.stacks = [path and path[-1] for path in plain.paths[:3]]
        self.biases = [path and path[-1] for path in plain.paths[3:]]
        if any(path and len(path) > 1 for path in plain.paths):
            raise Mismatch("it has packed weights, and parameters in its children too")
        formats = formats_of(module)
        for name, each in formats.items():
            halves = name == self.stacks[0] and spec.layout in (HALVES, SWAPPED)
            if each.transposed != plain.recipe.transposed or (each.is_split and not halves):
                raise Mismatch(f"its forward reads {name} along other axes than it is packed")
        if formats.keys() != set(self.stacks) - {None}:
            raise Mismatch("only some of its weights are packed")

    def fp8_obstacle(self, module: nn.Module) -> str:
        return "its weights are quantized"

    def describe(self, module: nn.Module) -> str:
        return super().describe(module) + known.describe([known.packing_of_experts(module)])

    def run(self, module: nn.Module, x: Tensor, *given: Tensor) -> Tensor | None:
        packing, own = known.packing_of_experts(module), module._parameters
        if packing is None or (torch._C._is_any_autocast_enabled() and not self.habits.autocasts):
            return None
        weights: list[Any] = []
        for name in self.stacks:
            found = packing.formats[name].read(own) if name else [None]
            if found is None:
                return None
            weights += found
        biases: list[Any] = [own.get(name) if name else None for name in self.biases]
        for name, bias in zip(self.biases, biases, strict=True):
            if name and type(bias) not in PLAIN:
                return None
        if len(weights) == 3:
            return self.route(self.recipe, [x, *weights, *biases], given)
        step = -1 if self.recipe.spec.layout == SWAPPED else 1
        if biases[0] is not None:
            biases[:2] = biases[0].chunk(2, 1)[::step]
        return self.route(self.split, [x, *weights[:2][::step], weights[3], *biases], given)


def formats_of(module: nn.Module) -> Mapping[str, Any]:
    packing = known.packing_of_experts(module)
    return {} if packing is None else packing.formats


def is_packed(module: nn.Module) -> bool:
    if known.is_fp8_experts(module):
        return any(x.itemsize == 1 for x in module.parameters())
    return isinstance(type(module), PackedStacks)


def _companions(module: nn.Module) -> list[str]:
    """The parameters that are there only because the weights are packed."""
    stacks = tuple(f"{name}_" for name in formats_of(module))
    own = module._parameters
    return [name for name in own if name.startswith(stacks) and not name.endswith("bias")]


def _check_fp8(module: Any) -> None:
    if not formats_of(module):
        raise Mismatch(f"its FP8 weights have a block_size of {module.block_size}, not 128 by 128")
    own = module._parameters
    for name in formats_of(module):
        if own[name].dtype is not torch.float8_e4m3fn:
            raise Mismatch(f"{name} is quantized, as {own[name].dtype}")
        try:
            format_of(own, name, own[name].shape, module.block_size)
        except Unreadable as reason:
            raise Mismatch(str(reason)) from None


def unpacked(module: nn.Module) -> nn.Module:
    """What a probe takes in its place. The stacks are plain, and have no values."""
    kind: Any = own_class(module)
    if isinstance(kind, PackedStacks):
        kind = kind.unpacked
    else:
        _check_fp8(module)
    weights = {}
    for name, each in formats_of(module).items():
        if (parts := each.read(module._parameters)) is None:
            raise Mismatch(f"{each.data} is no longer a plain tensor of {each.dtype}")
        experts, rows, columns = parts[0].shape
        weight = torch.empty(experts, rows * len(parts), columns, device="meta")
        weights[name] = nn.Parameter(weight.mT if each.transposed else weight)
    view = with_weights(module, kind, weights)
    for name in _companions(module):
        del view._parameters[name]
        vars(view)[name] = (None,) * experts  # FP8Experts takes out an expert's, used or not
    return view


def leave_to_run(watch: Watch, module: nn.Module) -> None:
    """The watch was made for the stand-in, and `PackedExperts.run` checks these parameters."""
    names = {*formats_of(module), *_companions(module)}
    watch.present = [x for x in watch.present if x[0] or x[2] not in names]
    watch.values = [x for x in watch.values if x[0] or x[1] not in names]
