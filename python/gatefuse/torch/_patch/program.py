"""A module's recorded forward, with gatefuse in place of its MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gatefuse._spec import UNGATED
from gatefuse.torch._linear.mlp import Save
from gatefuse.torch._linear.tables import has_codebook
from gatefuse.torch._patch import fp8
from gatefuse.torch._patch.dense import Dense
from gatefuse.torch._patch.packed import known
from gatefuse.torch._patch.projections import Projection
from gatefuse.torch._patch.recompute import has_buffers, save_less
from gatefuse.torch._patch.watch import AttributePath


@dataclass
class Program:
    function: Callable[..., Any]  # of a GraphModule that it never reads, module, dense and inputs
    dense: Dense
    fused: tuple[AttributePath, ...]  # the projections that `dense.run` gets
    has_down: bool  # whether a projection follows the activation, fused or not
    obstacle: str  # what keeps the MLP from being one call, if anything
    save: Save  # for the whole program, where there is an obstacle
    needs_rows: bool  # the forward has a case of its own for an empty input
    wants_fp8: bool = False

    def use_fp8(self) -> None:
        self.wants_fp8 = True
        if not self.obstacle:
            self.dense.fp8_recipe = fp8.recipe_like(self.dense.recipe)

    def run(self, module: nn.Module, *inputs: Tensor) -> Any:
        """None if no probe has had such inputs."""
        x = inputs[0]
        for other in inputs[1:]:
            if other.dtype != x.dtype or other.ndim != x.ndim:
                return None
        if self.needs_rows and any(each.numel() == 0 for each in inputs):
            return None
        if self.save == "preact":
            return self.function(None, module, self.dense, *inputs)
        return save_less(self.save, self.obstacle, self.function, None, module, self.dense, *inputs)

    def describe(self, module: nn.Module) -> str:
        spec, obstacle = self.dense.spec, self.obstacle
        layers = [module.get_submodule(".".join(path)) for path in self.fused]
        found = self.dense.read(*layers)
        packed = "" if isinstance(found, str) else _describe_projections(found)
        if isinstance(found, str) or not self.fused:
            call = "activate" if spec.layout == UNGATED else "glu"
            obstacle = found if isinstance(found, str) and self.fused else obstacle
        elif obstacle:
            call = "linear_act" if spec.layout == UNGATED else "gated_linear"
        else:
            call = "an ungated MLP" if spec.layout == UNGATED else "gated_mlp"
            reason = None
            if self.wants_fp8 and isinstance(self.dense.parameters(*layers), str):
                reason = "it has adapters or quantized weights"
            elif self.wants_fp8:
                reason = fp8.obstacle_in(found[0].weight, found[-1].weight)
            return f"{spec.act} in {call}, {fp8.describe(self.dense.save, reason)}{packed}"
        keeps = (self.save == "input" and has_buffers(module)) or (
            self.dense.save == "input" and has_buffers(*layers)
        )
        note = "; it keeps its activations, since a part has buffers" if keeps else ""
        note += "; so it is not in FP8" * self.wants_fp8
        return f"{spec.act} in {call}, since {obstacle}{packed}{note}"


def _describe_projections(found: list[Projection]) -> str:
    ranks = sorted({each.adapter.a.shape[0] for each in found if each.adapter is not None})
    text = f", with LoRA of rank {' and '.join(map(str, ranks))}" if ranks else ""
    kinds = {x.weight.quant_state.quant_type.upper() for x in found if has_codebook(x.weight)}
    if kinds:
        return f"{text}, on packed {' and '.join(sorted(kinds))} weights"
    return text + known.describe(known.packing_of_layer(each.base) for each in found)
