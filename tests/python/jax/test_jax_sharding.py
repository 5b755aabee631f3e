"""On four CPU devices: the whole tensor's results, with no more communication than they need."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_checks import JaxDevice, Sharded, among_others, check, collectives

import gatefuse.jax as gf
import oracle
import quant_oracle
from accuracy import assert_accurate, assert_same_bits
from cases import BF16, F32, GEMM_LAYOUTS, MAIN_RECIPES, MODEL_ACTIVATIONS, SILU, inputs, normal
from quant_checks import Experts, assert_quantized
from quantize_checks import Case

pytestmark = pytest.mark.usefixtures("on_cpu")

KINDS = {
    "automatic": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
EVERY_KIND = pytest.mark.parametrize("mesh", KINDS, indirect=True)
SUMS = dict(bias="shared", row_scale=True, also=("dbias", "drow_scale"))
REDUCES = {"all-reduce"}


def make_mesh(kind):
    # Not in the order of their ids, so that nothing can depend on that.
    devices = np.array(jax.devices("cpu"))[[2, 0, 3, 1]].reshape(2, 2)
    return jax.sharding.Mesh(devices, ("data", "model"), KINDS[kind])


@pytest.fixture(params=["automatic", "explicit"])
def mesh(request):
    return make_mesh(request.param)


def put(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def communication(mesh, spec, case, quants=(), *inner, grad=False, amax=False):
    """Checks every result, and returns the collectives that computing them took."""
    sharded = Sharded(mesh, *spec)
    check(JaxDevice(*inner, sharded, grad=grad), case, quants, amax)
    return sharded.collectives


@pytest.mark.parametrize("act", MODEL_ACTIVATIONS)
def test_every_activation(mesh, act):
    for grad in (False, True):
        case = Case((4, 32), grad, act, "split")
        assert not communication(mesh, ("data", "model"), case, grad=grad)


@pytest.mark.parametrize(
    ("layout", "spec"),
    [
        ("halves", ("model", "data", None)),
        ("swapped", (("model", "data"), None, None)),
        ("ungated", (None, None, ("data", "model"))),
        ("split", (None, "data", "model")),
        ("pairs", ("model", None, "data")),
        (16, ("data", None, "model")),
    ],
    ids=str,
)
def test_only_sums_communicate(mesh, layout, spec):
    options = dict(layout=layout, side_dtype=BF16)
    assert not communication(mesh, spec, Case((4, 6, 64), bias="shared", row_scale=True, **options))
    case = Case((4, 6, 64), True, **options, **SUMS)
    assert communication(mesh, spec, case, grad=True) == REDUCES


def test_a_sum_is_rounded_after_the_shards_are_added(mesh):
    dy = np.repeat(np.float32([[256], [1], [-256], [0]]), 8, 1).astype(BF16)  # BF16 has no 257
    arrays = [put(mesh, x, "data") for x in (dy, np.ones_like(dy))]
    _, dbias = gf.activate_backward(*arrays, act="relu", bias=np.zeros(8, BF16), also=["dbias"])
    assert_same_bits(np.asarray(dbias), np.ones(8, BF16))


def test_a_mesh_with_both_kinds_of_axes():
    test_only_sums_communicate(make_mesh("mixed"), "split", (None, "data", "model"))
    test_only_sums_communicate(make_mesh("mixed"), "halves", ("model", "data", None))


@pytest.mark.parametrize("options", [*MAIN_RECIPES, *GEMM_LAYOUTS])
def test_quantizing_gathers_nothing(mesh, options):
    whole_lines = options["recipe"] == "token" or options.get("scale_layout") == "swizzled"
    spec = ("data", None, None if whole_lines else "model")
    recipes = [{**options, "columnwise": not whole_lines}]
    found = communication(mesh, spec, Case((4, 256, 1024), layout="ungated"), recipes)
    finds_scale = options["recipe"] in ("tensor", "nvfp4") and "scale" not in options
    assert found == (REDUCES if finds_scale else set())


@EVERY_KIND
def test_each_gradient_gets_the_whole_tensors_scale_and_amax(mesh):
    recipes = [dict(recipe="tensor", pow2=True, min_scale=1e-4), dict(recipe="nvfp4", pow2=True)]
    case = Case((2, 6, 64), True, layout="split", **SUMS)
    assert communication(mesh, (None, "data", "model"), case, recipes, amax=True) == REDUCES


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("recipe", ["tensor", "nvfp4"])
def test_an_extreme_value_in_one_shard_reaches_all(mesh, recipe, value):
    x = normal(0, (4, 64), F32)
    x[3, 5] = value
    q = gf.quantize(put(mesh, x, "data", "model"), gf.Quant(recipe, amax=np.zeros((), F32)))
    assert_quantized(JaxDevice(), q, x)
    assert_same_bits(np.asarray(q.amax), np.asarray(value, F32))


@pytest.mark.parametrize(
    ("experts", "spec", "columnwise"),
    [
        (Experts(counts=(6, 0, 3, 5)), ("data", None, "model"), True),
        (Experts(counts=(9, -(2**31), 3, 4)), ("model", "data", None), False),
        (Experts(offsets=(1, 5, 5, 15, 22)), ("data", None, "model"), False),
        (Experts(offsets=(-(2**31), 14, 3, 19, 99)), (("model", "data"), None, None), False),
        (Experts(offsets=(1, 5, 5, 15, 22)), (None, None, "model"), True),
    ],
    ids=str,
)
def test_experts(mesh, experts, spec, columnwise):
    case = Case((4, 6, 64), True, layout="pairs", experts=experts, **SUMS | {"bias": "expert"})
    recipes = [dict(recipe="mx", columnwise=columnwise), dict(recipe="tensor")]
    assert communication(mesh, spec, case, recipes) == REDUCES


@pytest.mark.parametrize("options", [*MAIN_RECIPES[1:5:2], GEMM_LAYOUTS[0]])
def test_inputs_that_arrive_quantized(mesh, options):
    case = Case((2, 4, 256), True, layout="pairs", x_quant=options, dy_quant=options)
    assert not communication(mesh, ("data", None, "model"), case)


def test_scales_of_inner_rows_stay_sharded_until_they_are_read(mesh):
    x, quant = normal(0, (2, 4, 256), F32), gf.Quant("block")
    sharded = Sharded(mesh, None, "data", "model")
    q = JaxDevice(sharded).api.quantize(x, quant)
    assert not sharded.collectives
    assert_same_bits(np.asarray(q.scale), quant_oracle.quantize(x.reshape(8, 256), quant).scales)


COLUMNS, ROWS = (None, None, "model"), ("data", None, None)
CUTS_THAT_CANNOT_WORK = [
    (dict(layout="halves"), None, COLUMNS, "parts gates from their ups"),
    (dict(layout="swapped"), None, COLUMNS, "parts gates from their ups"),
    (dict(layout=64), None, COLUMNS, "parts gates from their ups"),
    ({}, dict(recipe="token"), COLUMNS, "scales belong together"),
    ({}, dict(recipe="block"), COLUMNS, "scales belong together"),
    ({}, dict(recipe="mx", scale_layout="swizzled"), COLUMNS, "scales belong together"),
    ({}, dict(recipe="mx", scale_layout="packed_ue8m0"), COLUMNS, "scales belong together"),
    ({}, dict(recipe="block", scale_layout="mn_major"), ROWS, "scales belong together"),
    ({}, dict(recipe="block", block=(128, 128)), ROWS, "scales belong together"),
    ({}, dict(recipe="mx", columnwise=True), ROWS, "scales belong together"),
    ({}, dict(recipe="tensor", columnwise=True), (None, "data", None), "scales belong together"),
    (dict(experts=Experts(offsets=(0, 5, 11))), None, (None, "data", None), "only the first"),
    (
        dict(experts=Experts(offsets=(0, 5, 11))),
        dict(recipe="tensor", columnwise=True),
        ROWS,
        "scal",
    ),
    (
        dict(experts=Experts(offsets=(0, 5, 11))),
        dict(recipe="mx", scale_layout="grouped_swizzled"),
        ROWS,
        "scales belong together",
    ),
]


@pytest.mark.parametrize(("options", "quant", "spec", "message"), CUTS_THAT_CANNOT_WORK, ids=str)
def test_a_cut_that_cannot_work_is_undone_or_refused(options, quant, spec, message):
    case, quants = Case((2, 6, 192), **{"layout": "split"} | options), [quant] if quant else []
    assert communication(make_mesh("automatic"), spec, case, quants) - REDUCES
    with pytest.raises(ValueError, match=f"gate has axis .* sharded over .*{message}"):
        communication(make_mesh("explicit"), spec, case, quants)


def test_inputs_that_lie_differently():
    dy, gate, up = inputs((4, 32), BF16)

    def call(mesh, up_spec):
        arrays = put(mesh, gate, "data", None), put(mesh, up, *up_spec)
        with jax.set_mesh(mesh):
            y, pull_back = jax.vjp(lambda gate, up: gf.glu(gate, up, act="silu"), *arrays)
            gradients = pull_back(jax.device_put(dy, y.sharding))
        assert_accurate(np.asarray(y), oracle.forward(SILU, gate, up))
        for got, exact in zip(gradients, oracle.backward(SILU, dy, gate, up), strict=True):
            assert_accurate(np.asarray(got), exact)

    for spec in ((), (None, "model")):
        call(make_mesh("explicit"), spec)
    for spec in (("model",), (None, "data")):
        call(make_mesh("automatic"), spec)
        with pytest.raises(ValueError, match=r"up has axis .* Shard them alike"):
            call(make_mesh("explicit"), spec)


@EVERY_KIND
@pytest.mark.parametrize("grad", [False, True], ids=["quantized", "grad"])
def test_vmap_over_a_sharded_axis(mesh, grad):
    seen = set()

    def mapped(function):
        def run(arrays):
            def place(x):
                x = among_others(x)
                columns = "model" if x.ndim > 1 and x.shape[-1] >= 64 else None
                return put(mesh, x, "data", *[None] * (x.ndim - 2), *[columns][: x.ndim - 1])

            arrays = jax.tree.map(place, arrays)
            with jax.set_mesh(mesh):
                compiled = jax.jit(jax.vmap(function)).lower(arrays).compile()
            seen.update(collectives(compiled))
            return jax.tree.map(lambda x: np.asarray(x)[2], compiled(arrays))

        return run

    case = Case((6, 64), True, layout="pairs", **SUMS)
    check(JaxDevice(mapped, grad=grad), case, [] if grad else [dict(recipe="nvfp4")])
    assert seen == REDUCES


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(mesh, check_vma):
    values = P("data", "model")
    specs = dict(gate=values, up=values, bias=P("model"), row_scale=P("data"))

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=values, check_vma=check_vma)
    def forward(arrays):
        return gf.glu(**arrays, act="silu")

    def glu_backward(dy, gate, up, *, bias, row_scale, **_):
        given = dict(gate=gate, up=up, bias=bias, row_scale=row_scale)
        given = {name: put(mesh, x, *specs[name]) for name, x in given.items()}
        backward = jax.jit(lambda given, dy: jax.vjp(forward, given)[1](dy)[0])
        compiled = backward.lower(given, dy := put(mesh, dy, *values)).compile()
        assert collectives(compiled) == REDUCES
        found = compiled(given, dy)
        return (found["gate"], found["up"]), found["bias"], found["row_scale"]

    device = JaxDevice()
    device.api.glu_backward = glu_backward
    check(device, Case((4, 64), True, layout="split", dtype=F32, **SUMS))


def test_inside_shard_map_each_shard_is_a_tensor(mesh):
    x = normal(0, (4, 256), F32)

    @jax.shard_map(mesh=mesh, in_specs=P("data", "model"), out_specs=P("data", "model"))
    def call(x):
        return gf.quantize(x, gf.Quant("block")), gf.quantize(x, gf.Quant("tensor")).dequantize()

    blocks, values = jax.jit(call)(put(mesh, x, "data", "model"))
    assert_quantized(JaxDevice(), blocks, x)
    quant, shard = gf.Quant("tensor"), x[2:, :128]
    reference = quant_oracle.quantize(shard, quant, quant_oracle.global_scale(shard, quant))
    assert_same_bits(np.asarray(values)[2:, :128], reference.values)


@EVERY_KIND
def test_inside_a_shard_map_over_some_axes(mesh):
    dy, gate, up = inputs((4, 32), BF16)

    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    def call(dy, gate, up):
        return jax.vjp(lambda gate, up: gf.glu(gate, up, act="silu"), gate, up)[1](dy)

    with jax.set_mesh(mesh):
        gradients = jax.jit(call)(*(put(mesh, x, "data", "model") for x in (dy, gate, up)))
    for got, exact in zip(gradients, oracle.backward(SILU, dy, gate, up), strict=True):
        assert_accurate(np.asarray(got), exact)


def test_a_reshape_that_spreads_one_mesh_axis_over_two():
    def reshaped(function):
        def run(arrays):
            rows = {key: arrays[key].reshape(2, 4, -1) for key in ("dy", "gate")}
            dx, dbias = function(arrays | rows)
            return dx.reshape(8, -1), dbias

        return run

    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",), (AxisType.Auto,))
    case = Case((8, 32), True, bias="shared", also=("dbias",))
    assert communication(mesh, ("data", None), case, (), reshaped) == REDUCES


def test_scale_updates(mesh):
    history = np.abs(normal(0, (4, 3), F32))
    amax = history[:, 2] * 2
    arrays = [put(mesh, x, "data") for x in (np.ones(4, F32), amax, history)]
    compiled = jax.jit(gf.update_scale).lower(*arrays).compile()
    assert not collectives(compiled)
    wanted = np.maximum(amax, history[:, :2].max(1)) / np.float32(448)
    assert_same_bits(np.asarray(compiled(*arrays)[0]), wanted)
