"""Random bytes in each checkpoint format, against the values that its own library reads."""

import functools

import pytest
import torch

import gatefuse.torch as gf
from gemm_checks import assert_near, formula

EXPERTS = 3


def integers(*shape, dtype=torch.uint8):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype)


def every_byte(*shape):
    """In a random order."""
    count = torch.Size(shape).numel()
    assert count >= 256
    return (torch.randperm(count) % 256).byte().view(shape)


def fp8_codes(rows, columns, wild):
    codes = every_byte(rows, columns)
    return (codes if wild else codes - (codes % 128 == 127).byte()).view(torch.float8_e4m3fn)


def floats(*shape, size, dtype=torch.float32):
    return (size * (0.5 + torch.rand(shape))).to(dtype)


def decompress(format, tensors, **weights):
    library = pytest.importorskip("compressed_tensors")
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = library.BaseCompressor.get_value_from_registry(format)
    return compressor.decompress(tensors, scheme)["weight"].double()


# Each returns a Quantized's arguments, and its values. Unless they are wild, a layer can sum them.


def mxfp4(rows, columns, wild):
    library = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, grid = every_byte(rows, columns // 32, 16), (rows, columns // 32)
    scales = every_byte(*grid) if wild else torch.randint(119, 123, grid).byte()
    values = library.convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float64)
    # E8M0's last byte is NaN, which transformers takes for 2^128.
    values = values[0].T.masked_fill((scales == 255).repeat_interleave(32, 1), torch.nan)
    return dict(data=blocks.flatten(-2), scale=scales, quant=gf.Quant("mx", dtype="e2m1")), values


def fp8(rows, columns, wild, strategy, dtype=torch.float32):
    grid, quant = {
        "block": ((-(-rows // 128), -(-columns // 128)), gf.Quant("block", block=(128, 128))),
        "channel": ((rows, 1), gf.Quant("token")),
        "tensor": ((1,), gf.Quant("tensor")),
    }[strategy]
    codes, scales = fp8_codes(rows, columns, wild), floats(*grid, size=2**-10, dtype=dtype)
    values = decompress(
        "float-quantized",
        dict(weight=codes, weight_scale=scales.double()),
        type="float",
        strategy=strategy,
        block_structure=[128, 128] if strategy == "block" else None,
    )
    return dict(data=codes, scale=scales, quant=quant), values


def int4(rows, columns, wild, group, symmetric, dtype):
    groups = columns // (group or columns)
    words = integers(rows, columns // 8, dtype=torch.int32)
    scales = floats(rows, groups, size=2**-6, dtype=dtype)
    tensors = dict(
        weight_packed=words,
        weight_scale=scales.double(),
        weight_shape=torch.tensor([rows, columns]),
    )
    if not symmetric:
        tensors["weight_zero_point"] = integers(-(-rows // 8), groups, dtype=torch.int32)
    values = decompress(
        "pack-quantized", tensors, num_bits=4, group_size=group or -1, symmetric=symmetric
    )
    quant = gf.Quant("block" if group else "token", dtype="int4", block=group)
    zero_point = tensors.get("weight_zero_point")
    return dict(data=words, scale=scales, quant=quant, zero_point=zero_point), values


def nvfp4(rows, columns, wild):
    codes, grid = every_byte(rows, columns // 2), (rows, columns // 16)
    scales = fp8_codes(*grid, wild)
    # The library rounds to BF16, which loses nothing if this is a power of two.
    divisor = 2.0 ** torch.randint(10, 13, (1,))
    values = decompress(
        "nvfp4-pack-quantized",
        dict(weight_packed=codes, weight_scale=scales, weight_global_scale=divisor),
        num_bits=4,
        type="float",
        strategy="tensor_group",
        group_size=16,
    )
    return dict(data=codes, scale=scales, quant=gf.Quant("nvfp4"), global_scale=1 / divisor), values


def other_axes(rows, columns, format, group, experts=()):
    """A GPTQ or AWQ checkpoint's tensors."""
    shape = (columns, rows // 8) if format == "awq" else (columns // 8, rows)
    return (
        integers(*experts, *shape, dtype=torch.int32),
        integers(*experts, columns // group, rows // 8, dtype=torch.int32),
        floats(*experts, columns // group, rows, size=2**-6, dtype=torch.float16),
    )


def converted(rows, columns, wild, format, group):
    group = group or columns
    qweight, qzeros, scales = other_axes(rows, columns, format, group)
    g_idx = None
    if format == "awq":
        library = pytest.importorskip("auto_round.export.export_to_awq.utils")
        values = library.dequantize_gemm(qweight, qzeros, scales.double(), 4, group)
    else:
        name = "qlinear_torch_zp" if format == "gptq" else "qlinear_torch"
        library = pytest.importorskip(f"auto_round_extension.torch.{name}")
        layer = library.QuantLinear(4, group, columns, rows, False)
        layer.qweight, layer.qzeros, layer.scales = qweight, qzeros, scales.double()
        values = layer(torch.eye(columns, dtype=torch.float64))
        g_idx = torch.arange(columns, dtype=torch.int32) // group
    q = gf.convert_int4(qweight, qzeros, scales, g_idx, format=format)
    return dict(data=q.data, scale=q.scale, quant=q.quant, zero_point=q.zero_point), values.T


def case(make, hidden, width, **options):
    name = "-".join([make.__name__, *(str(x).removeprefix("torch.") for x in options.values())])
    return pytest.param(functools.partial(make, **options), hidden, width, id=name)


# The sizes are as odd as each format allows.
each_format = pytest.mark.parametrize(
    ("make", "hidden", "width"),
    [
        case(mxfp4, 160, 96),
        case(fp8, 200, 135, strategy="block"),
        case(fp8, 256, 192, strategy="block", dtype=torch.bfloat16),
        case(fp8, 75, 41, strategy="channel", dtype=torch.bfloat16),
        case(fp8, 75, 41, strategy="tensor"),
        case(int4, 384, 128, group=128, symmetric=True, dtype=torch.bfloat16),
        case(int4, 160, 96, group=32, symmetric=False, dtype=torch.float16),
        case(int4, 72, 40, group=None, symmetric=False, dtype=torch.float32),
        case(nvfp4, 112, 80),
        case(converted, 192, 64, format="gptq", group=64),
        case(converted, 160, 96, format="gptq_v2", group=32),
        case(converted, 160, 96, format="gptq", group=None),
        case(converted, 384, 128, format="awq", group=128),
    ],
)


def weight(make, rows, columns, device, experts=None, wild=False):
    made = [make(rows, columns, wild) for _ in range(experts or 1)]
    join = torch.stack if experts else lambda tensors: tensors[0]
    arguments = {
        name: join([each[name] for each, _ in made]).to(device) if torch.is_tensor(first) else first
        for name, first in made[0][0].items()
    }
    return gf.Quantized(**arguments), join([values for _, values in made])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@each_format
@pytest.mark.parametrize("experts", [None, EXPERTS])
def test_every_value(make, hidden, width, experts, torch_device):
    q, values = weight(make, 2 * width, hidden, torch_device, experts, wild=True)
    torch.testing.assert_close(q.dequantize().cpu(), values.float(), rtol=0, atol=0, equal_nan=True)


def test_zero_points_of_a_last_word_that_is_not_full(torch_device):
    make = functools.partial(int4, group=32, symmetric=False, dtype=torch.float16)
    q, values = weight(make, 13, 96, torch_device, EXPERTS)
    assert torch.equal(q.dequantize().cpu(), values.float())


each_call = pytest.mark.parametrize(
    ("tokens", "dtype"),
    [(n, dtype) for n in (1, 150) for dtype in (torch.float32, torch.bfloat16, torch.float16)],
    ids=str,
)


@each_format
@each_call
def test_a_dense_layer(make, hidden, width, tokens, dtype, torch_device):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    ours, (gate, up, down) = zip(*(weight(make, *x, torch_device) for x in shapes), strict=True)
    x, dy = torch.randn(2, tokens, hidden).to(dtype)
    exact, x = x.double().requires_grad_(), x.to(torch_device).requires_grad_()
    h = formula("silu", exact @ gate.T, exact @ up.T)
    wanted = h @ down.T
    assert_near(gf.gated_linear(x, *ours[:2], act="silu"), h.detach(), 8)
    y = gf.gated_mlp(x, *ours, act="silu")
    assert_near(y, wanted.detach(), 6)
    (dx,) = torch.autograd.grad(y, x, dy.to(torch_device))
    assert_near(dx, torch.autograd.grad(wanted, exact, dy.double())[0], 8)


@each_format
@each_call
def test_experts(make, hidden, width, tokens, dtype, torch_device):
    first, gate_up = weight(make, 2 * width, hidden, torch_device, EXPERTS)
    last, down = weight(make, hidden, width, torch_device, EXPERTS)
    x, shares = torch.randn(tokens, hidden).to(dtype), torch.rand(tokens, 2)
    index = torch.rand(tokens, EXPERTS).topk(2).indices
    h = formula("silu", *(x.double() @ gate_up.mT).chunk(2, -1))
    wanted = ((h @ down.mT)[index, torch.arange(tokens)[:, None]] * shares[..., None]).sum(1)
    x, index, shares = (each.to(torch_device) for each in (x, index, shares))
    assert_near(gf.moe_mlp(x, first, last, index, shares), wanted, 8)


def words(value, *shape):
    return torch.full(shape, value).to(torch.int32)


@pytest.mark.parametrize(
    ("format", "stored", "first"),
    [("gptq", 7, -4), ("gptq", 15, -8), ("gptq_v2", 7, -3.5), ("awq", 0, 0), ("awq", 15, -7.5)],
)
def test_a_zero_point_does_not_wrap(format, stored, first):
    qweight = words(0x75316420, 64, 1) if format == "awq" else words(0x76543210, 8, 8)
    qzeros, scales = words(stored * 0x11111111, 2, 1), torch.full((2, 8), 0.5).half()
    q = gf.convert_int4(qweight, qzeros, scales, format=format)
    values = first + torch.arange(8) / 2
    wanted = values[:, None].expand(8, 64) if format == "awq" else values.repeat(8, 8)
    assert torch.equal(q.dequantize(), wanted)
    y = gf.gated_linear(torch.eye(64)[5:6], torch.full((8, 64), 32.0), q, act="relu")
    assert torch.equal(y[0], 32 * wanted[:, 5])


@pytest.mark.parametrize(("format", "stored"), [("gptq_v2", 0x76543210), ("awq", 0x75316420)])
def test_each_output_gets_its_own_zero_point(format, stored):
    qweight = words(0, 32, 1) if format == "awq" else words(0, 4, 8)
    q = gf.convert_int4(qweight, words(stored, 1, 1), torch.ones(1, 8), format=format)
    assert torch.equal(q.dequantize(), -torch.arange(8.0)[:, None].expand(8, 32))


@pytest.mark.parametrize("format", ["gptq", "gptq_v2", "awq"])
def test_a_stack_converts_as_its_experts_do(format):
    tensors = other_axes(24, 96, format, 32, [EXPERTS])
    before = [x.clone() for x in tensors]
    each = [gf.convert_int4(*own, format=format).dequantize() for own in zip(*tensors, strict=True)]
    assert torch.equal(gf.convert_int4(*tensors, format=format).dequantize(), torch.stack(each))
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(g_idx=torch.arange(128) % 4), ValueError, "g_idx does not put .* desc_act"),
        (dict(g_idx=torch.arange(64) // 32), ValueError, r"g_idx has the shape \[64\]"),
        (dict(g_idx=[0] * 128), TypeError, "g_idx is a list"),
        (dict(format="marlin"), ValueError, "format is 'marlin'"),
        (dict(format="awq"), ValueError, r"qweight has the shape \[16, 24\], but 4-bit awq"),
        (dict(qzeros=words(0, 4, 6)), ValueError, r"qzeros has the shape \[4, 6\].*\[4, 3\]"),
        (dict(qzeros=None), TypeError, "qzeros is a NoneType"),
        (dict(qweight=torch.zeros(16, 24)), TypeError, "qweight has the dtype torch.float32"),
        (dict(qweight=words(0, 8, 24)), ValueError, "4 groups for 64 inputs"),
        (dict(scales=torch.ones(24)), ValueError, r"scales has the shape \[24\]"),
        (dict(scales=torch.ones(4, 24, device="meta")), ValueError, "scales is on meta"),
    ],
)
def test_what_conversion_refuses(changes, error, message):
    given = dict(zip(("qweight", "qzeros", "scales"), other_axes(24, 128, "gptq", 32), strict=True))
    with pytest.raises(error, match=message):
        gf.convert_int4(**given | dict(format="gptq") | changes)
