"""Times contenders in interleaved rounds, since a card slows as it heats and a CPU is shared."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Call = Callable[[], Any]
Round = Callable[[], float]  # runs one, and returns the microseconds for each call
Times = dict[str, dict[str, float]]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Specialized for one shape, which is PyTorch at its fastest."""
    torch.compiler.reset()  # past a few shapes it would fall back on eager without a word
    return torch.compile(function, fullgraph=True, dynamic=False)


def interleave(contenders: Mapping[str, Round], rounds: int = 9) -> Times:
    """Each contender's median, and its interquartile range as a share of that."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for index in range(rounds + 1):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            samples[name].append(contenders[name]())
    times = {}
    for name, values in samples.items():
        low, median, high = statistics.quantiles(values[1:])  # the first round warms up
        times[name] = {"us": round(median, 3), "spread": round((high - low) / median, 3)}
    return times


def on_host(
    call: Call, repeats: int, synchronize: Call = lambda: None, warm_up: bool = True
) -> Round:
    """Wall-clock time, with the cost of the call from Python."""

    def run() -> float:
        if warm_up:
            call()
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        return (time.perf_counter() - start) * 1e6 / repeats

    return run
