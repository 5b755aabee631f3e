"""Refuses, by name, those of Transformer Engine's arguments that cannot be honoured."""

from collections.abc import Collection
from typing import Any

from torch import Tensor


def refuse(reason: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            shown = repr(value) if isinstance(value, (str, int, float)) else "given"
            raise ValueError(f"{name} is {shown}, but {reason}.")


def is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and a.tolist() == b.tolist())


def one_of(choices: Collection[str | None], **arguments: Any) -> None:
    for name, value in arguments.items():
        if value not in choices:
            raise ValueError(
                f"{name} is {value!r}; it must be one of {', '.join(map(str, choices))}."
            )


def probabilities(**arguments: float) -> None:
    for name, value in arguments.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} is {value}; it must be from 0 to 1.")


def one_device(tp_group: Any, tp_size: int = 1) -> None:
    """The other options of parallelism do nothing on one device, there as here."""
    reason = "gatefuse's module runs on one device"
    if tp_group is None:
        refuse(reason, tp_size=None if tp_size == 1 else tp_size)
    elif not hasattr(tp_group, "size") or tp_group.size() != 1:
        refuse(f"it is not a group of one process, and {reason}", tp_group=tp_group)


def plain_gradients(**arguments: bool) -> None:
    refuse("gatefuse's module leaves its weights' gradients to autograd", **arguments)


def broadcasts(name: str, tensor: Any, shape: tuple[int, ...]) -> Tensor:
    """Returns the tensor with as many axes as `shape`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor.")
    sizes = (1,) * (len(shape) - tensor.ndim) + tuple(tensor.shape)
    if len(sizes) > len(shape) or any(a not in (1, b) for a, b in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; it must broadcast to {list(shape)}."
        )
    return tensor.view(sizes)
