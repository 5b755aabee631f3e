"""Notices any change to what a module's forward reads."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as hooks

from gatefuse.torch._patch.hub import has_hub_forward

AttributePath = tuple[str, ...]
MISSING: Any = "no such attribute"  # a compiler can compare a string


def is_hooked(states: Iterable[dict[str, Any]]) -> bool:
    """Whether a hook would notice if the call of one of these modules were skipped.

    It takes their `__dict__`, since an attribute of a module takes three times as long to read.
    """
    for state in states:
        if (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
        ):
            return True
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


@dataclass(slots=True)
class Watch:
    """Goes by names and values, so that one serves all the layers of a model, and their copies.

    Most entries start with an owner and a name. Owner 0 is the module, and `parts` are the others.
    """

    # Children and configs, each with its class if that matters.
    parts: list[tuple[int, str, type | None]] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)  # the children whose calls are
    modal: list[int] = field(default_factory=list)  # children that must share the module's mode
    present: list[tuple[int, str, str]] = field(default_factory=list)  # in that store, as anything
    values: list[tuple[int, str, tuple[Any, ...]]] = field(default_factory=list)  # any of these
    keys: list[tuple[int, str, tuple[str, ...]]] = field(default_factory=list)  # of containers
    bound: list[tuple[int, str, Any]] = field(default_factory=list)  # methods, as attributes
    # Functions of a class, or else of an owner's, with the code that a reload swaps in place.
    methods: list[tuple[int, Any, str, Any, Any]] = field(default_factory=list)
    compiles: bool = True  # not with NumPy's numbers, which to a compiler are tensors

    def holds(self, module: nn.Module, only_settings: bool = False) -> bool:
        """It runs on every call, and getattr finds a child or a parameter only after failing."""
        if not self.compiles and is_compiling():
            return False
        owners: list[Any] = [module]
        states = [module.__dict__]
        for owner, name, kind in self.parts:
            part = (
                states[owner]["_modules"].get(name) if kind else getattr(owners[owner], name, None)
            )
            if part is None or (kind and type(part) is not kind):
                return False
            owners.append(part)
            states.append(part.__dict__ if isinstance(part, nn.Module) else {})
        for owner, store, name in self.present:
            # A replica of DataParallel has its parameters as attributes.
            if states[owner][store].get(name) is None and (
                store == "_modules" or getattr(owners[owner], name, None) is None
            ):
                return False
        for owner, name, allowed in self.values:
            state = states[owner]
            value = state[name] if name in state else getattr(owners[owner], name, MISSING)
            # Dynamo 2.11 does not find a tuple with `in`.
            if isinstance(value, Tensor) or (value != allowed[0] and value not in allowed):
                return False
        for owner, base, name, function, code in self.methods:
            found: Any = getattr(base or type(owners[owner]), name, None)
            if found is not function or (code and found.__code__ is not code):
                return False
            is_replaced = base is None and name in states[owner]
            if is_replaced and not (name == "forward" and has_hub_forward(states[owner])):
                return False
        for owner, name, function in self.bound:
            if getattr(getattr(owners[owner], name, None), "__func__", None) is not function:
                return False
        for owner, name, keys in self.keys:
            if tuple(states[owner][name]) != keys:
                return False
        if only_settings:
            return True
        for owner in self.modal:
            if states[owner]["training"] != states[0]["training"]:
                return False
        return not (self.skipped and is_hooked(map(states.__getitem__, self.skipped)))

    def path_of(self, owner: int) -> str:
        holder, name, _ = self.parts[owner - 1]
        return f"{self.path_of(holder)}.{name}" if holder else name
