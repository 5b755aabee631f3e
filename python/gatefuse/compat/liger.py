"""In place of `liger_kernel`'s SwiGLU and GeGLU. `a` is the gate, and GeGLU is the tanh one."""

from gatefuse.compat._liger_functions import (
    LigerFusedGateUpSiLUMulFunction,
    LigerFusedMoEFunction,
    LigerGELUMulFunction,
    LigerMLPFunction,
    LigerSiLUMulFunction,
    liger_geglu,
    liger_relu_squared,
    liger_swiglu,
)
from gatefuse.compat._liger_modules import (
    LigerBlockSparseTop2MLP,
    LigerExperts,
    LigerFalconH1MLP,
    LigerFalconH1SwiGLUMLP,
    LigerGEGLUMLP,
    LigerMLP,
    LigerPhi3SwiGLUMLP,
    LigerQwen3MoeSwiGLUMLP,
    LigerSwiGLUMLP,
    LigerTiledGEGLUMLP,
    LigerTiledSwiGLUMLP,
)

__all__ = [
    "LigerBlockSparseTop2MLP",
    "LigerExperts",
    "LigerFalconH1MLP",
    "LigerFalconH1SwiGLUMLP",
    "LigerFusedGateUpSiLUMulFunction",
    "LigerFusedMoEFunction",
    "LigerGEGLUMLP",
    "LigerGELUMulFunction",
    "LigerMLP",
    "LigerMLPFunction",
    "LigerPhi3SwiGLUMLP",
    "LigerQwen3MoeSwiGLUMLP",
    "LigerSiLUMulFunction",
    "LigerSwiGLUMLP",
    "LigerTiledGEGLUMLP",
    "LigerTiledSwiGLUMLP",
    "liger_geglu",
    "liger_relu_squared",
    "liger_swiglu",
]
