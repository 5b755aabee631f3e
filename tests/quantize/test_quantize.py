"""quantize and dequantize by themselves, against the independent quantizer."""

import numpy as np
import pytest

from accuracy import assert_same_bits
from cases import (
    BF16,
    DTYPES,
    F16,
    F32,
    GEMM_LAYOUTS,
    GROUPED,
    MAIN_RECIPES,
    RECIPES,
    every_value,
    normal,
)
from gatefuse import Quant
from quant_checks import Experts, assert_quantized


def check(device, x, options, experts=None, orientations=((True, False), (True, True))):
    experts = experts or Experts()
    for rowwise, columnwise in orientations:
        quant = Quant(**options, rowwise=rowwise, columnwise=columnwise)
        q = device.api.quantize(device.put(x), quant, **experts.options(device))
        assert_quantized(device, q, x, experts)
    return q


def uneven(shape, dtype):
    """Neighbouring groups differ in size, so that a misplaced scale shows."""
    sizes = np.exp2(normal(1, (*shape[:-1], 1), F32) + normal(2, shape[-1], F32) / 2)
    return (normal(0, shape, F32) * np.minimum(sizes, 1000)).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", RECIPES + GEMM_LAYOUTS)
def test_every_recipe(guarded, options, dtype):
    check(guarded, uneven((144, 272), dtype), options)
    check(
        guarded, uneven((3, 43, 141), dtype), options, orientations=[(True, False), (False, True)]
    )


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("options", RECIPES)
def test_every_16_bit_value(guarded, options, dtype):
    values = every_value(dtype)
    finite = np.where(np.isfinite(values.astype(F32)), values, 0).astype(dtype)
    q = check(guarded, finite.reshape(256, 256), options)
    scales = guarded.download(q.scale).astype(F32)
    assert np.all(np.isfinite(scales) & (scales > 0))


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_the_cast_alone(guarded, name):
    values = every_value(BF16).astype(F32)
    with np.errstate(all="ignore"):
        beside = np.nextafter(values, F32.type(np.inf)), np.nextafter(values, F32.type(-np.inf))
    x = np.concatenate([values, *beside]).reshape(-1, 512)
    check(guarded, x, dict(recipe="tensor", dtype=name, scale=1.0), orientations=[(True, False)])


def test_fp4_ties(guarded):
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7])
    sizes = np.stack([np.nextafter(ties, F32.type(0)), ties, np.nextafter(ties, F32.type(9))])
    x = np.tile(np.concatenate([sizes, -sizes], axis=1), 2)
    q = check(guarded, x, dict(recipe="mx", dtype="e2m1", mx_rule="floor"))
    assert guarded.download(q.dequantize())[1, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("special", [0, 1e-44, 1e-39, 3.38e38, np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("options", RECIPES)
def test_special_blocks(guarded, options, special, dtype):
    x = normal(0, (6, 256), dtype)
    x[1], x[3, 128:], x[4, 7] = special, special, special
    q = check(guarded, x, options)
    if np.isnan(special):
        assert np.isnan(guarded.download(q.dequantize())[np.isnan(x.astype(F32))]).all()
    elif np.isfinite(special):
        q = check(guarded, np.full_like(x, special), options)
        for each in (q.scale, q.columnwise.scale, q.global_scale):
            scales = np.ones(1) if each is None else guarded.download(each).astype(F32)
            assert np.all(np.isfinite(scales) & (scales > 0))


@pytest.mark.parametrize("options", RECIPES[:-2] + GEMM_LAYOUTS[:3] + GEMM_LAYOUTS[4:])
def test_experts(guarded, options):
    for experts, shape in [
        (Experts(counts=(0, 150, 3, 128)), (4, 150, 136)),
        (Experts(offsets=(2, 2, 133, 134, 262, 262)), (270, 136)),
    ]:
        x = uneven(shape, BF16)
        x[~experts.live(shape)] = np.nan
        check(guarded, x, options, experts)


@pytest.mark.parametrize("options", GROUPED)
@pytest.mark.parametrize(
    ("offsets", "shape", "dtype"),
    [
        ((0, 96, 96, 320), (320, 256), BF16),
        ((2, 2, 133, 134, 262, 262), (2, 135, 136), BF16),
        ((0, 31, 300), (300, 45), F32),
        ((-5, 100, 30, 2**31 - 1, 7), (160, 24), F16),
        ((2**31 - 1, 0), (160, 24), BF16),
        ((0, 0, 0), (0, 128), BF16),
        ((0, 1, 4), (4, 0), BF16),
    ],
    ids=str,
)
def test_scales_swizzled_for_each_expert(guarded, options, offsets, shape, dtype):
    x, experts = uneven(shape, dtype), Experts(offsets=offsets)
    x[~experts.live(shape)] = np.nan
    check(guarded, x, options, experts, [(True, False), (False, True), (True, True)])


@pytest.mark.parametrize("layout", ["compact", "padded"])
def test_square_blocks_for_each_expert(guarded, layout):
    options = dict(recipe="block", block=(128, 128), scale_layout=layout)
    check(guarded, uneven((3, 130, 200), BF16), options, Experts(counts=(130, 0, 5)))


@pytest.mark.parametrize("options", MAIN_RECIPES)
@pytest.mark.parametrize(
    "experts",
    [
        Experts(counts=(-1, 2**31 - 1, 41, -(2**31))),
        Experts(offsets=(-5, 100, 30, 2**31 - 1, 7, -(2**31))),
        Experts(offsets=(2**31 - 1, 0)),
        Experts(
            offsets=tuple(
                np.random.default_rng(0).integers(-3, 4, 100).cumsum() + 2 * np.arange(100)
            )
        ),
    ],
)
def test_bad_counts_and_offsets_are_clamped(guarded, experts, options):
    check(guarded, uneven((4, 40, 24), BF16), options, experts)


@pytest.mark.parametrize("options", MAIN_RECIPES + GEMM_LAYOUTS)
@pytest.mark.parametrize("shape", [(0, 128), (2, 0, 128), (4, 0), (1, 1), (7,)])
def test_empty_and_tiny(guarded, shape, options):
    check(guarded, normal(0, shape, BF16), options)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    "width", [768, 14336, 20480, 20488, 32768, 32776, 40960, 40968, 65536, 65544]
)
def test_token_rows_up_to_and_past_what_can_be_held(guarded, width, dtype):
    check(guarded, uneven((3, width), dtype), dict(recipe="token"), orientations=[(True, False)])


@pytest.mark.parametrize("options", GEMM_LAYOUTS[:4])
def test_scales_are_shown_by_row_and_group(device, options):
    x = device.put(uneven((130, 640), BF16))
    compact = device.api.quantize(x, Quant(**{**options, "scale_layout": "compact"})).scale
    shown = device.download(device.api.quantize(x, Quant(**options)).scale)
    if options["scale_layout"] == "packed_ue8m0":
        shown = np.exp2(np.ascontiguousarray(shown).view(np.uint8)[:, :5] - F32.type(127))
    assert_same_bits(shown, device.download(compact))


@pytest.mark.parametrize("options", MAIN_RECIPES)
def test_wrapping_and_reusing(device, options):
    api, quant = device.api, Quant(**options)
    first, second = device.put(normal(0, (5, 64), BF16)), device.put(normal(1, (5, 64), BF16))
    wanted = device.download(api.quantize(second, quant).dequantize("bfloat16"))
    q = api.quantize(first, quant)
    data, scale, global_scale = q.data, q.scale, q.global_scale
    assert api.quantize(second, quant, out=q) is q
    wrapped = api.Quantized(data, scale, quant, global_scale=global_scale)
    assert_same_bits(device.download(api.dequantize(wrapped, "bfloat16")), wanted)


def test_delayed_scaling(device):
    scale, amax, history = (device.put(np.zeros(shape, F32)) for shape in ((2,), (2,), (2, 3)))
    scale[...] = 5
    found = []
    for size in (0, 448, 896, np.inf, 112, np.nan, 112, 56):
        quant = Quant("tensor", scale=scale[:1], amax=amax[:1])
        q = device.api.quantize(device.put(np.float32([[1e-9 * size, -size]])), quant)
        before = float(scale[0])
        device.api.update_scale(scale, amax, history, margin=1)
        assert float(q.scale) == before
        assert device.download(amax).tolist() == [0, 0]
        found.append(float(scale[0]))
    assert found == [5, 2, 4, 4, 4, 4, 4, 0.5]
    assert device.download(history).tolist() == [[56, 112, 112], [0, 0, 0]]

    amax[...] = 60000
    device.api.update_scale(scale, amax, history, Quant("tensor", dtype="e5m2", pow2=True))
    assert device.download(scale).tolist() == [2, 2]


def test_wrapping_the_square_blocks_of_stacked_weights(device):
    q = device.api.quantize(
        device.put(uneven((2, 256, 384), BF16)), Quant("block", block=(128, 128))
    )
    wrapped = device.api.Quantized(q.data, q.scale.reshape(2, 2, 3), q.quant)
    assert_same_bits(device.download(wrapped.dequantize()), device.download(q.dequantize()))


@pytest.mark.parametrize("scale", [1.0, 0.3, 1.7e35, 2e35])
def test_nvfp4_beside_every_tie(guarded, scale):
    """With the large global scales, the multiplier is at the edge of the subnormals."""
    group_scale = F32.type(240)
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]) * group_scale * F32.type(scale)
    beside = (ties.view(np.int32) + np.arange(-16, 16, dtype=np.int32)[:, None]).view(F32)
    largest = np.full((32, 1), 6 * group_scale * F32.type(scale))
    x = np.concatenate([largest, beside, -largest, -beside], axis=1)
    check(guarded, x, dict(recipe="nvfp4", scale=scale))


@pytest.mark.parametrize("scale", [1.0, 0.3, 1.9999999, 2.0**-64, 3e-20, 2.0**64, 1.9e19])
def test_nvfp4_scales_beside_every_tie(guarded, scale):
    steps = np.arange(127, dtype=np.uint8).view("float8_e4m3fn").astype(np.float64)
    ties = ((steps + np.append(steps[1:], 480)) / 2 * 6 * F32.type(scale)).astype(F32)
    beside = (ties.view(np.int32) + np.arange(-4, 4, dtype=np.int32)[:, None]).view(F32)
    x = np.repeat(beside, 16, axis=1) * np.tile(np.linspace(-1, 0.9, 16, dtype=F32), 127)
    for each in (x, x.T):
        check(guarded, each, dict(recipe="nvfp4", scale=scale))


@pytest.mark.parametrize("power", [-127, -121, 0, 125])
def test_mxfp4_of_every_bfloat16_under_one_scale(guarded, power):
    values = np.nan_to_num(every_value(BF16).astype(F32))
    sizes = np.abs(values).astype(np.float64) / 2.0**power
    values = np.resize(values[(sizes < 8) & ((sizes > 2**-6) | (sizes == 0))], (80, 31))
    x = np.concatenate([values, np.full((80, 1), 4 * 2.0**power, F32)], axis=1).astype(BF16)
    for each in (x, x.T):
        check(guarded, each, dict(recipe="mx", dtype="e2m1", mx_rule="floor"))


def test_enough_tiles_to_be_taken_in_bands(guarded):
    experts = Experts(counts=(2, *[0] * 14, 1, 0, 2))
    x = uneven((18, 2, 16400), BF16)
    check(guarded, x, dict(recipe="block"), experts, orientations=[(True, True)])
