"""Shards a task over automatic mesh axes, where the compiler decides how the arrays lie."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AxisType, Mesh

from gatefuse.jax import _merging, _shard
from gatefuse.jax._shard import Split
from gatefuse.jax._task import Arrays, Task


def _rule(task: Task) -> SdyShardingRule:
    """Tells the compiler which axes are sharded alike."""
    whole: list[str] = []

    def factor(axis: str | None) -> str:
        if axis is None or any(limit[:2] == (axis, 1) for limit in task.limits):
            whole.append(axis := f"whole{len(whole)}")
        return axis

    # JAX flattens a dictionary in the order of its keys.
    inputs, outputs = (
        tuple(ArrayMapping(*map(factor, operands[name].axes)) for name in sorted(operands))
        for operands in (task.inputs, task.outputs)
    )
    return SdyShardingRule(inputs, outputs, need_replication_factors=tuple(whole))


def _prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, number + 1):
        while number % factor == 0:
            number //= factor
            yield factor


def _finest_mesh(mesh: Any, proposed: Any) -> Mesh:
    """After a reshape, the compiler may shard over a part of one of the user's mesh axes."""
    sharding = proposed.sharding
    devices = list(sharding.devices_indices_map((sharding.num_devices,) * proposed.ndim))
    sizes = [len(devices)] if mesh.empty else mesh.axis_sizes
    shape = [factor for size in sizes for factor in _prime_factors(size)]
    return Mesh(np.reshape(devices, shape), [f"part{index}" for index in range(len(shape))])


def _mesh_axes(mesh: Mesh, proposed: Any) -> Iterator[tuple[str, ...]]:
    """For each axis of an array, those of `mesh` that it is sharded over, slowest first."""
    slices = proposed.sharding.devices_indices_map((mesh.size,) * proposed.ndim)
    for position in range(proposed.ndim):
        starts = [slices[device][position].start or 0 for device in mesh.devices.flat]
        grid = np.reshape(starts, mesh.axis_sizes)
        steps = {name: grid.take(1, axis).flat[0] for axis, name in enumerate(mesh.axis_names)}
        yield tuple(sorted(filter(steps.get, steps), key=lambda name: -steps[name]))


def _run_shard(task: Task, split: Split, arrays: Arrays) -> Arrays:
    """This is traced while compiling, under whatever mesh the caller has set."""
    current = jax.sharding.get_abstract_mesh()
    if not current.explicit_axes:
        return _shard.run(task, split, arrays)
    # Explicit axes would put sharding annotations into code that is already partitioned.
    with jax.sharding.use_abstract_mesh(
        current.update(axis_types=(AxisType.Auto,) * len(current.axis_names))
    ):
        return _shard.run(task, split, arrays)


def _partition(task: Task, mesh: Any, arguments: Any, results: Any) -> Any:
    """Keeps each proposed cut that works. The compiler moves whatever then lies otherwise."""
    split = Split(_finest_mesh(mesh, next(iter(results.values()))), {})
    for operands, proposed in ((task.inputs, arguments[0]), (task.outputs, results)):
        for name, operand in operands.items():
            cuts = zip(operand.axes, _mesh_axes(split.mesh, proposed[name]), strict=True)
            for axis, mesh_axes in cuts:
                if axis and mesh_axes and split.objection(task, axis, mesh_axes) is None:
                    split = split.with_cut(axis, mesh_axes)
    inputs, outputs = split.shardings(task.inputs), split.shardings(task.outputs)
    return split.mesh, partial(_run_shard, task, split), outputs, (inputs,)


def run(task: Task, arrays: Arrays) -> Arrays:
    partitioned = custom_partitioning(lambda arrays: _merging.launch(task, arrays))
    partitioned.def_partition(
        partial(_partition, task), decode_shardings=False, sharding_rule=_rule(task)
    )
    results: Arrays = partitioned(arrays)
    return results
