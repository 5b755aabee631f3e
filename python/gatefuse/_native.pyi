from collections.abc import Mapping, Sequence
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

# Tensors go by the C ABI's names: "gate", "y.columnwise_scale", "row_counts". A quant is gf_quant's
# fields in order, then gf_scales.columnwise or gf_update_scale's margin. Returns 0, or the bytes
# of a "workspace" that the call needs and lacks.
def run(
    function: str,
    tensors: dict[str, Tensor],
    quants: Mapping[str, Sequence[float]],
    options: Options,
    context: Context,
    /,
) -> int: ...

# Only checks such a call, whose addresses may be 0. Returns the bytes of its workspace.
def plan(
    function: str,
    tensors: dict[str, Tensor],
    quants: Mapping[str, Sequence[float]],
    options: Options,
    /,
) -> int: ...

# gf_kernel, depth slices, alpha, beta, whether to zero dead rows.
LinearSettings: TypeAlias = tuple[int, int, float, float, bool]
# Whether it ran, gf_kernel, depth slices, bytes of "workspace", and why it cannot run or is slower.
LinearOutcome: TypeAlias = tuple[bool, int, int, int, str]

# A matrix product. It runs if `run` is set, a kernel applies, that is faster or `forced`, and any
# workspace is there.
def linear(
    backward: bool,
    tensors: dict[str, Tensor],
    quants: Mapping[str, Sequence[float]],
    options: Options,
    settings: LinearSettings,
    context: Context,
    run: bool,
    forced: bool,
    /,
) -> LinearOutcome: ...
