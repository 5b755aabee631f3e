"""Whole layers for a few tokens, whose time is that of reading the weights, in every format."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gatefuse.torch as gf
from bench import cpu, decode_peers
from bench.experts import GPT_OSS
from bench.graphs import in_graph
from bench.report import READ, Row, row
from gatefuse._cli.timing import interleave, on_host

FORMATS = {
    "BF16": None,
    "block FP8": gf.Quant("block", block=(128, 128)),
    "int4": gf.Quant("block", dtype="int4", block=128),
    "MXFP4": gf.Quant("mx", dtype="e2m1"),
    "NVFP4": gf.Quant("nvfp4"),
}
# Experts, top k, hidden size and intermediate size; and the formats.
EXPERTS = {
    "Qwen3-30B": ((128, 8, 2048, 768), ["BF16", "block FP8", "int4", "MXFP4"]),
    "gpt-oss-20b": ((32, 4, 2880, 2880), ["BF16", "MXFP4"]),
}
DENSE = (4096, 14336), (2048, 8192), (1024, 3072)
TOKENS = 1, 8, 24, 64, 200, 512, 2048
CPU_SIZES, CPU_TOKENS = (4096, 14336), (1, 4)
BUS_CARD, BUS_BYTES_PER_US = "NVIDIA H100 80GB HBM3", 3.06e6  # the most that its memory gives
UNCACHED_BYTES = 1e9
CALLS = 24
DEVICE = "cuda"


def _normal(device: str, *shape: int, sigma: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, sigma)


def _weights(device: str, hidden: int, width: int, *experts: int) -> list[Tensor]:
    shapes = (2 * width, hidden), (hidden, width)
    return [_normal(device, *experts, *shape, sigma=shape[1] ** -0.5) for shape in shapes]


def _stored(weights: list[Tensor], name: str) -> list[Any]:
    quant = FORMATS[name]
    return [w.clone() if quant is None else gf.quantize(w, quant) for w in weights]


def _bytes(weights: list[Any]) -> int:
    return sum(
        w.nbytes if isinstance(w, Tensor) else w.data.nbytes + w.scale.nbytes for w in weights
    )


def _copies(weights: list[Tensor], name: str) -> list[list[Any]]:
    """So many that none is still in the cache when its turn comes again."""
    first = _stored(weights, name)
    return [first, *(_stored(weights, name) for _ in range(int(UNCACHED_BYTES / _bytes(first))))]


def _check_agreement(name: str, calls: Mapping[str, Callable[[], Tensor]], judge: str) -> None:
    """Each library quantizes the weights by itself."""
    wanted = calls[judge]().float()
    for key, call in calls.items():
        error = torch.dist(call().float(), wanted) / wanted.norm()
        assert error < (0.02 if name == "BF16" else 0.3), f"{key} differs by {error:.1%}"


def _time(contenders: dict[str, list[Callable[[], Any]]], read_bytes: float, **labels: Any) -> Row:
    times = interleave({name: in_graph(calls) for name, calls in contenders.items()}, 5)
    if DEVICE != "cuda" or torch.cuda.get_device_name() == BUS_CARD:
        times[READ] = {"us": round(read_bytes / BUS_BYTES_PER_US, 3), "spread": 0}
    return row(times, round(read_bytes), **labels)


def _stock(x: Tensor, first: Tensor, last: Tensor) -> Tensor:
    gate, up = F.linear(x, first).chunk(2, -1)
    return F.linear(F.silu(gate) * up, last)


def _ours(x: Tensor, first: Any, last: Any) -> Tensor:
    return gf.gated_mlp(x, first, None, last, act="silu")


def dense() -> Iterator[Row]:
    for sizes, name in itertools.product(DENSE, ("BF16", "int4", "MXFP4")):
        weights, x = _weights(DEVICE, *sizes), _normal(DEVICE, 1, sizes[0])
        copies = _copies(weights, name)
        functions = {"gatefuse": _ours} | ({"PyTorch": _stock} if name == "BF16" else {})
        contenders = {
            key: [functools.partial(function, x, *each) for each in copies * 2]
            for key, function in functions.items()
        }
        firsts = {key: calls[0] for key, calls in contenders.items()}
        _check_agreement(name, firsts | {"stock": functools.partial(_stock, x, *weights)}, "stock")
        yield _time(contenders, _bytes(copies[0]), layer=sizes, weights=name, tokens=1)


def _as_gpt_oss(copies: list[list[Any]], count: int, hidden: int, width: int) -> dict[str, Any]:
    """Its plain weights are transposed, and its quantized ones are not."""
    transposed = isinstance(copies[0][0], Tensor)
    for each in copies if transposed else ():
        each[:] = [w.mT.contiguous() for w in each]
    return dict(
        act=GPT_OSS,
        layout="pairs",
        transposed=transposed,
        bias=_normal(DEVICE, count, 2 * width),
        down_bias=_normal(DEVICE, count, hidden),
    )


def _routed(tokens: int, count: int, top_k: int, hidden: int) -> tuple[Tensor, Tensor, Tensor]:
    weights, index = torch.randn(tokens, count, device=DEVICE).topk(top_k)
    return _normal(DEVICE, tokens, hidden), index.int(), weights.softmax(-1)


def experts() -> Iterator[Row]:
    for model, ((count, top_k, hidden, width), names) in EXPERTS.items():
        weights = _weights(DEVICE, hidden, width, count)
        for name in names:
            copies = _copies(weights, name)
            peers = decode_peers.of_vllm(name, weights, len(copies)) if DEVICE == "cuda" else {}
            options = _as_gpt_oss(copies, count, hidden, width) if "oss" in model else {}

            def ours(x: Tensor, *routing: Tensor, own: Any, options: Any = options) -> Tensor:
                return gf.moe_mlp(x, *own, *routing, **options)

            layers = {"gatefuse": [functools.partial(ours, own=each) for each in copies], **peers}
            for tokens in TOKENS:
                inputs = [_routed(tokens, count, top_k, hidden) for _ in range(CALLS)]
                touched = sum(len(index.unique()) for _, index, _ in inputs) / CALLS
                contenders = {
                    key: [functools.partial(f, *x) for f, x in zip(itertools.cycle(each), inputs)]
                    for key, each in layers.items()
                }
                if not options and name != "MXFP4":  # or the peers compute something else
                    firsts = {key: calls[0] for key, calls in contenders.items()}
                    _check_agreement(name, firsts, "gatefuse")
                read_bytes = _bytes(copies[0]) * touched / count
                yield _time(contenders, read_bytes, layer=model, weights=name, tokens=tokens)


def on_cpu() -> Iterator[Row]:
    """PyTorch always has BF16 weights, and ggml its own format of the same size."""
    cpu.prepare()
    weights = _weights("cpu", *CPU_SIZES)
    for name, threads, tokens in itertools.product(FORMATS, (1, 2), CPU_TOKENS):
        torch.set_num_threads(threads)
        own, x = _stored(weights, name), _normal("cpu", tokens, CPU_SIZES[0])
        calls = {
            "gatefuse": functools.partial(_ours, x, *own),
            "PyTorch": functools.partial(_stock, x, *weights),
        }
        with decode_peers.of_ggml(name, weights, x, threads) as ggml:
            calls |= ggml
            _check_agreement(name, calls, "PyTorch")
            calls[READ] = torch.ones(_bytes(own) // 4).sum
            times = interleave({key: on_host(call, 2) for key, call in calls.items()}, 31)
        yield row(times, _bytes(own), weights=name, threads=threads, tokens=tokens)
