"""patch on quantized checkpoints, against the models that their own libraries unpack."""

import copy
import functools
import io
import subprocess
import sys

import pytest
import safetensors.torch
import tiny_checkpoints as tiny
import torch
import transformers
from tiny_models import Graphs, assert_alike
from torch import nn

import gatefuse.torch as gf

pytest.importorskip("transformers", "5.27")

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

IDS = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(1))
BY_CHANNEL = dict(num_bits=4, type="int", strategy="channel", symmetric=False)
# How to save each, the report's word for it, and whether it would quantize activations.
FORMATS = {
    "fp8": (tiny.save_fp8, "block FP8", True),
    "mxfp4": (tiny.save_mxfp4, "MXFP4", False),
    **{
        name: (functools.partial(tiny.save_compressed, scheme=scheme or name), *rest)
        for name, scheme, *rest in [
            ("W4A16", None, "int4", False),
            ("W4A16_ASYM", None, "int4", False),
            ("by channel", BY_CHANNEL, "int4", False),
            ("W8A8", None, "int8", True),
            ("FP8", None, "FP8", True),
            ("FP8_DYNAMIC", None, "FP8", True),
            ("FP8_BLOCK", None, "block FP8", True),
            ("NVFP4A16", None, "NVFP4", False),
            ("NVFP4", None, "NVFP4", True),
            ("MXFP4A16", None, "MXFP4", False),
        ]
    },
}
COMPRESSED = list(FORMATS)[2:]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family, format, **changes):
        folder = tmp_path_factory.mktemp("checkpoint")
        FORMATS[format][0](tiny.plain(family, **changes), folder)
        return folder

    return make


def packed(folder, **options):
    with gf.keep_packed():
        return tiny.load(folder, **options)


def unpacked(folder, format):
    """Its activations are not quantized."""
    if format not in COMPRESSED:
        kind = transformers.FineGrainedFP8Config if format == "fp8" else transformers.Mxfp4Config
        return tiny.load(folder, quantization_config=kind(dequantize=True))
    from compressed_tensors import BaseCompressor, QuantizationConfig

    # transformers drops experts' zero points and global scales, so the library reads the file.
    config = transformers.AutoConfig.from_pretrained(folder)
    (scheme,) = QuantizationConfig.model_validate(config.quantization_config).config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config.quantization_config["format"])
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for owner in [x.removesuffix("weight_scale") for x in tensors if x.endswith("weight_scale")]:
        own = {x.removeprefix(owner): tensors.pop(x) for x in [*tensors] if x.startswith(owner)}
        # It rounds NVFP4 to BF16 after applying the global scale.
        divisor = own.get("weight_global_scale", 1)
        if "weight_global_scale" in own:
            own["weight_global_scale"] = torch.ones(1)
        own = compressor.decompress(own, scheme)
        tensors[f"{owner}weight"] = own["weight"].float() / divisor
        if "bias" in own:
            tensors[f"{owner}bias"] = own["bias"]
    del config.quantization_config
    config.save_pretrained(folder / "unpacked")
    safetensors.torch.save_file(tensors, folder / "unpacked/model.safetensors", dict(format="pt"))
    return tiny.load(folder / "unpacked")


def results(model):
    """The logits for many tokens and for one, and the embeddings' gradient."""
    ids = IDS.to(model.device)
    x = model.get_input_embeddings()(ids).detach().requires_grad_()
    y = model(inputs_embeds=x).logits
    with torch.no_grad():
        one = model(ids[:1, :1]).logits
    return [each.cpu() for each in (y.detach(), one, *torch.autograd.grad(y.square().sum(), x))]


def generate(model):
    ids = IDS[:1].to(model.device)
    return model.generate(ids, min_new_tokens=5, max_new_tokens=5, do_sample=False).tolist()


def bytes_of(tensors):
    return {
        name: (x.dtype, x.shape, x.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
        for name, x in tensors.items()
    }


def saved(folder):
    return bytes_of(safetensors.torch.load_file(folder / "model.safetensors"))


def check(model, folder, format, call, calls, tmp_path):
    reference, before = unpacked(folder, format), bytes_of(model.state_dict())
    _, label, quantizes_tokens = FORMATS[format]
    report = gf.patch(model)
    assert len(report.patched) == 2
    assert not report.skipped
    for text in report.patched.values():
        assert f"silu in {call}, save='preact', on packed {label} weights" in text
        assert ("does not quantize activations" in text) == quantizes_tokens
    calls.clear()
    assert_alike(results(model), results(reference))
    assert calls == [call] * 4
    assert generate(model) == generate(reference)
    assert bytes_of(model.state_dict()) == before
    model.save_pretrained(tmp_path)
    assert saved(tmp_path) == saved(folder)
    again = packed(tmp_path, device_map=model.device)
    gf.patch(again)
    assert generate(again) == generate(reference)


@pytest.mark.parametrize("format", COMPRESSED)
def test_compressed_tensors_stays_packed(format, checkpoint, calls, tmp_path, torch_device):
    folder = checkpoint("llama", format)
    check(tiny.load(folder).to(torch_device), folder, format, "gated_mlp", calls, tmp_path)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("llama", "fp8"),
        ("phi3", "fp8"),
        ("phi3", "W4A16_ASYM"),
        ("qwen3_moe", "fp8"),
        ("mixtral", "fp8"),
        ("mixtral", "W4A16"),
        ("gpt_oss", "mxfp4"),
        *(("qwen3_moe", format) for format in COMPRESSED),
    ],
)
def test_keep_packed(family, format, checkpoint, calls, tmp_path, torch_device):
    folder = checkpoint(family, format)
    model = packed(folder, device_map=torch_device)
    call = "gated_mlp" if family in ("llama", "phi3") else "moe_mlp"
    check(model, folder, format, call, calls, tmp_path)


@pytest.mark.parametrize(("format", "width"), [("FP8_BLOCK", 192), ("FP8_BLOCK", 96)])
def test_gate_and_up_keep_their_own_blocks(format, width, checkpoint, calls, tmp_path):
    folder = checkpoint("qwen3_moe", format, moe_intermediate_size=width)
    check(packed(folder), folder, format, "moe_mlp", calls, tmp_path)


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3_moe", "fp8"), ("gpt_oss", "mxfp4"), ("qwen3_moe", "NVFP4A16")]
)
def test_a_packed_model_runs_without_patch(family, format, checkpoint, calls):
    folder = checkpoint(family, format)
    model = packed(folder)
    gf.patch(model)
    for layer in model.model.layers:
        gf.unpatch(layer)
    calls.clear()
    assert_alike(results(model), results(unpacked(folder, format)))
    assert not calls


def test_a_list_of_experts(checkpoint, calls):
    folder = checkpoint("llama4_text", "W4A16")
    model = tiny.load(folder)
    report = gf.patch(model)
    assert len(report.patched) == 6
    assert all("on packed int4 weights" in text for text in report.patched.values())
    calls.clear()
    assert_alike(results(model), results(tiny.load(folder)))
    assert calls == ["gated_mlp"] * 12


@pytest.fixture
def fp8_kernel(monkeypatch):
    """Stands in for the hub's kernel, and notes each use."""
    from transformers.integrations import finegrained_fp8

    uses = []

    def linear(x, weight, scales, block, bias, *_):
        uses.append(x.shape)
        values = finegrained_fp8._dequantize_fp8_weight(weight, scales, block, x.dtype)
        return nn.functional.linear(x, values, bias)

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", linear)
    monkeypatch.setattr(finegrained_fp8, "load_finegrained_fp8_kernel", pytest.fail)
    return uses


@pytest.mark.parametrize(("family", "call"), [("llama", "gated_mlp"), ("qwen3_moe", "moe_mlp")])
def test_transformers_own_fp8_modules(family, call, checkpoint, calls, fp8_kernel):
    folder = checkpoint(family, "fp8")
    with tiny.as_on_a_gpu():
        model = tiny.load(folder)
    reference, before = unpacked(folder, "fp8"), bytes_of(model.state_dict())
    report = gf.patch(model)
    assert not report.skipped
    assert set(report.patched.values()) == {
        f"silu in {call}, save='preact', on packed block FP8 weights; "
        "it does not quantize activations, as the checkpoint would"
    }
    calls.clear()
    assert_alike(results(model), results(reference))
    assert (calls, len(fp8_kernel)) == ([call] * 4, 2 * 2 * 4)  # only attention uses that
    assert generate(model) == generate(reference)
    assert bytes_of(model.state_dict()) == before

    mlp, x, graphs = model.model.layers[0].mlp, torch.randn(1, 3, 128), Graphs()
    torch.compiler.reset()
    assert_alike([torch.compile(mlp, backend=graphs, fullgraph=True)(x)], [mlp(x).detach()])
    assert graphs == [True]

    model.config._experts_implementation = "eager"
    for module in mlp.modules():
        module.block_size = 128, 256
    calls.clear()
    fp8_kernel.clear()
    mlp(x)
    assert call not in calls
    assert fp8_kernel


def test_fp8_experts_in_other_blocks_are_skipped(tmp_path, fp8_kernel):
    tiny.save_fp8(tiny.plain("qwen3_moe"), tmp_path, weight_block_size=(64, 64))
    with tiny.as_on_a_gpu():
        model = tiny.load(tmp_path)
    with pytest.warns(UserWarning, match=r"block_size of \[64, 64\], not 128 by 128"):
        assert len(gf.patch(model).skipped) == 2
    table = dict(transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING)
    with pytest.raises(ValueError, match=r"blocks of \[64, 64\].*without keep_packed"):
        packed(tmp_path)
    assert table == transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING


def test_keep_packed_leaves_other_loads_alone(checkpoint, tmp_path):
    folder = checkpoint("llama", "fp8")
    tiny.plain("llama").save_pretrained(tmp_path)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    for model in (packed(tmp_path), packed(folder, quantization_config=config)):
        assert {x.dtype for x in model.parameters()} == {torch.float32}


KINDS = [("llama", "W4A16_ASYM"), ("qwen3_moe", "NVFP4A16"), ("llama", "fp8"), ("gpt_oss", "mxfp4")]


@pytest.fixture(params=KINDS, ids="-".join)
def pair(request, checkpoint):
    """A patched model, and the unpacked one."""
    folder = checkpoint(*request.param)
    model = packed(folder)
    gf.patch(model)
    return model, unpacked(folder, request.param[1])


def test_keep_packed_refuses_an_older_transformers(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    with (
        pytest.raises(ImportError, match=r"transformers 5\.27 or later, not 5\.17"),
        gf.keep_packed(),
    ):
        pytest.fail("it was entered")


def test_copies_and_pickles(pair, calls):
    model, reference = pair
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        calls.clear()
        assert_alike(results(twin), results(reference))
        assert len(calls) == 4
        assert bytes_of(twin.state_dict()) == bytes_of(model.state_dict())


def test_it_compiles_whole(pair):
    model, reference = pair
    graphs = Graphs()
    torch.compiler.reset()
    with torch.no_grad():
        y = torch.compile(model, backend=graphs, fullgraph=True)(IDS, use_cache=False).logits
        assert_alike([y], [reference(IDS).logits])
    assert graphs == [True]


def test_replaced_parameters_are_read(pair, calls):
    model, reference = pair
    for each in pair:
        first, second = (layer.mlp for layer in each.model.layers)
        first.load_state_dict(copy.deepcopy(second.state_dict()), assign=True)
    calls.clear()
    assert_alike(results(model), results(reference))
    assert len(calls) == 4


def test_a_changed_activation_is_noticed(pair, calls):
    model, reference = pair
    for each in pair:
        for layer in each.model.layers:
            mlp = getattr(layer.mlp, "experts", layer.mlp)
            mlp.act_fn, mlp.limit = nn.Tanh(), 0.5
    calls.clear()
    assert_alike(results(model), results(reference))
    assert not calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_spares_the_codes(pair, dtype, calls):
    model, reference = pair
    codes = {name: x for name, x in model.state_dict().items() if x.itemsize == 1}
    before = bytes_of(codes)
    mlp, x = model.model.layers[0].mlp, torch.randn(1, 1, 128).to(dtype)
    nn.Module.to(model, dtype)
    assert bytes_of({name: model.state_dict()[name] for name in codes}) == before
    calls.clear()
    y, wanted = mlp(x)[0], reference.model.layers[0].mlp(x.float())[0]
    assert (y.dtype, len(calls)) == (dtype, 1)
    assert (y - wanted).abs().max() < 4 * torch.finfo(dtype).eps * wanted.abs().max()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("format", ["NVFP4A16", "FP8_BLOCK"])
def test_a_cast_spares_the_scales(family, format, checkpoint):
    """With weights this small, NVFP4's global scale is too large for float16."""
    folder = checkpoint(family, format, initializer_range=0.008)
    model, reference = packed(folder), unpacked(folder, format)
    gf.patch(model)
    mlp, x = model.model.layers[0].mlp, 30 * torch.randn(1, 1, 128).half()
    scales = {name: each for name, each in mlp.state_dict().items() if "scale" in name}
    before = bytes_of(scales)
    nn.Module.to(model, torch.float16)
    assert bytes_of({name: mlp.state_dict()[name] for name in scales}) == before != {}
    y, wanted = mlp(x)[0], reference.model.layers[0].mlp(x.float())[0]
    assert (y - wanted).abs().max() < 4 * torch.finfo(y.dtype).eps * wanted.abs().max()


@pytest.mark.parametrize("format", ["FP8_DYNAMIC", "fp8"])
def test_hooks_and_adapters(format, checkpoint, calls):
    peft = pytest.importorskip("peft")
    folder = checkpoint("llama", format)
    model, reference = packed(folder), unpacked(folder, format)
    gf.patch(model)
    for each in (model, reference):
        each.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, x, y: 2 * y)
        peft.get_peft_model(each, peft.LoraConfig(target_modules=["1.mlp.down_proj"]))
        torch.manual_seed(2)
        nn.init.normal_(each.model.layers[1].mlp.down_proj.lora_A.default.weight, std=0.1)
        nn.init.normal_(each.model.layers[1].mlp.down_proj.lora_B.default.weight, std=0.1)
    calls.clear()
    assert_alike(results(model), results(reference))
    assert calls == ["glu", "gated_mlp"] * 2


def test_adapters_on_weights_that_have_another_name(checkpoint, calls):
    peft = pytest.importorskip("peft")
    folder, adapters = checkpoint("llama", "W4A16"), peft.LoraConfig(target_modules=["up_proj"])
    gf.patch(model := tiny.load(folder))
    with pytest.raises(AttributeError, match="call it once before patch"):
        peft.get_peft_model(model, adapters)
    (model := tiny.load(folder))(IDS)
    gf.patch(model)
    assert_alike(results(peft.get_peft_model(model, adapters)), results(unpacked(folder, "W4A16")))


def test_dispatched_projections(checkpoint):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    folder = checkpoint("llama", "W4A16")
    model, wanted = tiny.load(folder), results(unpacked(folder, "W4A16"))
    for module in model.model.layers[0].modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    first, second = gf.patch(model).patched.values()
    assert "in glu" in first
    assert "in gated_mlp" in second
    assert_alike(results(model), wanted)
    gf.unpatch(model)
    assert_alike(results(model), wanted)


@pytest.mark.parametrize("patches", [1, 2])
def test_unpatch_gives_compressed_tensors_its_model_back(patches, checkpoint):
    folder = checkpoint("llama", "FP8_DYNAMIC")
    model, untouched = tiny.load(folder), tiny.load(folder)
    for _ in range(patches):
        assert "all 14 projections" in str(gf.patch(model))
        patched = model(IDS).logits
    gf.unpatch(model)
    assert list(map(type, model.modules())) == list(map(type, untouched.modules()))
    assert torch.equal(model(IDS).logits, untouched(IDS).logits)
    assert not torch.allclose(patched, model(IDS).logits, atol=1e-3)  # activations are FP8 again


def test_patching_a_part_says_that_it_will_be_unpacked(checkpoint):
    folder = checkpoint("llama", "W4A16")
    model = tiny.load(folder)
    assert "Patch the whole model" in str(gf.patch(model.model))
    assert_alike(results(model), results(unpacked(folder, "W4A16")))


def test_a_format_without_kernels_is_left_to_its_library(tmp_path):
    tiny.save_compressed(tiny.plain("llama"), tmp_path, "W3A16")
    model = tiny.load(tmp_path)
    report = gf.patch(model)
    assert "will unpack all its weights" in str(report)
    assert "weight_packed (torch.int32, [128, 12])" in str(report)
    assert all("in glu" in text for text in report.patched.values())
    assert_alike(results(model), results(tiny.load(tmp_path)))


def test_a_weight_that_is_read_directly_is_left_to_its_library(checkpoint):
    class Reader(nn.Module):
        def forward(self, x):
            return x @ self.layer.weight.T

    model = tiny.load(checkpoint("llama", "W4A16"))
    attention, reader = model.model.layers[1].self_attn, Reader()
    reader.layer, attention.o_proj = attention.o_proj, reader
    assert "reads its weight directly" in str(gf.patch(model))
    assert model(IDS).logits.isfinite().all()


@pytest.mark.parametrize("tokens", [1, 400])
def test_an_overflow_in_a_packed_projection_stays_one(checkpoint, torch_device, tokens):
    folder = checkpoint("llama", "W4A16")
    model = packed(folder)
    gf.patch(model)
    layer = model.model.layers[0].self_attn.q_proj.to(torch_device)
    weight = unpacked(folder, "W4A16").model.layers[0].self_attn.q_proj.weight
    x = torch.zeros(tokens, weight.shape[1])
    x[:, 3] = torch.inf
    wanted = (torch.inf * weight[:, 3].detach()).expand(tokens, -1)
    assert wanted.isneginf().any()
    torch.testing.assert_close(layer(x.to(torch_device)).cpu(), wanted, equal_nan=True)


def test_experts_that_the_checkpoint_leaves_plain(tmp_path):
    tiny.save_compressed(tiny.plain("qwen3_moe"), tmp_path, "W4A16", [r"re:.*layers\.0\..*"])
    model = packed(tmp_path)
    assert ["packed" in text for text in gf.patch(model).patched.values()] == [False, True]
    assert_alike(results(model), results(unpacked(tmp_path, "W4A16")))


def test_gatefuse_imports_neither_library():
    code = (
        "import sys, gatefuse.torch\n"
        "assert not {'transformers', 'compressed_tensors'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
