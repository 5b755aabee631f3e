"""linear_dglu and linear_dact, on each path in turn."""

import pytest
import torch

import gatefuse.torch as gf
from cases import ACTIVATIONS, UNGATED
from gemm_checks import (
    HALF_DTYPES,
    PATHS,
    SPLIT,
    TILES,
    Maker,
    assert_backward,
    assert_equal,
    assert_forward,
    exact,
    pack,
    require,
)

SHAPES = [
    (1, 8, 8),
    (63, 72, 104),
    (129, 64, 192),
    (257, 520, 200),
    (128, 1000, 392),
    (2400, 136, 3080),
]


def check(make, tokens, depth, width, act, path, gated=True):
    dy, w = make.integers(tokens, depth), make.weights(depth, width)
    saved = [make.normal(tokens, width, sigma=3) for _ in range(1 + gated)]
    out = [make.poison(tokens, width) for _ in saved]
    run = gf.linear_dglu if gated else gf.linear_dact
    _, y = run(dy, w, *saved, act=act, also=["y"], out=out if gated else out[0], path=path)
    assert_backward(out, act, exact(dy) @ exact(w), *saved)
    assert_forward(y, act, *map(exact, saved))


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("path", PATHS)
def test_every_edge(torch_device, path, shape, gated):
    require(path, torch_device)
    check(Maker(torch_device), *shape, "silu", path, gated)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("path", PATHS)
def test_every_activation(torch_device, path, dtype):
    require(path, torch_device)
    for act in ACTIVATIONS:
        check(Maker(torch_device, dtype), 140, 200, 208, act, path)
    for act in UNGATED:
        check(Maker(torch_device, dtype), 140, 200, 208, act, path, False)


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
@pytest.mark.parametrize(
    "shape", [(5, 7, 3), (300, 33, 64), (300, 64, 33), (0, 8, 8), (4, 0, 8), (4, 8, 0)], ids=str
)
def test_any_shape_has_a_path(torch_device, shape, dtype):
    check(Maker(torch_device, dtype), *shape, "silu", "auto")


@pytest.mark.parametrize("layout", [None, "halves", "swapped", "pairs"])
@pytest.mark.parametrize(
    "shape", [(0, 64, 64), (70, 64, 8), (700, 72, 456), (300, 64, 1152)], ids=str
)
@pytest.mark.parametrize("path", PATHS)
def test_sums_row_scales_and_gradients_in_place(torch_device, path, shape, layout):
    """With ReLU and these values nothing is ever rounded, so the sums are exact too."""
    require(path, torch_device)
    make, (tokens, depth, width) = Maker(torch_device), shape
    dy, w, scale = make.integers(tokens, depth), make.weights(depth, width), make.powers(tokens)
    gate, up = make.integers(tokens, width, most=2), make.integers(tokens, width, most=2)
    upstream, factors, relu = exact(dy) @ exact(w), exact(scale)[:, None], exact(gate).relu()
    wanted = upstream * factors * exact(up) * (relu > 0), upstream * factors * relu
    unscaled = relu * exact(up)

    saved = (gate, up) if layout is None else (pack(gate, up, layout, -1),)
    gradients, dbias, dscale, y = gf.linear_dglu(
        dy,
        w,
        *saved,
        act="relu",
        layout=layout,
        row_scale=scale,
        also=["dbias", "drow_scale", "y"],
        out=saved if layout is None else saved[0],
        path=path,
    )
    if layout is None:
        gradients, dbias = torch.cat(gradients, -1), torch.cat(dbias)
    assert_equal(gradients, pack(*wanted, layout, -1))
    assert_equal(dbias, pack(*wanted, layout, -1).sum(0))
    assert_equal(dscale, (upstream * unscaled).sum(1))
    assert_equal(y, unscaled * factors)


def test_blocks_of_columns_are_left_to_the_streaming_kernel(torch_device):
    make, layout = Maker(torch_device), 4
    dy, w, x = make.integers(300, 64), make.weights(64, 128), make.normal(300, 256)
    assert not gf.which_path(gf.linear_dglu, dy, w, x, act="silu", layout=layout).fused
    wanted = gf.glu_backward(dy @ w, x, act="silu", layout=layout)
    assert torch.equal(gf.linear_dglu(dy, w, x, act="silu", layout=layout), wanted)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (0.5, 0), (-2, 0.25), (0, 1)])
@pytest.mark.parametrize("path", [*PATHS, gf.Path(True, "64x128", 2), gf.Path(True, "64x128", 32)])
def test_alpha_and_beta(torch_device, path, alpha, beta, on_device):
    """The derivative multiplies the whole sum, however the depth is split."""
    require(path, torch_device)
    make = Maker(torch_device)
    dy, w, z = make.integers(150, 840), make.weights(840, 264), make.normal(150, 264, sigma=2)
    source = make.integers(150, 264, most=100) if beta else make.poison(150, 264)
    upstream = alpha * exact(dy) @ exact(w) + (beta * exact(source) if beta else 0)
    scalars = dict(alpha=alpha, beta=beta)
    if on_device:
        scalars = {
            name: torch.tensor([float(x)], device=torch_device) for name, x in scalars.items()
        }
    for act in ("gelu_tanh", "gelu_erf"):
        dz = gf.linear_dact(dy, w, z, act=act, source=source, path=path, **scalars)
        assert_backward([dz], act, upstream, z)
    dz, dbias = gf.linear_dact(
        dy, w, z, act="relu", source=source, out=source, also=["dbias"], path=path, **scalars
    )
    assert_equal(dz, upstream * (exact(z) > 0))
    assert torch.all((exact(dbias) - exact(dz).sum(0)).abs() <= 2**-8 * exact(dz).abs().sum(0))


@pytest.mark.parametrize("path", PATHS)
def test_alpha_rescues_a_sum_that_float16_cannot_hold(torch_device, path):
    require(path, torch_device)
    dy = torch.full((64, 64), 256, dtype=torch.float16, device=torch_device)
    dz = gf.linear_dact(dy, dy, dy, act="relu", alpha=2**-20, path=path)
    assert torch.all(dz == 4)


@pytest.mark.parametrize("path", [*TILES, SPLIT])
def test_nothing_is_written_around_the_outputs(torch_device, path):
    require(path, torch_device)
    make = Maker(torch_device)
    dy, w, x, buffer = (
        make.integers(61, 64),
        make.weights(64, 104),
        make.normal(61, 208),
        make.poison(63, 224),
    )
    gf.linear_dglu(dy, w, x, act="silu", out=buffer[1:-1, 8:-8], path=path)
    assert int(buffer.isnan().sum()) == buffer.numel() - 61 * 208
    assert not buffer[1:-1, 8:-8].isnan().any()


@pytest.mark.parametrize("path", [*TILES, SPLIT])
def test_every_run_gives_the_same_bits(torch_device, path):
    require(path, torch_device)
    make = Maker(torch_device)
    operands = make.normal(3000, 512), make.normal(512, 2000), make.normal(3000, 4000)
    options = dict(act="silu", also=["dbias", "drow_scale", "y"], path=path)
    first = gf.linear_dglu(*operands, **options)
    for _ in range(20):
        assert all(map(torch.equal, gf.linear_dglu(*operands, **options), first))
