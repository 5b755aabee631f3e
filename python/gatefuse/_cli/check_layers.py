"""The whole layers of `gatefuse check`, in BF16, against PyTorch's float64 on the CPU."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gatefuse.torch as gf
from gatefuse._cli.terminal import Refusal, Skipped, require

_HIDDEN, _INTERMEDIATE, _EXPERTS, _TOP_K, _RANK = 256, 384, 4, 2, 16
_FEW_TOKENS, _MANY_TOKENS = 3, 150  # the first runs the decoding kernels
# A layer rounds between its GEMMs. An element may be off by this share of its own size plus its
# tensor's root mean square, and a whole tensor by a fifth of this share of its norm. On the CPU,
# correct rounding takes up to 0.4 of that in BF16, and 0.65 in FP8.
_BF16_ERROR, _FP8_ERROR = 2**-4, 0.75

_FORMATS = {
    "FP8 tensor": gf.Quant("tensor"),
    "FP8 channel": gf.Quant("token"),
    "FP8 block": gf.Quant("block", block=(128, 128)),
    "E5M2": gf.Quant("token", dtype="e5m2"),
    "int8": gf.Quant("token", dtype="int8"),
    "MXFP8": gf.Quant("mx"),
    "MXFP4": gf.Quant("mx", dtype="e2m1"),
    "NVFP4": gf.Quant("nvfp4"),
    "int4": gf.Quant("block", dtype="int4", block=128),
    "int4 zero-point": gf.Quant("block", dtype="int4", block=32, zero_point=True),
}
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def _error(got: Tensor, exact: Tensor, share: float = _BF16_ERROR) -> float:
    errors = (got.cpu().double() - exact).abs()
    worst = (errors / (exact.abs() + exact.square().mean().sqrt())).max()
    return float(worst.maximum(5 * errors.norm() / exact.norm()).nan_to_num(torch.inf)) / share


def _operands(tokens: int, routed: bool) -> list[Tensor]:
    """x, w_gate_up and w_down, and then any routing weights and indices."""
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    stack = (_EXPERTS,) if routed else ()
    shapes = (2 * _INTERMEDIATE, _HIDDEN), (_HIDDEN, _INTERMEDIATE)
    floats = [normal(tokens, _HIDDEN), *(normal(*stack, *s) / s[1] ** 0.5 for s in shapes)]
    if not routed:
        return [x.bfloat16() for x in floats]
    scores, index = normal(tokens, _EXPERTS).topk(_TOP_K)
    return [*(x.bfloat16() for x in (*floats, scores.softmax(-1))), index]


def _ours(x: Tensor, first: Any, down: Any, *routing: Tensor, **options: Any) -> Tensor:
    if routing:
        return gf.moe_mlp(x, first, down, routing[1], routing[0], **options)
    return gf.gated_mlp(x, first, None, down, act="silu", **options)


def _exact(x: Tensor, first: Tensor, down: Tensor, *routing: Tensor) -> Tensor:
    gate, up = (x @ first.mT).chunk(2, -1)
    y = (F.silu(gate) * up) @ down.mT
    if not routing:
        return y
    weights, index = routing
    return (y[index, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)


def _doubles(operands: Sequence[Tensor]) -> list[Tensor]:
    return [x.double() if x.is_floating_point() else x for x in operands]


def _step(layer: Callable[..., Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
    """The result and every gradient."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]
    y = layer(*leaves)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    return [y.detach(), *torch.autograd.grad(y, [x for x in leaves if x.requires_grad], dy)]


def _compare_steps(
    device: str,
    ours: Callable[..., Tensor],
    exact: Callable[..., Tensor],
    operands: Sequence[Tensor],
    share: float = _BF16_ERROR,
) -> float:
    got, wanted = _step(ours, [x.to(device) for x in operands]), _step(exact, _doubles(operands))
    return max(_error(*pair, share) for pair in zip(got, wanted, strict=True))


def _layer(device: str, routed: bool) -> float:
    """Training with each exact `save` and with transposed weights, and then decoding."""

    def transposed(x: Tensor, first: Tensor, down: Tensor, *routing: Tensor) -> Tensor:
        return _ours(x, first.mT.contiguous(), down.mT.contiguous(), *routing, transposed=True)

    forms: list[Callable[..., Tensor]] = [_ours, functools.partial(_ours, save="input"), transposed]
    many, few = _operands(_MANY_TOKENS, routed), _operands(_FEW_TOKENS, routed)
    decoded = _error(_ours(*(x.to(device) for x in few)), _exact(*_doubles(few)))
    return max(decoded, *(_compare_steps(device, each, _exact, many) for each in forms))


def _fp8_layer(device: str) -> float:
    return max(
        _compare_steps(device, ours, _exact, _operands(_MANY_TOKENS, routed), _FP8_ERROR)
        for ours in (functools.partial(_ours, save="fp8"), functools.partial(_ours, fp8=True))
        for routed in (False, True)
    )


def _lora_layer(device: str) -> float:
    def ours(x: Tensor, first: Tensor, down: Tensor, *ab: Tensor) -> Tensor:
        gate_adapter, down_adapter = gf.Adapter(ab[0], ab[1], 0.5), gf.Adapter(ab[2], ab[3], 0.5)
        return _ours(x, first, down, gate_adapter=gate_adapter, down_adapter=down_adapter)

    def exact(x: Tensor, first: Tensor, down: Tensor, *ab: Tensor) -> Tensor:
        return _exact(x, first + 0.5 * ab[1] @ ab[0], down + 0.5 * ab[3] @ ab[2])

    operands, random = _operands(_MANY_TOKENS, False), torch.Generator().manual_seed(2)
    for outputs, inputs in [w.shape for w in operands[1:]]:
        for shape in ((_RANK, inputs), (outputs, _RANK)):
            operands.append((torch.randn(shape, generator=random) / shape[1] ** 0.5).bfloat16())
    return _compare_steps(device, ours, exact, operands)


def _values(w: Any) -> Tensor:
    """Decodes a Quantized by the rule in docs/weights.md, without the library."""

    def expand(scales: Tensor) -> Tensor:
        if scales.numel() == 1:
            return scales.cpu().double()
        grid = scales.cpu().double().reshape(*w.shape[:-2], -1, scales.shape[-1])
        for axis in (-2, -1):
            grid = grid.repeat_interleave(w.shape[axis] // grid.shape[axis], axis)
        return grid

    codes = w.data.cpu()
    if w.quant.dtype in ("e2m1", "int4"):
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    if w.quant.dtype == "e2m1":
        codes = torch.tensor([*_E2M1, *(-value for value in _E2M1)])[codes]
    elif w.quant.dtype == "int4":
        codes = codes - (expand(w.zero_point) if w.quant.zero_point else 8)
    values: Tensor = codes.double() * expand(w.scale)
    return values * expand(w.global_scale) if w.quant.recipe == "nvfp4" else values


def _frozen(
    device: str, routed: bool, weights: Sequence[Any], values: Sequence[Tensor]
) -> Iterator[float]:
    """Decoding, and then many tokens with their gradient."""

    def ours(x: Tensor, *routing: Tensor) -> Tensor:
        return _ours(x, weights[0], weights[1], *routing)

    def exact(x: Tensor, *routing: Tensor) -> Tensor:
        return _exact(x, values[0], values[1], *routing)

    x, _, _, *routing = _operands(_MANY_TOKENS, routed)
    few = [each[:_FEW_TOKENS] for each in (x, *routing)]
    yield _error(ours(*(each.to(device) for each in few)), exact(*_doubles(few)))
    yield _compare_steps(device, ours, exact, [x, *routing])


def _weights(device: str, quant: gf.Quant) -> float:
    errors: list[float] = []
    for routed in (False, True):
        weights = [gf.quantize(w.to(device), quant) for w in _operands(1, routed)[1:3]]
        errors += _frozen(device, routed, weights, [_values(w) for w in weights])
    return max(errors)


def _nf4_weights(device: str) -> float:
    try:
        bnb = require("bitsandbytes", "this format")
    except Refusal as reason:
        raise Skipped(str(reason)) from reason
    weights = [
        bnb.nn.Params4bit(w, requires_grad=False, quant_type="nf4").to(device)
        for w in _operands(1, False)[1:]
    ]
    values = [bnb.functional.dequantize_4bit(w.data, w.quant_state).cpu().double() for w in weights]
    return max(_frozen(device, False, weights, values))


def checks(device: str) -> Iterator[tuple[str, Callable[[], float]]]:
    """Each returns its worst error, as a share of what is allowed."""
    yield "dense layer", functools.partial(_layer, device, False)
    yield "expert layer", functools.partial(_layer, device, True)
    yield "FP8 layer", functools.partial(_fp8_layer, device)
    yield "LoRA layer", functools.partial(_lora_layer, device)
    for name, quant in _FORMATS.items():
        yield f"{name} weights", functools.partial(_weights, device, quant)
    yield "NF4 weights", functools.partial(_nf4_weights, device)
