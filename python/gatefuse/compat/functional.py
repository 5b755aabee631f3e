"""In place of `torch.nn.functional`."""

from torch import Tensor

import gatefuse.torch as gf

__all__ = ["glu"]


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    if input.size(dim) % 2 != 0:
        raise ValueError(
            f"input has shape {list(input.shape)}; its size at dim {dim} must be even."
        )
    y: Tensor = gf.glu(input.transpose(dim, -1), act="sigmoid", layout="swapped")
    return y.transpose(dim, -1).contiguous()
