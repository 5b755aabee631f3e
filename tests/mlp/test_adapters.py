"""`gated_mlp` with LoRA adapters, against float64 autograd."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gatefuse.torch as gf
from gemm_checks import (
    SAVES,
    TILES,
    Maker,
    assert_fake_rules_hold,
    assert_near,
    exact,
    formula,
    leaves,
    require,
    saved_bytes,
)

HIDDEN, WIDTH, OUTPUTS = 64, 136, 72
NAMES = "gate_adapter", "up_adapter", "down_adapter"
SCALINGS = 1.0, 2.0, 0.3


def tensors_of(make, tokens=(3, 20), ranks=(4, 16, 7), packed=False, dtype=None, width=WIDTH):
    """x, and then for each projection its weight, its bias, a, b and the adapter's bias."""
    shapes = [(width * (1 + packed), HIDDEN), (width, HIDDEN), (OUTPUTS, width)]
    found = [make.normal(*tokens, HIDDEN)]
    for index, ((outputs, inputs), rank) in enumerate(zip(shapes, ranks, strict=True)):
        own = [make.normal(outputs, inputs, sigma=inputs**-0.5), make.normal(outputs, sigma=0.3)]
        if rank:
            sizes = ((rank, inputs), inputs**-0.5), ((outputs, rank), 0.1), ((outputs,), 0.1)
            own += [make.normal(*size, sigma=sigma, dtype=dtype) for size, sigma in sizes]
        found += [None] * 5 if packed and index == 1 else own + [None] * (5 - len(own))
    return found


def masks_for(x, dropout, width=WIDTH):
    generator = torch.Generator().manual_seed(1)
    shapes = [(*x.shape[:-1], each) for each in (HIDDEN, HIDDEN, width)]
    return [(torch.rand(shape, generator=generator) >= dropout).to(x.device) for shape in shapes]


def run(x, *rest, dropout=0.0, masks=(None,) * 3, **options):
    weights, biases, adapters = rest[::5], rest[1::5], {}
    for index, name in enumerate(NAMES):
        a, b, bias = rest[5 * index + 2 : 5 * index + 5]
        if a is not None:
            adapters[name] = gf.Adapter(a, b, SCALINGS[index], bias, dropout, masks[index])
    bias = biases[0] if weights[1] is None else biases[:2]
    return gf.gated_mlp(
        x, *weights, act="silu", bias=bias, down_bias=biases[2], **adapters, **options
    )


def reference(x, *rest, dropout=0.0, masks=(None,) * 3, layout=None):
    def project(v, index):
        w, bias, a, b, own_bias = rest[5 * index : 5 * index + 5]
        y = v @ w.T + bias
        if a is None:
            return y
        kept = v if masks[index] is None else v * masks[index].cpu() / (1 - dropout)
        return y + SCALINGS[index] * (kept @ a.T @ b.T + own_bias)

    first = project(x, 0)
    gate, up = {
        None: lambda: (first, project(x, 1)),
        "halves": lambda: first.chunk(2, -1),
        "swapped": lambda: first.chunk(2, -1)[::-1],
        "pairs": lambda: (first[..., ::2], first[..., 1::2]),
    }[layout]()
    return project(formula("silu", gate, up), 2)


def check(make, tensors, function=run, dropout=0.0, layout=None, roundings=12, **options):
    ours, theirs = leaves(*tensors)
    shared = dict(dropout=dropout, layout=layout)
    if dropout:
        shared["masks"] = masks_for(tensors[0], dropout, tensors[11].shape[1])
    y, wanted = function(*ours, **shared, **options), reference(*theirs, **shared)
    dy = make.normal(*y.shape)
    y.backward(dy)
    wanted.backward(exact(dy))
    assert_near(y, wanted.detach(), 8)
    for got, each in zip(ours, theirs, strict=True):
        if got is not None:
            assert got.grad.dtype == got.dtype
            assert_near(got.grad.to(y.dtype), each.grad, roundings)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("layout", [None, "halves", "swapped", "pairs"])
@pytest.mark.parametrize("save", SAVES)
def test_every_save_and_layout(torch_device, save, layout, dropout):
    make = Maker(torch_device)
    tensors = tensors_of(make, packed=layout is not None)
    options = dict(save=save) | (dict(chunk_tokens=25) if save == "input" else {})
    check(make, tensors, run, dropout, layout, 40 if save == "fp8" else 12, **options)


@pytest.mark.parametrize(
    ("layout", "ranks", "save"),
    [
        (None, (16, 16, 16), "preact"),
        (None, (4, 70, 7), "input"),
        (None, (0, 8, 0), "fp8"),
        ("halves", (5, 0, 130), "preact"),
        ("pairs", (16, 0, 8), "preact"),
    ],
    ids=str,
)
@pytest.mark.parametrize("path", TILES)
def test_as_more_depth_of_each_kernel(torch_device, path, layout, ranks, save):
    require(path, torch_device)
    make = Maker(torch_device)
    tensors = tensors_of(make, (300,), ranks, packed=layout is not None)
    check(make, tensors, run, 0.0, layout, 40 if save == "fp8" else 12, save=save, path=path)


@pytest.mark.parametrize("ranks", [(8, 0, 0), (0, 1, 0), (0, 0, 200), (3, 0, 5)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_any_projections_and_ranks(torch_device, dtype, ranks):
    make = Maker(torch_device, dtype)
    check(make, tensors_of(make, ranks=ranks), dropout=0.1)


@pytest.mark.parametrize(
    ("layout", "ranks", "dropout"),
    [(None, (32, 17, 1), 0.25), ("swapped", (24, 0, 32), 0.0), ("pairs", (16, 0, 33), 0.25)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_thin_gemms_of_several_blocks(torch_device, dtype, layout, ranks, dropout):
    make = Maker(torch_device, dtype)
    tensors = tensors_of(make, (531,), ranks, packed=layout is not None, width=1096)
    check(make, tensors, run, dropout, layout)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("ranks", [(16, 16, 16), (0, 0, 0)], ids=str)
def test_quantized_weights_with_enough_tokens_to_fuse(torch_device, ranks, dropout):
    make = Maker(torch_device)
    tensors = tensors_of(make, (600,), ranks, width=1024)
    quantized = {slot: gf.quantize(tensors[slot], gf.Quant("token")) for slot in (1, 6, 11)}
    for slot, each in quantized.items():
        tensors[slot] = each.dequantize().to(make.dtype)
    ours, theirs = leaves(*tensors)
    shared = dict(dropout=dropout, masks=masks_for(ours[0], dropout, 1024))
    y = run(*[quantized.get(slot, each) for slot, each in enumerate(ours)], **shared)
    wanted, dy = reference(*theirs, **shared), make.normal(*y.shape)
    y.backward(dy)
    wanted.backward(exact(dy))
    assert_near(y, wanted.detach(), 8)
    for slot, (got, each) in enumerate(zip(ours, theirs, strict=True)):
        if got is not None and slot not in quantized:
            assert_near(got.grad, each.grad, 12)


@pytest.mark.parametrize("tokens", [(), (0,), (1,)], ids=str)
def test_few_tokens(torch_device, tokens):
    make = Maker(torch_device, torch.float32)
    tensors = tensors_of(make, tokens)
    check(make, tensors, dropout=0.5)
    with torch.no_grad():
        assert_near(run(*tensors), reference(*map(exact, tensors)), 8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_adapters_on_a_16_bit_base(torch_device, dtype):
    make = Maker(torch_device, dtype)
    tensors = tensors_of(make, dtype=torch.float32)
    assert run(*tensors).dtype == dtype
    check(make, tensors)


def test_float16_does_not_lose_a_small_float32_adapter(torch_device):
    make = Maker(torch_device, torch.float16)
    tensors = tensors_of(make, dtype=torch.float32)
    for b in tensors[4::5]:
        b *= 1e-8
    ours, theirs = leaves(*tensors)
    run(*ours).sum().backward()
    reference(*theirs).sum().backward()
    for got, each in zip(ours[3::5], theirs[3::5], strict=True):
        assert_near((got.grad * 1e8).half(), each.grad * 1e8, 12)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_mask_may_be_of_bytes(torch_device, dtype):
    make = Maker(torch_device)
    x, w, a, b = make.normal(9, 64), make.normal(64, 64), make.normal(8, 64), make.normal(64, 8)
    mask = make.normal(9, 64) > 0
    got, wanted = (
        gf.gated_mlp(x, w, w, w, act="silu", up_adapter=gf.Adapter(a, b, dropout=0.5, mask=each))
        for each in (mask.to(dtype), mask)
    )
    assert torch.equal(got, wanted)


def test_under_autocast(torch_device):
    make = Maker(torch_device)

    def under_autocast(*tensors, **options):
        with torch.autocast(torch_device, torch.bfloat16):
            return run(*tensors, **options)

    check(make, [x.float() for x in tensors_of(make)], under_autocast, dropout=0.25)


def test_dropout_reaches_the_backward_pass(torch_device):
    def given(*values):
        return torch.tensor([values], dtype=torch.float32, device=torch_device, requires_grad=True)

    x, a = given(1, 1), given(1, 1)
    adapter = gf.Adapter(a, given(1), dropout=0.5, mask=given(1, 0).bool())
    y = gf.gated_mlp(x, given(1, 0), given(2, 0), given(1), act="silu", up_adapter=adapter)
    y.backward()
    for got, wanted in (y, [2.9242343]), (x.grad, [6.6349163, 0]), (a.grad, [1.4621172, 0]):
        torch.testing.assert_close(got, given(*wanted))


def test_an_adapters_bias_is_scaled(torch_device):
    one = torch.ones(1, 1, device=torch_device)
    adapter = gf.Adapter(one, one, 2, one[0])
    y = gf.gated_mlp(
        one, one, 2 * one, one, act="silu", bias=(None, one[0] / 2), up_adapter=adapter
    )
    assert y.item() == pytest.approx(4.7518806)


def test_each_projection_draws_the_mask_of_nn_dropout(torch_device):
    tensors = tensors_of(Maker(torch_device, torch.float32))
    x = tensors[0]
    torch.manual_seed(3)
    got = run(*tensors, dropout=0.3)
    torch.manual_seed(3)
    ones = (x.new_ones(*x.shape[:-1], width) for width in (HIDDEN, HIDDEN, WIDTH))
    masks = [torch.nn.functional.dropout(each, 0.3).bool() for each in ones]
    assert torch.equal(got, run(*tensors, dropout=0.3, masks=masks))
    assert not torch.equal(got, run(*tensors, dropout=0.3))


def frozen_base(make, **sizes):
    tensors = tensors_of(make, **sizes)
    for index, x in enumerate(tensors):
        if x is not None:
            x.requires_grad_(index == 0 or (index - 1) % 5 >= 2)
    return tensors


@pytest.mark.parametrize(
    ("save", "dropout", "tensors"), [("preact", 0, 2), ("preact", 0.1, 2.5), ("input", 0, 0)]
)
def test_what_is_kept(torch_device, save, dropout, tensors):
    given = frozen_base(Maker(torch_device), tokens=(60,))
    kept = saved_bytes(lambda *x: run(*x, save=save, dropout=dropout), *given)
    thin = 2 * 27 * (save == "preact") + 2 * HIDDEN * (dropout > 0)
    assert kept == 60 * (2 * tensors * WIDTH + thin)


def test_x_is_not_kept_for_the_down_adapter(torch_device):
    tensors = frozen_base(Maker(torch_device, torch.float32), ranks=(0, 0, 4))
    x = tensors[0].clone()
    x += run(x, *tensors[1:])[..., :HIDDEN]
    (got,) = torch.autograd.grad(x.sum(), tensors[13])
    assert torch.equal(got, torch.autograd.grad(run(*tensors)[..., :HIDDEN].sum(), tensors[13])[0])


@pytest.mark.parametrize("trains", [[0], [3], [9], [13], [14], [0, 3, 4, 8, 9, 13, 14]], ids=str)
def test_flops_are_those_of_plain_pytorch(trains):
    tensors = tensors_of(Maker("cpu", torch.float32), tokens=(10,))
    for index in trains:
        tensors[index].requires_grad_()

    def plain(x, *rest):
        def project(v, w, _, a, b, __):
            return v @ w.T + v @ a.T @ b.T

        return project(project(x, *rest[:5]) * project(x, *rest[5:10]), *rest[10:])

    counts = []
    for function in (run, plain):
        with FlopCounterMode(display=False) as counter:
            function(*tensors).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fake_rules(torch_device, dtype, save):
    tensors = frozen_base(Maker(torch_device, dtype), dtype=torch.float32)
    assert_fake_rules_hold(lambda: run(*tensors, dropout=0.2, save=save).sum().backward())


@pytest.mark.parametrize("way", ["compiled", "checkpointed", "reentrant"])
def test_compiled_and_checkpointed(torch_device, way):
    make = Maker(torch_device, torch.float32)
    torch.compiler.reset()

    def checkpointed(*tensors, **options):
        return checkpoint(lambda *x: run(*x, **options), *tensors, use_reentrant=way == "reentrant")

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for tokens in (5, 7, 9):
        check(
            make, tensors_of(make, (tokens,)), compiled if way == "compiled" else checkpointed, 0.2
        )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(torch_device, compiled):
    make = Maker(torch_device, torch.float32)
    tensors = frozen_base(make, ranks=(0, 0, 7))
    *_, b, bias = tensors
    torch.compiler.reset()

    def checkpointed(*given):
        return checkpoint(lambda *x: run(*x, dropout=0.5), *given, use_reentrant=False)

    y = (torch.compile(checkpointed, fullgraph=True) if compiled else checkpointed)(*tensors)
    # The adapter's share of y is linear in b and its bias, so their gradients add up to
    # that share again, but only if both directions had one mask.
    share = exact(y) - reference(*map(exact, tensors[:13]), None, None, None)
    y.backward(share.detach().to(y))
    again = (b * b.grad).sum() + (bias * bias.grad).sum()
    assert again.item() == pytest.approx(share.square().sum().item(), rel=1e-4)


def test_vmap_over_adapters(torch_device):
    tensors = tensors_of(Maker(torch_device, torch.float32))
    stack = torch.stack([tensors[4], 2 * tensors[4]])

    def with_b(b):
        return run(*tensors[:4], b, *tensors[5:])

    with torch.no_grad():
        assert torch.equal(torch.vmap(with_b)(stack), torch.stack([with_b(b) for b in stack]))


A, B = torch.zeros(4, 8), torch.zeros(16, 4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(up_adapter=gf.Adapter(A.T, B)), ValueError, r"up_adapter.a has shape \[8, 4\]; it"),
        (dict(gate_adapter=gf.Adapter(A, B.T)), ValueError, r"gate_adapter.b .* must be \[16, 4\]"),
        (dict(down_adapter=gf.Adapter(A, B)), ValueError, r"down_adapter.a .* must be \[4, 16\]"),
        (dict(up_adapter=gf.Adapter(A, B, bias=A[0])), ValueError, "up_adapter.bias has shape"),
        (dict(up_adapter=gf.Adapter(A, B, mask=B > 0)), ValueError, "up_adapter.mask has shape"),
        (dict(up_adapter=gf.Adapter(A, B, dropout=1.5)), ValueError, "dropout is 1.5; it must"),
        (dict(up_adapter=gf.Adapter(A, B, torch.nan)), ValueError, "scaling is nan; it must"),
        (dict(up_adapter=gf.Adapter(A, B, A[0, 0])), TypeError, "both must be numbers"),
        (dict(up_adapter=gf.Adapter(A, None)), TypeError, "up_adapter.b is a NoneType"),
        (
            dict(up_adapter=gf.Adapter(A.double(), B)),
            ValueError,
            "up_adapter.a has the type float64",
        ),
        (dict(up_adapter=gf.Adapter(A, B, mask=torch.ones(3, 8))), ValueError, "the type float32"),
        (dict(up_adapter=gf.Adapter(A.to("meta"), B)), ValueError, "up_adapter.a is on meta"),
        (dict(up_adapter=(A, B)), TypeError, "up_adapter is a tuple; it must be an Adapter"),
        (dict(up_adapter=gf.Adapter(A, B), path="fused"), ValueError, "on the CPU"),
    ],
)
def test_what_does_not_fit_is_named(options, error, message):
    w = torch.zeros(16, 8)
    with pytest.raises(error, match=message):
        gf.gated_mlp(torch.zeros(3, 8), w, w, w.T, act="silu", **options)
