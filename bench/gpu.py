"""The elementwise suites on a GPU."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import gatefuse.torch as gf
from bench import peers
from bench.graphs import in_graph
from bench.peers import Contender, Inputs
from bench.report import Row, row
from gatefuse._cli.timing import Round, interleave, on_host
from tests.cases import MODEL_ACTIVATIONS, UNGATED

SHAPES = [(8192, 14336), (32768, 2048), (65536, 768)]
CALLS = 6

# How many tensors of rows x width each direction must move.
FORWARD, BACKWARD = 3, 5


def two_sets(rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> list[Inputs]:
    """Calls alternate between them, so that none finds its inputs in the cache."""
    torch.cuda.empty_cache()
    return [Inputs.random(rows, width, dtype, "cuda") for _ in range(2)]


def graphs(
    contenders: Mapping[str, Contender], sets: Sequence[Any], calls: int = CALLS
) -> dict[str, Round]:
    rounds = {}
    for name, contender in contenders.items():
        each = [functools.partial(contender, inputs) for inputs in sets]
        for call in each[1:]:
            call()
        rounds[name] = in_graph(each * -(-calls // len(sets)))
    return rounds


@functools.lru_cache(maxsize=4)
def copy(moved_bytes: int) -> Round:
    from bench.copy_kernel import copy_round  # needs Triton, which CPU builds of PyTorch lack

    return copy_round(moved_bytes, CALLS)


def against_copy(
    contenders: Mapping[str, Contender], sets: Sequence[Any], moved_bytes: int, **labels: Any
) -> Row:
    times = interleave({**graphs(contenders, sets), "copy": copy(moved_bytes)})
    torch.cuda.empty_cache()
    return row(times, moved_bytes, **labels)


def activations() -> Iterator[Row]:
    dtypes = torch.bfloat16, torch.float16, torch.float32
    for shape, dtype in itertools.product(SHAPES, dtypes):
        sets = two_sets(*shape, dtype)
        for act in MODEL_ACTIVATIONS:
            works: dict[str, tuple[int, Contender]] = {
                "forward": (FORWARD, lambda i, a=act: gf.glu(i.x, act=a)),
                "backward": (BACKWARD, lambda i, a=act: gf.glu_backward(i.dy, i.x, act=a)),
            }
            if act in UNGATED:
                works["ungated forward"] = 2, lambda i, a=act: gf.activate(i.gate, act=a)
                works["ungated backward"] = (
                    3,
                    lambda i, a=act: gf.activate_backward(i.dy, i.gate, act=a),
                )
            for work, (tensors, call) in works.items():
                labels = {"work": work, "act": act.name, "dtype": dtype, "shape": shape}
                yield against_copy({"gatefuse": call}, sets, tensors * sets[0].dy.nbytes, **labels)


def against_peers() -> Iterator[Row]:
    others = [("gelu_tanh", SHAPES[0]), ("gelu_erf", SHAPES[0])]
    for act, shape in [("silu", shape) for shape in SHAPES] + others:
        sets = two_sets(*shape)
        for work, tensors in ((peers.forward, FORWARD), (peers.backward, BACKWARD)):
            contenders = work(act, "cuda")
            peers.check_agreement(contenders, sets[0])
            labels = {"work": work.__name__, "act": act, "shape": shape}
            yield against_copy(contenders, sets, tensors * sets[0].dy.nbytes, **labels)


def layouts() -> Iterator[Row]:
    # name: the width allocated, the view taken of it, and the call's options
    forms: dict[str, tuple[int, Any, dict[str, Any]]] = {
        "width 3420": (3420, lambda x: x, {}),
        "width 3421": (3421, lambda x: x, {}),
        "x[:, 64:-64]": (4096, lambda x: x[:, 64:-64], {}),
        "x[:, 1:-1]": (4096, lambda x: x[:, 1:-1], {}),
        "x[::2]": (4096, lambda x: x[::2], {}),
        "x[:, :100] of 3 axes": (4096, lambda x: x.view(256, 128, -1)[:, :100], {}),
        "pairs": (4096, lambda x: x, {"layout": "pairs"}),
        "blocks of 32": (4096, lambda x: x, {"layout": 32}),
        "float32 output": (4096, lambda x: x, {"out_dtype": torch.float32}),
    }
    for form, (width, view, options) in forms.items():
        forward = functools.partial(gf.glu, act="silu", **options)
        backward = functools.partial(gf.glu_backward, act="silu", **options)
        sets = [(forward(view(i.x)), view(i.x)) for i in two_sets(32768, width)]
        dy, x = sets[0]
        for work, call, moved in (
            ("forward", lambda s, f=forward: f(s[1]), x.nbytes + dy.nbytes),
            ("backward", lambda s, f=backward: f(*s), x.nbytes + 3 * dy.nbytes),
        ):
            yield against_copy(
                {"gatefuse": call}, sets, moved, work=work, form=form, shape=dy.shape
            )


def token_counts() -> Iterator[Row]:
    for rows in (2**power for power in range(17)):
        contenders = peers.forward("silu", "cuda")
        calls = max(CALLS, min(200, 16384 // rows))
        yield row(interleave(graphs(contenders, two_sets(rows, 14336), calls)), shape=(rows, 14336))


def python_call() -> Iterator[Row]:
    inputs = Inputs.random(1, 14336, torch.bfloat16, "cuda")
    gate, up = inputs.gate, inputs.up
    for work in ("inference", "recording a gradient"):
        calls = {
            "gatefuse": lambda: gf.glu(gate, up, act="silu"),
            "eager": lambda: F.silu(gate) * up,
        }
        rounds = {name: on_host(call, 1000, torch.cuda.synchronize) for name, call in calls.items()}
        yield row(interleave(rounds), work=work, shape=gate.shape)
        gate.requires_grad_()
        up.requires_grad_()
