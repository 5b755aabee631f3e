"""A mixture-of-experts layer, after its router."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gatefuse._activation import Activation
from gatefuse._spec import Layout
from gatefuse.torch._dispatch import check_tensors, refuse_dtensors
from gatefuse.torch._linear import checks, layer, matmul, routing, usual_moe
from gatefuse.torch._linear.operands import PREACT, Mode, Operands
from gatefuse.torch._linear.path import PathChoice, route_of


def _check_routing(x: Tensor, index: Tensor, weights: Tensor) -> None:
    check_tensors(x=x, top_k_index=index)
    if index is None or index.dtype not in (torch.int32, torch.int64):
        raise TypeError("top_k_index must be a tensor of int32 or int64.")
    if index.ndim == 0 or x.ndim == 0:
        raise ValueError("x and top_k_index need a last axis: the depth, and the chosen experts.")
    chosen = index.shape[-1]
    rule = "the chosen experts of each row of x"
    checks.shape(
        index, "top_k_index", rule, [*x.shape[:-1], chosen], [x.shape[:-1].numel(), chosen]
    )
    checks.shape(weights, "top_k_weights", "that of top_k_index", index.shape)


def moe_mlp(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    act: str | Activation = "silu",
    layout: Layout | None = None,
    transposed: bool = False,
    bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    path: PathChoice = "auto",
) -> Tensor:
    """Returns each token's sum, over its chosen experts, of weight * gated MLP. Differentiable.

    Args:
        w_gate_up: [experts, 2 * width, depth], with gate and up as `layout` says.
        w_down: [experts, outputs, width].
        top_k_index: [tokens, k]. An index that is no expert's adds nothing, as when that expert
            lives on another device.
        transposed: Both weights have their last two axes exchanged, as gpt-oss stores them (with
            layout="pairs").
        bias, down_bias: [experts, 2 * width] and [experts, outputs].
    """
    spec = checks.gated_weights(act, layout, False)
    x, w_gate_up, w_down, bias, down_bias = checks.autocast(x, w_gate_up, w_down, bias, down_bias)
    tensors = x, w_gate_up, w_down, top_k_index, top_k_weights
    usual = bias is None and down_bias is None and not transposed and path == "auto"
    if usual and usual_moe.takes(spec, *tensors):
        return usual_moe.run(spec, *tensors)

    given = dict(x=x, w_gate_up=w_gate_up, w_down=w_down, top_k_weights=top_k_weights)
    checks.tensors(list(given), **given)
    checks.tensors([], **given, bias=bias, down_bias=down_bias)
    _check_routing(x, top_k_index, top_k_weights)
    refuse_dtensors(**given, top_k_index=top_k_index, bias=bias, down_bias=down_bias)
    if w_gate_up.ndim != 3 or w_down.ndim != 3 or len(w_gate_up) == 0:
        raise ValueError(
            f"the weights have shapes {list(w_gate_up.shape)} and {list(w_down.shape)}; each must "
            "be a matrix for each of one or more experts."
        )
    if transposed:
        w_gate_up, w_down = w_gate_up.mT, w_down.mT
    experts = w_gate_up.shape[0]
    width = checks.projection(spec, x, w_gate_up, None, [bias], [experts], "w_gate_up")
    checks.down_projection(x, w_down, down_bias, width, [experts])

    tokens, index, weights = (matmul.as_matrix(each) for each in (x, top_k_index, top_k_weights))
    if index.numel() == 0:  # one choice of no expert keeps every gradient defined
        tokens, weights = F.pad(tokens, (0, 0, 0, 1)), F.pad(weights, (0, 1, 0, 1))
        index = index.new_full(weights.shape, experts)
    offsets, choices, order, places = routing.route(index, experts)
    operands = Operands(
        tokens,
        w_gate_up,
        gate_bias=bias,
        row_scale=weights.flatten().gather(0, choices),
        row_offsets=offsets,
        w_down=w_down,
        order=order,
        places=places,
    )
    y: Tensor = layer.apply(spec, operands, Mode(PREACT, *route_of(path)))
    if down_bias is not None:
        columns = index.clamp(-1, experts).long() % (experts + 1)
        shares = weights.new_zeros(index.shape[0], experts + 1).scatter_add(1, columns, weights)
        y = torch.addmm(y, shares[:, :experts].to(y.dtype), down_bias.to(y.dtype))
    return y[: x.shape[:-1].numel()].view(*x.shape[:-1], y.shape[-1])
