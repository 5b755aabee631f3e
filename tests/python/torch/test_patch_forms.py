"""patch goes by what a module computes, whatever its parts are called."""

import collections
import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_models import Graphs, assert_alike, results, tiny
from torch import nn
from transformers.pytorch_utils import Conv1D

import gatefuse.torch as gf

HIDDEN, WIDTH = 8, 12


class Block(nn.Module):
    """`a` and `b` widen, `ab` does both, and `c` narrows."""

    def __init__(self, function, linear=nn.Linear):
        super().__init__()
        self.function = function
        self.c, self.b, self.a = linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH), linear(HIDDEN, WIDTH)
        self.ab = linear(HIDDEN, 2 * WIDTH)
        self.before, self.inside = nn.LayerNorm(HIDDEN), nn.RMSNorm(WIDTH)
        self.drop, self.idle = nn.Dropout(0.3), nn.Dropout(0.0)
        self.gamma = nn.Parameter(torch.randn(HIDDEN))
        self.cap, self.factors, self.again = 3.0, [0.5, 2.0], self.drop
        self.no, self.one, self.root = np.False_, np.int64(1), 1 / np.sqrt(2)
        self.log, self.generator = collections.deque(), random.Random(0)

    def forward(self, x):
        return self.function(self, x)


def swiglu(m, x):
    return F.silu(m.a(x)) * m.b(x)


def clamped(m, x):
    gate, up = m.a(x).clamp(max=m.cap), m.b(x).clamp(-m.cap, m.cap)
    return gate * torch.sigmoid(1.5 * gate) * (up + 0.25)


def situ(m, x):
    gate, up = m.a(x), m.b(x)
    return 4 * torch.tanh(gate * 0.25) * torch.sigmoid(gate) * 25 * torch.tanh(up / 25)


def by_a_view(m, x):
    batch, length, _ = x.shape
    both = m.ab(x).view(batch, length, 2, -1)
    return m.c(F.silu(both[..., 0, :]) * both[..., 1, :])


def in_float32(m, x):
    dtype = x.dtype
    return m.c((F.silu(m.a(x).float()) * m.b(x).float()).to(dtype))


def cast_back(m, x):
    dtype = x.dtype
    return m.c(swiglu(m, x.to(m.a.weight.dtype))).to(dtype)


def profiled(m, x):
    with torch.profiler.record_function("mlp"):
        return m.c(swiglu(m, x))


def flattened(m, x):
    rows = x.reshape(x.shape[0] * x.shape[1], x.size(-1))
    return m.c(swiglu(m, rows)).view(x.shape)


def halves(both, gate_first):
    half = both.shape[-1] // 2
    left, right = both[..., :half], both[..., half:]
    return F.gelu(left) * right if gate_first else left * F.gelu(right)


WHOLE, FRONT = "silu in gated_mlp", "silu in gated_linear"
FORMS = {
    "any names": (lambda m, x: m.c(swiglu(m, x)), WHOLE),
    "up first": (lambda m, x: m.c(m.a(x) * F.silu(m.b(x))), WHOLE),
    "written out": (
        lambda m, x: m.c((z := m.a(x)) / (1 + (-z).clamp(max=80).exp()) * m.b(x)),
        WHOLE,
    ),
    "in place": (lambda m, x: m.c(F.silu(m.a(x), inplace=True) * m.b(x)), WHOLE),
    "halves": (lambda m, x: m.c(halves(m.ab(x), True)), "gelu_erf in gated_mlp"),
    "swapped": (lambda m, x: m.c(halves(m.ab(x), False)), "gelu_erf in gated_mlp"),
    "pairs": (
        lambda m, x: m.c((z := m.ab(x))[..., ::2].relu() * z[..., 1::2]),
        "relu in gated_mlp",
    ),
    "F.glu": (lambda m, x: m.c(F.glu(m.ab(x))), "sigmoid in gated_mlp"),
    "a view": (by_a_view, WHOLE),
    "flattened": (flattened, WHOLE),
    "casts": (in_float32, WHOLE),
    "a cast after": (lambda m, x: m.c(swiglu(m, x)).float(), WHOLE),
    "clamped": (lambda m, x: m.c(clamped(m, x)), "clamped_silu in gated_mlp"),
    "clamped after a norm": (
        lambda m, x: m.c(clamped(m, m.before(x))),
        "clamped_silu in gated_mlp",
    ),
    "situ": (lambda m, x: m.c(situ(m, x)), "situ in gated_mlp"),
    "norm and residual": (lambda m, x: x + m.gamma * m.drop(m.c(swiglu(m, m.before(x)))), WHOLE),
    "one dropout twice": (lambda m, x: m.again(m.c(swiglu(m, m.drop(x)))), WHOLE),
    "NumPy's numbers": (
        lambda m, x: m.c(swiglu(m, x)) * (m.root if m.one == 1 and not m.no else 3),
        WHOLE,
    ),
    "profiled": (profiled, WHOLE),
    "einsum": (lambda m, x: m.c(torch.einsum("...i,...i->...i", F.silu(m.a(x)), m.b(x))), WHOLE),
    "a case for no rows": (lambda m, x: m.c(swiglu(m, x)) if x.numel() != 0 else x, WHOLE),
    "cast and cast back": (cast_back, WHOLE),
    "two results": (lambda m, x: (m.c(swiglu(m, x)), None), WHOLE),
    "idle dropout": (lambda m, x: m.c(m.idle(swiglu(m, x))), WHOLE),
    "dropout": (lambda m, x: m.c(m.drop(swiglu(m, x))), FRONT),
    "rare dropout": (lambda m, x: m.c(F.dropout(swiglu(m, x), 1e-7, m.training)), FRONT),
    "a norm inside": (lambda m, x: m.c(m.inside(swiglu(m, x))), FRONT),
    "a factor inside": (lambda m, x: m.c(swiglu(m, x) * 1.001), FRONT),
    "no down": (swiglu, FRONT),
    "factors": (
        lambda m, x: m.c(F.silu(m.a(x) * m.factors[0]) * m.b(x)) * m.factors[1],
        "silu in glu",
    ),
    "a far clamp": (lambda m, x: m.c(F.silu(m.a(x).clamp(max=5000)) * m.b(x)), "silu in glu"),
    "NaN removed": (lambda m, x: m.c(swiglu(m, x)).nan_to_num(), WHOLE),
    "two inputs": (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x.roll(1, 1))), "silu in glu"),
}


def assert_patched_alike(module, inputs, wanted_text, calls, **options):
    stock = copy.deepcopy(module)
    report = gf.patch(module, **options)
    assert [text.partition(",")[0] for text in report.patched.values()] == [wanted_text]
    assert report.skipped == {}
    for training in (True, False):
        calls.clear()
        assert_alike(*(results(each.train(training), *inputs) for each in (module, stock)))
        assert calls


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("save", ["preact", "input"])
def test_each_form(torch_device, form, save, calls):
    torch.manual_seed(0)
    function, text = FORMS[form]
    module, x = Block(function).to(torch_device), 5 * torch.randn(3, 5, HIDDEN, device=torch_device)
    assert_patched_alike(module, [x], text, calls, save=save)


def test_a_factor_from_numpy_breaks_no_graph():
    module, x = Block(lambda m, x: m.c(swiglu(m, x)) * m.root), torch.randn(5, HIDDEN)
    wanted = results(module, x)
    gf.patch(module)
    torch.compiler.reset()
    assert_alike(results(torch.compile(module, fullgraph=True, backend="eager"), x), wanted)


# A branch on one of NumPy's numbers breaks the graph unpatched too.
@pytest.mark.parametrize("form", [form for form in FORMS if form != "NumPy's numbers"])
def test_each_form_compiles_whole(form):
    module, x = Block(FORMS[form][0]).eval(), torch.randn(3, 5, HIDDEN)
    wanted, graphs = results(module, x), Graphs()
    gf.patch(module)
    torch.compiler.reset()
    module.compile(fullgraph=True, backend=graphs)
    assert_alike(results(module, x), wanted)
    assert list(graphs) == [True]


@pytest.mark.parametrize("form", ["casts", "a cast after", "norm and residual", "a norm inside"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_has_the_dtype_that_it_had(torch_device, form, weights, autocast):
    module = Block(FORMS[form][0]).eval()
    stock = copy.deepcopy(module).to(torch_device, weights)
    gf.patch(module)
    module.to(torch_device, weights)
    x = torch.randn(3, 5, HIDDEN).to(torch_device, weights)
    with torch.autocast(torch_device, torch.bfloat16, enabled=autocast):
        torch.testing.assert_close(module(x), stock(x), rtol=2**-6, atol=2**-6)


def conv1d(inputs, outputs):
    layer = Conv1D(outputs, inputs)
    nn.init.normal_(layer.weight, std=0.3), nn.init.normal_(layer.bias)
    return layer


def test_transposed_projections(torch_device, calls):
    module = Block(FORMS["any names"][0], conv1d).to(torch_device)
    assert_patched_alike(module, [torch.randn(5, HIDDEN, device=torch_device)], WHOLE, calls)


@pytest.mark.parametrize(
    ("name", "options", "text"),
    [
        ("timm.layers.GluMlp", {}, "sigmoid in gated_mlp"),
        ("timm.layers.SwiGLU", dict(norm_layer=nn.LayerNorm), FRONT),
        ("timm.layers.SwiGLUPacked", dict(drop=(0.0, 0.2)), WHOLE),
        ("diffusers.models.attention.FeedForward", {}, "gelu_erf in gated_mlp"),
    ],
)
def test_modules_of_other_libraries(name, options, text, calls):
    library, _, kind = name.rpartition(".")
    module = getattr(pytest.importorskip(library), kind)(8, 24, **options)
    assert_patched_alike(module, [torch.randn(2, 5, 8)], text, calls)


def test_a_sequence_with_nn_glu(calls):
    module = nn.Sequential(nn.Linear(8, 6), nn.GLU(), nn.Linear(3, 8))
    assert_patched_alike(module, [torch.randn(2, 5, 8)], "sigmoid in gated_mlp", calls)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions_around_the_activation(memory_format, calls):
    sana = pytest.importorskip("diffusers.models.transformers.sana_transformer")
    module, x = (
        sana.GLUMBConv(8, 8),
        torch.randn(2, 8, 5, 3).contiguous(memory_format=memory_format),
    )
    strides = module(x).stride()
    assert_patched_alike(module, [x], "silu in glu", calls)
    assert module(x).stride() == strides


def ungated(act):
    return nn.Sequential(nn.Linear(HIDDEN, WIDTH), act, nn.Linear(WIDTH, HIDDEN))


@pytest.mark.parametrize(
    ("name", "act"),
    [
        ("gelu", "gelu_erf"),
        ("gelu_new", "gelu_tanh"),
        ("quick_gelu", "gelu_quick"),
        ("relu2", "relu2"),
    ],
)
def test_ungated_only_when_asked(torch_device, name, act, calls):
    module = ungated(transformers.activations.ACT2FN[name]).to(torch_device)
    with pytest.warns(UserWarning, match="only with ungated=True"):
        gf.patch(module)
    assert type(module) is nn.Sequential
    x = 3 * torch.randn(5, HIDDEN, device=torch_device)
    assert_patched_alike(module, [x], f"{act} in an ungated MLP", calls, ungated=True)


def test_ungated_is_a_truth_value():
    with pytest.raises(TypeError, match="ungated is 'no'"):
        gf.patch(ungated(nn.ReLU()), ungated="no")


def test_a_list_of_experts(calls):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(HIDDEN, 3)
            self.experts = nn.ModuleList(Block(FORMS["any names"][0]) for _ in range(3))

        def forward(self, x):
            chosen, y = self.router(x).argmax(-1), torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                y[chosen == number] = expert(x[chosen == number])
            return y

    module, x = Mixture(), torch.randn(2, HIDDEN)  # so that one expert gets no token
    wanted = results(module, x)
    assert str(gf.patch(module)) == "patched experts.0 and 2 more: silu in gated_mlp, save='preact'"
    calls.clear()
    assert_alike(results(module, x), wanted)
    assert calls == ["gated_mlp"] * 3


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


def in_float16_only(m, x):
    y = m.c(swiglu(m, x))
    return y.clamp(-6e4, 6e4) if y.dtype == torch.float16 else y


def without_autocast(device, m, x):
    with torch.autocast(device, enabled=False):
        return m.c(swiglu(m, x.to(m.a.weight.dtype)))


OUTSIDE = torch.ones(HIDDEN)
TRAPS = {
    "size": lambda m, x: m.c(swiglu(m, x)) * (2 if x.shape[0] > 1000 else 1),
    "values of a tensor": lambda m, x: m.c(swiglu(m, x)) * (2 if len(x) > 1000 else 1),
    "depends on the values": lambda m, x: m.c(swiglu(m, x)) * (2 if x.max() > 1e9 else 1),
    "device": lambda m, x: m.c(swiglu(m, x)) * (2 if x.device.type == "cuda" else 1),
    "through is_cuda": lambda m, x: m.c(swiglu(m, x)) * (2 if x.is_cuda else 1),
    "x in torch.float16": in_float16_only,
    "under autocast to": lambda m, x: without_autocast("cpu", m, x),
    "under autocast, its": lambda m, x: without_autocast("cuda", m, x),
    "no_grad": lambda m, x: m.c(swiglu(m, x)) * (1 if torch.is_grad_enabled() else 2),
    "the size": lambda m, x: torch.cat([m.c(swiglu(m, each)) for each in x.split(128, 1)], 1),
    "size of": lambda m, x: torch.cat(
        [m.c(swiglu(m, x[:, at : at + 128])) for at in range(0, x.shape[1], 128)], 1
    ),
    "of its input": lambda m, x: m.c(swiglu(m, x)) * (2 if int(x.shape[1]) > 64 else 1),
    "log.append": lambda m, x: m.log.append(x) or m.c(swiglu(m, x)),
    "generator.random": lambda m, x: m.c(swiglu(m, x)) * (m.generator.random() < 2),
    "gradient of its own": lambda m, x: Doubles.apply(m.c(swiglu(m, x))),
    "other gradients": lambda m, x: m.c(Doubles.apply(swiglu(m, x))),
    "NaN": lambda m, x: m.c(swiglu(m, x).nan_to_num()),
    "not the module's": lambda m, x: m.c(swiglu(m, x)) * OUTSIDE,
    "changes its input": lambda m, x: m.c(swiglu(m, x.mul_(2))),
    "outside PyTorch": lambda m, x: m.c(swiglu(m, x)) * (2 if random.random() < 1e-9 else 1),
    "random numbers": lambda m, x: m.c(swiglu(m, x)) * (2 if np.random.rand() < 1e-9 else 1),
    "on the size": lambda m, x: m.c(swiglu(m, x)) * math.sqrt(x.shape[1]),
}


@pytest.mark.parametrize("reason", TRAPS)
def test_a_forward_that_a_recording_would_falsify_is_left_alone(reason):
    module = Block(TRAPS[reason])
    states = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()
    with pytest.warns(UserWarning, match=f"skipped the model: .*{reason}"):
        gf.patch(module)
    assert random.getstate() == states[0]
    np.testing.assert_equal(np.random.get_state()[1:3], states[1])
    assert torch.equal(torch.get_rng_state(), states[2])
    assert (list(module.log), module.generator.random()) == ([], random.Random(0).random())


def test_each_rank_keeps_its_meaning(calls):
    module = Block(lambda m, x: m.c(swiglu(m, x)) * (2 if x.ndim == 4 else 1))
    stock = copy.deepcopy(module)
    gf.patch(module)
    calls.clear()
    for rank in range(1, 8):
        x = torch.randn(*[2] * (rank - 1), HIDDEN)
        assert_alike(results(module, x), results(stock, x))
    assert len(calls) == 6


def test_a_second_argument_of_another_kind(calls):
    class Masked(Block):
        def forward(self, x, mask):
            mask = mask[..., None] if mask.ndim < x.ndim else mask
            return self.c(swiglu(self, x)) * (~mask if mask.dtype == torch.bool else mask)

    module, x = Masked(None), torch.randn(2, HIDDEN, HIDDEN)
    stock = copy.deepcopy(module)
    gf.patch(module)
    calls.clear()
    for mask in (x + 1, x > 0, x[0, :2]):
        assert_alike(results(module, x, mask), results(stock, x, mask))
    assert len(calls) == 1


class Scaled(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(x) for x in nn.Linear(inputs, outputs).parameters())
        self.factor = 1.0

    def forward(self, x):
        return F.linear(x, self.weight * self.factor, self.bias)


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base, self.factor = nn.Linear(inputs, outputs), 1.0
        self.narrow, self.widen = nn.Linear(inputs, 2), nn.Linear(2, outputs)

    def forward(self, x):
        return self.base(x) + self.factor * self.widen(self.narrow(x))


@pytest.mark.parametrize("linear", [Scaled, Adapted])
def test_a_projection_with_settings_runs_its_own_forward(linear, calls):
    module, x = Block(FORMS["any names"][0], linear), torch.randn(5, HIDDEN)
    assert_patched_alike(module, [x], "silu in glu", calls)
    module.b.factor = 0.5
    got = results(module, x)
    gf.unpatch(module)
    assert_alike(got, results(module, x))


LOOKALIKES = {
    "a clamp": lambda m, x: F.linear(x, m.weight, m.bias).clamp(-8, 8),
    "signs in evaluation": lambda m, x: F.linear(
        x, m.weight if m.training else m.weight.sign(), m.bias
    ),
    "a frozen weight": lambda m, x: F.linear(x, m.weight.detach(), m.bias),
    "a scaled gradient": lambda m, x: F.linear(x / 4 + (0.75 * x).detach(), m.weight, m.bias),
    "float32 results": lambda m, x: F.linear(x.float(), m.weight.float(), m.bias.float()),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_projection_that_is_only_nearly_linear_runs_its_own_forward(name, calls):
    linear = type("Lookalike", (Scaled,), dict(forward=LOOKALIKES[name]))
    module = Block(FORMS["any names"][0], linear).eval()
    module.to(torch.bfloat16 if name == "float32 results" else torch.float32)
    x = 20 * torch.randn(5, HIDDEN).to(module.gamma.dtype)
    stock = copy.deepcopy(module)
    assert "silu in glu" in gf.patch(module).patched[""]
    calls.clear()
    torch.testing.assert_close(results(module, x), results(stock, x))
    assert calls == ["glu"]


@pytest.mark.parametrize("save", ["preact", "input"])
@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_projections_buffers_are_updated_once_and_never_by_the_probe(wrap, save):
    def build():
        torch.manual_seed(0)
        module = Block(FORMS["any names"][0])
        wrap(module.c)
        return module

    module, stock, x = build(), build(), torch.randn(9, HIDDEN)
    assert ("keeps its activations" in gf.patch(module, save=save).patched[""]) == (save == "input")
    torch.testing.assert_close(module.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_alike(results(module, x), results(stock, x))
    torch.testing.assert_close(module.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("error", [TypeError, ValueError])
@pytest.mark.parametrize("part", ["a", "c", "inside"])
def test_the_error_of_a_hook_is_not_taken_for_a_refusal(part, error):
    module, seen = Block(lambda m, x: m.c(m.inside(swiglu(m, x)))), []
    gf.patch(module)

    def fail_once(*_):
        seen.append(part)
        if len(seen) == 1:
            raise error("from the hook")

    getattr(module, part).register_forward_hook(fail_once)
    with pytest.raises(error, match="from the hook"):
        module(torch.randn(9, HIDDEN))
    assert seen == [part]


def test_an_activation_keeps_the_order_of_its_inputs_strides():
    module, x = nn.GLU(), torch.randn(2, 5, 24).transpose(0, 1)
    wanted = module(x)
    assert list(gf.patch(module).patched) == [""]
    torch.testing.assert_close(module(x), wanted, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_another_default_dtype(dtype):
    model = nn.ModuleList([tiny("llama"), tiny("mixtral")])
    torch.set_default_dtype(dtype)
    try:
        assert len(gf.patch(model).patched) == 4
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_mlp_that_holds_another_is_in_the_report():
    module = Block(FORMS["any names"][0])
    module.other = Block(FORMS["any names"][0])
    report = gf.patch(module)
    assert (list(report.patched), list(report.skipped)) == (["other"], [""])


def test_projections_that_are_too_large_for_a_probe():
    with torch.device("meta"):
        module = Block(FORMS["any names"][0], lambda *sizes: nn.Linear(*(n << 20 for n in sizes)))
    with pytest.warns(UserWarning, match="is too large for a probe"):
        gf.patch(module)


def test_odd_neighbours_raise_nothing():
    quantized = Scaled(4, 4)
    quantized.weight = nn.Parameter(torch.zeros(4, 4, dtype=torch.int8), requires_grad=False)
    model = nn.Sequential(Block(FORMS["any names"][0]), nn.LazyLinear(4), quantized)
    assert list(gf.patch(model).patched) == ["0"]


def test_running_statistics_are_updated_once_and_never_by_the_probe():
    module = Block(lambda m, x: m.c(m.inside(swiglu(m, x))))
    module.inside = nn.BatchNorm1d(WIDTH)
    stock, x = copy.deepcopy(module), torch.randn(9, HIDDEN)
    assert "keeps its activations" in str(gf.patch(module, save="input"))
    assert_alike(results(module, x), results(stock, x))
    torch.testing.assert_close(module.state_dict(), stock.state_dict())


def test_no_hook_or_mode_sees_the_probe():
    seen, model = [], tiny("mixtral")
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: seen.append("hook")),
        torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append("saved") or x, lambda x: x),
        torch.autocast("cpu"),
        torch.utils.flop_counter.FlopCounterMode(display=False) as counter,
    ):
        assert len(gf.patch(model).patched) == 2
    assert (seen, counter.get_total_flops()) == ([], 0)


def test_granite_4_is_in_the_report():
    config = transformers.GraniteMoeHybridConfig(hidden_size=128, shared_intermediate_size=48)
    from transformers.models.granitemoehybrid.modeling_granitemoehybrid import GraniteMoeHybridMLP

    assert gf.patch(GraniteMoeHybridMLP(config)).patched == {"": f"{WHOLE}, save='preact'"}
