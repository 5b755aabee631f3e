"""patch beside the `kernels` package, with which transformers replaces activations on a GPU."""

import json
from types import MethodType

import pytest
import torch
from tiny_models import FAMILIES, Graphs, assert_alike, results, step, tiny

import gatefuse.torch as gf

kernels = pytest.importorskip("kernels", "0.19")

LAYERS = """
import torch


class Activation(torch.nn.Module):
    can_torch_compile = True

    def forward(self, x):
        raise NotImplementedError("a real kernel would not run in a probe either")
"""


@pytest.fixture(scope="module")
def kernelize(tmp_path_factory):
    root = tmp_path_factory.mktemp("kernel")
    folder = root / "build/torch-universal"
    folder.mkdir(parents=True)
    metadata = dict(name="activation", id="_activation_of_tests", version=1, license="Apache-2.0")
    metadata |= {"python-depends": [], "backend": {"type": "cpu"}}
    (folder / "metadata.json").write_text(json.dumps(metadata))
    (folder / "__init__.py").write_text("from . import layers\n")
    (folder / "layers.py").write_text(LAYERS)
    repository = kernels.LocalLayerRepository(root, layer_name="Activation")
    mapping = {name: {"cpu": repository, "cuda": repository} for name in ("SiLU", "GeluTanh")}

    def run(model):
        with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
            kernels.kernelize(model, mode=kernels.Mode.TRAINING)

    return run


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("family", ["llama", "gemma", "phi3", "qwen3_moe"])
def test_a_hub_activation_is_fused(torch_device, kernelize, calls, family, order):
    model = tiny(family, torch_device)
    wanted = step(model)
    for change in (kernelize, gf.patch) if order == "before" else (gf.patch, kernelize):
        change(model)
    calls.clear()
    assert_alike(step(model), wanted)
    assert calls == [text.split()[-1] for text in FAMILIES[family][1]]

    gf.unpatch(model)
    with pytest.raises(NotImplementedError, match="a real kernel"):
        step(model)


@pytest.mark.parametrize("compiles", [False, True])
def test_another_forward_in_its_place_still_counts(torch_device, kernelize, compiles):
    mlp = tiny("llama", torch_device).model.layers[0].mlp
    x = torch.randn(3, 32, device=mlp.up_proj.weight.device)
    wanted = results(mlp, x)
    kernelize(mlp)
    gf.patch(mlp)
    torch.compiler.reset()
    graphs = Graphs()
    run = torch.compile(mlp, backend=graphs, fullgraph=True) if compiles else mlp
    assert_alike(results(run, x), wanted)

    mlp.act_fn.forward = MethodType(lambda _, gate: gate.tanh(), mlp.act_fn)
    assert_alike(
        [run(x).detach()], [mlp.down_proj(mlp.gate_proj(x).tanh() * mlp.up_proj(x)).detach()]
    )
    assert graphs == [True, False] * compiles
