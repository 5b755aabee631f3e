"""The layers on one device: every element of every result, against float64."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_checks import jit
from jax_layer_oracle import EXPERTS, Case

import gatefuse.jax as gf
from accuracy import assert_same_bits
from cases import BF16, F16, F32, MODEL_ACTIVATIONS

OFFSETS = [2, 9, 9, 15, 21]  # dead rows at both ends, and an idle expert
MOE = dict(kind="moe_mlp", layout="halves", biased=True)
LINEAR = dict(kind="gated_linear", biased=True)


@pytest.fixture(autouse=True)
def without_tf32():
    with jax.default_matmul_precision("highest"):
        yield


def check(case, wanted=None):
    """Returns the text of the compiled step."""
    compiled = jit(partial(case.step, wanted=wanted)).lower(case.arrays).compile()
    case.check(compiled(case.arrays))
    return compiled.as_text()


def is_hopper(platform):
    return platform == "cuda" and jax.devices("cuda")[0].compute_capability.startswith("9.")


def fused_gemms(text):
    return sorted(re.findall(r"function = \\?\"linear_(\w+)", text))


@pytest.mark.parametrize(
    "case",
    [
        dict(LINEAR, dtype=BF16),
        dict(LINEAR, layout="pairs", offsets=OFFSETS, dtype=F16),
        dict(LINEAR, layout="swapped", tokens=()),
        dict(biased=True),
        dict(layout="swapped", biased=True, dtype=F16),
        dict(layout="pairs", biased=True, options=dict(transposed=True)),
        dict(tokens=(3,), dtype=BF16, biased=True),
        dict(hidden=5, size=7, layout="halves", options=dict(save="input")),
        dict(size=136, dtype=BF16, options=dict(save="fp8")),
        dict(offsets=OFFSETS, biased=True, dtype=BF16),
        dict(offsets=[-3, 12, 5, 20, 99], biased=True, options=dict(transposed=True)),
        MOE,
        dict(MOE, dtype=F16, layout="swapped", options=dict(save="input")),
        dict(MOE, dtype=BF16, options=dict(save="fp8")),
        dict(MOE, dtype=BF16, layout="pairs", tokens=(1,), options=dict(transposed=True)),
    ],
)
def test_values_and_gradients(jax_platform, case):
    check(Case(**case))


@pytest.mark.parametrize("act", MODEL_ACTIVATIONS)
def test_every_activation(jax_platform, act):
    check(Case(act=act, tokens=(5,)))


@pytest.mark.parametrize("case", [dict(LINEAR, dtype=BF16), dict(dtype=BF16, tokens=(2,)), MOE])
def test_inference_outside_jit(jax_platform, case):
    case = Case(**case)
    case.check({"y": case.forward(case.arrays)})


@pytest.mark.parametrize(
    "case",
    [
        dict(LINEAR, layout="pairs", tokens=(3,)),
        dict(biased=True),
        dict(layout="swapped", biased=True, dtype=F16, options=dict(save="input")),
        dict(tokens=(70,), hidden=1024, size=8, options=dict(transposed=True, save="fp8")),
        dict(offsets=OFFSETS, biased=True),
        dict(MOE, tokens=(150,)),
        dict(MOE, dtype=F16, layout="pairs"),
    ],
)
def test_the_fused_gemms(jax_platform, case):
    options = case.get("options", {}) | dict(path="fused")
    case = Case(**dict(dtype=BF16) | case | dict(options=options))
    if not is_hopper(jax_platform):
        with pytest.raises((ValueError, NotImplementedError), match=r"fused kernel|platform"):
            check(case)
        return
    forward = ["forward"] * (2 if options.get("save") == "input" else 1)
    assert fused_gemms(check(case)) == ["backward"] * (case.kind != "gated_linear") + forward


@pytest.mark.parametrize("path", ["auto", "unfused"])
def test_a_large_layer_is_fused_on_hopper(jax_platform, path):
    case = Case(dtype=BF16, options=dict(path=path))
    shapes = dict(x=(8192, 2048), w_gate=(8192, 2048), w_up=(8192, 2048), w_down=(2048, 8192))
    arrays = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in shapes.items()}
    text = jit(case.step).lower(arrays | {"dy": arrays["x"]}).as_text()
    hopper = is_hopper(jax_platform)
    assert fused_gemms(text) == (["backward", "forward"] if hopper and path == "auto" else [])


@pytest.mark.parametrize(
    ("wanted", "gemms"),
    [
        ("x", 2),
        ("w_up", 2),
        ("w_down", 1),
        ("gate_bias", 1),
        ("down_bias", 1),
        ("x w_gate w_up", 3),
    ],
)
def test_only_the_wanted_gradients_are_computed(on_cpu, wanted, gemms):
    text = check(Case(biased=True), wanted.split())
    assert 0 < text.count(" dot(") <= 2 + gemms


def test_one_bias_of_a_pair_that_experts_share(jax_platform):
    case = Case(offsets=OFFSETS, biased=True)
    del case.arrays["gate_bias"]
    case.arrays["up_bias"] = case.arrays["up_bias"][0]
    check(case)


@pytest.mark.parametrize(("save", "size"), [("preact", 512), ("fp8", 264), ("input", 0)])
def test_what_is_saved(on_cpu, save, size):
    case = Case(dtype=BF16, size=128, tokens=(7,), options=dict(save=save))
    del case.arrays["dy"]
    saved = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(case.forward, x)[1], case.arrays))
    total = sum(x.size * x.dtype.itemsize for x in saved)
    assert total - sum(x.nbytes for x in case.arrays.values()) == 7 * size


def test_under_checkpoint_and_scan(jax_platform):
    case = Case(biased=True)

    def forward(arrays):
        step = jax.checkpoint(lambda _, x: (None, case.forward(arrays | {"x": x})))
        return jax.lax.scan(step, None, arrays["x"])[1]

    case.check(jit(partial(case.step, forward=forward))(case.arrays))


@pytest.mark.parametrize("case", [dict(biased=True, tokens=(0, 3)), dict(MOE, tokens=(0,))])
def test_no_tokens(jax_platform, case):
    check(Case(**case))


@pytest.mark.parametrize(("weight", "down", "wanted"), [(12, 1 / 64, 1536), (0.25, 12, 24576)])
def test_a_routing_weight_does_not_overflow_fp16(jax_platform, weight, down, wanted):
    case = Case("moe_mlp", F16, "halves", gf.Activation("relu"), (1,), 8, 8)
    arrays = case.arrays = {name: np.zeros_like(x) for name, x in case.arrays.items()}
    arrays["x"][0, 0], arrays["w_gate"][0, [0, 8], 0], arrays["w_down"][0, 0, 0] = (
        1,
        (64, 128),
        down,
    )
    arrays["top_k_index"][0, 1:], arrays["top_k_weights"][0, 0] = -1, weight
    arrays["dy"][0, 0] = 2.0**-6
    found = jit(case.step)(arrays)
    assert found["y"][0, 0] == wanted
    case.check(found)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_nan_stays_with_its_expert_and_token(jax_platform, dtype):
    case = Case(**MOE, dtype=dtype)
    index, step = case.arrays["top_k_index"], jit(case.step)
    index[index == 3], index[0, 0], index[0, 1] = 0, [1, 1, 1], -1
    case.arrays["top_k_weights"][(index < 0) | (index == EXPERTS)] = np.nan
    for name in ("w_gate", "w_down", "gate_bias", "down_bias"):
        case.arrays[name][3] = np.nan  # an idle expert
    case.arrays["x"][0, 1] = case.arrays["dy"][0, 1] = np.nan  # a token that chose none
    found = step(case.arrays)
    assert all(np.isfinite(x).all() for x in found.values())
    case.check(found)
    jax.tree.map(lambda *x: assert_same_bits(*map(np.asarray, x)), found, step(case.arrays))
    for name, place in (("w_gate", 2), ("w_down", 2), ("x", 0), ("dy", 0)):
        arrays = case.arrays | {name: case.arrays[name].copy()}
        arrays[name][place, 0, 0] = np.inf if name == "dy" else np.nan
        case.check(step(arrays), arrays)


def test_ids_of_no_expert_add_nothing(jax_platform):
    case = Case(**MOE, tokens=(3,))
    step = jit(case.step)
    for index in ([[2, -1, 2**31 - 1], [0, 2, -(2**31)], [4, 0, 5]], np.full((3, 3), -1)):
        case.arrays["top_k_index"] = np.int32(index)
        case.check(step(case.arrays))
    assert "scatter" not in step.lower(case.arrays).as_text()


def test_flat_int64_ids(jax_platform):
    case = Case(**MOE)
    case.arrays["top_k_index"] = case.arrays["top_k_index"].reshape(-1, 3).astype("int64")
    case.arrays["top_k_index"][0] += 2**32
    case.arrays["top_k_weights"] = case.arrays["top_k_weights"].reshape(-1, 3)
    with jax.enable_x64():
        check(case)


@pytest.mark.parametrize("case", [dict(LINEAR, dtype=BF16), dict(biased=True), MOE])
def test_vmap_over_tokens_is_one_call(jax_platform, case):
    case = Case(**case)
    by_row = ("x", "row_scale", "top_k_index", "top_k_weights")

    def forward(arrays):
        inner, outer = ({n: axis if n in by_row else None for n in arrays} for axis in (0, 1))
        return jax.vmap(jax.vmap(case.forward, (inner,)), (outer,), 1)(arrays)

    step = jit(partial(case.step, forward=forward))
    case.check(step(case.arrays))
    assert "while" not in step.lower(case.arrays).as_text()


@pytest.mark.parametrize(
    ("case", "mapped"),
    [
        (dict(biased=True, dtype=BF16), "x dy"),
        (dict(offsets=OFFSETS, dtype=BF16), "w_up row_offsets"),
        (MOE, "top_k_index w_down"),
    ],
)
def test_vmap_gives_each_example_its_own_gradients(jax_platform, case, mapped):
    case = Case(**case)
    others = {name: (case.arrays[name] // 2) for name in mapped.split()}
    batch = {
        name: np.stack([case.arrays[name], x], -1).astype(x.dtype) for name, x in others.items()
    }
    batch = {name: x.astype(case.arrays[name].dtype) for name, x in batch.items()}
    found = jit(jax.vmap(lambda own: case.step(case.arrays | own), -1))(batch)
    for i in range(2):
        own = {name: x[..., i] for name, x in batch.items()}
        case.check({name: x[i] for name, x in found.items()}, case.arrays | own)


def test_gradients_of_a_vmap_over_weights(jax_platform):
    case = Case(biased=True)

    def forward(arrays):
        batch = jnp.stack([arrays["w_gate"] * 2, arrays["w_gate"]])
        return jax.vmap(lambda w: case.forward(arrays | {"w_gate": w}))(batch)[1]

    case.check(jit(partial(case.step, forward=forward))(case.arrays))


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ({}, "x", lambda x: x[0, 0, 0, ...], r"x has shape \[\]"),
        ({}, "x", lambda x: x.astype("int32"), "x has the dtype int32"),
        ({}, "x", np.ndarray.tolist, "x is a list"),
        ({}, "w_gate", lambda w: w.T, r"w_gate has shape \[16, 24\]; it must be \[rows, 16\]"),
        ({}, "w_up", lambda w: w[1:], "w_up has shape"),
        ({}, "w_up", lambda w: w.astype(BF16), "w_up has the dtype bfloat16; it must be float32"),
        ({}, "w_down", lambda w: w[:, 1:], r"w_down has shape .* \[outputs, 24\]"),
        ({}, "w_down", lambda w: None, "w_down is a NoneType"),
        (dict(layout="pairs"), "w_gate", lambda w: w[1:], "w_gate has shape .* even"),
        (dict(biased=True), "down_bias", lambda x: x[1:], "down_bias has shape"),
        (LINEAR, "up_bias", lambda x: x[1:], "up_bias has shape"),
        (LINEAR, "row_scale", lambda x: x[0], "row_scale has shape"),
        (dict(offsets=OFFSETS), "row_offsets", lambda x: x[:1], "row_offsets has shape"),
        (dict(offsets=OFFSETS), "row_offsets", lambda x: x[1:], r"w_gate .* \[3, rows, 16\]"),
        (dict(offsets=OFFSETS), "row_offsets", np.float32, "row_offsets has the dtype"),
        (MOE, "w_gate", lambda w: w[0], "w_gate_up has shape"),
        (MOE, "top_k_index", lambda x: x[1:], "top_k_index has shape"),
        (MOE, "top_k_index", np.float32, "top_k_index has the dtype"),
        (MOE, "top_k_weights", lambda x: x[..., 1:], "top_k_weights has shape"),
        (dict(layout=4), "x", np.asarray, "layout is 4"),
        (dict(options=dict(save="all")), "x", np.asarray, "save is 'all'"),
        (dict(options=dict(path="fast")), "x", np.asarray, "path is 'fast'"),
        (dict(options=dict(fp8=True)), "x", np.asarray, "argument 'fp8'"),
    ],
)
def test_an_error_names_the_argument(case, name, change, message):
    case = Case(**case)
    with pytest.raises((TypeError, ValueError), match=message):
        case.forward(case.arrays | {name: change(case.arrays[name])})


def test_second_derivatives_are_refused(on_cpu):
    case = Case()
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        jax.grad(lambda x: case.step(case.arrays | {"x": x})["x"].sum())(case.arrays["x"])
