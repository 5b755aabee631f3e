"""The feed-forward layer that transformers builds from a config, with random weights."""

import copy
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gatefuse.torch as gf
from gatefuse._cli import gating
from gatefuse._cli.terminal import Refusal, Skipped, require


class Layer(NamedTuple):
    """These modules share their weights."""

    description: str
    hidden_size: int
    patched: nn.Module
    stock: nn.Module
    batched: nn.Module | None  # with the experts that transformers' `generate` uses for one token


def output(module: Any, x: Tensor) -> Tensor:
    """Some blocks also return their router's scores."""
    y = module(x)
    result: Tensor = y[0] if isinstance(y, tuple) else y
    return result


def _patch(module: nn.Module, gated: bool) -> dict[str, str]:
    with warnings.catch_warnings(action="ignore"):
        report = gf.patch(module, ungated=not gated)
    if not report.patched:
        raise Skipped(f"patch takes nothing ({str(report).splitlines()[0]})")
    return report.patched


def _find(model: nn.Module, gated: bool) -> str:
    """The block that holds the first experts and their router, or else the first MLP."""
    names = list(_patch(model, gated))
    gf.unpatch(model)
    for name in names:
        parts = name.split(".")
        if "experts" in parts:
            return ".".join(parts[: parts.index("experts")])
    return names[0]


def _free_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    fields = Path("/proc/meminfo").read_text().split()
    return int(fields[fields.index("MemAvailable:") + 1]) * 1024


def _fill(module: nn.Module, dtype: torch.dtype, device: str) -> None:
    module.to(dtype)
    # The weights, their gradients, and a temporary of the same size.
    needed, free = 3 * sum(x.nbytes for x in module.parameters()), _free_bytes(device)
    if needed > free:
        raise Skipped(f"it needs {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free")
    module.to_empty(device=device)
    with torch.no_grad():
        for name, x in (*module.named_parameters(), *module.named_buffers()):
            if x.ndim > 1 and x.is_floating_point():
                x.normal_(0, 0.02)
            else:
                x.fill_(x.is_floating_point() and "bias" not in name)


def _twin(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})


def _batched(stock: nn.Module) -> nn.Module | None:
    twin = _twin(stock)
    config: Any = getattr(getattr(twin, "experts", None), "config", None)
    if getattr(config, "_experts_implementation", None) not in ("grouped_mm", "auto"):
        return None
    config._experts_implementation = "batched_mm"
    return twin


def build(
    config: Mapping[str, Any], hidden_size: int, gated: bool, dtype: str, device: str
) -> Layer:
    """Only this one layer takes memory. Raises Skipped with the reason if there is none to time."""
    try:
        require("transformers", "it")
        model = gating.meta_model(config).eval()
    except Refusal as reason:
        raise Skipped(str(reason)) from reason
    except Exception as error:  # its errors have no common base
        raise Skipped(f"transformers cannot build this model ({type(error).__name__})") from error
    name = _find(model, gated)
    stock = model.get_submodule(name)
    _fill(stock, getattr(torch, dtype), device)
    kind = type(stock).__name__
    x = torch.ones(1, 2, hidden_size, dtype=getattr(torch, dtype), device=device)
    try:
        output(stock, x)
    except Exception as error:  # whatever the model's own code raises
        raise Skipped(f"{kind} does not run on hidden states alone ({error!r:.100})") from error
    patched = _twin(stock)
    runs = "; ".join(dict.fromkeys(_patch(patched, gated).values()))
    return Layer(f"{kind} at {name}: {runs}", hidden_size, patched, stock, _batched(stock))
