"""The main loop for cards without wgmma, forced on the card that is there."""

import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import gatefuse.torch as gf
from bench import experts, gemms, peers
from bench.report import FLOOR, Row, row
from gatefuse._cli.timing import interleave, on_host

PATH = gf.Path(True, "mma_sync")


def _loop(x: Tensor, w_gate_up: Tensor, w_down: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """One expert at a time, with cuBLAS."""
    order = index.flatten().argsort(stable=True)
    counts = index.flatten().bincount(minlength=len(w_down)).tolist()
    tokens, rows = order // index.shape[1], []
    for own, first, last in zip(x[tokens].split(counts), w_gate_up, w_down, strict=True):
        gate, up = F.linear(own, first).chunk(2, -1)
        rows.append(F.linear(F.silu(gate) * up, last))
    return torch.zeros_like(x).index_add(0, tokens, torch.cat(rows) * weights.view(-1, 1)[order])


def _dense() -> Iterator[Row]:
    from bench.triton_gemm import matmul

    alone = {"forward": lambda i: matmul(i.x, i.w.T), "backward": lambda i: matmul(i.x, i.w_down)}
    unfused = {
        "forward": lambda i: gf.glu(alone["forward"](i), act="silu"),
        "backward": lambda i: gf.glu_backward(alone["backward"](i), i.preact, act="silu"),
    }
    for work, shape in itertools.product(alone, gemms.SHAPES[::2]):
        sets = gemms.uncached(*shape)
        contenders = {"gatefuse": gemms.FUSED[work](path=PATH), "unfused": unfused[work]}
        peers.check_agreement(contenders, sets[0])
        contenders[FLOOR] = alone[work]
        yield row(gemms.measure(contenders, sets, gemms.guess(*shape)), work=work, shape=shape)


def forced() -> Iterator[Row]:
    yield from _dense()
    case = experts.CASES[0]
    inputs = case.inputs()
    wanted, dy = [x for x in inputs if x.requires_grad], torch.randn_like(inputs[0])
    layers = {"gatefuse": functools.partial(gf.moe_mlp, path=PATH), "unfused": _loop}
    ours, theirs = (layer(*inputs).float() for layer in layers.values())
    assert torch.dist(ours, theirs) < 0.02 * theirs.norm(), "the loop's results differ"
    del ours, theirs
    rounds = {
        name: on_host(
            lambda layer=layer: torch.autograd.grad(layer(*inputs), wanted, dy),
            3,
            torch.cuda.synchronize,
        )
        for name, layer in layers.items()
    }
    shape = case.tokens * case.top_k, case.hidden, case.width
    yield row(interleave(rounds, 5), work=f"{case.model}'s experts, training", shape=shape)
