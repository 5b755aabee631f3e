"""Finds the MLP classes of the installed libraries by their source, sharing nothing with patch."""

import ast
import importlib
import inspect
import re
import textwrap
from functools import cache
from pathlib import Path

from torch import nn

FILES = {
    "transformers": ["models/*/modeling_*.py"],
    "timm": ["layers/*.py", "models/*.py"],
    "diffusers": ["models/**/*.py"],
}
NAME = re.compile(r"MLP|Mlp|FeedForward|Feedforward|FFN|Ffn|Expert|GLU|Glu(?!e)|Gated|DenseAct")
OTHER = re.compile(r"Attention|Attn|DeltaNet|Norm(?!Mlp)|Mixer|Model|Head$|Config|Output$")
ACTIVATION = re.compile(
    r"(^|_)(act|activation|[a-z]*elu|silu|sigmoid|glu|nonlinearity)(_|$)|gate_fn"
)


def mlp_classes(library):
    """Yields those of each file that can be imported."""
    root = Path(importlib.import_module(library).__file__).parent
    for path in sorted(path for pattern in FILES[library] for path in root.glob(pattern)):
        names = re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE)
        names = [name for name in names if NAME.search(name) and not OTHER.search(name)]
        if names:
            module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            found = (getattr(importlib.import_module(module), name, None) for name in names)
            yield from (x for x in found if inspect.isclass(x) and issubclass(x, nn.Module))


def _is_activated(node, names):
    if isinstance(node, ast.Name):
        return node.id in names
    if isinstance(node, ast.BinOp):
        return _is_activated(node.left, names) or _is_activated(node.right, names)
    if isinstance(node, ast.IfExp):
        return _is_activated(node.body, names) or _is_activated(node.orelse, names)
    if not isinstance(node, ast.Call):
        return False
    name = getattr(node.func, "attr", getattr(node.func, "id", ""))
    return bool(ACTIVATION.search(name)) or (
        name in ("clamp", "float", "to") and _is_activated(node.func.value, names)
    )


def _multiplies_an_activation(function):
    """By something other than a constant or an attribute."""
    names = set()
    statements = (node for node in ast.walk(function) if isinstance(node, ast.stmt))
    for statement in sorted(statements, key=lambda node: node.lineno):
        for node in ast.walk(getattr(statement, "value", None) or ast.Pass()):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
                for one, other in ((node.left, node.right), (node.right, node.left)):
                    is_fixed = isinstance(other, (ast.Constant, ast.Attribute))
                    if _is_activated(one, names) and not is_fixed:
                        return True
        if isinstance(statement, ast.Assign):
            target, value = statement.targets[0], statement.value
            paired = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
            for name, each in zip(target.elts, value.elts) if paired else [(target, value)]:  # noqa: B905
                if isinstance(name, ast.Name):
                    (names.add if _is_activated(each, names) else names.discard)(name.id)
    return False


@cache
def gates(kind):
    """Whether a method of the class multiplies an activation's result by a second tensor."""
    if kind is nn.GLU:
        return True
    bases = [
        base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))
    ]
    try:
        trees = [ast.parse(textwrap.dedent(inspect.getsource(base))) for base in bases]
    except (OSError, TypeError):
        return False
    functions = (node for tree in trees for node in ast.walk(tree))
    return any(
        _multiplies_an_activation(node)
        for node in functions
        if isinstance(node, ast.FunctionDef) and node.name != "__init__"
    )


def is_gated(module):
    return any(gates(type(part)) for part in module.modules() if NAME.search(type(part).__name__))
