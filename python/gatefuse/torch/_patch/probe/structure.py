"""What can be told from the shapes of a module's parts."""

import inspect
import itertools
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gatefuse.torch._patch.probe import compare
from gatefuse.torch._patch.probe.twin import Twin, own_class, peek

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_MOST_PARTS = 12  # of an adapter


class Matrix(NamedTuple):
    """A child that multiplies by one."""

    inputs: int
    outputs: int
    kind: type[nn.Module] | None  # of a plain linear projection like it; None for a convolution
    transposed: bool = False
    is_pointwise: bool = True


def matrix_of(module: nn.Module) -> Matrix | None:
    if isinstance(module, _CONVOLUTIONS):
        return Matrix(
            module.in_channels, module.out_channels, None, False, set(module.kernel_size) == {1}
        )
    # Adapters and quantized layers keep these two. So do some whole MLPs, but not with a weight.
    sizes = [getattr(module, name, None) for name in ("in_features", "out_features")]
    if all(type(size) is int and size > 0 for size in sizes) and (
        peek(module, "weight") is not None or not module._modules
    ):
        return Matrix(*sizes, nn.Linear)  # type: ignore[arg-type, call-arg]
    return None


def may_be_projection(module: nn.Module) -> bool:
    """By its parts: a weight and a bias, or as in an adapter a few nn.Linear and nothing else."""
    if not module._modules:
        weight: Any = module._parameters.get("weight")
        is_matrix = getattr(weight, "ndim", 0) == 2 and weight.is_floating_point()
        return is_matrix and module._parameters.keys() == {"weight", "bias"}
    parts = list(itertools.islice(module.modules(), _MOST_PARTS + 1))
    layers = [part for part in parts if isinstance(part, nn.Linear)]
    return (
        len(parts) <= _MOST_PARTS
        and len(layers) > 1
        and all(not part._parameters or part in layers for part in parts)
        and type(module).forward is not nn.Module.forward
        and len(arguments_of(module)[0]) == 1
    )


def probe_projection(module: nn.Module) -> Matrix | None:
    """Recognizes a linear projection of another class, such as GPT-2's Conv1D."""
    return _probe_adapter(module) if module._modules else _probe_layer(module)


def _probe_layer(module: Any) -> Matrix | None:
    rows, columns = module.weight.shape
    twin = Twin(module, {}, {rows: 8} | ({columns: 12} if columns != rows else {}))
    weight, bias = twin.tensors[("weight",)], twin.tensors.get(("bias",))
    found = None
    for transposed in (False, True):
        sizes = (rows, columns) if transposed else (columns, rows)
        x = torch.randn(2, 3, weight.shape[not transposed], dtype=weight.dtype)

        def linear(x: Tensor, transposed: bool = transposed) -> Tensor:
            return nn.functional.linear(x, weight.T if transposed else weight, bias)

        with suppress(Exception):
            twin.forward(x)
            # Any doubt makes it a wrapped nn.Linear, whose own forward runs.
            found = Matrix(*sizes, nn.Linear)
            if _always_computes(twin, linear, x):
                watch = twin.watch({})  # one that reads a setting could stop being plain
                if not watch.parts and all(x[0] in (rows, columns) for *_, x in watch.values):
                    return Matrix(*sizes, type(module), transposed)
    return found


def _always_computes(twin: Twin, linear: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """The probe of its MLP sees only a stand-in, so a projection's one test is here."""
    for training in (False, True):
        twin.train(training)
        if not all(compare.agree(linear(each), twin.forward(each)) for each in (x, 1e4 * x)):
            return False
        compare.require_gradients(twin, linear, [x], "a linear projection")
    for half in (torch.bfloat16, torch.float16):
        full = torch.float32
        for setting in (compare.Setting(half, half, half), compare.Setting(full, full, full, half)):
            with compare.applied(twin, setting, None):
                given = x.to(setting.x)
                if not compare.agree(linear(given), twin.forward(given), setting):
                    return False
    return True


def _probe_adapter(module: nn.Module) -> Matrix | None:
    layers = {
        x: (x.in_features, x.out_features) for x in module.modules() if isinstance(x, nn.Linear)
    }
    for inputs in dict.fromkeys(each[0] for each in layers.values()):
        with suppress(Exception):
            twin = Twin(module, dict(layers.items()), {})
            twin.train(False)
            x = 10 * torch.randn(2, 3, inputs, dtype=torch.float32)
            up, down, zero = (twin.forward(each) for each in (x, -x, 0 * x))
            is_affine = torch.allclose(up + down, 2 * zero, atol=1e-3)
            is_affine &= torch.allclose(twin.forward(2 * x) + zero, 2 * up, atol=1e-3)
            return Matrix(inputs, up.shape[-1], nn.Linear) if is_affine else None
    return None


def arguments_of(module: nn.Module) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names of those that its forward requires, and the defaults of the others."""
    _, *parameters = inspect.signature(own_class(module).forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = tuple(p.name for p in named if p.default is p.empty)
    if not required and any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return ("*",), {}
    return required, {p.name: p.default for p in named if p.default is not p.empty}


def looks_like_experts(module: nn.Module, loose: Collection[Tensor]) -> bool:
    """`loose` are its parameters that are in no projection, and in no MLP further down."""
    if len(loose) < 2 or any(map(nn.parameter.is_lazy, loose)):
        return False
    arguments = len(arguments_of(module)[0])
    # MXFP4's blocks have a fourth axis.
    stacks = [x for x in loose if x.ndim == 3 or (x.ndim == 4 and x.dtype == torch.uint8)]
    stacks = [x for x in stacks if len(x) > 1 or arguments == 3]
    flat = [x.shape for x in loose if x.ndim == 2]
    emptied = not any(x.numel() for x in loose)
    is_routed = arguments == 3 and len(module._parameters) > 1
    if len(stacks) > 1:  # unless they are embeddings, which have one shape or share no size
        first, last = set(stacks[0].shape[1:]), set(stacks[-1].shape[1:])
        return len(stacks) > 2 or bool(
            first & last and arguments and (len(first | last) > 1 or is_routed)
        )
    if len(flat) == 3 == len(loose) and len(set(flat)) == 1:
        return arguments >= 3
    has_activation = any(not list(child.parameters()) for child in module.children())
    is_own = len(module._parameters) >= len(loose)
    return emptied and is_own and (has_activation or arguments == 3)


def looks_gated(matrices: Collection[Matrix], is_alone: bool) -> bool:
    """Attention has three projections of its input, or none that is twice as wide as another."""
    linear = [each for each in matrices if each.kind]
    pointwise = [each for each in matrices if each.is_pointwise]
    matrices = linear or (pointwise if is_alone and len(pointwise) == 2 else [])
    for down in matrices:
        others = list(matrices)
        others.remove(down)
        first = [each for each in others if each.inputs == down.outputs]
        widths = [each.outputs for each in first]
        is_packed = 2 * down.inputs in widths and down.inputs != down.outputs
        if is_packed or (widths == [2 * down.inputs] and is_alone and len(matrices) == 2):
            return True
        if widths.count(down.inputs) == 2 and (down.inputs != down.outputs or len(matrices) == 3):
            return True
    return False


def looks_ungated(matrices: Collection[Matrix]) -> bool:
    matrices = [each for each in matrices if each.is_pointwise]
    return len(matrices) == 2 and any(
        up.inputs < up.outputs == down.inputs and down.outputs == up.inputs
        for up, down in itertools.permutations(matrices)
        if up.kind or up is matrices[0]  # a bottleneck of convolutions narrows first
    )
