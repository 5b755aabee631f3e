"""In place of `liger_kernel`'s SwiGLU and GeGLU. `a` is the gate, and GeGLU is the tanh one."""

from typing import Any

from torch import Tensor, nn

import gatefuse.torch as gf
from gatefuse.torch._patch.forms import Choice, Dense

__all__ = [
    "LigerGEGLUMLP",
    "LigerGELUMulFunction",
    "LigerPhi3SwiGLUMLP",
    "LigerSiLUMulFunction",
    "LigerSwiGLUMLP",
    "liger_geglu",
    "liger_relu_squared",
    "liger_swiglu",
]


def liger_swiglu(a: Tensor, b: Tensor) -> Tensor:
    y: Tensor = gf.glu(a, b, act="silu")
    return y


def liger_geglu(a: Tensor, b: Tensor) -> Tensor:
    y: Tensor = gf.glu(a, b, act="gelu_tanh")
    return y


def liger_relu_squared(x: Tensor) -> Tensor:
    y: Tensor = gf.activate(x, act="relu2")
    return y


class LigerSiLUMulFunction:
    @staticmethod
    def apply(
        a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0
    ) -> Tensor:
        for name, value in (
            ("gate_multiplier", gate_multiplier),
            ("down_multiplier", down_multiplier),
        ):
            if value != 1:
                raise ValueError(f"{name} is {value}, but gatefuse takes only 1. Multiply outside.")
        return liger_swiglu(a, b)


class LigerGELUMulFunction:
    apply = staticmethod(liger_geglu)


class _MLP(nn.Module):
    """It runs as a patched module does, so wrapped projections keep their own forward."""

    _form = Dense("gate_proj", "up_proj", "down_proj")
    _choice = Choice(gf.Activation("silu"), None)

    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        super().__init__()
        if self._choice.act.name == "silu" and config.hidden_act not in ("silu", "swish"):
            raise ValueError(f"hidden_act is {config.hidden_act!r}; it must be 'silu' or 'swish'.")
        self.config = config
        self.hidden_size = config.hidden_size
        self.intermediate_size = intermediate_size or config.intermediate_size
        rows = self.intermediate_size * (1 if self._form.up else 2)
        for name in self._form.projections()[:-1]:
            self.add_module(name, nn.Linear(self.hidden_size, rows, bias=False))
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self._form.run(self, self._choice, "preact", x)


class LigerSwiGLUMLP(_MLP):
    pass


class LigerGEGLUMLP(_MLP):
    _choice = Choice(gf.Activation("gelu_tanh"), None)


class LigerPhi3SwiGLUMLP(_MLP):
    _form = Dense("gate_up_proj", None, "down_proj")
