"""The structures that MLP modules have, and how each runs on gatefuse."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.utils.checkpoint import checkpoint

from gatefuse._activation import Activation
from gatefuse._spec import Layout
from gatefuse.torch._functional import glu
from gatefuse.torch._linear.mlp import Save, gated_mlp
from gatefuse.torch._linear.moe import moe_mlp
from gatefuse.torch._tensors import DTYPES

_EXPERT_PARAMETERS = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"


class Choice(NamedTuple):
    """What a probe has to find out about a module."""

    act: Activation
    layout: Layout | None
    transposed: bool = False


def is_watched(module: nn.Module) -> bool:
    """Whether a hook would notice if this module's own call were skipped."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def _is_plain_weight(weight: Any) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and weight.dtype in DTYPES


def _parameter(module: nn.Module, name: str) -> Any:
    """getattr finds a parameter only after failing once, which takes microseconds."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name, None)


def _is_plain(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Linear
        and "forward" not in layer.__dict__
        and _is_plain_weight(_parameter(layer, "weight"))
        and not is_watched(layer)
    )


class Dense(NamedTuple):
    """The names of a module's parts. Without `up`, `gate` makes both."""

    gate: str
    up: str | None
    down: str
    dropout: str | None = None
    casts: bool = False  # to the dtype of `down`, which T5 keeps in float32

    def projections(self) -> list[str]:
        return [name for name in (self.gate, self.up, self.down) if name is not None]

    def parts(self) -> list[str]:
        return [name for name in (*self.projections(), self.dropout) if name is not None]

    def fits(self, module: nn.Module) -> bool:
        return all(module._modules.get(name) is not None for name in self.parts())

    def arrangements(self) -> Iterator[tuple[Layout | None, bool]]:
        layouts: list[Layout | None] = [None] if self.up else ["halves", "swapped", "pairs"]
        return ((layout, False) for layout in layouts)

    def takes(self, module: nn.Module, *inputs: Tensor) -> bool:
        return len(inputs) == 1 and inputs[0].dtype in DTYPES

    def obstacle(self, module: nn.Module) -> str | None:
        """To fusing the products, as things stand now."""
        layers: Any = module._modules  # getattr would take a microsecond for each
        gate, down = layers[self.gate], layers[self.down]
        if not (
            _is_plain(gate) and _is_plain(down) and (self.up is None or _is_plain(layers[self.up]))
        ):
            return "a projection is wrapped or has hooks"
        if _parameter(gate, "weight").dtype != _parameter(down, "weight").dtype:
            return "the projections differ in dtype"
        if self.dropout is not None:
            dropout = getattr(module, self.dropout)
            idle = type(dropout) is nn.Dropout and (dropout.p == 0 or not dropout.training)
            if not idle or is_watched(dropout):
                return "dropout lies between the products"
        return None

    def describe(self, module: nn.Module, save: Save) -> str:
        obstacle = self.obstacle(module)
        return f"glu, since {obstacle}" if obstacle else f"gated_mlp, save={save!r}"

    def run(self, module: nn.Module, choice: Choice, save: Save, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        layers: Any = module._modules
        gate, up, down = layers[self.gate], layers.get(self.up), layers[self.down]
        obstacle = self.obstacle(module)
        if obstacle is None:
            bias = _parameter(gate, "bias")
            return gated_mlp(
                x,
                _parameter(gate, "weight"),
                None if up is None else _parameter(up, "weight"),
                _parameter(down, "weight"),
                act=choice.act,
                layout=choice.layout,
                bias=bias if up is None else (bias, _parameter(up, "bias")),
                down_bias=_parameter(down, "bias"),
                save=save,
            )

        def in_steps(x: Tensor) -> Tensor:
            hidden = glu(
                gate(x), None if up is None else up(x), act=choice.act, layout=choice.layout
            )
            if self.dropout is not None:
                hidden = getattr(module, self.dropout)(hidden)
            # A plain layer takes no other dtype. A wrapped one's weight says nothing about that.
            if (self.casts or _is_plain(down)) and not torch.is_autocast_enabled(x.device.type):
                dtype = getattr(_parameter(down, "weight"), "dtype", None)
                if dtype is not hidden.dtype and dtype in DTYPES:
                    hidden = hidden.to(dtype)
            y: Tensor = down(hidden)
            return y

        if save == "preact" or not torch.is_grad_enabled():
            return in_steps(x)
        if save == "input":
            y: Tensor = checkpoint(in_steps, x, use_reentrant=False)
            return y
        warnings.warn(f"save='fp8' keeps full precision here, since {obstacle}.", stacklevel=2)
        return in_steps(x)


class Experts(NamedTuple):
    """Weights stacked in two parameters, called with the router's indices and weights."""

    def parts(self) -> list[str]:
        return list(_EXPERT_PARAMETERS)

    def fits(self, module: nn.Module) -> bool:
        weights = [getattr(module, name, None) for name in _EXPERT_PARAMETERS[:2]]
        return all(isinstance(weight, Tensor) and weight.ndim == 3 for weight in weights)

    def arrangements(self) -> Iterator[tuple[Layout | None, bool]]:
        layouts: list[Layout] = ["halves", "swapped", "pairs"]
        return ((layout, transposed) for transposed in (False, True) for layout in layouts)

    def takes(self, module: nn.Module, *inputs: Tensor) -> bool:
        return (
            len(inputs) == 3
            and _is_plain_weight(_parameter(module, "gate_up_proj"))
            and _is_plain_weight(_parameter(module, "down_proj"))
        )

    def describe(self, module: nn.Module, save: Save) -> str:
        return "moe_mlp" if save == "preact" else "moe_mlp, which always has save='preact'"

    def run(self, module: Any, choice: Choice, save: Save, *inputs: Tensor) -> Tensor:
        x, index, weights = inputs
        y = moe_mlp(
            x,
            _parameter(module, "gate_up_proj"),
            _parameter(module, "down_proj"),
            index,
            weights,
            act=choice.act,
            layout=choice.layout,
            transposed=choice.transposed,
            bias=_parameter(module, "gate_up_proj_bias"),
            down_bias=_parameter(module, "down_proj_bias"),
        )
        return y if y.dtype == x.dtype else y.to(x.dtype)  # as the module does, under autocast too


Form = Dense | Experts

FORMS: list[Form] = [
    Dense("gate_proj", "up_proj", "down_proj"),
    Dense("gate_up_proj", None, "down_proj"),
    Dense("wi_0", "wi_1", "wo", "dropout", casts=True),
    Dense("Wi", None, "Wo", "drop"),
    Experts(),
]
