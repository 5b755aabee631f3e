"""What only a GPU has: streams, graphs and several devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gatefuse.torch as gf
from processes import run_code

pytestmark = pytest.mark.gpu

BASE_Y = 1.4621172  # SwiGLU at gate = 1, up = 2


def base_case(device="cuda"):
    return torch.tensor([1.0, 2.0], device=device).repeat_interleave(256)


def assert_all(tensor, value):
    torch.testing.assert_close(tensor, torch.full_like(tensor, value), rtol=4e-6, atol=0)


def test_more_rows_than_a_grid_has_tiles():
    x = base_case()[224:288].repeat(2097153, 1)
    assert_all(gf.glu(x, act="silu"), BASE_Y)


def test_the_very_first_call_can_be_captured():
    printed = run_code("""
        import torch, gatefuse.torch as gf
        gate, up = torch.ones(512, device="cuda"), torch.full((512,), 2.0, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = gf.glu(gate, up, act="silu")
        up.fill_(3)
        graph.replay()
        print(*y.aminmax()[0].view(1).tolist(), y.max().item())
    """)
    assert [float(value) for value in printed.split()] == pytest.approx([2.1931757] * 2, rel=4e-6)


@pytest.mark.parametrize("tokens", [1, 512])
def test_a_first_product_can_be_captured(tokens):
    printed = run_code(f"""
        import torch, gatefuse.torch as gf
        x = torch.ones({tokens}, 64, dtype=torch.float16, device="cuda")
        w_gate, w_up = (x.new_full((256, 64), value / 64) for value in (1, 2))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = gf.gated_linear(x, w_gate, w_up, act="silu", path="fused")
        w_up.fill_(3 / 64)
        graph.replay()
        print(y.min().item(), y.max().item())
    """)
    assert [float(value) for value in printed.split()] == pytest.approx([2.1931757] * 2, rel=2**-11)


def test_a_training_step_in_a_graph():
    def function(x):
        return gf.glu(x * 1, act="silu")

    graphed = torch.cuda.make_graphed_callables(function, (base_case().requires_grad_(),))
    for run in (graphed, torch.compile(function, mode="reduce-overhead", fullgraph=True)):
        for _ in range(3):
            x = torch.randn(512, device="cuda", requires_grad=True)
            (dx,) = torch.autograd.grad(run(x).sum(), x)
            assert torch.equal(dx, torch.autograd.grad(function(x).sum(), x)[0])


@pytest.mark.parametrize("pdl", [True, False])
def test_runs_on_the_current_stream(pdl):
    x, values = torch.full((512,), torch.nan, device="cuda"), base_case()
    gf.glu(x, act="silu")
    torch.cuda.synchronize()
    gf.set_pdl(pdl)
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            y = gf.glu(x.copy_(values), act="silu")
    finally:
        gf.set_pdl(True)
    torch.cuda.synchronize()
    assert_all(y, BASE_Y)


def test_a_thread_that_has_not_used_cuda():
    x, y = base_case(), torch.zeros(256, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gf.glu, x, act="silu", out=y).result()
    assert_all(y, BASE_Y)


def test_calls_allocate_only_their_outputs():
    x = torch.randn(64, 4096, device="cuda")[::2, 1:2049]
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    y = gf.glu(x, act="silu")
    dx = gf.glu_backward(y, x, act="silu")
    assert torch.cuda.max_memory_allocated() - before == y.nbytes + dx.nbytes


def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match="up is on the device cpu but gate is on cuda:0"):
        gf.glu(base_case(), base_case("cpu"), act="silu")


def test_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    y = gf.glu(base_case("cuda:1"), act="silu")
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    assert_all(y, BASE_Y)
    with pytest.raises(ValueError, match="cuda:1 but gate is on cuda:0"):
        gf.glu(base_case(), base_case("cuda:1"), act="silu")
