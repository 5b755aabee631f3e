"""Sorts a router's choices into rows by expert, and adds each token's rows up again."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """There is a row for each choice, and a last one that stands for those that add nothing."""

    offsets: Tensor  # where each expert's rows start
    choices: Tensor  # each row's, as an index into all of them
    order: Tensor  # each row's token
    places: Tensor  # each choice's row, as [tokens, k]


def route(index: Tensor, experts: int) -> Routing:
    """`index` is [tokens, k], and not empty. With few tokens, the launches are all the cost."""
    count, device = index.numel(), index.device
    ids, choices = torch.constant_pad_nd(index.flatten(), (0, 1), experts).sort(stable=True)
    bounds = torch.arange(experts + 1, device=device, dtype=ids.dtype)
    rows = torch.arange(count + 1, device=device)
    places = rows.scatter(0, choices, rows)[:count].view_as(index)
    choices = choices.clamp_max(count - 1)
    return Routing(
        torch.searchsorted(ids, bounds, out_int32=True),
        choices,
        choices // index.shape[1],
        places.masked_fill(index.clamp(0, experts - 1) != index, count),
    )


def combine(rows: Tensor, places: Tensor) -> Tensor:
    """Each token's rows, summed in float32 and in a fixed order."""
    rows[-1].zero_()
    return torch.embedding(rows, places).sum(1)
