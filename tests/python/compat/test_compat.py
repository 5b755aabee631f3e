"""The peers' names keep the peers' meanings: by their formulas, and on a GPU by their kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import gatefuse.torch as gf
from gatefuse import _native
from gatefuse.compat import flashinfer, functional, vllm
from gatefuse.torch._tensors import TORCH


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def normal(*shape, device="cpu", seed=0):
    return (4 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(device)


def assert_close(got, wanted):
    torch.testing.assert_close(got.double(), wanted.double(), rtol=1e-5, atol=1e-9)


def clamped(gate, up, limit, alpha, beta):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


HALVES = {
    "silu_and_mul": lambda a, b: F.silu(a) * b,
    "gelu_and_mul": lambda a, b: F.gelu(a) * b,
    "gelu_tanh_and_mul": lambda a, b: tanh_gelu(a) * b,
}


@pytest.mark.parametrize("dim", [-1, 0, 1])
def test_functional_glu(torch_device, dim):
    x = normal(4, 6, 8, device=torch_device).requires_grad_()
    got, wanted = functional.glu(x, dim), F.glu(x.double(), dim)
    assert got.is_contiguous()
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, wanted)))


ARRANGEMENTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "channels_last_3d": lambda x: x.unflatten(3, (2, 4)).to(memory_format=torch.channels_last_3d),
    "permuted": lambda x: x.permute(3, 1, 0, 2),
    "sliced": lambda x: x.contiguous(memory_format=torch.channels_last)[:, :, 2:, ::2],
    "expanded": lambda x: x[:, :1].expand(-1, 4, -1, -1),
}


@pytest.mark.parametrize("dim", [-1, 0, 1, -2])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_functional_glu_keeps_the_memory_format(torch_device, arrangement, dim):
    x = ARRANGEMENTS[arrangement](normal(4, 4, 6, 8, device=torch_device)).requires_grad_()
    got, wanted = functional.glu(x, dim), F.glu(x.double(), dim)
    long_axes = [axis for axis, size in enumerate(got.shape) if size > 1]
    assert [got.stride(i) for i in long_axes] == [F.glu(x, dim).stride(i) for i in long_axes]
    assert_close(got, wanted)
    dy = normal(*got.shape, device=torch_device, seed=1)
    assert_close(*(torch.autograd.grad(y, x, dy.to(y.dtype))[0] for y in (got, wanted)))


@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager", dynamic=True),
    ],
    ids=["vmap", "compile", "dynamic"],
)
def test_functional_glu_on_channels_last_under_transforms(transform):
    x = normal(3, 4, 6, 8).contiguous(memory_format=torch.channels_last)
    torch.compiler.reset()
    assert_close(transform(lambda x: functional.glu(x, -3))(x), F.glu(x.double(), -3))


@pytest.mark.parametrize("dynamo", [False, True])
def test_functional_glu_on_a_transposed_input_exports_to_onnx(tmp_path, dynamo):
    class Model(torch.nn.Module):
        def forward(self, x):
            return functional.glu(x.transpose(1, 2), 1)

    onnxruntime = pytest.importorskip("onnxruntime")
    x, file = normal(2, 3, 8), str(tmp_path / "glu.onnx")
    torch.onnx.export(Model().eval(), (x,), file, input_names=["x"], dynamo=dynamo)
    (y,) = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy()})
    # The runtime's sigmoid has an absolute error, which the other half multiplies.
    assert torch.all((torch.tensor(y) - F.glu(x.double().mT, 1)).abs() <= 1e-6 * x.mT[:, :4].abs())


@pytest.mark.parametrize(
    ("x", "dim", "released", "message"),
    [
        (torch.ones(3, 4), 0, ValueError, r"shape \[3, 4\]; its size at dim 0"),
        (torch.ones(()), -1, IndexError, "input is a scalar"),
        (torch.ones(4), 1, IndexError, "out of range"),
        (torch.ones(4, dtype=torch.int32), 0, TypeError, "input has the dtype torch.int32"),
    ],
)
def test_functional_glu_raises_what_pytorch_and_the_release_do(x, dim, released, message):
    with pytest.raises((RuntimeError, IndexError)) as theirs:
        F.glu(x, dim)
    with pytest.raises(theirs.type, match=message) as ours:
        functional.glu(x, dim)
    assert isinstance(ours.value, released)


@pytest.mark.parametrize("enable_pdl", [None, False, True])
@pytest.mark.parametrize("name", HALVES)
def test_flashinfer(torch_device, name, enable_pdl):
    x, run = normal(5, 64, device=torch_device), getattr(flashinfer, name)
    assert_close(run(x, enable_pdl=enable_pdl), HALVES[name](*x.double().chunk(2, -1)))
    out = x.new_empty(5, 32)
    assert run(x, out=out, enable_pdl=enable_pdl) is out
    assert torch.equal(out, run(x))
    with pytest.raises(ValueError, match="must be even"):
        run(x[:, 1:], enable_pdl=enable_pdl)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("enable_pdl", [False, True])
def test_enable_pdl_reaches_the_library_for_its_call_alone(monkeypatch, enable_pdl, compiled):
    forward, seen = _native.forward, []

    def on_a_gpu():
        return TORCH.context(0)[1]

    def record(*arguments):
        with ThreadPoolExecutor(1) as pool:
            seen.append((arguments[-1][1], pool.submit(on_a_gpu).result()))
        forward(*arguments)

    monkeypatch.setattr(_native, "forward", record)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    run, x = flashinfer.silu_and_mul, normal(5, 64)
    if compiled:
        torch.compiler.reset()
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    gf.set_pdl(not enable_pdl)
    try:
        y = run(x, enable_pdl=enable_pdl)
        assert seen == [(enable_pdl, not enable_pdl)]
        assert on_a_gpu() is not enable_pdl
    finally:
        gf.set_pdl(True)
    assert_close(y, HALVES["silu_and_mul"](*x.double().chunk(2, -1)))


@pytest.mark.parametrize(
    ("name", "arguments", "formula"),
    [
        *((name, (), formula) for name, formula in HALVES.items()),
        ("mul_and_silu", (), lambda a, b: a * F.silu(b)),
        ("fatrelu_and_mul", (0.5,), lambda a, b: a * (a > 0.5) * b),
        ("silu_and_mul_with_clamp", (3,), lambda a, b: clamped(a, b, 3, 1, 0)),
        ("silu_and_mul_with_clamp", (3, 2, 0.5), lambda a, b: clamped(a, b, 3, 2, 0.5)),
        ("swiglustep_and_mul", (3,), lambda a, b: F.silu(a).clamp(max=3) * b.clamp(-3, 3)),
        ("situ_and_mul", (), lambda a, b: a.tanh() * a.sigmoid() * b),
        ("situ_and_mul", (4, 2), lambda a, b: 8 * (a / 4).tanh() * a.sigmoid() * (b / 2).tanh()),
    ],
)
def test_vllm_halves(torch_device, name, arguments, formula):
    x = normal(5, 64, device=torch_device)
    out = x.new_empty(5, 32)
    assert getattr(vllm, name)(out, x, *arguments) is None
    assert_close(out, formula(*x.double().chunk(2, -1)))


@pytest.mark.parametrize(
    ("name", "arguments", "formula"),
    [
        ("swigluoai_and_mul", (), lambda x: clamped(x[:, ::2], x[:, 1::2], 7, 1.702, 1)),
        ("swigluoai_and_mul", (2, 3), lambda x: clamped(x[:, ::2], x[:, 1::2], 3, 2, 1)),
        ("gelu_new", (), tanh_gelu),
        ("gelu_fast", (), tanh_gelu),
        ("gelu_quick", (), lambda x: x * torch.sigmoid(1.702 * x)),
        ("relu_squared", (), lambda x: x.relu() ** 2),
    ],
)
def test_vllm_pairs_and_ungated(torch_device, name, arguments, formula):
    x = normal(5, 64, device=torch_device)
    wanted = formula(x.double())
    out = x.new_empty(wanted.shape)
    getattr(vllm, name)(out, x, *arguments)
    assert_close(out, wanted)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("silu", lambda out, x: vllm.silu_and_mul(out, x)),
        ("gelu", lambda out, x: vllm.gelu_and_mul(out, x)),
        ("gelu_tanh", lambda out, x: vllm.gelu_tanh_and_mul(out, x)),
        ("silu_with_clamp", lambda out, x: vllm.silu_and_mul_with_clamp(out, x, 3, 2, 0.5)),
        ("swigluoai_uninterleave", lambda out, x: vllm.silu_and_mul_with_clamp(out, x, 3, 2, 0.5)),
        ("swigluoai", lambda out, x: vllm.swigluoai_and_mul(out, x, 2, 3)),
        ("swiglustep", lambda out, x: vllm.swiglustep_and_mul(out, x, 3)),
        ("situ", lambda out, x: vllm.situ_and_mul(out, x, 4, 5)),
        ("silu_no_mul", lambda out, x: out.copy_(F.silu(x.double()))),
        ("gelu_no_mul", lambda out, x: out.copy_(F.gelu(x.double()))),
        ("gelu_tanh_no_mul", lambda out, x: out.copy_(tanh_gelu(x.double()))),
        ("relu2_no_mul", lambda out, x: out.copy_(x.relu() ** 2)),
    ],
)
def test_vllm_masked_activations(torch_device, activation, formula):
    x = normal(2, 5, 64, device=torch_device)
    got, wanted = x.new_ones(2, 2, 5, 64 if activation.endswith("no_mul") else 32)
    counts = torch.tensor([5, 2], dtype=torch.int32, device=torch_device)
    formula(wanted, x)
    wanted[1, 2:] = 1
    vllm.masked_moe_activation(got, x, counts, activation, 3, 2, 0.5, 4, 5)
    assert_close(got, wanted)
    vllm.masked_moe_activation(got[1].fill_(1), x[1], counts[1:], activation, 3, 2, 0.5, 4, 5)
    assert_close(got, wanted)
    with pytest.raises(ValueError, match="activation is 'mish'"):
        vllm.masked_moe_activation(got, x, counts, "mish")


@pytest.mark.parametrize(
    ("name", "arguments", "masked", "beta"),
    [
        ("silu_and_mul_with_clamp", (0, 2, 0), "silu_with_clamp", 0),
        ("silu_and_mul_with_clamp", (0, 2, 0.5), "swigluoai_uninterleave", 0.5),
        ("swigluoai_and_mul", (2, 0), "swigluoai", 1),
        ("swiglustep_and_mul", (0,), "swiglustep", 0),
    ],
)
def test_vllm_with_a_limit_of_zero(torch_device, name, arguments, masked, beta):
    x = normal(5, 64, device=torch_device)
    x[0, 0] = x[1, -1] = torch.nan
    before, (got, got_masked) = x.clone(), x.new_ones(2, 5, 32)
    gate, up = (x[:, ::2], x[:, 1::2]) if masked == "swigluoai" else x.chunk(2, -1)
    wanted = clamped(gate.double(), up.double(), 0, 2, beta)
    getattr(vllm, name)(got, x, *arguments)
    counts = torch.tensor([5], dtype=torch.int32, device=torch_device)
    vllm.masked_moe_activation(got_masked, x, counts, masked, alpha=2, beta=beta)
    for each in (got, got_masked):
        torch.testing.assert_close(each.double(), wanted, rtol=1e-5, atol=0, equal_nan=True)
    torch.testing.assert_close(x, before, rtol=0, atol=0, equal_nan=True)


def packed_scales(x, counts, y_q, y_s):
    words = torch.ones(2, 6, 1, dtype=torch.int32)
    vllm.persistent_masked_m_silu_mul_quant(x, counts, y_q, words, True)
    y_s.copy_(words)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n, q, s: vllm.silu_and_mul_quant(q[0], x[0], s[0, 0, :1]),
        lambda x, n, q, s: vllm.silu_and_mul_per_block_quant(q[0], x[0], s[0], 128),
        lambda x, n, q, s: vllm.silu_and_mul_per_block_quant(
            q[0], x[0], s[0].view(2, 6).T, 128, None, True
        ),
        lambda x, n, q, s: vllm.situ_and_mul_quant(q[0], s[0], x[0], 4.0, -1.0, 128, n[1:], 2),
        lambda x, n, q, s: vllm.persistent_masked_m_silu_mul_quant(x, n, q, s, True),
        lambda x, n, q, s: vllm.masked_moe_activation(s, x[..., :4].float(), n, "swiglustep", 3.0),
        lambda x, n, q, s: vllm.swigluoai_and_mul(s, x[..., :4].float(), 2.0, 0.0),
        packed_scales,
    ],
)
def test_vllm_under_compile(call):
    """vLLM compiles its models."""

    def run(x, counts):
        data, scales = torch.ones(2, 6, 256).to(torch.float8_e4m3fn), torch.ones(2, 6, 2)
        call(x, counts, data, scales)
        return data.float(), scales

    inputs = normal(2, 6, 512).bfloat16(), torch.tensor([6, 2], dtype=torch.int32)
    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), run(*inputs), rtol=0, atol=0)


def exact_case(*rows, device, width=256):
    """A gate of 32 makes y exactly 32 times up. The first block of all is zero."""
    up = normal(*rows, width).bfloat16()
    up.view(-1)[:128] = 0
    return torch.cat([torch.full_like(up, 32), up], -1).to(device), 32 * up.float()


def in_blocks(y, group, largest, floor, pow2=False):
    blocks = y.unflatten(-1, (-1, group))
    scales = (blocks.abs().amax(-1) / largest).clamp(min=floor)
    scales = scales.log2().ceil().exp2() if pow2 else scales
    return (blocks * (1 / scales[..., None])).flatten(-2), scales


def test_vllm_static_fp8(torch_device):
    x, y = exact_case(5, device=torch_device)
    result = x.new_empty(5, 256, dtype=torch.float8_e4m3fn)
    vllm.silu_and_mul_quant(result, x, torch.tensor([0.5], device=torch_device))
    assert torch.equal(result.float().cpu(), (2 * y).clamp(-448, 448).to(result.dtype).float())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "group"), [(torch.float8_e4m3fn, 128), (torch.int8, 64)])
def test_vllm_blocks(torch_device, dtype, group, transposed):
    x, y = exact_case(5, device=torch_device)
    out, scales = (
        x.new_empty(5, 256, dtype=dtype),
        x.new_empty(256 // group, 5, dtype=torch.float32),
    )
    scales = scales.T if transposed else scales.view(5, -1)
    vllm.silu_and_mul_per_block_quant(out, x, scales, group, None, transposed)
    data, wanted = in_blocks(
        y, group, *((127, 2**-23) if dtype == torch.int8 else (448, 1 / 512 / 448))
    )
    assert torch.equal(scales.cpu(), wanted)
    assert torch.equal(
        out.float().cpu(), (data.round() if dtype == torch.int8 else data).to(dtype).float()
    )
    with pytest.raises(ValueError, match="scale_ub"):
        vllm.silu_and_mul_per_block_quant(out, x, scales, group, scales[0, 0], transposed)


@pytest.mark.parametrize("pow2", [False, True])
def test_vllm_masked(torch_device, pow2):
    x, y = exact_case(2, 6, device=torch_device)
    y_q, y_s = x.new_ones(2, 6, 256).to(torch.float8_e4m3fn), x.new_ones(2, 2, 6).float().mT
    counts = torch.tensor([6, 2], dtype=torch.int32, device=torch_device)
    vllm.persistent_masked_m_silu_mul_quant(x, counts, y_q, y_s, pow2)
    data, scales = in_blocks(y, 128, 448, 1e-10 / 448, pow2)
    data[1, 2:] = scales[1, 2:] = 1
    assert torch.equal(y_s.cpu(), scales)
    assert torch.equal(y_q.float().cpu(), data.to(y_q.dtype).float())
    for wrong in (y_s.int(), y_s.half()):
        with pytest.raises(ValueError, match=f"y_s is {wrong.dtype}"):
            vllm.persistent_masked_m_silu_mul_quant(x, counts, y_q, wrong, pow2)


@pytest.mark.parametrize("groups", [1, 4, 6])
def test_vllm_masked_with_packed_scales(torch_device, groups):
    x, y = exact_case(2, 6, device=torch_device, width=128 * groups)
    y_q, words = torch.ones_like(y, device=torch_device).to(torch.float8_e4m3fn), -(-groups // 4)
    old = b"\x00\xff\x01\xfe"  # must survive in the padding, and past a count
    y_s = x.new_full((2, words, 6), int.from_bytes(old, "little", signed=True), dtype=torch.int32)
    counts = torch.tensor([6, 2], dtype=torch.int32, device=torch_device)
    vllm.persistent_masked_m_silu_mul_quant(x, counts, y_q, y_s.mT, True)
    data, scales = in_blocks(y, 128, 448, 1e-10 / 448, True)
    data[1, 2:] = 1
    assert torch.equal(y_q.float().cpu(), data.to(y_q.dtype).float())
    for expert, count in enumerate([6, 2]):
        for row in range(6):
            new = bytes((scales[expert, row].log2() + 127).int().tolist() if row < count else [])
            assert y_s[expert, :, row].cpu().numpy().tobytes() == new + (old * words)[len(new) :]
    with pytest.raises(ValueError, match="use_ue8m0 is False"):
        vllm.persistent_masked_m_silu_mul_quant(x, counts, y_q, y_s.mT, False)


def test_vllm_masked_with_a_clamp(torch_device):
    x, y = exact_case(1, 6, device=torch_device)
    y_q, y_s = x.new_ones(1, 6, 256).to(torch.float8_e4m3fn), x.new_ones(1, 6, 2).float()
    x[..., :256], counts = 100, torch.tensor([6], dtype=torch.int32, device=torch_device)
    vllm.persistent_masked_m_silu_mul_quant(x, counts, y_q, y_s, False, clamp_limit=32)
    data, scales = in_blocks(y, 128, 448, 1e-10 / 448)
    assert torch.equal(y_s.cpu(), scales)
    assert torch.equal(y_q.float().cpu(), data.to(y_q.dtype).float())
    vllm.persistent_masked_m_silu_mul_quant(x, counts, y_q, y_s, False, clamp_limit=0)
    assert torch.equal(y_s.cpu(), torch.full_like(scales, 1e-10 / 448))
    assert torch.equal(y_q.float().cpu(), torch.zeros_like(data))


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("tokens", [None, 2])
def test_vllm_situ_to_fp8(torch_device, group, tokens):
    """Capped at 1, a gate of 32 makes y exactly up."""
    x, y = exact_case(6, device=torch_device)
    data, wanted = in_blocks(y / 32, group or 256, 448, 1e-30 / 448)
    out, scale = x.new_ones(6, 256).to(torch.float8_e4m3fn), torch.zeros_like(wanted).to(x.device)
    if tokens is not None:
        data[2 * tokens :] = wanted[2 * tokens :] = 1
        tokens = torch.tensor([tokens], dtype=torch.int32, device=torch_device)
    vllm.situ_and_mul_quant(out, scale, x, 1.0, -1.0, group, tokens, 2)
    assert torch.equal(scale.cpu(), wanted)
    assert torch.equal(out.float().cpu(), data.to(out.dtype).float())


@pytest.mark.gpu
@pytest.mark.parametrize("name", HALVES)
def test_against_the_real_flashinfer(name):
    x = normal(5, 256, device="cuda").half()
    wanted = getattr(pytest.importorskip("flashinfer"), name)(x)
    # Its tanh is the hardware's, whose absolute error of 2^-11 both halves then multiply.
    bound = 2**-10 * (x[:, :128] * x[:, 128:]).abs().float() + 2**-9 * wanted.abs() + 2**-24
    assert torch.all((getattr(flashinfer, name)(x) - wanted).abs() <= bound)
