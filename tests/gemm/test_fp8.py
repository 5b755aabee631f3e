"""Products of FP8 operands, and FP8 results."""

import pytest
import torch

import gatefuse.torch as gf
from cases import ACTIVATIONS, UNGATED
from gemm_checks import (
    DECODE,
    HALF_DTYPES,
    UNFUSED,
    Maker,
    assert_backward,
    assert_equal,
    assert_forward,
    exact,
    pack,
    require,
)

FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
RECIPES = ["tensor", "token", "block"]


def operand(make, *shape, recipe, weights=False, dtype="e4m3", scale_layout="compact"):
    """Small integers with powers of two as scales, and their float64 values."""
    data = make.integers(*shape, most=2, dtype=torch.float32)
    rows, depth = data.shape[:-1].numel(), shape[-1]
    block = {
        "tensor": (max(rows, 1), depth),
        "token": (1, depth),
        "block": (128 if weights else 1, 128),
    }[recipe]
    scale = make.powers(-(-rows // block[0]), -(-depth // block[1])) / (16 if weights else 1)
    factors = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :depth]
    quant = gf.Quant(
        recipe, dtype=dtype, block=block if recipe == "block" else None, scale_layout=scale_layout
    )
    if scale_layout == "mn_major":
        scale = torch.nn.functional.pad(scale.T, (0, -rows % 4)).contiguous()
    quantized = gf.Quantized(data.to(FORMATS[dtype]), scale, quant, dtype=make.dtype)
    return quantized, exact(data) * exact(factors).view(shape)


@pytest.mark.parametrize("shape", [(1, 16, 8), (130, 272, 136), (700, 1040, 1416)], ids=str)
@pytest.mark.parametrize("w_recipe", RECIPES)
@pytest.mark.parametrize("x_recipe", RECIPES)
@pytest.mark.parametrize("path", [UNFUSED, "fused"])
def test_every_pair_of_recipes(torch_device, path, x_recipe, w_recipe, shape):
    require(path, torch_device, fp8=True)
    make, (tokens, depth, width) = Maker(torch_device), shape
    layout = "mn_major" if x_recipe == w_recipe == "block" else "compact"
    dtype = "e5m2" if x_recipe == w_recipe == "token" else "e4m3"
    x, values = operand(make, tokens, depth, recipe=x_recipe, scale_layout=layout, dtype=dtype)
    weights = [operand(make, width, depth, recipe=w_recipe, weights=True) for _ in range(2)]
    bias = make.integers(width, most=8, unit=1 / 8)
    sums = [values @ w.T + exact(bias) for _, w in weights]
    y, preact = gf.gated_linear(
        x,
        weights[0][0],
        weights[1][0],
        act="silu",
        bias=(bias, bias),
        return_preact=True,
        path=path,
    )
    assert_equal(preact, torch.cat(sums, -1))
    assert_forward(y, "silu", *sums)
    assert_forward(
        gf.linear_act(x, weights[0][0], act="silu", bias=bias, path=path), "silu", sums[0]
    )


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("path", [UNFUSED, "fused"])
def test_every_activation(torch_device, path, dtype):
    require(path, torch_device, fp8=True)
    make = Maker(torch_device, dtype)
    x, values = operand(make, 140, 256, recipe="block")
    w, w_values = operand(make, 256, 256, recipe="block", weights=True)
    sums = values @ w_values.T
    for act in ACTIVATIONS:
        assert_forward(gf.gated_linear(x, w, act=act, path=path), act, *sums.chunk(2, -1))
    for act in UNGATED:
        assert_forward(gf.linear_act(x, w, act=act, path=path), act, sums)

    transpose = gf.quantize(
        w_values.T.to(torch_device, dtype),
        gf.Quant("block", block=(128, 128), pow2=True, columnwise=True),
    )
    gate, up = make.normal(140, 256, sigma=3), make.normal(140, 256, sigma=3)
    for act in ACTIVATIONS:
        assert_backward(
            gf.linear_dglu(x, transpose, gate, up, act=act, path=path), act, sums, gate, up
        )
    for act in UNGATED:
        assert_backward([gf.linear_dact(x, transpose, gate, act=act, path=path)], act, sums, gate)


@pytest.mark.parametrize("layout", ["halves", "swapped", "pairs"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("by_counts", [False, True])
@pytest.mark.parametrize("path", [UNFUSED, "fused"])
def test_packed_weights_of_experts(torch_device, path, by_counts, recipe, layout):
    require(path, torch_device, fp8=True)
    make = Maker(torch_device)
    x, values = operand(make, *((3, 200) if by_counts else (600,)), 272, recipe="block")
    w, w_values = operand(make, 3, 384, 272, recipe=recipe, weights=True)
    spans = (
        [slice(0, 200), slice(200, 200), slice(400, 531)]
        if by_counts
        else [slice(0, 140), slice(140, 140), slice(140, 590)]
    )
    rows = (
        dict(row_counts=make.int32([200, 0, 131]))
        if by_counts
        else dict(row_offsets=make.int32([0, 140, 140, 590]))
    )
    y = gf.gated_linear(x, w, act="silu", layout=layout, path=path, **rows).view(600, 192)
    order = pack(torch.arange(192), torch.arange(192, 384), layout, -1).argsort()
    for expert, span in enumerate(spans):
        sums = values.view(600, 272)[span] @ w_values[expert].T
        assert_forward(y[span], "silu", *sums[:, order].chunk(2, -1))
    assert torch.all(y[spans[-1].stop :] == 0)


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("path", [UNFUSED, "fused"])
def test_backward_with_sums(torch_device, path, dtype, recipe, experts):
    require(path, torch_device, fp8=True)
    make, width = Maker(torch_device), 1024 if experts else 1000
    dy, values = operand(make, 700, 256, recipe=recipe, dtype=dtype)
    w = make.weights(2, 256, width) if experts else make.weights(256, width)
    quant = gf.Quant(
        recipe,
        pow2=True,
        rowwise=False,
        columnwise=True,
        block=(128, 128) if recipe == "block" else None,
    )
    transpose = gf.quantize(w, quant, row_counts=make.int32([256, 256]) if experts else None)
    rows = dict(row_offsets=make.int32([0, 130, 700])) if experts else {}
    upstream = (
        torch.cat([values[:130] @ exact(w[0]), values[130:] @ exact(w[1])])
        if experts
        else values @ exact(w)
    )
    gate, up = make.integers(700, width), make.integers(700, width)
    (dgate, dup), dbias, dscale = gf.linear_dglu(
        dy, transpose, gate, up, act="relu", also=["dbias", "drow_scale"], path=path, **rows
    )
    assert_equal(dgate, upstream * exact(up) * (exact(gate) > 0))
    assert_equal(dup, upstream * exact(gate).relu())
    assert_equal(dscale, (upstream * exact(gate).relu() * exact(up)).sum(1))
    for got, gradient in zip(dbias, (dgate, dup), strict=True):
        assert torch.all(
            (exact(got) - exact(gradient).sum(0)).abs() <= 2**-8 * exact(gradient).abs().sum(0)
        )


IN_THE_EPILOGUE = [
    dict(recipe="block"),
    dict(recipe="block", dtype="e5m2", scale_layout="mn_major", min_scale=0.01),
    dict(recipe="block", pow2=True, scale_layout="packed_ue8m0"),
    dict(recipe="tensor", scale=0.037),
]
AFTERWARDS = [
    dict(recipe="mx"),
    dict(recipe="token"),
    dict(recipe="block", columnwise=True),
    dict(recipe="tensor"),
]


@pytest.mark.parametrize("rows", [None, "row_offsets", "row_counts"])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("options", IN_THE_EPILOGUE + AFTERWARDS)
@pytest.mark.parametrize("path", [UNFUSED, "fused"])
def test_quantized_results_have_the_bytes_of_quantize(torch_device, path, options, gated, rows):
    require(path, torch_device, fp8=True)
    make = Maker(torch_device)
    x, _ = operand(make, 2, 151, 144, recipe="token")
    w, _ = operand(
        make, *([2] if rows else []), 800 if gated else 400, 144, recipe="token", weights=True
    )
    live = {rows: make.int32([151, 20] if rows == "row_counts" else [0, 170, 290])} if rows else {}
    run = gf.gated_linear if gated else gf.linear_act
    amaxes = torch.zeros(2, device=torch_device)
    ours, theirs = (gf.Quant(**options, amax=amax) for amax in amaxes)
    arguments = dict(act="silu", path=path, **live)
    wanted = gf.quantize(run(x, w, **arguments), theirs, **live)
    dirty = gf.quantize(make.poison(*wanted.shape), gf.Quant(**options), **live)
    if dirty._scale is not None:
        dirty._scale.view(torch.uint8).fill_(255)
    got = run(x, w, quant=ours, out=dirty, **arguments)

    assert torch.equal(got.dequantize(), wanted.dequantize())
    assert amaxes[0] == amaxes[1] > 0
    if rows is None:
        assert torch.equal(got.data.view(torch.uint8), wanted.data.view(torch.uint8))
        assert (
            torch.equal(
                got.scale.view(-1).view(torch.uint8), wanted.scale.view(-1).view(torch.uint8)
            )
            if got._scale is None
            else torch.equal(got._scale, wanted._scale)
        )
    if path == "fused":
        reason = gf.which_path(run, x, w, quant=ours, **arguments).reason
        assert (reason == "") == (options in IN_THE_EPILOGUE)


def test_16_bit_operands_with_a_quantized_result(torch_device):
    make = Maker(torch_device)
    x, w, quant = make.integers(4000, 64), make.weights(512, 64), gf.Quant("block")
    wanted = gf.quantize(gf.gated_linear(x, w, act="silu"), quant)
    assert torch.equal(
        gf.gated_linear(x, w, act="silu", quant=quant).dequantize(), wanted.dequantize()
    )


@pytest.mark.parametrize("tokens", [1, 16, 33])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("path", [UNFUSED, DECODE])
def test_fp8_weights_alone(torch_device, path, dtype, recipe, tokens):
    require(path, torch_device, fp8=True)
    make = Maker(torch_device, dtype)
    for depth, width in ((16, 3), (400, 200), (2320, 150)):
        x = make.integers(tokens, depth)
        w, values = operand(make, 2 * width, depth, recipe=recipe, weights=True)
        sums = exact(x) @ values.T
        assert_forward(gf.gated_linear(x, w, act="silu", path=path), "silu", *sums.chunk(2, -1))
        assert_forward(
            gf.gated_linear(x, w, act="silu", layout="pairs", path=path),
            "silu",
            sums[:, ::2],
            sums[:, 1::2],
        )
        assert_forward(gf.linear_act(x, w, act="silu", path=path), "silu", sums)


@pytest.mark.parametrize("path", [UNFUSED, "fused"])
def test_a_long_depth_is_summed_in_float32(torch_device, path):
    """The tensor cores alone would drop every term after the first."""
    require(path, torch_device, fp8=True)
    data = torch.full((8, 16384), 2.0**-6, device=torch_device)
    data[:, :128] = 0
    data[:, 0] = 16
    q = gf.Quantized(
        data.to(torch.float8_e4m3fn), data.new_ones(()), gf.Quant("tensor"), dtype=torch.float16
    )
    assert torch.all(gf.linear_act(q, q, act="relu", path=path) == 260)
