"""A product by PyTorch, and then our streaming kernel. It takes every call."""

import torch
from torch import Tensor

from gatefuse._spec import SPLIT, Spec
from gatefuse.torch._linear import halves, matmul
from gatefuse.torch._linear.named import ROWS, Named, pick
from gatefuse.torch._tensors import TORCH


def _operand_dtype(call: Named, tokens: str) -> torch.dtype:
    """FP8 times a scale has more bits than a 16-bit type holds."""
    return torch.float32 if tokens in call.quants else call.dtype


def _clear(call: Named, *names: str) -> None:
    for name in names:
        if call.settings.zero_dead_rows and name in call.outputs and name not in call.quants:
            call.outputs[name].zero_()


def _activate(call: Named, spec: Spec, preact: Tensor) -> None:
    extras = pick(call.inputs, "row_scale", *ROWS)
    if extras or "y" in call.quants:
        _clear(call, "y")
        call.stream("forward", spec, {"gate": preact, **extras}, "y")
    else:
        TORCH.forward(spec, preact, None, call.outputs["y"], None)


def forward(call: Named) -> None:
    dtype, spec, rows = _operand_dtype(call, "x"), call.spec, call.rows
    x = call.values("x", dtype)
    weights = (
        call.values("w_gate", dtype),
        call.values("w_up", dtype) if spec.layout == SPLIT else None,
    )
    biases = call.inputs.get("gate_bias"), call.inputs.get("up_bias")
    saves = "preact" in call.outputs
    if spec.layout != SPLIT and not saves:  # then any order of the columns will do
        preact = matmul.multiply(x, weights[0].mT, rows, biases[0]).to(call.dtype)
        return _activate(call, spec, preact)

    preact = call.outputs["preact"] if saves and "preact" not in call.quants else call.new("preact")
    for part in halves.parts(spec, halves.width_of(spec, weights[0])):
        matmul.multiply(
            x, part.of(weights).mT, rows, part.of_bias(biases), preact[..., part.columns]
        )
    if "preact" in call.quants:
        call.quantize(preact, "preact")
    elif saves and call.settings.zero_dead_rows:
        preact.masked_fill_(~matmul.is_live(rows, preact), 0)
    _activate(call, halves.preact_spec(spec), preact)


def _upstream(call: Named) -> Tensor:
    """alpha * dy w + beta * source."""
    dtype, inputs, rows = _operand_dtype(call, "dy"), call.inputs, call.rows
    dy, w = call.values("dy", dtype), call.values("w", dtype)
    w = w.mT if "w" in call.quants else w
    alpha, beta = call.settings.alpha, call.settings.beta
    source = inputs.get("source") if beta != 0 or "beta" in inputs else None
    if alpha == 1 and "alpha" not in inputs and source is None:
        return matmul.multiply(dy, w, rows)

    # Rounding dy w first could overflow, or lose what the source then cancels.
    if rows.experts() is None:
        total = matmul.wide_product(matmul.as_matrix(dy), w).view(*dy.shape[:-1], w.shape[-1])
    else:
        total = matmul.multiply(dy.float(), w.float(), rows)
    total.mul_(inputs["alpha"].view(()) if "alpha" in inputs else alpha)
    if source is None:
        return total
    if "beta" not in inputs:
        return total.add_(source, alpha=beta)
    factor = inputs["beta"].view(())
    return total.addcmul_(source.where(factor != 0, 0), factor)


def backward(call: Named) -> None:
    inputs = {"dy": _upstream(call), **pick(call.inputs, "gate", "up", "row_scale", *ROWS)}
    _clear(call, "dgate", "dup", "y")
    TORCH.run("backward", call.spec, inputs, call.outputs, {})
