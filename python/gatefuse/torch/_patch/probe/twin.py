"""A stand-in for a module, which notes what its forward reads.

It has the module's code and settings, no hooks, and random weights on the CPU. So the real ones may
be huge, quantized or not yet loaded, the gates can reach any clamp, and the module stays untouched.
"""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, conv2d, conv3d, linear
from torch.nn.utils.parametrize import is_parametrized

from gatefuse.torch._patch.hub import has_hub_forward
from gatefuse.torch._patch.probe.settings import (
    SCALARS,
    Mismatch,
    Settings,
    is_constant,
    snapshot,
    unwatchable,
)
from gatefuse.torch._patch.watch import MISSING, AttributePath, Watch

_RANK = 8  # of a projection's stand-in
_MOST_ELEMENTS = 2**27
_MOST_FEATURES = 2**18  # of a projection; a probe's time and memory grow with them
_STORES = "_modules", "_parameters", "_buffers"
_INTERNALS = vars(nn.Module()).keys() | {
    "__dict__",
    "__class__",
    "_call_impl",
    "_compiled_call_impl",
}
_CONVOLUTIONS = {nn.Conv1d: conv1d, nn.Conv2d: conv2d, nn.Conv3d: conv3d}


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def is_dispatched(module: nn.Module) -> bool:
    """Whether accelerate's wrapper, which a `device_map` adds, calls the class's own forward."""
    inner = vars(module).get("_old_forward")
    return "_hf_hook" in vars(module) and inner == MethodType(type(module).forward, module)


def peek(module: nn.Module, name: str) -> Any:
    """Computing a parametrized tensor can update buffers, so its parametrizations stand for it."""
    holder = module.parametrizations if is_parametrized(module, name) else module
    return getattr(holder, name, None)


def own_class(module: nn.Module) -> type[nn.Module]:
    """Without the subclass that an earlier `patch` gave it."""
    kind = type(module)
    return kind.__bases__[0] if "_gatefuse_plan" in vars(kind) else kind


class Twin:
    """`projections` has the inputs and outputs of the children that are replaced by thin ones.

    Those, and unless `opens_all` the children with tensors of their own, are leaves: the forward
    calls them, and what they do inside is their affair. `sizes` shrinks the tensors, and the
    numbers among the attributes with them.
    """

    def __init__(
        self,
        real: nn.Module,
        projections: Mapping[nn.Module, tuple[int, int]],
        sizes: Mapping[int, int],
        opens_all: bool = False,
    ) -> None:
        self.real, self.sizes = real, sizes
        self.overrides: dict[AttributePath, Any] = {}
        self.gains = torch.ones(1)  # for the rows of each projection's result, in turn
        self.is_watching = False
        self.call_leaf: Callable[..., Any] = lambda path, call, *args, **kw: call(*args, **kw)
        self.tensors: dict[AttributePath, Tensor] = {}
        self.leaves: set[AttributePath] = set()
        self.projections: set[AttributePath] = set()
        self._reads: set[AttributePath] = set()
        self._values: dict[AttributePath, Any] = {}
        self._originals: dict[AttributePath, Tensor] = {}
        self._twins: list[tuple[nn.Module, nn.Module]] = []  # a child may be there twice
        self.module = self._copy(real, (), projections, opens_all)

    def _copy(
        self,
        real: Any,
        path: AttributePath,
        projections: Mapping[Any, tuple[int, int]],
        opens_all: bool,
    ) -> nn.Module:
        def has(store: dict[str, Any]) -> bool:
            return any(each is not None for each in store.values())

        is_projection = real in projections
        if is_projection or (path and not opens_all and has(real._parameters | real._buffers)):
            self.leaves.add(path)
        twin = object.__new__(self._spy_class(real, path))
        self._twins.append((real, twin))
        nn.Module.__init__(twin)
        if is_projection:
            self.projections.add(path)
            vars(twin)["forward"] = self._thin_projection(twin, real, path, *projections[real])
            return twin
        if type(real) in _CONVOLUTIONS and real.groups == 1:
            vars(twin)["forward"] = self._thin_convolution(twin, real, path)
            return twin
        for store in ("_parameters", "_buffers"):
            for name, value in vars(real)[store].items():
                vars(twin)[store][name] = (
                    None if value is None else self._like((*path, name), value)
                )
        for name, child in real._modules.items():
            twin._modules[name] = (
                None if child is None else self._copy(child, (*path, name), projections, opens_all)
            )
        return twin

    def _thin_projection(
        self, twin: nn.Module, real: Any, path: AttributePath, inputs: int, outputs: int
    ) -> Callable[[Tensor], Tensor]:
        if max(inputs, outputs) > _MOST_FEATURES:
            raise Mismatch(f"{'.'.join(path)} is too large for a probe")
        first = self._add((*path, "first"), torch.randn(_RANK, inputs) / math.sqrt(inputs))
        second = self._add((*path, "second"), torch.randn(outputs, _RANK) / math.sqrt(_RANK))
        bias = self._add((*path, "bias"), torch.randn(outputs) / 8)
        # Only a forward that bypasses the projection reads this one's values.
        shape: Any = getattr(peek(real, "weight"), "shape", ())
        shape = shape if tuple(shape) == (inputs, outputs) else (outputs, inputs)
        weight = self._add((*path, "weight"), torch.randn(shape[0], 1) / math.sqrt(inputs), shape)
        has_bias = peek(real, "bias") is not None
        twin._parameters.update(weight=weight, bias=bias if has_bias else None)  # type: ignore[call-overload]

        def forward(x: Tensor) -> Tensor:
            y = linear(linear(x, first), second, bias)
            return y * self.spread(y)

        return forward

    def _thin_convolution(
        self, twin: nn.Module, real: Any, path: AttributePath
    ) -> Callable[[Tensor], Tensor]:
        outputs, kernel = real.out_channels, (real.in_channels, *real.kernel_size)
        first = torch.randn(_RANK, *kernel) / math.sqrt(math.prod(kernel))
        second = torch.randn(outputs, _RANK, *[1] * len(real.kernel_size)) / math.sqrt(_RANK)
        first, second = self._add((*path, "first"), first), self._add((*path, "second"), second)
        weight = self._add((*path, "weight"), first[:1].detach(), (outputs, *kernel))
        twin._parameters.update(weight=weight)  # type: ignore[call-overload]
        return lambda x: _CONVOLUTIONS[type(real)](real._conv_forward(x, first, None), second)

    def spread(self, x: Tensor) -> Tensor:
        """The gain of each row."""
        rows = torch.arange(math.prod(x.shape[:-1])) % len(self.gains)
        return self.gains[rows].view(*x.shape[:-1], 1).to(x.dtype)

    def _add(self, path: AttributePath, values: Tensor, shape: Any = None) -> Tensor:
        values = self._originals[path] = values.float() if values.is_floating_point() else values
        self.tensors[path] = nn.Parameter(values.expand(shape or values.shape), requires_grad=False)
        return self.tensors[path]

    def _like(self, path: AttributePath, real: Tensor) -> Tensor:
        shape = [self.sizes.get(size, size) for size in real.shape]
        if math.prod(shape) > _MOST_ELEMENTS:
            raise Mismatch(f"{'.'.join(path)} is too large for a probe")
        if not real.is_floating_point():
            values = torch.zeros(shape, dtype=real.dtype)
        elif len(shape) < 2:
            values = torch.rand(shape) + 0.5  # it may be a variance
        else:
            values = torch.randn(shape) / math.sqrt(max(1, *shape[1:]))
        self._add(path, values).requires_grad_(
            isinstance(real, nn.Parameter) and values.is_floating_point()
        )
        return self.tensors[path]

    def cast(self, dtype: torch.dtype, below: AttributePath = ()) -> None:
        for path, values in self._originals.items():
            if values.is_floating_point() and path[: len(below)] == below:
                self.tensors[path].data = values.to(dtype).expand(self.tensors[path].shape)

    def train(self, training: bool) -> None:
        for _, twin in self._twins:
            vars(twin)["training"] = training

    @contextmanager
    def watching(self, is_watching: bool = True) -> Iterator[None]:
        before, self.is_watching = self.is_watching, is_watching
        try:
            yield
        finally:
            self.is_watching = before

    def forward(self, *inputs: Any) -> Any:
        with self.watching():
            result = own_class(self.real).forward(self.module, *inputs)
        for path, value in self._values.items():
            real = self._real(path)
            if type(real) in (list, set, dict) and not self._is_in_leaf(path):
                same = len(value) == len(real) and (not is_constant(real) or value == real)
                if not same:
                    raise Mismatch(f"its forward also changes {'.'.join(path)}")
        return result

    def _is_in_leaf(self, path: AttributePath) -> bool:
        return any(path[:length] in self.leaves for length in range(len(path)))

    def _spy_class(self, real: nn.Module, path: AttributePath) -> type[nn.Module]:
        def getattribute(twin: nn.Module, name: str) -> Any:
            if self.is_watching and (name not in _INTERNALS or name in (*_STORES, "training")):
                self._reads.add((*path, name))
            state = object.__getattribute__(twin, "__dict__")
            is_data = name in vars(real) or not hasattr(getattr(type(real), name, None), "__get__")
            if name == "forward" and (is_dispatched(real) or has_hub_forward(vars(real))):
                is_data = False
            if path in self.projections and name in ("weight", "bias"):  # PEFT's are properties
                is_data = True
            if name in state or name in _INTERNALS or not is_data:
                return object.__getattribute__(twin, name)
            for store in _STORES:
                if name in state.get(store, ()):
                    return state[store][name]
            return self.read((*path, name))

        def set_attribute(twin: nn.Module, name: str, value: Any) -> None:
            if self.is_watching:
                raise Mismatch(f"its forward also changes {'.'.join((*path, name))}")
            nn.Module.__setattr__(twin, name, value)

        def call(twin: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not self.is_watching:
                return twin.forward(*args, **kwargs)
            if path not in self.leaves:
                self._reads.add((*path, "__call__"))
                return twin.forward(*args, **kwargs)
            self._reads.add(path)
            with self.watching(False):
                return self.call_leaf(path, twin.forward, *args, **kwargs)

        def missing(twin: nn.Module, name: str) -> Any:
            raise AttributeError(f"{type(real).__name__} has no attribute {name!r}")

        members = dict(
            __getattribute__=getattribute,
            __getattr__=missing,
            __setattr__=set_attribute,
            _call_impl=call,
        )
        return type(type(real).__name__, (own_class(real),), members)

    def _real(self, path: AttributePath) -> Any:
        return functools.reduce(lambda owner, name: getattr(owner, name, MISSING), path, self.real)

    def read(self, path: AttributePath) -> Any:
        """The stand-in for an attribute."""
        if self.is_watching:
            self._reads.add(path)
        if path in self.overrides:
            return self.overrides[path]
        if path not in self._values:
            if (value := self._real(path)) is MISSING:
                raise AttributeError(path[-1])
            self._values[path] = self._stand_in(path, value)
        return self._values[path]

    def _stand_in(self, path: AttributePath, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._like(path, value)
        for real, twin in self._twins if isinstance(value, MethodType) else ():
            if value.__self__ is real:
                return MethodType(value.__func__, twin)
        if type(value) is int:
            return self.sizes.get(value, value)
        if is_constant(value):
            return snapshot(value)
        if not self.is_watching and isinstance(value, Collection):
            return copy.copy(value)
        if callable(value) or isinstance(value, (list, tuple, set)):
            if self.is_watching:
                raise unwatchable(path)
            return value
        return Settings(self.read, path, type(value))

    def watch(self, allowed: Mapping[AttributePath, tuple[Any, ...]]) -> Watch:
        """For all that has been read. `allowed` has further values that attributes may take."""
        watch = Watch()
        owners: dict[AttributePath, int] = {(): 0}
        _watch_method(watch, 0, own_class(self.real), "forward", is_patched=True)
        paths = {path[:length] for path in self._reads for length in range(1, len(path) + 1)}
        holders = {path[:-1] for path in paths}
        for path in sorted(paths):
            holder, name, value = self._real(path[:-1]), path[-1], self._real(path)
            owner, is_module = owners[path[:-1]], isinstance(holder, nn.Module)
            member = inspect.getattr_static(type(holder), name, None)
            is_child = isinstance(value, nn.Module)
            # A property counts as a method, and what it reads is watched too.
            state = getattr(holder, "__dict__", {})
            is_method = isinstance(member, (FunctionType, property)) and (
                name not in state or (name == "forward" and has_hub_forward(state))
            )
            if is_module and name in _STORES:
                watch.keys.append((owner, name, tuple(value)))
            elif is_module and name == "training":
                watch.modal += [owner] * (owner != 0)
            elif is_module and is_method and path[:-1] not in self.projections:
                watch.skipped += [owner] * (name == "__call__")
                _watch_method(watch, owner, type(holder), name)
            elif isinstance(value, MethodType):
                watch.bound.append((owner, name, value.__func__))
            elif isinstance(value, functools.partial) and is_constant(value):
                watch.parts.append((owner, name, None))  # each layer has its own, so by its fields
                for field in ("func", "args", "keywords"):
                    watch.values.append(
                        (len(watch.parts), field, (snapshot(getattr(value, field)),))
                    )
            elif is_constant(value):
                watch.compiles &= not isinstance(value, np.generic)
                watch.values.append((owner, name, (snapshot(value), *allowed.get(path, ()))))
            elif path in holders or not is_module or (is_child and path not in self.projections):
                # A forward may ask for the class of any child but a projection, which PEFT wraps.
                is_fixed = is_child and path not in self.projections
                watch.parts.append((owner, name, type(value) if is_fixed else None))
                owners[path] = len(watch.parts)
            else:
                store = "_modules" if is_child else "_parameters"
                watch.present.append((owner, store, name))
        return watch


def _watch_method(
    watch: Watch, owner: int, kind: type, name: str, is_patched: bool = False
) -> None:
    """In the bases too, which super() reaches."""
    bases = [base for base in kind.__mro__ if name in vars(base) and base is not nn.Module]
    for base in (kind if is_patched else None, *bases[1:]):
        function = getattr(base or kind, name)
        code = None if name == "__call__" else getattr(function, "__code__", None)
        watch.methods.append((owner, base, name, function, code))
        for read in code.co_names if code else ():  # perhaps from the class, and not from self
            if isinstance(value := getattr(kind, read, None), SCALARS) and value is not None:
                watch.methods.append((owner, kind, read, value, None))
