"""Calls with quantization, biases, row scales or experts, for every framework."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypedDict

from gatefuse import _quant
from gatefuse._call import Call, LiveRows, rows_and_width
from gatefuse._framework import Array, gradient_buffers
from gatefuse._quant import Quant
from gatefuse._quantized import Quantized
from gatefuse._spec import Spec

Also: TypeAlias = Sequence[Literal["dbias", "expert_dbias", "drow_scale", "y"]]


class Extras(TypedDict, Generic[Array], total=False):
    """What every call can do in the same pass. docs/quantization.md has the details."""

    quant: Quant | None  # quantize the result
    bias: Array | tuple[Array | None, Array | None] | None  # added first; a pair for two tensors
    row_scale: Array | None  # multiplies each row of y
    row_counts: Array | None  # int32 [experts], for inputs of [experts, capacity, width]
    row_offsets: Array | None  # int32 [experts + 1], for experts whose rows follow each other


_EXTRAS = tuple(Extras.__annotations__)


def is_needed(extras: Mapping[str, Any], *inputs: Any) -> bool:
    for value in inputs:
        if isinstance(value, Quantized):
            return True
    return (
        any(value is not None or key not in _EXTRAS for key, value in extras.items())
        if extras
        else False
    )


def check_names(extras: Mapping[str, Any]) -> None:
    for key in extras:
        if key not in _EXTRAS:
            raise TypeError(f"there is no argument {key}; further ones are {', '.join(_EXTRAS)}.")


def check_also(also: Any) -> None:
    # A set would return its results in an order that changes from run to run.
    if isinstance(also, (tuple, list)):
        for name in also:
            if name not in ("dbias", "expert_dbias", "drow_scale", "y"):
                raise ValueError(
                    f"also has {name!r}; it takes dbias, expert_dbias, drow_scale and y."
                )
        if len({name.removeprefix("expert_") for name in also}) == len(also):
            return
    raise ValueError(f"also is {also!r}; it must be a list of distinct results, such as ['dbias'].")


def require_quantized(kind: type[Quantized[Any]], x: Any) -> None:
    if not isinstance(x, kind):
        raise TypeError(
            f"x is a {type(x).__name__}; it must be a Quantized. Wrap it with its scales in one."
        )


def split_bias(bias: Any, has_up: bool) -> tuple[Any, Any]:
    if not has_up and isinstance(bias, (tuple, list)):
        raise TypeError("there is one input tensor, so bias must be one too, in the same layout.")
    if bias is None or not has_up:
        return bias, None
    if not isinstance(bias, (tuple, list)) or len(bias) != 2:
        raise TypeError("gate and up are two tensors, so bias must be a pair (gate's, up's).")
    return bias[0], bias[1]


class Builder:
    """Allocates the results of one call, and runs it. `kind` is the framework's Quantized class."""

    def __init__(
        self,
        kind: type[Quantized[Any]],
        function: str,
        spec: Spec | None,
        like: Any,
        rows: LiveRows,
        quant: Quant | None,
    ) -> None:
        self.kind, self.framework, self.quant = kind, kind.framework, quant
        like = like._data if isinstance(like, Quantized) else like
        self.call = Call(self.framework, function, spec, like, rows)
        self.results: list[tuple[Quantized[Any], Sequence[int], Any]] = []

    def y_shape(self, gate: Any) -> Sequence[int]:
        shape = None if self.call.spec is None else self.call.spec.output_shape(gate)
        return gate.shape if shape is None else shape

    def result(
        self, name: str, shape: Sequence[int], out: Any, dtype: Any, default_dtype: Any
    ) -> Any:
        """y, dgate or dup."""
        chosen = default_dtype if dtype is None else self.framework.dtype(dtype, "out_dtype")
        if self.quant is None:
            if out is None:
                return self.call.new(name, shape, chosen, has_dead_rows=True)
            if isinstance(out, Quantized):
                raise TypeError("out is a Quantized, but there is no quant. Pass quant=out.quant.")
            self.framework.check_array(out, "out")
            self.framework.check_out_dtype(out, dtype)
            self.call.write(name, out)
            return out
        if out is None:
            out = self.kind._allocate(self.call, self.quant, shape, chosen)
        elif not isinstance(out, self.kind):
            raise TypeError("quant is given, so out must be the Quantized of an earlier call.")
        out._add_as_output(self.call, name, self.quant, chosen)
        self.results.append((out, shape, chosen))
        return out

    def read_quant(self) -> None:
        """The tensors that the results' quant brings."""
        call, quant = self.call, self.quant
        if quant is not None:
            scale = quant.scale
            if _quant.is_number(scale):
                scale = self.framework.empty(call.like, (1,), self.framework.named("float32"))
                scale[...] = float(quant.scale)
            call.read("given_scale", scale, "float32")
            call.write("amax", quant.amax, "float32")
            if quant.columnwise and call.rows.offsets is not None:
                earlier = self.results[0][0].columnwise
                if earlier is not None and earlier.offsets is not None:
                    call.write("columnwise_offsets", earlier.offsets)
                else:
                    call.new(
                        "columnwise_offsets", call.rows.offsets.shape, self.framework.named("int32")
                    )

    def run(self) -> None:
        self.read_quant()
        self.call.run()
        for result, shape, dtype in self.results:
            result._note_call(self.call, shape, dtype)

    def further(self, also: Also, gate: Any, up: Any, y_dtype: Any, zero: bool = True) -> list[Any]:
        """A backward call's results after the gradient. With `zero`, y's dead rows are cleared."""
        inputs, results = self.call.inputs, []
        for name in also:
            if name == "y":
                results.append(self.call.new("y", self.y_shape(gate), y_dtype, has_dead_rows=zero))
            elif name == "drow_scale":
                scale = inputs.get("row_scale")
                shape = gate.shape[:-1] if scale is None else scale.shape
                results.append(self.call.new(name, shape, self._dtype_of(scale)))
            else:
                results.append(self._dbias(gate, up, name == "expert_dbias"))
        return results

    def _dbias(self, gate: Any, up: Any, per_expert: bool) -> Any:
        """Each gradient is like its bias, or else float32."""
        experts = self.call.rows.experts()
        if per_expert and experts is None:
            raise ValueError("also has expert_dbias, which needs row_counts or row_offsets.")
        gradients = []
        for name, x in (("gate_bias", gate), ("up_bias", up)):
            if x is not None:
                bias, width = self.call.inputs.get(name), rows_and_width(x.shape)[1]
                shape = [width] if bias is None else bias.shape
                shape = [experts, width] if per_expert and experts is not None else shape
                gradients.append(self.call.new(f"d{name}", shape, self._dtype_of(bias)))
        return gradients[0] if up is None else tuple(gradients)

    def _dtype_of(self, array: Any) -> Any:
        return self.framework.named("float32") if array is None else array.dtype


class Elementwise(Builder):
    """A call without a GEMM, with its inputs."""

    def __init__(
        self,
        kind: type[Quantized[Any]],
        function: str,
        spec: Spec | None,
        gate: Any,
        up: Any,
        extras: Mapping[str, Any],
    ) -> None:
        check_names(extras)
        quant = extras.get("quant")
        quant = None if quant is None and spec is not None else _quant.require(quant)
        rows = LiveRows(extras.get("row_counts"), extras.get("row_offsets"))
        super().__init__(kind, function, spec, gate, rows, quant)
        self.read("gate", gate)
        gate_bias, up_bias = split_bias(extras.get("bias"), up is not None)
        others = dict(
            up=up, gate_bias=gate_bias, up_bias=up_bias, row_scale=extras.get("row_scale")
        )
        for name, array in others.items():
            if array is not None:
                self.read(name, array)

    def read(self, name: str, value: Any) -> None:
        if isinstance(value, self.kind) and name in ("gate", "up", "dy"):
            value._add_as_input(self.call, name)
        else:
            self.framework.check_array(value, name)
            self.framework.dtype(value.dtype, name)
            self.call.read(name, value)


def forward(
    kind: type[Quantized[Any]],
    spec: Spec | None,
    gate: Any,
    up: Any,
    out: Any,
    dtype: Any,
    extras: Mapping[str, Any],
) -> Any:
    """Without a spec, this only quantizes."""
    builder = Elementwise(kind, "quantize" if spec is None else "forward", spec, gate, up, extras)
    y = builder.result("y", builder.y_shape(gate), out, dtype, kind.framework.promote(gate, up))
    builder.run()
    return y


def backward(
    kind: type[Quantized[Any]],
    spec: Spec,
    dy: Any,
    gate: Any,
    up: Any,
    out: Any,
    dtype: Any,
    also: Also,
    extras: Mapping[str, Any],
) -> Any:
    check_also(also)
    builder = Elementwise(kind, "backward", spec, gate, up, extras)
    builder.read("dy", dy)
    y_dtype = kind.framework.promote(gate, up)
    gradients = [
        # One pass rounds both quantized gradients to one type.
        builder.result(name, x.shape, buffer, dtype, x.dtype if builder.quant is None else y_dtype)
        for name, x, buffer in zip(
            ("dgate", "dup"), (gate, up), gradient_buffers(out, up is not None), strict=True
        )
        if x is not None
    ]
    results = [gradients[0] if up is None else tuple(gradients)]
    results += builder.further(also, gate, up, y_dtype)
    builder.run()
    return tuple(results) if also else results[0]


def update_scale(
    kind: type[Quantized[Any]],
    scale: Any,
    amax: Any,
    history: Any,
    quant: Quant | None,
    margin: int,
) -> None:
    call = Call(kind.framework, "update_scale", None, scale, LiveRows(None, None))
    for name, array in (("scale", scale), ("amax", amax), ("history", history)):
        kind.framework.check_array(array, name)
        call.write(name, array, "float32")
    clamped = max(-(2**30), min(operator.index(margin), 2**30))  # the library has the real limit
    quant = Quant("tensor") if quant is None else _quant.require(quant)
    call.quants["scale"] = _quant.fields(quant, extra=clamped)
    call.run()
