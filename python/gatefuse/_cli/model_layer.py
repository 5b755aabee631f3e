"""The feed-forward layer that transformers builds from a config, with random weights."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gatefuse._cli.meta_model import Found, patch
from gatefuse._cli.terminal import Skipped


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


def free_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    fields = Path("/proc/meminfo").read_text().split()
    return int(fields[fields.index("MemAvailable:") + 1]) * 1024


def _fill(module: nn.Module, dtype: torch.dtype, device: str) -> None:
    module.to(dtype)
    # The weights, their gradients, and a temporary of the same size.
    needed, free = 3 * sum(x.nbytes for x in module.parameters()), free_bytes(device)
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


def build(found: Found, hidden_size: int, dtype: str, device: str) -> Layer:
    """Only this one layer takes memory. Raises Skipped with the reason if there is none to time."""
    name, stock = found.name, found.block
    _fill(stock, getattr(torch, dtype), device)
    kind = type(stock).__name__
    x = torch.ones(1, 2, hidden_size, dtype=getattr(torch, dtype), device=device)
    try:
        output(stock, x)
    except Exception as error:  # whatever the model's own code raises
        raise Skipped(f"{kind} does not run on hidden states alone ({error!r:.100})") from error
    patched = _twin(stock)
    runs = "; ".join(dict.fromkeys(patch(patched, found.gated).values()))
    return Layer(f"{kind} at {name}: {runs}", hidden_size, patched, stock, _batched(stock))
