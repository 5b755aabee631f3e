"""The quantizing suites: fused, against our own two passes and compiled PyTorch."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gatefuse.torch as gf
from bench import cpu, gpu, peers
from bench.peers import Contender, Inputs
from bench.report import Row

EXPERTS = 32


def recipes(device: str) -> dict[str, dict[str, Any]]:
    scale, amax = torch.full((1,), 0.1, device=device), torch.zeros(1, device=device)
    return {
        "given scale": dict(recipe="tensor", scale=scale, amax=amax),
        "token": dict(recipe="token"),
        "block": dict(recipe="block"),
        "MXFP8": dict(recipe="mx"),
        "MXFP4": dict(recipe="mx", dtype="e2m1"),
        "NVFP4": dict(recipe="nvfp4", scale=scale),
        "found scale": dict(recipe="tensor"),
    }


def pytorch_block(y: Tensor) -> tuple[Tensor, Tensor]:
    groups = y.float().unflatten(-1, (-1, 128))
    scale = (groups.abs().amax(-1, keepdim=True) / 448).clamp(min=2.0**-126)
    return (groups * (1 / scale)).flatten(-2).to(torch.float8_e4m3fn), scale


def pytorch_contender(backward: bool, columnwise: bool) -> Contender:
    def fused(x: Tensor, dy: Tensor) -> Any:
        gate, up = x.chunk(2, -1)
        y = F.silu(gate) * up
        if backward:
            y = torch.cat([peers.aten.silu_backward(dy * up, gate), dy * F.silu(gate)], -1)
        return pytorch_block(y), pytorch_block(y.T.contiguous()) if columnwise else None

    compiled = peers.compiled(fused)
    return lambda i: compiled(i.x, i.dy)


def contenders(backward: bool, quant: gf.Quant, **rows: Tensor) -> dict[str, Contender]:
    def activation(i: Inputs, **options: Any) -> Any:
        if backward:
            return gf.glu_backward(i.dy, i.x, act="silu", **rows, **options)
        return gf.glu(i.x, act="silu", **rows, **options)

    def plain(i: Inputs) -> Any:
        # With `out`, dead rows are not zeroed, which would slow this baseline down.
        return activation(i, out=torch.empty_like(i.x if backward else i.dy))

    result: dict[str, Contender] = {
        "gatefuse": lambda i: activation(i, quant=quant),
        "two passes": lambda i: gf.quantize(plain(i), quant, **rows),
    }
    if quant.recipe == "block" and not rows:
        result["compiled"] = pytorch_contender(backward, quant.columnwise)
    return result


def moved_bytes(inputs: Inputs, backward: bool, q: gf.Quantized) -> int:
    """Each input once for each pass that the recipe needs, and each output once."""
    found = q.quant.recipe == "tensor" and q.quant.scale is None
    passes = 2 if found or (q.quant.recipe == "token" and q.quant.columnwise) else 1
    outputs = [each for each in (q, q.columnwise) if each is not None]
    written = sum(each.data.nbytes + each.scale.nbytes for each in outputs)
    return passes * (inputs.x.nbytes + backward * inputs.dy.nbytes) + written


def works(device: str) -> Iterator[tuple[bool, gf.Quant, dict[str, str]]]:
    kinds = [(False, False), (False, True), (True, False), (True, True)]
    if device != "cpu":
        kinds.remove((True, False))
    for (name, options), (backward, both) in itertools.product(recipes(device).items(), kinds):
        work = f"{'backward' if backward else 'forward'}, {'both' if both else 'row-wise'}"
        yield backward, gf.Quant(**options, columnwise=both), {"work": work, "recipe": name}


def measure(
    against_copy: Callable[..., Row], sets: Any, inputs: Inputs, device: str, **labels: Any
) -> Iterator[Row]:
    for backward, quant, names in works(device):
        calls = contenders(backward, quant)
        moved = moved_bytes(inputs, backward, calls["gatefuse"](inputs))
        yield against_copy(calls, sets, moved, **names, shape=inputs.dy.shape, **labels)


def on_gpu() -> Iterator[Row]:
    for shape in gpu.SHAPES:
        sets = gpu.two_sets(*shape)
        yield from measure(gpu.against_copy, sets, sets[0], "cuda")

        # Uneven experts, with a quarter of all rows live.
        capacity = shape[0] // EXPERTS
        counts = torch.linspace(0, capacity / 2, EXPERTS).round()[torch.randperm(EXPERTS)]
        sets = [Inputs(*(t.unflatten(0, (EXPERTS, -1)) for t in vars(i).values())) for i in sets]
        calls = contenders(False, gf.Quant("block"), row_counts=counts.int().cuda())
        moved = (
            moved_bytes(sets[0], False, calls["gatefuse"](sets[0])) * int(counts.sum()) // shape[0]
        )
        # Four sets, since the live rows of two would come close to fitting in the cache.
        sets += [Inputs(*(t.clone() for t in vars(i).values())) for i in sets]
        yield gpu.against_copy(
            calls, sets, moved, work="forward, masked experts", recipe="block", shape=shape
        )


def on_cpu() -> Iterator[Row]:
    cpu.prepare()
    inputs = Inputs.random(2048, 14336, torch.bfloat16, "cpu")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        yield from measure(cpu.against_copy, inputs, inputs, "cpu", threads=threads)
