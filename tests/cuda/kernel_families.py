"""One call for each family of CUDA kernels. Other tests hold their values against the oracle."""

import functools

import torch

import gatefuse.torch as gf
from gemm_checks import DECODE, SPLIT, TILES, Maker, require

ROWS, DEPTH, WIDTH, EXPERTS = 1100, 512, 768, 4
BLOCKS = gf.Quant("block")
SQUARES = gf.Quant("block", block=(128, 128), columnwise=True)


def _silu(function, *operands, **options):
    return functools.partial(function, *operands, act="silu", **options)


def _elementwise(make):
    x, dy = make.normal(ROWS, 2 * WIDTH), make.normal(ROWS, WIDTH)
    both = functools.partial(gf.Quant, columnwise=True)
    sides = dict(
        bias=make.normal(EXPERTS, 2 * WIDTH),
        row_scale=make.powers(ROWS),
        row_offsets=make.int32([0, 300, 300, 777, ROWS]),
    )
    return {
        "stream forward": _silu(gf.glu, x),
        "stream backward": _silu(gf.glu_backward, dy, x),
        "staged rows": _silu(gf.glu, x, quant=BLOCKS),
        "staged tiles": _silu(gf.glu_backward, dy, x, quant=both("mx", dtype="e2m1")),
        "found scale": _silu(gf.glu, x, quant=both("nvfp4")),
        "given scale": _silu(gf.glu, x, quant=gf.Quant("tensor", scale=make.powers(1))),
        "token scales": _silu(gf.glu, x, quant=both("token")),
        "vector rows": _silu(gf.glu, x, **sides),
        "general rows": _silu(gf.glu, x.float(), layout="pairs", quant=BLOCKS),
        "sums": _silu(gf.glu_backward, dy, x, also=["dbias", "drow_scale"], **sides),
        "quantize": functools.partial(gf.quantize, x, SQUARES),
        "dequantize": functools.partial(gf.dequantize, gf.quantize(x, BLOCKS)),
    }


def _products(make):
    x, gate_up = make.normal(ROWS, DEPTH), make.normal(ROWS, 2 * WIDTH)
    w, w_down = make.normal(2 * WIDTH, DEPTH, sigma=0.05), make.normal(DEPTH, WIDTH, sigma=0.05)
    stacked, stacked_down = (make.normal(EXPERTS, *each.shape, sigma=0.05) for each in (w, w_down))
    x8, w8, w_down8 = gf.quantize(x, BLOCKS), gf.quantize(w, SQUARES), gf.quantize(w_down, SQUARES)
    bias = make.normal(2 * WIDTH)
    sums = dict(row_scale=make.powers(ROWS), also=["dbias", "drow_scale", "y"])
    experts = dict(row_offsets=make.int32([0, 300, 300, 777, 1000]), path="fused")
    calls = {
        "decode": _silu(gf.gated_linear, x[:9], w, bias=bias, path=DECODE),
        "decode FP8": _silu(gf.gated_linear, x[:9], w8, path=DECODE),
        "experts forward": _silu(gf.gated_linear, x, stacked, **experts),
        "experts backward": _silu(gf.linear_dglu, x, stacked_down, gate_up, **experts, **sums),
        "FP8 forward": _silu(gf.gated_linear, x8, w8, quant=BLOCKS, path="fused"),
        "FP8 backward": _silu(gf.linear_dglu, x8, w_down8, gate_up, path="fused"),
    }
    for path in (*TILES, SPLIT):
        name = f"{path.kernel} in {path.depth_slices}"
        calls[f"forward {name}"] = _silu(gf.gated_linear, x, w, bias=bias, path=path)
        calls[f"backward {name}"] = _silu(gf.linear_dglu, x, w_down, gate_up, path=path, **sums)
    return calls


def _step(*tensors, path="auto", **options):
    """A layer of experts, with every gradient."""
    x, w, w_down, weights, index, dy = tensors
    inputs = [each.detach().requires_grad_() for each in (x, w, w_down, weights)]
    y = gf.moe_mlp(*inputs[:3], index, inputs[3], path=path, **options)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def _adapted_step(x, w, w_down, dy, *thin):
    inputs = [each.detach().requires_grad_() for each in (x, *thin)]
    first, last = gf.Adapter(*inputs[1:3]), gf.Adapter(*inputs[3:])
    y = gf.gated_mlp(inputs[0], w, None, w_down, act="silu", gate_adapter=first, down_adapter=last)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def _layers(make):
    x, dy = make.normal(ROWS, DEPTH), make.normal(ROWS, DEPTH)
    w = make.normal(EXPERTS, 2 * WIDTH, DEPTH, sigma=0.05)
    w_down = make.normal(EXPERTS, DEPTH, WIDTH, sigma=0.05)
    index = make.integers(ROWS, 2, most=2, dtype=torch.int64) + 2  # the last is no expert's
    step = functools.partial(_step, x, w, w_down, make.normal(ROWS, 2), index, dy)
    few = x[:3], w, w_down, index[:3].clone(), make.normal(3, 2)
    shapes = (16, DEPTH), (2 * WIDTH, 16), (8, WIDTH), (DEPTH, 8)
    dense = x, w[0].clone(), w_down[0].clone(), dy, *(make.normal(*s, sigma=0.05) for s in shapes)
    return {
        "step with adapters": functools.partial(_adapted_step, *dense),
        "step of experts": step,
        "step of experts with mma.sync": functools.partial(step, path=TILES[3]),
        "step of experts in FP8": functools.partial(step, fp8=True),
        "decoding experts": functools.partial(gf.moe_mlp, *few),
    }


def _all(device):
    make = Maker(device)
    return _elementwise(make) | _products(make) | _layers(make)


FAMILIES = list(_all("cpu"))


def call_of(family):
    call = _all("cuda")[family]
    require(call.keywords.get("path"), "cuda", fp8=family.startswith("FP8"))
    return call


def tensors_in(value):
    """Every tensor among a call's operands or results."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, functools.partial):
        value = [*value.args, *value.keywords.values()]
    elif isinstance(value, gf.Quantized):
        value = [value.data, value.scale, value.global_scale, value.columnwise]
    elif isinstance(value, gf.Quant):
        value = [value.scale]
    return [x for each in value for x in tensors_in(each)] if type(value) in (list, tuple) else []


def bits_of(results):
    return torch.cat([x.reshape(-1).view(torch.uint8) for x in tensors_in(results)])
