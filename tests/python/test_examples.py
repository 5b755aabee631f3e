"""The examples check themselves."""

import os
import re

import huggingface_hub
import pytest

from processes import run_python


def test_demo():
    report = run_python("examples/demo.py")
    assert report.count("ulp against float64") == 2
    assert "A training step of an MLP" in report


def test_train_step():
    losses = re.findall(r"gatefuse: loss ([0-9.]+)", run_python("examples/train_step.py"))
    assert float(losses[-1]) < float(losses[0])


def test_transformer_layer():
    assert "differ from stock" in run_python("examples/transformer.py")


def test_flax_mlp():
    report = run_python("examples/flax_mlp.py")
    losses = re.findall(r"gatefuse ([0-9.]+)", report)
    assert float(losses[-1]) < 0.5 * float(losses[0])
    assert "no all-gather" in report


def test_training_in_fp8(tmp_path):
    plot = tmp_path / "losses.png"
    report = run_python("examples/train_fp8.py", "--steps=30", f"--plot={plot}")
    losses = re.findall(r"from ([0-9.]+) to ([0-9.]+)", report)
    assert [float(last) < 0.8 * float(first) for first, last in losses] == [True] * 6
    assert report.count("_mlp, fp8=True") == 2
    assert plot.read_bytes().startswith(b"\x89PNG")


def require_models(*names):
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("HF_HUB_OFFLINE is set")
    try:
        for name in names:
            huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"the models cannot be downloaded: {error}")


@pytest.mark.parametrize("flags", [[], ["--qlora"]])
def test_fine_tuning(tmp_path, flags):
    if flags:
        pytest.importorskip("bitsandbytes")
    require_models("HuggingFaceTB/SmolLM2-135M-Instruct")
    plot = tmp_path / "losses.png"
    report = run_python("examples/finetune_lora.py", "--steps=3", f"--plot={plot}", *flags)
    assert "in gated_mlp, save='preact', with LoRA of rank 16" in report
    assert ("on packed NF4" in report) == bool(flags)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_real_models_write_the_same_text():
    require_models("google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct")
    report = run_python("examples/generate_text.py")
    assert "gatefuse: 'Das Haus" in report
    assert report.count(" in gated_mlp") == 2
