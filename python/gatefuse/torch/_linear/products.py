"""Runs one product on real tensors, by name: in our kernel if that is chosen, and else unfused."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gatefuse import _native
from gatefuse._framework import options_of
from gatefuse._spec import Spec
from gatefuse.torch._linear import unfused
from gatefuse.torch._linear.named import Named, Settings
from gatefuse.torch._linear.path import AUTO, FUSED, KERNELS, UNFUSED, Path
from gatefuse.torch._tensors import TORCH

FUNCTIONS = ("linear_forward", "linear_backward")


def _try_kernel(call: Named, run: bool) -> Path:
    settings = call.settings
    views = TORCH.describe_all(call.inputs, call.outputs)
    like = next(iter(call.outputs.values()))

    def attempt() -> "_native.LinearOutcome":
        return _native.linear(
            call.backward,
            views,
            call.quants,
            options_of(call.spec),
            settings[1:],
            TORCH.context(like.get_device()),
            run,
            settings.mode == FUSED,
        )

    ran, kernel, slices, workspace_bytes, reason = attempt()
    if reason:
        return Path(False, reason=reason)
    if run and not ran:
        workspace = like.new_empty(workspace_bytes, dtype=torch.uint8)
        views |= TORCH.describe_all({}, {"workspace": workspace})
        attempt()
    return Path(True, KERNELS[kernel], slices)


def _try_kernel_then_quantizer(call: Named, names: list[str], run: bool) -> Path:
    """For results that the epilogue cannot quantize. The bytes are the same."""
    plain = call.with_plain_outputs(names)
    path = _try_kernel(plain, run)
    if path.fused and run:
        for name in names:
            call.quantize(plain.outputs[name], name)
    return path


def choose(call: Named, run: bool) -> Path:
    """With `run`, a fused path has also run on return."""
    if call.settings.mode == UNFUSED:
        return Path(False, reason="the caller asked for that.")
    path = _try_kernel(call, run)
    quantized = [name for name in ("y", "preact") if name in call.quants]
    if not path.fused and quantized:
        second = _try_kernel_then_quantizer(call, quantized, run)
        if second.fused:
            return Path(True, second.kernel, second.depth_slices, path.reason)
        path = second
    if not path.fused and call.settings.mode == FUSED:
        raise ValueError(f"path asks for a fused kernel, but {path.reason} Use path='auto'.")
    return path


def named(function: str, spec: Any, inputs: Any, outputs: Any, quants: Any) -> Named:
    quants = dict(quants)
    settings = Settings.from_fields(quants.pop("settings"))
    return Named(function == "linear_backward", spec, settings, inputs, outputs, quants)


def run(
    function: str,
    spec: Spec | None,
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    quants: Mapping[str, Sequence[float]],
) -> None:
    call = named(function, spec, inputs, outputs, quants)
    hopeless = call.settings.mode == AUTO and next(iter(outputs.values())).is_cpu
    if hopeless or not choose(call, True).fused:
        with torch.no_grad(), torch._C._DisableAutocast():
            (unfused.backward if call.backward else unfused.forward)(call)
