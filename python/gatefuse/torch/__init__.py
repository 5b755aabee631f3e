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
from gatefuse.torch._tensors import get_num_threads

__all__ = [
    "Activation",
    "Quant",
    "Quantized",
    "activate",
    "activate_backward",
    "activations",
    "backends",
    "dequantize",
    "get_num_threads",
    "glu",
    "glu_backward",
    "quantize",
    "set_num_threads",
    "set_pdl",
    "update_scale",
]
