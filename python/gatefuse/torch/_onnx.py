"""While a model is exported to ONNX, the forward calls become PyTorch's own operators."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gatefuse import _quantize
from gatefuse._spec import PAIRS, SPLIT, SWAPPED, UNGATED, Spec


def _clamped_silu(gate: Tensor, up: Tensor, limit: float, alpha: float, offset: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset)


def _situ(gate: Tensor, up: Tensor, beta1: float, beta2: float) -> Tensor:
    return beta1 * torch.tanh(gate / beta1) * torch.sigmoid(gate) * beta2 * torch.tanh(up / beta2)


def _fatrelu(gate: Tensor, threshold: float) -> Tensor:
    return gate if threshold == -torch.inf else torch.where(gate <= threshold, 0, gate)


def _times_up(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda gate, up, *params: f(gate, *params) if up is None else f(gate, *params) * up


# y, from gate, up and the parameters in order. Ungated, up is None.
FORMULAS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": _times_up(torch.sigmoid),
    "relu": _times_up(F.relu),
    "relu2": _times_up(lambda gate: F.relu(gate).square()),
    "fatrelu": _times_up(_fatrelu),
    "silu": _times_up(F.silu),
    "gelu_erf": _times_up(F.gelu),
    "gelu_tanh": _times_up(lambda gate: F.gelu(gate, approximate="tanh")),
    "gelu_quick": _times_up(lambda gate: gate * torch.sigmoid(1.702 * gate)),
    "clamped_silu": _clamped_silu,
    "step_silu": lambda gate, up, limit: F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit),
    "situ": _situ,
}


def is_exporting() -> bool:
    if not torch.compiler.is_exporting():
        return torch._C._is_tracing() and torch.onnx.is_in_onnx_export()  # with dynamo=False
    # Not is_in_onnx_export, which is always false under the strict tracer that the exporter tries.
    from torch.onnx._internal.exporter import _flags

    return _flags._is_onnx_exporting


def refuse(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"a gatefuse call with {name} cannot be exported to ONNX.")


def _halves(spec: Spec, x: Tensor) -> tuple[Tensor, Tensor]:
    """With no reshape: to ONNX a size of 0 means "as before", so an empty batch would fail."""
    width = x.shape[-1] // 2
    if block := 1 if spec.layout == PAIRS else spec.block_size:
        columns = torch.arange(width, device=x.device)
        gates = columns + columns // block * block
        return x.index_select(-1, gates), x.index_select(-1, gates + block)
    first, second = x[..., :width], x[..., width:]
    return (second, first) if spec.layout == SWAPPED else (first, second)


def activate(spec: Spec, gate: Any, up: Any, dtype: Any, extras: Mapping[str, Any]) -> Tensor:
    """In float32 and rounded once, as the kernels do it."""
    _quantize.check_names(extras)
    refuse(**{key: value for key, value in extras.items() if key not in ("bias", "row_scale")})
    refuse(**{"quantized inputs": not all(isinstance(x, Tensor | None) for x in (gate, up))})
    if spec.act not in FORMULAS:
        raise NotImplementedError(f"the custom activation {spec.act} has no ONNX formula.")
    dtype = dtype or (gate.dtype if up is None or up.dtype == gate.dtype else torch.float32)
    gate, up = (
        None if x is None else x.float() if bias is None else x.float() + bias.float()
        for x, bias in zip(
            (gate, up), _quantize.split_bias(extras.get("bias"), up is not None), strict=True
        )
    )
    if spec.layout not in (SPLIT, UNGATED):
        gate, up = _halves(spec, gate)
    y = FORMULAS[spec.act](gate, up, *spec.params)
    if (scale := extras.get("row_scale")) is not None:
        y = y * (scale if scale.ndim == y.ndim else scale.unsqueeze(-1)).float()
    return y.to(dtype)


def layer(spec: Spec, operands: Any, transposed: bool) -> Tensor:
    """The same for a GEMM, and any down projection after it."""
    refuse(experts=operands.w_gate.ndim > 2)
    x = operands.x

    def project(x: Tensor, w: Any, bias: Any) -> Any:
        if w is None:
            return None
        return F.linear(x, w.T if transposed else w, None if bias is None else bias.to(x.dtype))

    gate, up = (
        project(x, operands.w_gate, operands.gate_bias),
        project(x, operands.w_up, operands.up_bias),
    )
    y = activate(spec, gate, up, None, {"row_scale": operands.row_scale})
    return y if operands.w_down is None else project(y, operands.w_down, operands.down_bias)
