"""In place of `flashinfer.activation`. The first half of `input` is the gate."""

from torch import Tensor

import gatefuse.torch as gf
from gatefuse import _runtime

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


def _run(act: str, input: Tensor, out: Tensor | None, enable_pdl: bool | None) -> Tensor:
    if enable_pdl is not None and bool(enable_pdl) != _runtime.pdl:
        raise ValueError(
            f"enable_pdl is {enable_pdl}, but gatefuse sets that for the whole process. Leave it "
            f"out, and call gatefuse.set_pdl({bool(enable_pdl)})."
        )
    y: Tensor = gf.glu(input.detach(), act=act, out=None if out is None else out.detach())
    return y if out is None else out


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return _run("silu", input, out, enable_pdl)


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return _run("gelu_erf", input, out, enable_pdl)


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return _run("gelu_tanh", input, out, enable_pdl)
