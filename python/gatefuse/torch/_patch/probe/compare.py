"""Compares a module's own forward with what would run in its place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatefuse.torch._patch.probe.settings import Mismatch
from gatefuse.torch._patch.probe.twin import Twin, summary
from gatefuse.torch._patch.watch import AttributePath

Run = Callable[..., Any]

_TOLERANCE = {torch.float32: 3e-5, torch.float16: 2**-6, torch.bfloat16: 2**-3}  # of a row's peak
_GRADIENT_TOLERANCE = 1e-2  # of a gradient's norm; a gate may round to either side of a kink


class Setting(NamedTuple):
    x: torch.dtype
    weights: torch.dtype
    down: torch.dtype
    autocast: torch.dtype | None = None

    def __str__(self) -> str:
        down = "" if self.down == self.weights else f" but a down projection in {self.down}"
        autocast = "" if self.autocast is None else f", under autocast to {self.autocast}"
        return f"with x in {self.x} and weights in {self.weights}{down}{autocast}"


def settings() -> Iterator[Setting]:
    full = torch.float32
    yield Setting(full, full, full)
    for half in (torch.bfloat16, torch.float16):
        yield Setting(half, half, half)
        yield Setting(half, half, full)
        yield Setting(full, full, half)
        for x in (full, half):
            yield Setting(x, full, full, half)
        yield Setting(full, half, half, half)


@contextmanager
def applied(twin: Twin, setting: Setting, down: AttributePath | None) -> Iterator[None]:
    """With values that overflow no type."""
    gains, twin.gains = twin.gains, torch.ones(1)
    twin.cast(setting.weights)
    if down is not None:
        twin.cast(setting.down, down)
    try:
        with torch.autocast("cpu", setting.autocast, enabled=setting.autocast is not None):
            yield
    finally:
        twin.gains = gains
        twin.cast(torch.float32)


@contextmanager
def gpu_autocast() -> Iterator[None]:
    """It changes nothing on the CPU, but shows whether a forward asks for it or switches it."""
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.float32)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


def seeded(run: Run, *inputs: Any) -> Any:
    """So that a dropout drops the same values, and one that we miss shows."""
    torch.default_generator.manual_seed(0)
    return run(*inputs)


def _tensors(result: Any) -> list[Tensor]:
    return [x for x in (result if type(result) is tuple else [result]) if isinstance(x, Tensor)]


def _peaks(y: Tensor) -> Tensor:
    return y.detach().float().abs().nan_to_num().amax(-1, keepdim=True)


def agree(got: Any, wanted: Any, setting: Setting | None = None) -> bool:
    tolerance = max(_TOLERANCE[dtype] for dtype in setting or [torch.float32] if dtype)
    peaks = _peaks if setting is None else lambda y: _peaks(y).max()  # its rows are alike
    ours, theirs = _tensors(got), _tensors(wanted)
    return len(ours) == len(theirs) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        and bool(torch.all(((a - b).abs() <= tolerance * peaks(b)) | (a.isnan() & b.isnan())))
        for a, b in zip(ours, theirs, strict=True)
    )


@torch.enable_grad()
def require_gradients(twin: Twin, run: Run, inputs: Sequence[Tensor], name: str) -> None:
    """Equal results can hide a detached gate, or a straight-through estimator."""
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    leaves = [x for x in (*inputs, *twin.tensors.values()) if x.requires_grad]

    def gradients(forward: Run) -> tuple[Tensor, ...]:
        ys = [y for y in _tensors(seeded(forward, *inputs)) if y.requires_grad]
        dys = [torch.randn_like(y) / (_peaks(y) + 1e-3) for y in ys]  # so that small rows count
        return torch.autograd.grad(ys, leaves, dys, materialize_grads=True)

    try:
        wanted = gradients(twin.forward)
    except Exception as error:
        raise Mismatch(f"its backward pass failed on a probe ({summary(error)})") from error
    for ours, theirs in zip(gradients(run), wanted, strict=True):
        # One that is zero but for rounding, as before a norm, has no relative error.
        if not (ours - theirs).norm() <= _GRADIENT_TOLERANCE * theirs.norm() + 1e-4:
            raise Mismatch(f"on a probe, it has the results of {name} but other gradients")
