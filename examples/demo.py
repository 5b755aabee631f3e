"""SwiGLU forward and backward at Llama 3 8B's width, on the best device here."""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

import gatefuse.torch as gf

WIDTH = 14336


def seconds(call: Callable[[], object], device: str) -> float:
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    repeats = 20 if device == "cuda" else 1
    samples = []
    for _ in range(8):
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        samples.append((time.perf_counter() - start) / repeats)
    return statistics.median(samples[1:])


def ulps(got: Tensor, exact: Tensor) -> float:
    """The largest error, in units in BF16's last place."""
    exponent = torch.frexp(exact.abs().clamp(min=1e-30)).exponent
    return ((got - exact).abs() / torch.exp2(exponent - 8.0)).max().item()


def worst_errors(x: Tensor, dy: Tensor, y: Tensor, dx: Tensor) -> Tensor:
    errors = []
    for rows in torch.arange(len(x)).split(128):
        exact_x = x[rows].double().requires_grad_()
        gate, up = exact_x.chunk(2, -1)
        exact_y = torch.nn.functional.silu(gate) * up
        exact_y.backward(dy[rows].double())
        errors.append([ulps(y[rows], exact_y.detach()), ulps(dx[rows], exact_x.grad)])
    return torch.tensor(errors).amax(0)


def main() -> None:
    backends = gf.backends()
    usable = torch.cuda.is_available() and not backends["cuda"].startswith("unavailable")
    device, tokens = ("cuda", 8192) if usable else ("cpu", 2048)
    where = (
        backends["cuda"]
        if usable
        else f"the CPU ({backends['cpu']}, {gf.get_num_threads()} threads)"
    )
    print(f"SwiGLU, {tokens} tokens x {WIDTH}, BF16, on {where}")

    torch.manual_seed(0)
    x = torch.empty(tokens, 2 * WIDTH, dtype=torch.bfloat16, device=device).normal_(0, 2)
    dy = torch.empty_like(x[:, :WIDTH]).normal_()
    y, dx = torch.empty_like(dy), torch.empty_like(x)
    copy_rate = 2 * x.nbytes / seconds(lambda: dx.copy_(x), device)
    times = [
        seconds(lambda: gf.glu(x, act="silu", out=y), device),
        seconds(lambda: gf.glu_backward(dy, x, act="silu", out=dx), device),
    ]
    errors = worst_errors(x, dy, y, dx)

    print(f"{'copy':9}{'':12}{copy_rate / 1e9:8.1f} GB/s")
    for name, tensors, taken, error in zip(
        ("forward", "backward"), (3, 5), times, errors, strict=True
    ):
        rate = tensors * y.nbytes / taken
        print(
            f"{name:9}{taken * 1e3:9.3f} ms{rate / 1e9:8.1f} GB/s  {rate / copy_rate:4.0%} of copy,"
            f" worst error {error:.2f} ulp against float64"
        )
    if not errors.max() <= 1:
        sys.exit("A result is more than 1 ulp from float64.")


if __name__ == "__main__":
    main()
