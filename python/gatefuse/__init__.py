"""Gated activations for NumPy arrays. `gatefuse.torch` has the same calls for PyTorch."""

from gatefuse._activation import Activation, activations
from gatefuse._native import version as __version__
from gatefuse._numpy import activate, activate_backward, glu, glu_backward
from gatefuse._runtime import backends, get_num_threads, set_num_threads, set_pdl

__all__ = [
    "Activation",
    "__version__",
    "activate",
    "activate_backward",
    "activations",
    "backends",
    "get_num_threads",
    "glu",
    "glu_backward",
    "set_num_threads",
    "set_pdl",
]
