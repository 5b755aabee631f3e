"""Options that cannot work are refused with the reason, and nothing is written."""

import numpy as np
import pytest

from cases import BF16, F32, GEMM_LAYOUTS, GROUPED, RECIPES, normal
from devices import Placed
from gatefuse import Quant


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(recipe="nvfp4", dtype="e4m3"), "always e2m1"),
        (dict(recipe="block", dtype="e2m1"), "small groups of mx or nvfp4"),
        (dict(recipe="mx", dtype="int8"), "int8 goes with token or block"),
        (dict(recipe="block", block=32), "blocks of 1 x 32"),
        (dict(recipe="mx", block=64), "groups are fixed"),
        (dict(recipe="block", mx_rule="floor"), "defined for mx"),
        (dict(recipe="mx", min_scale=1e-4), "no FP32 scale"),
        (dict(recipe="token", scale_layout="mn_major"), "mn_major"),
        (dict(recipe="block", scale_layout="packed_ue8m0"), "with pow2"),
        (dict(recipe="block", scale_layout="swizzled"), "for mx and nvfp4"),
        (dict(recipe="block", scale_layout="grouped_swizzled"), "for mx and nvfp4"),
        (dict(recipe="mx", scale_layout="grouped_swizzled"), "for experts with row_offsets"),
        (dict(recipe="block", scale_layout="padded"), "128 x 128"),
        (dict(recipe="block", scale=0.5), "only the tensor and nvfp4"),
        (dict(recipe="tensor", scale=0.5, pow2=True), "used as it is"),
    ],
)
def test_callers_can_ask_beforehand(device, options, message):
    quant = Quant(**options)
    with pytest.raises(ValueError, match=message):
        quant.check()
    with pytest.raises(ValueError, match=message):
        device.api.glu(device.put(normal(0, (4, 256), BF16)), act="silu", quant=quant)


@pytest.mark.parametrize("options", RECIPES + GEMM_LAYOUTS)
def test_working_options_pass_the_check(options):
    assert Quant(**options, columnwise=True).check() is None


def test_grouped_scales_go_with_offsets_alone(device):
    quant, x = Quant(**GROUPED[0], columnwise=True), device.put(normal(0, (2, 4, 32), BF16))
    assert quant.check(row_offsets=True) is None
    with pytest.raises(ValueError, match="with row_counts, use swizzled"):
        device.api.quantize(x, quant, row_counts=device.put(np.int32([1, 4])))
    q = device.api.quantize(x, quant, row_offsets=device.put(np.int32([0, 1, 8])))
    with pytest.raises(ValueError, match="in the grouped_swizzled layout"):
        device.api.glu(q, act="silu", row_offsets=device.put(np.int32([0, 8])))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(recipe="fp8"), "recipe is 'fp8'.*tensor, token, block, mx, nvfp4"),
        (dict(recipe="mx", dtype="fp4"), "dtype is 'fp4'.*e2m1"),
        (dict(recipe="block", block=(0, 128)), "block is"),
        (dict(recipe="block", min_scale=0.0), "min_scale is 0"),
        (dict(recipe="tensor", scale=-1.0), "scale is -1"),
        (dict(recipe="token", rowwise=False), "nothing to write"),
    ],
)
def test_bad_names_and_numbers(options, message):
    with pytest.raises(ValueError, match=message):
        Quant(**options)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (dict(bias=np.ones(8, F32)), r"gate_bias has shape \[8\].*must be \[16\]"),
        (dict(bias=np.ones((2, 16), F32)), "with row_counts or row_offsets may have a row"),
        (dict(row_scale=np.ones(6, F32)), r"row_scale has shape \[6\].*must be \[2, 3\]"),
        (dict(row_counts=np.ones(2, np.int64)), "row_counts has the type.*must be int32"),
        (dict(row_counts=np.ones(3, np.int32)), r"must be \[3, capacity, width\]"),
        (dict(row_offsets=np.ones(1, np.int32)), r"must be \[experts \+ 1\]"),
        (dict(row_counts=np.ones(2, np.int32), row_offsets=np.ones(3, np.int32)), "both given"),
    ],
)
def test_bad_side_tensors(device, arrays, message):
    out = Placed.output(device, (2, 3, 8), F32)
    options = {key: device.put(value) for key, value in arrays.items()}
    with pytest.raises(ValueError, match=message):
        device.api.glu(
            device.put(normal(0, (2, 3, 16), F32)), act="silu", out=out.tensor, **options
        )
    out.assert_unchanged()


def test_misuse(device):
    api, placed = device.api, Placed(device, normal(0, (2, 4, 64), F32))
    x, dy = placed.tensor, device.put(normal(1, (2, 4, 32), F32))
    counts, offsets = device.put(np.int32([1, 2])), device.put(np.int32([0, 8]))
    block = api.quantize(x, Quant("block", scale_layout="mn_major"))

    def refused(error, message, function, *arguments, **options):
        with pytest.raises(error, match=message):
            function(*arguments, act="silu", **options)

    refused(TypeError, "no argument row_count", api.glu, x, row_count=None)
    refused(TypeError, "must be a Quant", api.glu, x, quant="block")
    refused(TypeError, "bias must be a pair", api.glu, x, x, bias=x[0, 0])
    refused(TypeError, "out must be the Quantized", api.glu, x, quant=Quant("mx"), out=dy)
    refused(ValueError, "out was made for", api.activate, x, quant=Quant("block"), out=block)
    refused(ValueError, r"y has shape \[2, 4, 64\]", api.glu, x, quant=block.quant, out=block)
    refused(ValueError, "overlaps", api.activate, block, quant=block.quant, out=block)
    refused(ValueError, "y.amax overlaps gate", api.glu, x, quant=Quant("mx", amax=x[0, 0, :1]))
    refused(ValueError, "y overlaps row_scale", api.glu, x, row_scale=dy[..., 0], out=dy)
    refused(ValueError, "must have 1 elements", api.glu, x, quant=Quant("mx", amax=dy))
    refused(
        ValueError,
        "span two experts",
        api.glu,
        x,
        quant=Quant("block", block=(128, 128)),
        row_offsets=offsets,
    )
    refused(ValueError, "row_counts to both or to neither", api.glu, block, row_counts=counts)
    refused(ValueError, "FP4.*Dequantize", api.glu, api.quantize(x, Quant("nvfp4")))
    transposed = api.quantize(x, Quant("mx", rowwise=False, columnwise=True))
    refused(ValueError, "only column-wise data", api.glu, transposed)
    refused(ValueError, "column-wise.*Dequantize", api.glu, transposed.columnwise)
    refused(ValueError, "also has 'dx'", api.glu_backward, dy, x, also=["dx"])
    refused(ValueError, "a list of distinct results", api.glu_backward, dy, x, also="dbias")
    refused(ValueError, "needs row_counts", api.glu_backward, dy, x, also=["expert_dbias"])
    with pytest.raises(ValueError, match="cannot be delayed"):
        api.update_scale(dy[0, 0, :1], dy[0, 1, :1], dy[0, 2], Quant("block"))
    with pytest.raises(ValueError, match="scale overlaps amax"):
        api.update_scale(dy[0, 0, :1], dy[0, 0, :1], dy[0, 2])
    placed.assert_unchanged()


@pytest.mark.parametrize("name", ["scale", "min_scale"])
def test_numpy_scalars_are_checked_like_numbers(name):
    with pytest.raises(ValueError, match=f"{name} is 0"):
        Quant("tensor", **{name: np.float32(0)})
    assert Quant("block", block=np.int64(64)).block == (1, 64)


@pytest.mark.parametrize("options", [dict(scale="1"), dict(min_scale=np.ones(1)), dict(amax=0.0)])
def test_options_of_the_wrong_kind(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))} is .*; it must be a"):
        Quant("tensor", **options)


def test_callers_can_ask_about_row_offsets():
    Quant("block", columnwise=True).check(row_offsets=True)
    with pytest.raises(ValueError, match="span two experts"):
        Quant("block", block=(128, 128)).check(row_offsets=True)


@pytest.mark.parametrize("layout", ["compact", "mn_major"])
def test_transposed_scales_are_not_misread(device, layout):
    q = device.api.quantize(
        device.put(normal(0, (8, 512), F32)), Quant("block", scale_layout=layout)
    )
    shown = device.download(q.scale)
    stored, other = (shown, shown.T) if layout == "compact" else (shown.T, shown)

    def values(scale):
        wrapped = device.api.Quantized(q.data, device.put(scale.copy()), q.quant)
        return device.download(wrapped.dequantize())

    assert np.array_equal(values(stored), device.download(q.dequantize()))
    with pytest.raises(ValueError, match=f"the {layout} layout stores"):
        values(other)


@pytest.mark.parametrize("rows", [dict(row_counts=[1, 2]), dict(row_offsets=[0, 3, 5])])
def test_rows_that_were_never_written_are_not_read(device, rows):
    rows = {key: device.put(np.int32(value)) for key, value in rows.items()}
    q = device.api.quantize(device.put(normal(0, (2, 4, 64), F32)), Quant("block"), **rows)
    device.api.glu(q, act="silu", **rows)
    with pytest.raises(ValueError, match="never written"):
        device.api.glu(q, act="silu")


def test_the_transpose_is_no_buffer_for_rows(device):
    x = device.put(normal(0, (8, 8), F32))
    q = device.api.quantize(x, Quant("token", columnwise=True))
    with pytest.raises(ValueError, match="Pass that result itself"):
        device.api.quantize(x, Quant("token"), out=q.columnwise)


def test_messages_name_the_way_out(device):
    api, x = device.api, device.put(normal(0, (2, 4, 64), F32))
    q, dy, row = api.quantize(x, Quant("block")), x[..., :32], x[0, 0]
    counts, wide = device.put(np.int16([1, 2])), device.put(np.ones(1))
    for message, call in {
        "int16; it must be int32": lambda: api.glu(x, act="silu", row_counts=counts),
        "float64; it must be float32. ": lambda: api.quantize(x, Quant("tensor", scale=wide)),
        "bias must be one too": lambda: api.glu(x, act="silu", bias=(row, row)),
        "Pass quant=out.quant": lambda: api.activate(x, act="silu", out=q, row_scale=x[..., 0]),
        "must be a list": lambda: api.glu_backward(dy, x, act="silu", also={"dbias", "y"}),
        "also has 1": lambda: api.glu_backward(dy, x, act="silu", also=[1]),
        "quant is None; it must be a Quant": lambda: api.quantize(x, None),
        "quant is 'tensor'": lambda: api.update_scale(row[:1], row[1:2], row[2:], "tensor"),
        "quant is 'block'": lambda: api.Quantized(q.data, q.scale, "block"),
        "data is a": lambda: api.Quantized(None, q.scale, q.quant),
        "must be a Quantized": lambda: api.dequantize(q.data),
        "scale is a": lambda: api.Quantized(q.data, 0.5, q.quant),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
