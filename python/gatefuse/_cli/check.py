"""gatefuse check: each family of kernels on this machine, element by element against float64."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

import gatefuse
from gatefuse._activation import DEFINITIONS, Definition
from gatefuse._cli.formula import Dual, evaluate
from gatefuse._cli.terminal import Refusal, Skipped, obstacle, require

_DTYPES = "bfloat16", "float16", "float32"
_FLUSHED = 1e-30
# The values in a group; half a step of the format; and half a step of its subnormals, as a share of
# the group's largest value. A scale that is a power of two wastes up to half of the range.
_RECIPES = {
    "tensor": (None, 2**-4, 2**-10 / 448),
    "token": (2**20, 2**-4, 2**-10 / 448),
    "block": (128, 2**-4, 2**-10 / 448),
    "mx": (32, 2**-4, 2**-9 / 448),
    "nvfp4": (16, 2**-2, 2**-2 / 5),
}


class Device:
    """Moves NumPy's arrays to a framework, and its results back as float64."""

    def __init__(self, name: str, torch: Any = None) -> None:
        self.name, self.torch = name, torch
        self.api: Any = require("gatefuse.torch", "this") if torch else gatefuse

    def put(self, x: Any) -> Any:
        if self.torch is None:
            return x
        dtype = getattr(self.torch, x.dtype.name)
        return self.torch.from_numpy(x.astype(np.float32)).to(self.name, dtype)

    def get(self, x: Any) -> Any:
        return x.astype(np.float64) if self.torch is None else x.double().cpu().numpy()


def _error(got: Any, exact: Any, size: Any, gate: Any, dtype: str) -> float:
    """The worst one, as a share of what docs/accuracy.md allows."""
    allowed = np.where(np.abs(gate) <= 4, 4e-6, 1e-4) * size
    if dtype != "float32":
        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        exponent = np.maximum(np.frexp(np.maximum(np.abs(exact), _FLUSHED))[1] - 1, info.minexp)
        cancelling = np.where(size > np.abs(exact), allowed, 0)
        allowed = 2.0 ** (exponent - info.nmant) + cancelling
    # A factor under _FLUSHED may become zero, and the others here are small.
    flushed = np.maximum(np.abs(got), np.abs(exact)) < 16 * _FLUSHED
    return _worst(np.where(flushed, 0, np.abs(got - exact) / np.maximum(allowed, _FLUSHED**2)))


def _worst(errors: Any) -> float:
    return float(np.max(np.where(np.isnan(errors), np.inf, errors)))


def _exact(definition: Definition, act: Any, gate: Any, up: Any) -> tuple[Dual, Dual]:
    try:
        f = evaluate(definition.gate_formula, gate, act.params)
        return f, evaluate(definition.up_formula or "x", up, act.params)
    except ValueError as reason:
        raise Skipped(f"its formula cannot be evaluated, since {reason}") from reason


def _activation(device: Device, definition: Definition) -> float:
    """Every 16-bit gate up to 100 in size, forward and backward."""
    act = gatefuse.Activation(definition.name, **{p.name: 1.5 for p in definition.parameters})
    random, errors = np.random.default_rng(0), []
    for dtype in _DTYPES:
        if dtype == "float32":
            gate = np.concatenate([random.normal(0, 2, 2**15), random.uniform(-100, 100, 2**15)])
        else:
            with np.errstate(invalid="ignore"):
                gate = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float64)
                gate = gate[np.abs(gate) <= 100]
        inputs = [x.astype(dtype) for x in (gate, *random.uniform(-2, 2, (2, len(gate))))]
        gate, up, dy = (x.astype(np.float64) for x in inputs)
        f, v = _exact(definition, act, gate, up)
        placed = [device.put(x) for x in inputs]
        y = device.api.glu(*placed[:2], act=act)
        dgate, dup = device.api.glu_backward(placed[2], *placed[:2], act=act)
        for got, exact, size in (
            (y, f.value * v.value, f.value * v.value),
            (dgate, dy * f.slope * v.value, dy * f.terms * v.value),
            (dup, dy * f.value * v.slope, dy * f.value * v.terms),
        ):
            errors.append(_error(device.get(got), exact, np.abs(size), gate, dtype))
    return max(errors)


def _swiglu(gate: Any, up: Any) -> Any:
    return gate / (1 + np.exp(-gate)) * up


def _quantizer(device: Device, recipe: str) -> float:
    """Both orientations, with edges that are no multiple of a group."""
    x = np.random.default_rng(0).normal(0, 2, (300, 2 * 392)).astype("bfloat16")
    exact = _swiglu(*np.split(x.astype(np.float64), 2, 1))
    quant = device.api.Quant(recipe, columnwise=True)
    result = device.api.glu(device.put(x), act="silu", quant=quant, out_dtype="float32")
    group, relative, floor = _RECIPES[recipe]
    errors = []
    for axis, each in ((1, result), (0, result.columnwise)):
        largest, index = np.abs(exact).max(), np.arange(exact.shape[axis])
        if group is not None:
            largest = np.maximum.reduceat(np.abs(exact), index[::group], axis)
            largest = largest.take(index // group, axis)
        allowed = 1.001 * np.maximum(relative * np.abs(exact), floor * largest)
        errors.append(np.abs(device.get(each.dequantize()) - exact) / allowed)
    return _worst(errors)


def _product(name: str, kernel: str | None) -> float:
    """The operands are small multiples of 1/8, so that every sum is exact."""
    try:
        device = Device(name, require("torch", "a product"))
    except Refusal as reason:
        raise Skipped(str(reason)) from reason
    random, tokens = np.random.default_rng(0), 16 if kernel == "decode" else 300
    x, dy = random.integers(-1, 2, (2, tokens, 96)).astype(np.float64)
    w_gate, w_up, w_down = random.integers(-1, 2, (3, 200, 96)) / 8
    gate, up, upstream = x @ w_gate.T, x @ w_up.T, dy @ w_down.T

    def put(*arrays: Any) -> list[Any]:
        return [device.put(np.ascontiguousarray(each).astype("bfloat16")) for each in arrays]

    api, path = device.api, device.api.Path(kernel is not None, kernel)
    try:
        y = api.gated_linear(*put(x, w_gate, w_up), act="silu", path=path)
    except ValueError as reason:
        if "the fused path was asked for" not in str(reason):
            raise
        raise Skipped("this card has no such kernel") from reason
    f = evaluate(DEFINITIONS["silu"].gate_formula, gate, {})
    results = [(y, f.value * up, f.value * up)]
    if kernel != "decode":
        dgate, dup = api.linear_dglu(*put(dy, w_down.T, gate, up), act="silu", path=path)
        results.append((dgate, upstream * f.slope * up, upstream * f.terms * up))
        results.append((dup, upstream * f.value, upstream * f.value))
    return max(
        _error(device.get(got), exact, np.abs(size), gate, "bfloat16")
        for got, exact, size in results
    )


def _skip(reason: str) -> float:
    raise Skipped(reason)


def _checks(name: str) -> Iterator[tuple[str, Callable[[], float]]]:
    device = Device(name, require("torch", "the GPU") if name == "cuda" else None)
    for definition in DEFINITIONS.values():
        yield definition.name, functools.partial(_activation, device, definition)
    for recipe in _RECIPES:
        yield f"{recipe} quantizer", functools.partial(_quantizer, device, recipe)
    kernels = ("decode", "64x128", "128x128", "128x192", "mma_sync") if name == "cuda" else ()
    for kernel in (None, *kernels):
        yield f"{kernel or 'unfused'} product", functools.partial(_product, name, kernel)
    try:
        require("gatefuse.torch", "a layer")
    except Refusal as reason:
        yield "layers", functools.partial(_skip, str(reason))
    else:
        from gatefuse._cli import check_layers

        yield from check_layers.checks(name)


def _outcome(check: Callable[[], float]) -> tuple[str, str]:
    try:
        error = check()
    except Skipped as reason:
        return "skipped", str(reason)
    except (RuntimeError, ValueError) as reason:
        return "FAILED", str(reason)
    return (
        "passed" if error <= 1 else "FAILED",
        f"the worst error is {error:.0%} of what is allowed",
    )


def run(arguments: Namespace) -> int:
    names = [arguments.device] if arguments.device else ["cpu", "cuda"]
    obstacles = {name: obstacle(name) for name in names}
    if all(obstacles.values()):
        raise Refusal(f"{names[0]} is unavailable: {obstacles[names[0]]}")
    counts = dict.fromkeys(("passed", "FAILED", "skipped"), 0)
    for name in names:
        if obstacles[name]:
            print(f"{name}: skipped: {obstacles[name]}")
            counts["skipped"] += 1
            continue
        print(f"{name}: {gatefuse.backends()[name]}")
        for label, check in _checks(name):
            outcome, detail = _outcome(check)
            counts[outcome] += 1
            print(f"  {label:25}{outcome}: {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count))
    return 1 if counts["FAILED"] else 0
