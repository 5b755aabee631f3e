"""The cases of test_distributed.py. Each of two processes runs them all, and reports on each.

Every rank makes the same whole tensors, so the answer of one process is at hand.
"""

import copy
import datetime
import functools
import itertools
import json
import runpy
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import gatefuse.torch as gf
from gatefuse.compat import transformer_engine
from gatefuse.torch._patch.plan import Plan

CASES = {}
WHOLE = Replicate()


def case(function):
    CASES[function.__name__] = function
    return function


def spread(mesh, x, *placements):
    return distribute_tensor(x.detach(), mesh, placements, src_data_rank=None).requires_grad_()


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_alike(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        bound = 1e-5 * theirs.abs().max().item()
        torch.testing.assert_close(whole(ours).double(), theirs.double(), rtol=0, atol=bound)


def compare(mesh, run, formula, shapes, placements):
    """y and all gradients, against float64. Returns y, and the collectives that made it."""
    inputs = [torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    sharded = [
        spread(mesh, x.float(), *(each if isinstance(each, tuple) else [each]))
        for x, each in zip(inputs, placements, strict=True)
    ]
    with CommDebugMode() as counter:
        run(*sharded)
    y, wanted = run(*sharded), formula(*inputs)
    dy = torch.randn_like(wanted)
    gradients = torch.autograd.grad(y.full_tensor(), sharded, dy.float())
    assert_alike([y, *gradients], [wanted, *torch.autograd.grad(wanted, inputs, dy)])
    return y, counter.get_total_counts()


def swiglu(gate, up):
    return F.silu(gate) * up


def mlp(x, w_gate, w_up, w_down):
    return swiglu(x @ w_gate.T, x @ w_up.T) @ w_down.T


def glu(*inputs, **options):
    return gf.glu(*inputs, act="silu", **options)


def gated_mlp(*inputs, **options):
    return gf.gated_mlp(*inputs, act="silu", **options)


@case
def like_shards_need_no_communication(mesh):
    for placement in (WHOLE, Shard(0), Shard(1), Shard(2)):  # empty and uneven shards among them
        y, moves = compare(mesh, glu, swiglu, [(1, 5, 7)] * 2, [placement] * 2)
        assert (y.placements, moves) == ((placement,), 0)
        y, moves = compare(
            mesh, lambda x: gf.activate(x, act="silu"), F.silu, [(1, 5, 7)], [placement]
        )
        assert (y.placements, moves) == ((placement,), 0)


@case
def a_result_may_be_changed_in_place(mesh):
    shapes = (6, 8), (12, 8), (12, 8), (8, 12)
    for placements in ([Shard(0), WHOLE, WHOLE, WHOLE], [WHOLE, Shard(0), Shard(0), Shard(1)]):
        run, formula = lambda *x: gated_mlp(*x).mul_(3), lambda *x: 3 * mlp(*x)
        compare(mesh, run, formula, shapes, placements)
    run, formula = lambda *x: glu(*x).mul_(3), lambda *x: 3 * swiglu(*x)
    compare(mesh, run, formula, [(5, 7)] * 2, [Shard(1)] * 2)


@case
def unlike_shards_are_redistributed(mesh):
    for placements in itertools.permutations([WHOLE, Shard(0), Shard(1)], 2):
        compare(mesh, glu, swiglu, [(5, 7)] * 2, placements)


@case
def partial_sums_are_finished_first(mesh):
    parts, up = torch.randn(2, 5, 7), torch.randn(5, 7)
    gate = DTensor.from_local(parts[dist.get_rank()], mesh, [Partial()])
    assert_alike([glu(gate, spread(mesh, up, WHOLE))], [swiglu(parts.sum(0), up)])


@case
def packed_tensors_sharded_along_their_width(mesh):
    def in_blocks(size):
        return lambda x: swiglu(*x.unflatten(-1, (-1, 2, size)).unbind(-2)).flatten(-2)

    for layout, width, formula, stays in (
        ("halves", 12, in_blocks(6), False),
        ("swapped", 12, lambda x: swiglu(x[:, 6:], x[:, :6]), False),
        ("pairs", 12, in_blocks(1), True),
        ("pairs", 10, in_blocks(1), False),
        (3, 12, in_blocks(3), True),
        (2, 12, in_blocks(2), False),
    ):
        run = lambda x: glu(x, layout=layout)  # noqa: B023, E731
        y, moves = compare(mesh, run, formula, [(5, width)], [Shard(1)])
        assert (y.placements, moves) == (((Shard(1),), 0) if stays else ((WHOLE,), 1))
        assert compare(mesh, run, formula, [(5, width)], [Shard(0)])[1] == 0
    strided = _StridedShard(1, split_factor=2)
    if torch.__version__ >= "2.12":
        compare(mesh, glu, in_blocks(6), [(5, 12)], [strided])
        return
    for run in (DTensor.full_tensor, glu):  # PyTorch 2.11 cannot gather it, and says so
        with pytest.raises(ValueError, match="_StridedShard"):
            run(spread(mesh, torch.ones(5, 12), strided))


@case
def biases_and_row_scales(mesh):
    for placement in (Shard(0), Shard(1)):
        compare(
            mesh,
            lambda gate, up, a, b, p: glu(gate, up, bias=(a, b), row_scale=p),
            lambda gate, up, a, b, p: swiglu(gate + a, up + b) * p[:, None],
            [(5, 7), (5, 7), (7,), (7,), (5,)],
            [placement, placement, WHOLE, Shard(0), WHOLE],
        )


@case
def the_backward_call(mesh):
    dy, gate, up = (torch.randn(5, 7).requires_grad_() for _ in range(3))
    wanted = torch.autograd.grad(swiglu(gate, up), [gate, up], dy)
    with torch.no_grad():
        inputs = [spread(mesh, x, Shard(1)) for x in (dy, gate, up)]
        assert_alike(gf.glu_backward(*inputs, act="silu"), wanted)
        packed = spread(mesh, torch.cat([gate, up], 1), Shard(1))
        assert_alike([gf.glu_backward(inputs[0], packed, act="silu")], [torch.cat(wanted, 1)])


SHAPES = [(2, 5, 8), (7, 8), (7, 8), (6, 7)]
TENSOR_PARALLEL = [Shard(0), Shard(0), Shard(1)]


@case
def products_with_sharded_weights_or_tokens(mesh):
    for save in ("preact", "input"):
        run = lambda *inputs: gated_mlp(*inputs, save=save)  # noqa: B023, E731
        y, moves = compare(mesh, run, mlp, SHAPES, [WHOLE, *TENSOR_PARALLEL])
        assert (y.placements, moves) == ((Partial(),), 0)
        y, moves = compare(mesh, run, mlp, SHAPES, [Shard(1), *TENSOR_PARALLEL])
        assert (y.placements, moves) == ((Partial(),), 1)
        y, moves = compare(mesh, run, mlp, SHAPES, [Shard(1), WHOLE, WHOLE, WHOLE])
        assert (y.placements, moves) == ((Shard(1),), 0)
        compare(mesh, run, mlp, SHAPES, [Shard(2), Shard(1), WHOLE, Shard(0)])
    y, moves = compare(
        mesh,
        lambda *inputs: gf.gated_linear(*inputs, act="silu"),
        lambda x, w_gate, w_up: swiglu(x @ w_gate.T, x @ w_up.T),
        SHAPES[:3],
        [WHOLE, Shard(0), Shard(0)],
    )
    assert (y.placements, moves) == ((Shard(2),), 0)


@case
def packed_weights_and_biases(mesh):
    for layout, split in (
        ("halves", lambda x: x.chunk(2, -1)),
        ("pairs", lambda x: (x[:, ::2], x[:, 1::2])),
    ):
        compare(
            mesh,
            lambda x, w, down, a, b: gated_mlp(
                x,
                w,
                None,
                down,
                layout=layout,  # noqa: B023
                bias=a,
                down_bias=b,
            ),
            lambda x, w, down, a, b: swiglu(*split(x @ w.T + a)) @ down.T + b,  # noqa: B023
            [(5, 8), (12, 8), (8, 6), (12,), (8,)],
            [WHOLE, Shard(0), Shard(1), Shard(0), WHOLE],
        )


@case
def meshes_of_two_axes(_):
    for shape in ((1, 2), (2, 1)):
        placements = [(Shard(0), WHOLE), *((WHOLE, each) for each in TENSOR_PARALLEL)]
        y, moves = compare(init_device_mesh("cpu", shape), gated_mlp, mlp, SHAPES, placements)
        assert (y.placements, moves) == ((Shard(0), Partial()), 0)


@case
def compiled(mesh):
    def compile(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    for run, formula, shapes, placements in (
        (glu, swiglu, [(4, 6)] * 2, [Shard(1)] * 2),
        (gated_mlp, mlp, [(4, 8), (6, 8), (6, 8), (8, 6)], [WHOLE, *TENSOR_PARALLEL]),
    ):
        inputs = [torch.randn(shape).requires_grad_() for shape in shapes]
        sharded = [spread(mesh, *each) for each in zip(inputs, placements, strict=True)]
        y, wanted = compile(run)(*sharded).full_tensor(), formula(*inputs)
        assert_alike(
            [y, *torch.autograd.grad(y.sum(), sharded)],
            [wanted, *torch.autograd.grad(wanted.sum(), inputs)],
        )


@case
def refusals(mesh):
    plain = torch.ones(4, 4)
    x, w = (spread(mesh, each, Shard(0)).detach() for each in (plain, torch.ones(2, 4, 4)))
    index = torch.zeros(4, 1, dtype=torch.int32)
    for call, message in (
        (lambda: glu(x, plain), "gate is a DTensor but up is a Tensor"),
        (lambda: gated_mlp(plain, x, x, x), "w_gate is a DTensor but x is a Tensor"),
        (lambda: glu(x, x[:, :3]), r"up has shape \[4, 3\]"),
        (lambda: glu(x[:, :3]), "must be even"),
        (lambda: glu(x, x, out=x), "out is given"),
        (lambda: glu(x, quant=gf.Quant("token")), "quant is given"),
        (lambda: glu(x, row_offsets=index[:, 0]), "row_offsets is given"),
        (lambda: gf.glu_backward(x, x, x, act="silu", also=["dbias"]), "also is given"),
        (lambda: gf.gated_linear(x, x, act="silu", return_preact=True), "return_preact is given"),
        (lambda: gf.gated_linear(x, x, act="silu", quant=gf.Quant("mx")), "quant is given"),
        (lambda: glu(plain, row_scale=x[:, 0]), "row_scale is a DTensor"),
        (lambda: glu(plain, plain, out=x), "out is given"),
        (lambda: gf.quantize(x, gf.Quant("token")), "is a DTensor"),
        (lambda: gf.linear_dact(x, x, x, act="silu"), "dy is a DTensor"),
        (lambda: gf.moe_mlp(plain, w, w[..., :2], index, plain[:, :1]), "w_gate_up is a DTensor"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


PLAN = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}


def module_results(module, x):
    y = module(x)
    y.square().sum().backward()
    return [y, *(weight.grad for weight in module.parameters())]


@case
def our_module_under_parallelize_module(mesh):
    module, x = gf.GatedMLP(8, 12, bias=True), torch.randn(6, 8)
    wanted, rows = module_results(copy.deepcopy(module), x), x.chunk(2)[dist.get_rank()]
    by_sequence = {name: ColwiseParallel(input_layouts=Shard(0)) for name in PLAN}
    for plan, given in ((PLAN, x), (by_sequence, rows)):
        sharded = parallelize_module(
            copy.deepcopy(module), mesh, plan | {"down_proj": RowwiseParallel()}
        )
        assert_alike(module_results(sharded, given), wanted)
    sharded.save = "input"
    with pytest.raises(ValueError, match="gate_proj is sharded by hooks"):
        sharded(rows)


@case
def our_module_under_fsdp(mesh):
    for save, parts in (("preact", [""]), ("input", [""]), ("preact", ["up_proj", ""])):
        module, x = gf.LayerNormMLP(8, 11, save=save), torch.randn(2, 3, 8)
        y, *gradients = module_results(copy.deepcopy(module), x)
        for name in parts:
            fully_shard(module.get_submodule(name), mesh=mesh, reshard_after_forward=True)
        wanted = [y[dist.get_rank()], *(each / 2 for each in gradients)]
        assert_alike(module_results(module, x[dist.get_rank()]), wanted)


def tiny(family):
    sizes = dict(hidden_size=32, intermediate_size=48, moe_intermediate_size=24, head_dim=16)
    counts = dict(num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, num_experts=4)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=64, num_experts_per_tok=2, initializer_range=0.3, **sizes, **counts
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def train(model, ids):
    """The parameters' change over two steps, so that the second sees what the first left."""
    before = [whole(weight.detach()).clone() for weight in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    return [whole(weight.detach()) - old for weight, old in zip(model.parameters(), before)]  # noqa: B905


def run_or_fail(*arguments, run=Plan.run):
    y = run(*arguments)
    assert y is not None, "a patched module ran its own forward"
    return y


def compare_training(family, shard, split_batch):
    for patch_first in (False, True):
        model, ids = tiny(family), torch.randint(3, 64, (2, 9))
        wanted = train(copy.deepcopy(model), ids)
        report = gf.patch(model) if patch_first else None
        shard(model)
        assert len((report or gf.patch(model)).patched) == 2
        own = ids[dist.get_rank()][None] if split_batch else ids
        with mock.patch.object(Plan, "run", autospec=True, side_effect=run_or_fail):
            trained = train(model, own)
        for got, each in zip(trained, wanted, strict=True):
            torch.testing.assert_close(got, each, rtol=0, atol=1e-3 * each.abs().max().item())


@case
def patched_models_under_fsdp(mesh):
    def shard(model):
        for layer in model.model.layers:
            fully_shard(getattr(layer.mlp, "experts", layer.mlp), mesh=mesh)
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)

    for family in ("llama", "qwen3_moe"):
        compare_training(family, shard, True)


@case
def a_patched_model_under_tensor_parallelism(mesh):
    for local in (True, False):  # between the projections: plain shards, or DTensors
        plan = {name: ColwiseParallel(use_local_output=local) for name in PLAN}

        def shard(model, plan=plan):
            for layer in model.model.layers:
                parallelize_module(layer.mlp, mesh, plan | {"down_proj": RowwiseParallel()})

        compare_training("llama", shard, False)


@case
def transformer_engines_modules_take_a_group_of_one(mesh):
    alone, x = init_device_mesh("cpu", (2, 1)).get_group(1), torch.randn(3, 2, 8)
    for kind, sizes in (("LayerNormMLP", (8, 12)), ("TransformerLayer", (8, 12, 2))):
        build = functools.partial(getattr(transformer_engine, kind), *sizes, device="cpu")
        plain, grouped = build().eval(), build(tp_group=alone, set_parallel_mode=True).eval()
        grouped.load_state_dict(plain.state_dict())
        grouped.set_tensor_parallel_group(alone)
        assert torch.equal(grouped(x), plain(x))
        for call in (build, grouped.set_tensor_parallel_group):
            with pytest.raises(ValueError, match="tp_group is given"):
                call(tp_group=mesh.get_group())


EXPERT_PARALLEL = runpy.run_path(str(Path(__file__).parents[3] / "examples/expert_parallel.py"))


def mixture(x, router, w_gate, w_up, w_down):
    """Every expert runs on every token, and all but a token's best two get a weight of 0."""
    weights = (x @ router.T).softmax(-1)
    weights = weights * (weights >= weights.topk(2).values[:, 1:])
    experts = zip(weights.T, w_gate, w_up, w_down, strict=True)
    return sum(weight[:, None] * mlp(x, *expert) for weight, *expert in experts)


def compare_expert_parallel(tokens, shunned=()):
    """Two steps of training. `tokens` has each rank's count, and none picks a `shunned` expert."""
    rank, layer = dist.get_rank(), EXPERT_PARALLEL["ExpertParallelMLP"](8, 12, experts=6, top_k=2)
    weights = [torch.randn(shape) / 3 for shape in ((6, 8), (6, 12, 8), (6, 12, 8), (6, 8, 12))]
    x, target = torch.randn(2, sum(tokens), 8)
    x[:, 0], weights[0][list(shunned), 0] = 1, -30

    def shares(router, *experts):
        return [router, *(each.chunk(2)[rank] for each in experts)]

    def rows(tensor):
        return tensor.split(tokens)[rank]

    parameters = [layer.router.weight, layer.w_gate, layer.w_up, layer.w_down]
    for parameter, share in zip(parameters, shares(*weights), strict=True):
        parameter.detach().copy_(share)
    weights = [each.double().requires_grad_() for each in weights]
    ours, theirs = (torch.optim.SGD(each, lr=0.02) for each in (parameters, weights))
    for _ in range(2):
        own, all_x = rows(x).clone().requires_grad_(), x.double().requires_grad_()
        y, wanted_y = layer(own), mixture(all_x, *weights)
        loss = EXPERT_PARALLEL["train_step"](layer, ours, own, rows(target))
        theirs.zero_grad()
        (wanted_loss := F.mse_loss(wanted_y, target.double())).backward()
        theirs.step()
        gradients = [each.grad for each in weights]
        assert [e for e in range(6) if not gradients[1][e].any()] == list(shunned)
        assert loss == pytest.approx(wanted_loss.item(), rel=1e-5)
        assert (y.shape, own.grad.shape) == (own.shape, own.shape)
        if len(own):
            assert_alike([y, own.grad], [rows(wanted_y), rows(all_x.grad)])
        assert_alike([each.grad for each in parameters], shares(*gradients))
        assert_alike(parameters, shares(*weights))


@case
def expert_parallelism(_):
    compare_expert_parallel([37, 22])
    compare_expert_parallel([37, 22], shunned=[0, 4])
    with pytest.raises(ValueError, match="experts is 5"):
        EXPERT_PARALLEL["ExpertParallelMLP"](8, 12, experts=5, top_k=2)


@case
def expert_parallelism_with_a_rank_that_receives_no_tokens(_):
    compare_expert_parallel([37, 22], shunned=[0, 1, 2])
    compare_expert_parallel([37, 22], shunned=[3, 4, 5])


@case
def expert_parallelism_with_a_rank_that_sends_no_tokens(_):
    compare_expert_parallel([0, 59])
    compare_expert_parallel([59, 0], shunned=[3, 4, 5])


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank
    )
    mesh, outcomes = init_device_mesh("cpu", (2,)), {}
    for name, function in CASES.items():
        torch.manual_seed(0)
        try:
            function(mesh)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(outcomes, file)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
