"""Calls on DTensors: each rank runs the ordinary call on its shards.

A rule names the axes of each operand and result. On each axis of the mesh, the first operand that
is sharded along a named axis decides, and the others are redistributed to match it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Size, Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from gatefuse._framework import dense_strides
from gatefuse._spec import BLOCKS, PAIRS, SPLIT, UNGATED, Spec

Axes = Sequence[str | None]  # None for an axis that must be whole

WIDTH = "width"


class Operand(NamedTuple):
    name: str
    tensor: Any
    axes: Axes


def rows_of(x: Any) -> list[str | None]:
    return [f"row {axis}" for axis in range(len(x.shape) - 1)]


def _width_divides(spec: Spec, packed_size: int, ways: int) -> bool:
    """Whether each of that many shards has the up of each of its gates."""
    if spec.layout in (SPLIT, UNGATED):
        return True
    block = {PAIRS: 1, BLOCKS: spec.block_size}.get(spec.layout)
    return block is not None and packed_size % (2 * block * ways) == 0


def _check(operands: Sequence[Operand]) -> None:
    first = next(each for each in operands if isinstance(each.tensor, DTensor))
    for name, tensor, axes in operands:
        if not isinstance(tensor, DTensor):
            raise TypeError(
                f"{first.name} is a DTensor but {name} is a {type(tensor).__name__}; all must be. "
                "Wrap it with DTensor.from_local."
            )
        if tensor.device_mesh != first.tensor.device_mesh:
            raise ValueError(f"{name} and {first.name} are on different meshes; a call takes one.")
        if tensor.ndim != len(axes):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; it must have {len(axes)} axes."
            )


def _choose(operands: Sequence[Operand], spec: Spec, packed_size: int) -> list[str | None]:
    """What each axis of the mesh divides, if anything."""
    mesh, chosen, ways = operands[0].tensor.device_mesh, [], 1
    for mesh_axis in range(mesh.ndim):
        divides = _width_divides(spec, packed_size, ways * mesh.size(mesh_axis))
        names = [
            axes[tensor.placements[mesh_axis].dim]
            for _, tensor, axes in operands
            if type(tensor.placements[mesh_axis]) is Shard
        ]
        usable = [name for name in names if name is not None and (name != WIDTH or divides)]
        chosen.append(usable[0] if usable else None)
        ways *= mesh.size(mesh_axis) if chosen[-1] == WIDTH else 1
    return chosen


def _placements(chosen: Axes, axes: Axes, otherwise: Placement) -> list[Placement]:
    """`otherwise` is for a mesh axis that divides the work, but not this tensor."""
    return [
        Replicate()
        if name is None
        else Shard(list(axes).index(name))
        if name in axes
        else otherwise
        for name in chosen
    ]


def run(
    call: Callable[..., Any],
    spec: Spec,
    packed_size: int,
    operands: Sequence[Operand],
    results: Sequence[tuple[Sequence[int], Axes]],
) -> list[Tensor]:
    """`call` takes the shards by name. `results` has the whole shape and the axes of each."""
    operands = [each for each in operands if each.tensor is not None]
    _check(operands)
    mesh, chosen = operands[0].tensor.device_mesh, _choose(operands, spec, packed_size)
    shards = {
        name: tensor.redistribute(mesh, _placements(chosen, axes, Replicate())).to_local(
            grad_placements=_placements(chosen, axes, Partial())
        )
        for name, tensor, axes in operands
    }
    found = call(**shards)
    return [
        DTensor.from_local(
            shard,
            mesh,
            _placements(chosen, axes, Partial()),
            shape=Size(shape),
            stride=dense_strides(shape),
        )
        for shard, (shape, axes) in zip(
            found if isinstance(found, tuple) else (found,), results, strict=True
        )
    ]
