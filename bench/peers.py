"""Other ways to compute a gated activation. Each allocates its output, as ours does here."""

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gatefuse.torch as gf
from gatefuse._cli.timing import compiled

aten = torch.ops.aten


@dataclass
class Inputs:
    """The same values packed and split, so that each contender gets the layout it was made for."""

    x: Tensor
    gate: Tensor
    up: Tensor
    dy: Tensor

    @classmethod
    def random(cls, rows: int, width: int, dtype: torch.dtype, device: str) -> "Inputs":
        x = torch.empty(rows, 2 * width, dtype=dtype, device=device).normal_(0, 2)
        gate, up = (half.clone(memory_format=torch.contiguous_format) for half in x.chunk(2, -1))
        return cls(x, gate, up, torch.randn_like(gate))


Contender = Callable[[Inputs], Any]

# f(x) and dy * f'(x), as PyTorch's autograd computes them.
EAGER = {
    "silu": (F.silu, aten.silu_backward),
    "gelu_erf": (F.gelu, aten.gelu_backward),
    "gelu_tanh": (
        functools.partial(F.gelu, approximate="tanh"),
        functools.partial(aten.gelu_backward, approximate="tanh"),
    ),
}


@functools.cache
def optional(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"{name} is left out: {error}", file=sys.stderr)
        return None


def forward(act: str, device: str) -> dict[str, Contender]:
    f = EAGER[act][0]

    def eager(gate: Tensor, up: Tensor) -> Tensor:
        return f(gate) * up

    fused = compiled(eager)
    contenders: dict[str, Contender] = {
        "gatefuse": lambda i: gf.glu(i.gate, i.up, act=act),
        "eager": lambda i: eager(i.gate, i.up),
        "compiled": lambda i: fused(i.gate, i.up),
    }
    if device == "cpu":
        return contenders
    if liger := _liger(act, "forward"):
        contenders["Liger"] = lambda i: liger(i.gate, i.up)[2]
    if flashinfer := optional("flashinfer"):
        kernel = getattr(flashinfer, f"{act.removesuffix('_erf')}_and_mul")
        contenders["FlashInfer"] = lambda i: kernel(i.x)
    if engine := _transformer_engine(act, ""):
        contenders["TE"] = lambda i: engine(i.x, None)
    return contenders


def backward(act: str, device: str) -> dict[str, Contender]:
    f, gradient = EAGER[act]

    def eager(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return gradient(dy * up, gate), dy * f(gate)

    fused = compiled(eager)
    contenders: dict[str, Contender] = {
        "gatefuse": lambda i: gf.glu_backward(i.dy, i.gate, i.up, act=act),
        "eager": lambda i: eager(i.dy, i.gate, i.up),
        "compiled": lambda i: fused(i.dy, i.gate, i.up),
    }
    if device == "cpu":
        return contenders
    if liger := _liger(act, "backward"):
        # It overwrites its inputs, which would spoil everyone's data, so it gets copies.
        copies: dict[int, tuple[Tensor, Tensor]] = {}

        def run_liger(i: Inputs) -> Any:
            if id(i) not in copies:
                copies[id(i)] = i.gate.clone(), i.up.clone()
            return liger(*copies[id(i)], i.dy)

        contenders["Liger"] = run_liger
    if engine := _transformer_engine(act, "d"):
        contenders["TE"] = lambda i: engine(i.dy, i.x, None)
    return contenders


def _liger(act: str, direction: str) -> Any:
    name = {"silu": "swiglu", "gelu_tanh": "geglu"}.get(act)
    if name and optional("liger_kernel"):
        return getattr(importlib.import_module(f"liger_kernel.ops.{name}"), f"{name}_{direction}")
    return None


def _transformer_engine(act: str, prefix: str) -> Any:
    name = {"silu": "swiglu", "gelu_tanh": "geglu"}.get(act)
    if name and optional("transformer_engine.pytorch"):
        return getattr(importlib.import_module("transformer_engine_torch"), prefix + name)
    return None


def check_agreement(contenders: dict[str, Contender], inputs: Inputs) -> None:
    """A peer that computes something else is no baseline."""

    def result(contender: Contender) -> Tensor:
        output = contender(inputs)
        return (torch.cat(output, -1) if isinstance(output, tuple) else output)[-64:].float()

    ours = result(contenders["gatefuse"])
    for name, contender in contenders.items():
        error = (result(contender) - ours).norm() / ours.norm()
        assert error < 0.01, f"{name} differs from gatefuse by {error:.1%}"
