"""The elementwise suite on the CPU."""

import ctypes
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._inductor.cpu_vec_isa import pick_vec_isa

from bench import peers
from bench.peers import Contender, Inputs
from bench.report import Row, row
from gatefuse._cli.timing import interleave, on_host


def prepare() -> None:
    """Removes two things that would flatter us."""
    assert pick_vec_isa(), "torch.compile would emit scalar code here, which is no baseline"
    # Freed memory stays with the process. Otherwise page faults dominate, and most of all for
    # eager PyTorch with its temporaries.
    trim_threshold, mmap_max = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, -1)
    mallopt(mmap_max, 0)


def against_copy(
    contenders: Mapping[str, Contender], inputs: Any, moved_bytes: int, **labels: Any
) -> Row:
    source, target = torch.randn(2, moved_bytes // 8)
    calls = {name: functools.partial(each, inputs) for name, each in contenders.items()}
    calls["copy"] = lambda: target.copy_(source)
    repeats = max(1, 50_000_000 // moved_bytes)
    rounds = {name: on_host(call, repeats) for name, call in calls.items()}
    return row(interleave(rounds, 7), moved_bytes, **labels)


def elementwise() -> Iterator[Row]:
    prepare()
    dtypes = torch.bfloat16, torch.float16, torch.float32
    for threads, shape, dtype in itertools.product((1, 2), ((2048, 14336), (32, 4096)), dtypes):
        torch.set_num_threads(threads)
        inputs = Inputs.random(*shape, dtype, "cpu")
        for (work, tensors), act in itertools.product(
            ((peers.forward, 3), (peers.backward, 5)), peers.EAGER
        ):
            contenders = work(act, "cpu")
            peers.check_agreement(contenders, inputs)
            labels = {"work": work.__name__, "act": act, "dtype": dtype, "shape": shape}
            yield against_copy(
                contenders, inputs, tensors * inputs.dy.nbytes, **labels, threads=threads
            )
