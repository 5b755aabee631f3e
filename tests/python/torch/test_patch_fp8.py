"""`patch(fp8=True)` trains a stock model's layers as `gated_mlp` and `moe_mlp` do with it."""

import copy
import pickle

import pytest
import torch
from tiny_checkpoints import plain
from tiny_models import Graphs, results, step, tiny

import gatefuse.torch as gf
from gemm_checks import FP8_ROUNDING, assert_near, exact

# One rounding to E4M3 is as large as this many to BF16.


def layer_of(family, device="cpu"):
    """A block in BF16, and its inputs."""
    mlp = plain(family).model.layers[0].mlp.to(device, torch.bfloat16)
    x = torch.randn(40, 128).to(device, torch.bfloat16)
    if not hasattr(mlp, "experts"):
        return mlp, [x]
    weights, index = torch.randn(40, 4, device=device).softmax(-1).topk(2)
    return mlp.experts, [x, index, weights.bfloat16()]


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_moe"])
def test_it_is_near_the_stock_layer_but_rounds_as_fp8(torch_device, family):
    module, inputs = layer_of(family, torch_device)
    wide = [x.float() if x.is_floating_point() else x for x in inputs]
    wanted, before = (
        results(copy.deepcopy(module).float(), *wide),
        copy.deepcopy(module.state_dict()),
    )
    assert str(gf.patch(module, fp8=True)).endswith("_mlp, fp8=True")
    got = results(module, *inputs)
    for ours, theirs in zip(got, wanted, strict=True):
        assert_near(ours, exact(theirs), 8 * FP8_ROUNDING)
    assert torch.dist(got[0], wanted[0]) > 0.02 * wanted[0].norm()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_copies_and_compiled_code_stay_in_fp8(family):
    module, inputs = layer_of(family)
    gf.patch(module, fp8=True)
    wanted = module(*inputs)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend=Graphs())
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
        assert torch.equal(other(*inputs), wanted)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("llama", "not in FP8, since its size 48 is no multiple of 128"),
        ("gpt_oss", "not in FP8, since its size 32 is no multiple of 128"),
        ("t5", "lies between the GEMMs; so it is not in FP8"),
    ],
)
def test_other_layers_run_in_their_own_dtype_and_say_why(family, reason):
    model = tiny(family)
    gf.patch(model)
    wanted = step(model)
    assert {reason in text for text in gf.patch(model, fp8=True).patched.values()} == {True}
    torch.testing.assert_close(step(model), wanted, rtol=0, atol=0)


def test_adapters_run_in_16_bits_and_say_so():
    peft = pytest.importorskip("peft")
    module, (x,) = layer_of("llama")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj"]), module)
    gf.patch(module)
    wanted = module(x)
    assert "not in FP8, since it has adapters" in str(gf.patch(module, fp8=True))
    assert torch.equal(module(x), wanted)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_overflow_reaches_the_loss_scaler(torch_device, family):
    model = plain(family).to(torch_device)
    gf.patch(model, fp8=True)
    weights = [x for name, x in model.named_parameters() if ".0.mlp." in name and "_proj" in name]
    optimizer = torch.optim.SGD(weights, lr=1)
    ids = torch.randint(3, 64, (2, 9), device=torch_device)
    for scale, overflows in ((2.0**40, True), (2.0**4, False)):
        scaler, before = torch.amp.GradScaler(torch_device, scale), weights[0].clone()
        optimizer.zero_grad()
        with torch.autocast(torch_device, torch.float16):
            loss = model(input_ids=ids, labels=ids).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale() < scale) == torch.equal(weights[0], before) == overflows


def test_what_patch_refuses():
    with pytest.raises(ValueError, match="save is 'input', but fp8=True"):
        gf.patch(tiny("llama"), save="input", fp8=True)
    with pytest.raises(TypeError, match="fp8 is 'e4m3'; it must be True or False"):
        gf.patch(tiny("llama"), fp8="e4m3")
