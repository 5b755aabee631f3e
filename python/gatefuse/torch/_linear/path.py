"""Which way a GEMM runs."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

# In the order of gf_kernel.
KERNELS = (None, "decode", "64x128", "128x128", "128x192", "128x256", "mma_sync")
_MOST_SLICES = 32


@dataclass(frozen=True)
class Path:
    """How a GEMM runs: what `which_path` answers, and what `path=` takes to force it.

    Attributes:
        fused: Whether our kernel multiplies. Otherwise PyTorch does, and the activation follows.
        kernel: "decode"; "mma_sync", for any card from sm_80 on; or a tile of Hopper's: "64x128",
            "128x128", "128x192" or "128x256". None chooses.
        depth_slices: The parts into which the "64x128" kernel splits the depth. None chooses.
        reason: In an answer, why the GEMM is not fused, or why its quantizer is not.
    """

    fused: bool
    kernel: str | None = None
    depth_slices: int | None = None
    reason: str = field(default="", compare=False)


PathChoice: TypeAlias = Literal["auto", "fused", "unfused"] | Path

# The values of gf_path.
_AUTO, _FUSED, _UNFUSED = range(3)
_ROUTES = {"auto": (_AUTO, 0, 0), "fused": (_FUSED, 0, 0), "unfused": (_UNFUSED, 0, 0)}


def route_of(path: PathChoice) -> tuple[int, int, int]:
    """As the library takes it: gf_path, gf_kernel and the slices of the depth."""
    if isinstance(path, str) and path in _ROUTES:
        return _ROUTES[path]
    if not isinstance(path, Path):
        raise ValueError(f"path is {path!r}; it must be 'auto', 'fused', 'unfused' or a Path.")
    if path.kernel not in KERNELS:
        raise ValueError(f"kernel is {path.kernel!r}; it must be None or one of {KERNELS[1:]}.")
    slices = path.depth_slices
    if slices is not None and not (isinstance(slices, int) and 1 <= slices <= _MOST_SLICES):
        raise ValueError(
            f"depth_slices is {slices!r}; it must be None or from 1 to {_MOST_SLICES}."
        )
    if not path.fused and (path.kernel is not None or slices is not None):
        raise ValueError(f"path is {path}; only a fused one has a kernel or depth_slices.")
    return _FUSED if path.fused else _UNFUSED, KERNELS.index(path.kernel), slices or 0
