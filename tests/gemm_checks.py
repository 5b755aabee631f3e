"""Operands whose products are exact, so that one wrong term shows, and their float64 results."""

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import gatefuse.torch as gf
import oracle
from accuracy import assert_accurate
from cases import BF16, F16, F32

TILES = [gf.Path(True, kernel, 1) for kernel in ("64x128", "128x128", "128x192", "mma_sync")]
SPLIT = gf.Path(True, "64x128", 3)
DECODE = gf.Path(True, "decode", 1)
UNFUSED = gf.Path(False)
PATHS = [UNFUSED, *TILES, SPLIT]
SAVES = ["preact", "fp8", "input"]
MODES = [*(dict(save=save) for save in SAVES), dict(fp8=True)]
FP8_ROUNDING = 16  # in roundings to BF16
HALF_DTYPES = [torch.bfloat16, torch.float16]


def require(path, device, fp8=False):
    """Skips a path that this device does not have."""
    fused = path == "fused" or (isinstance(path, gf.Path) and path.fused)
    if fused and device == "cpu":
        pytest.skip("the CPU has no fused GEMM")
    anywhere = [DECODE] if fp8 else [DECODE, TILES[3], "fused"]
    if fused and path not in anywhere and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the tiles need Hopper")


def to_numpy(x):
    dtype = {torch.bfloat16: BF16, torch.float16: F16, torch.float32: F32}[x.dtype]
    return x.detach().float().cpu().numpy().astype(dtype)


def exact(x):
    return None if x is None else x.detach().double().cpu()


class Maker:
    def __init__(self, device, dtype=torch.bfloat16, seed=0):
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(seed)

    def integers(self, *shape, most=1, unit=1.0, dtype=None):
        values = torch.randint(-most, most + 1, shape, generator=self.generator) * unit
        return values.to(self.device, dtype or self.dtype)

    def weights(self, *shape):
        return self.integers(*shape, most=2, unit=1 / 8)

    def powers(self, *shape, dtype=torch.float32):
        return 2 ** self.integers(*shape, dtype=dtype)

    def normal(self, *shape, sigma=1.0, dtype=None):
        values = torch.randn(shape, generator=self.generator) * sigma
        return values.to(self.device, dtype or self.dtype)

    def poison(self, *shape):
        return torch.full(shape, torch.nan, device=self.device, dtype=self.dtype)

    def int32(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def assert_equal(got, wanted):
    """`wanted` is float64, and is rounded once."""
    torch.testing.assert_close(got.cpu(), wanted.to(got.dtype), rtol=0, atol=0)


def _activation(act):
    return act if isinstance(act, gf.Activation) else gf.Activation(act)


def _scaled(result, factors):
    if factors is not None:
        factors = exact(factors).numpy().reshape(*result.value.shape[:-1], 1)
        result.value, result.size = result.value * factors, result.size * np.abs(factors)
    return result


def assert_forward(y, act, gate, up=None, row_scale=None):
    """gate and up are the float64 sums, which the product rounds first."""
    gate, up = (None if x is None else x.to(y.dtype).double().numpy() for x in (gate, up))
    assert_accurate(to_numpy(y), _scaled(oracle.forward(_activation(act), gate, up), row_scale))


def assert_backward(gradients, act, upstream, gate, up=None):
    operands = (None if x is None else exact(x).numpy() for x in (upstream, gate, up))
    for got, wanted in zip(gradients, oracle.backward(_activation(act), *operands), strict=False):
        assert_accurate(to_numpy(got), wanted)


def assert_near(got, wanted, roundings):
    """For results of several steps: each rounding may cost half an ulp of a typical element."""
    assert got.shape == wanted.shape
    if wanted.numel() > 0:
        unit = torch.finfo(got.dtype).eps / 2 if got.dtype != torch.float32 else 4e-6
        typical = wanted.square().mean().sqrt()
        torch.testing.assert_close(
            exact(got), wanted, rtol=roundings * unit, atol=float(2 * roundings * unit * typical)
        )


class _Formula(torch.autograd.Function):
    """The oracle's formula, for float64 references that autograd differentiates."""

    @staticmethod
    def forward(ctx, act, gate, up):
        ctx.operands = act, gate.numpy(), None if up is None else up.numpy()
        return torch.as_tensor(oracle.forward(*ctx.operands).value)

    @staticmethod
    def backward(ctx, dy):
        act, gate, up = ctx.operands
        dgate, dup = (torch.as_tensor(x.value) for x in oracle.backward(act, dy.numpy(), gate, up))
        return None, dgate, None if up is None else dup


def formula(act, gate, up=None):
    return _Formula.apply(_activation(act), gate, up)


def leaves(*tensors):
    """Copies for gatefuse, and in float64 for a reference."""
    return [
        [None if x is None else convert(x).requires_grad_() for x in tensors]
        for convert in (lambda x: x.detach().clone(), exact)
    ]


def gradients_of(module, x, function=None):
    module.zero_grad()
    x = x.detach().requires_grad_()
    y = (module if function is None else function)(x)
    y.float().square().sum().backward()
    return [y.detach(), x.grad, *(p.grad for p in module.parameters())]


def saved_bytes(function, *inputs):
    sizes, given = [], {x.data_ptr() for x in inputs}

    def note(x):
        sizes.append(0 if x.data_ptr() in given else x.nbytes)
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        function(*inputs)
    return sum(sizes)


def gemms_in(function):
    """Of a call on the CPU, where PyTorch multiplies everything."""
    with profile(activities=[ProfilerActivity.CPU]) as run:
        function()
    names = "aten::mm", "aten::addmm"
    # A call that checkpointing stops or answers from its cache is recorded too, without this step.
    return sum(
        event.name in names and "aten::resolve_conj" in [child.name for child in event.cpu_children]
        for event in run.events()
    )


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args))
        return function(*args, **(kwargs or {}))


def assert_fake_rules_hold(step):
    with Recorder() as recorder:
        step()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):  # in two stages
            step()
    ours = [call for call in recorder.calls if call[0].namespace == "gatefuse"]
    assert [function.name() for function, _ in ours] == [
        f"gatefuse::mlp_{name}" for name in ("forward", "backward", "forward", "down", "backward")
    ]
    for function, args in ours:
        detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        torch.library.opcheck(function, detached, test_utils=("test_schema", "test_faketensor"))


def pack(gate, up, layout, axis):
    if layout == "pairs":
        return torch.stack([gate, up], axis).flatten(axis - 1, axis)
    return torch.cat([up, gate] if layout == "swapped" else [gate, up], axis)
