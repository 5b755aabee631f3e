"""Past 2^31 elements, each family of kernels repeats the bits of a small call."""

import fcntl
import tempfile
from pathlib import Path

import pytest
import torch

import gatefuse.torch as gf
from gemm_checks import DECODE, TILES, Maker, require

pytestmark = pytest.mark.gpu

ROWS = 384  # no power of two, so that an index that wraps around finds other values
LONG, SHORT = 17408, 128
COPIES = 2**31 // (ROWS * LONG) + 2
BLOCKS = gf.Quant("block")
SQUARES = gf.Quant("block", block=(128, 128), columnwise=True)


@pytest.fixture(autouse=True)
def room():
    """Workers take turns, since the card cannot hold several of these tests."""
    with Path(tempfile.gettempdir(), "gatefuse-huge-tensors.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 36 << 30:
            pytest.skip("needs 36 GiB of GPU memory")
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def make():
    return Maker("cuda")


def tall(x):
    return x.repeat(COPIES, *[1] * (x.dim() - 1))


def assert_repeats(large, small, axis=0):
    if isinstance(small, tuple):
        for pair in zip(large, small, strict=True):
            assert_repeats(*pair, axis)
    elif isinstance(small, gf.Quantized):
        assert_repeats((large.data, large.scale), (small.data, small.scale), axis)
        if small.columnwise is not None:
            assert_repeats(large.columnwise, small.columnwise, 1)
    else:
        bits = getattr(torch, f"int{8 * small.element_size()}")
        parts = large.view(bits).unflatten(axis, (COPIES, -1)).movedim(axis, 0)
        assert torch.equal(parts, small.view(bits).expand_as(parts))


def check(function, *operands):
    """Each operand has ROWS rows, and so has each result."""
    assert_repeats(function(*map(tall, operands)), function(*operands))


@pytest.mark.parametrize("layout", ["halves", "pairs"])
@pytest.mark.parametrize(
    "quant",
    [None, gf.Quant("token"), BLOCKS, SQUARES, gf.Quant("nvfp4", columnwise=True)],
    ids=["plain", "token", "block", "squares", "nvfp4"],
)
def test_activations(make, layout, quant):
    x, dy = make.normal(ROWS, 2 * LONG), make.normal(ROWS, LONG)
    options = dict(act="silu", layout=layout, quant=quant)
    check(lambda x: gf.glu(x, **options), x)
    check(lambda dy, x: gf.glu_backward(dy, x, **options), dy, x)


def test_row_scales_and_sums(make):
    # With ReLU and small integers every sum is exact.
    x, dy, row_scale = make.integers(ROWS, 2 * LONG), make.integers(ROWS, LONG), make.powers(ROWS)
    large, small = (
        gf.glu_backward(
            *map(size, (dy, x)), act="relu", row_scale=size(row_scale), also=["drow_scale", "dbias"]
        )
        for size in (tall, torch.clone)
    )
    assert_repeats(large[:2], small[:2])
    assert torch.equal(large[2], COPIES * small[2])


def test_quantize_and_dequantize(make):
    check(lambda x: (q := gf.quantize(x, BLOCKS), q.dequantize(x.dtype)), make.normal(ROWS, LONG))


@pytest.mark.parametrize(("depth", "width"), [(LONG, SHORT), (SHORT, LONG)])
@pytest.mark.parametrize("path", [*TILES, "FP8"])
def test_products_of_many_tokens(make, path, depth, width):
    x, gate_up = make.integers(ROWS, depth), make.normal(ROWS, 2 * width)
    w, w_down = make.weights(2 * width, depth), make.weights(depth, width)
    tokens = torch.Tensor.detach
    if fp8 := path == "FP8":
        path, tokens = "fused", lambda x: gf.quantize(x, BLOCKS)
        w, w_down = gf.quantize(w, SQUARES), gf.quantize(w_down, SQUARES)
    require(path, "cuda", fp8)
    options = dict(act="silu", path=path)
    check(lambda x: gf.gated_linear(tokens(x), w, return_preact=True, **options), x)
    check(lambda dy, z: gf.linear_dglu(tokens(dy), w_down, z, **options), x, gate_up)


@pytest.mark.parametrize("path", [DECODE, *TILES])
def test_products_of_many_weights(make, path):
    require(path, "cuda")
    x, weights = make.integers(9, LONG), [make.weights(ROWS, LONG) for _ in range(2)]
    large, small = (
        gf.gated_linear(x, *map(size, weights), act="silu", path=path)
        for size in (tall, torch.clone)
    )
    assert_repeats(large, small, axis=1)


@pytest.mark.parametrize(("depth", "width"), [(LONG, ROWS), (ROWS, LONG)])
def test_experts(make, depth, width):
    """Every expert has one copy of the rows, and its own multiple of the weights."""
    require("fused", "cuda")
    x, z = make.integers(ROWS, depth), make.normal(ROWS, width)
    offsets = make.int32(range(0, (COPIES + 1) * ROWS, ROWS))
    signs = make.integers(COPIES, 1, 1)

    def check_experts(function, w, *others):
        options = dict(act="silu", path="fused")
        y = function(tall(x), signs * w, *map(tall, others), row_offsets=offsets, **options)
        wanted = {sign: function(x, sign * w, *others, **options) for sign in (-1, 0, 1)}
        for part, sign in zip(y.split(ROWS), signs.flatten().tolist(), strict=True):
            assert torch.equal(part, wanted[sign])

    check_experts(gf.linear_act, make.weights(width, depth))
    check_experts(gf.linear_dact, make.weights(depth, width), z)
