"""Whole dense layers, forward and backward, with the memory that they take."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gatefuse.torch as gf
from bench import peers
from bench.gemms import SHAPES, guess, normal
from bench.report import FLOOR, Row, row
from gatefuse._cli.timing import interleave, on_host

Forward = Callable[..., Tensor]


def _step(forward: Forward, inputs: Sequence[Tensor], dy: Tensor) -> Any:
    return torch.autograd.grad(forward(*inputs), [x for x in inputs if x.requires_grad], dy)


def _megabytes(forward: Forward, inputs: Sequence[Tensor], dy: Tensor) -> dict[str, int]:
    """Beyond the inputs: what lasts between the passes, apart from y, and the peak."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = forward(*inputs)
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)
    return {
        "kept MB": round(kept / 1e6),
        "peak MB": round((torch.cuda.max_memory_allocated() - before) / 1e6),
    }


def compare(
    ours: Mapping[str, Forward],
    others: Mapping[str, Forward],
    inputs: Sequence[Tensor],
    microseconds: float,
    floor: Callable[[], Any],
    **labels: Any,
) -> Iterator[Row]:
    """A row for each contender, against the fastest of the others."""
    contenders, dy = {**ours, **others}, torch.randn_like(inputs[0])
    wanted = _step(next(iter(others.values())), inputs, dy)
    for name, forward in contenders.items():
        # Not those of any biases, which transformers adds up in 16 bits.
        for got, each in zip(_step(forward, inputs, dy)[:4], wanted[:4], strict=True):
            error = torch.dist(got, each) / each.norm()
            assert error < (0.1 if "fp8" in name else 0.02), f"{name} differs by {error:.1%}"
    del wanted, got, each
    repeats = max(round(120000 / microseconds), 2)
    steps = {
        name: functools.partial(_step, forward, inputs, dy) for name, forward in contenders.items()
    }
    steps[FLOOR] = floor
    times = interleave(
        {name: on_host(step, repeats, torch.cuda.synchronize) for name, step in steps.items()}, 5
    )
    best = min((times[name] for name in others), key=lambda time: time["us"])
    for name, forward in contenders.items():
        yield row(
            {"gatefuse": times[name], "best peer": best, FLOOR: times[FLOOR]},
            **labels,
            layer=name,
            **_megabytes(forward, inputs, dy),
        )


def _eager(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, w_gate)) * F.linear(x, w_up), w_down)


def _liger(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return F.linear(LigerSiLUMulFunction.apply(F.linear(x, w_gate), F.linear(x, w_up)), w_down)


def six_gemms(tokens: int, hidden_size: int, width: int, *experts: int) -> Callable[[], None]:
    """Those of a training step, with nothing between them. `tokens` is for each expert."""
    x, hidden, preact = (normal(*experts, tokens, size) for size in (hidden_size, width, 2 * width))
    first = normal(*experts, 2 * width, hidden_size, sigma=hidden_size**-0.5)
    last = normal(*experts, hidden_size, width, sigma=width**-0.5)
    pairs = (x, first.mT), (hidden, last.mT), (x, last), (x.mT, hidden), (preact, first)

    def step() -> None:
        for pair in (*pairs, (preact.mT, x)):
            torch.matmul(*pair)

    return step


def dense() -> Iterator[Row]:
    mlp = functools.partial(gf.gated_mlp, act="silu")
    ours = {
        f"save={save}": functools.partial(mlp, save=save) for save in ("preact", "fp8", "input")
    }
    ours["fp8=True"] = functools.partial(mlp, fp8=True)
    for shape in SHAPES:
        torch.cuda.empty_cache()
        tokens, depth, width = shape
        sizes = (width, depth), (width, depth), (depth, width)
        inputs = [normal(tokens, depth), *(normal(*size, sigma=size[1] ** -0.5) for size in sizes)]
        others = {"eager": _eager, "compiled": peers.compiled(_eager)}
        if peers.optional("liger_kernel"):
            others["Liger"] = _liger
        inputs = [x.requires_grad_() for x in inputs]
        yield from compare(
            ours, others, inputs, 4.5 * guess(*shape), six_gemms(*shape), shape=shape
        )
