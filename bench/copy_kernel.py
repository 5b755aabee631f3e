"""The GPU's ceiling, as a kernel: a memcpy node in a graph is a fifth slower."""

import torch
import triton
import triton.language as tl

from bench.graphs import in_graph
from gatefuse._cli.timing import Round

_BLOCK_BYTES = 2048  # 16 for each of 128 threads


@triton.jit
def _copy(source, target, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets))


def copy_round(moved_bytes: int, calls: int) -> Round:
    """Copies random data, reading and writing `moved_bytes` in all, between rotating buffers."""
    blocks = moved_bytes // 2 // _BLOCK_BYTES
    buffers = torch.randn(2, 2, blocks * _BLOCK_BYTES // 4, device="cuda")
    copies = [lambda pair=pair: _copy[(blocks,)](*pair, _BLOCK_BYTES // 4) for pair in buffers]
    timed = in_graph(copies * (calls // 2))
    return lambda keep_alive=buffers: timed()
