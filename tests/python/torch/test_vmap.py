"""`vmap` over calls with a bias, a row scale or experts gives what a loop gives."""

import functools

import pytest
import torch
from tensors import randn
from torch.autograd.functional import jacobian
from torch.utils._pytree import tree_map

import gatefuse.torch as gf

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


def offsets_for(x):
    return torch.tensor([0, 1, 3], dtype=torch.int32, device=x.device)


# Each takes x [4, 8], a bias [8] and a row scale [4].
CALLS = {
    "packed": lambda x, b, s: gf.glu(x, act="silu", bias=b, row_scale=s),
    "split": lambda x, b, s: gf.glu(x, x.cos(), act="gelu_tanh", bias=(None, b), row_scale=s),
    "ungated": lambda x, b, s: gf.activate(x, act="relu2", bias=b, row_scale=s),
    "experts": lambda x, b, s: gf.glu(
        x, act="silu", bias=b, row_scale=s, row_offsets=offsets_for(x)
    )[:3],
    "layer": lambda x, b, s: gf.gated_mlp(x, b.outer(b), None, s.outer(s), act="silu", bias=b),
}
BACKWARD_CALLS = {
    "packed": lambda x, b, s: gf.glu_backward(x[:, :4], x, act="silu", bias=b, row_scale=s),
    "split": lambda x, b, s: gf.glu_backward(
        x, x, x.cos(), act="silu", bias=(b, b), row_scale=s, also=["y", "dbias", "drow_scale"]
    ),
}
AXES = [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)]


def operands(device, axes, grad=False):
    return [
        randn(device, *[3] * (axis is not None), *shape, grad=grad, seed=len(shape) + shape[0])
        for axis, shape in zip(axes, [(4, 8), (8,), (4,)], strict=True)
    ]


def in_a_loop(call, axes, given):
    samples = [
        call(*(x if axis is None else x[i] for x, axis in zip(given, axes, strict=True)))
        for i in range(3)
    ]
    return tree_map(lambda *each: torch.stack(each), *samples)


@pytest.mark.parametrize("axes", AXES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(torch_device, name, axes):
    call, given = CALLS[name], operands(torch_device, axes, grad=True)
    got, wanted = torch.vmap(call, axes)(*given), in_a_loop(call, axes, given)
    torch.testing.assert_close(got, wanted)
    gradients = (torch.autograd.grad(y.square().sum(), given[1]) for y in (got, wanted))
    torch.testing.assert_close(*gradients)
    with torch.no_grad():
        torch.testing.assert_close(torch.vmap(call, axes)(*given), wanted)


@pytest.mark.parametrize("name", CALLS)
def test_a_batch_of_gradients(torch_device, name):
    call, given = CALLS[name], tuple(operands(torch_device, [None] * 3, grad=True))
    wanted = jacobian(call, given)
    torch.testing.assert_close(jacobian(call, given, vectorize=True), wanted)
    y = call(*given)
    dys = torch.eye(y.numel(), device=y.device).view(-1, *y.shape)
    got = torch.vmap(lambda dy: torch.autograd.grad(y, given, dy, retain_graph=True))(dys)
    torch.testing.assert_close([x.flatten() for x in got], [x.flatten() for x in wanted])


def test_a_batch_of_gradients_beside_a_quantized_input(torch_device):
    x, bias, _ = operands(torch_device, [None] * 3)
    call = functools.partial(CALLS["packed"], gf.quantize(x, gf.Quant("tensor")), s=None)
    torch.testing.assert_close(jacobian(call, bias, vectorize=True), jacobian(call, bias))


@pytest.mark.parametrize("axes", AXES, ids=str)
@pytest.mark.parametrize("name", BACKWARD_CALLS)
def test_backward_calls(torch_device, name, axes):
    call, given = BACKWARD_CALLS[name], operands(torch_device, axes)
    torch.testing.assert_close(torch.vmap(call, axes)(*given), in_a_loop(call, axes, given))


def test_nested_maps_and_a_call_that_no_map_reaches(torch_device):
    x, b, s = operands(torch_device, (0, 0, None), grad=True)
    call = CALLS["packed"]
    got = torch.vmap(lambda x: torch.vmap(lambda b: call(x, b, s))(b))(x)
    torch.testing.assert_close(got[1, 2], call(x[1], b[2], s))
    got = torch.vmap(lambda factor: factor * call(x[0], b[0], s))(s)
    wanted = s[:, None, None] * call(x[0], b[0], s)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, b, s)) for y in (got, wanted)))


OTHER_CALLS = {
    "quant": lambda x, b, s: gf.glu(x, act="silu", bias=b, quant=gf.Quant("tensor")).dequantize(),
    "out": lambda x, b, s: gf.glu(x, act="silu", bias=b, out=torch.empty_like(x[:, :4])),
    "gemm": lambda x, b, s: gf.gated_linear(x, b.outer(b), act="silu", bias=b, row_scale=s),
    "backward gemm": lambda x, b, s: gf.linear_dact(x, b.outer(b), x, act="silu"),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_other_calls_need_their_first_tensor_mapped(torch_device, name):
    call = OTHER_CALLS[name]
    for axes in (0, None, None), (0, 0, 0):
        given = operands(torch_device, axes)
        torch.testing.assert_close(torch.vmap(call, axes)(*given), in_a_loop(call, axes, given))
    axes = None, 0, None
    with pytest.raises(NotImplementedError, match="Map over its first tensor too"):
        torch.vmap(call, axes)(*operands(torch_device, axes))
