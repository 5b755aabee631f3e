"""Evaluates the formula that an activation states for itself, in float64, with its slope.

So `gatefuse check` needs no list of activations, and shares no arithmetic with the kernels.
"""

import ast
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


class Dual(NamedTuple):
    value: Any
    slope: Any = 0.0
    terms: Any = 0.0  # the sum of the sizes of the slope's terms

    def chain(self, value: Any, derivative: Any) -> "Dual":
        return Dual(value, self.slope * derivative, self.terms * np.abs(derivative))


def _combine(value: Any, *parts: tuple[Dual, Any]) -> Dual:
    """From each argument, and the derivative by it."""
    chained = [each.chain(value, derivative) for each, derivative in parts]
    return Dual(value, sum(x.slope for x in chained), sum(x.terms for x in chained))


def _choose(condition: Any, a: Dual, b: Dual) -> Dual:
    return Dual(*(np.where(condition, *pair) for pair in zip(a, b, strict=True)))


def _sigmoid(z: Any) -> Any:
    return np.exp(-np.logaddexp(0, -z))


def _call(name: str, a: Dual, *others: Dual) -> Dual:
    """The gradient passes on the limit of a min or a clamp, but not on that of a max."""
    z = a.value
    match name, others:
        case "exp", ():
            return a.chain(np.exp(z), np.exp(z))
        case "log", ():
            return a.chain(np.log(z), 1 / z)
        case "log1p", ():
            return a.chain(np.log1p(z), 1 / (1 + z))
        case "sqrt", ():
            return a.chain(np.sqrt(z), 0.5 / np.sqrt(z))
        case "abs", ():
            return a.chain(np.abs(z), np.sign(z))
        case "sigmoid", ():
            return a.chain(_sigmoid(z), _sigmoid(z) * _sigmoid(-z))
        case "tanh" | "1 + tanh", ():
            value = np.tanh(z) if name == "tanh" else 2 * _sigmoid(2 * z)
            return a.chain(value, np.cosh(z) ** -2.0)
        case "1 + erf", ():
            return a.chain(_erfc(-z), 2 / math.sqrt(math.pi) * np.exp(-z * z))
        case "max", (low,):
            return _choose(z > low.value, a, low)
        case "min", (high,):
            return _choose(z <= high.value, a, high)
        case "clamp", (low, high):
            return _choose(z < low.value, low, _call("min", a, high))
    raise ValueError(f"it calls {name}")


def _operate(operator: ast.operator, a: Dual, b: Dual) -> Dual:
    x, y = a.value, b.value
    match operator:
        case ast.Add():
            return _combine(x + y, (a, 1), (b, 1))
        case ast.Sub():
            return _combine(x - y, (a, 1), (b, -1))
        case ast.Mult():
            return _combine(x * y, (a, y), (b, x))
        case ast.Div():
            return _combine(x / y, (a, 1 / y), (b, -x / y / y))
        case ast.Pow() if np.ndim(y) == 0:
            return a.chain(x**y, y * x ** (y - 1))
    raise ValueError(f"it has the operator {type(operator).__name__}")


def _evaluate(node: ast.expr, names: Mapping[str, Dual]) -> Dual:
    def each(*nodes: ast.expr) -> list[Dual]:
        return [_evaluate(child, names) for child in nodes]

    match node:
        case ast.Constant(int() | float() as number):
            return Dual(np.float64(number))
        case ast.Name(name) if name in names:
            return names[name]
        case ast.UnaryOp(ast.USub(), operand):
            return _operate(ast.Sub(), Dual(0.0), *each(operand))
        # As written, these cancel to nothing in the negative tail.
        case ast.Call(ast.Name("log"), [ast.BinOp(ast.Constant(1), ast.Add(), small)]):
            return _call("log1p", *each(small))
        case ast.BinOp(
            ast.Constant(1), ast.Add(), ast.Call(ast.Name("erf" | "tanh" as name), args)
        ):
            return _call(f"1 + {name}", *each(*args))
        case ast.BinOp(left, operator, right):
            return _operate(operator, *each(left, right))
        case ast.Call(ast.Name(name), args):
            return _call(name, *each(*args))
        case ast.IfExp(ast.Compare(left, [ast.Gt()], [right]), body, otherwise):
            a, b = each(left, right)
            return _choose(a.value > b.value, *each(body, otherwise))
    raise ValueError(f"it has {ast.unparse(node)}")


def evaluate(formula: str, x: Any, params: Mapping[str, float]) -> Dual:
    """Raises a ValueError, with the reason, for a formula that it cannot read."""
    try:
        tree = ast.parse(formula.replace("^", "**"), mode="eval")
    except SyntaxError as error:
        raise ValueError("it is not an expression") from error
    names = {name: Dual(np.float64(np.float32(value))) for name, value in params.items()}
    names |= {"x": Dual(np.asarray(x, np.float64), 1.0, 1.0), "pi": Dual(np.float64(math.pi))}
    with np.errstate(all="ignore"):
        return _evaluate(tree.body, names)
