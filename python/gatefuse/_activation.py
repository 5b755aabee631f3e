"""The activations, as the library lists them.

Names and parameters are resolved in plain Python, so that torch.compile can trace a call.
"""

import math
import numbers
from typing import NamedTuple

from gatefuse import _native


class Parameter(NamedTuple):
    name: str
    rule: str
    lowest: float
    highest: float
    default: float | None


class Definition(NamedTuple):
    id: int
    name: str
    aliases: tuple[str, ...]
    gate_formula: str
    up_formula: str  # empty where v(x) = x
    parameters: tuple[Parameter, ...]


def _read_definitions() -> dict[str, Definition]:
    definitions = {}
    for number, name, aliases, gate, up, given in _native.activations():
        parameters = tuple(Parameter(*p[:4], None if math.isnan(p[4]) else p[4]) for p in given)
        definitions[name] = Definition(number, name, tuple(aliases.split()), gate, up, parameters)
    return definitions


DEFINITIONS = _read_definitions()
_NAMES = {word: d.name for d in DEFINITIONS.values() for word in (d.name, *d.aliases)}


def activations() -> list[str]:
    """The names of all activations."""
    return list(DEFINITIONS)


def _find(name: str) -> Definition:
    if not isinstance(name, str):
        raise TypeError(f"act is {name!r}; it must be a name such as 'silu', or an Activation.")
    if name.lower() not in _NAMES:
        _native.find_activation(name.replace("\0", r"\0"))  # raises, and lists the choices
    return DEFINITIONS[_NAMES[name.lower()]]


def _check(activation: str, parameter: Parameter, value: float | None) -> float:
    if value is None:
        raise ValueError(
            f"{activation} needs its parameter {parameter.name}, which has no default. "
            f"Pass act=Activation({activation!r}, {parameter.name}=...)."
        )
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{parameter.name} of {activation} is {value!r}; it must be a number.")
    if not parameter.lowest <= float(value) <= parameter.highest:
        raise ValueError(
            f"{parameter.name} of {activation} is {value}; it must be {parameter.rule}."
        )
    return float(value)


class Activation:
    """An activation with its parameters: `Activation("clamped_silu", limit=7, alpha=1.702)`.

    The name may be an alias, in any letter case. Kernels use the parameters as float32.
    """

    def __init__(self, name: str, **params: float) -> None:
        definition = _find(name)
        known = [parameter.name for parameter in definition.parameters]
        for key in params:
            if key not in known:
                raise ValueError(
                    f"{definition.name} has no parameter {key}; "
                    f"it takes {', '.join(known) or 'none'}."
                )
        self._name = definition.name
        self._values = tuple(
            _check(definition.name, parameter, params.get(parameter.name, parameter.default))
            for parameter in definition.parameters
        )

    @property
    def name(self) -> str:
        """The activation's own name, even if it was given by an alias."""
        return self._name

    @property
    def params(self) -> dict[str, float]:
        """Every parameter, defaults included."""
        names = (parameter.name for parameter in DEFINITIONS[self._name].parameters)
        return dict(zip(names, self._values, strict=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and resolve(self) == resolve(other)

    def __hash__(self) -> int:
        return hash(resolve(self))

    def __repr__(self) -> str:
        params = "".join(f", {key}={value}" for key, value in self.params.items())
        return f"Activation({self._name!r}{params})"


def resolve(act: str | Activation) -> tuple[str, tuple[float, ...]]:
    """The name and the parameters' values, in order."""
    activation = act if isinstance(act, Activation) else Activation(act)
    return activation._name, activation._values
