"""The differentiable layers and the modules, against float64 autograd."""

import copy
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import gatefuse.torch as gf
from cases import MODEL_ACTIVATIONS
from gemm_checks import (
    DECODE,
    FP8_ROUNDING,
    MODES,
    PATHS,
    SAVES,
    UNFUSED,
    Maker,
    assert_fake_rules_hold,
    assert_near,
    exact,
    formula,
    gemms_in,
    gradients_of,
    leaves,
    pack,
    require,
    saved_bytes,
)


def operands(make, tokens=(3, 50), depth=64, width=136, outputs=72):
    """Gate and up are exact, so a reference need not round them."""
    first = make.integers(*tokens, depth), make.weights(width, depth), make.weights(width, depth)
    return (
        *first,
        make.normal(outputs, width, sigma=0.1),
        make.weights(width),
        make.weights(width),
        make.normal(outputs),
    )


def reference(act, x, w_gate, w_up, w_down, gate_bias, up_bias, down_bias):
    return formula(act, x @ w_gate.T + gate_bias, x @ w_up.T + up_bias) @ w_down.T + down_bias


def run(act, x, w_gate, w_up, w_down, gate_bias, up_bias, down_bias, layout=None, **options):
    weights, bias = (w_gate, w_up), (gate_bias, up_bias)
    if layout is not None:
        weights, bias = (pack(*weights, layout, -2), None), pack(*bias, layout, -1)
    return gf.gated_mlp(
        x, *weights, w_down, act=act, layout=layout, bias=bias, down_bias=down_bias, **options
    )


def check(make, tensors, act="silu", roundings=(3, 6), **options):
    """`roundings` is for the result and for the gradients."""
    ours, theirs = leaves(*tensors)
    y, wanted = run(act, *ours, **options), reference(act, *theirs)
    dy = make.normal(*y.shape)
    y.backward(dy)
    wanted.backward(exact(dy))
    assert_near(y, wanted.detach(), roundings[0])
    for got, each in zip(ours, theirs, strict=True):
        assert_near(got.grad, each.grad, roundings[1])
    with torch.no_grad():
        inferred = run(act, *ours, **options)
    assert_near(inferred, wanted.detach(), roundings[0])
    # A few tokens are decoded, which adds up the same terms in another order.
    decodes = y.shape[:-1].numel() <= 16 and "path" not in options and y.is_cpu
    assert decodes or torch.equal(inferred, y)


# One rounding to E4M3 is as large as this many to BF16.


@pytest.mark.parametrize("layout", [None, "halves", "swapped", "pairs"])
@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("path", PATHS)
def test_every_path_save_and_layout(torch_device, path, save, layout):
    require(path, torch_device)
    make, roundings = Maker(torch_device), (3, 2 * FP8_ROUNDING if save == "fp8" else 6)
    chunks = dict(chunk_tokens=64) if save == "input" else {}
    check(make, operands(make), roundings=roundings, layout=layout, save=save, path=path, **chunks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("act", MODEL_ACTIVATIONS)
def test_every_activation(torch_device, act, dtype):
    make = Maker(torch_device, dtype)
    check(make, operands(make), act)


@pytest.mark.parametrize("save", ["preact", "input"])
@pytest.mark.parametrize(
    "shape", [((), 5, 3, 2), ((0,), 8, 8, 8), ((1,), 64, 64, 64), ((7, 1), 33, 17, 9)], ids=str
)
def test_any_shape(torch_device, shape, save):
    make = Maker(torch_device, torch.float32)
    check(make, operands(make, *shape), save=save)


def test_tensors_that_start_between_two_elements():
    def misaligned(x):
        memory = bytearray(b"x" + x.numpy().tobytes())
        return torch.frombuffer(memory, dtype=x.dtype, offset=1).view(x.shape)

    tensors = operands(Maker("cpu", torch.float32))
    assert torch.equal(run("silu", *map(misaligned, tensors)), run("silu", *tensors))


def test_the_decoding_kernel_trains_too(torch_device):
    require(DECODE, torch_device)
    make = Maker(torch_device)
    check(make, operands(make, (9,)), path=DECODE)


def test_many_chunks_lose_no_accuracy(torch_device):
    make = Maker(torch_device)
    ours, theirs = leaves(*operands(make, (1200,), 8, 16, 8))
    run("silu", *ours, save="input", chunk_tokens=2).sum().backward()
    reference("silu", *theirs).sum().backward()
    assert_near(ours[3].grad, theirs[3].grad, 2)


@pytest.mark.parametrize("layout", [None, "halves", "pairs"])
@pytest.mark.parametrize("tokens", [(2, 100), (256,), (0,)], ids=str)
@pytest.mark.parametrize("path", [UNFUSED, "fused"])
def test_fp8_training(torch_device, path, tokens, layout):
    require(path, torch_device, fp8=True)
    make = Maker(torch_device)
    tensors = operands(make, tokens, 256, 384, 128)
    check(
        make,
        tensors,
        roundings=(3 * FP8_ROUNDING, 4 * FP8_ROUNDING),
        fp8=True,
        path=path,
        layout=layout,
    )


@pytest.mark.parametrize("mode", MODES)
def test_fp8_and_chunks_are_exact_where_nothing_rounds(torch_device, mode):
    """The other tolerances could hide one wrong element. Here every value is 0, 1 or -1."""
    make = Maker(torch_device)

    def signed_permutation():
        order = torch.randperm(256, generator=make.generator).to(torch_device)
        return (
            torch.eye(256, dtype=make.dtype, device=torch_device)[order] * make.normal(256).sign()
        )

    tensors = make.integers(128, 256), *(signed_permutation() for _ in range(3))
    ours, theirs = leaves(*tensors)
    y, wanted = gf.gated_mlp(*ours, act="relu", **mode), reference("relu", *theirs, 0, 0, 0)
    dy = make.integers(128, 256)
    y.backward(dy)
    wanted.backward(exact(dy))
    for got, each in zip(
        (y, *(x.grad for x in ours)), (wanted, *(x.grad for x in theirs)), strict=True
    ):
        torch.testing.assert_close(exact(got), each.detach(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("path", PATHS)
def test_linear_layers_are_differentiable(torch_device, path):
    require(path, torch_device)
    make = Maker(torch_device)
    x, w_gate, w_up, _, bias, *_ = operands(make)
    ours, theirs = leaves(x, w_gate, w_up, bias, make.powers(3, 50, 1))
    x, w_gate, w_up, bias, scale = ours
    y, preact = gf.gated_linear(
        x,
        w_gate,
        w_up,
        act="silu",
        bias=(None, bias),
        row_scale=scale,
        return_preact=True,
        path=path,
    )
    y = torch.cat([y, gf.linear_act(x, w_up, act="gelu_erf", bias=bias, path=path)])
    kept, dy = preact.clone(), make.normal(*y.shape)
    y.backward(dy)
    assert not preact.requires_grad
    assert torch.equal(preact, kept)

    x, w_gate, w_up, bias, scale = theirs
    up = x @ w_up.T + bias
    torch.cat([formula("silu", x @ w_gate.T, up) * scale, formula("gelu_erf", up)]).backward(
        exact(dy)
    )
    for got, each in zip(ours, theirs, strict=True):
        assert_near(got.grad, each.grad, 6)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("mode", "tensors"), list(zip(MODES, [2, 1 + 1 / 32, 0, 1 + 1 / 32], strict=True))
)
def test_what_each_mode_keeps(torch_device, mode, tensors, compiled):
    inputs = leaves(*operands(Maker(torch_device), (256,), 128, 512, 128)[:4])[0]

    def layer(*inputs):
        return gf.gated_mlp(*inputs, act="silu", **mode)

    torch.compiler.reset()
    function = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    function(*inputs)
    assert saved_bytes(function, *inputs) == tensors * 256 * 512 * 2


def test_the_peak_of_save_input_does_not_grow_with_tokens_by_width():
    def peak(tokens):
        inputs = leaves(*operands(Maker("cpu", torch.float32), (tokens,), 8, 1024, 8)[:4])[0]
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            gf.gated_mlp(*inputs, act="silu", save="input", chunk_tokens=64).sum().backward()
        events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))

    assert peak(1024) - peak(512) <= 4 * 512 * 8 * 4  # y, dy, dx and one more of their size


@pytest.mark.parametrize("mode", MODES)
def test_operands_and_gradients_of_any_strides(torch_device, mode):
    make = Maker(torch_device)
    tensors, dy = operands(make, (2, 5), 128, 128, 128), make.normal(2, 5, 128)

    def scattered(x):
        return torch.stack([x.transpose(0, -1)] * 2, -1)[..., 1].transpose(0, -1)

    def results(arrange):
        inputs = [arrange(x).requires_grad_() for x in tensors]
        y = run("silu", *inputs, path=UNFUSED, **mode)
        return y.detach(), *torch.autograd.grad(y, inputs, arrange(dy))

    for got, wanted in zip(results(scattered), results(torch.clone), strict=True):
        assert_near(got, exact(wanted), 3)


@pytest.mark.parametrize(
    ("trained", "gemms"), [((0,), 3), ((0, 1), 4), ((2,), 2), ((3,), 1), ((0, 1, 2, 3), 6)]
)
def test_frozen_weights_cost_no_gemm(trained, gemms):
    tensors = operands(Maker("cpu", torch.float32))[:4]
    everything = leaves(*tensors)[0]
    gf.gated_mlp(*everything, act="silu").sum().backward()
    for index in trained:
        tensors[index].requires_grad_()
    loss = gf.gated_mlp(*tensors, act="silu").sum()
    assert gemms_in(loss.backward) == gemms
    for index in trained:
        assert torch.equal(tensors[index].grad, everything[index].grad)


@pytest.mark.parametrize("trained", range(7))
@pytest.mark.parametrize("mode", MODES)
def test_any_one_tensor_trains_alone(mode, trained):
    tensors = operands(Maker("cpu"), (9,), 128, 128, 128)
    everything = leaves(*tensors)[0]
    run("silu", *everything, **mode).sum().backward()
    tensors[trained].requires_grad_()
    run("silu", *tensors, **mode).sum().backward()
    assert torch.equal(tensors[trained].grad, everything[trained].grad)


@pytest.mark.parametrize("mode", MODES)
def test_a_retained_graph_gives_the_same_gradients_again(torch_device, mode):
    inputs = leaves(*operands(Maker(torch_device), (128,), 128, 128, 128))[0]
    loss = run("silu", *inputs, **mode).sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(loss, inputs), first))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_checkpointing(torch_device, mode, reentrant):
    torch.manual_seed(0)
    module = gf.GatedMLP(128, 256, bias=True, device=torch_device, dtype=torch.bfloat16, **mode)
    x = Maker(torch_device).normal(64, 128)
    got = gradients_of(module, x, lambda x: checkpoint(module, x, use_reentrant=reentrant))
    assert all(map(torch.equal, got, gradients_of(module, x)))


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(torch_device, compiled):
    torch.manual_seed(0)
    module = gf.GatedMLP(64, 128, bias=True, device=torch_device)
    x = Maker(torch_device).normal(4, 64).float()

    def cast(x):
        with torch.autocast(torch_device, torch.bfloat16):
            return module(x)

    torch.compiler.reset()
    y, *gradients = gradients_of(
        module, x, torch.compile(cast, fullgraph=True, backend="aot_eager") if compiled else cast
    )
    wanted = gradients_of(copy.deepcopy(module).bfloat16(), x.bfloat16())
    assert y.dtype == torch.bfloat16
    assert {each.dtype for each in gradients} == {torch.float32}
    assert all(
        torch.equal(got.bfloat16(), each) for got, each in zip([y, *gradients], wanted, strict=True)
    )


@pytest.mark.parametrize("mode", [*MODES, dict(gated=False)])
def test_compile_has_no_break_and_one_graph_for_all_token_counts(torch_device, mode):
    torch.manual_seed(0)
    torch.compiler.reset()
    module = gf.GatedMLP(128, 256, bias=True, device=torch_device, dtype=torch.bfloat16, **mode)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for tokens in (7, 33, 129):
        x = Maker(torch_device).normal(tokens, 128)
        with torch._dynamo.config.patch(error_on_recompile=True):
            got = gradients_of(module, x, compiled)
        assert all(map(torch.equal, got, gradients_of(module, x)))


def test_single_products_compile(torch_device):
    make = Maker(torch_device)
    w, w_down = make.weights(256, 64), make.weights(64, 128)

    def both(x):
        y, preact = gf.gated_linear(x, w, act="silu", return_preact=True, quant=gf.Quant("block"))
        dx, dbias = gf.linear_dglu(x, w_down, preact, act="silu", also=["dbias"])
        return y.dequantize(), dx, dbias, gf.linear_dact(x, w.T, preact, act="relu", alpha=0.5)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 330):
        x = make.integers(tokens, 64)
        assert all(map(torch.equal, compiled(x), both(x)))


@pytest.mark.parametrize("mode", MODES)
def test_the_operators_match_their_fake_rules(torch_device, mode):
    inputs = leaves(*operands(Maker(torch_device), (2, 30), 128, 128, 128))[0]
    assert_fake_rules_hold(lambda: run("silu", *inputs, **mode).sum().backward())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 1024])
@pytest.mark.parametrize("mode", MODES)
def test_a_cuda_graph_of_both_passes(mode, tokens):
    make = Maker("cuda")
    module = gf.GatedMLP(512, 512, bias=True, device="cuda", dtype=torch.bfloat16, **mode)
    x, graph, stream = make.normal(tokens, 512), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients_of(module, x)  # cuBLAS allocates on its first call
    with torch.cuda.graph(graph, stream=stream):
        captured = gradients_of(module, x)
    x.copy_(make.normal(tokens, 512))
    graph.replay()
    assert all(map(torch.equal, captured, gradients_of(module, x)))


@pytest.mark.parametrize("norm", ["layernorm", "rmsnorm"])
@pytest.mark.parametrize(("act", "gated"), [("glu", True), ("swiglu", True), ("gelu_tanh", False)])
def test_layer_norm_mlp(torch_device, act, gated, norm):
    torch.manual_seed(0)
    module = gf.LayerNormMLP(
        48, 80, act=act, gated=gated, norm=norm, eps=0.1, bias=True, device=torch_device
    )
    torch.nn.init.normal_(module.norm.weight)
    twin = copy.deepcopy(module).double().cpu()

    def plain(x):
        centred = x - x.mean(-1, keepdim=True) * (norm == "layernorm")
        x = centred / (centred.square().mean(-1, keepdim=True) + 0.1).sqrt() * twin.norm.weight
        x = x + twin.norm.bias if norm == "layernorm" else x
        inner = (twin.gate_proj(x), twin.up_proj(x)) if gated else (twin.up_proj(x),)
        return twin.down_proj(formula(act, *inner))

    x = Maker(torch_device, torch.float32).normal(2, 9, 48)
    for got, wanted in zip(
        gradients_of(module, x), gradients_of(twin, exact(x), plain), strict=True
    ):
        assert_near(got, wanted, 2)


def test_the_names_of_the_parameters():
    """Stored models depend on these."""
    assert list(gf.LayerNormMLP(8, 16, bias=True).state_dict()) == [
        f"{layer}.{name}"
        for layer in ("gate_proj", "up_proj", "down_proj", "norm")
        for name in ("weight", "bias")
    ]
    assert list(gf.GatedMLP(8, 16, gated=False).state_dict()) == [
        "up_proj.weight",
        "down_proj.weight",
    ]
