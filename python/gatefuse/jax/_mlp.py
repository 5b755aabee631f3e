"""The layers of the JAX API, and their checks. docs/jax.md is their guide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gatefuse import _spec
from gatefuse._activation import Activation
from gatefuse._quantize import split_bias
from gatefuse._spec import Layout
from gatefuse.jax import _layer
from gatefuse.jax._arrays import JAX
from gatefuse.jax._recipe import Layer

Bias: TypeAlias = ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None
Save: TypeAlias = Literal["preact", "fp8", "input"]
Path: TypeAlias = Literal["auto", "fused", "unfused"]

_OPTIONAL = ("w_up", "bias", "up_bias", "down_bias", "row_scale", "row_offsets")
_INTEGERS = {"row_offsets": ["int32"], "top_k_index": ["int32", "int64"]}


def _check_types(given: dict[str, Any]) -> None:
    for name, x in given.items():
        JAX.check_array(x, name)
        allowed = [given["x"].dtype.name] if name.startswith("w_") else _INTEGERS.get(name)
        if allowed is None:
            JAX.dtype(x.dtype, name)
        elif x.dtype.name not in allowed:
            rule = " or ".join(allowed) + (", as x is" if name.startswith("w_") else "")
            raise TypeError(f"{name} has the dtype {x.dtype}; it must be {rule}. Convert it.")


def _check_shapes(given: dict[str, Any], transposed: bool) -> None:
    def require(name: str, rule: str, *allowed: Sequence[int | str]) -> list[int]:
        """A word stands for any positive size."""
        shape = list(given[name].shape) if name in given else None
        if shape is None or any(
            len(each) == len(shape)
            and all(
                n > 0 if isinstance(m, str) else n == m for n, m in zip(shape, each, strict=True)
            )
            for each in allowed
        ):
            return shape or []
        choices = " or ".join(dict.fromkeys(str([*each]).replace("'", "") for each in allowed))
        raise ValueError(f"{name} has shape {shape}; it must be {choices}: {rule}.")

    step, x_shape = -1 if transposed else 1, given["x"].shape
    *tokens, hidden = require("x", "its last axis is the GEMM's", [*x_shape[:-1], "hidden size"])
    first, experts = "w_gate", list[int | str]()
    if "w_gate_up" in given:
        first, experts = "w_gate_up", ["experts"]
    elif offsets := require("row_offsets", "where each expert's rows start", ["experts + 1"]):
        if offsets == [1]:
            raise ValueError("row_offsets has shape [1]; it must be [experts + 1], for 1 or more.")
        experts = [offsets[0] - 1]
    shape = require(first, "a matrix that takes x", [*experts, *("rows", hidden)[::step]])
    stack, rows = shape[:-2], shape[-2:][::step][0]
    if "w_up" not in given and rows % 2 != 0:
        raise ValueError(f"{first} has shape {shape}; gates and ups need an even number of rows.")
    require("w_up", "that of w_gate", shape)
    for name in ("bias", "up_bias"):
        require(name, "one value for each row of its weights", [rows], [*stack, rows])
    size = rows if "w_up" in given else rows // 2
    down = require("w_down", "it takes the intermediate size", [*stack, *("outputs", size)[::step]])
    require("down_bias", "one value for each output", [*stack, *down[-2:][::step][:1]])
    require("row_scale", "one value for each row of x", tokens, [*tokens, 1])
    if "top_k_index" in given:
        k = given["top_k_index"].shape[-1:] or ["k"]
        rule = "the chosen experts of each row of x"
        shape = require("top_k_index", rule, [*tokens, *k], [math.prod(tokens), *k])
        require("top_k_weights", "that of top_k_index", shape)


def _call(act: Any, layout: Any, save: Any, transposed: Any, path: Any, **given: Any) -> Array:
    has_up = given.get("w_up") is not None
    spec = _spec.gated(act, layout, has_up)
    if spec.layout == _spec.BLOCKS:
        raise ValueError(f"layout is {layout}; for weights it is 'halves', 'swapped' or 'pairs'.")
    if save not in ("preact", "fp8", "input"):
        raise ValueError(f"save is {save!r}; it must be 'preact', 'fp8' or 'input'.")
    if path not in ("auto", "fused", "unfused"):
        raise ValueError(f"path is {path!r}; it must be 'auto', 'fused' or 'unfused'.")
    given["bias"], given["up_bias"] = split_bias(given["bias"], has_up)
    given = {name: x for name, x in given.items() if x is not None or name not in _OPTIONAL}
    _check_types(given)
    _check_shapes(given, transposed)

    names = {"w_gate_up": "w_gate", "bias": "gate_bias"}
    arrays = {names.get(name, name): x for name, x in given.items()}
    tokens, experts = arrays["x"].shape[:-1], arrays["w_gate"].shape[:-2]
    for name in filter(arrays.__contains__, ("row_scale", "top_k_index", "top_k_weights")):
        last = () if name == "row_scale" else arrays[name].shape[-1:]
        arrays[name] = arrays[name].reshape(*tokens, *last)
    if biases := [arrays[name] for name in ("gate_bias", "up_bias") if name in arrays]:
        for name in ("gate_bias", "up_bias")[: 1 + has_up]:
            bias = arrays[name] if name in arrays else jnp.zeros_like(biases[0])
            arrays[name] = jnp.broadcast_to(bias, (*experts, bias.shape[-1]))
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined, unused-ignore]
    layer = Layer(spec, save, bool(transposed), path, precision, JAX.context(-1))
    y: Array = _layer.call(layer, arrays)
    return y


def gated_linear(
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike | None = None,
    *,
    act: str | Activation,
    layout: Layout | None = None,
    bias: Bias = None,
    row_scale: ArrayLike | None = None,
    row_offsets: ArrayLike | None = None,
    path: Path = "auto",
) -> Array:
    """Returns y = f(x w_gate^T + bias) * v(x w_up^T + bias), in one kernel where that is faster.

    Weights are [intermediate size, hidden size], as nn.Linear holds them, after an axis of experts
    with `row_offsets`. Without `w_up`, the rows of `w_gate` hold both, as `layout` says: "halves"
    (the default), "swapped" or "pairs". With two weights, `bias` is a pair.
    """
    extras = dict(bias=bias, row_scale=row_scale, row_offsets=row_offsets)
    return _call(act, layout, "preact", False, path, x=x, w_gate=w_gate, w_up=w_up, **extras)


def gated_mlp(
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike | None,
    w_down: ArrayLike,
    *,
    act: str | Activation,
    layout: Layout | None = None,
    transposed: bool = False,
    bias: Bias = None,
    down_bias: ArrayLike | None = None,
    row_offsets: ArrayLike | None = None,
    save: Save = "preact",
    path: Path = "auto",
) -> Array:
    """Returns `gated_linear(x, w_gate, w_up) @ w_down^T + down_bias`.

    Args:
        transposed: The weights have their last two axes exchanged, as Flax stores them.
        save: What is kept for the backward pass: gate and up ("preact"), the same as FP8 ("fp8"),
            or nothing ("input"), which computes them again.
    """
    weights = dict(w_gate=w_gate, w_up=w_up, w_down=w_down)
    extras = dict(bias=bias, down_bias=down_bias, row_offsets=row_offsets)
    return _call(act, layout, save, transposed, path, x=x, **weights, **extras)


def moe_mlp(
    x: ArrayLike,
    w_gate_up: ArrayLike,
    w_down: ArrayLike,
    top_k_index: ArrayLike,
    top_k_weights: ArrayLike,
    *,
    act: str | Activation = "silu",
    layout: Layout | None = None,
    transposed: bool = False,
    bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    save: Save = "preact",
    path: Path = "auto",
) -> Array:
    """Returns each token's sum, over its chosen experts, of weight * `gated_mlp`.

    Weights and biases have a first axis of experts. `top_k_index` is [..., k] or [tokens, k]. An
    index that is no expert's adds nothing, as when that expert lives on another device.
    """
    weights = dict(w_gate_up=w_gate_up, w_down=w_down, bias=bias, down_bias=down_bias)
    routing = dict(top_k_index=top_k_index, top_k_weights=top_k_weights)
    return _call(act, layout, save, transposed, path, x=x, **weights, **routing)
