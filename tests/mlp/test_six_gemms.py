"""A step of experts on each kernel. The data is so sparse that every step is exact, so one term
that is wrong, missing or from another expert shows."""

import pytest
import torch

import gatefuse.torch as gf
from gemm_checks import HALF_DTYPES, TILES, UNFUSED, Maker, assert_equal, leaves, pack, require

# Around each edge of a block of 64 rows, of a pair of tiles, and of a step of 16.
ROWS = [0, 1, 64, 65, 17, 0, 128, 129, 200, 257, 400, 1160]


def sparse(make, *shape):
    kept = torch.rand(shape, generator=make.generator) < 8 / shape[-1]
    return make.integers(*shape) * kept.to(make.device)


class Step:
    def __init__(self, make, rows=ROWS, hidden=136, width=200, outputs=264):
        ids = torch.repeat_interleave(torch.tensor([*rows, 3]))  # three are no expert's
        ids = ids[torch.randperm(len(ids), generator=make.generator)]
        self.index = ids[: len(ids) // 2 * 2].view(-1, 2).to(make.device)
        tokens, experts = len(self.index), len(rows)
        self.tensors = [
            make.integers(tokens, hidden),
            sparse(make, experts, 2 * width, hidden),
            sparse(make, experts, outputs, width),
            make.integers(tokens, 2, dtype=torch.float32),
            make.integers(experts, 2 * width),
            make.integers(experts, outputs),
        ]
        self.dy = make.integers(tokens, outputs)

    def ours(self, layout="halves", transposed=False, **options):
        inputs = [x.detach().requires_grad_() for x in self.tensors]
        x, first, last, weights, bias, down_bias = inputs
        first, bias = pack(*first.chunk(2, 1), layout, -2), pack(*bias.chunk(2, 1), layout, -1)
        if transposed:
            first, last = first.mT.contiguous(), last.mT.contiguous()
        options |= dict(layout=layout, transposed=transposed, bias=bias, down_bias=down_bias)
        y = gf.moe_mlp(x, first, last, self.index, weights, act="relu", **options)
        return [y.detach(), *torch.autograd.grad(y, inputs, self.dy)]

    def check(self, **options):
        inputs = leaves(*self.tensors)[1]
        x, first, last, weights, bias, down_bias = inputs
        first, last = first.unbind(), last.unbind()  # indexing would make a whole gradient for each
        y = torch.zeros(self.dy.shape, dtype=torch.float64)
        for expert in range(len(first)):
            token, choice = torch.where(self.index.cpu() == expert)
            gate, up = (x[token] @ first[expert].T + bias[expert]).chunk(2, 1)
            rows = (gate.relu() * up) @ last[expert].T + down_bias[expert]
            y = y.index_add(0, token, rows * weights[token, choice, None])
        wanted = y.detach(), *torch.autograd.grad(y, inputs, self.dy.double().cpu())
        for got, each in zip(self.ours(**options), wanted, strict=True):
            assert_equal(got, each)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", ["halves", "pairs"])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("path", [UNFUSED, *TILES])
def test_every_kernel(torch_device, path, dtype, layout, transposed):
    require(path, torch_device)
    step, options = Step(Maker(torch_device, dtype)), dict(layout=layout, transposed=transposed)
    if path.kernel == "128x192" and transposed and layout != "pairs":
        with pytest.raises(ValueError, match="only if their gates and ups alternate"):
            step.ours(path=path, **options)
    else:
        step.check(path=path, **options)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.float32, (136, 200, 264)), (torch.float16, (135, 67, 130))]
)
def test_types_and_sizes_that_tensor_cores_do_not_take(torch_device, dtype, sizes, transposed):
    Step(Maker(torch_device, dtype), ROWS, *sizes).check(layout="swapped", transposed=transposed)


@pytest.mark.gpu
@pytest.mark.parametrize("save", ["preact", "input"])
def test_more_tiles_than_the_card_holds_at_once(save):
    rows = [(97 * expert) % 300 for expert in range(150)]
    Step(Maker("cuda", torch.float16), rows, 400, 264, 392).check(save=save)


@pytest.mark.parametrize("path", ["auto", TILES[3]])
@pytest.mark.parametrize("spoiled", ["x", "w_gate_up", "w_down", "dy"])
def test_a_nan_stays_with_its_expert(torch_device, spoiled, path):
    require(path, torch_device)
    step, expert = Step(Maker(torch_device)), 7
    step.index[(step.index == expert).any(1)] = expert
    own = step.index[:, 0] == expert
    clean = step.ours(path=path)
    if spoiled in ("x", "dy"):
        (step.tensors[0] if spoiled == "x" else step.dy)[own] = torch.nan
    else:
        step.tensors[1 if spoiled == "w_gate_up" else 2][expert] = torch.nan
    others = torch.arange(len(ROWS), device=torch_device) != expert
    results = step.ours(path=path)
    assert any(result.isnan().any() for result in results)
    for got, wanted in zip(results, clean, strict=True):
        untouched = others if len(got) == len(ROWS) else ~own
        assert torch.equal(got[untouched], wanted[untouched])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "hidden", "options"),
    [
        (torch.bfloat16, 128, {}),
        (torch.bfloat16, 128, dict(fp8=True)),
        (torch.bfloat16, 128, dict(path=TILES[3])),
        (torch.bfloat16, 125, {}),
        (torch.float16, 128, dict(layout="pairs", transposed=True)),
        (torch.float32, 128, {}),
    ],
    ids=str,
)
def test_a_graph_holds_a_whole_step_and_follows_new_routing(dtype, hidden, options):
    make = Maker("cuda", dtype)
    step = Step(make, ROWS, hidden, 128, 256)
    step.tensors[0] = make.normal(*step.tensors[0].shape)  # so that the order of the sums shows
    step.ours(**options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step.ours(**options)
    for _ in range(3):
        step.index.copy_((step.index + 5) % len(ROWS))
        graph.replay()
        assert all(map(torch.equal, captured, step.ours(**options)))
