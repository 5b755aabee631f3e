"""The back end on single nodes, in two versions of ggml, against the float64 oracle."""

import ctypes
import functools
import os
import sys

import numpy as np
import pytest
from ggml_host import ABORTED, BACKEND, BUILD, DTYPES, FAILED, SUCCESS, VARIANTS, Graph, Host, P

import oracle
from accuracy import assert_accurate
from cases import F16, F32, every_value, normal, pack
from gatefuse import Activation
from processes import ROOT, run_python

BACKENDS = {"pinned": BACKEND, "older": BUILD / "tests/libggml-gatefuse-older.so"}
CLAMPED = [name for name, act in VARIANTS.items() if act == "clamped_silu"]
PLAIN = [name for name in VARIANTS if name not in CLAMPED]

# Shapes for each way that a node is shared among threads.
ONE_THREAD = [(1, 1, 1, 1), (13, 11, 7, 5)]
SLICED = [(1, 1, 1, 14339), (2, 101, 2, 33)]
LARGE = [(1, 1, 1, 70001), (2, 3, 5, 2050)]


@functools.cache
def loaded(name, nodes="all"):
    host = Host(name)
    return host, host.load(BACKENDS[name], nodes)


@pytest.fixture(params=BACKENDS)
def host_name(request):
    return request.param


@pytest.fixture
def graph(host_name):
    with Graph(loaded(host_name)[0]) as graph:
        yield graph


@pytest.fixture
def backend(graph, host_name):
    return graph.backend(loaded(host_name)[1], threads=3)


def activation(variant, alpha=1.702, limit=7):
    params = {
        "SWIGLU_OAI": dict(limit=limit, alpha=alpha, offset=1),
        "SWIGLU_CLAMP": dict(limit=limit),
    }
    return Activation(VARIANTS[variant], **params.get(variant, {}))


def check(graph, backend, node, act, gate, up):
    assert graph.host.backend_supports_op(backend, node)
    assert graph.compute(backend, node) == SUCCESS
    assert_accurate(graph.read(node, gate.shape, gate.dtype), oracle.forward(act, gate, up))


def padded(array, before):
    """The same values in wider rows, between NaNs."""
    width = array.shape[-1]
    wide = np.full((*array.shape[:-1], before + width + 2), np.nan, array.dtype)
    wide[..., before : before + width] = array
    return wide[..., before : before + width]


def test_every_variant_of_the_pinned_ggml_is_listed():
    header = (BUILD / "pinned/vendor/llama.cpp/ggml/include/ggml.h").read_text()
    names = header.partition("enum ggml_glu_op {")[2].partition("}")[0].replace(",", "").split()
    assert names == [f"GGML_GLU_OP_{name}" for name in (*VARIANTS, "COUNT")]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values(graph, backend, variant, dtype):
    """Every 16-bit gate, NaNs and infinities included."""
    gate = every_value(F16 if dtype == F32 else dtype).astype(dtype).reshape(64, 1024)
    up = normal(0, gate.shape, dtype, sigma=5)
    node = graph.glu(variant, graph.tensor(gate), graph.tensor(up))
    check(graph, backend, node, activation(variant), gate, up)


@pytest.mark.parametrize("variant", CLAMPED)
@pytest.mark.parametrize(("alpha", "limit"), [(0.5, 2), (3, 0.25), (1, np.inf)])
@pytest.mark.parametrize("packed", [False, True])
def test_alpha_and_limit(graph, backend, variant, alpha, limit, packed):
    gate, up = normal(1, (2, 9, 100), F32)
    inputs = [pack(gate, up)] if packed else [gate, up]
    node = graph.glu(variant, *map(graph.tensor, inputs), alpha=alpha, limit=limit)
    check(graph, backend, node, activation(variant, alpha, limit), gate, up)


@pytest.mark.parametrize("layout", ["split", "halves", "swapped"])
@pytest.mark.parametrize("shape", ONE_THREAD + SLICED + LARGE)
@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_layouts_and_views(graph, backend, layout, shape, view, dtype):
    gate, up = normal(2, (2, *shape), dtype)
    inputs = [gate, up] if layout == "split" else [pack(gate, up, layout)]
    if view:  # gate and up get different strides
        inputs = [padded(each, 1 + 4 * index) for index, each in enumerate(inputs)]
    node = graph.glu("GEGLU_ERF", *map(graph.tensor, inputs), swapped=layout == "swapped")
    check(graph, backend, node, activation("GEGLU_ERF"), gate, up)


@pytest.mark.parametrize("variant", PLAIN)
@pytest.mark.parametrize("swapped", [False, True])
def test_an_odd_last_column_is_dropped(graph, backend, variant, swapped):
    x = normal(3, (4, 131), F32)
    first, second = x[:, :65], x[:, 65:130]
    node = graph.glu(variant, graph.tensor(x), swapped=swapped)
    gate, up = (second, first) if swapped else (first, second)
    check(graph, backend, node, activation(variant), gate, up)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (8, 1)])
def test_empty_results(graph, backend, shape):
    node = graph.glu("SWIGLU", graph.empty(shape, F32))
    assert graph.host.backend_supports_op(backend, node)
    assert graph.compute(backend, node) == SUCCESS


DECLINED = {
    "another op": (lambda g, x: g.host.neg(g.context, x), "not a GLU node"),
    "a later variant": (lambda g, x: g.glu(len(VARIANTS), x), "ggml_glu_op, 7, is unknown"),
    "a negative variant": (lambda g, x: g.glu(-1, x), "ggml_glu_op, -1, is unknown"),
    "integers": (lambda g, x: g.glu("REGLU", g.empty((2, 8), np.int32)), "F32, F16 or BF16"),
    "a zero limit": (lambda g, x: g.glu("SWIGLU_CLAMP", x, x, limit=0), "limit of clamped_silu"),
    "a negative alpha": (lambda g, x: g.glu("SWIGLU_OAI", x, x, alpha=-1), "alpha of clamped_silu"),
    "an unaligned view": (
        lambda g, x: g.glu("SWIGLU", g.host.view_4d(g.context, x, 4, 2, 1, 1, 32, 64, 64, 2)),
        "not multiples of its element size",
    ),
}


@pytest.mark.parametrize("case", DECLINED)
def test_what_it_cannot_run_is_declined_and_fails_if_forced(graph, backend, case, capfd):
    build, reason = DECLINED[case]
    node = build(graph, graph.tensor(normal(4, (2, 8), F32)))
    assert not graph.host.backend_supports_op(backend, node)
    assert graph.compute(backend, node) == FAILED
    assert reason in capfd.readouterr().err


@pytest.mark.parametrize(
    ("variant", "dtype", "shape", "taken"),
    [
        ("GEGLU_ERF", F32, (1, 14336), True),
        ("GEGLU", F32, (2048, 14336), True),
        ("SWIGLU", F16, (1, 14336), True),
        ("SWIGLU", F32, (1, 14336), False),
        ("GEGLU_ERF", F16, (1, 64), False),
    ],
)
def test_by_default_ggml_keeps_what_would_not_gain(graph, host_name, variant, dtype, shape, taken):
    node = graph.glu(variant, graph.empty(shape, dtype), graph.empty(shape, dtype))
    for nodes, wanted in (("", taken), ("faster", taken), ("all", True)):
        backend = graph.backend(loaded(host_name, nodes)[1])
        assert graph.host.backend_supports_op(backend, node) == wanted


def test_the_scheduler_gives_it_only_the_glu(graph, backend):
    host, cpu = graph.host, graph.backend(graph.host.cpu)
    gate, up = normal(5, (2, 3, 200), F32)
    before = graph.tensor(-pack(gate, up))
    graph.allocate()
    before = host.neg(graph.context, before)
    node = graph.glu("GEGLU", before)
    after = host.neg(graph.context, node)
    scheduler = graph.scheduler(backend, cpu)
    assert host.backend_sched_graph_compute(scheduler, graph.of(after)) == SUCCESS
    places = [host.backend_sched_get_tensor_backend(scheduler, x) for x in (before, node, after)]
    assert places == [cpu, backend, cpu]
    assert host.backend_sched_get_n_splits(scheduler) == 3
    exact = oracle.forward(activation("GEGLU"), gate, up)
    assert_accurate(-graph.read(after, gate.shape, F32), exact)


def two_nodes(graph):
    x = graph.tensor(normal(6, (2, 8), F32))
    return [graph.glu(variant, x) for variant in ("SWIGLU", "GEGLU")]


def were_written(graph, nodes):
    return [not np.isnan(graph.read(node, (2, 4), F32)).any() for node in nodes]


@pytest.mark.parametrize("chosen", [0, 1])
def test_a_branch_that_was_not_selected_is_skipped(graph, backend, chosen):
    nodes, branches = two_nodes(graph), graph.of()
    graph.host.build_forward_select(branches, (P * 2)(*nodes), 2, chosen)
    graph.allocate()
    assert graph.host.backend_graph_compute(backend, branches) == SUCCESS
    assert were_written(graph, nodes) == [chosen == 0, chosen == 1]


@pytest.mark.parametrize("aborts", [False, True])
def test_the_abort_callback(graph, backend, aborts):
    states = []
    callback = ctypes.CFUNCTYPE(ctypes.c_bool, P)(lambda state: states.append(state) or aborts)
    graph.host.call_extension(backend, "set_abort_callback", callback, P(42))
    nodes = two_nodes(graph)
    assert graph.compute(backend, *nodes) == (ABORTED if aborts else SUCCESS)
    assert were_written(graph, nodes) == [True, not aborts]
    assert states == [42] * (1 if aborts else 2)


@pytest.mark.parametrize("width", [8, 16384, 65536])
def test_a_result_placed_over_its_input_fails(graph, backend, width, capfd):
    x = graph.empty((2 * width,), F32)
    buffer = graph.allocate()
    node = graph.glu("SWIGLU", x)
    graph.host.backend_tensor_alloc(buffer, node, graph.host.get_data(x) + 4)
    assert graph.host.backend_graph_compute(backend, graph.of(node)) == FAILED
    assert "the output y overlaps gate" in capfd.readouterr().err


def test_params_are_refused(host_name, capfd):
    host, device = loaded(host_name)
    assert host.backend_dev_init(device, b"threads=2") is None
    assert 'params is "threads=2"' in capfd.readouterr().err


def threads_started(host_name, threads, after_ggml):
    """How many threads one large node adds to this process."""
    host, device = loaded(host_name)
    with Graph(host) as graph:
        node = graph.glu("SWIGLU", graph.tensor(normal(7, (64, 8192), F32)))
        if after_ggml:
            assert graph.compute(graph.backend(host.cpu, threads), node) == SUCCESS
        before = len(os.listdir("/proc/self/task"))
        assert graph.compute(graph.backend(device, threads), node) == SUCCESS
        return len(os.listdir("/proc/self/task")) - before


def in_a_new_process(host_name, threads, after_ggml):
    return int(run_python(__file__, host_name, threads, int(after_ggml), PYTHONPATH=ROOT / "tests"))


@pytest.mark.parametrize(("threads", "started"), [(1, 0), (5, 4), (0, 3)])
def test_it_uses_the_hosts_thread_count(host_name, threads, started):
    assert in_a_new_process(host_name, threads, after_ggml=False) == started


def test_it_shares_ggmls_openmp_threads():
    assert in_a_new_process("pinned", 5, after_ggml=True) == 0


if __name__ == "__main__":
    print(threads_started(sys.argv[1], *map(int, sys.argv[2:])))
