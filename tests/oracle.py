"""Each activation's formula in float64, as its paper gives it, sharing no code with the library.

Only forward formulas are written down. Gradients come from dual numbers.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special


@dataclass
class Dual:
    """A value, its derivative, and the sum of the sizes of the derivative's terms."""

    value: np.ndarray
    slope: np.ndarray
    terms: np.ndarray

    def chain(self, value, derivative):
        return Dual(value, self.slope * derivative, self.terms * np.abs(derivative))

    def __add__(self, other):
        if not isinstance(other, Dual):
            return self.chain(self.value + other, 1)
        return Dual(self.value + other.value, self.slope + other.slope, self.terms + other.terms)

    def __mul__(self, other):
        if not isinstance(other, Dual):
            return self.chain(self.value * other, other)
        return self.chain(self.value * other.value, other.value) + other.chain(0, self.value)

    def __truediv__(self, constant):
        return self * (1 / constant)

    __rmul__ = __mul__


def sigmoid(x):
    s = special.expit(x.value)
    return x.chain(s, s * special.expit(-x.value))


def tanh(x):
    return x.chain(np.tanh(x.value), np.cosh(x.value) ** -2.0)


def normal_cdf(x):
    return x.chain(special.ndtr(x.value), np.exp(-(x.value**2) / 2) / np.sqrt(2 * np.pi))


def clip(x, low, high):
    """The gradient passes on the limits."""
    return x.chain(np.clip(x.value, low, high), (x.value >= low) & (x.value <= high))


def above(x, threshold):
    passes = ~(x.value <= threshold) | (threshold == -np.inf)
    return x.chain(np.where(passes, x.value, 0), passes)


def swish(x, alpha=1):
    return x * sigmoid(alpha * x)


def gelu_tanh(x):
    # (1 + tanh z) / 2 = sigmoid(2z); the left side cancels to nothing even in float64.
    return x * sigmoid(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x))


# name: (gate, up, parameters) -> (f(gate), v(up))
FORMULAS = {
    "sigmoid": lambda g, u: (sigmoid(g), u),
    "relu": lambda g, u: (above(g, 0), u),
    "relu2": lambda g, u: (above(g, 0) * above(g, 0), u),
    "fatrelu": lambda g, u, threshold: (above(g, threshold), u),
    "silu": lambda g, u: (swish(g), u),
    "gelu_erf": lambda g, u: (g * normal_cdf(g), u),
    "gelu_tanh": lambda g, u: (gelu_tanh(g), u),
    "gelu_quick": lambda g, u: (swish(g, 1.702), u),
    "clamped_silu": lambda g, u, limit, alpha=1, offset=0: (
        swish(clip(g, -np.inf, limit), alpha),
        clip(u, -limit, limit) + offset,
    ),
    "step_silu": lambda g, u, limit: (clip(swish(g), -np.inf, limit), clip(u, -limit, limit)),
    "situ": lambda g, u, beta1, beta2: (
        beta1 * tanh(g / beta1) * sigmoid(g),
        beta2 * tanh(u / beta2),
    ),
}


@dataclass
class Exact:
    """A float64 result, with what the contract's tolerance needs to know about each element."""

    value: np.ndarray
    size: np.ndarray  # |value|, or the size of its terms where they may cancel
    gate: np.ndarray
    may_flush: np.ndarray


def _variable(x):
    # 1e50 stands in for infinity: it overflows FP32, and its cube is still finite in float64.
    value = np.clip(np.asarray(x).astype(np.float64), -1e50, 1e50)
    return Dual(value, np.ones_like(value), np.ones_like(value))


def _product(gate, factors, terms):
    # The library holds each factor in FP32, where it may overflow.
    factors = [np.where(np.abs(x) > np.finfo(np.float32).max, x * np.inf, x) for x in factors]
    value = np.prod(factors, axis=0)
    tiny = np.any([np.abs(x) < 1e-30 for x in (*factors, value)], axis=0)
    return Exact(value, np.abs(np.prod(terms, axis=0)), gate, tiny)


def _evaluate(act, gate, up):
    params = {key: float(np.float32(value)) for key, value in act.params.items()}
    gate, up = _variable(gate), _variable(np.ones(np.shape(gate)) if up is None else up)
    f, v = FORMULAS[act.name](gate, up, **params)
    # Comparisons drop a NaN from the slope, but the contract keeps it. A linear v never looks.
    f.slope = np.where(np.isnan(gate.value), np.nan, f.slope)
    if v is not up:
        v.slope = np.where(np.isnan(up.value), np.nan, v.slope)
    return gate.value, f, v


@np.errstate(all="ignore")
def forward(act, gate, up=None):
    gate, f, v = _evaluate(act, gate, up)
    return _product(gate, (f.value, v.value), (f.value, v.value))


@np.errstate(all="ignore")
def backward(act, dy, gate, up=None):
    """Returns dgate and dup."""
    gate, f, v = _evaluate(act, gate, up)
    dy = np.asarray(dy).astype(np.float64)
    return (
        _product(gate, (dy, f.slope, v.value), (dy, f.terms, v.value)),
        _product(gate, (dy, f.value, v.slope), (dy, f.value, v.terms)),
    )
