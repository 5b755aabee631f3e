"""Walks a model from its leaves up, and picks the smallest module around each MLP."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from gatefuse._spec import UNGATED
from gatefuse.torch._patch.packed.experts import is_packed
from gatefuse.torch._patch.packed.modules import PackedLinear, PackedStacks
from gatefuse.torch._patch.plan import Plan
from gatefuse.torch._patch.planner import Planner
from gatefuse.torch._patch.probe import structure
from gatefuse.torch._patch.probe.dense import UNGATED_REASON
from gatefuse.torch._patch.probe.structure import Matrix
from gatefuse.torch._patch.probe.trace import NoMLP
from gatefuse.torch._patch.program import Program

_MOST_MATRICES = 6
_MOST_INPUTS = 2  # attention takes more
_INLINE_REASON = "its MLP shares its forward with other blocks, and has no activation to replace"
_CONVOLUTION_REASON = "it is made of convolutions, and has no activation to replace"


@dataclass
class _Rest:
    """What a module holds that may still be part of an MLP further up."""

    matrices: list[Matrix] = field(default_factory=list)
    loose: list[Tensor] = field(default_factory=list)  # other parameters
    planned: list[nn.Module] = field(default_factory=list)  # each has a part of an MLP
    has_blocks: bool = False  # such as attention or a whole MLP, which no probe should run


class Search:
    def __init__(self, model: nn.Module, planner: Planner) -> None:
        self.planner = planner
        self.plans: dict[nn.Module, Plan] = {}
        self.reasons: dict[nn.Module, str] = {}
        self._rests: dict[nn.Module, _Rest] = {}
        self._visit(model)
        if not self.plans:
            self._plan_activations([model], planner.ungated)

    def _visit(self, module: nn.Module) -> _Rest:
        if module not in self._rests:
            self._rests[module] = self._examine(module)
        return self._rests[module]

    def _examine(self, module: nn.Module) -> _Rest:
        if _is_closed(module):
            return _Rest(has_blocks=True)
        if type(module).__name__ == "ParamWrapper":  # PEFT's, whose own matrices are in no MLP
            return self._visit(module._modules["base_layer"])  # type: ignore[arg-type]
        if matrix := self.planner.matrix_of(module):
            return _Rest([matrix])
        below = [self._visit(child) for child in module.children()]
        rest = _Rest(
            [matrix for each in below for matrix in each.matrices],
            [*module.parameters(recurse=False), *(x for each in below for x in each.loose)],
            [part for each in below for part in each.planned],
            any(each.has_blocks for each in below),
        )
        if type(module).forward is nn.Module.forward:  # a list, whose owner does the work
            return rest
        if is_packed(module) or (
            structure.looks_like_experts(module, rest.loose) and not rest.has_blocks
        ):
            if rest.matrices:
                self.reasons[module] = "its experts share its forward with other projections"
            elif isinstance(found := self.planner.plan(module), Plan):
                self.plans[module] = found
            else:
                self.reasons[module] = str(found.reason)
            if module in self.reasons and isinstance(type(module), PackedStacks):
                self.reasons[module] += "; it unpacks its weights for each call, which is slow"
            return _Rest(has_blocks=True)
        if rest.matrices and self._plan_dense(module, rest):
            return _Rest(has_blocks=True)
        return _Rest(has_blocks=True) if rest.has_blocks else rest

    def _plan_dense(self, module: nn.Module, rest: _Rest) -> bool:
        """Returns whether the search ends here."""
        matrices = rest.matrices
        gated = structure.looks_gated(
            matrices, is_alone=not rest.has_blocks and len(matrices) <= _MOST_MATRICES
        )
        ungated = structure.looks_ungated(matrices)
        inputs = len(structure.arguments_of(module)[0])
        if any(len(self.planner.matrices_in(part)) == len(matrices) for part in rest.planned):
            return False  # it only wraps the part that has them all
        if rest.has_blocks or len(matrices) > _MOST_MATRICES:
            reason = _INLINE_REASON if gated or self.planner.ungated else UNGATED_REASON
        elif not _may_gate(matrices):
            reason = _CONVOLUTION_REASON if self.planner.ungated else UNGATED_REASON
            gated = False
        elif not 0 < inputs <= _MOST_INPUTS:
            reason = f"its forward takes {inputs} arguments" if len(matrices) > 2 or ungated else ""
        elif isinstance(found := self.planner.plan(module), Plan):
            is_whole = all(isinstance(each, Program) and each.has_down for each in found.programs())
            if is_whole or not rest.planned:
                for part in rest.planned:
                    del self.plans[part]
                self.plans[module], rest.planned = found, [module]
            return is_whole
        else:
            reason = "" if isinstance(found.reason, NoMLP) else str(found.reason)
            ungated |= (
                reason == UNGATED_REASON and len(matrices) == 2 and matrices[0].kind is not None
            )

        if not rest.planned:
            rest.planned = self._plan_activations(list(module.children()), ungated)
        if reason and (gated or ungated) and not rest.planned:
            self.reasons[module] = reason
        return len(matrices) > 1

    def _plan_activations(self, parts: list[nn.Module], ungated: bool) -> list[nn.Module]:
        """Those that are modules of their own, where nothing more can be fused."""
        parts = [part for part in parts if not [*part.parameters(), *part.buffers()]]
        for part in parts:
            if not 0 < len(structure.arguments_of(part)[0]) <= _MOST_INPUTS:
                continue
            found = self.planner.plan(part)
            if isinstance(found, Plan) and isinstance(route := found.programs()[0], Program):  # noqa: SIM102
                if ungated or route.dense.spec.layout != UNGATED:
                    self.plans[part] = found
        return [part for part in parts if part in self.plans]


def _is_closed(module: nn.Module) -> bool:
    """Whether it is TorchScript, or runs on gatefuse already."""
    if isinstance(module, PackedLinear):
        return False
    homes = "torch.jit", "gatefuse.compat", "gatefuse.torch"
    if type(module).__module__.startswith(homes):
        return True
    return str(getattr(type(module).forward, "__module__", "")).startswith(homes)


def _may_gate(matrices: list[Matrix]) -> bool:
    """Convolutions take long to probe, and most are in no MLP."""
    if any(each.kind is not None for each in matrices):
        return True
    widths = [each.inputs for each in matrices]
    return any(each.outputs == 2 * width for each in matrices for width in widths)
