"""Other libraries' decoding layers, each on its own format of the same weights.

The exception is Marlin's MXFP4, whose weights vLLM can only draw at random.
"""

import contextlib
import ctypes
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import gatefuse.torch as gf
from bench import peers
from tests.ggml.ggml_host import BUILD, SILENCE, SUCCESS, Graph, Host

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, top_k_index and top_k_weights

# BF16, Q8_0, Q4_0 and MXFP4, as values of ggml_type.
_GGML_TYPES = {"BF16": 30, "block FP8": 8, "int4": 2, "MXFP4": 39}


def _vllm(path: str) -> Any:
    return importlib.import_module(f"vllm.model_executor.layers.{path}")


def _triton(name: str, weights: list[Tensor]) -> Layer:
    config = None
    if name == "BF16":
        first, last = (w.clone() for w in weights)
    else:
        quantized = [gf.quantize(w, gf.Quant("block", block=(128, 128))) for w in weights]
        first, last = (q.data for q in quantized)
        scales = (q.scale.unflatten(0, (len(first), -1)) for q in quantized)
        config = _vllm("fused_moe.config").fp8_w8a8_moe_quant_config(
            *scales, block_shape=[128, 128]
        )
    run = _vllm("fused_moe.fused_moe").fused_experts
    return lambda x, index, chosen: run(x, first, last, chosen, index, quant_config=config)


def _marlin(name: str, weights: list[Tensor]) -> Layer:
    types = importlib.import_module("vllm.scalar_type").scalar_types
    kind = types.uint4b8 if name == "int4" else types.float4_e2m1f

    def pack(w: Tensor) -> Any:
        if name == "int4":
            return _vllm("quantization.utils.marlin_utils_test").marlin_quantize(w.T, kind, 128)
        return _vllm("quantization.utils.marlin_utils_fp4").rand_marlin_weight_mxfp4_like(w, 32)

    packed = [[pack(w)[1:3] for w in stack] for stack in weights]
    codes, scales = ([torch.stack([w[i] for w in stack]) for stack in packed] for i in (0, 1))
    run = _vllm("fused_moe.experts.marlin_moe").fused_marlin_moe
    return lambda x, index, chosen: run(x, *codes, None, None, *scales, chosen, index, kind.id)


def of_vllm(name: str, weights: list[Tensor], copies: int) -> dict[str, list[Layer]]:
    """They always run SwiGLU without biases, which is the least work."""
    if not peers.optional("vllm"):
        return {}
    key, make = ("Triton", _triton) if name in ("BF16", "block FP8") else ("Marlin", _marlin)
    return {f"vLLM's {key}": [make(name, weights) for _ in range(copies)]}


@functools.cache
def _host() -> Host | None:
    if not (BUILD / "pinned/build/bin/libggml.so").exists():
        return None
    host = Host("pinned")
    host.log_set(SILENCE, None)
    return host


def _place_in_ggml(graph: Graph, w: Tensor, kind: int) -> int:
    """In the first buffer that can multiply it, as llama.cpp does. That may repack it for speed."""
    host, (rows, columns) = graph.host, w.shape
    values = w.float().contiguous()
    packed = torch.empty(w.nbytes, dtype=torch.uint8)
    size = host.quantize_chunk(kind, values.data_ptr(), packed.data_ptr(), 0, rows, columns, None)
    registry = host.backend_dev_backend_reg(host.cpu)
    address = host.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(host.cpu)
    for memory in [*itertools.takewhile(bool, extras), host.backend_cpu_buffer_type()]:
        own = graph.enter_context(Graph(host))
        tensor = host.new_tensor_4d(own.context, kind, columns, rows, 1, 1)
        own.callback(
            host.backend_buffer_free, host.backend_alloc_ctx_tensors_from_buft(own.context, memory)
        )
        product = host.mul_mat(own.context, tensor, own.empty((1, columns), "float32"))
        if host.backend_dev_supports_op(host.cpu, product):
            break
    host.backend_tensor_set(tensor, packed.data_ptr(), 0, size)
    return tensor


@contextlib.contextmanager
def of_ggml(
    name: str, weights: list[Tensor], x: Tensor, threads: int
) -> Iterator[dict[str, Callable[[], Tensor]]]:
    """Empty unless `make bench-ggml` has built it."""
    if (host := _host()) is None or name not in _GGML_TYPES:
        yield {}
        return
    with Graph(host) as graph:
        backend, context = graph.backend(host.cpu, threads), graph.context
        first, last = (_place_in_ggml(graph, w, _GGML_TYPES[name]) for w in weights)
        preact = host.mul_mat(context, first, graph.tensor(x.float().numpy()))
        y = host.mul_mat(context, last, graph.glu("SWIGLU", preact))
        graph.allocate()
        nodes, result = graph.of(y), torch.from_numpy(graph.read(y, x.shape, "float32"))

        def run() -> Tensor:
            assert host.backend_graph_compute(backend, nodes) == SUCCESS
            return result

        yield {"ggml": run}
