from collections.abc import Sequence
from typing import TypeAlias

# Address, shape, strides in elements, DLPack type (code << 8 | bits), CUDA device or -1.
Tensor: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], int, int]
# Activation id, its parameters, gf_layout, block size.
Options: TypeAlias = tuple[int, Sequence[float], int, int]
# CUDA stream, dependent launch, CPU threads or 0, whether to use the process's OpenMP threads.
Context: TypeAlias = tuple[int, bool, int, bool]

version: str

def activations() -> list[
    tuple[int, str, str, str, str, list[tuple[str, str, float, float, float]]]
]: ...
def find_activation(name: str, /) -> int: ...
def backend_info(device_type: int, /) -> str: ...
def forward(
    gate: Tensor, up: Tensor | None, y: Tensor, options: Options, context: Context, /
) -> None: ...
def backward(
    dy: Tensor,
    gate: Tensor,
    up: Tensor | None,
    dgate: Tensor,
    dup: Tensor | None,
    options: Options,
    context: Context,
    /,
) -> None: ...
