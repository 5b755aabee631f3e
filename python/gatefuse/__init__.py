"""Gated activations for NumPy arrays. `gatefuse.torch` has the same calls for PyTorch."""

from gatefuse._activation import Activation, activations
from gatefuse._arrays import Quantized
from gatefuse._native import version as __version__
from gatefuse._numpy import (
    activate,
    activate_backward,
    dequantize,
    glu,
    glu_backward,
    quantize,
    update_scale,
)
from gatefuse._quant import Quant
from gatefuse._runtime import backends, get_num_threads, set_num_threads, set_pdl

__all__ = [
    "Activation",
    "Quant",
    "Quantized",
    "__version__",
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
