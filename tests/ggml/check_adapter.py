"""gatefuse/ggml.hpp on ggml's CPU back end, against the float64 oracle."""

import ctypes
import functools
import signal
import subprocess
import sys
from ctypes import c_char_p, c_float, c_int

import numpy as np
import pytest
from ggml_host import BUILD, DTYPES, SUCCESS, Graph, Host, P, run

import oracle
from accuracy import assert_accurate
from cases import ACTIVATIONS, F16, F32, PACKED_LAYOUTS, SILU, UNGATED, normal, pack
from gatefuse import Activation
from processes import ROOT

LAYOUTS = ["split", "halves", "swapped", "pairs", "blocks", "ungated"]  # as in gf_layout


@functools.cache
def libraries():
    function = ctypes.CDLL(BUILD / "tests/libadapter.so").add_glu
    function.restype, function.argtypes = P, [P, P, P, c_char_p, P, c_int, c_int, c_int, P]
    return Host("pinned"), function


@pytest.fixture
def graph():
    with Graph(libraries()[0]) as graph:
        yield graph


def add_glu(graph, name, params, gate, up=None, layout="split"):
    block_size, layout = (0, layout) if layout in LAYOUTS else (layout, "blocks")
    values, error = (c_float * len(params))(*params), c_char_p()
    form = name.encode(), values, len(values), LAYOUTS.index(layout), block_size
    node = libraries()[1](graph.context, gate, up, *form, ctypes.byref(error))
    if node is None:
        raise ValueError(error.value.decode())
    return node


def check(graph, act, gate, up, layout="split", threads=2, tensors=None):
    if tensors is None:
        arrays = {"split": [gate, up], "ungated": [gate]}.get(layout) or [pack(gate, up, layout)]
        tensors = map(graph.tensor, arrays)
    node = add_glu(graph, act.name, act.params.values(), *tensors, layout=layout)
    assert graph.compute(graph.backend(graph.host.cpu, threads), node) == SUCCESS
    assert_accurate(graph.read(node, gate.shape, gate.dtype), oracle.forward(act, gate, up))


@pytest.mark.parametrize("act", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_activations(graph, act, dtype):
    check(graph, act, *normal(0, (2, 7, 300), dtype))


@pytest.mark.parametrize("act", UNGATED)
def test_ungated(graph, act):
    check(graph, act, normal(1, (7, 301), F32), None, "ungated")


@pytest.mark.parametrize("layout", ["split", *PACKED_LAYOUTS])
@pytest.mark.parametrize("shape", [(72,), (7, 72), (1, 5, 2, 8), (11, 3, 2, 4)])
@pytest.mark.parametrize("threads", [1, 3, 8])
def test_layouts_and_threads(graph, layout, shape, threads):
    check(graph, SILU, *normal(2, (2, *shape), F16), layout, threads)


def test_any_strides_and_mixed_types(graph):
    gate = normal(3, (4, 6, 9, 80), F32)[1:, ::2, 2:7, 3:73]
    up = normal(4, gate.shape, F16)
    transposed = graph.host.transpose(graph.context, graph.tensor(up.swapaxes(2, 3).copy()))
    check(graph, SILU, gate, up, threads=3, tensors=[graph.tensor(gate), transposed])


def test_each_node_keeps_its_own_parameters_in_the_context(graph):
    gate, up = normal(5, (2, 3, 40), F32)
    inputs = graph.tensor(gate), graph.tensor(up)
    used = graph.host.used_mem(graph.context)
    nodes = {limit: add_glu(graph, "clamped_silu", [limit], *inputs) for limit in (1, 2)}
    assert graph.host.used_mem(graph.context) - used <= 2 * 2 * graph.host.tensor_overhead()
    assert graph.compute(graph.backend(graph.host.cpu), *nodes.values()) == SUCCESS
    for limit, node in nodes.items():
        exact = oracle.forward(Activation("clamped_silu", limit=limit), gate, up)
        assert_accurate(graph.read(node, gate.shape, F32), exact)


@pytest.mark.parametrize(
    ("name", "gate", "up", "layout", "reason"),
    [
        ("geglu", "even", "even", "split", "different functions"),
        ("fatrelu", "even", "even", "split", "needs its parameter threshold"),
        ("silu", "even", "odd", "split", r"up has shape \[1, 1, 2, 7\]"),
        ("silu", "even", None, "split", "up is null"),
        ("silu", "odd", None, "halves", r"\[1, 1, 2, 7\]"),
        ("silu", "even", None, 3, "block size is 3"),
        ("silu", "even", "integers", "split", "up has the ggml_type 26"),
        ("silu", "unaligned", None, "halves", "not multiples of its element size, 4"),
        ("silu", None, None, "halves", "input is null"),
    ],
)
def test_a_bad_node_is_refused_when_it_is_added(graph, name, gate, up, layout, reason):
    even = graph.empty((2, 8), F32)
    tensors = {
        "even": even,
        "odd": graph.empty((2, 7), F32),
        "integers": graph.empty((2, 8), np.int32),
        "unaligned": graph.host.view_4d(graph.context, even, 4, 2, 1, 1, 30, 60, 60, 0),
        None: None,
    }
    used = graph.host.used_mem(graph.context)
    with pytest.raises(ValueError, match=reason):
        add_glu(graph, name, [], tensors[gate], tensors[up], layout)
    assert graph.host.used_mem(graph.context) == used


def run_a_misplaced_node():
    with Graph(libraries()[0]) as graph:
        host, x = graph.host, graph.empty((4, 8), F32)
        buffer = graph.allocate()
        node = add_glu(graph, "silu", [], x, layout="halves")
        host.backend_tensor_alloc(buffer, node, host.get_data(x) + 4)
        host.backend_graph_compute(graph.backend(host.cpu), graph.of(node))


def test_a_result_placed_over_its_input_aborts_with_the_reason(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("GGML_NO_BACKTRACE", "1")
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert result.returncode == -signal.SIGABRT
    assert "the output y overlaps gate" in result.stderr


def test_the_example():
    printed = np.array(run(BUILD / "tests/example").stdout.split(), float)
    exact = oracle.forward(Activation("situ", beta1=4, beta2=25), [1, 2], [3, 4])
    np.testing.assert_allclose(printed, exact.value, rtol=1e-5)


if __name__ == "__main__":
    run_a_misplaced_node()
