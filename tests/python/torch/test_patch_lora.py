"""Patched models with PEFT's adapters and bitsandbytes' weights, against the same unpatched."""

import copy
import functools

import pytest
import torch
import transformers
from tiny_models import Graphs, assert_alike, results, step, tiny
from torch import nn

import gatefuse.torch as gf
from gemm_checks import assert_near, exact
from processes import run_code

peft = pytest.importorskip("peft")

ALL = ["gate_proj", "up_proj", "down_proj"]


def config(targets=ALL, **options):
    return peft.LoraConfig(target_modules=targets, **dict(init_lora_weights=False) | options)


def with_lora(model, *arguments, **options):
    torch.manual_seed(2)
    return peft.get_peft_model(model, config(*arguments, **options)).train()


def twins(**options):
    """A patched MLP with adapters, an unpatched one, and an input."""
    mlp = tiny("llama").model.layers[0].mlp
    peft.inject_adapter_in_model(config(**options), mlp)
    patched = copy.deepcopy(mlp)
    gf.patch(patched)
    return patched, mlp, torch.randn(2, 5, 32)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:`lora_bias=True`")
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("llama", ALL, dict(lora_dropout=0.2, lora_bias=True, bias="all")),
        ("llama", ALL, dict(rank_pattern=dict(up_proj=3), alpha_pattern=dict(down_proj=5))),
        ("qwen3", ["down_proj"], dict(use_rslora=True)),
        ("gemma", ["gate_proj"], dict(lora_dropout=1.0)),
        ("phi3", ["gate_up_proj", "down_proj"], dict(lora_dropout=0.1)),
        ("t5", ["wi_0", "wi_1", "wo"], dict(lora_dropout=0.1)),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(x),
)
def test_values_and_gradients(torch_device, family, targets, options, patch_first, calls):
    wanted = step(with_lora(tiny(family, torch_device), targets, **options))
    model = tiny(family, torch_device)
    if patch_first:
        gf.patch(model)
    model = with_lora(model, targets, **options)
    if not patch_first:
        assert all("with LoRA of rank" in text for text in gf.patch(model).patched.values())
    calls.clear()
    assert_alike(step(model), wanted)
    assert calls == ["gated_linear" if family == "t5" else "gated_mlp"] * 2


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_transposed_and_ungated(calls):
    torch.manual_seed(0)
    sizes = dict(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    gf.patch(patched := copy.deepcopy(model), ungated=True)
    wanted, got = (
        step(with_lora(x, ["c_fc", "c_proj"], lora_dropout=0.1)) for x in (model, patched)
    )
    assert_alike(got, wanted)
    assert calls[-1:] == ["gated_mlp"]


@pytest.mark.parametrize("save", ["preact", "input"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(torch_device, reentrant, save, calls):
    model = with_lora(tiny("llama", torch_device), lora_dropout=0.2)
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    model.enable_input_require_grads()
    wanted = step(model)
    gf.patch(model, save=save)
    calls.clear()
    assert_alike(step(model), wanted)
    assert set(calls) == {"gated_mlp"}


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_a_16_bit_base(torch_device, autocast, calls):
    patched, stock, x = (each.to(torch_device, torch.bfloat16) for each in twins())
    for name, parameter in patched.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.float()
    calls.clear()
    with torch.autocast(torch_device, torch.bfloat16, enabled=autocast):
        y = patched(x)
    wanted = stock.double()(x.double())
    assert (y.dtype, calls) == (torch.bfloat16, ["gated_mlp"])
    assert_near(y, exact(wanted), 8)
    y.sum().backward()
    wanted.sum().backward()
    for ours, theirs in zip(patched.parameters(), stock.parameters(), strict=True):
        if theirs.requires_grad:
            assert ours.grad.dtype == torch.float32
            assert_near(ours.grad.bfloat16(), exact(theirs.grad), 12)


def test_each_call_reads_the_adapters_state(calls):
    sizes = dict(hidden_size=1, intermediate_size=1, num_attention_heads=1)
    mlp = transformers.models.llama.modeling_llama.LlamaMLP(transformers.LlamaConfig(**sizes))
    peft.inject_adapter_in_model(config(["up_proj"], r=1, lora_alpha=1), mlp)
    for name, parameter in mlp.named_parameters():
        parameter.data.fill_(2 if name == "up_proj.base_layer.weight" else 1)
    gf.patch(mlp)
    calls.clear()
    layer, found = mlp.up_proj, []
    for changes in (
        [],
        [layer.merge],
        [lambda: layer.enable_adapters(False)],
        [lambda: layer.enable_adapters(True), lambda: layer.lora_B.default.weight.data.fill_(2)],
    ):
        for change in changes:
            change()
        found.append(mlp(torch.ones(1, 1)).item())
    assert found == pytest.approx([2.1931758, 2.1931758, 1.4621172, 2.9242343])
    assert calls == ["gated_mlp", "gated_mlp", "glu", "gated_mlp"]  # PEFT unmerges in the third


def second_adapter(mlp, active):
    torch.manual_seed(3)
    peft.inject_adapter_in_model(config(["up_proj"]), mlp, "second")
    for name in ALL:
        getattr(mlp, name).set_adapter(active)


def doubled(module):
    module.forward = lambda x, own=module.forward: 2 * own(x)


CHANGES = {
    "scaling": (lambda mlp: mlp.up_proj.scale_layer(0.3), "gated_mlp"),
    "evaluation": (lambda mlp: mlp.up_proj.lora_dropout.eval(), "gated_mlp"),
    "chance": (lambda mlp: setattr(mlp.up_proj.lora_dropout.default, "p", 0.6), "gated_mlp"),
    "switched": (lambda mlp: second_adapter(mlp, "second"), "gated_mlp"),
    "both": (lambda mlp: second_adapter(mlp, ["default", "second"]), "glu"),
    "deleted": (lambda mlp: mlp.up_proj.lora_A.pop("default"), "gated_mlp"),
    "dropout": (lambda mlp: mlp.up_proj.lora_dropout.update(dict(default=nn.Tanh())), "glu"),
    "hook": (lambda mlp: mlp.up_proj.lora_B.default.register_forward_hook(lambda *x: -x[2]), "glu"),
    "base": (lambda mlp: doubled(mlp.up_proj.base_layer), "glu"),
    "part": (lambda mlp: doubled(mlp.down_proj.lora_A.default), "glu"),
    "layer": (lambda mlp: doubled(mlp.gate_proj), "glu"),
}


@pytest.mark.filterwarnings("ignore:Already found")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patching(name, calls):
    *mlps, x = twins(lora_dropout=0.2)
    change, call = CHANGES[name]
    for mlp in mlps:
        change(mlp)
    calls.clear()
    assert_alike(*(results(mlp, x) for mlp in mlps))
    assert calls == [call]


@pytest.mark.parametrize("kind", [peft.tuners.lora.Linear, nn.Dropout, nn.Linear])
def test_a_new_forward_for_a_class(kind, monkeypatch):
    *mlps, x = twins(lora_dropout=0.2)
    own = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(own)(lambda *x: 2 * own(*x)))
    assert_alike(*(results(mlp, x) for mlp in mlps))


def test_a_variant_keeps_pefts_forward_and_the_report_says_why(calls):
    model = with_lora(tiny("llama"), use_dora=True)
    wanted = step(model)
    assert "silu in glu, since an adapter is a DoraLinearVariant" in str(gf.patch(model))
    calls.clear()
    assert_alike(step(model), wanted)
    assert calls == ["glu"] * 2
    model = with_lora(tiny("llama"))
    model.add_adapter("second", config())
    model.base_model.set_adapter(["default", "second"])
    assert "since a projection has several active adapters" in str(gf.patch(model))


def test_an_adapter_that_does_not_fit_is_named():
    patched, _, x = twins()
    patched.up_proj.lora_B.default.weight = nn.Parameter(torch.zeros(47, 8))
    with pytest.raises(RuntimeError, match=r"'default' has lora_A \[8, 32\] and lora_B \[47, 8\]"):
        patched(x)


@torch.no_grad()
def test_a_batch_of_mixed_adapters(calls):
    model = with_lora(tiny("llama")).eval()
    model.add_adapter("second", config())
    inputs = dict(
        input_ids=torch.randint(64, (3, 5)), adapter_names=["second", "__base__", "default"]
    )
    wanted = model.eval()(**inputs).logits
    gf.patch(model)
    calls.clear()
    assert_alike([model(**inputs).logits], [wanted])
    assert calls == ["glu"] * 2


@pytest.mark.parametrize("patch_first", [False, True])
def test_adapters_on_stacked_experts(patch_first, calls):
    options = dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    wanted, model = step(with_lora(tiny("qwen3_moe"), [], **options)), tiny("qwen3_moe")
    if patch_first:
        gf.patch(model)
    model = with_lora(model, [], **options)
    if not patch_first:
        report = gf.patch(model)
        assert "PEFT adds its adapters to the stacked weights" in str(report)
        assert report.skipped == {}
    calls.clear()
    assert_alike(step(model), wanted)
    assert calls == ["moe_mlp"] * 2


@pytest.mark.parametrize(
    ("rank", "call", "text"),
    [
        (4096, "gated_mlp", "with LoRA of rank 4096"),
        (4097, "glu", "in glu, since an adapter has a rank over 4096"),
    ],
)
def test_ranks_at_and_past_the_limit(rank, call, text, calls):
    mlp = tiny("llama").model.layers[0].mlp
    peft.inject_adapter_in_model(config(["up_proj"], r=rank), mlp)
    x = torch.randn(3, mlp.gate_proj.in_features)
    wanted = results(mlp, x)
    assert text in str(gf.patch(mlp))
    calls.clear()
    assert_alike(results(mlp, x), wanted)
    assert calls == [call]


def test_it_compiles_whole_and_follows_changes():
    patched, stock, x = twins(lora_dropout=0.2)
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend=(graphs := Graphs()))
    for change in (lambda _: None, CHANGES["scaling"][0], CHANGES["evaluation"][0]):
        change(patched), change(stock)
        assert_alike(results(compiled, x), results(stock, x))
    assert graphs == [True] * 3


def test_under_inductor(torch_device):
    patched, stock, x = (each.to(torch_device) for each in twins())
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True)
    assert_alike(results(compiled, x), results(stock, x))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
        results(compiled, x)
    assert {"gatefuse::mlp_forward", "gatefuse::mlp_backward"} <= {x.name for x in run.events()}


def test_saved_adapters_load_without_gatefuse(tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path / "base")
    gf.patch(model := with_lora(model))
    model.save_pretrained(tmp_path / "adapter")
    torch.save(model(input_ids=torch.arange(9)[None]).logits.detach(), tmp_path / "logits.pt")
    code = f"""
        import sys, peft, torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("{tmp_path}/base")
        model = peft.PeftModel.from_pretrained(model, "{tmp_path}/adapter")
        logits = model(input_ids=torch.arange(9)[None]).logits
        torch.testing.assert_close(logits, torch.load("{tmp_path}/logits.pt"), rtol=0, atol=1e-3)
        print("gatefuse" in sys.modules)
    """
    assert run_code(code) == "False"


def in_four_bits(folder, device, dtype=torch.float32, **options):
    pytest.importorskip("bitsandbytes")
    tiny("llama").save_pretrained(folder)
    options = {f"bnb_4bit_{name}": value for name, value in options.items()}
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    # On a GPU, transformers would otherwise download kernels.
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, dtype=dtype, device_map=device, use_kernels=False
    )


@pytest.fixture
def many_tokens(monkeypatch):
    """On a GPU, the few tokens of these tests would go to bitsandbytes' own kernel."""
    monkeypatch.setattr("gatefuse.torch._patch.projections._FEW_TOKENS", 0)


@pytest.mark.usefixtures("many_tokens")
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(("kind", "nested"), [("nf4", False), ("nf4", True), ("fp4", True)])
def test_qlora(torch_device, kind, nested, checkpointed, tmp_path, calls):
    model = in_four_bits(tmp_path, torch_device, quant_type=kind, use_double_quant=nested)
    model = peft.prepare_model_for_kbit_training(model, checkpointed, dict(use_reentrant=False))
    model = with_lora(model, ["gate_proj", "down_proj"], lora_dropout=0.1)
    wanted = step(model)
    assert f"with LoRA of rank 8, on packed {kind.upper()} weights" in str(gf.patch(model))
    calls.clear()
    assert_alike(step(model), wanted)
    assert set(calls) == {"gated_mlp"}


@pytest.mark.usefixtures("many_tokens")
@pytest.mark.parametrize("autocast", [False, True])
def test_qlora_computes_in_its_own_dtype(torch_device, autocast, tmp_path, calls):
    model = with_lora(in_four_bits(tmp_path, torch_device, compute_dtype=torch.bfloat16))
    mlp, x = model.base_model.model.model.layers[0].mlp, torch.randn(9, 32, device=torch_device)
    with torch.autocast(torch_device, torch.bfloat16, enabled=autocast):
        wanted = results(mlp, x)
        gf.patch(model)
        calls.clear()
        got = results(mlp, x)
    assert calls == ["gated_mlp"]
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.dtype == theirs.dtype == torch.float32
        assert_near(ours.bfloat16(), exact(theirs), 16)  # both have rounded


@pytest.mark.usefixtures("many_tokens")
def test_qlora_compiles_whole(torch_device, tmp_path):
    model = with_lora(in_four_bits(tmp_path, torch_device, quant_type="nf4", use_double_quant=True))
    mlp, x = model.base_model.model.model.layers[0].mlp, torch.randn(9, 32, device=torch_device)
    wanted = results(mlp, x)
    gf.patch(model)
    torch.compiler.reset()
    assert_alike(
        results(torch.compile(mlp, fullgraph=True, backend=(graphs := Graphs())), x), wanted
    )
    assert graphs == [True]


def test_a_4_bit_model_generates(torch_device, tmp_path):
    model = in_four_bits(tmp_path, torch_device, quant_type="nf4")
    # On some CPUs bitsandbytes would repack the weights, which fails for rows as short as these.
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    ids = torch.randint(3, 64, (1, 5), device=torch_device)
    wanted = model.generate(ids, max_new_tokens=5, do_sample=False)
    gf.patch(model)
    assert torch.equal(model.generate(ids, max_new_tokens=5, do_sample=False), wanted)
