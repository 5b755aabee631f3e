"""A training step of a Llama MLP with gatefuse's SwiGLU, beside the same step in stock PyTorch.

On a GPU it has the shape of Llama 3 8B; on a CPU, of a small model.
"""

import copy
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gatefuse.torch as gf

SwiGLU = Callable[[Tensor, Tensor], Tensor]
SWIGLUS: dict[str, SwiGLU] = {
    "stock": lambda gate, up: F.silu(gate) * up,
    "gatefuse": lambda gate, up: gf.glu(gate, up, act="silu"),
}


class MLP(nn.Module):
    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(depth, width, bias=False)
        self.up_proj = nn.Linear(depth, width, bias=False)
        self.down_proj = nn.Linear(width, depth, bias=False)

    def forward(self, x: Tensor, swiglu: SwiGLU) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


def step(model: MLP, swiglu: SwiGLU, x: Tensor, target: Tensor) -> float:
    model.zero_grad()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
        loss = F.mse_loss(model(x, swiglu), target)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=100).step()
    return loss.item()


def main() -> None:
    on_gpu = torch.cuda.is_available()
    tokens, depth, width = (8192, 4096, 14336) if on_gpu else (256, 576, 1536)
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        first, x, target = MLP(depth, width), torch.randn(tokens, depth), torch.randn(tokens, depth)
    models = {name: copy.deepcopy(first) for name in SWIGLUS}

    for index in range(5):
        report = []
        for name, model in models.items():
            start = time.perf_counter()
            loss = step(model, SWIGLUS[name], x, target)
            report.append(f"{name}: loss {loss:.5f}, {(time.perf_counter() - start) * 1e3:6.1f} ms")
        print(f"step {index}  " + "   ".join(report))

    weights = (m.parameters() for m in (first, models["stock"], models["gatefuse"]))
    gaps = [(c - b).norm() / (b - a).norm() for a, b, c in zip(*weights, strict=True)]
    gap = torch.stack(gaps).max().item()
    print(f"The weights' updates differ by {gap:.1e} of their size.")
    if not gap < (2e-2 if on_gpu else 1e-4):  # stock BF16 rounds twice where gatefuse rounds once
        sys.exit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
