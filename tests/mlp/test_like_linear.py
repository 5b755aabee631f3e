"""A patched MLP behaves as its three nn.Linear do. The unpatched module is the oracle."""

import contextlib
import copy
import gc
import itertools
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gatefuse
import gatefuse.torch as gf
from gemm_checks import MODES, SAVES, Recorder, gemms_in, gradients_of


class Mlp(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(32, 48, bias), nn.Linear(32, 48, bias)
        self.down_proj, self.act_fn = nn.Linear(48, 32, bias), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def twins(device="cpu", bias=False, **options):
    """Patched, stock, and an input."""
    torch.manual_seed(0)
    stock = Mlp(bias).to(device)
    ours = copy.deepcopy(stock)
    gf.patch(ours, **options)
    return ours, stock, torch.randn(10, 32, device=device, requires_grad=True)


def experts(device="cpu"):
    torch.manual_seed(0)
    weights, index = torch.randn(10, 4, device=device).topk(2)
    shapes = (10, 32), (4, 96, 32), (4, 32, 48)
    return *(torch.randn(s, device=device, requires_grad=True) for s in shapes), index, weights


def checkpointed_step(module, x, **options):
    checkpoint(module, x, use_reentrant=False, **options).sum().backward()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("save", ["preact", "fp8", "input"])
def test_checkpointing_does_not_repeat_the_down_gemm(save, bias):
    ours, stock, x = twins(bias=bias, save=save)
    counts = [gemms_in(partial(checkpointed_step, module, x)) for module in (ours, stock)]
    assert counts == [11, 11]


def test_checkpointing_does_not_repeat_the_experts_down_gemms():
    inputs = experts()
    step = gemms_in(lambda: checkpoint(gf.moe_mlp, *inputs, use_reentrant=False).sum().backward())
    assert step == 4 * (2 + 1 + 4)


def test_compiled_checkpointing_does_not_repeat_the_down_gemm():
    ours, _, x = twins()
    torch.compiler.reset()
    compiled = torch.compile(
        partial(checkpoint, ours, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    compiled(x).sum().backward()
    assert gemms_in(lambda: compiled(x).sum().backward()) == 11


def test_a_compiled_layer_is_otherwise_one_operator_each_way():
    ours, _, x = twins()
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    compiled(x).sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
        compiled(x).sum().backward()
    names = [each.name for each in run.events() if each.name.startswith("gatefuse::")]
    assert names == ["gatefuse::mlp_forward", "gatefuse::mlp_backward"]


def test_a_plain_step_is_one_node_even_after_autograd_grad():
    ours, _, x = twins()
    torch.autograd.grad(ours(x).sum(), x)
    ours(x).sum().backward()
    y = ours(x)
    nodes = [node.name() for node, _ in y.grad_fn.next_functions if node is not None]
    assert nodes == ["torch::autograd::AccumulateGrad"] * 4


@pytest.mark.parametrize("followed", [False, True])
def test_a_policy_that_saves_gemms_repeats_none(followed):
    ours, stock, x = twins()
    saved = [torch.ops.aten.mm.default, *gf.gemm_operators()]
    contexts = partial(create_selective_checkpoint_contexts, saved)
    for module in (ours, stock):
        function = nn.Sequential(module, nn.Softplus()) if followed else module
        assert gemms_in(partial(checkpointed_step, function, x, context_fn=contexts)) == 9
    torch.testing.assert_close(ours.up_proj.weight.grad, stock.up_proj.weight.grad)


def weight_casts(function):
    with Recorder() as recorder:
        function()
    copies = [
        args[0]
        for each, args in recorder.calls
        if "_to_copy" in each.name() or "::to" in each.name()
    ]
    return sum(isinstance(x, nn.Parameter) for x in copies)


@pytest.mark.parametrize("grad", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cached", [True, False])
def test_autocast_casts_each_weight_once_in_a_region(torch_device, grad, cached):
    ours, _, x = twins(torch_device)

    def two_regions():
        for _ in range(2):
            with grad(), torch.autocast(torch_device, torch.bfloat16, cache_enabled=cached):
                for _ in range(16):
                    ours(x)

    if grad is torch.inference_mode:  # a mode then sees the layer's operator, and not inside it
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
        ) as run:
            two_regions()
        casts = sum(
            each.name == "aten::_to_copy" and 48 in each.input_shapes[0] for each in run.events()
        )
    else:
        casts = weight_casts(two_regions)
    assert casts == 2 * 3 * (1 if cached else 16)


def test_the_casts_end_with_their_region(torch_device):
    ours, stock, x = twins(torch_device)
    casts = []
    with torch.autocast(torch_device, torch.bfloat16), torch.no_grad(), Recorder() as recorder:
        ours(x)
        casts += [
            weakref.ref(w)
            for each, args in recorder.calls
            if each in gf.gemm_operators()
            for w in args[1:4]
        ]
        recorder.calls.clear()
        assert [cast() is not None for cast in casts] == [True] * 3
    gc.collect()
    assert [cast() for cast in casts] == [None] * 3

    for module in (ours, stock):
        module.down_proj.weight.data.mul_(2)  # which no version counts
    with torch.autocast(torch_device, torch.bfloat16):
        torch.testing.assert_close(ours(x), stock(x), rtol=0.02, atol=0.01)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_cached_casts_carry_the_gradients_of_every_call(torch_device, checkpointed):
    ours, stock, x = twins(torch_device, bias=True)

    def twice(module, x):
        call = partial(checkpoint, module, use_reentrant=False) if checkpointed else module
        with torch.autocast(torch_device, torch.bfloat16):
            with torch.no_grad():
                ours(x)
            return call(call(x))

    got, wanted = (gradients_of(module, x, partial(twice, module)) for module in (ours, stock))
    for each, reference in zip(got, wanted, strict=True):
        torch.testing.assert_close(
            each, reference, rtol=0, atol=0.03 * float(reference.abs().max())
        )


def kept_inputs(module, x):
    """The names of those that the backward pass holds."""
    given, kept = {"x": x, **dict(module.named_parameters())}, set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(x.data_ptr()), lambda x: x):
        module(x)
    return {name for name, each in given.items() if each.data_ptr() in kept}


def test_only_what_a_gradient_reads_is_kept():
    ours, stock, x = twins(bias=True)
    for trained in itertools.product((False, True), repeat=7):
        for module in (ours, stock):
            for each, needed in zip((x, *module.parameters()), trained, strict=True):
                each.requires_grad_(needed)
        assert kept_inputs(ours, x) == kept_inputs(stock, x), trained


@pytest.mark.parametrize("compiled", [False, True])
def test_frozen_weights_let_the_input_change_in_place(torch_device, compiled):
    ours, stock, x = twins(torch_device)

    def gradient(module):
        hidden = x * 1
        hidden += module(hidden)
        return torch.autograd.grad(hidden.square().sum(), x)

    torch.compiler.reset()
    ours.requires_grad_(False)
    got = gradient(torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours)
    torch.testing.assert_close(got, gradient(stock.requires_grad_(False)))


@pytest.mark.parametrize("how", ["grad", "backward"])
@pytest.mark.parametrize("asked", [(0,), (1,), (3,), (0, 2), (1, 2, 3), (0, 1, 2, 3)], ids=str)
def test_only_the_gradients_that_are_asked_for_are_computed(asked, how):
    ours, stock, x = twins()
    results = []
    for module in (ours, stock):
        loss, x.grad = module(x).square().sum(), None
        inputs, found = [(x, *module.parameters())[index] for index in asked], []
        if how == "grad":
            count = gemms_in(lambda: found.extend(torch.autograd.grad(loss, inputs)))  # noqa: B023
        else:
            count = gemms_in(partial(loss.backward, inputs=inputs))
        results.append((count, found or [each.grad for each in inputs]))
    torch.testing.assert_close(*results)


def flops_of(step):
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


@pytest.mark.parametrize("trained", [(0,), (1,), (3,), (2, 3), (0, 1, 2, 3), ()], ids=str)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_flops_are_counted(torch_device, trained, checkpointed):
    # The counter hooks every module, under which a patched one runs its own forward.
    ours, (_, stock, x) = gf.GatedMLP(32, 48, device=torch_device), twins(torch_device)

    def step(module):
        for index, each in enumerate((x, *module.parameters())):
            each.requires_grad_(index in trained)
        y = checkpoint(module, x, use_reentrant=False) if checkpointed else module(x)
        if trained:
            y.sum().backward()

    counts = [flops_of(partial(step, module)) for module in (ours, stock)]
    assert counts[0] == counts[1]
    assert counts[0] == 276_480 or checkpointed or len(trained) < 4


def test_flops_of_recomputation_experts_and_single_gemms(torch_device):
    ours, x = gf.GatedMLP(32, 48, save="input", device=torch_device), twins(torch_device)[2]
    gemm = 2 * 10 * 32 * 48
    assert flops_of(lambda: ours(x).sum().backward()) == 11 * gemm
    assert flops_of(lambda: gf.moe_mlp(*experts(torch_device)).sum().backward()) == 2 * 9 * gemm
    w = ours.up_proj.weight
    assert flops_of(lambda: gf.gated_linear(x, w, w, act="silu").sum().backward()) == 6 * gemm
    x = x.detach()
    with torch.inference_mode():
        assert flops_of(lambda: ours(x)) == 3 * gemm
        assert flops_of(lambda: gf.linear_act(x, w, act="silu")) == gemm
        assert flops_of(lambda: gf.linear_dact(x, w.T, x @ w.T, act="silu")) == 2 * gemm


@pytest.mark.parametrize("save", SAVES)
def test_the_experts_result_may_be_changed_in_place(torch_device, save):
    inputs = experts(torch_device)
    y = gf.moe_mlp(*inputs, save=save)
    assert not y._is_view()
    y += inputs[0]
    wanted = torch.autograd.grad((gf.moe_mlp(*inputs, save=save) + inputs[0]).sum(), inputs[:3])
    assert all(map(torch.equal, torch.autograd.grad(y.sum(), inputs[:3]), wanted))


@pytest.mark.parametrize("mode", MODES)
def test_a_negative_bit_view_keeps_its_sign(torch_device, mode):
    torch.manual_seed(0)
    x, *weights = (torch.randn(128, 128, device=torch_device).bfloat16() for _ in range(4))

    def results(weights):
        y = gf.gated_mlp(x.requires_grad_(), *weights, act="silu", **mode)
        return y, *torch.autograd.grad(y.sum(), x)

    assert all(map(torch.equal, results([torch._neg_view(-w) for w in weights]), results(weights)))


def test_a_default_device_vmap_and_subclasses_change_nothing(torch_device):
    class Marked(torch.Tensor):
        pass

    ours, stock, x = twins(torch_device)
    with torch.device("meta"):
        torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(gradients_of(ours, x, torch.vmap(ours)), gradients_of(stock, x))
    assert type(ours(x.as_subclass(Marked))) is Marked


def test_a_default_device_still_holds_for_other_code():
    ours, _, x = twins()
    seen = []
    ours.down_proj.register_forward_hook(lambda *_: seen.append(torch.empty(0).device.type))
    plain = twins()[0]
    with torch.device("meta"):
        ours(x)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            plain(x[:, :5])
        plain(x)
        assert torch.empty(0).is_meta
    assert seen == ["meta"]


def test_what_is_refused_is_never_silently_wrong():
    ours, _, x = twins()
    with pytest.raises(NotImplementedError, match=r"torch\.func\.grad"):
        torch.func.grad(lambda x: ours(x).sum())(x)
    ours = gf.GatedMLP(x.shape[-1], 8)  # a patched module runs its own forward for these
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(ours, (x,), (x,))
    ours.requires_grad_(False)
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward-mode"),
    ):
        ours(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))


def python_calls(function):
    """Inside our package."""
    package, calls = str(Path(gatefuse.__file__).parent), []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls.append(frame.f_code.co_name)

    function()
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("default_device", [False, True])
def test_python_stays_thin(torch_device, grad, default_device):
    ours, _, x = twins(torch_device, bias=True)
    inputs = experts(torch_device)
    mode = torch.device(torch_device) if default_device else contextlib.nullcontext()
    with torch.set_grad_enabled(grad), mode:
        assert 0 < len(python_calls(lambda: ours(x))) <= 30
        assert 0 < len(python_calls(lambda: gf.moe_mlp(*inputs))) <= 40
