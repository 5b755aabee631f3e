"""Gives each device its shard of a task, by the means that suits the mesh's kinds of axes."""

from __future__ import annotations

from functools import partial

import jax

from gatefuse.jax import _automatic, _merging, _shard
from gatefuse.jax._shard import Split
from gatefuse.jax._task import Arrays, Task


def _explicit_split(task: Task, arrays: Arrays) -> Split:
    """With explicit axes, users expect an error where data would have to move."""
    split = Split(jax.sharding.get_abstract_mesh(), {})
    for name, operand in task.inputs.items():
        sharding = jax.typeof(arrays[name]).sharding
        for position, (axis, entry) in enumerate(zip(operand.axes, sharding.spec, strict=False)):
            if not entry:
                continue
            mesh_axes = entry if isinstance(entry, tuple) else (entry,)
            split = Split(sharding.mesh, split.cuts)
            if reason := split.objection(task, axis, mesh_axes):
                raise ValueError(
                    f"{name} has axis {position} of {list(operand.shape)} sharded over "
                    f"{mesh_axes}, but {reason}"
                )
            split = split.with_cut(axis, mesh_axes) if axis else split
    return split


def run(task: Task, arrays: Arrays) -> Arrays:
    split = _explicit_split(task, arrays)
    mesh = split.mesh
    # Inside a shard_map that leaves some axes automatic, JAX cannot say how those are used.
    is_automatic = (mesh.empty or mesh.auto_axes) and not mesh.manual_axes
    if not split.cuts:
        return (_automatic.run if is_automatic else _merging.launch)(task, arrays)

    inputs, outputs = split.shardings(task.inputs), split.shardings(task.outputs)
    arrays = jax.reshard(arrays, inputs)
    results: Arrays
    if is_automatic:
        with jax.sharding.use_abstract_mesh(mesh):
            results = jax.sharding.auto_axes(partial(_automatic.run, task))(
                arrays, out_sharding=outputs
            )
        return results
    results = jax.shard_map(
        partial(_shard.run, task, split),
        mesh=mesh,
        in_specs=({name: sharding.spec for name, sharding in inputs.items()},),
        out_specs={name: sharding.spec for name, sharding in outputs.items()},
        check_vma=False,
    )(arrays)
    return results
