"""patch and unpatch. A patched module gets a subclass of its own class, with another forward.

A forward set on the instance would stay bound to the original in the copies of DataParallel.
"""

import copy
import functools
import warnings
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from torch import nn, strided

from gatefuse.torch._linear.mlp import Save, mlp_mode
from gatefuse.torch._patch.forms import Plan as _Plan  # noqa: F401 (its name in those pickles)
from gatefuse.torch._patch.packed import compressed
from gatefuse.torch._patch.plan import Plan
from gatefuse.torch._patch.planner import Planner
from gatefuse.torch._patch.probe.twin import is_dispatched, own_class
from gatefuse.torch._patch.search import Search
from gatefuse.torch._patch.watch import is_hooked


@dataclass
class PatchReport:
    """By the modules' names: what each now runs, or why it was left alone. It prints as a list.

    `notes` are about the model as a whole.
    """

    patched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = []
        for verb, entries in (("patched", self.patched), ("skipped", self.skipped)):
            for text in dict.fromkeys(entries.values()):
                first, *others = (name for name in entries if entries[name] == text)
                more = f" and {len(others)} more" if others else ""
                lines.append(f"{verb} {first or 'the model'}{more}: {text}")
        lines += (f"note: {note}" for note in self.notes)
        return "\n".join(lines) or "found no gated MLP"


def _new(original: Any) -> nn.Module:
    """Pickles name this function."""
    kind = _subclass_of(original)
    return kind.__new__(kind)


@functools.cache
def _subclass_of(original: type[nn.Module]) -> type[nn.Module]:
    @functools.wraps(original.forward)  # torch.export and FX read its arguments
    def forward(self: Any, *inputs: Any, **keywords: Any) -> Any:
        plan = self.__dict__.get("_gatefuse_plan")  # a wrapper may call this after unpatch
        if plan is not None and (y := plan.run(self, inputs, keywords)) is not None:
            return y
        return original.forward(self, *inputs, **keywords)

    def reduce(self: Any, protocol: int) -> Any:
        state = dict(self.__getstate__())
        state["_gatefuse_plan"] = state.pop("_gatefuse_planner", None)
        return _new, (original,), state

    def set_state(self: Any, state: dict[str, Any]) -> None:
        original.__setstate__(self, state)
        if planner := vars(self).pop("_gatefuse_plan", None):
            found = planner.plan(self)
            plan = found if isinstance(found, Plan) else None
            vars(self).update(_gatefuse_plan=plan, _gatefuse_planner=planner)

    def for_torchscript(self: Any) -> nn.Module:
        twin: nn.Module = copy.copy(self)
        _restore(twin)
        return twin

    members = dict(
        forward=forward,
        __reduce_ex__=reduce,
        __setstate__=set_state,
        __prepare_scriptable__=for_torchscript,
        __module__=original.__module__,
        _gatefuse_plan=None,
    )
    return type(original.__name__, (original,), members)  # libraries go by the name


def _set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    if is_dispatched(module):
        vars(module)["_old_forward"] = MethodType(kind.forward, module)
    module.__class__ = kind


def _restore(module: nn.Module) -> None:
    """Where another library has subclassed ours since, it stays, and only passes calls on."""
    if vars(module).pop("_gatefuse_planner", None):
        del vars(module)["_gatefuse_plan"]
        _set_class(module, own_class(module))


def _align(module: nn.Module) -> None:
    """A weight that is mapped from its file may be misaligned. Each call would then copy it."""
    for x in module.parameters():
        if (
            type(x) is nn.Parameter
            and x.is_cpu
            and x.layout is strided
            and x.data_ptr() % x.itemsize
        ):
            x.data = x.data.clone()


def _describe(module: nn.Module, plan: Plan) -> str:
    text = plan.programs()[module.training].describe(module)
    for name in map(plan.watch.path_of, plan.watch.skipped):
        if is_hooked([vars(module.get_submodule(name))]):
            return f"{text}; its own forward runs while {name} has hooks"
    return text


def patch(
    model: nn.Module, *, save: Save = "preact", fp8: bool = False, ungated: bool = False
) -> PatchReport:
    """Runs the model's gated MLPs and experts on gatefuse, in place. `unpatch` undoes it.

    Only a module that has passed a probe is changed, and its parameters keep their values. `save`
    and `fp8` are those of `gated_mlp`; the report says where FP8 does not apply. With `ungated`,
    MLPs and experts without a gate are taken too. It warns if nothing was patched.
    """
    for name, flag in (("fp8", fp8), ("ungated", ungated)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}; it must be True or False.")
    mlp_mode(save, None, fp8, "auto")
    unpatch(model)
    planner, report = Planner(save, ungated, fp8), PatchReport()
    search = Search(model, planner)
    if search.plans:
        report.notes = tuple(compressed.take_over(model))
    for name, module in model.named_modules():
        if plan := search.plans.get(module):
            report.patched[name] = _describe(module, plan)
            if type(model.get_submodule(name.rpartition(".")[0])).__name__ == "ParamWrapper":
                report.patched[name] += "; PEFT adds its adapters to the stacked weights first"
            _align(module)
            original: Any = own_class(module)
            _set_class(module, _subclass_of(original))
            vars(module).update(_gatefuse_plan=plan, _gatefuse_planner=planner)
        elif module in search.reasons:
            report.skipped[name] = search.reasons[module]
    if not report.patched:
        warnings.warn(f"gatefuse patched nothing: {report}", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every patched module its own forward back."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module.")
    for module in model.modules():
        _restore(module)
        compressed.give_back(module)
