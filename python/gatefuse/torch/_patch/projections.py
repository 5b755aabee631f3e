"""Reads a projection that is more than a plain weight: one that is quantized, or has PEFT's LoRA.

Each call reads it again, since adapters are merged, switched and disabled at any time.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, strided

from gatefuse.torch._dispatch import PLAIN
from gatefuse.torch._linear.adapter import Adapter
from gatefuse.torch._linear.tables import has_codebook
from gatefuse.torch._patch.packed.known import packing_of_layer
from gatefuse.torch._patch.watch import is_hooked
from gatefuse.torch._tensors import DTYPES

WRAPPED = "a projection is wrapped or has hooks"
NOT_PLAIN = "a weight is sharded, sparse or quantized"

_LORA = ("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")
_BITSANDBYTES = "bitsandbytes.nn.modules"
_FOUR_BIT_CLASSES = "Linear4bit", "LinearNF4", "LinearFP4"

# No probe can run these libraries' forwards, so one counts only if it reads nothing but this.
_LORA_NAMES = """
    VARIANT_KWARG_KEYS _cast_input_dtype _check_forward_args _mixed_batch_forward active_adapters
    base_layer clone disable_adapters dtype forward is_autocast_enabled keys lora_A lora_B
    lora_dropout lora_variant merged pop scaling to torch unmerge weight
"""
_FOUR_BIT_NAMES = """
    _convert_weight_packed_for_cpu bias bnb compute_dtype compute_type_is_set data device dtype
    fix_4bit_weight_quant_state_from_module getattr matmul_4bit quant_state requires_grad
    set_compute_type support_avx512bf16_for_cpu t to training type weight
"""
_LORA_READS, _FOUR_BIT_READS = frozenset(_LORA_NAMES.split()), frozenset(_FOUR_BIT_NAMES.split())
_DROPOUTS = (nn.Dropout, nn.Dropout.forward), (nn.Identity, nn.Identity.forward)

# Up to here, bitsandbytes' GPU kernel reads its four bits directly, where we would unpack them.
_FEW_TOKENS = 64
_MOST_RANK = 4096  # that the library takes


class Projection(NamedTuple):
    weight: Any
    bias: Any
    adapter: Adapter | None = None
    base: Any = None  # the layer that holds the weight, if that is quantized


def forward_of(kind: type[nn.Module]) -> Any:
    """None if someone has replaced PyTorch's, so that no layer counts as plain."""
    replaced = kind is nn.Linear and kind.forward.__globals__ is not vars(nn.modules.linear)
    return None if replaced else kind.forward


_LINEAR = nn.Linear, forward_of(nn.Linear)


def _is_untouched(module: nn.Module) -> bool:
    state = module.__dict__
    return "forward" not in state and not is_hooked([state])


def _reads_only(module: nn.Module, names: frozenset[str], needed: str) -> bool:
    found = type(module).forward.__code__.co_names
    return needed in found and names.issuperset(found)


def _plain(layer: Any, plain: tuple[Any, Any]) -> Projection | str:
    if (type(layer), type(layer).forward) != plain:
        return WRAPPED
    weight = layer.weight
    if type(weight) not in PLAIN or weight.layout is not strided:
        return NOT_PLAIN
    return (
        Projection(weight, layer.bias) if weight.dtype in DTYPES else f"a weight is {weight.dtype}"
    )


def _base(layer: Any, plain: tuple[Any, Any]) -> Projection | str:
    kind = type(layer)
    if kind.__module__ == _BITSANDBYTES and kind.__name__ in _FOUR_BIT_CLASSES:
        if not _reads_only(layer, _FOUR_BIT_READS, "matmul_4bit"):
            return "its 4-bit projections have a forward that gatefuse does not know"
        weight = layer.weight
        if not has_codebook(weight) or getattr(weight.quant_state, "packing_format_for_cpu", False):
            return "a 4-bit weight is not quantized yet, or is sharded or repacked"
        if layer.in_features % 2:
            return "a 4-bit weight has an odd number of inputs"
        return Projection(weight, layer.bias, base=layer)
    if (packing := packing_of_layer(layer)) is None:
        return _plain(layer, plain)
    if (found := packing.formats["weight"].read(layer._parameters)) is None:
        return "a quantized weight has been unpacked, cast or sharded"
    return Projection(found[0], layer.bias, base=layer)


def _adapter(layer: Any) -> Adapter | str | None:
    if not _reads_only(layer, _LORA_READS, "lora_A"):
        return "its LoRA layers have a forward that gatefuse does not know"
    if layer.disable_adapters:
        return "PEFT has yet to unmerge an adapter" if layer.merged else None
    parts = layer._modules
    names = [name for name in layer.active_adapters if name in parts["lora_A"]._modules]
    if layer.merged or not names:
        return None
    if len(names) > 1:
        return "a projection has several active adapters"
    name = names[0]
    if name in getattr(layer, "lora_variant", ()):
        return f"an adapter is a {type(layer.lora_variant[name]).__name__}, and not plain LoRA"
    first, second, dropout = [parts[x]._modules[name] for x in ("lora_A", "lora_B", "lora_dropout")]
    a, b, scaling = _plain(first, _LINEAR), _plain(second, _LINEAR), layer.scaling[name]
    if (
        isinstance(a, str)
        or isinstance(b, str)
        or a.bias is not None
        or isinstance(scaling, Tensor)
        or (type(dropout), type(dropout).forward) not in _DROPOUTS
        or getattr(dropout, "inplace", False)
        or not (_is_untouched(first) and _is_untouched(second) and _is_untouched(dropout))
    ):
        return "a part of an adapter is sharded, wrapped or has hooks"
    shapes = [list(a.weight.shape), list(b.weight.shape)]
    if shapes != [[shapes[0][0], layer.in_features], [layer.out_features, shapes[0][0]]]:
        return (
            f"the adapter {name!r} has lora_A {shapes[0]} and lora_B {shapes[1]}, which do not fit "
            f"a projection from {layer.in_features} to {layer.out_features}"
        )
    if shapes[0][0] > _MOST_RANK:
        return f"an adapter has a rank over {_MOST_RANK}"
    chance = dropout.p if dropout.training and type(dropout) is nn.Dropout else 0.0
    return Adapter(a.weight, b.weight, scaling, b.bias, chance)


def read(layer: Any, plain: tuple[Any, Any]) -> Projection | str:
    """Or else the obstacle to fusing it. `plain` is the class and the forward of a plain one."""
    if not _is_untouched(layer):
        return WRAPPED
    if (type(layer).__module__, type(layer).__name__) not in _LORA:
        return _base(layer, plain)
    adapter, inner = _adapter(layer), layer._modules["base_layer"]
    if isinstance(adapter, str):
        return adapter
    base = _base(inner, plain) if _is_untouched(inner) else WRAPPED
    return base if isinstance(base, str) else Projection(base.weight, base.bias, adapter, base.base)


def compute_dtype(found: list[Projection], x: Tensor) -> torch.dtype | str | None:
    """bitsandbytes multiplies in a dtype of its own, and gives back x's. None for other weights."""
    layers = [each.base for each in found if has_codebook(each.weight)]
    if not layers:
        return None
    first, device = layers[0], x.device.type
    if len(layers) < len(found) or any(y.compute_dtype != first.compute_dtype for y in layers):
        return "the projections differ in dtype"
    repacks = getattr(first, "support_avx512bf16_for_cpu", False) and not first.training
    if repacks and not x.requires_grad if x.is_cpu else x.numel() <= _FEW_TOKENS * x.shape[-1]:
        return "bitsandbytes has a faster kernel for this call"
    if x.is_meta or not torch.is_autocast_enabled(device):
        own: torch.dtype = first.compute_dtype or x.dtype
        return own
    dtype = torch.get_autocast_dtype(device)
    return dtype if x.dtype in (dtype, torch.float32) else "the projections differ in dtype"
