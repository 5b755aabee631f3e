"""Options that cannot work are refused with the reason, and nothing is written."""

import numpy as np
import pytest

from cases import BF16, F32, GEMM_LAYOUTS, RECIPES, normal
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
