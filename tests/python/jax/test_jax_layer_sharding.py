"""The layers on four CPU devices, or one GPU: the whole result, and no needless gather."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_checks import collectives, jit
from jax_layer_oracle import Case

from cases import BF16

KINDS = {
    "automatic": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
MOE = dict(kind="moe_mlp", layout="pairs", biased=True)
BY_ROW = ("x", "dy", "row_scale", "top_k_index", "top_k_weights")


@pytest.fixture(params=["automatic", "explicit"])
def mesh(request, jax_platform):
    devices = np.array(jax.devices(jax_platform))
    devices = devices[[2, 0, 3, 1]].reshape(2, 2) if len(devices) > 3 else devices[:1, None]
    mesh = jax.sharding.Mesh(devices, ("data", "model"), KINDS[request.param])
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
        yield mesh


def specs_of(case, data="data", model="model"):
    """Data parallel, and tensor parallel as in Megatron-LM."""
    step = -1 if case.options.get("transposed") else 1
    last = dict.fromkeys(("w_gate", "w_up"), (model, None)[::step])
    last |= dict(w_down=(None, model)[::step], gate_bias=(model,), up_bias=(model,))
    specs = {name: P(data) if name in BY_ROW else P() for name in case.arrays}
    for name in last.keys() & specs.keys():
        specs[name] = P(*[None] * (case.arrays[name].ndim - len(last[name])), *last[name])
    return specs | ({"dy": P(data, None, model)} if case.kind == "gated_linear" else {})


def communication(mesh, case, specs, forward=None):
    """Checks every result, and returns the collectives that computing them took."""
    arrays = {n: jax.device_put(x, NamedSharding(mesh, specs[n])) for n, x in case.arrays.items()}
    compiled = jit(partial(case.step, forward=forward)).lower(arrays).compile()
    case.check(compiled(arrays))
    return collectives(compiled)


@pytest.mark.parametrize(
    "case",
    [
        dict(kind="gated_linear", biased=True, dtype=BF16),
        dict(biased=True, options=dict(transposed=True, save="input")),
        dict(size=256, dtype=BF16, options=dict(save="fp8")),
        dict(offsets=[2, 9, 9, 15, 21], biased=True),
        dict(MOE, dtype=BF16),
    ],
)
def test_data_and_tensor_parallel(mesh, case):
    case = Case(**case)
    assert communication(mesh, case, specs_of(case)) <= {"all-reduce"}


@pytest.mark.parametrize("mesh", ["mixed"], indirect=True)
def test_both_kinds_of_mesh_axes(mesh):
    case = Case(**MOE, dtype=BF16)
    assert communication(mesh, case, specs_of(case)) <= {"all-reduce"}


def test_data_parallel_inference_does_not_communicate(mesh):
    case = Case(**MOE | dict(layout="halves"))
    specs = specs_of(case, ("data", "model"), None)
    arrays = {n: jax.device_put(x, specs[n]) for n, x in case.arrays.items()}
    compiled = jit(case.forward).lower(arrays).compile()
    case.check({"y": compiled(arrays)})
    assert not collectives(compiled)


def test_nothing_sharded_under_a_mesh(mesh):
    case = Case(**MOE)
    assert not communication(mesh, case, specs_of(case, None, None))


def test_vmap_over_a_sharded_batch(mesh):
    case = Case(**MOE)

    def forward(arrays):
        return jax.vmap(case.forward, ({n: 0 if n in BY_ROW else None for n in arrays},))(arrays)

    assert communication(mesh, case, specs_of(case), forward) <= {"all-reduce"}


def test_gradients_for_each_example_of_a_sharded_batch(mesh):
    case = Case(biased=True, dtype=BF16)
    specs = specs_of(case)
    arrays = {name: jax.device_put(x, specs[name]) for name, x in case.arrays.items()}
    step = jit(jax.vmap(case.step, ({n: 0 if n in BY_ROW else None for n in arrays},)))
    compiled = step.lower(arrays).compile()
    found = {name: np.asarray(x)[3] for name, x in compiled(arrays).items()}
    case.check(found, case.arrays | {name: case.arrays[name][3] for name in ("x", "dy")})
    assert collectives(compiled) <= {"all-reduce"}


@pytest.mark.parametrize(
    ("case", "name", "spec", "message"),
    [
        (dict(layout="halves"), "w_gate", P("model"), "parts gates from their ups"),
        ({}, "w_up", P("model", "data"), "needs that axis whole"),
        (MOE | dict(biased=False), "w_down", P("model"), "needs that axis whole"),
    ],
)
def test_a_cut_that_cannot_stay(mesh, case, name, spec, message):
    case = Case(**case)
    specs = specs_of(case) | {name: spec}
    if not mesh.explicit_axes:
        communication(mesh, case, specs)
    elif mesh.size == 1:
        pytest.skip("one device has no cut to refuse")
    else:
        with pytest.raises(ValueError, match=message):
            communication(mesh, case, specs)


@pytest.mark.parametrize("case", [dict(dtype=BF16), dict(MOE, dtype=BF16)])
def test_inside_shard_map(mesh, case):
    """Dense, each device has part of the intermediate size. Routed, it has some experts."""
    case = Case(**case)
    specs = specs_of(case)
    if case.kind == "moe_mlp":
        specs = {name: P("data" if name in BY_ROW else "model") for name in specs}

    def shard(arrays):
        if case.kind == "moe_mlp":
            arrays["top_k_index"] -= jax.lax.axis_index("model") * len(arrays["w_gate"])
        return jax.lax.psum(case.forward(arrays), "model")

    in_specs = ({name: spec for name, spec in specs.items() if name != "dy"},)
    forward = jax.shard_map(shard, in_specs=in_specs, out_specs=P("data"))
    assert communication(mesh, case, specs, forward) <= {"all-reduce"}
