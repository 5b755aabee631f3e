"""Other people's code reads our quantized outputs as they are."""

import pytest
import torch

import gatefuse.torch as gf


def packed_input(rows, width, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 2 * width, generator=generator)
    # Rows and columns of different sizes, so that a scale in the wrong place shows.
    sizes = [torch.rand(shape, generator=generator) + 0.25 for shape in ((rows, 1), (2 * width,))]
    return (x * sizes[0] * sizes[1]).to(device, torch.bfloat16)


def orientations(quant, device):
    """Each orientation, with the plain matrix whose rows it quantizes, and its own values."""
    x = packed_input(256, 384, device)
    y, q = gf.glu(x, act="silu"), gf.glu(x, act="silu", quant=quant)
    return (q, y, q.dequantize()), (q.columnwise, y.T.contiguous(), q.columnwise.dequantize().T)


def assert_same_bytes(got, wanted):
    assert torch.equal(got.view(torch.uint8).flatten(), wanted.view(torch.uint8).flatten())


@pytest.mark.parametrize("layout", ["compact", "swizzled"])
@pytest.mark.parametrize("rule", ["up", "floor"])
@pytest.mark.parametrize("dtype", ["e4m3", "e5m2", "e2m1"])
def test_torchao_mx(torch_device, dtype, rule, layout):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    element = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}.get(
        dtype, torch.float4_e2m1fn_x2
    )
    mode = mx.ScaleCalculationMode.RCEIL if rule == "up" else mx.ScaleCalculationMode.FLOOR
    swizzled = layout == "swizzled"
    quant = gf.Quant("mx", dtype=dtype, mx_rule=rule, scale_layout=layout, columnwise=True)
    for q, plain, values in orientations(quant, torch_device):
        theirs = mx.MXTensor(q.data, q.scale, element, 32, torch.float32, None, None, swizzled)
        assert torch.equal(theirs.dequantize(torch.float32), values)
        scale, data = mx.to_mx(plain.cpu(), element, 32, mode, swizzled)
        assert_same_bytes(q.scale.cpu(), scale)
        assert_same_bytes(q.data.cpu(), data)


@pytest.mark.parametrize("layout", ["compact", "swizzled"])
def test_torchao_nvfp4(torch_device, layout):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    swizzled = layout == "swizzled"
    for q, plain, values in orientations(
        gf.Quant("nvfp4", scale_layout=layout, columnwise=True), torch_device
    ):
        theirs = nvfp4.NVFP4Tensor(
            q.data, q.scale, 16, torch.float32, q.global_scale, is_swizzled_scales=swizzled
        )
        assert torch.equal(theirs.dequantize(torch.float32), values)
        whole = nvfp4.per_tensor_amax_to_scale(plain.cpu().abs().max().float())
        made = nvfp4.NVFP4Tensor.to_nvfp4(plain.cpu(), 16, whole, is_swizzled_scales=swizzled)
        assert whole == q.global_scale.cpu()
        assert_same_bytes(q.scale.cpu(), made.scale)
        assert_same_bytes(q.data.cpu(), made.qdata)


@pytest.mark.parametrize("offsets", [(0, 128, 256, 384), (0, 96, 96, 320), (0, 7, 140, 333)])
def test_torchao_groups(torch_device, offsets):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    groups = pytest.importorskip("torchao.prototype.moe_training.kernels.mxfp8.quant")

    def scales_of(matrix):
        scale, _ = mx.to_mx(matrix, torch.float8_e4m3fn, 32, mx.ScaleCalculationMode.RCEIL)
        return scale.view(torch.uint8)

    x, ends = packed_input(offsets[-1], 256, torch_device), torch.tensor(offsets, dtype=torch.int32)
    quant = gf.Quant("mx", scale_layout="grouped_swizzled", columnwise=True)
    q = gf.glu(x, act="silu", quant=quant, row_offsets=ends.to(torch_device))
    y = gf.glu(x, act="silu").cpu()
    by_row, _ = groups.torch_to_blocked_2d_M_groups(scales_of(y), ends[1:])
    assert torch.equal(q.scale.cpu().view(torch.uint8), by_row)

    starts = q.columnwise.offsets.cpu()
    padded = y.new_zeros(q.columnwise.data.shape)
    for start, rows in zip(starts, y.split(ends.diff().tolist()), strict=False):
        padded[:, start : start + len(rows)] = rows.T
    by_column, _ = groups.torch_to_blocked_2d_K_groups(scales_of(padded), starts[1:] // 32)
    assert torch.equal(q.columnwise.scale.cpu().view(torch.uint8), by_column)


def test_a_gemm_reads_and_writes_grouped_scales(torch_device):
    x, w = packed_input(200, 64, torch_device), packed_input(3 * 128, 64, torch_device, 1)
    rows = dict(row_offsets=torch.tensor([0, 7, 140, 200], dtype=torch.int32, device=torch_device))
    results = []
    for layout in ("compact", "grouped_swizzled"):
        quant = gf.Quant("mx", scale_layout=layout)
        given = gf.quantize(x, quant, **rows)
        y = gf.gated_linear(given, w.view(3, 128, 128), act="silu", quant=quant, **rows)
        results.append(y.dequantize())
    assert results[0].any()
    assert torch.equal(*results)


MN_MAJOR = dict(recipe="block", scale_layout="mn_major")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ours", "other"),
    [
        (dict(recipe="tensor"), dict(recipe="tensor")),
        (dict(recipe="tensor", dtype="e5m2", scale=0.001), dict(recipe="tensor")),
        (dict(recipe="token"), dict(recipe="token")),
        (MN_MAJOR, MN_MAJOR),
        ({**MN_MAJOR, "pow2": True}, dict(recipe="block", block=(128, 128))),
    ],
)
def test_scaled_mm(ours, other):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("PyTorch multiplies with these scales only on Hopper")
    x = packed_input(512, 1024, "cuda")
    q = gf.glu(x, act="silu", quant=gf.Quant(**ours, columnwise=True))
    for left, values in ((q, q.dequantize()), (q.columnwise, q.columnwise.dequantize().T)):
        right = gf.quantize(packed_input(256, values.shape[1] // 2, "cuda", 1), gf.Quant(**other))
        right_scale = right.scale.T if right.scale.ndim else right.scale
        got = torch._scaled_mm(
            left.data, right.data.T, left.scale, right_scale, out_dtype=torch.bfloat16
        )
        operands = values.double(), right.dequantize().double().T
        # BF16's rounding, and the tensor cores' short accumulator for FP8.
        exact, terms = operands[0] @ operands[1], operands[0].abs() @ operands[1].abs()
        assert torch.all((got - exact).abs() <= 2**-8 * exact.abs() + 2**-10 * terms)
