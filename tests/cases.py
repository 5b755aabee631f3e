"""The activations, types and layouts that tests and benchmarks run through."""

import ml_dtypes
import numpy as np

from gatefuse import Activation
from gatefuse._activation import DEFINITIONS

F32, F16, BF16 = np.dtype("float32"), np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)
DTYPES = [F32, F16, BF16]

# Real models' values, then ones that ordinary data reaches more often. A parameter that is not
# listed gets 1.5, so that a new activation needs no line here.
_MODEL_VALUES = dict(threshold=0.01, limit=7, alpha=1.702, offset=1, beta1=4, beta2=25)
_TIGHT_VALUES = dict(threshold=-0.5, limit=1.25, alpha=0.75, offset=-0.25, beta1=0.5, beta2=1.5)


def _with(values, definition):
    params = {p.name: values.get(p.name, 1.5) for p in definition.parameters}
    return Activation(definition.name, **params)


MODEL_ACTIVATIONS = [_with(_MODEL_VALUES, d) for d in DEFINITIONS.values()]
ACTIVATIONS = MODEL_ACTIVATIONS + [
    _with(_TIGHT_VALUES, d) for d in DEFINITIONS.values() if d.parameters
]
UNGATED = [act for act in ACTIVATIONS if not DEFINITIONS[act.name].up_formula]
SILU = Activation("silu")

PACKED_LAYOUTS = ["halves", "swapped", "pairs", 4]

# The arguments of a Quant. First each recipe, then every variation that changes the arithmetic.
MAIN_RECIPES = [
    dict(recipe="tensor"),
    dict(recipe="tensor", scale=0.037),
    dict(recipe="token"),
    dict(recipe="block"),
    dict(recipe="mx"),
    dict(recipe="mx", dtype="e2m1"),
    dict(recipe="nvfp4"),
]
RECIPES = [
    *MAIN_RECIPES,
    *({**each, "dtype": "e5m2"} for each in MAIN_RECIPES[:5]),
    *(dict(recipe=name, pow2=True) for name in ("tensor", "token", "block", "nvfp4")),
    *(dict(recipe=name, min_scale=0.01) for name in ("tensor", "token", "block")),
    *(dict(recipe=name, dtype="int8") for name in ("token", "block")),
    *(dict(recipe="mx", dtype=name, mx_rule="floor") for name in ("e4m3", "e5m2", "e2m1")),
    dict(recipe="block", block=(1, 64)),
    dict(recipe="block", block=(128, 128)),
    dict(recipe="nvfp4", scale=0.002),
]
GEMM_LAYOUTS = [
    dict(recipe="block", scale_layout="mn_major"),
    dict(recipe="block", block=(1, 64), scale_layout="mn_major"),
    dict(recipe="block", pow2=True, scale_layout="packed_ue8m0"),
    dict(recipe="block", block=(128, 128), scale_layout="padded"),
    dict(recipe="mx", scale_layout="packed_ue8m0"),
    dict(recipe="mx", scale_layout="swizzled"),
    dict(recipe="nvfp4", scale_layout="swizzled"),
]
# These need row offsets.
GROUPED = [
    dict(recipe="mx", scale_layout="grouped_swizzled"),
    dict(recipe="mx", dtype="e2m1", scale_layout="grouped_swizzled"),
    dict(recipe="nvfp4", scale_layout="grouped_swizzled"),
]


def columns(layout, width):
    """Where a packed row keeps the gate and the up of each output column."""
    j = np.arange(width)
    if layout == "halves":
        return j, width + j
    if layout == "swapped":
        return width + j, j
    block = 1 if layout == "pairs" else layout
    gate = 2 * block * (j // block) + j % block
    return gate, gate + block


def pack(gate, up, layout="halves"):
    packed = np.empty((*gate.shape[:-1], 2 * gate.shape[-1]), gate.dtype)
    gate_columns, up_columns = columns(layout, gate.shape[-1])
    packed[..., gate_columns], packed[..., up_columns] = gate, up
    return packed


def unpack(packed, layout="halves"):
    return tuple(packed[..., each] for each in columns(layout, packed.shape[-1] // 2))


def normal(seed, shape, dtype, sigma=2.5):
    return np.asarray(np.random.default_rng(seed).normal(0, sigma, shape)).astype(dtype)


def inputs(shape, dtype, seed=0):
    """Random dy, gate and up."""
    return [normal((seed, i), shape, dtype) for i in range(3)]


def every_value(dtype):
    """All 65,536 values of a 16-bit type."""
    return np.arange(65536, dtype=np.uint16).view(dtype)
