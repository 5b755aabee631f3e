"""Records the PyTorch calls of one forward as an FX graph, with the value of each.

FX's own tracer runs on proxies, which a forward can tell from tensors. This one runs on tensors.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode, resolve_name

from gatefuse.torch._patch.probe.settings import Mismatch
from gatefuse.torch._patch.probe.twin import Twin
from gatefuse.torch._patch.watch import AttributePath

_CASTS = "to", "type", "type_as", "float", "half", "bfloat16"
# The same for every input that a plan takes, or tried for each.
_FIXED = "ndim", "dim", "is_floating_point"
_SPLITS = "split", "chunk", "tensor_split"
_SIZE_REASON = "its forward depends on the size of its input"
_SIZES = "shape", "size", "numel"


class NoMLP(Mismatch):
    """It is attention, or a router."""


_NO_MLP = {"softmax", "log_softmax", "scaled_dot_product_attention", "topk", "baddbmm"}


class _Size(int):
    """One that may differ on another call, so that the graph must compute it too."""

    node: Node

    def __new__(cls, value: int, node: Node) -> "_Size":
        size = super().__new__(cls, value)
        size.node = node
        return size

    def _branch(self, *_: Any) -> Any:
        raise Mismatch(_SIZE_REASON)

    def __bool__(self) -> bool:
        """An empty input then keeps the module's own forward."""
        if self.node.target not in (operator.getitem, "size", "numel", operator.mul):
            self._branch()
        next(iter(self.node.graph.nodes)).meta["needs_rows"] = True
        return True

    def __gt__(self, other: Any) -> Any:
        return bool(self) if type(other) is int and other == 0 else self._branch()

    def __eq__(self, other: object) -> bool:
        return not self > other

    __ne__ = __gt__
    __lt__ = __le__ = __ge__ = __hash__ = __int__ = __float__ = _branch
    __truediv__ = __rtruediv__ = __pow__ = __neg__ = _branch


def _define_arithmetic(function: Callable[[int, int], int]) -> None:
    def combine(left: Any, right: Any) -> Any:
        if not isinstance(left, int) or not isinstance(right, int):
            return NotImplemented
        nodes = [each.node if isinstance(each, _Size) else each for each in (left, right)]
        graph = next(each for each in nodes if isinstance(each, Node)).graph
        value = function(int.__int__(left), int.__int__(right))
        return _Size(value, graph.call_function(function, tuple(nodes)))

    setattr(_Size, f"__{function.__name__}__", combine)
    setattr(_Size, f"__r{function.__name__}__", lambda right, left: combine(left, right))


for _function in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod):
    _define_arithmetic(_function)


def _autocast_state() -> list[Any]:
    return [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")]


def _falls_short(index: Any, result: Tensor) -> bool:
    """Whether a slice of a fixed length has reached past the end."""
    slices = [x for x in (index if type(index) is tuple else [index]) if type(x) is slice]
    ranges = [(x.start or 0, x.stop, x.step or 1) for x in slices]
    fixed = [each for each in ranges if all(type(x) is int and x >= 0 for x in each)]
    return any(len(range(*each)) not in result.shape for each in fixed)


def is_data(node: Node) -> bool:
    """Whether it holds tensors, and not a size, a dtype or a module."""
    return "value" in node.meta


def remove_unused(graph: Graph) -> None:
    """But for calls, any of which may change a tensor."""
    for node in reversed(graph.nodes):
        is_pure = node.target is operator.getitem or not is_data(node) or "tensor" in node.meta
        if is_pure and not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


class Trace(TorchFunctionMode):
    """The graph takes the module, a Dense and the inputs.

    A node's meta has its `value`; the path of a `leaf` that it calls, or of a `tensor` that it
    fetches; and whether it is `random`, or ran with `no_grad`.
    """

    def __init__(self, twin: Twin, inputs: Sequence[Tensor], grad: bool = True) -> None:
        super().__init__()
        self.twin, self.graph = twin, Graph()
        self.module, self.dense = self.graph.placeholder("module"), self.graph.placeholder("dense")
        self._nodes: dict[int, tuple[Node, Tensor]] = {}  # the tensor keeps its id its own
        self._read: dict[Any, list[Node]] = {}  # from which a dtype or a device may have come
        self._autocast = _autocast_state()
        self._devices: set[Node] = set()
        self._latest = ""  # the name of the last call
        inputs = [x.clone() for x in inputs]
        for number, x in enumerate(inputs):
            self._bind(self.graph.placeholder(f"x{number}"), x)
        before, twin.call_leaf = twin.call_leaf, self._call_leaf
        try:
            with torch.set_grad_enabled(grad), self:
                self.result = twin.forward(*inputs)
        finally:
            twin.call_leaf = before
        results = self.result if type(self.result) is tuple else (self.result,)
        if not results or not isinstance(results[0], Tensor):
            raise Mismatch(f"its forward returns a {type(self.result).__name__}")
        if any(x._version for x in inputs):
            raise Mismatch("its forward also changes its input")
        self.graph.output(self._arguments(self.result))
        if not all(node.users for node in self._devices):
            raise Mismatch("its forward depends on the device")
        remove_unused(self.graph)

    def steps(self) -> list[Any]:
        """What must not depend on the input, with casts left out, since T5 casts only at need."""

        def constants(each: Any) -> Any:
            return None if isinstance(each, (Node, torch.dtype)) else each

        return [
            (node.target, node.meta.get("leaf"), map_aggregate((node.args, node.kwargs), constants))
            for node in self.graph.nodes
            if "random" in node.meta and is_data(node) and node.target not in _CASTS
        ]

    def fetch(self, path: AttributePath) -> Node:
        node = self.module
        owner: Any = self.twin.real
        for name in path:
            if name in getattr(owner, "_modules", ()):  # faster than getattr
                children = self.graph.call_function(getattr, (node, "_modules"))
                node = self.graph.call_function(operator.getitem, (children, name))
            else:
                node = self.graph.call_function(getattr, (node, name))
            owner = getattr(owner, name, None)
        return node

    def _bind(self, node: Node, value: Any) -> None:
        node.meta["value"] = value.detach().clone() if isinstance(value, Tensor) else None
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node, value
        elif isinstance(value, (tuple, list)):
            for place, each in enumerate(value):
                self._bind(self.graph.call_function(operator.getitem, (node, place)), each)
        elif value is not None:
            raise Mismatch(f"its forward depends on the values of a tensor, through {self._latest}")

    def _argument(self, value: Any) -> Any:
        if isinstance(value, _Size):
            return value.node
        if value is torch.float64 or isinstance(value, torch.device):
            sources = self._read.get(value, [value])  # the last that is unused, as in brackets
            return next(
                (each for each in sources[::-1] if not getattr(each, "users", 0)), sources[-1]
            )
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            path = next((path for path, x in self.twin.tensors.items() if x is value), None)
            if path is None:
                raise Mismatch("its forward uses a tensor that is not the module's")
            node = self.fetch(path)
            node.meta.update(value=None, tensor=path)
            self._nodes[id(value)] = node, value
        return self._nodes[id(value)][0]

    def _arguments(self, values: Any) -> Any:
        return map_aggregate(
            tuple(values) if type(values) is torch.Size else values, self._argument
        )

    def _record(self, op: str, target: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        args = tuple(map(self._arguments, args))
        kwargs = {name: self._arguments(value) for name, value in kwargs.items()}
        if _autocast_state() != self._autocast:
            raise Mismatch("its forward switches autocast")
        state = torch.get_rng_state()
        result = run()
        node = self.graph.create_node(op, target, args, kwargs)
        node.meta["random"] = not torch.equal(state, torch.get_rng_state())
        node.meta["no_grad"] = not torch.is_grad_enabled()
        return node, result

    def _call_leaf(self, path: AttributePath, call: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = self.fetch(path), *args
        node, result = self._record(
            "call_method", "__call__", arguments, kwargs, lambda: call(*args, **kwargs)
        )
        node.meta["leaf"] = path
        self._bind(node, result)
        if path in self.twin.projections and isinstance(x := node.args[-1], Node):
            widths = [each.meta["value"].shape for each in x.users if "leaf" in each.meta]
            if widths.count(result.shape) == 3:
                raise NoMLP("it makes queries, keys and values")
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.twin.is_watching:
            return func(*args, **kwargs)
        words = (resolve_name(func) or getattr(func, "__name__", "")).split(".")
        name = words[-2] if words[-1] == "__get__" else words[-1]
        self._latest = name
        if name in _NO_MLP:
            raise NoMLP(f"its forward calls {name}")
        if name in _FIXED or name == "_set_grad_enabled" or "_record_function" in "".join(words):
            return func(*args, **kwargs)
        if words[-1] == "__get__":
            step: Any = "call_function", getattr, (args[0], name), {}
        elif words[:2] == ["torch", "Tensor"]:
            step = "call_method", name, args, kwargs
        else:
            step = "call_function", func, args, kwargs

        plain: Any = map_aggregate(
            (args, kwargs), lambda x: int.__int__(x) if type(x) is _Size else x
        )
        node, result = self._record(*step, lambda: func(*plain[0], **plain[1]))  # type: ignore[call-arg]
        if isinstance(result, (torch.dtype, torch.device)):
            self._read.setdefault(result, []).append(node)
            self._devices |= {node} if isinstance(result, torch.device) else set()
        elif name in _SIZES:
            return self._sizes(node, result)
        else:
            self._bind(node, result)
        if (name in _SPLITS and len(result) == 1) or (
            name == "__getitem__" and _falls_short(plain[0][1], result)
        ):
            raise Mismatch(_SIZE_REASON)  # a larger input would go in several chunks
        return result

    def _sizes(self, node: Node, sizes: Any) -> Any:
        if isinstance(sizes, int):
            return _Size(sizes, node)
        axes = [*range(len(sizes) - 1), -1]  # so that the last is right for any rank
        return torch.Size(
            _Size(size, self.graph.call_function(operator.getitem, (node, axis)))
            for axis, size in zip(axes, sizes, strict=False)
        )
