"""Layers on the weights that `quantize` makes, and what PyTorch's tools do with them."""

import pickle

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import gatefuse.torch as gf
import quant_oracle
from gemm_checks import SAVES, Maker, assert_fake_rules_hold, assert_near, exact, formula, gemms_in

HIDDEN, WIDTH, EXPERTS = 256, 128, 4
QUANTS = {
    "tensor": gf.Quant("tensor"),
    "channel": gf.Quant("token"),
    "block": gf.Quant("block", block=(128, 128)),
    "mxfp4": gf.Quant("mx", dtype="e2m1"),
    "nvfp4": gf.Quant("nvfp4"),
    "int4": gf.Quant("block", dtype="int4", block=32),
    "int4-zero": gf.Quant("block", dtype="int4", zero_point=True),
    "int4-channel": gf.Quant("token", dtype="int4", zero_point=True),
}


def int4_oracle(matrix, quant):
    """The codes, the scales and the zero points, by the rule in docs/weights.md."""
    groups = matrix.reshape(len(matrix), -1, quant.block[1] if quant.block else matrix.shape[1])
    low, high = groups.min(-1, initial=0), groups.max(-1, initial=0)
    scale = high / 15 - low / 15 if quant.zero_point else np.maximum(high, -low) / 7
    scale = np.maximum(scale, np.float32(2.0**-126))
    zero = np.rint(-low * (1 / scale)) if quant.zero_point else np.full_like(scale, 8)
    codes = np.clip(np.rint(groups * (1 / scale)[..., None]) + zero[..., None], 0, 15)
    return codes, scale, zero


def values_of(w, quant):
    matrix = w.float().cpu().numpy().reshape(-1, w.shape[-1])
    if quant.dtype == "int4":
        codes, scale, zero = int4_oracle(matrix, quant)
        values = (codes - zero[..., None]) * scale[..., None]
    else:
        whole = quant_oracle.global_scale(matrix, quant)
        values = quant_oracle.quantize(matrix, quant, whole).values
    return torch.from_numpy(values.reshape(w.shape)).double()


def weights_for(make, quant, *experts):
    shapes = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
    plain = [make.normal(*experts, *shape, sigma=shape[1] ** -0.5) for shape in shapes]
    return [gf.quantize(w, quant) for w in plain], [values_of(w, quant) for w in plain]


@pytest.mark.parametrize("name", [name for name in QUANTS if "int4" in name])
def test_the_int4_quantizer(torch_device, name):
    quant, w = QUANTS[name], Maker(torch_device).normal(9, 256)
    w[1], w[2], w[3] = 0, w[2].abs(), -w[3].abs()
    codes, scale, zero = int4_oracle(w.float().cpu().numpy(), quant)
    q = gf.quantize(w, quant)
    nibbles = torch.stack([q.data & 15, q.data >> 4], -1).cpu().numpy()
    np.testing.assert_array_equal(nibbles.reshape(codes.shape), codes)
    np.testing.assert_array_equal(q.scale.cpu().numpy(), scale)
    np.testing.assert_array_equal(q.zero_point.cpu().numpy() if quant.zero_point else 8, zero)
    w[4, 0] = torch.nan
    assert gf.quantize(w, quant).dequantize().isnan().any(1).nonzero().tolist() == [[4]]


@pytest.mark.parametrize("tokens", [1, 3, 20, 300])
@pytest.mark.parametrize("name", QUANTS)
def test_dense_and_routed(torch_device, name, tokens):
    make = Maker(torch_device)
    x = make.normal(tokens, HIDDEN)
    (first, last), (gate_up, down) = weights_for(make, QUANTS[name])
    wanted = formula("silu", *(exact(x) @ gate_up.T).chunk(2, -1)) @ down.T
    assert_near(gf.gated_mlp(x, first, None, last, act="silu"), wanted, 8)

    (first, last), (gate_up, down) = weights_for(make, QUANTS[name], EXPERTS)
    weights, index = make.normal(tokens, EXPERTS).softmax(-1).topk(2)
    each = formula("silu", *(exact(x) @ gate_up.mT).chunk(2, -1)) @ down.mT
    chosen = each[index.cpu(), torch.arange(tokens)[:, None]]
    wanted = (exact(weights)[..., None] * chosen).sum(1)
    assert_near(gf.moe_mlp(x, first, last, index, weights), wanted, 8)


@pytest.mark.parametrize("name", ["plain", "transposed", "block", "mxfp4", "int4", "int4-zero"])
def test_long_rows_with_biases(torch_device, name):
    """A GPU's ring of copies then goes round, in each shape of its kernel."""
    make, hidden, width = Maker(torch_device), 1152, 128
    shapes = (2 * width, hidden), (hidden, width)
    weights = [make.normal(EXPERTS, *shape, sigma=shape[1] ** -0.5) for shape in shapes]
    gate_up, down = (values_of(w, QUANTS[name]) if name in QUANTS else exact(w) for w in weights)
    if name in QUANTS:
        weights = [gf.quantize(w, QUANTS[name]) for w in weights]
    if transposed := name == "transposed":
        weights = [w.mT.contiguous() for w in weights]
    bias, down_bias = make.normal(EXPERTS, 2 * width), make.normal(EXPERTS, hidden)
    options = dict(layout="pairs", transposed=transposed, bias=bias, down_bias=down_bias)
    for tokens in 1, 2, 7, 15, 50, 120:
        x = make.normal(tokens, hidden)
        shares, index = make.normal(tokens, EXPERTS).softmax(-1).topk(2)
        pairs = exact(x) @ gate_up.mT + exact(bias)[:, None]
        each = formula("silu", pairs[..., ::2], pairs[..., 1::2]) @ down.mT
        chosen = (each + exact(down_bias)[:, None])[index.cpu(), torch.arange(tokens)[:, None]]
        wanted = (exact(shares)[..., None] * chosen).sum(1)
        assert_near(gf.moe_mlp(x, *weights, index, shares, **options), wanted, 8)


def first_weights_times(value, q, quant, dtype):
    """Each up is one. ReLU hides one sign, so there are two tokens."""
    x = torch.zeros(2, 32, dtype=dtype, device=q.data.device)
    x[:, 1] = 1
    ups = gf.quantize(x[:1].repeat(len(q.data), 1), quant)
    x[0, 0], x[1, 0] = value, -value
    y = gf.gated_linear(x, q, ups, act="relu").cpu().double()
    return y[0] - y[1]


def test_the_tensor_cores_keep_every_mxfp4_value(torch_device):
    """In BF16 the scales enter the weights, and the least of them make subnormals."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    for first, last, value in (0, 129, 2.0**64), (120, 253, 2.0**-64):
        scale, code = torch.cartesian_prod(torch.arange(first, last), torch.arange(16)).T
        codes = torch.nn.functional.pad(code[:, None], (0, 15))
        parts = (part.to(torch_device, torch.uint8) for part in (codes, scale[:, None]))
        q = gf.Quantized(*parts, QUANTS["mxfp4"])
        found = first_weights_times(value, q, QUANTS["mxfp4"], torch.bfloat16)
        wanted = torch.cat([sizes, -sizes])[code] * 2 ** (scale.double() - 127) * value
        assert torch.equal(found, wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_fp8_code_decodes(torch_device, dtype):
    codes = torch.nn.functional.pad(torch.arange(256)[:, None], (0, 31)).to(torch.uint8)
    data, scale = codes.view(torch.float8_e4m3fn), torch.ones(256, 1)
    q = gf.Quantized(data.to(torch_device), scale.to(torch_device), QUANTS["channel"])
    found = first_weights_times(1, q, QUANTS["channel"], dtype)
    torch.testing.assert_close(found, data[:, 0].double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("save", SAVES)
def test_inference_decodes_whatever_training_would_save(save):
    make = Maker("cpu")
    dense, stacked = (weights_for(make, QUANTS["int4"], *experts)[0] for experts in ([], [EXPERTS]))
    x, (weights, index) = make.normal(2, HIDDEN), make.normal(2, EXPERTS).topk(2)

    def both():
        gf.gated_mlp(x, dense[0], None, dense[1], act="silu", save=save)
        gf.moe_mlp(x, *stacked, index, weights, save=save)

    assert gemms_in(both) == 0
    x.requires_grad_()
    assert gemms_in(both) > 0


def test_a_layer_of_experts_is_never_unpacked_whole():
    make = Maker("cpu")
    (first, last), _ = weights_for(make, QUANTS["mxfp4"], 32)
    x = make.normal(200, HIDDEN).requires_grad_()
    weights, index = make.normal(200, 32).softmax(-1).topk(1)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        gf.moe_mlp(x, first, last, index, weights).sum().backward()
    largest = max(event.cpu_memory_usage for event in run.events())
    assert x.nbytes <= largest < 2 * last.data.numel()  # half of the smaller weight in 16 bits


@pytest.mark.parametrize("name", ["block", "nvfp4", "int4-zero"])
def test_pickled_compiled_and_mapped(torch_device, name):
    make = Maker(torch_device)
    (first, last), _ = weights_for(make, QUANTS[name])
    x = make.normal(2, 3, HIDDEN)

    def layer(x, first=first, last=last):
        return gf.gated_mlp(x, first, None, last, act="silu")

    wanted = layer(x[0])
    assert torch.equal(layer(x[0], *pickle.loads(pickle.dumps((first, last)))), wanted)
    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x[0]), wanted)
    assert torch.equal(torch.vmap(layer)(x)[0], wanted)
    assert_fake_rules_hold(lambda: layer(x.detach().requires_grad_()).sum().backward())


def mxfp4(data=(8, 32), scale=(8, 2)):
    return gf.Quantized(
        *(torch.zeros(x, dtype=torch.uint8) for x in (data, scale)), QUANTS["mxfp4"]
    )


def int4(scale, quant=QUANTS["int4"], **options):
    return gf.Quantized(torch.zeros(8, 32, dtype=torch.uint8), scale, quant, **options)


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (mxfp4(scale=(2, 8)), {}, r"w_gate.scale has shape \[2, 8\]; it must be \[8, 2\]"),
        (mxfp4(data=(8, 64)), {}, r"w_gate has shape \[8, 64\]; it must be \[8, 32\], in bytes"),
        (int4(torch.zeros(8, 2).double()), {}, "w_gate.scale has the type"),
        (int4(torch.zeros(8, 1), gf.Quant("block", dtype="int4")), {}, "groups of 128 do not"),
        (int4(torch.zeros(8, 2), zero_point=torch.zeros(8).byte()), {}, "zero_point has shape"),
        (mxfp4(), dict(transposed=True), "does not go with fp8 or transposed"),
    ],
)
def test_what_does_not_fit_is_named(weight, options, message):
    with pytest.raises(ValueError, match=message):
        gf.gated_mlp(torch.zeros(1, 64), weight, None, torch.zeros(4, 4), act="silu", **options)


def test_only_int4_takes_a_zero_point():
    q = gf.quantize(torch.randn(8, 64), QUANTS["channel"])
    with pytest.raises(ValueError, match="zero_point is given, but"):
        gf.Quantized(q.data, q.scale, q.quant, zero_point=torch.zeros(8, 1).byte())


@pytest.mark.parametrize("name", QUANTS)
def test_the_fused_path_takes_an_empty_batch(torch_device, name):
    make = Maker(torch_device)
    (first, last), _ = weights_for(make, QUANTS[name])
    y = gf.gated_mlp(make.normal(0, HIDDEN), first, None, last, act="silu", path="fused")
    assert y.shape == (0, HIDDEN)


def test_quantized_weights_without_rows(torch_device):
    make = Maker(torch_device)
    x = make.normal(600, 64).requires_grad_()
    w_down = gf.quantize(make.normal(0, 128), gf.Quant("token"))
    gf.gated_mlp(x, make.normal(128, 64), make.normal(128, 64), w_down, act="silu").sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))
