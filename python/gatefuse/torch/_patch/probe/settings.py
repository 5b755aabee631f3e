"""Which values a watch can compare, and a stand-in for the objects that hold such values."""

import enum
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

from gatefuse.torch._patch.watch import AttributePath

SCALARS = type(None), bool, int, float, str, np.generic, enum.Enum, torch.dtype, torch.device
CONTAINERS = tuple, list, set, frozenset, dict, torch.Size


class Mismatch(Exception):
    """The module is left alone, for this reason."""


def is_constant(value: Any, is_reachable: bool = True) -> bool:
    """Whether comparing it with a copy notices every change. No copy reaches into a closure."""
    if type(value) in CONTAINERS:
        items = value.values() if isinstance(value, dict) else value
        is_fixed = is_reachable or isinstance(value, (tuple, frozenset))
        return is_fixed and all(is_constant(each, is_reachable) for each in items)
    if isinstance(value, functools.partial):
        return is_constant((value.func, *value.args, *value.keywords.values()), False)
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return all(isinstance(each, FunctionType) or is_constant(each, False) for each in cells)
    if inspect.isbuiltin(value):  # unless it is bound to an object, as a list's append is
        return isinstance(value.__self__, (type(None), type, ModuleType)) or "torch" in str(
            value.__module__
        )
    return inspect.ismethoddescriptor(value) or isinstance(value, (*SCALARS, type, ModuleType))


def snapshot(value: Any) -> Any:
    if type(value) is dict:
        return {key: snapshot(each) for key, each in value.items()}
    return type(value)(map(snapshot, value)) if type(value) in CONTAINERS else value


class Settings:
    """Stands for a config, or any other object of which the forward only reads attributes."""

    def __init__(
        self, read: Callable[[AttributePath], Any], path: AttributePath, kind: type
    ) -> None:
        object.__setattr__(self, "_of", (read, path, kind))

    def __getattribute__(self, name: str) -> Any:
        read, path, kind = object.__getattribute__(self, "_of")
        return kind if name == "__class__" else read((*path, name))

    def __setattr__(self, name: str, value: Any) -> None:
        path = object.__getattribute__(self, "_of")[1]
        raise Mismatch(f"its forward also changes {'.'.join((*path, name))}")

    def _refuse(self, *_: Any) -> NoReturn:
        raise unwatchable(object.__getattribute__(self, "_of")[1])

    __bool__ = __eq__ = __ne__ = __hash__ = __len__ = __getitem__ = __contains__ = _refuse


def unwatchable(path: AttributePath) -> Mismatch:
    return Mismatch(f"its forward uses {'.'.join(path)}, which cannot be watched for changes")
