"""The PyTorch operators: autograd, compilation, autocast and checkpointing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensors import randn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import gatefuse.torch as gf
import oracle
from accuracy import assert_accurate
from cases import DTYPES, MODEL_ACTIVATIONS, PACKED_LAYOUTS, SILU, inputs, pack, unpack
from devices import TorchDevice
from gatefuse import _spec

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def mlp(device, dtype=torch.float32, glu=lambda x: gf.glu(x, act="silu")):
    torch.manual_seed(0)
    first, second = torch.nn.Linear(128, 512), torch.nn.Linear(256, 128)
    parameters = list(torch.nn.ModuleList([first, second]).to(device, dtype).parameters())
    return lambda x: second(glu(first(x))), parameters


def eager_swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("act", MODEL_ACTIVATIONS)
def test_autograd(torch_device, act, dtype):
    device = TorchDevice(torch_device)
    dy, gate, up = inputs((3, 5, 24), dtype)
    exact = oracle.backward(act, dy, gate, up)
    for layout in [None, *PACKED_LAYOUTS]:
        arrays = [gate, up] if layout is None else [pack(gate, up, layout)]
        leaves = [device.put(x).requires_grad_() for x in arrays]
        gf.glu(*leaves, act=act, layout=layout).backward(device.put(dy))
        gradients = [device.download(leaf.grad) for leaf in leaves]
        for got, wanted in zip(
            gradients if layout is None else unpack(gradients[0], layout), exact, strict=True
        ):
            assert_accurate(got, wanted)


def test_ungated_autograd_with_a_broadcast_gradient(torch_device):
    x = randn(torch_device, 4, 9, grad=True)
    gf.activate(x, act="silu").sum().backward()
    exact = oracle.backward(SILU, np.ones((4, 9)), x.detach().cpu().numpy())[0]
    assert_accurate(x.grad.cpu().numpy(), exact)


def test_only_saves_its_inputs_and_can_run_backward_twice(torch_device):
    gate, up = randn(torch_device, 4, 8), randn(torch_device, 4, 8, grad=True, seed=1)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = gf.glu(gate, up, act="silu")
    assert [t.data_ptr() for t in saved] == [gate.data_ptr(), up.data_ptr()]
    for _ in range(2):
        (dup,) = torch.autograd.grad(y.sum(), up, retain_graph=True)
        torch.testing.assert_close(dup, F.silu(gate))


def test_an_empty_result_stays_in_the_graph(torch_device):
    x = randn(torch_device, 2, 0, 256, grad=True)
    gf.glu(x, act="silu").sum().backward()
    assert x.grad.shape == x.shape


def test_missing_derivatives_are_errors_and_not_zeros(torch_device):
    x = randn(torch_device, 4, 8, grad=True)
    (dx,) = torch.autograd.grad(gf.glu(x, act="silu").sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        (dx.sum() + x.sum()).backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        gf.glu(forward_ad.make_dual(x.detach(), torch.ones_like(x)), act="silu")
    with pytest.raises(RuntimeError, match="not differentiable"):
        gf.glu(x, act="silu", out=randn(torch_device, 4, 4))


def test_autograd_notices_an_overwritten_tensor(torch_device):
    weight, x = randn(torch_device, 8, grad=True), randn(torch_device, 8)
    loss = (weight * x).sum()
    gf.activate(x, act="silu", out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_unusual_tensors(torch_device):
    x = randn(torch_device, 3, 4, 8)
    wanted = gf.glu(x, act="silu")
    assert torch.equal(gf.glu(torch._neg_view(-x), act="silu"), wanted)
    assert torch.equal(torch.vmap(lambda row: gf.glu(row, act="silu"), 1, 1)(x), wanted)
    assert gf.glu(x.to("meta"), act="silu").shape == (3, 4, 4)
    with torch.inference_mode():
        assert torch.equal(gf.glu(x, act="silu", out=torch.empty_like(wanted)), wanted)
    with pytest.raises(TypeError, match="sparse"):
        gf.glu(x.to_sparse(), act="silu")
    with pytest.raises(ValueError, match="device"):
        gf.glu(x, x.to("meta"), act="silu")


def test_tracers_see_the_operator():
    def function(x):
        return gf.glu(x, act="silu")

    x, other = randn("cpu", 4, 8), randn("cpu", 4, 8, seed=1)
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    for traced in (
        make_fx(function)(x),
        torch.fx.symbolic_trace(function),
        torch.export.export(module, (x,)).module(),
    ):
        assert "gatefuse.glu" in traced.code
        assert torch.equal(traced(other), function(other))


@pytest.mark.parametrize("form", ["split", "halves", "blocks", "ungated"])
def test_opcheck(torch_device, form):
    clamped = gf.Activation("clamped_silu", limit=2, alpha=1.702, offset=1)
    spec = {
        "split": _spec.gated(clamped, None, True),
        "halves": _spec.gated("silu", None, False),
        "blocks": _spec.gated(clamped, 2, False),
        "ungated": _spec.ungated("gelu_erf"),
    }[form]
    gate = randn(torch_device, 8, 3, dtype=torch.bfloat16).T
    up = randn(torch_device, 3, 8, seed=1) if form == "split" else None
    dy = randn(torch_device, *(spec.output_shape(gate) or gate.shape), seed=2)
    ops, opcheck = torch.ops.gatefuse, torch.library.opcheck
    gradients = [None if x is None else torch.zeros_like(x) for x in (gate, up)]
    opcheck(ops.glu_out, (torch.zeros_like(dy), gate, up, None, *spec))
    opcheck(ops.glu_backward_out, (*gradients, dy, gate, up, None, *spec))
    opcheck(ops.glu_backward, (dy, gate, up, None, *spec))
    leaves = [None if x is None else x.requires_grad_() for x in (gate, up)]
    for dtype in (None, torch.float16):
        opcheck(ops.glu, (*leaves, dtype, *spec))


def test_compiles_once_for_all_row_counts(torch_device):
    function, parameters = mlp(torch_device)
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for call, rows in enumerate((7, 33, 129)):
        x = randn(torch_device, rows, 128, grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            y = compiled(x)
        wanted = function(x)
        torch.testing.assert_close(y, wanted)
        got, expected = (torch.autograd.grad(z.sum(), [x, *parameters]) for z in (y, wanted))
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_every_form_compiles(torch_device):
    outside = gf.Activation("situ", beta1=4, beta2=25)

    def function(x, buffer, limit):
        inside = gf.Activation("Clamped_SiLU", limit=limit, offset=1)
        gate, up = x.chunk(2, -1)
        y = gf.glu(gate, up, act=inside, out_dtype=torch.bfloat16)
        gf.glu(x, act=outside, layout=4, out=buffer)
        dx = x.clone()
        gf.glu_backward(y, dx, act="SwiGLU", layout="pairs", out=dx)
        dgate, dup = gf.glu_backward(y, gate, up, act=outside)
        return y, dx, dup, gf.activate_backward(y, gf.activate(dgate, act="relu2"), act="silu")

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    x = randn(torch_device, 5, 32)
    for limit in (0.5, 1.5):
        buffers = torch.zeros(2, 5, 16, device=torch_device).unbind()
        got, wanted = compiled(x, buffers[0], limit), function(x, buffers[1], limit)
        torch.testing.assert_close((*got, buffers[0]), (*wanted, buffers[1]), atol=0, rtol=0)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(torch_device, reentrant):
    results = []
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        function, parameters = mlp(torch_device, torch.bfloat16)
        x = randn(torch_device, 64, 128, dtype=torch.bfloat16, grad=True)
        run(function, x).square().sum().backward()
        results.append([leaf.grad for leaf in (x, *parameters)])
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_autocast(torch_device):
    results = []
    for function, parameters in (mlp(torch_device), mlp(torch_device, glu=eager_swiglu)):
        with torch.autocast(torch_device, torch.bfloat16):
            y = function(randn(torch_device, 4, 128))
        assert y.dtype == torch.bfloat16
        results.append(torch.autograd.grad(y.sum(), parameters))
        assert {gradient.dtype for gradient in results[-1]} == {torch.float32}
    torch.testing.assert_close(*results, atol=0.03, rtol=0.02)  # eager rounds to BF16 twice

    gate = randn(torch_device, 8, dtype=torch.bfloat16, grad=True)
    up = randn(torch_device, 8, grad=True)
    with torch.autocast(torch_device, torch.bfloat16):
        y = gf.glu(gate, up, act="silu")
        assert y.dtype == (F.silu(gate) * up).dtype == torch.float32
    y.sum().backward()
    assert (gate.grad.dtype, up.grad.dtype) == (torch.bfloat16, torch.float32)


def test_flushing_denormals_changes_no_result():
    x = torch.tensor([1e-39, -3e-40, 1e-38, float("inf")]).repeat(2, 8)

    def results():
        q = gf.quantize(x, gf.Quant("mx"))
        return [y.view(torch.uint8) for y in (gf.activate(x, act="relu"), q.data, q.scale)]

    wanted = results()
    assert wanted[0].view(torch.float32)[0, 0] == x[0, 0] != 0
    torch.set_flush_denormal(True)
    try:
        got, flushed = results(), (x[0, 0] * 1).view(torch.int32)
    finally:
        torch.set_flush_denormal(False)
    assert flushed == 0
    assert all(map(torch.equal, got, wanted))
