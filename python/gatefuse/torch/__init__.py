"""Gated activations for PyTorch tensors, on the CPU and on CUDA."""

try:
    import torch as _torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "gatefuse.torch needs PyTorch 2.11 or later: pip install torch", name="torch"
    ) from error

if _torch.__version__ < "2.11.0.dev0":  # a TorchVersion, which compares by release
    raise ImportError(f"gatefuse.torch needs PyTorch 2.11 or later, not {_torch.__version__}.")

from gatefuse._activation import Activation, activations
from gatefuse._quant import Quant
from gatefuse._runtime import backends, set_num_threads, set_pdl
from gatefuse.torch._functional import (
    activate,
    activate_backward,
    dequantize,
    glu,
    glu_backward,
    quantize,
    update_scale,
)
from gatefuse.torch._fused import Quantized
from gatefuse.torch._linear.functions import (
    gated_linear,
    linear_act,
    linear_dact,
    linear_dglu,
    which_path,
)
from gatefuse.torch._linear.mlp import gated_mlp
from gatefuse.torch._linear.modules import GatedMLP, LayerNormMLP
from gatefuse.torch._linear.moe import moe_mlp
from gatefuse.torch._linear.path import Path
from gatefuse.torch._patch.api import PatchReport, patch, unpatch
from gatefuse.torch._tensors import get_num_threads

__all__ = [
    "Activation",
    "GatedMLP",
    "LayerNormMLP",
    "PatchReport",
    "Path",
    "Quant",
    "Quantized",
    "activate",
    "activate_backward",
    "activations",
    "backends",
    "dequantize",
    "gated_linear",
    "gated_mlp",
    "get_num_threads",
    "glu",
    "glu_backward",
    "linear_act",
    "linear_dact",
    "linear_dglu",
    "moe_mlp",
    "patch",
    "quantize",
    "set_num_threads",
    "set_pdl",
    "unpatch",
    "update_scale",
    "which_path",
]
