"""Liger's functions. Its autograd Functions are known only by their `apply`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import gatefuse.torch as gf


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
        if gate_multiplier == 1 and down_multiplier == 1:
            return liger_swiglu(a, b)
        if not 1e-30 <= gate_multiplier <= 1e30:
            raise ValueError(
                f"gate_multiplier is {gate_multiplier}; it must be between 1e-30 and 1e30."
            )
        # silu(m * a) is m * a * sigmoid(m * a).
        act = gf.Activation("clamped_silu", limit=math.inf, alpha=gate_multiplier)
        scale = a.new_full(a.shape[:-1], gate_multiplier * down_multiplier, dtype=torch.float32)
        y: Tensor = gf.glu(a, b, act=act, row_scale=scale)
        return y


class LigerGELUMulFunction:
    apply = staticmethod(liger_geglu)


class LigerReLUSquaredFunction:
    apply = staticmethod(liger_relu_squared)


class LigerFusedGateUpSiLUMulFunction:
    @staticmethod
    def apply(y: Tensor, in_place: bool = False) -> Tensor:
        if in_place:
            raise ValueError(
                "in_place is True, but gatefuse never writes a gradient over an input."
            )
        result: Tensor = gf.glu(y, act="silu")
        return result


class LigerMLPFunction:
    @staticmethod
    def apply(
        input: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor,
        down_weight: Tensor,
        gate_multiplier: float = 1.0,
        down_multiplier: float = 1.0,
    ) -> Tensor:
        if gate_multiplier == 1 and down_multiplier == 1:
            return gf.gated_mlp(input, gate_weight, up_weight, down_weight, act="silu")
        gate, up = F.linear(input, gate_weight), F.linear(input, up_weight)
        hidden = LigerSiLUMulFunction.apply(gate, up, gate_multiplier, down_multiplier)
        return F.linear(hidden, down_weight)


class LigerFusedMoEFunction:
    @staticmethod
    def apply(
        x: Tensor,
        gate_up_proj: Tensor,
        down_proj: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
    ) -> Tensor:
        return gf.moe_mlp(x, gate_up_proj, down_proj, top_k_index, top_k_weights)
