"""vmap: each example gets exactly the results of a call of its own."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jax.custom_batching import custom_vmap

from gatefuse.jax import _ffi, _sharding
from gatefuse.jax._task import Arrays, Operand, Task, even_shards


def _batched(task: Task, size: int, mapped: dict[str, bool]) -> Task:
    axis = f"batch{task.batch_rank}"

    def widen(operand: Operand, is_mapped: bool) -> Operand:
        first, name = (size, axis) if is_mapped else (1, None)
        return operand._replace(shape=(first, *operand.shape), axes=(name, *operand.axes))

    return replace(
        task,
        inputs={name: widen(operand, mapped[name]) for name, operand in task.inputs.items()},
        outputs={name: widen(operand, True) for name, operand in task.outputs.items()},
        limits=(*task.limits, even_shards(axis, size)),
        batch_rank=task.batch_rank + 1,
    )


def run(task: Task, arrays: Arrays) -> Arrays:
    @custom_vmap
    def call(arrays: Arrays) -> Any:
        return _ffi.vary(_sharding.run(task, arrays), _ffi.varying_axes(arrays))

    @call.def_vmap
    def rule(size: int, in_batched: Any, arrays: Arrays) -> Any:
        (mapped,) = in_batched
        for name, x in arrays.items():
            _ffi.require_sizes(x.shape, name)
        arrays = {name: x if mapped[name] else x[None] for name, x in arrays.items()}
        return run(_batched(task, size, mapped), arrays), dict.fromkeys(task.outputs, True)

    results: Arrays = call(arrays)
    return results
