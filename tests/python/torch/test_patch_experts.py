"""patch on stacks of experts, and transformers' experts_implementation="gatefuse"."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_models import DECODER, Graphs, assert_alike, results, step, tiny
from torch import nn

import gatefuse.torch as gf
from processes import run_code

EXPERTS, HIDDEN, WIDTH, TOKENS = 4, 8, 12, 6


class Stacks(nn.Module):
    """Three stacks in no telling order. `other` is what an id that is no expert's gives."""

    def __init__(self, other="nothing"):
        super().__init__()
        self.q = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / 3)
        self.r, self.p = (nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / 3) for _ in range(2))
        self.other = other

    def expert(self, number, x):
        if 0 <= number < EXPERTS or (self.other == "wraps" and number < 0):
            return (F.silu(x @ self.p[number].T) * (x @ self.r[number].T)) @ self.q[number].T
        return x if self.other == "identity" and number > EXPERTS else 0 * x

    def forward(self, x, weights, index):
        rows = [
            sum(w * self.expert(int(number), row) for w, number in zip(*chosen, strict=True))
            for row, *chosen in zip(x, weights, index, strict=True)
        ]
        return torch.stack(rows).to(x.dtype)


class Sorted(Stacks):
    def forward(self, x, counts):
        parts = x.split(counts.tolist())
        return torch.cat([self.expert(number, part) for number, part in enumerate(parts)])


@pytest.mark.parametrize("other", ["nothing", "wraps"])
def test_every_kind_of_id(torch_device, other, calls):
    module = Stacks(other).to(torch_device)
    index = torch.tensor([[0, 1], [3, 3], [-1, 2], [4, 0], [9, -4], [-1, 5]])
    inputs = [
        x.to(torch_device) for x in (torch.randn(TOKENS, HIDDEN), torch.rand(TOKENS, 2), index)
    ]
    wanted = results(module, *inputs)
    assert gf.patch(module).patched == {"": "silu in moe_mlp, save='preact'"}
    calls.clear()
    assert_alike(results(module, *inputs), wanted)
    assert_alike(results(module, *inputs[:2], index=inputs[2].int()), wanted)
    assert_alike(results(module, *inputs[:2], inputs[2].short()), wanted)
    assert calls == ["moe_mlp"] * 2


def test_zero_experts_are_left_alone():
    with pytest.warns(UserWarning, match="it has 4 experts, but the id 5 adds something too"):
        gf.patch(Stacks("identity"))


def test_experts_that_cap_their_weights_are_left_alone():
    class Capped(Stacks):
        def forward(self, x, weights, index):
            return super().forward(x, weights.clamp(max=2), index)

    with pytest.warns(UserWarning, match="changes extreme weights"):
        gf.patch(Capped())


def test_experts_that_drop_tokens_are_left_alone():
    class Dropping(Stacks):
        def forward(self, x, weights, index):
            return super().forward(x, weights * (weights > 0.01), index)

    class Limited(Stacks):
        def forward(self, x, weights, index):
            kept = torch.zeros_like(weights)
            kept[torch.arange(len(x))[:500]] = 1
            return super().forward(x, weights * kept, index)

    for module in (Dropping(), Limited()):
        with pytest.warns(UserWarning, match="it drops tokens"):
            gf.patch(module)


def test_longcat_with_its_zero_experts():
    from transformers.models.longcat_flash.modeling_longcat_flash import LongcatFlashMoE

    sizes = dict(n_routed_experts=4, zero_expert_num=4, moe_topk=3, expert_ffn_hidden_size=WIDTH)
    module = LongcatFlashMoE(transformers.LongcatFlashConfig(hidden_size=HIDDEN, **sizes))
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    x = torch.randn(2, 20, HIDDEN)
    wanted, report = results(module, x), gf.patch(module)
    assert [*report.patched, *report.skipped] == ["experts"]
    assert_alike(results(module, x), wanted)


def test_rows_that_are_sorted(torch_device, calls):
    module = Sorted().to(torch_device)
    inputs = torch.randn(TOKENS, HIDDEN, device=torch_device), torch.tensor([2, 0, 3, 1])
    inputs = inputs[0], inputs[1].to(torch_device)
    wanted = results(module, *inputs)
    assert gf.patch(module).patched == {"": "silu in gated_mlp, save='preact'"}
    calls.clear()
    assert_alike(results(module, *inputs), wanted)
    assert len(calls) == 1


@pytest.mark.parametrize(("hidden", "width"), [(HIDDEN, WIDTH), (512, 320), (320, 320)])
def test_llama_4(torch_device, hidden, width, calls):
    from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

    sizes = dict(hidden_size=hidden, intermediate_size=width, num_local_experts=EXPERTS)
    module = Llama4TextExperts(transformers.Llama4TextConfig(**sizes)).to(torch_device)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=hidden**-0.5)
    x = torch.randn(EXPERTS * 3, hidden, device=torch_device)
    wanted = results(module, x)
    assert list(gf.patch(module).patched) == [""]
    calls.clear()
    assert_alike(results(module, x), wanted)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("family", "act"),
    [
        ("qwen3_moe", "silu"),
        ("gpt_oss", "clamped_silu"),
        ("mixtral", "silu"),
        ("llama4_text", "silu"),
    ],
)
def test_real_sizes_on_the_meta_device(family, act):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family)
        report = gf.patch(transformers.AutoModelForCausalLM.from_config(config))
    assert report.skipped == {}
    assert len(report.patched) >= config.num_hidden_layers
    assert {text.split()[0] for text in report.patched.values()} == {act}


def test_inkling_2_is_situ():
    modeling = pytest.importorskip("transformers.models.inkling2.modeling_inkling2")
    with torch.device("meta"):
        module = modeling.Inkling2Experts(transformers.AutoConfig.for_model("inkling2").text_config)
    assert str(gf.patch(module)) == "patched the model: situ in moe_mlp, save='preact'"


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda x: torch.empty(0), "its parameters are empty, as under ZeRO-3"),
        (lambda x: x.to(torch.float8_e4m3fn), "gate_up_proj is quantized, as torch.float8_e4m3fn"),
    ],
)
def test_experts_that_cannot_be_probed_are_in_the_report(spoil, reason):
    model = tiny("mixtral")
    for parameter in model.model.layers[0].mlp.experts.parameters():
        parameter.data = spoil(parameter.data)
    report = gf.patch(model)
    assert list(report.patched) == ["model.layers.1.mlp.experts"]
    assert report.skipped["model.layers.0.mlp.experts"].startswith(reason)


def test_ungated_experts(calls):
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

    sizes = dict(hidden_size=HIDDEN, moe_intermediate_size=WIDTH, n_routed_experts=EXPERTS)
    module = NemotronHExperts(transformers.NemotronHConfig(**sizes))
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    weights, index = torch.rand(TOKENS, EXPERTS).topk(2)
    inputs = torch.randn(TOKENS, HIDDEN), index, weights
    wanted = results(module, *inputs)
    with pytest.warns(UserWarning, match="only with ungated=True"):
        gf.patch(module)
    assert gf.patch(module, ungated=True).patched == {"": "relu2 in moe_mlp, save='preact'"}
    calls.clear()
    assert_alike(results(module, *inputs), wanted)
    assert calls == ["moe_mlp"]


def test_another_implementation_after_patch(calls, monkeypatch):
    from transformers.integrations.moe import ExpertsInterface, batched_mm_experts_forward

    doubled = {"doubled": lambda *arguments: 2 * batched_mm_experts_forward(*arguments)}
    monkeypatch.setattr(
        ExpertsInterface, "_global_mapping", ExpertsInterface._global_mapping | doubled
    )
    model, stock = tiny("mixtral"), tiny("mixtral")
    gf.patch(model)
    for name, count in (("batched_mm", 2), ("doubled", 0), ("eager", 2), ("grouped_mm", 2)):
        for each in (model, stock):
            each.set_experts_implementation(name)
        calls.clear()
        assert_alike(step(model), step(stock))
        assert len(calls) == count
    model.set_experts_implementation("doubled")
    with pytest.warns(UserWarning, match="its implementation 'doubled' does not give silu"):
        gf.patch(model)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_from_pretrained_with_the_switch(torch_device, family, calls, tmp_path):
    stock = tiny(family).eval()
    stock.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="gatefuse", attn_implementation="eager"
    ).to(torch_device)
    wanted, ids = step(stock.to(torch_device)), torch.tensor([[3, 4, 5]], device=torch_device)
    step(model)  # which probes
    for each in (model, copy.deepcopy(model)):
        calls.clear()
        assert_alike(step(each), wanted)
        assert calls == ["moe_mlp"] * 2
    assert b"gatefuse.torch" not in pickle.dumps(model.model.layers[0].mlp)
    options = dict(max_new_tokens=4, do_sample=False)
    assert torch.equal(model.generate(ids, **options), stock.generate(ids, **options))


def test_the_switch_follows_a_change(calls):
    model, stock = tiny("mixtral"), tiny("mixtral")
    model.set_experts_implementation("gatefuse")
    for act in (nn.SiLU(), nn.ReLU()):
        for each in (model, stock):
            each.model.layers[0].mlp.experts.act_fn = act
        assert_alike(step(model), step(stock))
    for each in (model, stock):
        each.model.layers[0].mlp.experts.act_fn = nn.Mish()
    with pytest.warns(UserWarning, match="MixtralExperts runs grouped_mm in place of gatefuse"):
        assert_alike(step(model), step(stock))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_patched_experts_compile_whole(family):
    block, x, graphs = tiny(family).model.layers[0].mlp, torch.randn(1, 5, 32), Graphs()
    wanted = results(block, x)
    gf.patch(block)
    torch.compiler.reset()
    assert_alike(results(torch.compile(block, fullgraph=True, backend=graphs), x), wanted)
    assert list(graphs) == [True]


def test_the_switch_when_the_first_call_is_compiled(monkeypatch):
    monkeypatch.setattr("gatefuse.torch._patch.interface._known", {})
    config = transformers.AutoConfig.for_model(
        "mixtral", **DECODER | dict(num_hidden_layers=5), num_local_experts=4
    )
    model, graphs = transformers.AutoModelForCausalLM.from_config(config), Graphs()
    blocks, x = [layer.mlp for layer in model.model.layers], torch.randn(1, 5, 32)
    wanted = [results(block, x) for block in blocks]
    model.set_experts_implementation("gatefuse")
    torch.compiler.reset()
    for block, each in zip(blocks, wanted, strict=True):
        block.compile(fullgraph=True, backend=graphs)
        assert_alike(results(block, x), each)
    assert list(graphs) in ([True], [True, True])


@pytest.mark.parametrize("first", ["", "import transformers.integrations.moe"])
def test_the_switch_is_there_in_either_order_of_imports(first):
    code = f"""{first}
import sys, gatefuse.torch
print("transformers" in sys.modules)
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
print("gatefuse" in ALL_EXPERTS_FUNCTIONS)
"""
    assert run_code(code).split() == [str(bool(first)), "True"]
