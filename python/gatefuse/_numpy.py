"""The NumPy API. BF16 arrays use the dtype of ml_dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401 (teaches NumPy the names of its types)
import numpy as np
from numpy.typing import DTypeLike, NDArray

from gatefuse import _native, _runtime, _spec
from gatefuse._activation import Activation
from gatefuse._framework import DTYPE_CODES, Framework, wrong_dtype
from gatefuse._spec import Layout

Array: TypeAlias = NDArray[Any]

_CODES = {np.dtype(name): code for name, code in DTYPE_CODES.items()}


class NumPy(Framework[Array]):
    def describe(self, array: Array, name: str) -> _native.Tensor:
        if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
            raise TypeError(
                f"{name} is a {type(array).__module__}.{type(array).__name__}; it must be a plain "
                "NumPy array. For PyTorch tensors, use gatefuse.torch."
            )
        if array.dtype not in _CODES:
            raise wrong_dtype(name, array.dtype)
        flags = array.flags
        if not flags.aligned:
            raise ValueError(
                f"{name} has elements that do not start on a multiple of their size, "
                f"{array.itemsize} bytes. Pass {name}.copy()."
            )
        if name == "out" and not flags.writeable:
            raise ValueError("out is read-only. Pass a writable array, or leave it out.")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return array.ctypes.data, array.shape, strides, _CODES[array.dtype], -1

    def empty(self, like: Array, shape: Sequence[int] | None, dtype: Any) -> Array:
        return np.empty_like(like, dtype, order="C", subok=False, shape=shape)

    def dtype(self, dtype: Any, name: str) -> Any:
        if np.dtype(dtype) not in _CODES:
            raise wrong_dtype(name, np.dtype(dtype))
        return np.dtype(dtype)

    def context(self, device: int) -> _native.Context:
        return 0, _runtime.pdl, _runtime.threads, False


_NUMPY = NumPy()


def glu(
    gate: Array,
    up: Array | None = None,
    *,
    act: str | Activation,
    layout: Layout | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """Returns y = f(gate) * v(up).

    Without `up`, the last axis of `gate` holds both, as `layout` says: "halves" (the default, gate
    first), "swapped", "pairs", or alternating blocks of that many elements.

    y has the inputs' dtype, or float32 if they differ, unless `out` or `out_dtype` gives another.
    `out` may be exactly the memory of gate or of up.
    """
    return _NUMPY.forward(_spec.gated(act, layout, up is not None), gate, up, out, out_dtype)


def glu_backward(
    dy: Array,
    gate: Array,
    up: Array | None = None,
    *,
    act: str | Activation,
    layout: Layout | None = None,
    out: Array | tuple[Array, Array] | None = None,
    out_dtype: DTypeLike | None = None,
) -> Any:
    """Returns the gradients of `glu`: (dgate, dup), or one array in a packed input's layout.

    `out` has the same form, and may be exactly the memory of the inputs.
    """
    spec = _spec.gated(act, layout, up is not None)
    gradients = _NUMPY.backward(spec, dy, gate, up, out, out_dtype)
    return gradients[0] if up is None else tuple(gradients)


def activate(
    x: Array,
    *,
    act: str | Activation,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """Returns the ungated y = f(x)."""
    return _NUMPY.forward(_spec.ungated(act), x, None, out, out_dtype)


def activate_backward(
    dy: Array,
    x: Array,
    *,
    act: str | Activation,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """Returns the gradient of `activate`, dy * f'(x)."""
    return _NUMPY.backward(_spec.ungated(act), dy, x, None, out, out_dtype)[0]
