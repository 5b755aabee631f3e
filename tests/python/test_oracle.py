"""The checks themselves: the oracle is right, and the tolerances reject wrong results."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import oracle
from accuracy import assert_accurate
from cases import ACTIVATIONS, DTYPES, F32, SILU, inputs
from devices import NumPyDevice, Placed
from gatefuse import Activation, activations


def test_the_oracle_knows_exactly_the_librarys_activations():
    assert sorted(oracle.FORMULAS) == sorted(activations())


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", F.silu),
        ("gelu_erf", F.gelu),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    ],
)
def test_the_oracle_agrees_with_pytorch(name, function):
    x = torch.linspace(-4, 4, 801, dtype=torch.float64, requires_grad=True)
    y = function(x)
    (slope,) = torch.autograd.grad(y.sum(), x)
    act, gate = Activation(name), x.detach().numpy()
    np.testing.assert_allclose(oracle.forward(act, gate).value, y.detach(), rtol=1e-10)
    np.testing.assert_allclose(oracle.backward(act, np.ones(801), gate)[0].value, slope, rtol=1e-9)


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_dual_numbers_agree_with_finite_differences(act):
    dy, gate, up = inputs(200, np.float64)
    step = 1e-7
    for exact, (dg, du) in zip(oracle.backward(act, dy, gate, up), np.eye(2) * step, strict=True):
        above, below = (oracle.forward(act, gate + s * dg, up + s * du).value for s in (1, -1))
        np.testing.assert_allclose(exact.value, dy * (above - below) / (2 * step), atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_slightly_wrong_element_fails(dtype):
    _, gate, up = inputs(1000, dtype)
    gate[500] = 1
    exact = oracle.forward(SILU, gate, up)
    right = exact.value.astype(dtype)
    assert_accurate(right, exact)
    nudged = right.view(f"u{dtype.itemsize}") + (80 if dtype == F32 else 2)
    for value in (nudged.view(dtype)[500], 0, np.nan, np.inf):
        wrong = right.copy()
        wrong[500] = value
        with pytest.raises(AssertionError, match="1 of 1000"):
            assert_accurate(wrong, exact)


def test_a_write_outside_the_output_fails():
    output = Placed.output(NumPyDevice(), (4,), F32)
    np.lib.stride_tricks.as_strided(output.tensor, (5,))[4] = 0
    with pytest.raises(AssertionError, match="outside"):
        output.read()
