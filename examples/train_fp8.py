"""Trains one small language model three ways from one seed, and plots the losses with matplotlib.

The text is the source of Python's own standard library, byte by byte. On a GPU this takes about a
minute; on a CPU the model is tiny.
"""

import argparse
import math
import statistics
import sys
import sysconfig
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformer import LanguageModel, as_stock

WAYS = ["stock BF16", "gatefuse BF16", "gatefuse FP8"]


def read_text() -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray(b"".join(file.read_bytes() for file in files))
    return torch.frombuffer(text, dtype=torch.uint8).long()


def train(model: nn.Module, batches: Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1) * math.cos(1.5 * step / len(batches))
    )
    losses = []
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def plot(curves: dict[str, list[float]], path: Path) -> None:
    _, (whole, gaps) = plt.subplots(
        2, sharex=True, figsize=(7, 5), height_ratios=[3, 1], layout="tight"
    )
    for way, losses in curves.items():
        whole.plot(losses, label=way, linewidth=0.8)
        gaps.plot([a - b for a, b in zip(losses, curves[WAYS[0]], strict=True)], linewidth=0.8)
    whole.set_ylabel("loss, nats a byte")
    whole.legend()
    gaps.set(xlabel="step", ylabel="above stock")
    path.parent.mkdir(parents=True, exist_ok=True)
    plt.savefig(path)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400 if on_gpu else 30)
    parser.add_argument("--plot", type=Path, default=Path("build/losses.png"))
    arguments = parser.parse_args()
    batch, length, *sizes = (64, 128, 4, 512, 1536) if on_gpu else (2, 64, 1, 128, 128)
    device = "cuda" if on_gpu else "cpu"

    torch.manual_seed(0)
    windows = read_text().to(device).unfold(0, length + 1, 1)
    batches = windows[torch.randint(len(windows), (arguments.steps, batch))]
    curves, finals = {}, {}
    for way in WAYS:
        torch.manual_seed(0)
        model = LanguageModel(256, length, *sizes, fp8=way.endswith("FP8")).to(device)
        curves[way] = train(as_stock(model) if way.startswith("stock") else model, batches)
        finals[way] = statistics.mean(curves[way][-max(arguments.steps // 10, 1) :])
        print(f"{way}: the loss went from {curves[way][0]:.3f} to {finals[way]:.3f}")
    plot(curves, arguments.plot)
    if not all(abs(final / finals[WAYS[0]] - 1) < 0.03 for final in finals.values()):
        sys.exit("The final losses differ by more than 3%.")


if __name__ == "__main__":
    main()
