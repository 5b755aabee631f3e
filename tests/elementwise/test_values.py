"""Every activation against float64, over every 16-bit gate and a dense sweep of FP32 ones."""

import itertools

import numpy as np
import pytest

import oracle
from accuracy import assert_accurate, assert_same_bits
from cases import ACTIVATIONS, BF16, DTYPES, F16, F32, SILU, UNGATED, every_value, inputs, normal
from devices import Placed
from gatefuse import Activation


def gates(dtype):
    if dtype != F32:
        return every_value(dtype)
    any_bits = np.random.default_rng(1).integers(0, 2**32, 8192, np.uint32).view(F32)
    limits = np.float32([0, 0.01, 0.5, 1.25, 7, np.inf])
    edges = [limits, np.nextafter(limits, 9), np.nextafter(limits, -9)]
    sweeps = [np.linspace(0, 4, 20000), np.linspace(4, 14, 4000), np.linspace(14, 130, 2000)]
    sizes = np.concatenate([*edges, *sweeps, np.geomspace(1e-30, 3e38, 2000)], dtype=F32)
    return np.concatenate([sizes, -sizes, any_bits, [np.nan]], dtype=F32)


def check_both_directions(device, act, dy, gate, up):
    y, dgate, dup = (Placed.output(device, gate.shape, gate.dtype) for _ in range(3))
    tensors = [device.put(x) for x in (dy, gate, up)]
    device.api.glu(*tensors[1:], act=act, out=y.tensor)
    device.api.glu_backward(*tensors, act=act, out=(dgate.tensor, dup.tensor))
    exact = oracle.forward(act, gate, up), *oracle.backward(act, dy, gate, up)
    for output, wanted in zip((y, dgate, dup), exact, strict=True):
        assert_accurate(output.read(), wanted)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_every_gate(device, act, dtype):
    gate = gates(dtype)
    check_both_directions(device, act, np.ones_like(gate), gate, np.ones_like(gate))
    dy, _, up = inputs(gate.shape, dtype)
    # With factors of at most 1 the only overflow is that of f itself, which the oracle knows.
    dy, up = (np.clip(x, -1, 1).astype(dtype) for x in (dy, up))
    check_both_directions(device, act, dy, gate, up)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("act", [SILU] + [act for act in ACTIVATIONS if act not in UNGATED])
def test_every_up(device, act, dtype):
    up = gates(dtype)
    check_both_directions(device, act, np.ones_like(up), np.full_like(up, 4.5), up)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_ordinary_data(device, act, dtype):
    check_both_directions(device, act, *inputs((16, 1000), dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("act", UNGATED)
def test_ungated(device, act, dtype):
    x = gates(dtype)
    dy = np.clip(normal(2, x.shape, dtype), -1, 1).astype(dtype)
    assert_accurate(device.call("activate", x, act=act), oracle.forward(act, x))
    assert_accurate(
        device.call("activate_backward", dy, x, act=act), oracle.backward(act, dy, x)[0]
    )


@pytest.mark.parametrize("width", [256, 131])
@pytest.mark.parametrize(("first", "second", "third"), list(itertools.product(DTYPES, repeat=3)))
def test_any_mixture_of_types(device, first, second, third, width):
    shape = (5, width)
    dy, gate, up = normal(0, shape, third), normal(1, shape, first), normal(2, shape, second)
    y = device.call("glu", gate, up, act=SILU, out_dtype=device.dtype(third))
    assert y.dtype == third
    assert_accurate(y, oracle.forward(SILU, gate, up))
    assert device.call("glu", gate, up, act=SILU).dtype == (first if first == second else F32)

    for out_dtype, dtypes in ((None, (first, second)), (device.dtype(third), (third, third))):
        gradients = device.call("glu_backward", dy, gate, up, act=SILU, out_dtype=out_dtype)
        assert tuple(gradient.dtype for gradient in gradients) == dtypes
        for gradient, exact in zip(gradients, oracle.backward(SILU, dy, gate, up), strict=True):
            assert_accurate(gradient, exact)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_results_are_rounded_once_to_nearest_even(device, dtype):
    with np.errstate(all="ignore"):
        exact = every_value(dtype).astype(F32)
        ties = exact[:-1] + (exact[1:] - exact[:-1]) / 2
        odd_nans = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(F32)
        beside = np.nextafter(ties, F32.type(np.inf)), np.nextafter(ties, F32.type(-np.inf))
        up = np.concatenate([exact, ties, *beside, odd_nans, [65519.9, 65520, 3.4e38]], dtype=F32)
        wanted = up.astype(dtype)
    y = device.call("glu", np.ones_like(up), up, act="relu", out_dtype=device.dtype(dtype))
    assert_same_bits(y, wanted)

    # The same through the loops whose tensors all have this type.
    _, gate, up = inputs(65536, dtype)
    gate = np.abs(gate)
    wanted = (gate.astype(F32) * up.astype(F32)).astype(dtype)
    assert_same_bits(device.call("glu", gate, up, act="relu"), wanted)


@pytest.mark.parametrize(
    "act",
    [
        Activation("clamped_silu", limit=np.inf),
        Activation("step_silu", limit=np.inf),
        Activation("situ", beta1=1e6, beta2=1e20),
        Activation("fatrelu", threshold=0),
        Activation("fatrelu", threshold=-np.inf),
    ],
)
def test_extreme_parameters(device, act):
    gate = np.concatenate([normal(0, 1000, F32), [np.inf, -np.inf, np.nan, 0]], dtype=F32)
    dy, _, up = inputs(gate.shape, F32)
    check_both_directions(device, act, dy, gate, up)
