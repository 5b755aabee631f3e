"""Fused calls under autograd, compilation, checkpointing and CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F
from tensors import randn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gatefuse.torch as gf

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def contents(value):
    """Every tensor in a result, as bytes."""
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in contents(each)]
    if isinstance(value, gf.Quantized):
        return contents([value.data, value.scale, value.global_scale, value.columnwise])
    return [] if value is None else [value.detach().flatten().contiguous().view(torch.uint8)]


def assert_identical(got, wanted):
    torch.testing.assert_close(contents(got), contents(wanted), atol=0, rtol=0)


def expert_layer(x, bias, scale, counts):
    return gf.glu(x, act="silu", bias=bias, row_scale=scale, row_counts=counts)


def expert_inputs(device, rows=5):
    shapes = (3, rows, 48), (3, 48), (3, rows)
    leaves = [randn(device, *shape, grad=True, seed=seed) for seed, shape in enumerate(shapes)]
    return leaves, torch.tensor([rows, 0, 2], dtype=torch.int32, device=device)


@pytest.mark.parametrize("form", ["packed", "split", "compiled"])
def test_gradients_of_bias_and_row_scale(torch_device, form):
    leaves, counts = expert_inputs(torch_device)
    x, bias, scale = leaves
    if form == "split":
        y = gf.glu(
            *x.chunk(2, -1), act="silu", bias=bias.chunk(2, -1), row_scale=scale, row_counts=counts
        )
    else:
        layer = torch.compile(expert_layer, fullgraph=True) if form == "compiled" else expert_layer
        y = layer(*leaves, counts)

    gate, up = (x.double() + bias.double()[:, None]).chunk(2, -1)
    live = torch.arange(5, device=torch_device) < counts[:, None]
    exact = F.silu(gate) * up * (scale * live)[..., None]
    dy = randn(torch_device, *y.shape, seed=9)
    torch.testing.assert_close(y, exact.float())
    torch.testing.assert_close(
        torch.autograd.grad(y, leaves, dy), torch.autograd.grad(exact, leaves, dy)
    )


def test_only_the_gradients_that_are_needed(torch_device):
    gate, up, bias = (randn(torch_device, 4, 32, seed=seed) for seed in range(3))
    bias = bias[0].requires_grad_()
    saved = gf.quantize(gate, gf.Quant("token"))
    gf.glu(saved, up, act="silu", bias=(None, bias)).sum().backward()
    torch.testing.assert_close(bias.grad, F.silu(saved.dequantize()).sum(0))


def test_fused_calls_have_no_silent_second_derivative(torch_device):
    (x, bias, scale), _ = expert_inputs(torch_device)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(gf.glu(x, act="silu", row_scale=scale).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="not differentiable"):
        gf.activate(x, act="silu", bias=bias[0], out=torch.empty_like(x))
    with pytest.raises(RuntimeError, match="not differentiable"):
        gf.activate_backward(x, x, act="silu", also=["dbias"])


def test_a_backward_buffer_that_requires_a_gradient_is_refused(torch_device):
    x, out = randn(torch_device, 4, 64), randn(torch_device, 4, 64, grad=True)
    with pytest.raises(RuntimeError, match="not differentiable"):
        gf.activate_backward(x, x, act="silu", row_scale=x[:, 0], out=out)


def test_autograd_notices_an_overwritten_quantized_input(torch_device):
    x, weights = randn(torch_device, 4, 64), randn(torch_device, 4, grad=True)
    q = gf.quantize(x, gf.Quant("block"))
    y = gf.glu(q, act="silu", row_scale=weights)
    gf.quantize(3 * x, q.quant, out=q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def training_calls(x, dy, scale, amax):
    delayed = gf.Quant("tensor", scale=scale, amax=amax, columnwise=True)
    saved = gf.quantize(x, gf.Quant("block", scale_layout="mn_major"))
    gradients = gf.glu_backward(
        dy, saved, act="silu", quant=gf.Quant("mx", columnwise=True), also=["dbias", "y"]
    )
    fp4 = gf.glu(x, act="gelu_tanh", quant=gf.Quant("nvfp4", scale_layout="swizzled"))
    given = gf.activate(x, act="silu", quant=gf.Quant("tensor", scale=0.25))
    return gf.glu(x, act="silu", quant=delayed), saved.scale * 2, gradients, fp4.dequantize(), given


def training_inputs(device, rows, seed=0):
    x, dy = randn(device, rows, 512, seed=seed).bfloat16(), randn(device, rows, 256, seed=seed + 1)
    return x, dy, torch.full((1,), 0.02, device=device), torch.zeros(1, device=device)


def test_quantized_calls_compile_once(torch_device):
    compiled = torch.compile(training_calls, fullgraph=True, dynamic=True)
    for call, rows in enumerate((135, 161, 257)):
        inputs, others = training_inputs(torch_device, rows), training_inputs(torch_device, rows)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            got = compiled(*inputs)
        assert_identical((got, inputs[3]), (training_calls(*others), others[3]))
        assert inputs[3] > 0


def test_opcheck(torch_device):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "gatefuse":
                calls.append((function, args))
            return function(*args, **kwargs or {})

    with Recorder():
        training_calls(*training_inputs(torch_device, 8))
    assert len(calls) == 6
    for function, args in calls:
        torch.library.opcheck(function, args)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_advances_the_history_once(torch_device, reentrant):
    results = []
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        x, _, scale, amax = training_inputs(torch_device, 64)
        history = torch.zeros(4, device=torch_device)

        def layer(x, quant=gf.Quant("tensor", scale=scale, amax=amax)):  # noqa: B008
            y = gf.glu(x, act="silu")
            return y * gf.glu(x, act="silu", quant=quant).dequantize()

        run(layer, x.requires_grad_()).sum().backward()
        gf.update_scale(scale, amax, history)
        assert history.count_nonzero() == 1
        results.append((x.grad, scale, history))
    assert_identical(*results)


@pytest.mark.gpu
def test_counts_and_scales_are_read_when_a_graph_replays():
    inputs = training_inputs("cuda", 256)
    offsets = torch.tensor([0, 100, 256], dtype=torch.int32, device="cuda")

    def calls(*inputs):
        q = gf.glu(
            inputs[0], act="silu", row_offsets=offsets, quant=gf.Quant("block", columnwise=True)
        )
        return training_calls(*inputs), q.columnwise.dequantize(), q.columnwise.offsets

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = calls(*inputs)
    others = training_inputs("cuda", 256, seed=5)
    others[2].fill_(0.5)
    offsets[1] = 200
    for target, source in zip(inputs, others, strict=True):
        target.copy_(source)
    graph.replay()
    assert_identical(got, calls(*others))


@pytest.mark.gpu
def test_amax_survives_a_busy_gpu():
    x = torch.ones(4096, 8192, dtype=torch.bfloat16, device="cuda")
    x[:, :4096] = 32
    amaxes, noise, side = torch.zeros(1001, device="cuda"), torch.empty_like(x), torch.cuda.Stream()
    for run, (row, column) in enumerate(torch.randint(4096, (1001, 2)).tolist()):
        with torch.cuda.stream(side):
            noise.neg_()
        x[row, 4096 + column].fill_(8 if run < 1000 else 1)
        gf.glu(
            x,
            act="silu",
            quant=gf.Quant("tensor", scale=1.0, amax=amaxes[run], columnwise=run % 2 == 1),
        )
        x[row, 4096 + column].fill_(1)
    torch.cuda.synchronize()
    assert amaxes.tolist() == [256] * 1000 + [32]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["tensor", "token", "block"])
def test_no_full_size_temporary(recipe):
    x, dy = randn("cuda", 2048, 2048).bfloat16(), randn("cuda", 2048, 1024).bfloat16()
    torch.cuda.reset_peak_memory_stats()
    results = gf.glu_backward(
        dy, x, act="silu", quant=gf.Quant(recipe, columnwise=True), also=["dbias", "drow_scale"]
    )
    temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert 0 < temporary < results[0].data.nbytes / 10
