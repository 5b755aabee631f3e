"""The contract's tolerances, applied to every element."""

import ml_dtypes
import numpy as np


@np.errstate(all="ignore")
def error_ratio(got, exact):
    """Each element's error as a share of what the contract allows it."""
    info = ml_dtypes.finfo(got.dtype)
    # An infinity counts as the number after the largest, so overflow is judged like rounding.
    overflow = 2.0**info.maxexp
    found = np.clip(got.astype(np.float64), -overflow, overflow)
    wanted = np.clip(exact.value, -overflow, overflow)
    size = np.minimum(exact.size, overflow)

    relative = np.where(np.abs(exact.gate) <= 4, 4e-6, 1e-4)
    if got.dtype == np.float32:
        allowed = relative * size
    else:
        exponent = np.clip(np.floor(np.log2(np.abs(wanted))), info.minexp, info.maxexp - 1)
        ulp = 2.0 ** (exponent - info.nmant)
        allowed = ulp + relative * np.maximum(size - np.abs(wanted), 0)
    # What may flush to zero may also round to the next subnormal. A true zero stays one.
    flushed = np.maximum(np.abs(wanted), float(info.smallest_subnormal) * (wanted != 0))
    allowed = np.where(exact.may_flush, np.maximum(allowed, flushed), allowed)
    allowed = np.where(np.isinf(exact.value), 0, allowed)

    error = np.abs(found - wanted)
    ratio = np.where((error == 0) | (np.isnan(found) & np.isnan(wanted)), 0, error / allowed)
    return np.nan_to_num(ratio, nan=np.inf, posinf=np.inf)


def assert_accurate(got, exact):
    assert got.shape == exact.value.shape
    ratio = error_ratio(got, exact)
    if np.any(ratio > 1):
        worst = np.unravel_index(np.argmax(ratio), ratio.shape)
        raise AssertionError(
            f"{np.sum(ratio > 1)} of {ratio.size} {got.dtype} elements are wrong. At "
            f"{tuple(map(int, worst))}, gate {exact.gate[worst]!r} gave {float(got[worst])!r}, "
            f"not {exact.value[worst]!r}: {ratio[worst]:.3g} times the allowed error."
        )


def assert_same_bits(got, wanted):
    """NaNs may differ in sign and payload."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    bits = f"u{got.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (got != got) & (wanted != wanted)
    np.testing.assert_array_equal(
        np.where(both_nan, 0, got.view(bits)), np.where(both_nan, 0, wanted.view(bits))
    )
