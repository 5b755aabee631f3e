"""Tiny checkpoints, each quantized by its format's own library."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from tiny_models import DECODER
from torch import nn

SIZES = dict(DECODER, hidden_size=128, intermediate_size=256, head_dim=64, initializer_range=0.1)
EXPERTS = dict(num_experts_per_tok=2)
CONFIGS = {
    "llama": dict(mlp_bias=True),
    "phi3": {},
    "qwen3_moe": dict(EXPERTS, num_experts=4, moe_intermediate_size=128),
    "mixtral": dict(EXPERTS, num_local_experts=4),
    "gpt_oss": dict(EXPERTS, num_local_experts=4, intermediate_size=96),
    "llama4_text": dict(num_local_experts=2, intermediate_size_mlp=128),
}


def plain(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, x in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(x, std=0.3)
    return model


def load(folder, **options):
    # On a GPU, transformers would otherwise download kernels.
    options = dict(dtype=torch.float32, attn_implementation="eager", use_kernels=False) | options
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model


def as_on_a_gpu():
    """transformers then keeps FP8 in its own modules, whose forward cannot run here."""
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    return mock.patch.object(quantizer, "validate_environment", return_value=None)


def _save_with(model, folder, config, quantize):
    model.save_pretrained(folder)
    tensors = {}
    for name, x in safetensors.torch.load_file(folder / "model.safetensors").items():
        tensors |= quantize(name, x) or {name: x}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", dict(format="pt"))
    model.config.quantization_config = config
    model.config.save_pretrained(folder)


def save_fp8(model, folder, **options):
    """Each expert's projections by themselves, as in the published checkpoints."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(**options)
    convert = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert
    is_projection = re.compile(r"(_proj|w\d)\.weight$").search
    _save_with(model, folder, config, lambda name, x: is_projection(name) and convert({name: x}))


def save_mxfp4(model, folder):
    """transformers quantizes only with kernels from the hub, so torchao does that."""
    to_mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor").to_mx

    def quantize(name, x):
        if x.ndim != 3:
            return None
        scales, codes = to_mx(x.mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        blocks = codes.view(torch.uint8).unflatten(-1, (-1, 16))
        return {f"{name}_blocks": blocks, f"{name}_scales": scales.view(torch.uint8)}

    _save_with(model, folder, transformers.Mxfp4Config(), quantize)


def _one_mlp_for_each_expert(model):
    """As llm-compressor has them, under the names of the model's checkpoints."""
    is_mixtral = model.config.model_type == "mixtral"
    names = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    for layer in model.model.layers:
        block = getattr(layer, "mlp", None) or layer.feed_forward
        if (stacks := getattr(block, "experts", None)) is None:
            continue
        first, last = stacks.gate_up_proj.detach(), stacks.down_proj.detach()
        if model.config.model_type == "llama4_text":
            first, last = first.mT, last.mT
        block.experts = nn.ModuleList(nn.ModuleDict() for _ in first)
        for expert, gate_up, down in zip(block.experts, first, last, strict=True):
            gate, up = gate_up.chunk(2)
            # Of different sizes, so that one's scales do not serve for the other.
            for name, weight in zip(names, (gate, 1.5 * up, down), strict=True):
                expert[name] = nn.Linear(*weight.shape[::-1], bias=False)
                expert[name].weight.data = weight.contiguous().clone()


def _extremes(weight, args):
    if args.strategy == "tensor":
        return weight.min().view(1), weight.max().view(1)
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])

    def most(x):
        return nn.functional.max_pool2d(x[None], (rows, columns), ceil_mode=True)[0]

    return -most(-weight), most(weight)


@torch.no_grad()
def save_compressed(model, folder, scheme, ignore=()):
    """`scheme` is the name of a preset, or the arguments for the weights."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    _one_mlp_for_each_expert(model)
    groups = {scheme: ["Linear"]} if isinstance(scheme, str) else None
    config = quantization.QuantizationConfig(
        config_groups=groups or dict(group=dict(targets=["Linear"], weights=scheme)),
        ignore=["lm_head", "re:.*router$", *ignore],
    )
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if not hasattr(layer, "weight_scale"):
            continue
        args, factor = layer.quantization_scheme.weights, None
        if hasattr(layer, "weight_global_scale"):
            factor = generate_gparam(layer.weight.min(), layer.weight.max())
            layer.weight_global_scale.copy_(factor)
        scale, zero_point = calculate_qparams(*_extremes(layer.weight, args), args, factor)
        layer.weight_scale.copy_(scale)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zero_point)
        for name in ("input_scale", "input_global_scale"):
            if hasattr(layer, name):
                getattr(layer, name).fill_(0.25)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
