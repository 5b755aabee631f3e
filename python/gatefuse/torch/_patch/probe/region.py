"""Finds the activation in a recorded forward, and puts gatefuse in its place."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from gatefuse import _spec
from gatefuse._spec import Layout, Spec
from gatefuse.torch._functional import apply_spec
from gatefuse.torch._patch.probe.activations import LARGEST_NUMBER, candidates, numbers_of
from gatefuse.torch._patch.probe.trace import Trace, is_data, remove_unused
from gatefuse.torch._patch.watch import AttributePath

_SAMPLE = 32  # values of each row


class Region(NamedTuple):
    """Calls that make `hidden` from `inputs` alone, and whose other results nothing uses."""

    inputs: tuple[Node, ...]
    hidden: Node
    nodes: set[Node]


def _users(node: Node) -> set[Node]:
    """Also those that use only its size or dtype."""
    return {
        each
        for user in node.users
        for each in ({user} if is_data(user) or user.op == "output" else _users(user))
    }


def _is_foreign(node: Node) -> bool:
    meta = node.meta
    return (
        node.op == "placeholder" or "leaf" in meta or "tensor" in meta or bool(meta.get("random"))
    )


def _between(inputs: tuple[Node, ...], hidden: Node) -> set[Node] | None:
    nodes, waiting, reached = set(), [hidden], set()
    while waiting:
        node = waiting.pop()
        if node in inputs:
            reached.add(node)
        elif is_data(node) and node not in nodes:
            if _is_foreign(node):
                return None
            nodes.add(node)
            waiting += node.all_input_nodes
    closed = all(_users(node) <= nodes for node in nodes - {hidden})
    return nodes if closed and len(reached) == len(inputs) else None


def _sources(node: Node) -> set[Node]:
    """From which it comes element by element. x * sigmoid(2 * x) has one, and so is not gated."""
    shape = node.meta["value"].shape
    alike = [x for x in node.all_input_nodes if getattr(x.meta.get("value"), "shape", 0) == shape]
    return {node} if _is_foreign(node) or not alike else set().union(*map(_sources, alike))


def _regions(trace: Trace) -> Iterator[Region]:
    earlier: list[Node] = []
    for hidden in trace.graph.nodes:
        y = hidden.meta.get("value")
        if not isinstance(y, Tensor) or not y.is_floating_point() or y.ndim == 0:
            continue
        alike = [node for node in earlier if node.meta["value"].dtype == y.dtype]
        same = [node for node in alike if node.meta["value"].shape == y.shape]
        wide = (*y.shape[:-1], 2 * y.shape[-1])
        packed = [node for node in alike if node.meta["value"].shape == wide]
        for inputs in (*itertools.permutations(same, 2), *((node,) for node in packed + same)):
            is_self_gated = len(inputs) == 2 and _sources(inputs[0]) == _sources(inputs[1])
            if not is_self_gated and (nodes := _between(inputs, hidden)):
                yield Region(inputs, hidden, nodes)
        earlier.append(hidden)


def _is_gated(region: Region) -> bool:
    first = region.inputs[0].meta["value"]
    return len(region.inputs) == 2 or bool(first.shape != region.hidden.meta["value"].shape)


def _arrangements(region: Region) -> Iterator[tuple[Layout | None, Tensor, Tensor | None]]:
    """Each with its gate and up."""
    first, *second = (node.meta["value"] for node in region.inputs)
    if second or not _is_gated(region):
        yield None, first, second[0] if second else None
    else:
        left, right = first.chunk(2, -1)
        yield "halves", left, right
        yield "swapped", right, left
        yield "pairs", first[..., ::2], first[..., 1::2]


def _identify(region: Region) -> Spec | None:
    numbers = numbers_of([(node.args, node.kwargs) for node in region.nodes])
    for node in region.nodes:  # as from torch.tensor(2.0).sqrt()
        if isinstance(value := node.meta["value"], Tensor) and value.numel() == 1:
            numbers |= numbers_of(value.item())
    if any(number > LARGEST_NUMBER for number in numbers):
        return None

    def sample(x: Any) -> Any:
        return x if x is None else x[..., :_SAMPLE].flatten().float()

    wanted = sample(region.hidden.meta["value"])
    for layout, gate, up in _arrangements(region):
        gate, up = sample(gate), sample(up)
        # The second term is for a forward that computes a tail by cancellation, in float32.
        size = (gate.abs() + 1) * (1 if up is None else up.abs() + 1)
        bound = 1e-5 * wanted.abs() + 2e-6 * size
        for act in candidates(numbers, up is not None):
            spec = _spec.ungated(act) if up is None else _spec.gated(act, None, True)
            if torch.all((apply_spec(spec, gate, up) - wanted).abs() <= bound):
                return spec if layout is None else _spec.gated(act, layout, False)
    return None


def find(trace: Trace) -> tuple[Region, Spec] | None:
    """The largest one, but any gated one before an ungated one."""
    regions = sorted(_regions(trace), key=lambda each: (not _is_gated(each), -len(each.nodes)))
    return next(((each, spec) for each in regions if (spec := _identify(each))), None)


class Roles(NamedTuple):
    first: list[Node]  # the calls of the gate and up projections, if only the activation uses them
    down: Node | None  # that of the first projection that depends on the activation
    is_whole: bool  # whether nothing lies between the two


def roles(trace: Trace, region: Region) -> Roles:
    def is_projection(node: Node) -> bool:
        is_plain_call = len(node.args) == 2 and not node.kwargs
        return node.meta.get("leaf") in trace.twin.projections and is_plain_call

    first = list(region.inputs)
    if not all(is_projection(node) and _users(node) <= region.nodes for node in first):
        first = []
    if len({node.args[1] for node in first}) != 1:
        first = []
    later = {region.hidden}
    for node in trace.graph.nodes:
        if later.intersection(node.all_input_nodes):
            if is_projection(node):
                return Roles(first, node, bool(first) and _users(region.hidden) == {node})
            later.add(node)
    return Roles(first, None, False)


def replace(trace: Trace, region: Region, found: Roles) -> tuple[AttributePath, ...]:
    """Returns the paths of the projections that the new call takes in."""
    graph, (first, down, is_whole) = trace.graph, found
    last = down if down is not None and is_whole else region.hidden
    taken = [*first, last] if is_whole else first
    with graph.inserting_after(last):
        if first:
            gate, up, *_ = *(node.args[0] for node in first), None
            layers = gate, up, last.args[0] if is_whole else None
            new = graph.call_method("run", (trace.dense, first[0].args[1], *layers))
        else:
            new = graph.call_method("activate", (trace.dense, *[*region.inputs, None][:2]))
    new.meta["value"] = None
    last.replace_all_uses_with(new)
    if down is not None and not is_whole:
        down.target, down.args = "project", (trace.dense, down.args[1], down.args[0])
    paths = tuple(node.meta["leaf"] for node in taken)
    for node in {*region.nodes, *taken}:
        del node.meta["value"]  # which makes it removable
    remove_unused(graph)
    return paths
