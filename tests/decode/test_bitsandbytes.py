"""Layers on bitsandbytes' 4-bit weights, against the values that it dequantizes itself."""

import pytest
import torch

import gatefuse.torch as gf
from gemm_checks import Maker, assert_near, exact, formula, saved_bytes

bnb = pytest.importorskip("bitsandbytes")


def quantized(make, rows, columns, **options):
    values = make.normal(rows, columns, sigma=columns**-0.5, dtype=torch.float32)
    weight = bnb.nn.Params4bit(values.cpu(), requires_grad=False, **options).to(make.device)
    return weight, exact(bnb.functional.dequantize_4bit(weight.data, weight.quant_state))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("hidden", "width"), [(192, 320), (72, 40)])
@pytest.mark.parametrize(
    "options",
    [
        dict(quant_type="nf4", compress_statistics=False),
        dict(quant_type="nf4", compress_statistics=True),
        dict(quant_type="fp4", compress_statistics=True, blocksize=128),
        dict(quant_type="nf4", compress_statistics=True, quant_storage=torch.bfloat16),
    ],
)
def test_values_and_the_gradient_of_x(torch_device, options, hidden, width, dtype):
    make = Maker(torch_device, dtype)
    shapes = (width, hidden), (width, hidden), (hidden, width)
    ours, (gate, up, down) = zip(*(quantized(make, *x, **options) for x in shapes), strict=True)
    x, dy = make.normal(2, 30, hidden)
    theirs = exact(x).requires_grad_()
    y = gf.gated_mlp(x.requires_grad_(), *ours, act="silu")
    wanted = formula("silu", theirs @ gate.T, theirs @ up.T) @ down.T
    assert_near(y, wanted.detach(), 6)
    (dx,) = torch.autograd.grad(y, x, dy)
    assert_near(dx, torch.autograd.grad(wanted, theirs, exact(dy))[0], 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_high_nibble_comes_first(torch_device, dtype):
    make = Maker(torch_device, torch.float32)
    weight, _ = quantized(make, 1, 64, quant_type="nf4", compress_statistics=False)
    weight.data.fill_(0xF0)
    weight.quant_state.absmax.fill_(2)
    weight.quant_state.dtype = dtype
    x, ones = torch.eye(64, device=torch_device), torch.ones(1, 64, device=torch_device)
    y = gf.gated_mlp(x, ones, weight, ones[:, :1], act="relu")
    assert y.flatten().tolist() == [2, -2] * 32


def test_no_unpacked_weight_is_kept(torch_device):
    make = Maker(torch_device)
    weights = [quantized(make, 256, 256, quant_type="nf4")[0] for _ in range(3)]
    x = make.normal(4, 256).requires_grad_()
    states = [each.quant_state for each in weights]
    tables = [(s.absmax, s.code, s.offset, s.state2.absmax, s.state2.code) for s in states]
    given = x, *weights, *(table for each in tables for table in each)
    assert saved_bytes(lambda *_: gf.gated_mlp(x, *weights, act="silu"), *given) == 2 * x.nbytes


def test_what_cannot_be_read_is_named():
    make = Maker("cpu")
    weight, _ = quantized(make, 64, 33)
    with pytest.raises(ValueError, match=r"w_gate .* an even number of inputs"):
        gf.gated_mlp(make.normal(2, 33), weight, None, make.normal(8, 32), act="silu")
    weight, _ = quantized(make, 64, 64)
    with pytest.raises(ValueError, match=r"w_gate has shape \[64, 32\]; it must be \[64, 16\]"):
        gf.gated_mlp(make.normal(2, 32), weight, None, make.normal(8, 32), act="silu")
