"""Times one workload at one token count: gatefuse, PyTorch's own operators, and a copy."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gatefuse.torch as gf
from gatefuse._cli import model_layer
from gatefuse._cli.timing import Call, Times, compiled, interleave, on_host
from gatefuse._cli.workload import Workload
from gatefuse.torch._onnx import FORMULAS

Function = Callable[..., Tensor]

_ROUND_MICROSECONDS = 30_000
_MOST_DECODED_TOKENS = 64
_SLOW_MICROSECONDS = 2e6  # as a training step of many experts takes on a CPU


def _time(calls: Mapping[str, Call], device: str) -> Times:
    synchronize: Call = torch.cuda.synchronize if device == "cuda" else lambda: None
    rounds, slowest = {}, 0.0
    for name, call in calls.items():
        once = on_host(call, 1, synchronize)()
        repeats, slowest = int(_ROUND_MICROSECONDS / once), max(slowest, once)
        # A call that outlasts a round needs no warming up, which would double the wait.
        rounds[name] = on_host(call, max(repeats, 1), synchronize, warm_up=repeats > 0)
    return interleave(rounds, 5 if slowest < _SLOW_MICROSECONDS else 2)


def _step(function: Function, inputs: Sequence[Tensor], dy: Tensor) -> Any:
    return torch.autograd.grad(function(*inputs), inputs, dy)


def _contenders(ours: Function, theirs: Function | None, compile: bool) -> dict[str, Function]:
    """A custom activation has no formula in PyTorch."""
    contenders = {"gatefuse": ours} | ({} if theirs is None else {"eager": theirs})
    if theirs is not None and compile:
        contenders["compiled"] = compiled(theirs)
    return contenders


def _leaves_mma_sync_unused(device: str) -> bool:
    """Off Hopper, dense layers take it only if told."""
    return device == "cuda" and torch.cuda.get_device_capability()[0] != 9


def _forced_mlp(mlp: Function, inputs: Sequence[Tensor]) -> dict[str, Function]:
    """What GATEFUSE_MMA_SYNC=1 would run, where that is something else."""
    forced = functools.partial(mlp, path=gf.Path(True, "mma_sync"))
    if len(inputs[0]) <= _MOST_DECODED_TOKENS or not _leaves_mma_sync_unused(inputs[0].device.type):
        return {}
    try:
        forced(*inputs)
    except ValueError:  # it does not take this type or these sizes
        return {}
    return {"mma.sync": forced}


def works(workload: Workload, with_layer: bool) -> list[str]:
    names = ["activation", *["MLP"] * bool(workload.depth), *["model's layer"] * with_layer]
    return [f"{name} {passes}" for name in names for passes in ("forward", "forward+backward")]


def measure(
    workload: Workload, tokens: int, dtype: str, device: str, compile: bool
) -> Iterator[Times]:
    """For the activation and the MLP of `works`, in order."""
    act, width, depth, gated, *_ = workload
    planes = 2 if gated else 1

    def normal(*shape: int, sigma: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device).normal_(0, sigma)

    def both_passes(
        contenders: Mapping[str, Function], inputs: list[Tensor], dy: Tensor, moved: Sequence[int]
    ) -> Iterator[Times]:
        """`moved` counts the tensors like dy that each must read or write; 0 for no copy."""
        leaves = [x.detach().requires_grad_() for x in inputs]
        for backward, count in enumerate(moved):
            calls: dict[str, Call] = {
                name: functools.partial(_step, each, leaves, dy)
                if backward
                else functools.partial(each, *inputs)
                for name, each in contenders.items()
            }
            if count:
                calls["copy"] = normal(count * dy.numel() // 2 + 1).clone
            yield _time(calls, device)

    def eager(gate: Tensor, up: Tensor | None = None) -> Tensor:
        return FORMULAS[act.name](gate, up, *act.params.values())

    def eager_mlp(x: Tensor, *weights: Tensor) -> Tensor:
        return F.linear(eager(*(F.linear(x, w) for w in weights[:-1])), weights[-1])

    def ungated_mlp(x: Tensor, w: Tensor, w_down: Tensor, **options: Any) -> Tensor:
        return F.linear(gf.linear_act(x, w, act=act, **options), w_down)

    known = act.name in FORMULAS
    ours: Function = functools.partial(gf.glu if gated else gf.activate, act=act)
    yield from both_passes(
        _contenders(ours, eager if known else None, compile),
        [normal(tokens, width, sigma=2) for _ in range(planes)],
        normal(tokens, width),
        (3, 8) if gated else (2, 5),
    )
    if depth is not None:
        shapes = *[(width, depth)] * planes, (depth, width)
        ours = functools.partial(gf.gated_mlp, act=act) if gated else ungated_mlp
        inputs = [normal(tokens, depth), *(normal(*each, sigma=each[1] ** -0.5) for each in shapes)]
        yield from both_passes(
            _contenders(ours, eager_mlp if known else None, compile) | _forced_mlp(ours, inputs),
            inputs,
            normal(tokens, depth),
            (0, 0),
        )


def measure_layer(layer: model_layer.Layer, tokens: int, compile: bool) -> Iterator[Times]:
    """Inference and then training. For one token, the faster of the stock layer's forms counts."""
    weights = [x for x in layer.stock.parameters() if x.requires_grad]
    x = torch.randn(1, tokens, layer.hidden_size).to(weights[0])
    leaf = x.clone().requires_grad_()

    def step(module: Any) -> Any:
        y = model_layer.output(module, leaf)
        return torch.autograd.grad(y, [leaf, *weights], torch.ones_like(y), allow_unused=True)

    for training in (False, True):
        modules: dict[str, Any] = {"gatefuse": layer.patched, "eager": layer.stock}
        if layer.batched is not None and tokens == 1 and not training:
            modules["eager/batched"] = layer.batched
        if compile:
            torch.compiler.reset()
            for name, module in list(modules.items()):
                label = (
                    "gatefuse compiled" if name == "gatefuse" else name.replace("eager", "compiled")
                )
                modules[label] = torch.compile(module, dynamic=False)
        calls: dict[str, Call] = {
            name: functools.partial(step, module) if training else functools.partial(module, x)
            for name, module in modules.items()
        }
        with torch.set_grad_enabled(training):
            times = _time(calls, x.device.type)
        for name in [name for name in times if "/" in name]:
            other, plain = times.pop(name), name.partition("/")[0]
            times[plain] = min(times[plain], other, key=lambda time: time["us"])
        yield times
