"""Times calls in a CUDA graph."""

from collections.abc import Sequence

import torch

from gatefuse._cli.timing import Call, Round


def in_graph(calls: Sequence[Call]) -> Round:
    """GPU time alone. Each output outlives the next call, so the two never share memory."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        previous = None
        for call in calls:
            previous = call()  # noqa: F841
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    def run() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / len(calls)

    return run
