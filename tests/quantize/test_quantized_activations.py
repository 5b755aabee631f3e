"""Activations with quantized outputs and inputs, biases, row scales and experts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accuracy import assert_same_bits
from cases import (
    ACTIVATIONS,
    BF16,
    DTYPES,
    F32,
    GEMM_LAYOUTS,
    GROUPED,
    MAIN_RECIPES,
    MODEL_ACTIVATIONS,
    RECIPES,
    UNGATED,
    inputs,
    normal,
    pack,
)
from devices import Arrangement, Placed
from quant_checks import ALL_ROWS, Experts
from quantize_checks import Case, Run, check_case

LAYOUTS = ["split", "ungated", "halves", "swapped", "pairs", 32]
DIRECTIONS = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def both_ways(recipes):
    return [*recipes, *({**options, "columnwise": True} for options in recipes)]


@DIRECTIONS
@pytest.mark.parametrize(
    ("act", "layout"),
    [(a, x) for a in MODEL_ACTIVATIONS for x in LAYOUTS if x != "ungated" or a in UNGATED],
)
def test_every_recipe_with_every_activation_and_layout(guarded, act, layout, backward):
    case = Case((2, 3, 128), backward, act, layout, experts=Experts(counts=(3, 1)), row_scale=True)
    check_case(guarded, case, MAIN_RECIPES)
    check_case(
        guarded,
        Case((5, 128), backward, act, layout),
        [{**each, "columnwise": True} for each in MAIN_RECIPES],
    )


@DIRECTIONS
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("width", "dtype"), [(256, BF16), (160, DTYPES[1]), (96, F32)])
def test_every_variation_of_the_recipes(guarded, width, dtype, layout, backward):
    check_case(
        guarded,
        Case((9, width), backward, layout=layout, dtype=dtype),
        both_ways(RECIPES + GEMM_LAYOUTS),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bias", ["shared", "expert"])
@pytest.mark.parametrize("width", [128, 160])
def test_the_whole_training_case(guarded, width, bias, layout):
    experts = Experts(offsets=(0, 130, 130, 131, 200))
    case = Case(
        (210, width),
        True,
        layout=layout,
        experts=experts,
        bias=bias,
        row_scale=True,
        also=("dbias", "drow_scale", "y"),
    )
    recipes = [*MAIN_RECIPES[:2], GEMM_LAYOUTS[0], GEMM_LAYOUTS[5]]
    check_case(guarded, case, [{**options, "columnwise": True} for options in recipes])


@DIRECTIONS
@pytest.mark.parametrize(
    "options",
    [
        each
        for each in RECIPES + GEMM_LAYOUTS
        if "e2m1" not in each.values() and each["recipe"] != "nvfp4"
    ],
)
def test_inputs_that_arrive_quantized(guarded, options, backward):
    for layout, experts in (
        ("halves", ALL_ROWS),
        ("split", Experts(counts=(2, 5))),
        ("pairs", ALL_ROWS),
    ):
        case = Case(
            (2, 5, 168), backward, layout=layout, experts=experts, x_quant=options, dy_quant=options
        )
        check_case(guarded, case, [dict(recipe="block", columnwise=True)])


@DIRECTIONS
@pytest.mark.parametrize("layout", ["halves", "swapped", "split"])
@pytest.mark.parametrize(
    "experts", [ALL_ROWS, Experts(offsets=(3, 8, 8, 143))], ids=["all", "some"]
)
def test_gate_and_up_as_an_fp8_layer_saves_them(guarded, experts, layout, backward):
    case = Case(
        (147, 256),
        backward,
        layout=layout,
        experts=experts,
        row_scale=experts is not ALL_ROWS,
        also=("drow_scale",) if backward and experts is not ALL_ROWS else (),
        x_quant=dict(recipe="block"),
    )
    check_case(guarded, case, [dict(recipe="block", columnwise=True, scale_layout="mn_major")])


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("layout", ["halves", "split", "pairs"])
@pytest.mark.parametrize("arriving", [None, GROUPED[0]])
def test_scales_swizzled_for_each_expert(guarded, arriving, layout, backward):
    experts = Experts(offsets=(3, 40, 40, 175))
    case = Case(
        (180, 160), backward, layout=layout, experts=experts, x_quant=arriving, dy_quant=arriving
    )
    check_case(guarded, case, [*GROUPED, *({**each, "columnwise": True} for each in GROUPED)])


@st.composite
def cases(draw):
    def maybe(values):
        return draw(st.none() | st.sampled_from(values))

    backward, layout = draw(st.booleans()), draw(st.sampled_from([*LAYOUTS, 3, 8, 128]))
    unit = layout if isinstance(layout, int) else draw(st.sampled_from([1, 8, 32, 128]))
    shape = (
        draw(st.integers(1, 3)),
        draw(st.sampled_from([1, 5, 48, 131])),
        unit * draw(st.integers(1, max(2, 300 // unit))),
    )
    rows = shape[0] * shape[1]
    experts = draw(
        st.just(ALL_ROWS)
        | st.tuples(*[st.integers(0, shape[1])] * shape[0]).map(
            lambda counts: Experts(counts=counts)
        )
        | st.lists(st.integers(0, rows), min_size=2, max_size=5).map(
            lambda ends: Experts(offsets=tuple(sorted(ends)))
        )
    )
    ragged = experts != ALL_ROWS
    recipes = [
        each
        for each in RECIPES + GEMM_LAYOUTS
        if not (experts.offsets and each.get("block") == (128, 128))
    ]
    fp8 = [each for each in recipes if "e2m1" not in each.values() and each["recipe"] != "nvfp4"]
    also = [maybe(["dbias", "expert_dbias"][: 1 + ragged]), maybe(["drow_scale"]), maybe(["y"])]
    unusual = draw(st.booleans())
    arrangements = st.builds(Arrangement, st.integers(0, 8), st.integers(1, 2), st.integers(0, 8))
    case = Case(
        shape,
        backward,
        draw(st.sampled_from(UNGATED if layout == "ungated" else ACTIVATIONS)),
        layout,
        draw(st.sampled_from(DTYPES[::-1])),
        maybe(DTYPES) if unusual else None,
        experts,
        maybe(["shared", "expert"][: 1 + ragged]),
        draw(st.booleans()),
        draw(st.sampled_from(DTYPES)),
        tuple(filter(None, also)) if backward else (),
        maybe(fp8) if unusual else None,
        maybe(fp8) if unusual else None,
    )
    if unusual and draw(st.booleans()):
        placed = iter(draw(st.tuples(*[arrangements] * 3)))
        case.arrange = lambda: next(placed)
    rowwise, columnwise = draw(st.sampled_from([(True, False), (True, True), (False, True)]))
    return case, [{**draw(st.sampled_from(recipes)), "rowwise": rowwise, "columnwise": columnwise}]


@settings(max_examples=400)
@given(example=cases())
def test_any_combination(guarded, example):
    check_case(guarded, *example)


@DIRECTIONS
@pytest.mark.parametrize("shape", [(700, 768), (40, 14336), (150, 3420)])
def test_enough_work_for_threads_and_long_rows(guarded, shape, backward):
    check_case(
        guarded, Case(shape, backward), [*MAIN_RECIPES, dict(recipe="block", columnwise=True)]
    )


@pytest.mark.parametrize("counts", [(0, 3, 0), (0, 0, 0)])
@pytest.mark.parametrize("shape", [(3, 4, 128), (3, 0, 128), (3, 4, 0)])
@pytest.mark.parametrize("bias", ["shared", "expert"])
def test_sums_of_nothing_are_zero(guarded, bias, shape, counts):
    case = Case(
        shape,
        True,
        experts=Experts(counts=counts),
        bias=bias,
        row_scale=True,
        also=("dbias", "drow_scale"),
    )
    check_case(guarded, case, both_ways(MAIN_RECIPES[:4]))


def test_sums_have_the_same_bits_on_every_run(device):
    run = Run(device, Case((1100, 264), True, row_scale=True, also=("dbias", "drow_scale")))
    first = run.call()[1]
    try:
        for threads in (1, 2, 5):
            device.api.set_num_threads(threads)
            for key, (value,) in run.call()[1].items():
                assert_same_bits(value, first[key][0])
    finally:
        device.api.set_num_threads(None)


@pytest.mark.parametrize("width", [128, 37])
def test_in_place_leaves_dead_rows_alone(device, width):
    dy, gate, up = inputs((2, 6, width), BF16)
    x = pack(gate, up)
    options = dict(
        act="silu",
        row_scale=device.put(normal(4, (2, 6), F32)),
        row_counts=device.put(np.int32([6, 2])),
    )
    wanted = device.call("glu_backward", dy, x, **options)
    wanted[1, 2:] = x[1, 2:]
    placed = Placed(device, x, guard=256)
    device.api.glu_backward(device.put(dy), placed.tensor, out=placed.tensor, **options)
    assert_same_bits(placed.read(), wanted)
